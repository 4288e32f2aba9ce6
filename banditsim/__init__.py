"""Simulate, monitor and analyse contextual-bandit experiments."""

import importlib
from typing import TYPE_CHECKING, Any

from banditsim.errors import InputError
from banditsim.version import __version__

if TYPE_CHECKING:
    from banditsim import agents, events, monitors, worlds

# Each name loads on first use, so that importing banditsim costs nothing.
_HOMES = {
    "Interval": "interval",
    "Log": "data.log",
    "read_log": "data.logfiles",
    "load_policy": "policies.files",
    "search_tree": "policies.search",
    "evaluate": "offline.evaluation",
    "learn_tree": "offline.learning",
}


def __getattr__(name: str) -> Any:
    if name == "worlds":
        return importlib.import_module("banditsim.worlds")
    if name not in _HOMES:
        raise AttributeError(f"module 'banditsim' has no attribute {name!r}")
    return getattr(importlib.import_module(f"banditsim.{_HOMES[name]}"), name)
