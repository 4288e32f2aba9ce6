"""What all agents share: the options of the reward model and of clipping, and the link to the step kernel."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, TypedDict, Unpack

import numpy as np
from numba.extending import is_jitted
from numpy.typing import ArrayLike, NDArray

from banditsim.agents.clipping import Clipping
from banditsim.agents.scores import ActionScores, accept, scores_of
from banditsim.data.features import Feature
from banditsim.errors import InputError, check_choice, check_number
from banditsim.jit.calls import Fault, Hook, compiled_hook, python_hook, run_hook
from banditsim.models.forgetting import AUTOMATIC, check_half_life
from banditsim.models.registry import check_model

Rule = Callable[[ActionScores], None]


@dataclass(frozen=True)
class Decay:
    """A parameter that falls as `start * step ** -power`.

    >>> print(Decay(2, 0.5))
    2 / step^0.5
    """

    start: float
    power: float

    @classmethod
    def of(cls, name: str, given: Any, *, at_most: float | None = None) -> "Decay":
        """From a constant, a Decay, or a dict of `start` and `power`."""
        if isinstance(given, dict) and set(given) == {"start", "power"}:
            given = cls(**given)
        if isinstance(given, cls):
            return cls(check_number(name, given.start, at_least=0), check_number("power", given.power, at_least=0))
        return cls(check_number(name, given, at_least=0, at_most=at_most), 0.0)

    def __str__(self) -> str:
        return f"{self.start:g} / step^{self.power:g}" if self.power else f"{self.start:g}"


class AgentOptions(TypedDict, total=False):
    ridge: float
    clipping: Clipping | str | dict[str, Any]
    rescale: bool
    half_life: float | str | None
    model: Any


@dataclass
class AgentLink:
    """What a run shows its agent, and where the agent leaves the hooks that the step calls."""

    scores: ActionScores
    fault: Fault
    actions: tuple[Any, ...]  # empty where each decision brings its own candidates
    row: Callable[[], tuple[tuple[Feature, ...], NDArray[np.float64]]]  # the features, and the context in hand
    rule: Hook = field(default_factory=Hook)
    learn: Hook = field(default_factory=Hook)  # optional: called with each reward, as it arrives


class Agent:
    """Subclass this and write `probabilities`. An agent is a description: each run works on its own copy.

    ridge: the penalty of each action's linear model.
    clipping: a `Clipping`, or "default", "paper", "none", or "earn", which has no floor and forces no action.
    rescale: standardise features and rewards by what came before, so that units do not matter.
    half_life: "auto" forgets old rows when the model's errors show that the world has changed. A number halves their
        weight after that many rewards. None, or "none" in a file, never forgets.
    model: "ridge", "flexible", a river model that is copied for each action, or a subclass of `RewardModel`.

    >>> class Uniform(Agent):
    ...     def probabilities(self, means, widths, step):
    ...         return np.full(len(means), 1 / len(means))
    """

    ridge: float = 1.0
    clipping: Clipping = Clipping()
    rescale: bool = True
    half_life: float | str | None = AUTOMATIC
    model: Any = "ridge"
    personalises: ClassVar[bool] = True  # whether its choice may depend on the context
    plain: ClassVar[bool] = False  # built in, and rebuilt from `options` alone
    has_state: ClassVar[bool] = False  # asking it may change it, so a preview asks a copy
    saves_quickly: ClassVar[bool] = True  # its `state` can be kept before each decision, to take that back
    needs_actions: ClassVar[bool] = False  # it keeps something for each action, so it cannot take candidates
    fixed_shares: ClassVar[bool] = False  # no monitor may change its probabilities

    def __init__(self, **options: Unpack[AgentOptions]) -> None:
        for name, value in options.items():
            setattr(self, check_choice("An agent's option", name, AgentOptions.__annotations__), value)
        self.ridge = check_number("ridge", self.ridge, above=0)
        self.clipping = Clipping.of(self.clipping)
        if not isinstance(self.rescale, bool):
            raise InputError(f"rescale must be true or false, not {self.rescale!r}.")
        self.half_life = check_half_life(self.half_life)
        self.model = check_model(self.model)

    def probabilities(self, means: NDArray[np.float64], widths: NDArray[np.float64], step: int) -> ArrayLike:
        """One probability for each action, from its mean reward and the uncertainty of that mean.

        Steps count from 1. An action that is not available has a mean of minus infinity.
        """
        raise InputError(f"{self.name} must implement probabilities(means, widths, step).")

    @property
    def name(self) -> str:
        return type(self).__name__

    def options(self) -> dict[str, Any]:
        """Plain values that rebuild the agent, but for any code of the user's."""
        clipping = asdict(Clipping.of(self.clipping))
        shared = {"ridge": self.ridge, "clipping": clipping, "rescale": self.rescale, "half_life": self.half_life}
        if isinstance(self.model, str) and self.model != "ridge":
            shared["model"] = self.model
        return shared

    def own_options(self) -> dict[str, Any]:
        """The plain attributes of a user's agent, so that a report shows them and a resumed run can check them."""
        attributes = getattr(getattr(self.probabilities, "__self__", self), "__dict__", {})
        return {
            name: value
            for name, value in attributes.items()
            if isinstance(value, int | float | str) and name not in AgentOptions.__annotations__
        }

    def attach(self, link: AgentLink) -> None:
        """Put this agent's hooks on the link. A run calls it on its own copy, and again after each new action."""
        scores = link.scores
        if is_jitted(self.probabilities):
            link.rule = compiled_hook(_compiled_rule(self.probabilities), scores)
            return
        probabilities = self.probabilities

        def rule() -> None:
            answer = probabilities(scores.means.copy(), scores.widths.copy(), int(scores.step))
            self._take(scores, answer)

        link.rule = python_hook(rule, link.fault)

    def _take(self, scores: ActionScores, answer: Any) -> None:
        try:
            accept(scores, np.array(answer, dtype=np.float64).ravel())
        except (TypeError, ValueError, OverflowError):
            scores.invalid = 1
        if scores.invalid:
            raise self.invalid_answer(f", not {answer!r}")

    def state(self) -> Mapping[str, ArrayLike]:
        """What the agent has learnt by itself, as arrays for a checkpoint."""
        return {}

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Take back what `state` gave."""

    def __repr__(self) -> str:
        defaults = type(self)().options() if type(self).__module__.startswith("banditsim.") and self.plain else {}
        changed = {name: getattr(self, name) for name, value in self.options().items() if defaults.get(name) != value}
        shown = self.own_options() | changed if defaults else self.own_options()
        words = []
        for name, value in shown.items():
            is_constant = isinstance(value, Decay) and not value.power
            words.append(f"{name}={value.start if is_constant else value!r}")
        return f"{self.name}({', '.join(words)})"

    def invalid_answer(self, detail: str = "") -> InputError:
        return InputError(f"{self.name}.probabilities must return one probability an action, summing to 1{detail}.")


@functools.cache
def _compiled_rule(probabilities: Any) -> Rule:
    def rule(scores: ActionScores) -> None:
        scores.invalid = 1  # stands if the rule raises: an exception cannot leave compiled code
        answer = probabilities(scores.means.copy(), scores.widths.copy(), int(scores.step))
        accept(scores, np.asarray(answer).astype(np.float64))

    return rule


class BuiltInAgent(Agent):
    """An agent whose rule is compiled, with one parameter that may decay."""

    rule: ClassVar[Rule]
    parameter: ClassVar[str]
    plain = True

    def attach(self, link: AgentLink) -> None:
        if type(self).probabilities is not BuiltInAgent.probabilities:  # a subclass has put its own rule in
            super().attach(link)
        else:
            link.rule = self._rule_on(link.scores)

    def _rule_on(self, scores: ActionScores) -> Hook:
        schedule = getattr(self, self.parameter)
        scores.size = schedule.start
        scores.decay = schedule.power
        return compiled_hook(type(self).rule, scores)

    def probabilities(self, means: ArrayLike, widths: ArrayLike, step: int) -> ArrayLike:
        scores = scores_of(means, widths, step)
        run_hook(self._rule_on(scores))
        return scores.probabilities

    def options(self) -> dict[str, Any]:
        return {self.parameter: asdict(getattr(self, self.parameter)), **super().options()}
