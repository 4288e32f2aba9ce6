"""An evaluation's charts."""

from collections.abc import Iterator, Sequence

import numpy as np

from banditsim.interval import Interval
from banditsim.offline.estimators.differences import Difference
from banditsim.offline.estimators.robust import RobustEstimator
from banditsim.offline.radii import radius_for
from banditsim.offline.results.findings import Findings
from banditsim.offline.results.wording import ESTIMATOR_NAMES
from banditsim.report.document import BarChart, Chart, Line, LineChart
from banditsim.stats.sums import Floats

_CURVE_POINTS = 16


def _columns(intervals: Sequence[Interval]) -> Floats:
    return np.array([(each.value, each.lower, each.upper) for each in intervals], dtype=np.float64).T


def _line(found: Findings, estimator: RobustEstimator, radii: Floats, *, dashed: bool = False) -> Line:
    value, lower, upper = _columns([found.in_units(estimator.interval(delta)) for delta in radii.tolist()])
    return Line(estimator.weighting.target.name, radii, value, lower, upper, dashed)


def robust_chart(policies: Sequence[Findings]) -> LineChart:
    first, config = policies[0], policies[0].config
    largest = max(config.radii) or radius_for(first.estimator.sample)
    radii = largest * np.linspace(0, 1, _CURVE_POINTS) ** 2  # the value falls with the square root of the radius
    lines = [_line(each, each.estimator, radii) for each in policies]
    if config.baseline is not None and config.baseline.weighting.target.name not in [each.name for each in policies]:
        lines.append(_line(first, config.baseline, radii, dashed=True))
    end = first.break_even.get("threshold") if len(policies) == 1 else None
    marks = {"meets threshold": end.delta} if end and end.delta and end.delta <= largest else {}
    levels = {} if config.threshold is None else {"threshold": config.threshold}
    return LineChart("Worst case against radius", "KL radius", f"Worst mean {first.outcome}", lines, levels, marks)


def _lead_chart(found: Findings, lead: Difference) -> LineChart:
    end = found.break_even.get("baseline")
    largest = max(found.config.radii) or radius_for(found.estimator.sample)
    radii = largest * np.linspace(0, 1, _CURVE_POINTS // 2) ** 2
    line = Line("difference", radii, *_columns([found.in_units(lead.interval(delta)) for delta in radii.tolist()]))
    marks = {"lead is gone": end.delta} if end and end.delta and end.delta <= largest else {}
    title = "Worst difference from the baseline, in one population"
    return LineChart(title, "KL radius", f"Difference in mean {found.outcome}", [line], {"no difference": 0.0}, marks)


def _weights_chart(found: Findings) -> LineChart:
    sample, sums = found.overlap.sample, found.overlap.sums
    scale = sums.rows / sums.mass
    lightest = min(float(weights.min()) for _, weights in sample)
    edges = np.geomspace(0.8 * lightest, 1.25 * found.overlap.largest_weights(1)[0] / scale, 200)
    counts = np.sum([np.histogram(weights, edges)[0] for _, weights in sample], axis=0)
    above = np.cumsum(counts[::-1])[::-1].astype(np.float64)
    line = Line(found.name, edges[:-1] * scale, np.where(above > 0, above, np.nan))
    return LineChart("Importance weights", "Weight", "Rows with at least this weight", [line], log_x=True, log_y=True)


def charts(found: Findings) -> Iterator[Chart]:
    if not found.estimator.sample.totals.count:
        return
    yield robust_chart([found])
    if found.lead is not None and found.lead.is_known:
        yield _lead_chart(found, found.lead)
    if groups := [each for each in found.groups or () if (each.difference or each).value is not None]:
        label = f"Mean {found.outcome}" + ("" if found.lead is None else " minus the baseline's")
        figures = _columns([each.difference or each for each in groups])
        yield BarChart(f"By {found.config.by}", label, [str(each.name) for each in groups], *figures)
    if known := {
        ESTIMATOR_NAMES[name]: each for name, each in found.estimators.items() if each and each.value is not None
    }:
        yield BarChart(
            "Estimators, with no shift", f"Mean {found.outcome}", list(known), *_columns(list(known.values()))
        )
    if found.favoured:
        gains = [100 * (each.worst_case_share - each.share) for each in found.favoured]
        title = f"Who grows in the worst case at radius {found.featured.delta:g}"
        yield BarChart(
            title, "Percentage points of the population", [each.description for each in found.favoured], gains
        )
    if found.overlap.sample.totals.count:
        yield _weights_chart(found)
