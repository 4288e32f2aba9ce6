"""The reasons not to trust an evaluation, in words."""

import math
from collections.abc import Iterator

from banditsim import tuning
from banditsim.errors import listing
from banditsim.interval import format_number
from banditsim.offline.radii import radius_for, saturating_radius
from banditsim.offline.results.findings import Findings
from banditsim.offline.results.records import RobustValue
from banditsim.offline.weights import LoadedPolicy, WeightedPolicy
from banditsim.report.outcome import count, percent

_FEW_UNITS = 10
_HEAVY_SHARE = 0.1  # of all weight, on one row


def _support(policy: WeightedPolicy) -> Iterator[str]:
    name = policy.name
    if isinstance(policy, LoadedPolicy):
        yield from policy.target.cautions(policy.log)
    if not policy.matched.count:
        yield f"No support: no row of the log took the action that {name} takes, so the log says nothing about it."
    elif policy.untried:
        half = policy.untried * policy.total_mass / 2
        cause = f"the log never tried what {name} does there"
        if policy.gaps.unavailable > half:
            cause = f"what {name} does is not available there"
        elif policy.gaps.untried <= half:
            cause += f" (the weights average {policy.mean_weight:.3g}, not 1), or the propensities are wrong"
        bounds = "The bounds" if policy.gives_value else "No value is given for the whole of it, and the bounds"
        share = percent(policy.untried)
        yield f"No support for {share} of the population: {cause}. {bounds} allow it any logged outcome."
    if policy.weight_gap > 0:
        yield f"The weights of {name} average {policy.mean_weight:.3g}, not 1, so check the propensities."


def _weights(policy: WeightedPolicy) -> Iterator[str]:
    sample = policy.matched
    if not sample.count:
        return
    (largest,) = policy.largest_weights(1)
    share = largest / (policy.mean_weight * policy.row_count)
    is_heavy = share >= _HEAVY_SHARE and share * sample.count > 5
    if is_heavy or sample.effective_rows < tuning.FEW_ROWS:
        reason = f": one row, of weight {format_number(largest)}, carries {percent(share)} of it" if is_heavy else ""
        yield (
            f"The estimate for {policy.name} rests on only {count(sample.effective_rows)} effective rows of "
            f"{policy.row_count:,}{reason}. Treat it and its interval as rough."
        )
    elif sample.has_units:
        sums, _ = sample.mean_of(lambda rewards: rewards.copy())
        if sums.effective_rows < _FEW_UNITS:
            yield f"The estimate for {policy.name} rests on only {count(float(sums.effective_rows))} effective units."


def policy_warnings(policy: WeightedPolicy) -> list[str]:
    """Those that hold whatever the radius."""
    said = [*_support(policy), *_weights(policy)]
    sample = policy.sample
    if sample.lowest == sample.highest and not policy.extremes.known:
        said.append(
            f"Every row that matches {policy.name} has the same outcome, so it gets no interval: a rare large one "
            "could be missing. If there is a largest possible outcome, give it as --cap."
        )
    return said


def _lacks_worse_bound(found: Findings, value: RobustValue) -> bool:
    return bool(value.se) and (value.upper if found.is_cost else value.lower) is None


def _radii(found: Findings) -> Iterator[str]:
    estimator = found.estimator
    sample = estimator.sample
    if not sample.lowest < sample.highest:
        return
    shifted = sorted((each for each in found.values if each.delta), key=lambda each: each.delta)
    saturated = [each.delta for each in shifted if estimator.is_saturated(each.delta)]
    if saturated:
        worst = "highest cost" if found.is_cost else "minimum reward"
        extreme = format_number(found.outcome.number_in_units(sample.lowest))
        yield (
            f"Radius {saturated[0]:g} is so large that the value of {found.name} is just its {worst}, {extreme}, as at "
            f"every radius from {saturating_radius(sample):.4g}. Try {radius_for(sample):g}."
        )
    shifted = [each for each in shifted if each.delta not in saturated]
    if any(_lacks_worse_bound(found, each) for each in shifted):
        yield (
            f"The log does not show that the worst outcomes of {found.name} thin out quickly. Under shift, worse ones "
            "than any logged could then decide, so that side has no bound unless the outcome is capped."
        )
    elif found.effective_rows >= tuning.FEW_ROWS:
        for each in shifted:
            rows = estimator.worst_case_rows(each.delta)
            if rows < tuning.FEW_ROWS:
                yield (
                    f"At radius {each.delta:g} the worst case for {found.name} rests on {count(rows)} effective rows. "
                    "Outcomes worse than any logged would matter there, so the true value may be worse still."
                )
                break
    unbounded = [each.delta for each in found.values if estimator.value(each.delta) == math.inf]
    if unbounded:
        yield (
            f"The plain estimator is unbounded at radius {max(unbounded):g}, because the weights of {found.name} "
            f"average {found.overlap.mean_weight:.4g}, less than 1. The stable estimator has no such gap."
        )


def _population(found: Findings) -> Iterator[str]:
    there = found.population
    if there is None:
        return
    if there.uncovered:
        yield (
            f"No support for {percent(there.uncovered)} of the new population: its {listing(there.columns)} lies "
            "outside anything in the log. The bounds allow those rows any logged outcome. If that column only names a "
            "site or a period, leave it out of the context."
        )
    elif there.effective_rows < tuning.FEW_ROWS or there.value is None:
        yield (
            f"The log hardly covers the new population, which differs most in {listing(there.columns)}. There, "
            f"{found.name} has only {count(there.effective_rows)} effective rows."
        )


def _across(found: Findings) -> Iterator[str]:
    across = found.across
    if across is None or found.question.across is None:
        return
    empty = int((found.question.across.codes < 0).sum())
    if empty:
        yield f"{empty:,} rows have no {across.column}, and are left out of the bound for a new {across.kind}."
    if across.groups < len(across.by_group):
        yield (
            f"{len(across.by_group) - across.groups:,} of the {len(across.by_group):,} {across.kind}s in "
            f"{across.column} are left out, because the log hardly tried there what the policies do."
        )


def warnings_of(found: Findings) -> list[str]:
    is_full = found.question.estimator == "full"
    said = found.question.warnings
    for estimator in () if is_full else found.contrast.estimators:
        said += policy_warnings(estimator.policy)
    if found.question.asks_about_shift and (is_full or found.overlap.gives_value):
        said += _radii(found)
    return list(dict.fromkeys([*said, *_population(found), *_across(found)]))
