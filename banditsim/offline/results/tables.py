"""An evaluation's tables. The terminal shows those that answer what was asked, and the report shows them all."""

from collections import UserList
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from banditsim.errors import listing
from banditsim.interval import Interval
from banditsim.offline.radii import radius_in_words
from banditsim.offline.results.findings import Findings
from banditsim.offline.results.question import Question
from banditsim.offline.results.records import Breakdown
from banditsim.offline.results.sentences import (
    VERDICT_WORDS,
    baseline_name,
    cap_words,
    common_radius,
    new_group,
    scope,
)
from banditsim.offline.reward_models import has_context
from banditsim.report.document import Grid, Section
from banditsim.report.outcome import count, percent

ESTIMATOR_NAMES = {"ips": "IPS", "snips": "SNIPS", "dm": "Direct method", "dr": "Doubly robust"}
ROWS_ON_SCREEN = 10

Row = list[object]


class _LazyRows(UserList[Row]):
    """Rows that need a model or a search. Only the report reads them, so printing a result does not pay for them."""

    def __init__(self, make: Callable[[], list[Row]]) -> None:
        self._make = make

    @cached_property
    def data(self) -> list[Row]:  # type: ignore[override]
        return self._make()


def grid_of(rows: Sequence[dict[str, object]]) -> Grid:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return Grid(columns, [[row.get(name, "") for name in columns] for row in rows])


def basis(question: Question, rows: int) -> str:
    """What the figures rest on."""
    said = f"{rows:,} rows" + ("" if question.unit is None else f", one for each {question.unit}")
    if question.rows is not None and question.log.unit_index is not None:
        said += f" of {np.count_nonzero(np.bincount(question.log.unit_index)):,} units"
    said += f". Context: {question.context}."
    if question.action_costs:
        said += f" Action costs: {listing(f'{action} {cost:g}' for action, cost in question.action_costs.items())}."
    return f"Brackets hold {100 * question.level:g}% intervals. {said}"


def allowance_note(comparisons: int, level: float) -> str:
    return (
        f"The verdicts allow for {comparisons:,} comparisons: all are right together with {100 * level:g}% confidence. "
        "So an interval that only just excludes 0 is unclear."
    )


def _shift_table_has_answer(found: Findings) -> bool:
    """Whether the table under shift is on the first screen, and its row for radius 0 has the figures with no shift."""
    return found.question.asks_about_shift and 0 in found.radii and found.contrast.offered is None


def _answer(found: Findings) -> Section:
    outcome = found.outcome
    plain = found.unshifted
    rows: list[dict[str, object]] = [{"Policy": found.name, outcome.heading: outcome.cell(plain)}]
    if plain.baseline is not None and not found.same_policy:
        rows[0][outcome.change_heading()] = outcome.cell(plain.difference, change=True)
        rows.append({"Policy": baseline_name(found), outcome.heading: outcome.cell(plain.baseline)})
    return Section(
        f"With no shift{scope(found)}",
        grid_of(rows),
        notes=[basis(found.question, found.rows)],
        detail=_shift_table_has_answer(found),
    )


def _under_shift(found: Findings, heading: str, *, detail: bool) -> Section:
    outcome = found.outcome

    def rows() -> list[Row]:
        cells: list[Row] = [[each.delta, outcome.cell(each)] for each in found.values]
        for row, difference in zip(cells, found.differences or (), strict=False):
            row.append(outcome.cell(difference, change=True))
        return cells

    columns = ["Radius", f"Worst {outcome.measure}"]
    notes = [radius_in_words(found.featured.delta)] if found.featured.delta else []
    if found.lead is not None:
        columns.append(outcome.change_heading("Worst difference"))
        if found.question.shift == "joint":
            notes.append(
                "The worst difference lets the shift hurt the policy and help the baseline at once, so it is a safe "
                "bound. --shift covariate gives the one for contexts alone. A bound is n/a if a long tail decides it."
            )
    return Section(heading, Grid(columns, _LazyRows(rows)), notes=notes, detail=detail)


def _shift_sections(found: Findings, capped: Findings | None) -> Iterator[Section]:
    if not any(found.radii):
        return
    asked = found.question.asks_about_shift
    section = _under_shift(found, "Under shift", detail=not asked)
    if _shift_table_has_answer(found):
        section = replace(section, notes=[*section.notes, basis(found.question, found.rows)])
    yield section
    if capped is not None:
        yield replace(
            _under_shift(capped, f"Under shift, with each outcome {cap_words(found)}", detail=not asked), notes=()
        )


def _breakdown_rows(found: Findings, title: str, parts: Sequence[Breakdown]) -> list[dict[str, object]]:
    outcome = found.outcome
    rows: list[dict[str, object]] = []
    for part in parts:
        rows.append({title: part.label, "Rows": part.rows, outcome.heading: outcome.cell(part)})
        if found.lead is not None:
            rows[-1][outcome.change_heading()] = outcome.cell(part.difference or Interval(), change=True)
    return rows


