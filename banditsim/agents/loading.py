"""Agents by name, and users' classes as agents."""

import importlib
import sys
from pathlib import Path
from typing import Any

from banditsim.agents.base import Agent, AgentOptions
from banditsim.agents.epsilon_greedy import EpsilonGreedy
from banditsim.agents.fixed_split import FixedSplit
from banditsim.agents.thompson import Thompson
from banditsim.agents.top_two import TopTwo
from banditsim.agents.ucb import UCB
from banditsim.errors import InputError, near_miss

BUILT_IN: dict[str, type[Agent]] = {"ucb": UCB, "ts": Thompson, "eg": EpsilonGreedy, "ab": FixedSplit, "toptwo": TopTwo}


class _Adapted(Agent):
    """Any object that has `probabilities`, as an agent."""

    def __init__(self, rule: Any, **options: Any) -> None:
        super().__init__(**options)
        self.rule = rule

    @property
    def probabilities(self) -> Any:
        return self.rule.probabilities

    @property
    def name(self) -> str:
        return type(self.rule).__name__


def as_agent(agent: Any) -> Agent:
    if isinstance(agent, str):
        return load_agent(agent)
    if isinstance(agent, type):
        raise InputError(f"Give an agent, not its class: {agent.__name__}().")
    if isinstance(agent, Agent):
        return agent
    if not callable(getattr(agent, "probabilities", None)):
        raise InputError(f"{type(agent).__name__} is not an agent: it has no probabilities(means, widths, step).")
    return _Adapted(agent)


def import_named(name: str) -> Any:
    """The object that `package.module:name` names. The working folder is searched too, as `python` would."""
    module, _, attribute = name.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise InputError(f"Cannot load {name}: {type(error).__name__}: {error}.") from error


def load_agent(name: str, **options: Any) -> Agent:
    """A built-in agent, or a user's from `package.module:Class`, which runs that module's code."""
    if name not in BUILT_IN and ":" not in name:
        raise InputError(
            f"The agent must be {', '.join(BUILT_IN)} or module:Class, not {name!r}.{near_miss(name, BUILT_IN)}"
        )
    build = BUILT_IN.get(name) or import_named(name)
    shared = {}
    if name not in BUILT_IN:  # a user's class need not accept the options that all agents have
        shared = {key: options.pop(key) for key in list(options) if key in AgentOptions.__annotations__}
    try:
        agent = as_agent(build(**options))
    except TypeError as error:
        raise InputError(f"Cannot build the agent {name}: {error}.") from error
    Agent.__init__(agent, **shared)
    return agent


def built_in_name(agent: Agent) -> str | None:
    """The name that rebuilds this agent from its options, if none of it is a user's code."""
    names = [name for name, kind in BUILT_IN.items() if type(agent) is kind and isinstance(agent.model, str)]
    return names[0] if names else None
