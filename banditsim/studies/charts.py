"""A study's charts. Unless they are paired, bands and whiskers reach two Monte Carlo standard errors."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from banditsim.online.simulation.replicate import Columns
from banditsim.report.document import BarChart, Chart, Line, LineChart
from banditsim.studies import metrics
from banditsim.studies.comparison import FEW_GROUPS, Group, half_width, regret_ratios
from banditsim.studies.metrics import TOO_FEW, Estimate, Summary
from banditsim.studies.numbers import interval_name, verdict_name

_MOST_LINES = 7
_MOST_PANELS = 24
_STOP_POINTS = 200

Measure = Callable[[Columns], Estimate]


def _line(label: str, steps: Sequence[int], figure: Estimate, *, is_share: bool) -> Line:
    lower = figure.value - 2 * figure.error
    upper = figure.value + 2 * figure.error
    return Line(label, steps, figure.value, *((lower.clip(0, 1), upper.clip(0, 1)) if is_share else (lower, upper)))


def _curve(summary: Summary, measure: Measure, *, with_all_runs: bool) -> Estimate:
    """The last point is that of the tables, which rests on every run."""
    figure = measure(summary.table.history())
    if with_all_runs:
        figure.value[-1], figure.error[-1], _ = measure(summary.final)
    return figure


def _over_time(
    title: str,
    y_label: str,
    series: Sequence[tuple[str, Summary, Measure]],
    levels: Mapping[str, float] | None = None,
    *,
    is_share: bool = False,
    with_all_runs: bool = True,
) -> LineChart:
    lines = [
        _line(
            label, [*s.table.looks, s.setting.steps], _curve(s, measure, with_all_runs=with_all_runs), is_share=is_share
        )
        for label, s, measure in series
    ]
    gaps = np.diff(np.asarray(lines[0].x))
    return LineChart(title, "decisions", y_label, lines, levels or {}, log_x=len(gaps) > 2 and gaps[-1] > 4 * gaps[0])


def _of_estimator(estimator: str, name: str) -> Measure:
    return lambda runs: metrics.of_estimator(runs, estimator)[name]


def _recent(name: str) -> Measure:
    return lambda history: metrics.since_last_look(history)[f"recent_{name}"]


def _nominal(summaries: Sequence[Summary]) -> dict[str, float]:
    return {f"promised: {100 * summary.config.level:g}%": summary.config.level for summary in summaries}


def _histories(summaries: Sequence[Summary], estimators: Sequence[str]) -> list[Chart]:
    """For one setting a line for each estimator; for several, a line for each setting."""
    alone = len(summaries) == 1

    def lines(name: str, some: Sequence[str]) -> list[tuple[str, Summary, Measure]]:
        return [(interval_name(e) if alone else s.name, s, _of_estimator(e, name)) for s in summaries for e in some]

    groups = {"": estimators} if alone else {f", {interval_name(estimator)}": [estimator] for estimator in estimators}
    of, first = next(iter(groups.items()))
    exploring = [(s.name or "exploring", s, _recent("exploration")) for s in summaries]
    if alone:
        exploring.append(("to try a little-known action", summaries[0], _recent("forced")))
    values = [(s.name or "true value", s, lambda runs: metrics.mean(runs["true_policy"])) for s in summaries]
    calibration = [
        *(
            _over_time(
                f"Coverage{name}",
                "share that held the truth",
                lines("coverage", some),
                _nominal(summaries),
                is_share=True,
            )
            for name, some in groups.items()
        ),
        _over_time(f"Bias{of}", "estimate minus true value", lines("bias", first), {"no bias": 0}),
        _over_time(f"Standard error over spread{of}", "ratio", lines("se_ratio", first), {"ideal": 1}),
    ]
    return [
        *calibration * (alone or summaries[0].table.replications >= TOO_FEW),
        _over_time("The policy learnt so far", "true value", values),
        _over_time(f"Width{of}", "upper minus lower bound", lines("width", first)),
        _over_time("Exploration", "chance since the last look", exploring, is_share=True, with_all_runs=False),
    ]


def _bars(title: str, value_label: str, figures: Mapping[str, Estimate], *, most: float = np.inf) -> BarChart:
    values, errors = (np.array([float(figure[part]) for figure in figures.values()]) for part in (0, 1))
    lower = (values - 2 * errors).clip(0, most)
    upper = (values + 2 * errors).clip(0, most)
    return BarChart(title, value_label, list(figures), values, lower, upper)


def _ends(summaries: Sequence[Summary], estimators: Sequence[str]) -> list[Chart]:
    if len(summaries) == 1:
        coverage = {interval_name(estimator): summaries[0].estimator(estimator)["coverage"] for estimator in estimators}
        return [_bars("Coverage", "share of runs", coverage, most=1)]
    coverages = {e: {s.name: s.estimator(e)["coverage"] for s in summaries} for e in estimators}
    return [
        _bars(f"Coverage, {interval_name(name)}", "share of runs", figures, most=1)
        for name, figures in coverages.items()
    ]


def _stopping(summaries: Sequence[Summary]) -> list[Chart]:
    if not any(summary.any_stopped for summary in summaries):
        return []
    if len(summaries) > _MOST_LINES:
        return [_bars("Length of a run", "mean decisions", {s.name: s.run["steps"] for s in summaries})]
    lines = []
    for summary in summaries:
        stopped = summary.final["stopped"]
        steps = np.linspace(0, summary.setting.steps, _STOP_POINTS + 1)
        causes = {verdict_name(name): stopped == name for name in summary.stops.stopped}
        for label, flags in (causes if len(summaries) == 1 else {summary.name: stopped != ""}).items():
            counts = np.searchsorted(np.sort(summary.final["steps"][flags]), steps, "right")
            lines.append(Line(label, steps, counts / len(stopped)))
    return [LineChart("Runs stopped so far", "decisions", "share of runs", lines)]


def _regret_line(label: str, summary: Summary, reference: Summary | None = None) -> Line:
    """With a reference, the band is the interval of the run-by-run difference from it, laid about the curve."""
    steps = [0, *summary.table.looks, summary.setting.steps]
    history = summary.table.history()
    final = summary.final
    curve = np.append(0, _curve(summary, lambda runs: metrics.mean(runs["regret"]), with_all_runs=True).value)
    if reference is summary:
        return Line(label, steps, curve)
    early = history["regret"][:-1]
    last = final["regret"]
    if reference is not None:
        early = early - reference.table.history()["regret"][:-1]
        last = last - reference.final["regret"]
    radius = np.hstack([0, *(half_width(metrics.mean(part), summary.config.level) for part in (early, last))])
    return Line(label, steps, curve, curve - radius, curve + radius)


def _regret_panel(group: Group) -> Chart:
    first = group.members[0]
    title = f"Regret: {group.name}" if group.name else "Regret"
    if len(group.members) > _MOST_LINES or not first.table.looks:
        return _bars(title, "mean reward lost", {group.label(member): member.run["regret"] for member in group.members})
    lines = [_regret_line(group.label(member), member, first) for member in group.members]
    bands = f"bands: {100 * first.config.level:g}% for the difference from {group.label(first)}"
    return LineChart(
        title, f"decisions\n{bands}" if first.table.replications > 1 else "decisions", "reward lost so far", lines
    )


def _regret(summaries: Sequence[Summary], groups: Sequence[Group]) -> list[Chart]:
    """A panel for each world, or whatever else the compared settings have in common."""
    if groups and all(group.measure for group in groups):
        ratios = regret_ratios(groups) if len(groups) > FEW_GROUPS else {}
        title = f"Regret relative to {groups[0].label(groups[0].members[0])}, over all {len(groups):,} comparisons"
        columns = np.array([(ratio.value, ratio.lower, ratio.upper) for ratio in ratios.values()], float).T
        overall = [BarChart(title, "geometric mean", list(ratios), *columns)] if ratios else []
        return [*overall, *map(_regret_panel, groups[:_MOST_PANELS])]
    if len(summaries) > _MOST_LINES or not any(summary.table.looks for summary in summaries):
        return [_bars("Regret", "mean reward lost", {s.name or "regret": s.run["regret"] for s in summaries})]
    lines = [_regret_line(summary.name or "reward lost", summary) for summary in summaries]
    return [LineChart("Regret", "decisions", "reward lost so far", lines)]


def of_study(summaries: Sequence[Summary], groups: Sequence[Group], estimators: Sequence[str]) -> list[Chart]:
    over_time = len(summaries) <= _MOST_LINES and any(summary.table.looks for summary in summaries)
    intervals = (_histories if over_time else _ends)(summaries, estimators)
    regret = _regret(summaries, groups)
    return [*_stopping(summaries), *(regret + intervals if len(summaries) > 1 else intervals + regret)]
