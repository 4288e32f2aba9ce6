"""What the step asks of a reward model, and the class that every model extends."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from banditsim.data.features import Context, Feature
from banditsim.errors import InputError
from banditsim.jit.calls import Fault, Hook, call, python_hook
from banditsim.jit.compile import kernel
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, struct
from banditsim.policies.base import Labels
from banditsim.policies.linear import GreedyPolicy
from banditsim.storage import Arrays


@dataclass(frozen=True)
class ModelSpec:
    """All that a model is built from. Its lists only ever grow, at their ends, through `RewardModel.extend`.

    Features may list only their first categories. Later codes are never announced, and a model makes room by itself.
    """

    actions: tuple[Any, ...]  # with candidates, the items of a catalogue, or else empty
    features: tuple[Feature, ...]
    has_missing: tuple[bool, ...]
    candidate_features: tuple[Feature, ...] | None = None  # None for fixed actions, each with its own coefficients
    candidate_has_missing: tuple[bool, ...] = ()
    ridge: float = 1.0
    rescale: bool = True
    half_life: float | str | None = None  # a number of rows, or "auto"
    given: Any = None  # the user's own object, where the agent's `model` was one
    live: bool = False  # callers wait on each call, so slow work belongs in the background
    keeps_log: bool = True  # memory may grow with the rows
    fault: Fault = field(default_factory=Fault)  # for `python_hook`

    @property
    def labels(self) -> Labels:
        return Labels(self.actions, self.features, self.candidate_features)

    @property
    def columns(self) -> tuple[Any, ...]:
        """All that describes a row, which is everything that can grow but the actions."""
        return self.features, self.has_missing, self.candidate_features, self.candidate_has_missing


@struct
class ModelPort(Struct):
    """All that the step and a model share. The step fills in a request, calls a hook, and reads the answer.

    A slot holds one of the fixed actions, or one of a request's candidates. `predict` must change nothing that a later
    call depends on: previews call it too. `update` reads only the context and the slot `action`.
    """

    predict: Hook  # set `means` and `leverages` of the allowed slots; those of the others are not read
    update: Hook  # learn that slot `action` gave `reward` at `context`, and set `noise`
    context: Matrix  # one row, with categories as codes and NaN for a missing cell
    items: Integers  # each slot's action or item. Codes count from 0 in order of first appearance, without limit
    candidates: Matrix  # each slot's features, coded like the context
    allowed: Integers
    means: Floats
    leverages: Floats  # the variance of each mean, in units of `noise`
    noise: float  # the variance of rewards about the model
    lowest: float  # the range of the rewards that it has learnt, which the step keeps
    highest: float
    action: int
    reward: float
    predicted: int  # 1 if `predict` was last called for this very request, with no update since
    step: int  # the number of the decision that `reward` answers, so that late rewards are not taken for a change
    changes: int  # how many changes in the world the model has detected
    since_change: int  # the rows that it has learnt since the latest one, if there was one

    # Optional, for eigenvalue clipping. It is asked only while `least_coverage` < `rate` * `total_coverage`.
    underexplored: Hook  # set `action` to one with a mean below the highest that is covered less than `rate`, or to -1
    rate: float
    least_coverage: float
    total_coverage: float

    residual_variance: Hook  # optional: set `variance` to that of `action`'s rewards about the fit
    variance: float


@struct
class _Slots(Struct):
    """The port's arrays for one number of candidates."""

    items: Integers
    candidates: Matrix
    allowed: Integers
    means: Floats
    leverages: Floats


_KEPT_SIZES = 128
_KEPT = ("noise", "lowest", "highest", "changes", "since_change")  # the fields of the port that are state


