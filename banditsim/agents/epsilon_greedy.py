"""Epsilon-greedy."""

from typing import Unpack

from banditsim.agents.base import AgentOptions, BuiltInAgent, Decay
from banditsim.agents.scores import ActionScores, decayed, mix
from banditsim.jit.compile import hook


@hook
def _rule(scores: ActionScores) -> None:
    epsilon = min(decayed(scores.size, scores.decay, scores.step), 1.0)
    mix(scores, 0.0, 1 - epsilon, epsilon)


class EpsilonGreedy(BuiltInAgent):
    """Plays uniformly with probability epsilon, and otherwise the action with the highest mean.

    >>> EpsilonGreedy(epsilon=0.2).probabilities([1.0, 0.5], [0.1, 0.5], step=1).tolist()
    [0.9, 0.1]
    """

    rule = _rule
    parameter = "epsilon"

    def __init__(self, *, epsilon: float | Decay = Decay(1.5, 0.5), **options: Unpack[AgentOptions]) -> None:  # noqa: B008
        super().__init__(**options)
        self.epsilon = Decay.of("epsilon", epsilon, at_most=1)
