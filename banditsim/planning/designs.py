"""The designs that a plan compares, and what their simulated runs come to."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.online.monitors import Winner
from banditsim.online.simulation.replicate import run_replications
from banditsim.online.timing import Delay
from banditsim.worlds.base import World
from banditsim.worlds.noise import Array

NO_VERDICT = -1

DESCRIPTIONS = {
    "ab_fixed": "an even split that is tested once, at the end",
    "ab": "an even split that stops at a winner",
    "toptwo": "top-two sampling",
    "ts": "Thompson sampling",
    "ts_context": "Thompson sampling on the context",
}

_BATCH = 10  # runs between two looks at the budget
_SETTING_UP = 5_000  # steps that take as long as starting a run
_FEWEST_RUNS, _MOST_RUNS = 30, 400


@dataclass(frozen=True)
class Schedule:
    """The experiment's clock, in steps."""

    per_day: float
    horizon: int
    delay: float
    batch: int

    @property
    def answered(self) -> int:
        """Decisions whose rewards are in by the horizon."""
        return int(self.horizon - self.delay)


@dataclass(frozen=True)
class Question:
    """Which action is best, as `Winner` asks it. Naming the control says that nothing beats it by the margin."""

    control: int | None
    margin: float
    level: float

    def is_right(self, values: Array) -> NDArray[np.bool_]:
        """For each action, whether naming it would be true."""
        leads = values[:, None] - values + np.diag(np.full(len(values), np.inf))
        rounding = 1e-9 * np.abs(values).max()
        right = (leads + self.margin > rounding).all(axis=1)
        return np.asarray(right if self.control is None else right & (leads[:, self.control] > rounding))


@dataclass(frozen=True)
class Runs:
    """For each run: the action named or `NO_VERDICT`, its steps, its regret, and the value of what it then ships."""

    named: NDArray[np.int64]
    steps: Array
    regret: Array
    shipped: Array


@dataclass(frozen=True)
class Design:
    """What one design comes to over its simulated runs.

    power: the share of runs that reach a true verdict by the horizon; `wrong_winner`, a false one.
    false_winner: the share that reach a false verdict when all actions are alike.
    median_steps, median_days: to a verdict; None if most runs have none. `days_range` holds the middle 80% of runs.
    regret: the mean reward lost over the whole horizon, after shipping too, against the best single action.
    shipped_value: the mean outcome of what is shipped. With no verdict that is the control, or else the leader.
    """

    design: str
    power: float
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


def action_values(world: World) -> tuple[Array, Array]:
    """Each action's mean reward, and the value of shipping it. Where it is not on offer, the next best stands in."""
    rows = world.reference
    means = rows.means.mean(axis=0)
    if rows.available is None:
        return means, means
    stand_in = np.take_along_axis(rows.means, np.where(rows.available, means, -np.inf).argmax(axis=1)[:, None], axis=1)
    return means, np.where(rows.available, rows.means, stand_in).mean(axis=0)


def sequential_runs(
    world: World,
    agent: str,
    schedule: Schedule,
    question: Question,
    *,
    budget: float,
    replications: int | None,
    tick: Callable[[float], None],
    **options: Any,
) -> Runs:
    """Run an agent until `Winner` stops it, as often as `budget` steps allow. With features, it ships its policy."""
    control = None if question.control is None else world.actions[question.control]
    options |= {"steps": schedule.horizon, "batch": schedule.batch, "delay": Delay(schedule.delay, "fixed")}
    options |= {"level": question.level, "monitors": [Winner(question.margin, control)]}
    tables, done, spent = [], 0, 0.0
    while done < (replications or _MOST_RUNS) and (replications or done < _FEWEST_RUNS or spent < budget):
        batch = range(done, done := min(done + _BATCH, replications or _MOST_RUNS))
        tables.append(run_replications(world, agent, batch, truth=bool(world.features), arms=True, **options))
        spent += tables[-1]["steps"].sum() + _SETTING_UP * len(batch)
        tick(done / replications if replications else max(done / _MOST_RUNS, min(spent / budget, done / _FEWEST_RUNS)))
    runs = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    fallback = runs["leader"] if question.control is None else question.control
    named = np.select(
        [runs["stopped"] == "winner", runs["stopped"] == "no_winner"], [runs["winner"], fallback], NO_VERDICT
    )
    values = action_values(world)[1]
    shipped = runs["true_policy"] if world.features else values[np.where(named == NO_VERDICT, fallback, named)]
    regret = runs["regret"] - (world.optimal - values.max()) * runs["steps"]
    return Runs(named, runs["steps"], regret + (values.max() - shipped) * (schedule.horizon - runs["steps"]), shipped)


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
    median = float(np.quantile(np.where(decided, runs.steps, np.inf), 0.5, method="lower"))
    first, last = np.quantile(runs.steps / schedule.per_day, [0.1, 0.9])
    rounding = 1e-9 * np.abs(runs.shipped).max() * schedule.horizon
    regret = np.where(np.abs(runs.regret) > rounding, runs.regret, 0.0)
    return Design(
        design=name,
        power=float(np.mean(decided & right[runs.named])),
        false_winner=float(np.mean((null.named != NO_VERDICT) & ~null_right[null.named])),
        wrong_winner=float(np.mean(decided & ~right[runs.named])),
        median_steps=median if median < math.inf else None,
        median_days=median / schedule.per_day if median < math.inf else None,
        days_range=(float(first), float(last)),
        regret=float(regret.mean()),
        regret_se=float(regret.std() / math.sqrt(max(len(decided) - 1, 1))),
        shipped_value=sign * float(runs.shipped.mean()) + 0.0,
        runs=len(decided),
        null_runs=len(null.named),
    )