class RewardModel:
    """Each action's mean reward at a context, and its uncertainty, learnt a row at a time.

    A model in Python writes `predict`, `update`, `state` and `load_state`. A compiled one writes `connect` in place of
    the first two. Either joins by one line in `registry.py`. A live experiment needs `grow` to take new actions,
    features and categories, and a policy that can be saved needs `policy`.

    A context is one array, in the order of `spec.features`, with a category as its position and NaN for a missing cell.
    A live experiment lists only the first 50 categories of an undeclared feature, so a position can lie past the list.

    >>> class Average(RewardModel):
    ...     def build(self):
    ...         self.counts, self.sums = np.ones((2, len(self.spec.actions)))
    ...
    ...     def predict(self, context):
    ...         return self.sums / self.counts, 1 / self.counts
    ...
    ...     def update(self, context, action, reward):
    ...         self.counts[action] += 1
    ...         self.sums[action] += reward
    """

    takes_free_candidates: ClassVar[bool] = False  # otherwise it predicts for `spec.actions`, and needs that list

    def __init__(self, spec: ModelSpec) -> None:
        if spec.candidate_features is not None and not spec.actions and not self.takes_free_candidates:
            raise InputError(
                "A river model, or a RewardModel of your own, predicts for a list of actions, so it cannot take "
                "candidates. Use model='ridge' or model='flexible', or list the items in actions=."
            )
        self.spec = spec
        self.port = ModelPort(underexplored=Hook(), residual_variance=Hook(), lowest=np.inf, highest=-np.inf)
        self._updates = 0
        self._size_port(len(spec.actions))
        self.build()
        self.connect()

    def _size_port(self, slots: int) -> None:
        self.port.context = np.zeros((1, len(self.spec.features)))
        self._slots: dict[int, _Slots] = {}
        RewardModel.use_slots(self, slots)  # a subclass follows in `connect`, once it is built
        self.port.items[:] = np.arange(slots)

    def use_slots(self, count: int) -> None:
        """Give the port arrays for this many candidates, all of them allowed. The caller fills in the rest."""
        port = self.port
        if count not in self._slots:
            if len(self._slots) >= _KEPT_SIZES:
                self._slots.clear()
            self._slots[count] = _Slots(
                items=np.zeros(count, dtype=np.int64),
                candidates=np.zeros((count, len(self.spec.candidate_features or ()))),
                allowed=np.zeros(count, dtype=np.int64),
                means=np.zeros(count),
                leverages=np.zeros(count),
            )
        port.point_at(self._slots[count])
        port.allowed.fill(1)
        port.predicted = 0

    def build(self) -> None:
        """Set up a model of `self.spec` that has learnt nothing."""

    def predict(self, context: Floats) -> tuple[ArrayLike, ArrayLike]:
        """Each action's mean, and the variance of that mean over that of one reward: 1 / n for an average of n."""
        raise NotImplementedError

    def update(self, context: Floats, action: int, reward: float) -> None:
        raise NotImplementedError

    def connect(self) -> None:
        """Put this model's hooks on the port."""
        port = self.port

        def answer() -> Matrix:
            return self._checked(self.predict(port.context[0].copy()))

        def predict() -> None:
            port.means[:], port.leverages[:] = answer().take(port.items, axis=1, mode="clip")

        def update() -> None:
            slot = port.action
            action = int(port.items[slot])
            mean, leverage = (port.means[slot], port.leverages[slot]) if port.predicted else answer()[:, action]
            self.update(port.context[0].copy(), action, port.reward)
            error = (port.reward - mean) ** 2 / (1 + leverage)
            port.noise += (error - port.noise) / (self._updates / 2 + 1)
            self._updates += 1

        port.predict = python_hook(predict, self.spec.fault)
        port.update = python_hook(update, self.spec.fault)

    @property
    def rewinds(self) -> bool:
        """Whether all its state lies in structs that the port reaches, in arrays that it never replaces.

        It speaks of rows that hold only the categories which the spec lists.
        """
        return False

    def cached(self) -> list[NDArray[Any]]:
        """Arrays that the `underexplored` hook updates. A preview puts them back."""
        return []

    def offer_residual_variance(self) -> None:
        """Put that hook on the port, if the model has one. Few runs need it, so it is not compiled before."""

    def _checked(self, answer: Any) -> NDArray[np.float64]:
        try:
            table = np.array(answer, dtype=np.float64)
            if table.shape == (2, len(self.spec.actions)) and np.isfinite(table).all() and (table[1] >= 0).all():
                return table
        except (TypeError, ValueError):
            pass
        raise InputError(
            f"{type(self).__name__}.predict must return a finite mean and a leverage of at least 0 for each of "
            f"{len(self.spec.actions)} actions, not {answer!r}."
        )

    def state(self) -> Arrays:
        """All that was learnt, for a checkpoint."""
        raise InputError(f"{type(self).__name__} cannot be saved: it has no state().")

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Copy in the `state` of a model of the same spec. Check whatever compiled code will index with."""
        raise InputError(f"{type(self).__name__} cannot be loaded: it has no load_state().")

    def stored(self) -> Arrays:
        """`state`, with what this class keeps on the model's behalf."""
        return self.state() | {"port": self._kept()}

    def _kept(self) -> Floats:
        return np.array([self._updates, *(getattr(self.port, name) for name in _KEPT)], dtype=np.float64)

    def _keep(self, kept: Floats) -> None:
        self._updates = int(kept[0])
        for name, value in zip(_KEPT, kept[1:].tolist(), strict=True):
            setattr(self.port, name, type(getattr(self.port, name))(value))

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.load_state({name: array for name, array in arrays.items() if name != "port"})
        self._keep(arrays["port"])

    def copy(self) -> Self:
        """A model that has learnt the same, and goes on alone. Its port has as many slots."""
        twin = type(self)(self.spec)
        if self.spec.candidate_features is not None:
            twin.use_slots(len(self.port.items))
        twin.learn_from(self)
        twin._keep(self._kept())
        return twin

    def learn_from(self, other: Self) -> None:
        """Take over what a model of the same spec has learnt, sharing nothing that either will change."""
        if type(self).state is RewardModel.state:
            own = {name: value for name, value in vars(other).items() if name not in ("spec", "port", "_slots")}
            vars(self).update(copy.deepcopy(own))
        else:
            self.load_state({name: np.array(array) for name, array in other.state().items()})

    def extend(self, **changes: Any) -> None:
        """Take on actions, features, categories or missing cells. The port may get new arrays and hooks."""
        before = self.spec
        self.spec = replace(before, **changes)
        try:
            self.grow(before)
        except BaseException:
            self.spec = before
            raise
        self._size_port(len(self.spec.actions if self.spec.candidate_features is None else self.port.items))
        self.connect()

    def grow(self, before: ModelSpec) -> None:
        """Fit what was learnt under `before` to `self.spec`. Raise before changing anything, or not at all."""
        if len(before.actions) != len(self.spec.actions):
            raise InputError(f"{type(self).__name__} cannot take a new action: it has no grow().")

    @property
    def parameters(self) -> float:
        """Roughly how many numbers the model fits. `ceiling` allows more for a larger model."""
        free = sum(1 if f.categories is None else max(len(f.categories) - 1, 0) for f in self.spec.features)
        return len(self.spec.actions) * (1 + free)

    def policy(self, labels: Labels | None = None) -> GreedyPolicy:
        """The greedy policy as the model stands now. `labels` name all items and categories; by default the spec's."""
        return ModelPolicy(self.copy(), labels or self.spec.labels)

    def history(self, length: int, policy: Callable[[], GreedyPolicy] | None = None) -> "PolicyHistory":
        """Where a simulation notes up to `length` greedy policies, to measure their true values afterwards.

        `policy` gives the policy of the moment, where that needs labels or a catalogue.
        """
        return PolicyHistory(policy or self.policy, self.spec.fault)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(actions={len(self.spec.actions)}, features={len(self.spec.features)})"


