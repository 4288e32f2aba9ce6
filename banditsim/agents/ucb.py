"""Upper confidence bounds."""

from typing import Unpack

import numpy as np

from banditsim.agents.base import AgentOptions, BuiltInAgent, Decay
from banditsim.agents.scores import Menu, decayed, highest


def _rule(menu: Menu) -> None:
    optimism, scores = decayed(menu.size, menu.decay, menu.step), menu.probabilities
    for action in range(len(scores)):
        scores[action] = menu.means[action] + optimism * menu.widths[action]
    best, ties = highest(scores)
    top, share = scores[np.uint64(best)], 1.0
    if ties > 1:
        share /= ties
    for action in range(len(scores)):
        scores[action] = share if scores[action] == top else 0.0


class UCB(BuiltInAgent):
    """Plays the action with the highest mean + optimism * width."""

    rule = _rule
    parameter = "optimism"

    def __init__(self, *, optimism: float | Decay = 1.0, **options: Unpack[AgentOptions]) -> None:
        super().__init__(**options)
        self.optimism = Decay.of("optimism", optimism)
