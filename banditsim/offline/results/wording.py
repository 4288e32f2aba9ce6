"""An evaluation's verdict and tables. The terminal shows what fits one screen, and the report shows the rest."""

from collections import UserList
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from banditsim.errors import listing
from banditsim.interval import Interval, format_number
from banditsim.offline.estimators.robust import DoublyRobust
from banditsim.offline.radii import LARGEST_BREAK_EVEN, radius_in_words
from banditsim.offline.results.diagnostics import count, percent
from banditsim.offline.results.findings import Breakdown, Findings
from banditsim.report.document import Grid, Section

ESTIMATOR_NAMES = {"ips": "IPS", "snips": "SNIPS", "dm": "Direct method", "dr": "Doubly robust"}
SHIFT_WORDS = {"joint": "contexts and outcomes shift", "covariate": "the mix of contexts shifts"}
_VERDICTS = {True: "better", False: "worse", None: "unclear"}
_FAULTS = {
    "counts": "the counts of the actions contradict the propensities",
    "context": "the context predicts the action",
    "independence": "the rows are not independent",
}
_GROUPS_ON_SCREEN = 10


def in_words(interval: Interval, level: float) -> str:
    value, lower, upper = (format_number(x, interval.se) for x in (interval.value, interval.lower, interval.upper))
    if interval.lower is None and interval.upper is None:
        return f"{'unknown' if interval.value is None else value}, with too little evidence for an interval"
    if interval.lower is None or interval.upper is None:
        known, side = (f"at most {upper}", "below") if interval.lower is None else (f"at least {lower}", "above")
        return f"{'unknown' if interval.value is None else value} ({known}; the log cannot bound it {side})"
    if interval.value is None:
        return f"unknown: anywhere from {lower} to {upper}"
    return f"{value} ({100 * level:g}% interval {lower} to {upper})"


def _baseline_name(found: Findings) -> str:
    target = found.compared[-1].weighting.target
    return "the logging policy" if target.is_logged else target.name


def _no_verdict(found: Findings) -> Iterator[str]:
    for check in found.failed_checks:
        through = f" (see {listing(check.columns)})" if check.columns else ""
        yield f"No verdict: {_FAULTS[check.name]}{through}. The figures below cannot be trusted until that is mended."


def _radius_text(delta: float | None) -> str:
    return f"at every radius up to {LARGEST_BREAK_EVEN:g}" if delta is None else f"up to radius {delta:.3g}"


def _break_even(found: Findings) -> Iterator[str]:
    config = found.config
    for kind, radii in found.break_even.items():
        if radii.delta == 0:
            if kind == "threshold":
                yield f"It does not beat the threshold {config.threshold:g}, even with no shift."
        elif kind == "threshold" or found.better:
            claim = f"It beats the threshold {config.threshold:g}" if kind == "threshold" else "The lead survives shift"
            sure = f"and {_radius_text(radii.confident_delta)} with {100 * config.level:g}% confidence"
            sure = "but the log is sure of no radius" if radii.confident_delta == 0 else sure
            yield f"{claim} {_radius_text(radii.delta)} by the estimate, {sure}."


def availability_scope(offered: Breakdown | None, rows: int) -> str:
    return "" if offered is None else f" on the {percent(offered.rows / rows)} of rows where the actions were available"


def _lead_in_words(found: Findings, lead: Interval, better: bool | None) -> str:
    words = "not clearly better or worse" if better is None else _VERDICTS[better]
    return f"it is {words}: the difference in mean {found.outcome} is {in_words(lead, found.config.level)}"


