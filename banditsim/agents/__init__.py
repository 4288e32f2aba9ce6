"""Agents turn each action's mean and width into probabilities. Clipping then keeps the log fit for inference."""

from banditsim.agents.base import Agent, Decay
from banditsim.agents.clipping import Clipping
from banditsim.agents.conformance import check_agent
from banditsim.agents.epsilon_greedy import EpsilonGreedy
from banditsim.agents.fixed_split import FixedSplit
from banditsim.agents.learning import LearningAgent, RiverBandit
from banditsim.agents.thompson import Thompson
from banditsim.agents.top_two import TopTwo
from banditsim.agents.ucb import UCB

__all__ = [
    "UCB",
    "Agent",
    "Clipping",
    "Decay",
    "EpsilonGreedy",
    "FixedSplit",
    "LearningAgent",
    "RiverBandit",
    "Thompson",
    "TopTwo",
    "check_agent",
]
