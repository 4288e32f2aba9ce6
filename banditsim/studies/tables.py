"""A study's tables. The one that supports the verdict comes first."""

from collections.abc import Sequence

from banditsim.interval import Interval
from banditsim.report.document import Grid, Section
from banditsim.studies.comparison import FEW_GROUPS, Group, difference, interval_of
from banditsim.studies.metrics import OPTIMAL, Estimate, Summary
from banditsim.studies.numbers import give_or_take, interval_name, outcome_of, percent, verdict_name, with_bounds
from banditsim.studies.wording import BEST

_MEANINGS = {
    "dream": "the average value of the learnt policies that were used in the run",
    "current": "the same, over the run's latest stretch",
    "sequence": "the whole run's value, with wider bounds that hold however often you look",
    "mean_reward": "the plain average reward, judged against the whole run's value",
    "ipw": "rewards over their propensities, judged against the whole run's value",
    "direct": "the reward model's own prediction, judged against the whole run's value",
}
_MEASURES = {"steps": "Decisions", "regret": "Reward lost"}
_ERROR = "± is one standard error, from the limited number of runs."
_REGRET = "Reward lost (regret) is a run's total, compared with always taking the best action."

Row = tuple[Summary, list[object]]


def sections(summaries: Sequence[Summary], groups: Sequence[Group], estimators: Sequence[str]) -> list[Section]:
    stopping = _stopping(summaries)
    comparisons = _comparisons([group for group in groups if group.measure])
    learning = _learning(summaries)
    coverage, details = _intervals(summaries, estimators)
    if len(summaries) == 1:
        return [*stopping, coverage, learning, details]
    if len(groups) > FEW_GROUPS:
        return [*comparisons, *stopping, learning, coverage, details]
    return [*stopping, learning, *comparisons, coverage, details]


def _table(heading: str, columns: list[str], rows: Sequence[Row], *notes: str) -> Section:
    if any(summary.name for summary, _ in rows):
        grid = Grid(["Setting", *columns], [[summary.name, *cells] for summary, cells in rows])
    else:
        grid = Grid(columns, [cells for _, cells in rows])
    return Section(heading, grid, notes=notes)


def _share(figure: Estimate) -> str:
    return give_or_take(figure, as_share=True)


def _learning(summaries: Sequence[Summary]) -> Section:
    are_rates = all(outcome_of(summary).is_rate for summary in summaries)
    rows: list[Row] = []
    for summary in summaries:
        means = [give_or_take(summary.run[name], as_share=are_rates) for name in ("mean_reward", "policy_value")]
        rows.append((summary, [give_or_take(summary.run["regret"]), *means, _share(summary.run["exploration"])]))
    measure = "reward rate" if are_rates else "mean reward"
    note = (
        f"{_REGRET} Earned is the {measure} of the run, and last policy that of the policy learnt by its end. "
        f"Exploring is the share of decisions that did not follow the learnt policy. {_ERROR}"
    )
    return _table("What a run earns and loses", ["Reward lost", "Earned", "Last policy", "Exploring"], rows, note)


def _ranking(groups: Sequence[Group], measure: str) -> Section:
    rows = []
    for group in groups:
        ranking = group.ranking(measure)
        figures = [give_or_take(member.run[measure]) for member in group.members]
        rows.append([group.name, *figures, group.label(ranking.best) if ranking.clear else "too close"])
    grid = Grid(["", *map(groups[0].label, groups[0].members), BEST[measure].capitalize()], rows)
    notes = [f"They are ranked run by run, on the same contexts and noise. {_ERROR}"]
    return Section(f"{_MEASURES[measure]} in a run", grid, notes=[_REGRET, *notes] if measure == "regret" else notes)


def _comparisons(groups: Sequence[Group]) -> list[Section]:
    if not groups:
        return []
    if len(groups) > FEW_GROUPS and len({(each.measure, *map(each.label, each.members)) for each in groups}) == 1:
        return [_ranking(groups, str(groups[0].measure))]
    measures = ["steps", "regret"] if any(group.measure == "steps" for group in groups) else ["regret"]
    are_rates = all(outcome_of(group.members[0]).is_rate for group in groups)
    rows: list[Row] = []
    for first, *others in (group.members for group in groups):
        for other in others:
            gaps = [interval_of(difference(other, first, name), first.config.level) for name in measures]
            value = interval_of(difference(other, first, "policy_value"), first.config.level)
            reference = float(first.run["regret"].value)
            ratio = other.run["regret"].value / reference if reference > 0 else None
            rows.append((other, [*map(with_bounds, [*gaps, _in_points(value) if are_rates else value]), ratio]))
    first = groups[0].members[0]
    columns = [*map(_MEASURES.get, measures), "Last policy (points)" if are_rates else "Last policy", "Ratio of losses"]
    note = f"Run by run, on the same contexts and noise, with {100 * first.config.level:g}% intervals."
    return [_table(f"Differences from {groups[0].label(first)}", list(map(str, columns)), rows, note)]


def _in_points(interval: Interval) -> Interval:
    return Interval(*(None if each is None else 100 * each for each in interval.to_dict().values()))


def _stopping(summaries: Sequence[Summary]) -> list[Section]:
    stops: list[Row] = []
    winners: list[Row] = []
    for summary in summaries:
        stopped, steps, mistakes = summary.stops
        for name, share in stopped.items():
            wrong = _share(mistakes[name]) if name in mistakes else "n/a"
            stops.append((summary, [verdict_name(name), _share(share), give_or_take(steps[name]), wrong]))
        winners += [(summary, [str(action), _share(share)]) for action, share in summary.winners.items()]
    note = f"Shares are of all runs. A verdict is wrong if the true values contradict it. {_ERROR}"
    if any("futility" in summary.stops.stopped for summary in summaries):
        note += " A target is not out of reach if the best possible policy reaches it, whether or not it can be learnt."
    tables = [
        _table("How runs ended", ["Verdict", "Runs", "Mean decisions", "Wrong"], stops, note),
        _table("Winners", ["Action", "Named in"], winners),
    ]
    return [table for table in tables if table.grid and table.grid.rows]


def _intervals(summaries: Sequence[Summary], estimators: Sequence[str]) -> tuple[Section, Section]:
    """How often they held, and then the figures that say why."""
    any_withheld = any(summary.estimator(name)["withheld"].value for name in estimators for summary in summaries)
    coverage: list[Row] = []
    details: list[Row] = []
    for name in estimators:
        for summary in summaries:
            own = summary.estimator(name)
            cells: list[object] = [interval_name(name), _share(own["coverage"]), give_or_take(own["width"])]
            coverage.append((summary, [*cells, percent(own["withheld"].value)] if any_withheld else cells))
            optimal = percent(summary.estimator(name, OPTIMAL)["coverage"].value)
            details.append((summary, [name, give_or_take(own["bias"]), give_or_take(own["se_ratio"]), optimal]))
    columns = ["Interval", "Held the truth", "Width", *(["Lacked a bound"] if any_withheld else [])]
    meanings = [f"{name} ({interval_name(name)}): {_MEANINGS[name]}." for name in estimators if name in _MEANINGS]
    return (
        _table("Intervals for the learnt policy, at the end of a run", columns, coverage, _ERROR),
        _table(
            "The intervals by their names in Python and JSON",
            ["Name", "Bias", "Error ratio", "Held the best value"],
            details,
            *meanings,
            "The error ratio is the reported standard error over the real one, and should be near 1. An interval can "
            "hold the best possible value only once the agent has nearly learnt the best policy.",
        ),
    )