def across_section(found: Findings) -> Iterator[Section]:
    across = found.across
    if across is None:
        return
    title = across.column if across.kind == "group" else f"{across.column}, by {across.kind}"
    outcome = found.outcome
    known = [each for each in across.by_group if each.value is not None]
    worst = sorted(known, key=lambda each: outcome.number_in_units(each.value or 0.0))[: ROWS_ON_SCREEN // 2]
    method = (
        f"The bound for {new_group(across)} comes from a random-effects model: it takes the true values of the "
        f"{across.kind}s to be drawn independently from one distribution. It does not foresee a trend."
    )
    grid = grid_of(_breakdown_rows(found, title, worst))
    yield Section(f"The worst {len(worst)} of the {len(across.by_group):,} {across.kind}s", grid, notes=[method])
    yield Section(f"All {across.kind}s", grid_of(_breakdown_rows(found, title, across.by_group)), detail=True)


def guardrail_section(found: Findings) -> Iterator[Section]:
    rows: list[dict[str, object]] = []
    for guardrail, part in zip(found.question.guardrails, found.guardrails, strict=True):
        outcome = guardrail.outcome
        rows.append({"Outcome": outcome.heading, f"Under {found.name}": outcome.cell(part)})
        if part.baseline is not None:
            rows[-1][f"Under {baseline_name(found)}"] = outcome.cell(part.baseline)
            rows[-1]["Difference"] = outcome.cell(part.difference, change=True)
    if rows:
        in_points = found.lead is not None and any(each.outcome.is_rate for each in found.question.guardrails)
        yield Section("Guardrails", grid_of(rows), notes=["A difference of rates is in points."] if in_points else [])


def group_notes(question: Question, groups: Sequence[Breakdown], comparisons: int) -> list[str]:
    assert question.by is not None
    column = question.by.column
    notes = []
    if question.failed_group_check is not None:
        notes.append(f"These figures cannot be trusted, because {column} predicts the action.")
    elif any(each.difference is not None for each in groups):
        notes.append(allowance_note(comparisons, question.level))
        notes.append(f"A difference within a group is an effect only if {column} was known before the action.")
    if any((each.difference or each).value is None for each in groups):
        notes.append(
            "A figure is n/a where the group has far fewer rows of a policy's actions than the propensities imply, or "
            "none. Its bounds allow the missing rows any logged outcome."
        )
    return notes


def verdict_cell(question: Question, better: bool | None, *, in_group: bool = False) -> str:
    withheld = question.checks.failed or (in_group and question.failed_group_check)
    return "withheld" if withheld else VERDICT_WORDS[better]


def shortened(heading: str, rows: list[dict[str, object]], first: list[int], notes: list[str]) -> Iterator[Section]:
    """A table. If it is long, the terminal shows only the `first` of its rows, and the report all of them too."""
    if len(rows) <= ROWS_ON_SCREEN:
        yield Section(heading, grid_of(rows), notes=notes)
        return
    more = f"These are {ROWS_ON_SCREEN} of {len(rows):,} rows. The report and --json have them all."
    yield Section(heading, grid_of([rows[at] for at in first[:ROWS_ON_SCREEN]]), notes=[more, *notes])
    yield Section(f"{heading}, in full", grid_of(rows), detail=True)


def _groups(found: Findings) -> Iterator[Section]:
    groups = found.groups
    question = found.question
    if groups is None or question.by is None:
        return
    rows = _breakdown_rows(found, question.by.column, groups)
    for row, group in zip(rows, groups if found.lead is not None else (), strict=False):
        row["Verdict"] = verdict_cell(question, group.better, in_group=True)
    first = sorted(range(len(groups)), key=lambda at: (groups[at].better is None, -groups[at].rows))
    notes = group_notes(question, groups, len(groups) * question.comparisons)
    yield from shortened(f"By {question.by.column}", rows, first, notes)


def _population(found: Findings) -> Iterator[Section]:
    there = found.population
    if there is None:
        return
    outcome = found.outcome
    rows: list[Row] = [[outcome.heading, outcome.cell(there)]]
    if there.difference is not None:
        rows.append([outcome.change_heading(), outcome.cell(there.difference, change=True)])
    rows += [["Effective rows", count(there.effective_rows)], ["KL distance of its contexts", there.distance]]
    note = "That distance is no guide to a radius, because real shift is mostly in the outcomes."
    yield Section("New population", Grid(["", ""], rows), notes=[note])


def _favoured(found: Findings) -> Iterator[Section]:
    def rows() -> list[Row]:
        groups = found.favoured or ()
        cells: list[Row] = [[each.description, percent(each.share), percent(each.worst_case_share)] for each in groups]
        return cells or [["No group of one feature clearly does worse than the rest", "", ""]]

    if found.can_name_groups:
        heading = f"Who grows in the worst case at radius {found.featured.delta:g}"
        yield Section(heading, Grid(["Group", "As logged", "Worst case"], _LazyRows(rows)), detail=True)


def _estimators(found: Findings) -> Section:
    def rows() -> list[Row]:
        known = {name: each for name, each in found.estimators.items() if each is not None}
        return [[ESTIMATOR_NAMES[name], found.outcome.cell(each)] for name, each in known.items()]

    notes = [
        "IPS weights each matching row by one over its propensity, and SNIPS scales those weights to sum to 1. The "
        "direct method averages a model's predictions, and doubly robust corrects that by the weighted residuals."
    ]
    if found.question.rows is None:
        notes.append("The log was read in pieces, so the estimators that need a model were left out.")
    elif not has_context(found.question.log):
        notes.append("Name the context (--context) to add the last two.")
    grid = Grid(["Estimator", found.outcome.heading], _LazyRows(rows))
    return Section("Other estimators, with no shift", grid, notes=notes, detail=True)


def _evidence(found: Findings) -> Section:
    overlap = found.overlap
    rows = [
        ["Rows", f"{found.rows:,}, of which {overlap.matched.count:,} match the policy"],
        ["Effective rows", f"{count(found.effective_rows)} (equally weighted rows that would say as much)"],
        ["Mean weight", f"{overlap.mean_weight:.3f} (near 1 if all is well)"],
        ["Largest weights", ", ".join(map(count, overlap.largest_weights())) or "none"],
        ["Without support", percent(overlap.unsupported) if overlap.unsupported else "none found"],
        ["Check of the design", found.question.checks.summary],
    ]
    return Section("Evidence", Grid(["", ""], rows), detail=True)


def notes_section(question: Question) -> list[Section]:
    return [Section("Notes", notes=question.notes)] if question.notes else []


def own_sections(found: Findings, capped: Findings | None) -> list[Section]:
    return [
        _answer(found),
        *across_section(found),
        *_shift_sections(found, capped),
        *_population(found),
        *guardrail_section(found),
        *_groups(found),
        *_favoured(found),
        _estimators(found),
        _evidence(found),
    ]


def _summary(found: Findings, delta: float) -> dict[str, object]:
    outcome = found.outcome
    cells: dict[str, object] = {"Policy": found.name, outcome.heading: outcome.cell(found.unshifted)}
    if found.lead is not None:
        cells[outcome.change_heading()] = outcome.cell(found.unshifted.difference, change=True)
        cells["Verdict"] = "the same policy" if found.same_policy else verdict_cell(found.question, found.better)
    if delta:
        cells[f"Worst at radius {delta:g}"] = outcome.cell(found.at(delta))
    if found.across is not None:
        bound = "at most" if found.is_cost else "at least"
        cells[f"In {new_group(found.across)}, {bound}"] = outcome.number(found.across.value, found.unshifted.se)
    if found.population is not None:
        cells["New mix of contexts"] = outcome.cell(found.population)
        if found.population.difference is not None:
            cells[outcome.change_heading("Difference there")] = outcome.cell(found.population.difference, change=True)
    for guardrail, part in zip(found.question.guardrails, found.guardrails, strict=True):
        is_change = part.difference is not None
        cells[guardrail.outcome.axis(change=is_change)] = guardrail.outcome.cell(
            part.difference or part, change=is_change
        )
    return cells


def groups_side_by_side(policies: Sequence[Findings], names: Sequence[str]) -> Iterator[Section]:
    """A row for each group, and a column for each policy."""
    question = policies[0].question
    if question.by is None:
        return
    outcome = question.outcome
    is_change = policies[0].lead is not None
    by_group = list(zip(*(each.groups or () for each in policies), strict=True))
    rows: list[dict[str, object]] = []
    for parts in by_group:
        rows.append({question.by.column: parts[0].label, "Rows": max(part.rows for part in parts)})
        for name, part in zip(names, parts, strict=True):
            said = "" if part.better is None else f" {VERDICT_WORDS[part.better]}"
            rows[-1][f"{name} "] = outcome.cell(part.difference or part, change=is_change) + said
    first = sorted(
        range(len(rows)), key=lambda at: (all(x.better is None for x in by_group[at]), -by_group[at][0].rows)
    )
    notes = group_notes(question, [part for parts in by_group for part in parts], len(rows) * question.comparisons)
    yield from shortened(f"{outcome.axis(change=is_change)}, by {question.by.column}", rows, first, notes)


def side_by_side(policies: Sequence[Findings]) -> Section:
    first = policies[0]
    delta = common_radius(policies)
    notes = [f"The figures of {each.name} are{scope(each)}." for each in policies if scope(each)]
    if first.lead is not None and first.question.comparisons > 1:
        notes.append(allowance_note(first.question.comparisons, first.level))
    if delta:
        notes.append(radius_in_words(delta))
    grid = grid_of([_summary(each, delta) for each in policies])
    return Section("Policies", grid, notes=[*notes, basis(first.question, first.rows)])
