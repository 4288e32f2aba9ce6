"""Figures over replications, each with its Monte Carlo error.

Replications lie along the last axis of every array, and NaN marks one that has nothing to say.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditsim.data.labels import find_label
from banditsim.interval import defined
from banditsim.online.simulation.replicate import Columns
from banditsim.studies.grid import Setting
from banditsim.studies.tasks import ResultTable
from banditsim.worlds import World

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
OWN = "own"
OPTIMAL = "optimal"
PAIRED = {"regret": "regret", "mean_reward": "mean_reward", "policy_value": "true_policy", "steps": "steps"}
TIDY_COLUMNS = ("step", "subject", "target", "measure", "value", "error", "runs")
TOO_FEW = 30  # replications, to judge an interval by
_STEPS_JUDGED = 512  # at which a changing world is asked what it is


class Estimate(NamedTuple):
    """A figure, its Monte Carlo standard error, and the number of runs behind it."""

    value: Any
    error: Any
    count: Any


def mean(values: Array) -> Estimate:
    known = ~np.isnan(values)
    count = known.sum(axis=-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        centre = np.where(known, values, 0).sum(axis=-1) / count
        scatter = np.where(known, (values - centre[..., None]) ** 2, 0).sum(axis=-1)
        return Estimate(centre, np.sqrt(scatter / (count - 1) / count), count)


def share(flags: Array, known: Any = True) -> Estimate:
    """The error is Agresti and Coull's, which does not vanish when an event was never seen."""
    known = np.broadcast_to(known, flags.shape)
    count = known.sum(axis=-1)
    hits = (flags & known).sum(axis=-1)
    padded = (hits + 2) / (count + 4)
    with np.errstate(invalid="ignore"):
        return Estimate(hits / count, np.where(count, np.sqrt(padded * (1 - padded) / (count + 4)), np.nan), count)


def _ratio(top: Array, bottom: Array) -> Array:
    return np.divide(top, bottom, out=np.full(np.broadcast(top, bottom).shape, np.nan), where=bottom > 0)


def _precision(misses: Array, errors: Array) -> dict[str, Estimate]:
    """The spread of estimates about their targets, and the standard error over it. Errors are the delta method's."""
    misses, errors = (np.where(np.isnan(misses + errors), np.nan, values) for values in (misses, errors))
    squares = (misses - mean(misses).value[..., None]) ** 2
    variance = mean(squares)
    reported = mean(errors)
    spread = np.sqrt(variance.value * _ratio(variance.count, variance.count - 1))
    ratio = _ratio(reported.value, spread)
    influence = _ratio(errors, reported.value[..., None]) - _ratio(squares, 2 * variance.value[..., None])
    return {
        "spread": Estimate(spread, _ratio(variance.error, 2 * spread), variance.count),
        "se_ratio": Estimate(ratio, ratio * mean(influence).error, variance.count),
    }


def of_estimator(runs: Columns, estimator: str, target: str = OWN) -> dict[str, Estimate]:
    """A withheld bound claims nothing, so it is no miss. Coverage counts the runs that gave at least one bound."""
    name, stem, own = ESTIMATORS.get(estimator, (estimator, estimator, "true_dream"))  # else a user's own
    truth = runs[own if target == OWN else "true_optimal"]
    lower = runs[f"{stem}_lower"]
    upper = runs[f"{stem}_upper"]
    lower, upper = (np.where(np.isfinite(bound), bound, np.nan) for bound in (lower, upper))
    judged = ~(np.isnan(lower) & np.isnan(upper) | np.isnan(truth))
    figures = {
        "coverage": share(~((truth < lower) | (truth > upper)), judged),
        "bias": mean(runs[name] - truth),
        **_precision(runs[name] - truth, runs[f"{name}_se"]),
    }
    if target == OWN:
        figures |= {"estimate": mean(runs[name]), "se": mean(runs[f"{name}_se"]), "width": mean(upper - lower)}
        figures["withheld"] = share(np.isnan(lower + upper))
    return figures


def of_runs(runs: Columns) -> dict[str, Estimate]:
    return {
        **{name: mean(runs[column]) for name, column in PAIRED.items()},
        "optimal_value": mean(runs["true_optimal"]),
        "exploration": mean(_ratio(runs["exploration"], runs["steps"])),
        "forced": mean(_ratio(runs["forced"], runs["steps"])),
        **{name: mean(runs[name]) for name in ("pending", "late") if name in runs},
    }


