"""A check that a user's agent keeps the contract that the intervals rest on."""

import copy
from typing import Any

import numpy as np

from banditsim.agents.base import Agent, AgentLink
from banditsim.agents.loading import as_agent
from banditsim.agents.scores import scores_of
from banditsim.errors import InputError
from banditsim.jit.calls import Fault, run_hook


def _situations() -> list[tuple[str, list[float], list[float]]]:
    rng = np.random.default_rng(0)
    return [
        *((f"{k} actions", rng.normal(size=k).tolist(), rng.random(k).tolist()) for k in (2, 3, 10, 50)),
        ("tied means", [0.5, 0.5, 0.5], [1.0, 1.0, 1.0]),
        ("widths of zero", [0.0, 0.0, 0.0], [0.0, 0.0, 0.0]),
        ("large negative means", [-1e9, -2e9, -3e9], [1e3, 1e3, 1e3]),
        ("large positive means", [1e9, 2e9, 3e9], [1e3, 1e3, 1e3]),
        ("tiny means", [1e-9, 2e-9, 3e-9], [1e-10, 1e-10, 1e-10]),
        ("an unavailable action", [0.3, -np.inf, 0.1], [0.2, 0.2, 0.2]),
    ]


def _answer(agent: Agent, means: list[float], widths: list[float], step: int) -> list[float]:
    link = AgentLink(scores_of(means, widths, step), Fault(), tuple(range(len(means))), lambda: ((), np.empty(0)))
    own = copy.deepcopy(agent)
    own.attach(link)
    run_hook(link.rule)
    link.fault.check()
    if link.scores.invalid:
        raise own.invalid_answer()
    return link.scores.probabilities.tolist()


def check_agent(agent: Any) -> None:
    """Raise InputError, naming the situation, if an agent fails to give repeatable probabilities in any of them.

    >>> check_agent("ts")
    """
    agent = as_agent(agent)
    for situation, means, widths in _situations():
        for step in (1, 100, 10**9):
            try:
                with np.errstate(all="ignore"):
                    answers = [_answer(agent, means, widths, step) for _ in range(5)]
            except Exception as error:
                raise InputError(f"{agent.name} fails with {situation} at step {step:,}: {error}") from error
            if any(answer != answers[0] for answer in answers):
                raise InputError(
                    f"{agent.name} gives different answers to the same question ({situation}). Return the "
                    "probabilities, not a draw from them: the draw is made for you, and its probability is logged."
                )