def verdict(found: Findings) -> Iterator[str]:
    config, featured, level = found.config, found.featured, found.config.level
    if found.failed_checks:
        yield from _no_verdict(found)
        return
    offered, scope = found.where_available, availability_scope(found.where_available, found.rows)
    if found.lead is not None:
        where = "" if found.population is None else " in the logged population"
        lead = _lead_in_words(found, found.in_units(found.lead.unshifted), found.better)
        yield f"Beside {_baseline_name(found)}{where}{scope}, {lead}."
    if (there := found.population) is not None:
        if there.difference is not None:
            yield f"In the new population, {_lead_in_words(found, there.difference, there.better)}."
        yield (
            f"Allowing only for the new population's mix of contexts, the mean {found.outcome} of {found.name} there "
            f"is {in_words(there, level)}. If people with the same context respond differently, the log cannot show it."
        )
    if offered is not None:
        yield f"The mean {found.outcome} of {found.name}{scope} is {in_words(offered, level)}."
    elif config.estimator != "plain" or not featured.delta:
        plain = found.in_units(found.estimator.interval(0.0))
        where = "With no shift" if found.population is None else "In the logged population"
        yield f"{where}, the mean {found.outcome} of {found.name} is {in_words(plain, level)}."
    if featured.delta and featured.value is not None:
        worst = in_words(featured, level)
        yield f"If {SHIFT_WORDS[config.shift]} by up to radius {featured.delta:g}, that mean is at worst {worst}."
    yield from _break_even(found)


def _shown(interval: Interval | None) -> Interval | None:
    return interval and Interval(interval.value, interval.se, interval.lower, interval.upper)


def _basis(found: Findings) -> str:
    units = found.overlap.sums.unit_mass
    of_units = "" if units is None else f" of {int((units > 0).sum()):,} units"
    costs = listing(f"{action} {cost:g}" for action, cost in found.config.action_costs.items())
    return f"{found.rows:,} rows{of_units}. Context: {found.config.context}." + (
        f" Action costs: {costs}." if costs else ""
    )


def _values(found: Findings) -> Section:
    columns = ["Radius", f"Worst mean {found.outcome}", "Effective rows"]
    rows: list[list[object]] = [
        [each.delta, _shown(each), round(found.estimator.worst_case_rows(each.delta))] for each in found.values
    ]
    notes = [radius_in_words(found.featured.delta)] if found.featured.delta else []
    if found.differences is not None:
        columns.append("Worst difference")
        rows = [[*row, _shown(lead)] for row, lead in zip(rows, found.differences, strict=True)]
        if notes and not isinstance(found.estimator, DoublyRobust):
            notes[0] += (
                " Under shift the difference is a safe bound; --shift covariate gives the one for contexts alone."
            )
        if any(each.value is not None and each.width is None for each in found.differences if each.delta):
            notes.append("A bound is n/a where outcomes more extreme than any logged would decide it.")
    return Section("Value under shift", Grid(columns, rows), notes=[*notes, _basis(found)])


def _label(part: Breakdown) -> str:
    return "(empty)" if part.name is None else str(part.name)


def _breakdown_grid(found: Findings, title: str, parts: Sequence[Breakdown], *, judged: bool) -> Grid:
    columns = [title, "Rows", f"Mean {found.outcome}" if judged else "Mean"]
    rows: list[list[object]] = [[_label(each), each.rows, _shown(each)] for each in parts]
    if found.lead is not None:
        columns += ["Minus baseline", "Verdict"][: 1 + judged]
        withheld = bool(found.failed_checks or found.failed_group_check)
        rows = [
            [*row, each.difference, "withheld" if withheld else _VERDICTS[each.better]][: len(columns)]
            for row, each in zip(rows, parts, strict=True)
        ]
    return Grid(columns, rows)


def _group_notes(found: Findings, groups: Sequence[Breakdown]) -> list[str]:
    notes = []
    if found.failed_group_check is not None:
        notes.append(f"These figures cannot be trusted, because {found.config.by} predicts the action.")
    elif found.lead is not None:
        notes.append(f"A difference within a group is an effect only if {found.config.by} was known before the action.")
    if any((each.difference or each).value is None for each in groups):
        notes.append(
            "A figure is n/a where the group has far fewer rows of a policy's actions than the propensities imply, or "
            "none. Its bounds allow the missing rows any logged outcome."
        )
    return notes