def since_last_look(history: Columns) -> dict[str, Estimate]:
    steps = np.diff(history["steps"], axis=0, prepend=0)
    return {
        f"recent_{name}": mean(_ratio(np.diff(history[name], axis=0, prepend=0), steps))
        for name in ("exploration", "forced")
    }


def _first_change(world: World, steps: int) -> float:
    """The first step whose world is not that of step 0, or infinity if there is none within `steps`."""

    def changed(at: Array) -> Array:
        shares = np.array([share for _, share in world.mixture(np.append(0, at))])
        return (shares[:, 1:] != shares[:, :1]).any(axis=0)

    low = 0
    high = steps - 1
    while True:
        at = np.unique(np.linspace(low, high, _STEPS_JUDGED).astype(np.int64))
        if not (flags := changed(at)).any():
            return np.inf
        low = int(at[flags.argmax() - 1])
        high = int(at[flags.argmax()])
        if high - low <= 1:
            return high


def _action_values(setting: Setting) -> Array | None:
    """Each action's true value in each unchanging part of the world. Actions that come and go have no one value."""
    at = np.linspace(0, setting.steps - 1, _STEPS_JUDGED).astype(np.int64)
    parts = [part for part, share in setting.world.mixture(at) if share.any()]
    return None if setting.world.has_availability else np.array([part.reference.means.mean(axis=0) for part in parts])


def _wrong_verdicts(runs: Columns, setting: Setting, rule: Any) -> Iterator[tuple[str, str, Array]]:
    """In a world that changes, the verdicts of `Winner` are judged if the right answer stays the same."""
    if (values := _action_values(setting)) is None:
        return
    slack = 1e-9 * np.abs(values).max()
    rivals = np.where(np.eye(values.shape[1], dtype=bool), -np.inf, values[:, None, :]).max(axis=2)
    right = values - rivals > slack - rule.margin
    if rule.control is not None:
        gains = values - values[:, [find_label(setting.world.actions, rule.control)]]
        right = (right | (not rule.best)) & (gains > slack)
        worthwhile = (gains > rule.margin + slack).any(axis=1)
        if len(set(worthwhile)) == 1:
            yield "no_winner", "no_winner", np.full(runs["winner"].shape, worthwhile[0])
    if (right == right[0]).all():
        yield "winner", "winner", ~right[0][runs["winner"]]


def _mistakes(runs: Columns, setting: Setting, rules: Mapping[str, Any]) -> Iterator[tuple[str, str, Array]]:
    """Each way to stop in error: its name, the monitor, and the runs in which that monitor's claim is untrue."""
    truth = runs["true_dream"]
    if rule := rules.get("futility"):
        yield "futility", "futility", runs["true_optimal"] >= rule.threshold
        yield "futility_in_hand", "futility", runs["true_policy"] >= rule.threshold
    if rule := rules.get("success"):
        yield "success", "success", truth <= rule.threshold
    if "precision" in rules:
        yield "precision", "precision", (truth < runs["sequence_lower"]) | (truth > runs["sequence_upper"])
    if setting.options.get("processes"):  # they may change the world, which the claims below are about
        return
    changes_at = _first_change(setting.world, setting.steps)
    if (rule := rules.get("baseline")) and changes_at == np.inf and _action_values(setting) is not None:
        yield "baseline", "baseline", truth - setting.world.true_value(rule.action) <= rule.margin
    if rule := rules.get("winner"):
        yield from _wrong_verdicts(runs, setting, rule)
    yield "drift", "drift", runs["steps"] <= changes_at


def of_winners(runs: Columns, setting: Setting) -> dict[Any, Estimate]:
    """For each action that some run named the winner, the share of runs that did."""
    named = runs.get("winner", np.zeros(0, np.int64))  # the first release kept none
    return {setting.world.actions[at]: share(named == at) for at in np.unique(named[named >= 0]).tolist()}


class Stops(NamedTuple):
    """By monitor: the share of runs that it stopped, their mean step, and the share of all runs stopped in error."""

    stopped: dict[str, Estimate]
    stop_step: dict[str, Estimate]
    false_stop: dict[str, Estimate]


