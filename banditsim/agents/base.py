"""What all agents share: the options of the reward model and of clipping, and the link to the step kernel."""

import copy
import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, TypedDict, Unpack

import numpy as np
from numba.extending import is_jitted
from numpy.typing import ArrayLike, NDArray

from banditsim.agents.clipping import Clipping
from banditsim.agents.scores import Menu, accept, new_menu, survey
from banditsim.errors import InputError, check_choice, check_number
from banditsim.jit.calls import Hook, compiled_hook, python_hook, run_hook

Rule = Callable[[Menu], None]


@dataclass(frozen=True)
class Decay:
    """A parameter that falls as `start * step ** -power`."""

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
    half_life: float | None
    model: Any


class Agent:
    """Subclass this and write `probabilities`. An agent is a description: each run works on its own copy.

    ridge: the penalty of each action's linear model.
    clipping: a `Clipping`, or "default", "paper" or "none".
    rescale: standardise features and rewards by what came before, so that units do not matter.
    half_life: forget old rows, halving their weight after this many rewards.
    model: a river regressor, copied for each action, that gives the means in place of the linear model.
    """

    ridge: float = 1.0
    clipping: Clipping = Clipping()
    rescale: bool = True
    half_life: float | None = None
    model: Any = None

    def __init__(self, **options: Unpack[AgentOptions]) -> None:
        for name, value in options.items():
            setattr(self, check_choice("An agent's option", name, AgentOptions.__annotations__), value)
        self.ridge = check_number("ridge", self.ridge, above=0)
        self.clipping = Clipping.of(self.clipping)
        if not isinstance(self.rescale, bool):
            raise InputError(f"rescale must be true or false, not {self.rescale!r}.")
        if self.half_life is not None:
            check_number("half_life", self.half_life, at_least=1)
        if self.model is not None and not (hasattr(self.model, "learn_one") and hasattr(self.model, "predict_one")):
            raise InputError("model must be a river regressor: an object with learn_one and predict_one.")

    def probabilities(self, means: NDArray[np.float64], widths: NDArray[np.float64], step: int) -> ArrayLike:
        """One probability for each action, from its mean reward and the uncertainty of that mean.

        Steps count from 1. An action that is not available has a mean of minus infinity.
        """
        raise InputError(f"{self.name} must implement probabilities(means, widths, step).")

    @property
    def name(self) -> str:
        return type(self).__name__

    def options(self) -> dict[str, Any]:
        """Plain values that rebuild the agent, but for its own code and its `model`."""
        clipping = asdict(Clipping.of(self.clipping))
        return {"ridge": self.ridge, "clipping": clipping, "rescale": self.rescale, "half_life": self.half_life}

    def own_options(self) -> dict[str, Any]:
        """The plain attributes of a user's agent, so that a report shows them and a resumed run can check them."""
        attributes = getattr(getattr(self.probabilities, "__self__", self), "__dict__", {})
        return {name: value for name, value in attributes.items() if isinstance(value, int | float | str)}

    def attach(self, menu: Menu) -> Hook:
        """The hook through which the step kernel asks this agent about the menu."""
        if is_jitted(self.probabilities):
            return compiled_hook(_compiled_rule(self.probabilities), Menu)
        rule = copy.deepcopy(self).probabilities

        def ask() -> None:
            answer = rule(menu.means.copy(), menu.widths.copy(), int(menu.step))
            try:
                accept(menu, np.array(answer, dtype=np.float64).ravel())
            except (TypeError, ValueError):
                menu.invalid = 1
            if menu.invalid:
                raise self.invalid_answer(f", not {answer!r}")

        return python_hook(ask)

    def invalid_answer(self, detail: str = "") -> InputError:
        return InputError(f"{self.name}.probabilities must return one probability an action, summing to 1{detail}.")


@functools.cache
def _compiled_rule(probabilities: Any) -> Rule:
    def rule(menu: Menu) -> None:
        menu.invalid = 1  # stands if the rule raises: an exception cannot leave compiled code
        answer = probabilities(menu.means.copy(), menu.widths.copy(), int(menu.step))
        accept(menu, np.asarray(answer).astype(np.float64))

    return rule


class BuiltInAgent(Agent):
    """An agent whose rule is compiled, with one parameter that may decay."""

    rule: ClassVar[Rule]
    parameter: ClassVar[str]

    def attach(self, menu: Menu) -> Hook:
        if type(self).probabilities is not BuiltInAgent.probabilities:  # a subclass has put its own rule in
            return super().attach(menu)
        return self._attach_rule(menu)

    def _attach_rule(self, menu: Menu) -> Hook:
        schedule = getattr(self, self.parameter)
        menu.size, menu.decay = schedule.start, schedule.power
        return compiled_hook(type(self).rule, Menu)

    def probabilities(self, means: NDArray[np.float64], widths: NDArray[np.float64], step: int) -> ArrayLike:
        menu = new_menu(len(means))
        menu.means[:], menu.widths[:], menu.step = means, widths, step
        menu.available = int(np.isfinite(menu.means).sum())
        survey(menu)
        run_hook(self._attach_rule(menu), menu)
        return menu.probabilities

    def options(self) -> dict[str, Any]:
        return {self.parameter: asdict(getattr(self, self.parameter)), **super().options()}