def _breakdowns(found: Findings) -> Iterator[Section]:
    if found.guardrails:
        yield Section("Guardrails, with no shift", _breakdown_grid(found, "Outcome", found.guardrails, judged=False))
    if (groups := found.groups) is None:
        return
    by, level = str(found.config.by), found.config.level
    notes = [f"Each interval stands alone, so about 1 group in {1 / (1 - level):.0f} will miss by chance."]
    notes += _group_notes(found, groups)
    if len(groups) > _GROUPS_ON_SCREEN:
        largest = sorted(groups, key=lambda each: -each.rows)[:_GROUPS_ON_SCREEN]
        more = [f"{notes[0]} The report and --json have all {len(groups)} groups.", *notes[1:]]
        yield Section(f"The largest groups by {by}", _breakdown_grid(found, by, largest, judged=True), notes=more)
    grid = _breakdown_grid(found, by, groups, judged=True)
    yield Section(f"By {by}, with no shift", grid, notes=notes, detail=len(groups) > _GROUPS_ON_SCREEN)


class _LazyRows(UserList[list[object]]):
    """Rows that need a model or a search. Only the report reads them, so printing a result does not pay for them."""

    def __init__(self, make: Callable[[], list[list[object]]]) -> None:
        self._make = make

    @cached_property
    def data(self) -> list[list[object]]:  # type: ignore[override]
        return self._make()


def _estimators(found: Findings) -> Section:
    def rows() -> list[list[object]]:
        return [[ESTIMATOR_NAMES[name], each, each.se] for name, each in found.estimators.items() if each is not None]

    notes = []
    if found.estimator.weighting.rows is None:
        notes.append("The log was read in pieces, so the estimators that need a model were left out.")
    elif found.estimator.weighting.rows.log.context is None:
        notes.append("Name the context (--context) to add the direct method and doubly robust estimates.")
    grid = Grid(["Estimator", f"Mean {found.outcome}", "Std. error"], _LazyRows(rows))
    return Section("Estimators, with no shift", grid, notes=notes, detail=True)


def _favoured(found: Findings) -> Iterator[Section]:
    def rows() -> list[list[object]]:
        groups = [
            [each.description, percent(each.share), percent(each.worst_case_share)] for each in found.favoured or ()
        ]
        return [[*group] for group in groups] or [["No group of one feature clearly does worse than the rest", "", ""]]

    if found.can_name_groups:
        heading = f"Who grows in the worst case at radius {found.featured.delta:g}"
        yield Section(heading, Grid(["Group", "As logged", "Worst case"], _LazyRows(rows)), detail=True)


def _population(found: Findings) -> Iterator[Section]:
    if (there := found.population) is None:
        return
    rows: list[list[object]] = [[f"Mean {found.outcome}", _shown(there)]]
    rows += [["Minus baseline", there.difference]] if there.difference is not None else []
    rows += [["Effective rows", round(there.effective_rows)], ["KL distance of its contexts", there.distance]]
    note = f"To cover a shift of this size in any direction, use --delta {there.suggested_delta:g}."
    if found.estimator.is_saturated(there.suggested_delta):
        note = "A shift of this size in the outcomes too could leave only the worst of them, so no radius is of use."
    yield Section("New population", Grid(["", ""], rows), notes=[note])


def _evidence(found: Findings) -> Section:
    overlap = found.overlap
    rows = [
        ["Rows", f"{found.rows:,}, of which {overlap.sample.totals.count:,} match the policy"],
        ["Effective rows", count(found.effective_rows)],
        ["Mean weight", f"{overlap.mean_weight:.3f} (near 1 if all is well)"],
        ["Largest weights", ", ".join(map(count, overlap.largest_weights())) or "none"],
        ["Without support", percent(overlap.unsupported) if overlap.unsupported else "none found"],
        ["Check of the design", "failed" if found.failed_checks else "passed"],
    ]
    return Section("Evidence", Grid(["", ""], rows), detail=True)


def _notes(found: Findings) -> list[Section]:
    return [Section("Notes", notes=found.config.notes)] if found.config.notes else []


def _own_sections(found: Findings) -> list[Section]:
    return [
        _values(found),
        *_population(found),
        *_breakdowns(found),
        *_favoured(found),
        _estimators(found),
        _evidence(found),
    ]


def sections(found: Findings) -> list[Section]:
    return [*_own_sections(found), *_notes(found)]