def of_monitors(runs: Columns, setting: Setting) -> Stops:
    config = setting.plan()[0]
    stopped = runs["stopped"]
    watching = [name.split()[0] for name in config.rules]  # a guardrail's rule is named with its metric
    watching += ["no_winner"] * (getattr(config.rules.get("winner"), "control", None) is not None)
    watching += [monitor.name for monitor in config.monitors if hasattr(monitor, "name")]
    fired = {name: stopped == name for name in (*watching, *np.unique(stopped[stopped != ""]).tolist())}
    mistakes = _mistakes(runs, setting, config.rules)
    return Stops(
        {name: share(flags) for name, flags in fired.items()},
        {name: mean(np.where(flags, runs["steps"], np.nan)) for name, flags in fired.items()},
        {name: share(fired[monitor] & untrue) for name, monitor, untrue in mistakes if monitor in fired},
    )


def _every_figure(runs: Columns, setting: Setting) -> Iterator[tuple[str, str, str, Estimate]]:
    """Each figure with its subject (an estimator, a monitor, an action or "run"), its target and its name."""
    for estimator in (*ESTIMATORS, *(own.name for own in setting.plan()[0].estimators)):
        for target in (OWN, OPTIMAL):
            for name, figure in of_estimator(runs, estimator, target).items():
                yield estimator, target, name, figure
    for name, figure in of_runs(runs).items():
        yield "run", OWN, name, figure
    for name, figures in of_monitors(runs, setting)._asdict().items():
        for monitor, figure in figures.items():
            yield monitor, OWN, name, figure
    for action, figure in of_winners(runs, setting).items():
        yield str(action), OWN, "winner", figure


class Summary:
    """What came of one setting. Figures are of the runs' ends, and are worked out when first asked for."""

    def __init__(self, setting: Setting, table: ResultTable, name: str) -> None:
        self.setting = setting
        self.table = table
        self.name = name
        self.config = setting.plan()[0]
        self.final = table.final()
        self.estimator = functools.cache(functools.partial(of_estimator, self.final))
        self.winners = of_winners(self.final, setting)
        self.any_stopped = bool((self.final["stopped"] != "").any())

    @functools.cached_property
    def run(self) -> dict[str, Estimate]:
        return of_runs(self.final)

    @functools.cached_property
    def stops(self) -> Stops:
        return of_monitors(self.final, self.setting)

    def tidy_rows(self) -> Iterator[tuple[Any, ...]]:
        """At each look, the figures of the runs that were followed; at the end, those of all runs."""
        history = self.table.history()
        looks = self.table.looks
        last = self.setting.steps
        if looks:
            for *names, figure in _every_figure(history, self.setting):
                yield from ((step, *names, *cells) for step, *cells in zip(looks, *figure, strict=False))
        for *names, figure in _every_figure(self.final, self.setting):
            yield last, *names, float(figure.value), float(figure.error), int(figure.count)
        for name, figure in since_last_look(history).items():
            yield from ((step, "run", OWN, name, *cells) for step, *cells in zip([*looks, last], *figure, strict=True))

    def to_dict(self, estimators: Sequence[str]) -> dict[str, Any]:
        groups: dict[str, dict[str, Estimate]] = {
            measure: {name: self.estimator(name)[measure] for name in ("dream", "current", *estimators)}
            for measure in ("coverage", "withheld", "width", "bias", "se_ratio")
        }
        groups["coverage"]["optimal"] = self.estimator("dream", OPTIMAL)["coverage"]
        never = Estimate(0.0, 0.0, self.table.replications)
        groups |= self.stops._asdict() | {"stopped": {"futility": never, "success": never} | self.stops.stopped}
        groups["winners"] = {str(action): figure for action, figure in self.winners.items()}

        def part(field: str) -> dict[str, Any]:
            nested = {key: {n: defined(getattr(f, field)) for n, f in group.items()} for key, group in groups.items()}
            return nested | {name: defined(getattr(f, field)) for name, f in self.run.items() if name != "steps"}

        facts = {"steps": self.setting.steps, "actions": list(self.setting.world.actions)}
        return facts | part("value") | {"monte_carlo_error": part("error")}
