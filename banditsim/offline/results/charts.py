"""An evaluation's charts."""

from collections.abc import Iterator, Sequence

import numpy as np

from banditsim.interval import Interval
from banditsim.offline.estimators.robust import RobustEstimator
from banditsim.offline.radii import radius_for
from banditsim.offline.results.findings import Findings
from banditsim.offline.results.wording import ESTIMATOR_NAMES, outcome
from banditsim.report.document import BarChart, Chart, Line, LineChart
from banditsim.stats.sample import Floats

_CURVE_POINTS = 16


def _columns(intervals: Sequence[Interval]) -> Floats:
    return np.array([(each.value, each.lower, each.upper) for each in intervals], dtype=np.float64).T


def _line(found: Findings, curve: RobustEstimator, radii: Floats, *, dashed: bool = False) -> Line:
    value, lower, upper = _columns([found.in_units(curve.interval(delta)) for delta in radii.tolist()])
    return Line(curve.weighting.target.name, radii, value, lower, upper, dashed)


def robust_chart(policies: Sequence[Findings]) -> LineChart:
    first, config = policies[0], policies[0].config
    largest = max(config.radii) or radius_for(first.curve.sample)
    radii = largest * np.linspace(0, 1, _CURVE_POINTS) ** 2  # the value falls with the square root of the radius
    lines = [_line(each, each.curve, radii) for each in policies]
    if config.baseline is not None and config.baseline.weighting.target.name not in [each.name for each in policies]:
        lines.append(_line(first, config.baseline, radii, dashed=True))
    ends = first.break_even.items() if len(policies) == 1 else ()
    marks = {f"meets {kind}": end.delta for kind, end in ends if end.delta and end.delta <= largest}
    levels = {} if config.threshold is None else {"threshold": config.threshold}
    return LineChart("Worst case against radius", "KL radius", f"Worst mean {outcome(first)}", lines, levels, marks)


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
    if not found.curve.sample.totals.count:
        return
    yield robust_chart([found])
    if known := {
        ESTIMATOR_NAMES[name]: each for name, each in found.estimators.items() if each and each.value is not None
    }:
        yield BarChart(
            "Estimators, with no shift", f"Mean {outcome(found)}", list(known), *_columns(list(known.values()))
        )
    if found.favoured:
        gains = [100 * (each.worst_case_share - each.share) for each in found.favoured]
        title = f"Who grows in the worst case at radius {found.featured.delta:g}"
        yield BarChart(
            title, "Percentage points of the population", [each.description for each in found.favoured], gains
        )
    if found.overlap.sample.totals.count:
        yield _weights_chart(found)
