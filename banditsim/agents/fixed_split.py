"""A plain A/B/n test."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from banditsim.agents.base import Agent, AgentLink, AgentOptions
from banditsim.agents.clipping import Clipping
from banditsim.agents.scores import ActionScores, mix
from banditsim.data.labels import find_label
from banditsim.errors import InputError, check_number
from banditsim.jit.calls import compiled_hook
from banditsim.jit.compile import hook
from banditsim.jit.structs import Floats, Struct, struct


@struct
class _Split(Struct):
    scores: ActionScores
    shares: Floats


@hook
def _rule(split: _Split) -> None:
    """An even split has no shares of its own, so it also serves candidates."""
    scores = split.scores
    total = 0.0
    for slot in range(len(scores.means)):
        share = split.shares[scores.items[slot]] if len(split.shares) else 1.0
        scores.probabilities[slot] = share if scores.means[slot] > -math.inf else 0.0
        total += scores.probabilities[slot]
    if total > 0:
        mix(scores, 1 / total, 0.0, 0.0)
    else:
        mix(scores, 0.0, 0.0, 1.0)


class FixedSplit(Agent):
    """Plays each action with a fixed share of the decisions, whatever the context and the rewards.

    shares: one for each action, or a dict from actions to shares; they are scaled to sum to 1. By default, even.
    There is no warm-up and no clipping. The share of an action that is not available goes to the others in proportion.

    >>> FixedSplit([3, 1]).probabilities([0.0, 9.0], [1.0, 1.0], step=1).tolist()
    [0.75, 0.25]
    """

    clipping = Clipping.of("none")
    personalises = False
    plain = True
    fixed_shares = True

    def __init__(self, shares: Sequence[float] | Mapping[Any, float] | None = None, **options: Unpack[AgentOptions]):
        super().__init__(**options)
        if self.clipping != FixedSplit.clipping:
            raise InputError("FixedSplit plays exactly its shares, so it takes no clipping.")
        self.shares: Any = None
        if isinstance(shares, Mapping):
            self.shares = {action: check_number("shares", share, at_least=0) for action, share in shares.items()}
        elif shares is not None:
            if isinstance(shares, str) or not hasattr(shares, "__iter__"):
                raise InputError(f"shares must be a list with a number for each action, not {shares!r}.")
            self.shares = [check_number("shares", share, at_least=0) for share in shares]

    def _shares_of(self, actions: Sequence[Any]) -> Floats:
        shares = np.ones(len(actions)) if self.shares is None else np.zeros(len(actions))
        if self.shares is not None and len(self.shares) != len(actions):
            raise InputError(
                f"FixedSplit has {len(self.shares)} shares, and there are {len(actions)} actions. Give one share for "
                "each. Only an even split, with no shares, can take an action that is added later."
            )
        if isinstance(self.shares, dict):
            shares[[find_label(actions, action) for action in self.shares]] = list(self.shares.values())
        elif self.shares is not None:
            shares[:] = self.shares
        if not shares.any():
            raise InputError("At least one of the shares must be above 0.")
        return shares / shares.sum()

    def probabilities(self, means: ArrayLike, widths: ArrayLike, step: int) -> ArrayLike:
        return self._shares_of(range(np.size(means)))

    def attach(self, link: AgentLink) -> None:
        if type(self).probabilities is not FixedSplit.probabilities:
            super().attach(link)
        else:
            shares = np.empty(0) if self.shares is None else self._shares_of(link.actions)
            link.rule = compiled_hook(_rule, _Split(scores=link.scores, shares=shares))

    def options(self) -> dict[str, Any]:
        return {"shares": self.shares, **super().options()}
