"""Epsilon-greedy."""

from typing import Unpack

from banditsim.agents.base import AgentOptions, BuiltInAgent, Decay
from banditsim.agents.scores import Menu, blend, decayed


def _rule(menu: Menu) -> None:
    epsilon = min(decayed(menu.size, menu.decay, menu.step), 1.0)
    blend(menu, 0.0, 1 - epsilon, epsilon)


class EpsilonGreedy(BuiltInAgent):
    """Plays uniformly with probability epsilon, and otherwise the action with the highest mean."""

    rule = _rule
    parameter = "epsilon"

    def __init__(self, *, epsilon: float | Decay = Decay(5.0, 0.5), **options: Unpack[AgentOptions]) -> None:  # noqa: B008
        super().__init__(**options)
        self.epsilon = Decay.of("epsilon", epsilon, at_most=1)
