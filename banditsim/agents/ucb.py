"""Upper confidence bounds."""

import math
from typing import Unpack

from banditsim.agents.base import AgentOptions, BuiltInAgent, Decay
from banditsim.agents.scores import ActionScores, decayed
from banditsim.jit.compile import hook


@hook
def _rule(scores: ActionScores) -> None:
    optimism = decayed(scores.size, scores.decay, scores.step)
    bounds = scores.probabilities
    top = -math.inf
    ties = 0.0
    for action in range(len(bounds)):
        bound = scores.means[action] + optimism * scores.widths[action]
        bounds[action] = bound
        ties = (0.0 if bound > top else ties) + (bound >= top)
        top = max(top, bound)
    share = 1.0 if ties == 1 else 1 / ties
    for action in range(len(bounds)):
        bounds[action] = share if bounds[action] == top else 0.0


class UCB(BuiltInAgent):
    """Plays the action with the highest mean + optimism * width (Li, Chu, Langford and Schapire, 2010).

    >>> UCB(optimism=2).probabilities([1.0, 0.5], [0.1, 0.5], step=1).tolist()
    [0.0, 1.0]
    """

    rule = _rule
    parameter = "optimism"

    def __init__(self, *, optimism: float | Decay = 1.0, **options: Unpack[AgentOptions]) -> None:
        super().__init__(**options)
        self.optimism = Decay.of("optimism", optimism)
