"""An evaluation's charts."""

from collections.abc import Iterator, Sequence

import numpy as np

from banditsim.offline.estimators.base import Estimator
from banditsim.offline.estimators.differences import Difference
from banditsim.offline.radii import radius_for
from banditsim.offline.results.findings import Findings
from banditsim.offline.results.sentences import baseline_name, new_group
from banditsim.offline.results.tables import ESTIMATOR_NAMES
from banditsim.report.document import BarChart, Chart, Line, LineChart
from banditsim.stats.sums import Floats

_CURVE_POINTS = 12
_RADIUS_AXIS = "Size of the shift (KL radius)"


def _curve_radii(found: Findings) -> Floats:
    """The value falls with the square root of the radius, so they lie closer together near 0."""
    return (max(found.radii) or radius_for(found.estimator.sample)) * np.linspace(0, 1, _CURVE_POINTS) ** 2


def _line(found: Findings, label: str, source: Estimator | Difference, radii: Floats, *, dashed: bool = False) -> Line:
    intervals = [found.in_units(source.interval(delta, found.level)) for delta in radii.tolist()]
    value, lower, upper = found.outcome.columns(intervals)
    return Line(label, radii, value, lower, upper, dashed)


def _mark(found: Findings, kind: str, label: str, radii: Floats) -> dict[str, float]:
    end = found.break_even.get(kind)
    return {label: end.delta} if end and end.delta and end.delta <= radii[-1] else {}


def robust_chart(policies: Sequence[Findings]) -> LineChart:
    first = policies[0]
    outcome = first.outcome
    radii = _curve_radii(first)
    lines = [_line(each, each.name, each.estimator, radii) for each in policies]
    baseline = first.contrast.baseline
    if baseline is not None and baseline.policy.name not in [each.name for each in policies]:
        lines.append(_line(first, baseline_name(first), baseline, radii, dashed=True))
    threshold = first.question.threshold
    levels = {} if threshold is None else {"threshold": outcome.scale * threshold}
    marks = _mark(first, "threshold", "meets threshold", radii) if len(policies) == 1 else {}
    return LineChart("Worst case against radius", _RADIUS_AXIS, outcome.axis(), lines, levels, marks)


def _lead_chart(found: Findings, lead: Difference) -> LineChart:
    radii = _curve_radii(found)
    return LineChart(
        f"Worst difference from {baseline_name(found)}, in one population",
        _RADIUS_AXIS,
        found.outcome.axis(change=True),
        [_line(found, "difference", lead, radii)],
        {"no difference": 0.0},
        _mark(found, "baseline", "lead is gone", radii),
    )


def across_charts(found: Findings) -> Iterator[Chart]:
    """Each group beside the bound for a new one."""
    across = found.across
    if across is None:
        return
    outcome = found.outcome
    groups = list(across.by_group)
    if across.kind == "group" and not all(isinstance(each.name, int | float) for each in groups):
        groups.sort(key=lambda each: (each.value is None, outcome.number_in_units(each.value or 0.0)))
    labels = [each.label for each in groups]
    bound = f"bound for {new_group(across)}"
    name = across.column if across.kind == "group" else across.kind
    value, lower, upper = outcome.columns(groups)
    marks = {bound: outcome.scale * across.value}
    yield BarChart(f"Each {name}, and the {bound}", outcome.axis(), labels, value, lower, upper, marks=marks)
    if across.difference is not None and not found.same_policy:
        value, lower, upper = outcome.columns([each.difference or each for each in groups])
        title = f"The difference from {baseline_name(found)} in each {name}"
        marks = {bound: outcome.scale * across.difference}
        yield BarChart(title, outcome.axis(change=True), labels, value, lower, upper, marks=marks)


def _weights_chart(found: Findings) -> LineChart:
    policy = found.overlap
    scale = policy.row_count / policy.total_mass
    lightest = min(float(block.weights.min()) for block in policy.matched)
    (heaviest,) = policy.largest_weights(1)
    edges = np.geomspace(0.8 * lightest, 1.25 * heaviest / scale, 200)
    counts = np.sum([np.histogram(block.weights, edges)[0] for block in policy.matched], axis=0)
    above = np.cumsum(counts[::-1])[::-1].astype(np.float64)
    line = Line(found.name, edges[:-1] * scale, np.where(above > 0, above, np.nan))
    return LineChart("Importance weights", "Weight", "Rows with at least this weight", [line], log_x=True, log_y=True)


def _answer_chart(found: Findings) -> Iterator[Chart]:
    plain = found.unshifted
    if plain.baseline is not None and not found.same_policy and not found.question.asks_about_shift:
        value, lower, upper = found.outcome.columns([plain, plain.baseline])
        yield BarChart("With no shift", found.outcome.axis(), [found.name, baseline_name(found)], value, lower, upper)


def charts(found: Findings) -> Iterator[Chart]:
    if not found.estimator.sample.count:
        return
    outcome = found.outcome
    yield from across_charts(found)
    yield from _answer_chart(found)
    yield robust_chart([found])
    if found.lead is not None and not found.same_policy and found.lead.unshifted(found.level).value is not None:
        yield _lead_chart(found, found.lead)
    groups = [each for each in found.groups or () if (each.difference or each).value is not None]
    if groups and found.question.by is not None:
        value, lower, upper = outcome.columns([each.difference or each for each in groups])
        axis = outcome.axis(change=found.lead is not None)
        yield BarChart(f"By {found.question.by.column}", axis, [each.label for each in groups], value, lower, upper)
    known = {ESTIMATOR_NAMES[name]: each for name, each in found.estimators.items() if each and each.value is not None}
    if known:
        value, lower, upper = outcome.columns(list(known.values()))
        yield BarChart("Estimators, with no shift", outcome.axis(), list(known), value, lower, upper)
    if found.favoured:
        title = f"Who grows in the worst case at radius {found.featured.delta:g}"
        labels = [each.description for each in found.favoured]
        yield BarChart(title, "Percentage points of the population", labels, [100 * x.growth for x in found.favoured])
    if found.overlap.matched.count:
        yield _weights_chart(found)
