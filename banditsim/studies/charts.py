"""A study's charts. Bands and whiskers reach two Monte Carlo standard errors."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from banditsim.online.simulation.replicate import Columns
from banditsim.report.document import BarChart, Chart, Line, LineChart
from banditsim.studies import measures
from banditsim.studies.measures import Figure
from banditsim.studies.outcomes import Outcome

_MOST_LINES = 7
_STOP_POINTS = 200

Measure = Callable[[Columns], Figure]


def _line(label: str, steps: Sequence[int], figure: Figure, *, is_share: bool) -> Line:
    lower, upper = figure.value - 2 * figure.error, figure.value + 2 * figure.error
    return Line(label, steps, figure.value, *((lower.clip(0, 1), upper.clip(0, 1)) if is_share else (lower, upper)))


def _curve(outcome: Outcome, measure: Measure, *, with_all_runs: bool) -> Figure:
    """The last point is that of the tables, which rests on every run."""
    figure = measure(outcome.sheet.history())
    if with_all_runs:
        figure.value[-1], figure.error[-1], _ = measure(outcome.final)
    return figure


def _over_time(
    title: str,
    y_label: str,
    series: Sequence[tuple[str, Outcome, Measure]],
    levels: Mapping[str, float] | None = None,
    *,
    is_share: bool = False,
    with_all_runs: bool = True,
) -> LineChart:
    lines = [
        _line(
            label, [*o.sheet.looks, o.setting.steps], _curve(o, measure, with_all_runs=with_all_runs), is_share=is_share
        )
        for label, o, measure in series
    ]
    gaps = np.diff(np.asarray(lines[0].x))
    return LineChart(title, "step", y_label, lines, levels or {}, log_x=len(gaps) > 2 and gaps[-1] > 4 * gaps[0])


def _of_estimator(estimator: str, name: str) -> Measure:
    return lambda runs: measures.of_estimator(runs, estimator)[name]


def _recent(name: str) -> Measure:
    return lambda history: measures.since_last_look(history)[f"recent_{name}"]


def _nominal(outcomes: Sequence[Outcome]) -> dict[str, float]:
    return {f"promised: {100 * outcome.design.level:g}%": outcome.design.level for outcome in outcomes}


def _histories(outcomes: Sequence[Outcome], estimators: Sequence[str]) -> list[Chart]:
    """For one setting a line for each estimator; for several, a line for each setting."""
    alone = len(outcomes) == 1

    def lines(name: str, some: Sequence[str]) -> list[tuple[str, Outcome, Measure]]:
        return [(e if alone else o.setting.name, o, _of_estimator(e, name)) for o in outcomes for e in some]

    groups = {"": estimators} if alone else {f" of {estimator}": [estimator] for estimator in estimators}
    of, first = next(iter(groups.items()))
    regret = [(o.setting.name or "regret", o, lambda runs: measures.mean(runs["regret"])) for o in outcomes]
    exploring = [(o.setting.name or "not greedy", o, _recent("exploration")) for o in outcomes]
    exploring += [("forced", outcomes[0], _recent("forced"))] * alone
    return [
        *(
            _over_time(f"Coverage{name}", "share of runs", lines("coverage", some), _nominal(outcomes), is_share=True)
            for name, some in groups.items()
        ),
        _over_time(f"Bias{of}", "estimate minus true value", lines("bias", first), {"no bias": 0}),
        _over_time(f"Standard error over spread{of}", "ratio", lines("se_ratio", first), {"ideal": 1}),
        _over_time(f"Width{of}", "upper minus lower bound", lines("width", first)),
        _over_time("Regret", "regret so far", regret),
        _over_time("Exploration", "chance since the last look", exploring, is_share=True, with_all_runs=False),
    ]


def _bars(title: str, value_label: str, figures: Mapping[str, Figure], *, most: float = np.inf) -> BarChart:
    values, errors = (np.array([float(figure[part]) for figure in figures.values()]) for part in (0, 1))
    lower, upper = (values - 2 * errors).clip(0, most), (values + 2 * errors).clip(0, most)
    return BarChart(title, value_label, list(figures), values, lower, upper)


def _ends(outcomes: Sequence[Outcome], estimators: Sequence[str]) -> list[Chart]:
    if len(outcomes) == 1:
        coverage = {estimator: outcomes[0].estimator(estimator)["coverage"] for estimator in estimators}
        return [_bars("Coverage", "share of runs", coverage, most=1)]
    coverages = {e: {o.setting.name: o.estimator(e)["coverage"] for o in outcomes} for e in estimators}
    return [
        *(_bars(f"Coverage of {name}", "share of runs", figures, most=1) for name, figures in coverages.items()),
        _bars("Regret", "mean reward lost", {o.setting.name: o.run["regret"] for o in outcomes}),
    ]


def _stopping(outcomes: Sequence[Outcome]) -> list[Chart]:
    if not any((outcome.final["stopped"] != "").any() for outcome in outcomes):
        return []
    if len(outcomes) > _MOST_LINES:
        return [_bars("Length of a run", "mean steps", {o.setting.name: o.run["steps"] for o in outcomes})]
    lines = []
    for outcome in outcomes:
        stopped, steps = outcome.final["stopped"], np.linspace(0, outcome.setting.steps, _STOP_POINTS + 1)
        causes = {name: stopped == name for name in outcome.stops.stopped}
        for label, flags in (causes if len(outcomes) == 1 else {outcome.setting.name: stopped != ""}).items():
            counts = np.searchsorted(np.sort(outcome.final["steps"][flags]), steps, "right")
            lines.append(Line(label, steps, counts / len(stopped)))
    return [LineChart("Runs stopped so far", "step", "share of runs", lines)]


def of_study(outcomes: Sequence[Outcome], estimators: Sequence[str]) -> list[Chart]:
    over_time = len(outcomes) <= _MOST_LINES and any(outcome.sheet.looks for outcome in outcomes)
    return [*_stopping(outcomes), *(_histories if over_time else _ends)(outcomes, estimators)]
