"""Clipping: what is done to an agent's probabilities so that its log supports inference."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from banditsim.agents.scores import Menu, blend, decayed
from banditsim.errors import InputError, check_choice, check_count, check_number
from banditsim.jit.compile import inner
from banditsim.jit.lapack import solve_eigenvalues
from banditsim.jit.structs import Floats, Struct, struct
from banditsim.models.ridge import Ridge

_BUDGET_SHRINKS_AFTER = 2_500  # steps
_RANK_TOLERANCE = 1e-9
_ALL_ACTIONS = -1


@dataclass(frozen=True, kw_only=True)
class Clipping:
    """A uniform warm-up, then three changes to the agent's probabilities, in this order. Zero switches each off.

    warmup: uniform decisions, which are not scored. By default 30, or 5 for each action if that is more.
    clip_rate: force an action whose Gram matrix has a smallest eigenvalue below this share of that of all contexts.
        By default 0.1 / actions; it must stay below 1 / actions, and falls as step ** -clip_decay.
    budget: the largest share of steps that may be forced. It shrinks after 2,500 steps. None is the paper's rule.
    greedy_share: the weight of the greedy action.
    floor: the weight of the uniform choice is floor / sqrt(step).
    """

    warmup: int | None = None
    clip_rate: float | None = None
    clip_decay: float = 0.0
    budget: float | None = 0.04
    greedy_share: float = 0.2
    floor: float = 1.0

    def __post_init__(self) -> None:
        if self.warmup is not None:
            check_count("warmup", self.warmup, at_least=0)
        for name in ("clip_rate", "clip_decay", "budget", "greedy_share"):
            if getattr(self, name) is not None or name in ("clip_decay", "greedy_share"):
                check_number(name, getattr(self, name), at_least=0, at_most=1)
        check_number("floor", self.floor, at_least=0)

    @classmethod
    def of(cls, choice: Any) -> "Clipping":
        """From a Clipping, a dict of its options, or a name: "default", "paper" or "none"."""
        if isinstance(choice, dict):
            for name in choice:
                check_choice("A clipping option", name, cls.__dataclass_fields__)
            return cls(**choice)
        return choice if isinstance(choice, cls) else _NAMED[check_choice("clipping", choice, _NAMED)]

    def warmup_for(self, actions: int) -> int:
        return max(30, 5 * actions) if self.warmup is None else self.warmup


_NAMED = {
    "default": Clipping(),
    "paper": Clipping(warmup=30, budget=None, greedy_share=0, floor=0),
    "none": Clipping(warmup=0, clip_rate=0, greedy_share=0, floor=0),
}


@struct
class Clipper(Struct):
    """Eigenvalues are those of standardised contexts, within the span of all contexts so far.

    One-hot columns leave directions that no context has, and outside the span the test would compare rounding errors.
    Most steps need no solve: an action's eigenvalue only grows, and `upper` bounds that of all contexts from above.
    """

    rate: float
    decay: float
    budget: float  # infinite for none
    greedy_share: float
    floor: float
    forced: int
    scales_of: int  # the refit whose scales the rest is measured in
    unspanned: int  # directions that no context has
    lower: float  # the eigenvalue of all contexts when last solved
    upper: float  # that, plus what later contexts added along its direction
    direction: Floats
    smallest: Floats  # each action's eigenvalue when last solved
    rows_at_solve: Floats


def new_clipper(clipping: Clipping, actions: int, width: int) -> Clipper:
    rate = 0.1 / actions if clipping.clip_rate is None else clipping.clip_rate
    if rate * actions >= 1:
        raise InputError(f"clip_rate must be below 1 / actions, which is {1 / actions:g} here, not {rate:g}.")
    return Clipper(
        rate=rate,
        decay=clipping.clip_decay,
        budget=math.inf if clipping.budget is None else clipping.budget,
        greedy_share=clipping.greedy_share,
        floor=clipping.floor,
        scales_of=-1,
        direction=np.zeros(width),
        smallest=np.zeros(actions),
        rows_at_solve=np.zeros(actions),
    )


@inner(forceinline=True)
def note_context(clipper: Clipper, ridge: Ridge) -> None:
    """Account for the encoded row, which the model is learning."""
    along = 0.0
    for entry in range(len(ridge.encoder.columns)):
        along += ridge.encoder.values[entry] * clipper.direction[np.uint64(ridge.encoder.columns[entry])]
    clipper.upper += along * along


@inner()
def _solve(ridge: Ridge, action: int) -> None:
    """Solve the Gram matrix of standardised contexts, for one action or for all together."""
    sums, matrix, centre, scale = ridge.sums, ridge.solver.matrix, ridge.centre, ridge.scale
    first, stop = (0, len(sums)) if action == _ALL_ACTIONS else (action, action + 1)
    for j in range(len(matrix)):
        shift = centre[j] if j else 0.0
        for k in range(j + 1):
            other, entry = centre[k] if k else 0.0, 0.0
            for a in range(first, stop):
                entry += sums[a, j, k + 1] - other * sums[a, j, 1] - shift * (sums[a, k, 1] - other * sums[a, 0, 1])
            matrix[j, k] = entry / (scale[j] * scale[k]) if scale[j] * scale[k] > 0 else 0.0
    solve_eigenvalues(ridge.solver, action == _ALL_ACTIONS)


@inner()
def _solve_all_contexts(clipper: Clipper, ridge: Ridge) -> None:
    _solve(ridge, int(_ALL_ACTIONS))
    values, unspanned = ridge.solver.eigenvalues, 0
    while unspanned < len(values) - 1 and values[unspanned] <= _RANK_TOLERANCE * values[len(values) - 1]:
        unspanned += 1
    if unspanned != clipper.unspanned or clipper.scales_of != ridge.refitted_at:
        for action in range(len(clipper.smallest)):
            clipper.smallest[action], clipper.rows_at_solve[action] = 0.0, 0.0
    clipper.unspanned, clipper.scales_of = unspanned, ridge.refitted_at
    clipper.lower = clipper.upper = values[unspanned]
    clipper.direction[0] = ridge.solver.matrix[unspanned, 0]
    for j in range(1, len(values)):
        clipper.direction[j] = ridge.solver.matrix[unspanned, j] / ridge.scale[j] if ridge.scale[j] > 0 else 0.0
        clipper.direction[0] -= clipper.direction[j] * ridge.centre[j]


@inner()
def _neediest(clipper: Clipper, ridge: Ridge, menu: Menu, rate: float) -> int:
    """The non-greedy action to force, or -1. Each pass of the loop makes one more of its bounds exact."""
    while True:
        action = -1
        for other in range(len(menu.means)):
            needier = action < 0 or clipper.smallest[other] < clipper.smallest[action]
            if action >= 0 and clipper.smallest[other] == clipper.smallest[action]:
                needier = ridge.sums[other, 0, 1] < ridge.sums[action, 0, 1]
            if needier and -math.inf < menu.means[other] < menu.means[menu.greedy]:
                action = other
        if action < 0:
            return -1
        rows, smallest = ridge.sums[action, 0, 1], clipper.smallest[action]
        if clipper.scales_of != ridge.refitted_at:
            _solve_all_contexts(clipper, ridge)
        elif not smallest < rate * clipper.upper:
            return -1
        elif rows != clipper.rows_at_solve[action] and rows >= len(clipper.direction) - clipper.unspanned:
            _solve(ridge, action)
            found = ridge.solver.eigenvalues[clipper.unspanned]
            clipper.smallest[action] = found if found > _RANK_TOLERANCE * clipper.lower else 0.0
            clipper.rows_at_solve[action] = rows
        elif smallest < rate * clipper.lower:
            return action
        else:
            _solve_all_contexts(clipper, ridge)


@inner(forceinline=True)
def clip(clipper: Clipper, ridge: Ridge, menu: Menu) -> bool:
    """Change the menu's probabilities, and say whether an action was forced."""
    step, needy, suspect = menu.step, -1, clipper.scales_of != ridge.refitted_at
    rate = decayed(clipper.rate, clipper.decay, step)
    for action in range(len(clipper.smallest)):
        suspect |= clipper.smallest[action] < rate * clipper.upper
    if (
        suspect
        and rate > 0
        and clipper.forced + 1 <= clipper.budget * min(step, math.sqrt(_BUDGET_SHRINKS_AFTER * step))
    ):
        needy = _neediest(clipper, ridge, menu, rate)
    if needy >= 0:
        for action in range(len(menu.probabilities)):
            menu.probabilities[action] = action == needy
    uniform = min(clipper.floor / math.sqrt(step), 1.0)
    blend(menu, (1 - uniform) * (1 - clipper.greedy_share), (1 - uniform) * clipper.greedy_share, uniform)
    return needy >= 0
