"""Simulate, monitor and analyse contextual-bandit experiments."""

import importlib
from typing import TYPE_CHECKING, Any

from banditsim.errors import InputError
from banditsim.version import __version__

if TYPE_CHECKING:
    from banditsim import agents, events, monitors, worlds

# Each name loads on first use, so that importing banditsim costs nothing.
_MODULES = {"worlds": "worlds", "monitors": "online.monitors"}
_HOMES = {
    "Agent": "agents.base",
    "UCB": "agents.ucb",
    "Thompson": "agents.thompson",
    "EpsilonGreedy": "agents.epsilon_greedy",
    "Clipping": "agents.clipping",
    "Decay": "agents.base",
    "check_agent": "agents.conformance",
    "Arrivals": "online.events",
    "Delay": "online.events",
    "simulate": "online.simulator",
    "replicate": "studies.study",
    "read_scenario": "studies.scenario",
    "Experiment": "online.experiment",
    "monitor_log": "online.following",
    "replay_log": "online.rejection",
    "Interval": "interval",
    "Log": "data.log",
    "read_log": "data.logfiles",
    "load_policy": "policies.files",
    "search_tree": "policies.search",
    "evaluate": "offline.evaluation",
    "learn_tree": "offline.learning",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"banditsim.{_MODULES[name]}")
    if name not in _HOMES:
        raise AttributeError(f"module 'banditsim' has no attribute {name!r}")
    return getattr(importlib.import_module(f"banditsim.{_HOMES[name]}"), name)
