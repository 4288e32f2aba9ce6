"""Clipping: what is done to an agent's probabilities so that its log supports inference."""

import math
from dataclasses import dataclass
from typing import Any

from banditsim.agents.scores import ActionScores, decayed, mix
from banditsim.errors import InputError, check_choice, check_count, check_number
from banditsim.jit.calls import call
from banditsim.jit.compile import inner
from banditsim.jit.structs import Struct, struct
from banditsim.models.base import ModelPort
from banditsim.tuning import BUDGET_SHRINKS_AFTER


@dataclass(frozen=True, kw_only=True)
class Clipping:
    """A uniform warm-up, then three changes to the agent's probabilities, in this order. Zero switches each off.

    warmup: uniform decisions, which are not scored. By default 30, or 5 for each action if that is more.
    clip_rate: force an action whose Gram matrix has a smallest eigenvalue below this share of that of all contexts.
        By default 0.1 / actions; it must stay below 1 / actions, and falls as step ** -clip_decay.
    budget: the largest share of steps that may be forced. It shrinks after 2,500 steps. None is the paper's rule.
    greedy_share: the weight of the greedy action.
    floor: the weight of the uniform choice is floor / sqrt(step).

    Eigenvalue clipping is that of Shen, Cai and Song (2024).

    >>> Clipping(floor=1.0).warmup_for(actions=10)
    50
    """

    warmup: int | None = None
    clip_rate: float | None = None
    clip_decay: float = 0.0
    budget: float | None = 0.005
    greedy_share: float = 0.2
    floor: float = 0.5

    def __post_init__(self) -> None:
        if self.warmup is not None:
            check_count("warmup", self.warmup, at_least=0)
        for name in ("clip_rate", "clip_decay", "budget", "greedy_share"):
            if getattr(self, name) is not None or name in ("clip_decay", "greedy_share"):
                check_number(name, getattr(self, name), at_least=0, at_most=1)
        check_number("floor", self.floor, at_least=0)

    @classmethod
    def of(cls, choice: Any) -> "Clipping":
        """From a Clipping, a dict of its options, or a name: "default", "earn", "paper" or "none"."""
        if isinstance(choice, dict):
            for name in choice:
                check_choice("A clipping option", name, cls.__dataclass_fields__)
            return cls(**choice)
        return choice if isinstance(choice, cls) else _NAMED[check_choice("clipping", choice, _NAMED)]

    def warmup_for(self, actions: int) -> int:
        return max(30, 5 * actions) if self.warmup is None else self.warmup


_NAMED = {
    "default": Clipping(),
    "earn": Clipping(clip_rate=0, floor=0),
    "paper": Clipping(warmup=30, budget=None, greedy_share=0, floor=0),
    "none": Clipping(warmup=0, clip_rate=0, greedy_share=0, floor=0),
}


@struct
class Clipper(Struct):
    derived = ("rate", "decay", "budget", "greedy_share", "floor")

    rate: float
    decay: float
    budget: float  # infinite for none
    greedy_share: float
    floor: float
    forced: int


def new_clipper(clipping: Clipping, actions: int) -> Clipper:
    rate = 0.1 / actions if clipping.clip_rate is None else clipping.clip_rate
    if rate * actions >= 1:
        raise InputError(f"clip_rate must be below 1 / actions, which is {1 / actions:g} here, not {rate:g}.")
    budget = math.inf if clipping.budget is None else clipping.budget
    weights = {"greedy_share": clipping.greedy_share, "floor": clipping.floor}
    return Clipper(rate=rate, decay=clipping.clip_decay, budget=budget, **weights)


@inner(forceinline=True)
def clip(clipper: Clipper, model: ModelPort, scores: ActionScores) -> bool:
    """Change the probabilities, and say whether an action was forced."""
    step = scores.step
    forced = False
    rate = decayed(clipper.rate, clipper.decay, step)
    if (
        model.least_coverage < rate * model.total_coverage
        and rate > 0
        and clipper.forced + 1 <= clipper.budget * min(step, math.sqrt(BUDGET_SHRINKS_AFTER * step))
        and model.underexplored.address
    ):
        model.rate = rate
        call(model.underexplored)
        forced = model.action >= 0
        for action in range(len(scores.probabilities) if forced else 0):
            scores.probabilities[action] = action == model.action
    uniform = min(clipper.floor / math.sqrt(step), 1.0)
    mix(scores, (1 - uniform) * (1 - clipper.greedy_share), (1 - uniform) * clipper.greedy_share, uniform)
    return forced
