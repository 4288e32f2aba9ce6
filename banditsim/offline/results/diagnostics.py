"""The reasons not to trust an evaluation, in words."""

import math
from collections.abc import Iterator

from banditsim.interval import format_number
from banditsim.offline.estimators.robust import RobustEstimator
from banditsim.offline.radii import radius_for, saturating_radius
from banditsim.offline.results.findings import Findings

FEW_ROWS, _FEW_UNITS = 30, 10
_HEAVY_SHARE = 0.1  # of all weight, on one row


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{share:.1%}" if share >= 0.00095 else f"{100 * share:.1g}%"


def count(rows: float) -> str:
    return f"{rows:,.0f}" if rows >= 100 else f"{rows:.3g}"


def _support(estimator: RobustEstimator) -> Iterator[str]:
    overlap, name = estimator.weighting.overlap, estimator.weighting.target.name
    if estimator.weighting.rows is not None:
        yield from estimator.weighting.target.cautions(estimator.weighting.rows.log)
    if not overlap.sample.totals.count:
        yield f"No support: no row of the log took the action that {name} takes, so the log says nothing about it."
    elif share := overlap.unsupported:
        sums = overlap.sums
        cause = f"the log never tried what {name} does there"
        if sums.unavailable / sums.mass > share / 2:
            cause = f"what {name} does is not available there"
        elif sums.untried / sums.mass <= share / 2:
            cause += f" (the weights average {overlap.mean_weight:.3g}, not 1), or the propensities are wrong"
        bounds = "The bounds" if overlap.gives_value else "No value is given for the whole of it, and the bounds"
        yield f"No support for {percent(share)} of the population: {cause}. {bounds} allow it any logged outcome."
    if overlap.weight_gap > 0:
        yield f"The weights of {name} average {overlap.mean_weight:.3g}, not 1, so check the propensities."


def _weights(estimator: RobustEstimator) -> Iterator[str]:
    overlap, name = estimator.weighting.overlap, estimator.weighting.target.name
    totals = overlap.sample.totals
    if not totals.count:
        return
    largest = overlap.largest_weights(1)[0]
    share = largest / (overlap.mean_weight * overlap.sums.rows)
    heavy = share >= _HEAVY_SHARE and share * totals.count > 5
    if heavy or totals.effective_rows < FEW_ROWS:
        reason = f": one row, of weight {format_number(largest)}, carries {percent(share)} of it" if heavy else ""
        yield (
            f"The estimate for {name} rests on only {count(totals.effective_rows)} effective rows of "
            f"{overlap.sums.rows:,}{reason}. Treat it and its interval as rough."
        )
    elif overlap.sample.effective_units < _FEW_UNITS:
        yield f"The estimate for {name} rests on only {count(overlap.sample.effective_units)} effective units."


def _radii(found: Findings) -> Iterator[str]:
    estimator, radii = found.estimator, [delta for delta in sorted(found.config.radii) if delta]
    totals, worst = estimator.sample.totals, "highest cost" if found.is_cost else "minimum reward"
    extreme = format_number(0.0 - totals.lowest if found.is_cost else totals.lowest)
    saturated = [delta for delta in radii if estimator.is_saturated(delta)]
    if totals.lowest == totals.highest:
        yield f"Every row that matches {found.name} has the same outcome, {extreme}, so the log shows no spread."
    elif saturated:
        yield (
            f"Radius {saturated[0]:g} is so large that the value of {found.name} is just its {worst}, {extreme}, as at "
            f"every radius from {saturating_radius(estimator.sample):.4g}. Try {radius_for(estimator.sample):g}."
        )
    thin = [delta for delta in radii if delta not in saturated and estimator.worst_case_rows(delta) < FEW_ROWS]
    worse = [each.upper if found.is_cost else each.lower for each in found.values]
    unbounded = [each.delta for each, bound in zip(found.values, worse, strict=True) if bound is None and each.se]
    if unbounded := sorted(delta for delta in unbounded if delta and delta not in saturated):
        yield (
            f"From radius {unbounded[0]:g}, a few extreme outcomes decide the worst case for {found.name}. Worse ones "
            "that the log missed would too, so that side has no bound. Cap the outcome, or use --shift covariate."
        )
    elif thin and found.effective_rows >= FEW_ROWS:
        rows = count(estimator.worst_case_rows(thin[0]))
        yield (
            f"At radius {thin[0]:g} the worst case for {found.name} rests on {rows} "
            "effective rows. Outcomes worse than any logged would matter there, so the true value may be worse still."
        )


def _population(found: Findings) -> Iterator[str]:
    if (there := found.population) is None:
        return
    if there.uncovered:
        yield (
            f"No support for {percent(there.uncovered)} of the new population: those rows have categories or values "
            "outside anything in the log. The bounds allow them any logged outcome."
        )
    if there.effective_rows < FEW_ROWS:
        yield f"In the new population, {found.name} has only {count(there.effective_rows)} effective rows."


def cautions(found: Findings) -> list[str]:
    estimators = [found.estimator] if found.config.estimator != "full" else []
    estimators += [found.config.baseline] if estimators and found.config.baseline is not None else []
    said = [*(check.message for check in found.failed_checks), *found.config.cautions]
    said += [] if found.failed_group_check is None else [found.failed_group_check.message]
    said += [text for estimator in estimators for text in (*_support(estimator), *_weights(estimator))]
    if not estimators or found.overlap.gives_value:
        said += _radii(found)
        if unbounded := [delta for delta in found.config.radii if found.estimator.value(delta) == math.inf]:
            said.append(
                f"The plain estimator is unbounded at radius {max(unbounded):g}, because the weights of {found.name} "
                f"average {found.overlap.mean_weight:.4g}, less than 1. The stable estimator has no such gap."
            )
    return [*said, *_population(found)]
