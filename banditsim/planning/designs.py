"""The designs that a plan compares, the question that they answer, and what their simulated runs come to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.online.monitors import Winner
from banditsim.worlds.noise import Array

NO_VERDICT = -1
TARGET_POWER = 0.8
FEWEST_RUNS = 30

DESCRIPTIONS = {
    "ab_fixed": "an even split that is tested once, at the end",
    "ab": "an even split that stops at a winner",
    "toptwo": "top-two sampling",
    "ts": "Thompson sampling",
    "ts_context": "Thompson sampling on the context",
}


def agent_of(design: str) -> str:
    return design.partition("_")[0]


@dataclass(frozen=True)
class Schedule:
    """The experiment's clock, in steps."""

    per_day: float
    horizon: int
    delay: float
    batch: int

    @property
    def answered(self) -> int:
        """Decisions whose rewards are in by the last day. This is the horizon that the monitor is given."""
        return int(self.horizon - self.delay)

    def days_for(self, answered: float) -> float:
        return (answered + self.delay) / self.per_day


@dataclass(frozen=True)
class Question:
    """Which action is best, as `Winner` asks it. Naming the control says that nothing beats it by the margin.

    Without `best`, any action that beats the control will do.
    """

    control: int | None
    margin: float
    level: float
    best: bool = True

    def monitor(self, actions: Sequence[Any], horizon: int) -> Winner:
        return Winner(self.margin, None if self.control is None else actions[self.control], horizon, self.best)

    def is_right(self, values: Array) -> NDArray[np.bool_]:
        """For each action, whether naming it would be true."""
        leads = values[:, None] - values + np.diag(np.full(len(values), np.inf))
        rounding = 1e-9 * np.abs(values).max()
        right = (leads + self.margin > rounding).all(axis=1)
        if self.control is None:
            return np.asarray(right)
        if not self.best:
            right = right | (np.arange(len(values)) != self.control)
        return np.asarray(right & (leads[:, self.control] > rounding))


@dataclass(frozen=True)
class Runs:
    """For each run: the action named or `NO_VERDICT`, its steps, its regret, and the value of what it then ships."""

    named: NDArray[np.int64]
    steps: Array
    regret: Array
    shipped: Array


def share_naming(named: NDArray[np.int64], actions: NDArray[np.bool_]) -> float:
    """The share of runs whose verdict is for one of these actions."""
    return float(np.mean((named != NO_VERDICT) & actions[named]))


@dataclass(frozen=True)
class Design:
    """What one design comes to over its simulated runs.

    power: the share of `runs` that reach a true verdict by the last day; `wrong_winner`, a false one.
    false_winner: the share of `null_runs`, in which all actions are alike, that reach a false verdict.
    median_steps, median_days: to a verdict; None if most runs have none. `days_range` holds the middle 80% of runs.
    regret: the mean reward lost up to the last day, after shipping too, against the best single action. It is negative
        if personalising gains more.
    shipped_value: the mean outcome of what is shipped. With no verdict that is the control, or else the leader.
    """

    design: str
    power: float
    power_se: float
    false_winner: float
    wrong_winner: float
    median_steps: float | None
    median_days: float | None
    days_range: tuple[float, float]
    regret: float
    regret_se: float
    shipped_value: float
    runs: int
    null_runs: int


def summarise(
    name: str,
    runs: Runs,
    null: Runs,
    right: NDArray[np.bool_],
    null_right: NDArray[np.bool_],
    schedule: Schedule,
    sign: float,
) -> Design:
    decided = runs.named != NO_VERDICT
    power = share_naming(runs.named, right)
    median = float(np.quantile(np.where(decided, runs.steps, np.inf), 0.5, method="lower"))
    first, last = np.quantile(runs.steps / schedule.per_day, [0.1, 0.9])
    rounding = 1e-9 * np.abs(runs.shipped).max() * schedule.horizon
    regret = np.where(np.abs(runs.regret) > rounding, runs.regret, 0.0)
    return Design(
        design=name,
        power=power,
        power_se=math.sqrt(power * (1 - power) / len(decided)),
        false_winner=share_naming(null.named, ~null_right),
        wrong_winner=share_naming(runs.named, ~right),
        median_steps=median if median < math.inf else None,
        median_days=median / schedule.per_day if median < math.inf else None,
        days_range=(float(first), float(last)),
        regret=float(regret.mean()),
        regret_se=float(regret.std() / math.sqrt(max(len(decided) - 1, 1))),
        shipped_value=sign * float(runs.shipped.mean()) + 0.0,
        runs=len(decided),
        null_runs=len(null.named),
    )
