"""An experiment's tables. The one that supports the verdict comes first."""

from banditsim.errors import listing
from banditsim.interval import Interval
from banditsim.online.results import findings
from banditsim.online.results.arms import Arm
from banditsim.online.results.summary import ROWS_ON_SCREEN, Summary, has_bound, name_of, span
from banditsim.report.document import Grid, Section
from banditsim.report.outcome import lift_cell

_MOST_LISTED = 200  # actions on a page
_POPULATIONS = {
    "decisions": "Each decision counts as a new user. If users come back, name them as the unit.",
    "units": (
        "Each user keeps their first action, so these figures hold for new users. A total is of a user's visits so "
        "far, so an action whose users pay later looks worse early on."
    ),
    "traffic": "These figures are for this traffic, returning users included.",
}
_METHODS = {
    "current": "dream over the latest stretch alone. It is of the policies used in that stretch, not only the last",
    "dream": "the average value of the learnt policies, by doubly robust estimation. Look once, at a time fixed before",
    "sequence": "dream with wider bounds, which hold however often you look. Monitors use these",
    "ceiling": "the best that more learning could reach. It is the one figure that rests on the reward model",
}


def sections(summary: Summary) -> list[Section]:
    actions = _actions(summary)
    policy = _policy(summary)
    guardrails = _guardrails(summary)
    if summary.stop is not None and summary.stop.monitor == "guardrail":
        leading = [*guardrails, *actions[:1], *policy]
    elif summary.leads_with_actions:
        leading = [*actions[:1], *guardrails, *policy]
    else:
        leading = [*policy, *guardrails, *actions[:1]]
    methods = [_methods(summary)] if summary.status.scored else []
    return [*leading, *actions[1:], _decisions(summary), *methods]


def _grid(rows: list[dict[str, object]]) -> Grid:
    """A column that no row fills is left out."""
    columns = [name for name in max(rows, key=len) if any(row.get(name, "") not in ("", "n/a") for row in rows)]
    return Grid(columns, [[row.get(name, "") for name in columns] for row in rows])


def _action_row(summary: Summary, arm: Arm) -> dict[str, object]:
    outcome = summary.arm_outcome
    row: dict[str, object] = {"Action": summary.label(arm)}
    if summary.is_by_unit:
        row["Users"] = arm.units
    else:
        row["Decisions"] = arm.count
    row["Observed"] = outcome.number(arm.observed, summary.error)
    if summary.shows_adjusted:
        row["Adjusted"] = outcome.number(summary.adjusted(arm), summary.error)
    if summary.is_compared(arm):
        row[outcome.change_heading()] = outcome.cell(arm.difference, change=True)
        row["Lift" if summary.sign > 0 else "Change"] = lift_cell(summary.lift(arm))
    return row


def _action_notes(summary: Summary) -> list[str]:
    stretch = summary.status.stretches["arms"]
    if stretch is None:
        return []
    notes = []
    if summary.reference is not None and summary.compared:
        widened = ", and allow for the number of actions" if len(summary.arms) > 2 else ""
        notes.append(
            f"Each action is compared with {name_of(summary.reference.action)}. In brackets are "
            f"{100 * summary.level:g}% intervals, which hold however often you look{widened}."
        )
    if summary.shows_adjusted:
        notes.append(
            "Adjusted is what the action would give if everyone got it. It corrects the observed figure for when, and "
            "to whom, the action was shown, and the differences are of it."
        )
    elif summary.is_slightly_adjusted:
        notes.append("Differences are corrected for chance imbalance, so they stray a little from the observed ones.")
    counted = f"The figures rest on decisions {span(stretch)}. " if stretch[1] < summary.engine.state.decided else ""
    return [*notes, counted + _POPULATIONS[summary.status.population]]


def _actions(summary: Summary) -> list[Section]:
    """The table of the first few, and then any that go with it."""
    if len(summary.arms) < 2:
        return []
    heading = f"Each action's {summary.arm_outcome.measure}" if summary.engine.settled else "Actions"
    shown = summary.ranked[:ROWS_ON_SCREEN]
    notes = _action_notes(summary)
    more = []
    if summary.is_by_unit:
        visits = [[summary.label(arm), arm.count, summary.outcome.cell(arm.per_visit)] for arm in shown]
        more.append(Section("For one visit", Grid(["Action", "Visits", summary.outcome.heading], visits)))
    if len(summary.arms) > len(shown):
        notes.insert(0, f"These are {len(shown)} of {len(summary.arms):,} actions. The JSON has them all.")
        others = [_action_row(summary, arm) for arm in summary.ranked[ROWS_ON_SCREEN:_MOST_LISTED]]
        more.append(Section("The other actions", _grid(others), detail=True))
    return [Section(heading, _grid([_action_row(summary, arm) for arm in shown]), notes=notes), *more]


