"""Figures over replications, each with its Monte Carlo error.

Replications lie along the last axis of every array, and NaN marks one that has nothing to say.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditsim.online.simulation.replicate import Columns
from banditsim.studies.settings import Setting
from banditsim.worlds import Drift, World

Array = NDArray[Any]

# For each estimator: the column of its value, the stem of its bounds' columns, and the column of what it estimates.
ESTIMATORS = {
    "dream": ("dream", "dream", "true_dream"),
    "current": ("current", "current", "true_current"),
    "sequence": ("dream", "sequence", "true_dream"),
    "mean_reward": ("reward", "reward", "true_dream"),
    "ipw": ("ipw", "ipw", "true_dream"),
    "direct": ("direct", "direct", "true_dream"),
}
OWN, OPTIMAL = "own", "optimal"
PAIRED = {"regret": "regret", "mean_reward": "mean_reward", "policy_value": "true_current", "steps": "steps"}


class Figure(NamedTuple):
    value: Any
    error: Any
    count: Any


def mean(values: Array) -> Figure:
    known = ~np.isnan(values)
    count = known.sum(axis=-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        centre = np.where(known, values, 0).sum(axis=-1) / count
        scatter = np.where(known, (values - centre[..., None]) ** 2, 0).sum(axis=-1)
        return Figure(centre, np.sqrt(scatter / (count - 1) / count), count)


def share(flags: Array, known: Any = True) -> Figure:
    """The error is Agresti and Coull's, which does not vanish when an event was never seen."""
    known = np.broadcast_to(known, flags.shape)
    count, hits = known.sum(axis=-1), (flags & known).sum(axis=-1)
    padded = (hits + 2) / (count + 4)
    with np.errstate(invalid="ignore"):
        return Figure(hits / count, np.where(count, np.sqrt(padded * (1 - padded) / (count + 4)), np.nan), count)


def _ratio(top: Array, bottom: Array) -> Array:
    return np.divide(top, bottom, out=np.full(np.broadcast(top, bottom).shape, np.nan), where=bottom > 0)


def _precision(misses: Array, errors: Array) -> dict[str, Figure]:
    """The spread of estimates about their targets, and the standard error over it. Errors are the delta method's."""
    misses, errors = (np.where(np.isnan(misses + errors), np.nan, values) for values in (misses, errors))
    squares = (misses - mean(misses).value[..., None]) ** 2
    variance, reported = mean(squares), mean(errors)
    spread = np.sqrt(variance.value * _ratio(variance.count, variance.count - 1))
    ratio = _ratio(reported.value, spread)
    influence = _ratio(errors, reported.value[..., None]) - _ratio(squares, 2 * variance.value[..., None])
    return {
        "spread": Figure(spread, _ratio(variance.error, 2 * spread), variance.count),
        "se_ratio": Figure(ratio, ratio * mean(influence).error, variance.count),
    }


def of_estimator(runs: Columns, estimator: str, target: str = OWN) -> dict[str, Figure]:
    name, stem, own = ESTIMATORS[estimator]
    truth, lower, upper = runs[own if target == OWN else "true_optimal"], runs[f"{stem}_lower"], runs[f"{stem}_upper"]
    figures = {
        "coverage": share((lower <= truth) & (truth <= upper), ~np.isnan(lower + upper + truth)),
        "bias": mean(runs[name] - truth),
        **_precision(runs[name] - truth, runs[f"{name}_se"]),
    }
    if target == OWN:
        figures |= {"estimate": mean(runs[name]), "se": mean(runs[f"{name}_se"]), "width": mean(upper - lower)}
    return figures


def of_runs(runs: Columns) -> dict[str, Figure]:
    return {
        **{name: mean(runs[column]) for name, column in PAIRED.items()},
        "optimal_value": mean(runs["true_optimal"]),
        "exploration": mean(_ratio(runs["exploration"], runs["steps"])),
        "forced": mean(_ratio(runs["forced"], runs["steps"])),
        "pending": mean(runs["pending"]),
    }


def since_last_look(history: Columns) -> dict[str, Figure]:
    steps = np.diff(history["steps"], axis=0, prepend=0)
    return {
        f"recent_{name}": mean(_ratio(np.diff(history[name], axis=0, prepend=0), steps))
        for name in ("exploration", "forced")
    }


def _first_change(world: World) -> float:
    return min(world.at, _first_change(world.world), _first_change(world.after)) if isinstance(world, Drift) else np.inf


def _mistakes(runs: Columns, setting: Setting, rules: Mapping[str, Any]) -> Iterator[tuple[str, str, Array]]:
    """Each way to stop in error: its name, the monitor, and the runs in which that monitor's claim is untrue."""
    truth, changes_at = runs["true_dream"], _first_change(setting.world)
    if rule := rules.get("futility"):
        yield "futility", "futility", runs["true_optimal"] >= rule.threshold
        yield "futility_in_hand", "futility", runs["true_current"] >= rule.threshold
    if rule := rules.get("success"):
        yield "success", "success", truth <= rule.threshold
    if "precision" in rules:
        yield "precision", "precision", (truth < runs["sequence_lower"]) | (truth > runs["sequence_upper"])
    if (rule := rules.get("baseline")) and changes_at == np.inf:
        yield "baseline", "baseline", truth - setting.world.true_value(rule.action) <= rule.margin
    yield "drift", "drift", runs["steps"] <= changes_at


class Stops(NamedTuple):
    """By monitor: the share of runs that it stopped, their mean step, and the share of all runs stopped in error."""

    stopped: dict[str, Figure]
    stop_step: dict[str, Figure]
    false_stop: dict[str, Figure]


def of_monitors(runs: Columns, setting: Setting) -> Stops:
    design, stopped = setting.plan()[0], runs["stopped"]
    watching = [*design.rules, *(monitor.name for monitor in design.monitors if hasattr(monitor, "name"))]
    fired = {name: stopped == name for name in (*watching, *np.unique(stopped[stopped != ""]).tolist())}
    mistakes = _mistakes(runs, setting, design.rules)
    return Stops(
        {name: share(flags) for name, flags in fired.items()},
        {name: mean(np.where(flags, runs["steps"], np.nan)) for name, flags in fired.items()},
        {name: share(fired[monitor] & untrue) for name, monitor, untrue in mistakes if monitor in fired},
    )


def everything(runs: Columns, setting: Setting) -> Iterator[tuple[str, str, str, Figure]]:
    """Each figure with its subject (an estimator, a monitor or "run"), its target and its name."""
    for estimator in ESTIMATORS:
        for target in (OWN, OPTIMAL):
            for name, figure in of_estimator(runs, estimator, target).items():
                yield estimator, target, name, figure
    for name, figure in of_runs(runs).items():
        yield "run", OWN, name, figure
    for name, figures in of_monitors(runs, setting)._asdict().items():
        for monitor, figure in figures.items():
            yield monitor, OWN, name, figure