@kernel()
def _predict_rows(port: ModelPort, fault: Fault, rows: Matrix, means: Matrix) -> None:
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            port.context[0, column] = rows[row, column]
        call(port.predict)
        if fault.raised:
            return
        for action in range(len(port.means)):
            means[row, action] = port.means[action]


class ModelPolicy(GreedyPolicy):
    """The greedy policy of a model that is code, and so cannot be saved."""

    def __init__(self, model: RewardModel, labels: Labels) -> None:
        self.actions = model.spec.actions
        self.features = labels.features
        self._model = model
        model.use_slots(len(self.actions))
        model.port.items[:] = np.arange(len(self.actions))

    def means(self, context: Context) -> NDArray[np.float64]:
        means = np.empty((len(context), len(self.actions)))
        _predict_rows(self._model.port, self._model.spec.fault, context.values, means)
        self._model.spec.fault.check()
        return means

    def body(self) -> dict[str, Any]:
        raise InputError("This policy is a model of your own, and files hold no code. Keep the object, or the log.")

    @classmethod
    def from_body(cls, body: dict[str, Any], labels: Labels) -> Self:
        raise ValueError("files hold no code")


class PolicyHistory:
    """The greedy policies of a simulated run. The step calls `note` each time the run has grown by a thirty-second."""

    probes_per_step = 8  # at most; the world may ask for fewer

    def __init__(self, policy: Callable[[], GreedyPolicy], fault: Fault) -> None:
        self.policies: list[Any] = []
        self.note = python_hook(lambda: self.policies.append(policy()), fault)

    def shortfalls(self, first: int, probes: Integers, starts: Integers, contexts: Matrix, table: Matrix) -> Floats:
        """For each policy from number `first` on, the mean of `table` at its choices on some of the contexts.

        Policy i takes `probes[i]` rows from `starts[i]` on, going round at the end. An infinite cell is an action that
        is not available, and tied actions share equally.
        """
        out = np.zeros(len(probes))
        for index in np.flatnonzero(probes):
            policy = self.policies[first + index]
            rows = (starts[index] + np.arange(probes[index])) % len(table)
            means = np.where(np.isinf(table[rows]), -np.inf, policy.means(Context(policy.features, contexts[rows])))
            tied = means == means.max(axis=1, keepdims=True)
            out[index] = (np.where(tied, table[rows], 0.0).sum(axis=1) / tied.sum(axis=1)).mean()
        return out

    def forget_last(self) -> None:
        self.policies.pop()

    def skip(self, count: int) -> None:
        """Go on after `count` policies whose values are already known."""
        self.policies += [None] * count
