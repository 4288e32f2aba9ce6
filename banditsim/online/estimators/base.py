"""What every estimator is, and what it knows of the experiment."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from banditsim.online.records import NEVER
from banditsim.stats.running import Running

Figures = dict[str, NDArray[Any]]

PARTS = ("", "_se", "_lower", "_upper")


@dataclass(frozen=True)
class Setting:
    """The facts of an experiment that its figures depend on, besides its rows."""

    actions: int  # how many are compared one by one; 0 where they are candidates that come and go
    level: float = 0.95
    low: float = -math.inf  # the declared range of rewards
    high: float = math.inf
    finite: bool = False  # use no normal approximation where betting will do
    sticky: bool = False
    exact: bool = True  # the greedy action's propensity is not from an exploration model
    is_tested: bool = True  # the counts of the actions need no test: this engine drew them, or they have had one
    own_draws: bool = True  # banditsim drew them, here or before the log was written
    by_chance: bool = False  # the user has said that absent rewards are missing by chance
    estimated: bool = False  # the propensities were fitted
    rescale: bool = True
    warmup: int = 0
    warm_started: bool = False
    origin: Any = 0.0  # the first reward, from which all are measured
    first_rewarded: int = NEVER  # its step
    parameters: float = 0.0  # of the reward model
    stopped_at: Any = NEVER
    rules: Mapping[str, Any] = field(default_factory=dict)  # the built-in monitors, by name
    named: Mapping[str, int] = field(default_factory=dict)  # the place of the "baseline" and of the "control"
    retired_after: Mapping[int, int] = field(default_factory=dict)  # decisions settled when each action was retired
    metrics: tuple[str, ...] = ()
    to_log: Any = None  # turns a chunk into a `Log`, for a user's estimator

    @property
    def error(self) -> float:
        return 1 - self.level

    def horizon(self, rule: str) -> int:
        return getattr(self.rules.get(rule), "horizon", None) or NEVER


@dataclass(frozen=True)
class OnlineEstimator:
    """`add` turns a `Block` into scores and adds them to the totals, under names that start with its own.

    `figures` reads the totals, and those of the estimators that it `needs`, at each of their ends. A figure has the
    ends along its last axis.
    """

    add: Callable[[Any, Running, Setting], None]
    figures: Callable[[Running, Setting], Figures]
    needs: tuple[str, ...] = ()


def no_scores(block: Any, running: Running, setting: Setting) -> None:
    """For an estimator that only reads the totals of others."""


def no_figures(running: Running, setting: Setting) -> Figures:
    return {}


def named(name: str, columns: Iterable[Any]) -> Figures:
    """A value, its standard error and its bounds under the names that figures have."""
    return {name + part: column for part, column in zip(PARTS, columns, strict=True)}