def _policy(summary: Summary) -> list[Section]:
    """With no context a policy is only an action, so an A/B test needs no such table."""
    status = summary.status
    if summary.leads_with_actions and not (summary.has_context and status.scored):
        return []
    outcome = summary.outcome
    stretches = status.stretches
    rows: list[list[object]] = []
    for name, words in (("current", "Learnt policy, lately"), ("dream", "Learnt policy, whole run")):
        if stretches[name] is not None:
            rows.append([words, outcome.cell(getattr(status, name)), span(stretches[name])])
    if summary.leader is not None and len(summary.arms) > 1:
        value = summary.leader.per_visit or summary.leader.interval
        if has_bound(value):
            words = f"Always {name_of(summary.leader.action)}, the leading action"
            rows.append([words, outcome.cell(value), span(stretches["arms"])])
    earned = outcome.number(status.mean_reward, status.dream.se)
    rows.append(["As it was run, exploring included", earned, span(stretches["mean_reward"])])
    for name, own in status.estimates.items():
        rows.append([f"Your estimator {name}", outcome.cell(own), span(stretches["sequence"])])
    notes = [
        "The learnt policy gives each user the action that the model rates best at the time, with no exploring. Each "
        f"figure averages the versions of it that were used in those decisions. In brackets are "
        f"{100 * summary.level:g}% intervals.",
        _POPULATIONS[status.population],
    ]
    if summary.leads_with_actions or summary.rules:
        verb = "beats" if findings.personalising_pays(summary) else "has not surely beaten"
        notes += [f"The learnt policy {verb} one action for all. {gain}" for gain in findings.personalising(summary)]
    return [Section("The learnt policy", Grid(["Policy", outcome.heading, "Decisions"], rows), notes=notes)]


def _guardrails(summary: Summary) -> list[Section]:
    """One that is broken comes first, and so does each action that breaks it."""
    found: list[Section] = []
    for metric, table in summary.guardrails.items():
        outcome = summary.metric_outcome(metric)
        means: dict[object, Interval] = {arm.action: table["by_action"].get(arm.action) for arm in summary.ranked}
        actions = [action for action, mean in means.items() if mean is not None and mean.value is not None]
        actions.sort(key=lambda action: not summary.breaks(metric, action))
        means[None] = table["mean"]
        rows = [
            [
                ("All decisions" if action is None else str(action))
                + (" (past the limit)" if summary.breaks(metric, action) else ""),
                outcome.cell(means[action]),
            ]
            for action in (*actions[:ROWS_ON_SCREEN], None)
        ]
        limits = [
            f"{words} {outcome.limit(table[side])}"
            for side, words in (("below", "at least"), ("above", "at most"))
            if table[side] is not None
        ]
        section = Section(
            f"Guardrail: {metric} must be {' and '.join(limits)}",
            Grid(["Action", outcome.heading], rows),
            notes=["An action's figure is what it would be if everyone got that action."] if actions else [],
        )
        is_broken = summary.stop is not None and summary.stop.metric == metric
        found.insert(0 if is_broken else len(found), section)
    return found


def _decisions(summary: Summary) -> Section:
    status = summary.status
    state = summary.engine.state
    rows: list[list[object]] = [["Made", state.decided], ["Counted in the figures", state.settled_rewards]]
    others = {
        "Waiting for a reward": status.pending,
        "Answered, but behind one that waits": summary.engine.held_back,
        "Given the default reward": state.defaulted,
        "Discarded without a reward": status.discarded,
        "Answered after the window": status.late,
    }
    rows += [[words, count] for words, count in others.items() if count]
    notes = [f"Context: {listing(summary.engine.schema.names) or 'none'}."]
    return Section("Decisions", Grid(["", ""], rows), notes=notes)


def _methods(summary: Summary) -> Section:
    status = summary.status
    outcome = summary.outcome
    stretches = status.stretches
    figures = {name: outcome.cell(getattr(status, name)) for name in ("dream", "current", "sequence")}
    figures["ceiling"] = outcome.number(status.ceiling, status.dream.se)
    rows = [[name, figure, span(stretches[name])] for name, figure in figures.items()]
    notes = [f"{name}: {_METHODS[name]}." for name in figures]
    notes.append(f"scored: the {status.scored:,} counted decisions after the warm-up, on which these rest.")
    if status.acting_engine.chooses:
        notes.append(f"forced: {status.forced:,} decisions went to an action that the model knew too little about.")
    if summary.stop is not None and summary.stop.monitor != "horizon":
        notes.append("A stop comes when the estimates have strayed, so near one all intervals are widened to hold.")
    grid = Grid(["Name", outcome.heading, "Decisions"], rows)
    return Section("The policy's figures by their names in Python and JSON", grid, notes=notes, detail=True)
