"""An evaluation's verdict and tables."""

from collections.abc import Iterator, Sequence

from banditsim.interval import Interval, format_number
from banditsim.offline.radii import LARGEST_BREAK_EVEN, radius_in_words
from banditsim.offline.results.diagnostics import count, percent
from banditsim.offline.results.findings import Findings
from banditsim.report.document import Grid, Section

ESTIMATOR_NAMES = {"ips": "IPS", "snips": "SNIPS", "dm": "Direct method", "dr": "Doubly robust"}
_SHIFTS = {"joint": "contexts and outcomes shift", "covariate": "the mix of contexts shifts"}


def outcome(found: Findings) -> str:
    return "cost" if found.is_cost else "reward"


def in_words(interval: Interval, level: float) -> str:
    value, lower, upper = (format_number(x, interval.se) for x in (interval.value, interval.lower, interval.upper))
    if interval.lower is None or interval.upper is None:
        return f"{'unknown' if interval.value is None else value}, with too little evidence for an interval"
    if interval.value is None:
        return f"unknown: anywhere from {lower} to {upper}"
    return f"{value} ({100 * level:g}% interval {lower} to {upper})"


def _comparison(found: Findings, lead: Interval) -> str:
    above, below = lead.lower is not None and lead.lower > 0, lead.upper is not None and lead.upper < 0
    words = "not clearly better or worse" if above == below else "better" if above != found.is_cost else "worse"
    return f"{words}: the difference is {in_words(lead, found.config.level)}"


def _break_even(found: Findings) -> Iterator[str]:
    config = found.config
    for kind, radii in found.break_even.items():
        rival = f"the threshold {config.threshold:g}" if kind == "threshold" else "the baseline"
        if radii.delta == 0:
            yield f"It does not beat {rival}, even with no shift."
            continue
        until, sure = (
            f"at every radius up to {LARGEST_BREAK_EVEN:g}" if delta is None else f"up to radius {delta:.3g}"
            for delta in (radii.delta, radii.confident_delta)
        )
        confidence = "though never" if radii.confident_delta == 0 else f"and {sure}"
        yield f"It beats {rival} {until}, {confidence} with {100 * config.level:g}% confidence."


def verdict(found: Findings) -> Iterator[str]:
    config, featured = found.config, found.featured
    plain = found.in_units(found.curve.interval(0.0))
    if config.estimator != "plain" or not featured.delta:
        yield f"With no shift, the mean {outcome(found)} of {found.name} is {in_words(plain, config.level)}."
    if featured.delta and featured.value is not None:
        yield (
            f"If {_SHIFTS[config.shift]} by up to radius {featured.delta:g}, the mean {outcome(found)} is at worst "
            f"{in_words(featured, config.level)}."
        )
    if config.baseline is not None and found.differences is not None:
        first = min(found.differences, key=lambda each: each.delta)
        where = f"at radius {first.delta:g}" if first.delta else "with no shift"
        yield f"Beside {config.baseline.weighting.target.name} {where}, it is {_comparison(found, first)}."
    yield from _break_even(found)
    if (there := found.population) is not None:
        yield f"In the new population its mean {outcome(found)} is {in_words(there, config.level)}."


def _shown(interval: Interval) -> Interval:
    return Interval(interval.value, interval.se, interval.lower, interval.upper)


def _values(found: Findings) -> Section:
    columns = ["Radius", f"Worst mean {outcome(found)}", "Std. error", "Effective rows"]
    rows: list[list[object]] = [
        [each.delta, _shown(each), each.se, round(found.curve.worst_case_rows(each.delta))] for each in found.values
    ]
    if found.differences is not None:
        columns.append("Minus baseline")
        rows = [[*row, _shown(lead)] for row, lead in zip(rows, found.differences, strict=True)]
    notes = [radius_in_words(found.featured.delta)] if found.featured.delta else []
    return Section("Value under shift", Grid(columns, rows), notes=notes)


def _estimators(found: Findings) -> Section:
    rows = [[ESTIMATOR_NAMES[name], each, each.se] for name, each in found.estimators.items() if each is not None]
    notes = []
    if found.curve.weighting.rows is None:
        notes.append("The log was read in pieces, so the estimators that need a model were left out.")
    elif found.curve.weighting.rows.log.context is None:
        notes.append("Name the context (--context) to add the direct method and doubly robust estimates.")
    return Section(
        "Estimators, with no shift", Grid(["Estimator", f"Mean {outcome(found)}", "Std. error"], rows), notes=notes
    )


def _favoured(found: Findings) -> Iterator[Section]:
    heading = f"Who grows in the worst case at radius {found.featured.delta:g}"
    if found.favoured:
        rows = [[each.description, percent(each.share), percent(each.worst_case_share)] for each in found.favoured]
        yield Section(heading, Grid(["Group", "As logged", "Worst case"], rows))
    elif found.favoured is not None:
        yield Section(heading, notes=["No group of one feature clearly does worse than the rest."])


def _population(found: Findings) -> Iterator[Section]:
    if (there := found.population) is None:
        return
    rows: list[list[object]] = [[f"Mean {outcome(found)}", _shown(there)]]
    rows += [["Minus baseline", there.difference]] if there.difference is not None else []
    rows += [["Effective rows", round(there.effective_rows)], ["KL distance from the log", there.distance]]
    note = f"To cover a shift of this size in any direction, use --delta {there.suggested_delta:g}."
    yield Section("New population", Grid(["", ""], rows), notes=[note])


def _evidence(found: Findings) -> Section:
    overlap = found.overlap
    rows = [
        ["Rows", f"{found.rows:,}, of which {overlap.sample.totals.count:,} match the policy"],
        ["Effective rows", count(found.effective_rows)],
        ["Mean weight", f"{overlap.mean_weight:.3f} (near 1 if all is well)"],
        ["Largest weights", ", ".join(map(count, overlap.largest_weights())) or "none"],
        ["Without support", percent(overlap.unsupported) if overlap.unsupported else "none found"],
        ["Context", found.config.context],
    ]
    return Section("Evidence", Grid(["", ""], rows), notes=found.config.notes)


def sections(found: Findings) -> list[Section]:
    return [_values(found), *_population(found), *_favoured(found), _estimators(found), _evidence(found)]


def ranking(policies: Sequence[Findings]) -> Iterator[str]:
    """Which policy leads with no shift, and at the radius that the first one features."""
    radii, level = policies[0].config.radii, policies[0].config.level
    for delta in sorted({min(radii), min(each.featured.delta for each in policies)}):
        known = [each for each in policies if each.at(delta).value is not None]
        if known:
            best = max(known, key=lambda each: each.curve.value(delta))
            where = f"At radius {delta:g}" if delta else "With no shift"
            yield f"{where}, {best.name} looks best: {outcome(best)} {in_words(best.at(delta), level)}."
    if policies[0].config.baseline is None:
        yield "To see whether one policy's lead over another is more than chance, give the other as the baseline."
    for each in policies:
        if each.differences is not None:
            lead = min(each.differences, key=lambda found: found.delta)
            yield f"Beside the baseline at radius {lead.delta:g}, {each.name} is {_comparison(each, lead)}."


def side_by_side(policies: Sequence[Findings]) -> Section:
    radii = policies[0].config.radii
    rows = [[each.name, round(each.effective_rows), *map(_shown, each.values)] for each in policies]
    columns = ["Policy", "Effective rows", *(f"Radius {delta:g}" for delta in radii)]
    return Section(f"Worst mean {outcome(policies[0])}", Grid(columns, rows))
