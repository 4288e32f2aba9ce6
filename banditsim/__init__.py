"""Simulate, monitor and analyse contextual-bandit experiments."""

import importlib
from typing import TYPE_CHECKING, Any

from banditsim.errors import DuplicateError as DuplicateError
from banditsim.errors import InputError as InputError
from banditsim.errors import LimitError as LimitError
from banditsim.errors import StorageError as StorageError
from banditsim.errors import UnknownIdError as UnknownIdError
from banditsim.version import __version__ as __version__

if TYPE_CHECKING:
    from banditsim import worlds as worlds
    from banditsim.agents.base import Agent as Agent
    from banditsim.agents.base import Decay as Decay
    from banditsim.agents.clipping import Clipping as Clipping
    from banditsim.agents.conformance import check_agent as check_agent
    from banditsim.agents.epsilon_greedy import EpsilonGreedy as EpsilonGreedy
    from banditsim.agents.fixed_split import FixedSplit as FixedSplit
    from banditsim.agents.learning import LearningAgent as LearningAgent
    from banditsim.agents.learning import RiverBandit as RiverBandit
    from banditsim.agents.thompson import Thompson as Thompson
    from banditsim.agents.top_two import TopTwo as TopTwo
    from banditsim.agents.ucb import UCB as UCB
    from banditsim.data.log import Log as Log
    from banditsim.data.logs.reading import read_log as read_log
    from banditsim.interval import Interval as Interval
    from banditsim.models.base import RewardModel as RewardModel
    from banditsim.offline.evaluation import evaluate as evaluate
    from banditsim.offline.learning import learn_tree as learn_tree
    from banditsim.online import monitors as monitors
    from banditsim.online.estimators.averages import Estimator as Estimator
    from banditsim.online.live.experiment import Experiment as Experiment
    from banditsim.online.logs.monitor import monitor_log as monitor_log
    from banditsim.online.logs.replay import replay_log as replay_log
    from banditsim.online.simulation import processes as processes
    from banditsim.online.simulation.simulator import simulate as simulate
    from banditsim.online.timing import Arrivals as Arrivals
    from banditsim.online.timing import Delay as Delay
    from banditsim.planning.plan import plan as plan
    from banditsim.policies.files import load_policy as load_policy
    from banditsim.policies.search import search_tree as search_tree
    from banditsim.service.client import connect as connect
    from banditsim.studies.scenario import read_scenario as read_scenario
    from banditsim.studies.study import replicate as replicate

# Each name loads on first use, so that importing banditsim costs nothing.
_MODULES = {"worlds": "worlds", "monitors": "online.monitors", "processes": "online.simulation.processes"}
_HOMES = {
    "Agent": "agents.base",
    "UCB": "agents.ucb",
    "Thompson": "agents.thompson",
    "EpsilonGreedy": "agents.epsilon_greedy",
    "FixedSplit": "agents.fixed_split",
    "TopTwo": "agents.top_two",
    "LearningAgent": "agents.learning",
    "RiverBandit": "agents.learning",
    "RewardModel": "models.base",
    "Estimator": "online.estimators.averages",
    "Clipping": "agents.clipping",
    "Decay": "agents.base",
    "check_agent": "agents.conformance",
    "Arrivals": "online.timing",
    "Delay": "online.timing",
    "simulate": "online.simulation.simulator",
    "replicate": "studies.study",
    "read_scenario": "studies.scenario",
    "Experiment": "online.live.experiment",
    "monitor_log": "online.logs.monitor",
    "replay_log": "online.logs.replay",
    "plan": "planning.plan",
    "connect": "service.client",
    "Interval": "interval",
    "Log": "data.log",
    "read_log": "data.logs.reading",
    "load_policy": "policies.files",
    "search_tree": "policies.search",
    "evaluate": "offline.evaluation",
    "learn_tree": "offline.learning",
}
__all__ = ["DuplicateError", "InputError", "LimitError", "StorageError", "UnknownIdError", *_MODULES, *_HOMES]


def __dir__() -> list[str]:
    return sorted(__all__)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"banditsim.{_MODULES[name]}")
    if name not in _HOMES:
        raise AttributeError(f"module 'banditsim' has no attribute {name!r}")
    found = globals()[name] = getattr(importlib.import_module(f"banditsim.{_HOMES[name]}"), name)
    return found