def _common_radius(policies: Sequence[Findings]) -> float:
    return min(each.featured.delta for each in policies)


def ranking(policies: Sequence[Findings]) -> Iterator[str]:
    """Which policy leads with no shift and under shift, and which differ surely from the baseline."""
    first = policies[0]
    if first.failed_checks:
        yield from _no_verdict(first)
        return
    for delta in sorted({min(first.config.radii), _common_radius(policies)}):
        if known := [each for each in policies if each.at(delta).value is not None]:
            best = max(known, key=lambda each: each.estimator.value(delta))
            where = f"In its own worst case at radius {delta:g}" if delta else "With no shift"
            yield f"{where}, {best.name} looks best: {best.outcome} {in_words(best.at(delta), first.config.level)}."
    if first.lead is None:
        yield "To see whether one policy's lead over another is more than chance, give the other as the baseline."
        return
    verdicts = [(each.name + availability_scope(each.where_available, each.rows), each.better) for each in policies]
    yield _sure(verdicts, _baseline_name(first))
    if first.population is not None:
        verdicts = [(each.name, each.population.better) for each in policies if each.population is not None]
        yield _sure(verdicts, f"{_baseline_name(first)} in the new population's mix of contexts")


def _sure(verdicts: Sequence[tuple[str, bool | None]], baseline: str) -> str:
    sure = {_VERDICTS[is_so]: [name for name, better in verdicts if better is is_so] for is_so in (True, False)}
    said = [f"Surely {words} than {baseline}: {listing(names)}." for words, names in sure.items() if names]
    return " ".join(said) or f"None is clearly better or worse than {baseline}."


def _summary(found: Findings, delta: float) -> dict[str, object]:
    cells: dict[str, object] = {
        "Policy": found.name,
        f"Mean {found.outcome}": found.in_units(found.estimator.interval(0.0)),
    }
    if delta:
        cells[f"Worst at {delta:g}"] = _shown(found.at(delta))
    if found.lead is not None:
        cells["Minus baseline"] = found.in_units(found.lead.unshifted)
        cells["Verdict"] = _VERDICTS[found.better]
    if found.population is not None:
        cells["New mix of contexts"] = _shown(found.population)
        if found.population.difference is not None:
            cells["Minus baseline there"] = found.population.difference
    for each in found.guardrails:
        cells[f"{each.name}{'' if found.lead is None else ' minus baseline'}"] = each.difference or _shown(each)
    return cells


def side_by_side(policies: Sequence[Findings]) -> list[Section]:
    """One table of all policies, and one of their groups; then each policy's own sections, for the report."""
    first = policies[0]
    rows = [_summary(each, _common_radius(policies)) for each in policies]
    notes = [
        f"{each.name} is {'judged' if each.lead is None else 'set against the baseline'}"
        f"{availability_scope(offered, each.rows)}. Its mean {each.outcome} there is {_shown(offered)}."
        for each in policies
        if (offered := each.where_available) is not None
    ]
    found = [
        Section("Policies", Grid(list(rows[0]), [list(row.values()) for row in rows]), notes=[*notes, _basis(first)])
    ]
    if (groups := first.groups) is not None:
        shown = sorted(sorted(range(len(groups)), key=lambda at: -groups[at].rows)[:_GROUPS_ON_SCREEN])
        parts = [[(each.groups or [])[at] for each in policies] for at in shown]
        cells = [[_label(row[0]), *(part.difference or _shown(part) for part in row)] for row in parts]
        what = f"Mean {first.outcome}" + ("" if first.lead is None else " minus the baseline's")
        grid = Grid([str(first.config.by), *(each.name for each in policies)], cells)
        more = [f"These are the largest. The report and --json have all {len(groups)} groups."]
        notes = more * (len(shown) < len(groups)) + _group_notes(first, [part for row in parts for part in row])
        found.append(Section(f"{what}, by {first.config.by}", grid, notes=notes))
    for each in policies:
        found += [replace(part, heading=f"{each.name}: {part.heading}", detail=True) for part in _own_sections(each)]
    return [*found, *_notes(first)]
