"""What every world provides, and what follows from it: checked draws, logs under a fixed policy, and true values."""

import contextlib
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from banditsim import limits
from banditsim.data.features import Context, Feature
from banditsim.data.labels import label_indices
from banditsim.data.log import Log
from banditsim.errors import InputError, check_choice, check_count, check_number, listing
from banditsim.jit.compile import kernel
from banditsim.jit.draws import Draws, EvenDraws, key_of, uniform_at
from banditsim.jit.structs import IntegerMatrix, Integers, Matrix
from banditsim.worlds.noise import Array, Bounds, Noise, check_bounds
from banditsim.worlds.rows import Codes, RowFormat, Rows, as_array, as_rows, check_outcomes

Mixture = Sequence[tuple["World", Array]]

_REFERENCE_ROWS = 2**17
_REFERENCE_CELLS = 2**23


class World(ABC):
    """A population of contexts with a mean reward for each action. It holds no state: runs can share one.

    A subclass sets `name`, `actions`, `features` and `noise`, and gives `rows`, which returns `Rows` and takes all
    randomness from its `draws`. Everything else reads it by `draw`, which checks shapes, codes, offers and bounds.

    >>> from banditsim.worlds import Rates
    >>> world = Rates([0.10, 0.12])
    >>> round(world.optimal, 2), round(world.true_value(0), 2), len(world.log(1_000))
    (0.12, 0.1, 1000)
    """

    name: str
    actions: tuple[Any, ...]
    features: tuple[Feature, ...]
    noise: Noise
    action_features: Context | None = None  # a row for each action
    most_steps: int | None = None
    probes_per_step = 8  # reference rows that measure the true value behind each step of a run
    _is_formula = False  # values that are sound by construction need no pass over them; a subclass does not inherit it

    @abstractmethod
    def rows(self, draws: Draws) -> Rows:
        """Contexts and mean rewards for the steps of `draws`, as a pure function of its keys and steps."""

    def draw(self, draws: Draws) -> Rows:
        """`rows`, checked and laid out for compiled code. Anything wrong is an `InputError` that names the world."""
        with self._naming_errors():
            check = self._format.check_layout if vars(type(self)).get("_is_formula") else self._format.check
            return check(as_rows(self.rows(draws)), len(draws))

    def rewards(self, rows: Rows, draws: Draws, columns: int = 1) -> Array:
        """The checked reward of every action in every row. With one column of noise, all actions share one draw."""
        with self._naming_errors():
            table = self.noise.observed(rows.means, self.noise.shocks(draws, columns))
            return check_outcomes("rewards", table, rows.means.shape, self.bounds)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if str(error).startswith("The world "):
                raise
            raise type(error)(f"The world {getattr(self, 'name', type(self).__name__)!r}: {error}") from error

    @functools.cached_property
    def _format(self) -> RowFormat:
        with self._naming_errors():
            self._check_declaration()
            bounds = check_bounds(self.bounds)
            count = min(self.most_steps or 2, 2)
            first = as_rows(self.rows(Draws([0], 0, count)))
            form = RowFormat(
                features=tuple(self.features),
                has_missing=tuple(self.has_missing),
                actions=len(self.actions),
                bounds=bounds,
                has_units=first.unit is not None,
                has_availability=first.available is not None,
                metric_names=tuple(first.metrics or ()),
            )
            form.check(first, count)
        return form

    def _check_declaration(self) -> None:
        for name, kind in (("name", str), ("actions", Sequence), ("features", Sequence), ("noise", Noise)):
            value = getattr(self, name, None)
            if not isinstance(value, kind):
                raise InputError(f"{name} must be a {kind.__name__}, not {value!r}.")
        count = check_actions(len(self.actions))
        if not all(isinstance(feature, Feature) for feature in self.features):
            raise InputError("features must be a tuple of Feature.")
        as_array("has_missing", np.array(self.has_missing, bool), (len(self.features),), np.bool_)
        if self.noise.in_kernel:
            as_array("the deviations of its noise", self.noise.deviations, (count,))
            noise_low, noise_high = self.noise.bounds or (-np.inf, np.inf)
            low, high = check_bounds(self.bounds) or (noise_low, noise_high)
            if self.noise.deviations.any() and not (low <= noise_low and noise_high <= high):
                raise InputError(f"its noise would take rewards outside its bounds, {low:g} to {high:g}.")
        items = self.action_features
        if items is not None:
            if not isinstance(items, Context):
                raise InputError("action_features must be a Context with a row for each action.")
            as_array("action_features", items.values, (count, len(items.features)))

    @property
    def has_missing(self) -> tuple[bool, ...]:
        """Which features can be missing."""
        return (False,) * len(self.features)

    @property
    def has_units(self) -> bool:
        return self._format.has_units

    @property
    def has_availability(self) -> bool:
        return self._format.has_availability

    @property
    def metric_names(self) -> tuple[str, ...]:
        return self._format.metric_names

    @property
    def bounds(self) -> Bounds:
        """The range of rewards, where whoever ran the experiment would know it. One side may be infinite."""
        return self.noise.bounds

    @property
    def reference_rows(self) -> int:
        return min(_REFERENCE_CELLS // (len(self.features) + len(self.actions)) + 2**14, _REFERENCE_ROWS)

    @functools.cached_property
    def reference(self) -> Rows:
        """Rows that stand for the whole population. Any stretch of them is a fair sample too."""
        return self.draw(EvenDraws([key_of("reference")], 0, self.reference_rows))

    @functools.cached_property
    def shortfalls(self) -> Array:
        """How far each action falls below the best on offer, on each reference row; infinite where not on offer."""
        rows = self.reference
        gaps = rows.best[:, None] - rows.means
        return gaps if rows.available is None else np.where(rows.available, gaps, np.inf)

    @functools.cached_property
    def optimal(self) -> float:
        """The mean reward of always taking the best action on offer."""
        return float(self.reference.best.mean())

    def mixture(self, steps: Codes) -> Mixture:
        """The unchanging worlds that this one is made of, with their shares at each of the steps."""
        return [(self, np.ones(len(steps)))]

    def settings(self) -> dict[str, object]:
        return {"world": self.name, "noise": self.noise.describe()}

    def __repr__(self) -> str:
        options = "".join(f"; {name}: {value}" for name, value in self.settings().items() if name != "world")
        return f"{type(self).__name__}({self.name!r}; actions: {listing(self.actions, 5)}{options})"

    def logging_probabilities(self, rows: Rows) -> Array:
        return np.full(rows.means.shape, 1 / len(self.actions))

    def log(self, rows: int, policy: Any = None, *, seed: int = 0, sticky: bool = False) -> Log:
        """A log of a fixed policy: by default the world's own, which is uniform except in `Regions`.

        A policy is an action, has `.predict`, or is a function from contexts to actions or to a table of probabilities.
        With `sticky`, the action is drawn once for each unit.

        >>> from banditsim.worlds import Regions
        >>> log = Regions().log(5_000, seed=1)
        """
        size = 8 * check_count("rows", rows) * (len(self.features) + 4 * len(self.actions))
        limits.check_limit("Bytes in this log", size, limits.LOG_BYTES, "Draw several logs with different seeds.")
        draws = Draws([key_of("log", check_count("seed", seed, at_least=0))], 0, rows)
        drawn = self.draw(draws)
        probabilities = self._probabilities(policy, drawn)
        if sticky and drawn.unit is not None:
            uniform = uniform_by_unit(draws, "action", drawn.unit)[:, None]
        else:
            uniform = draws.uniform("action")
        cumulative = probabilities.cumsum(axis=1)
        action = (cumulative < uniform * cumulative[:, -1:]).sum(axis=1, dtype=np.int32)
        rewards = self.rewards(drawn, draws, len(self.actions))
        played = (np.arange(rows), action)
        extra: dict[str, Any] = {"available": drawn.available, "action_features": self.action_features}
        if drawn.unit is not None:
            units, index = np.unique(drawn.unit, return_inverse=True)
            extra |= {"unit_index": index.astype(np.int32), "units": tuple(units.tolist())}
        if drawn.metrics:
            extra["metrics"] = {name: table[played] for name, table in drawn.metrics.items()}
        return Log.from_indices(
            actions=self.actions,
            action_index=action,
            reward=rewards[played],
            propensity=probabilities[played],
            context=Context(self.features, drawn.context),
            probabilities=probabilities,
            full_rewards=rewards,
            **{name: value for name, value in extra.items() if value is not None},
        )

    def true_value(self, policy: Any, delta: float = 0.0, shift: str = "joint") -> float:
        """A policy's mean reward, or its lowest one over all populations within KL distance `delta`.

        A policy keeps to the actions on offer. Where it wants none of them, it takes one at random. The joint worst
        case is refused for rewards with a long tail below, and for returning users unless rewards are 0 or 1.

        >>> from banditsim.worlds import Regions
        >>> value = Regions().true_value(lambda rows: np.where(rows[:, 5] < 0.6, 1, 0), delta=0.1)
        """
        check_choice("shift", shift, ("joint", "covariate"))
        means = self.reference.means
        probabilities = self._probabilities(policy, self.reference)
        used = probabilities > 0
        if check_number("delta", delta, at_least=0) == 0:
            return self.optimal - float((probabilities * np.where(used, self.shortfalls, 0)).sum(axis=1).mean())
        if shift == "joint" and self.has_units and not self.noise.binary:
            raise InputError("With returning users, the joint worst case is known only for 0/1 rewards.")
        from scipy.optimize import minimize_scalar
        from scipy.special import logsumexp

        expected = (probabilities * means).sum(axis=1)
        weights = probabilities[used] / len(means)

        def loss(log_tilt: float) -> float:
            tilt = np.exp(log_tilt)
            if shift == "covariate":
                return (logsumexp(-tilt * expected, b=1 / len(means)) + delta) / tilt
            return (logsumexp(self.noise.log_laplace(means, tilt)[used], b=weights) + delta) / tilt

        noise = np.abs(self.noise.deviations if self.noise.in_kernel else means).max()
        centre = -np.log(expected.std() + (shift == "joint") * noise + 1e-9)
        return -float(minimize_scalar(loss, bounds=(centre - 15, centre + 15), options={"xatol": 1e-4}).fun)

    def _probabilities(self, policy: Any, rows: Rows) -> Array:
        table = self.logging_probabilities(rows) if policy is None else self._unrestricted(policy, rows)
        if rows.available is None:
            return table
        table = table * rows.available
        table = np.where(table.any(axis=1, keepdims=True), table, rows.available)
        return table / table.sum(axis=1, keepdims=True)

    def _unrestricted(self, policy: Any, rows: Rows) -> Array:
        """The policy's probabilities, which may fall on actions that are not on offer."""
        if hasattr(policy, "predict"):
            takes_offer = rows.available is not None and "available" in inspect.signature(policy.predict).parameters
            offer = {"available": rows.available} if takes_offer else {}
            chosen = policy.predict(Context(self.features, rows.context), **offer)
        else:
            chosen = policy(rows.context) if callable(policy) else policy
        if np.ndim(chosen) == 0:
            chosen = np.repeat(chosen, len(rows.means))
        if np.shape(chosen) == rows.means.shape[:1]:
            return np.eye(len(self.actions))[label_indices(self.actions, chosen)]
        table = np.asarray(chosen, dtype=np.float64)
        if table.shape != rows.means.shape or not (table >= 0).all() or not np.allclose(table.sum(axis=1), 1):
            raise InputError("A policy must give each row one action, or probabilities for all actions that sum to 1.")
        return table


def check_actions(count: int) -> int:
    limits.check_limit("Actions", check_count("actions", count), limits.ACTIONS, "Group similar actions.")
    return count


def check_world(world: Any) -> World:
    if not isinstance(world, World):
        raise InputError(f"The world must be one of banditsim.worlds, such as Cosine(), not {world!r}.")
    return world


@kernel()
def _fill_by_unit(keys: Integers, salt: int, unit: IntegerMatrix, out: Matrix) -> None:
    for run in range(len(keys)):
        for row in range(unit.shape[1]):
            out[run, row] = uniform_at(keys[run] ^ salt, unit[run, row])


def uniform_by_unit(draws: Draws, name: str, unit: Codes) -> Array:
    """A uniform number for each row, which is the same whenever that unit comes in that run."""
    by_run = unit.reshape(len(draws.keys), -1)
    out = np.empty(by_run.shape)
    _fill_by_unit(np.array(draws.keys, dtype=np.int64), key_of("unit", name), by_run, out)
    return out.reshape(-1)
