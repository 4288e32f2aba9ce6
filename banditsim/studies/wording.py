"""A study's verdict, warnings and tables in plain words."""

import math
from collections import Counter
from collections.abc import Sequence

from banditsim.errors import listing
from banditsim.interval import Interval, defined, format_number, z_score
from banditsim.report.document import Grid, Section
from banditsim.studies.comparison import FEW_GROUPS, Group, difference, interval_of, regret_ratios
from banditsim.studies.metrics import OPTIMAL, TOO_FEW, Estimate, Summary

_SLIGHT = 0.025  # of coverage
_FALSE_ALARM = 0.02  # the chance of calling any setting's sound interval short
_MEANINGS = {
    "dream": "dream estimates the average value of the greedy policies used so far",
    "current": "current estimates the value of the last greedy policy",
    "sequence": "sequence is dream with bounds that hold however often you look",
    "mean_reward": "mean_reward is the plain average reward, judged like dream",
    "ipw": "ipw is inverse weighting, judged like dream",
    "direct": "direct is the model alone, judged like dream",
}
_BEST = {"regret": "lost least", "steps": "stopped soonest"}

Row = tuple[Summary, list[object]]


def percent(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{100 * value:.1f}%"


def _between(lowest: float, highest: float) -> str:
    return " to ".join(dict.fromkeys(map(percent, (lowest, highest))))


def give_or_take(figure: Estimate, *, as_share: bool = False) -> str:
    """A figure and its Monte Carlo error, to the error's second digit."""
    value, error = defined(figure.value), defined(figure.error)
    if value is None or not error:
        return percent(figure.value) if as_share else format_number(value)
    if as_share:
        digits = 1 if error >= 5e-4 else 2
        return f"{100 * value:.{digits}f} ± {100 * error:.{digits}f}%"
    digits = max(1 - math.floor(math.log10(error)), 0)
    return f"{value:,.{digits}f} ± {error:,.{digits}f}" if digits <= 8 else format_number(value)


def _rounded(interval: Interval) -> str:
    """Its value and bounds, to the second digit of its standard error."""
    digits = max(1 - math.floor(math.log10(interval.se)), 0) if interval.se else 9
    numbers = interval.value, interval.lower, interval.upper
    return str(interval) if digits > 8 else "{} ({} to {})".format(*(f"{number:,.{digits}f}" for number in numbers))


def title(summaries: Sequence[Summary]) -> str:
    agents = listing(dict.fromkeys(summary.setting.agent.name for summary in summaries), 3)
    names = dict.fromkeys(summary.setting.world.name for summary in summaries)
    worlds = listing(names) if len(names) < 3 else f"{len(names):,} worlds"
    count = summaries[0].table.replications
    runs = f"{count:,} run{'s' * (count > 1)}"
    return f"{agents} on {worlds}: {runs}" + (f" of each of {len(summaries):,} settings" if len(summaries) > 1 else "")


def _shortfall(summary: Summary, estimator: str, tests: int) -> float:
    """How far coverage is below its level, if that is more than chance."""
    coverage, level = summary.estimator(estimator)["coverage"], summary.config.level
    noise = z_score(1 - 2 * _FALSE_ALARM / tests) * math.sqrt(level * (1 - level) / coverage.count)
    return level - coverage.value if level - coverage.value > noise + 0.5 / coverage.count else 0.0


def _coverage(summaries: Sequence[Summary], estimator: str) -> str:
    judged = [summary for summary in summaries if summary.estimator(estimator)["coverage"].count]
    if not judged:
        return f"No run gave a bound for {estimator}."
    judged.sort(key=lambda summary: summary.estimator(estimator)["coverage"].value)
    lowest, highest = (summary.estimator(estimator)["coverage"] for summary in (judged[0], judged[-1]))
    levels = listing(dict.fromkeys(f"{100 * summary.config.level:g}%" for summary in summaries))
    often = give_or_take(lowest, as_share=True)
    if len(summaries) > 1:
        often = _between(lowest.value, highest.value)
    fact = f"The {levels} {estimator} interval held its true value in {often} of runs"
    fact += " that gave a bound" * any(summary.estimator(estimator)["withheld"].value for summary in summaries)
    short = {summary.name: gap for summary in judged if (gap := _shortfall(summary, estimator, len(judged)))}
    if not short:
        return f"{fact}: too few runs to judge it by." if lowest.count < TOO_FEW else f"{fact}, as it should."
    degree = "a little too seldom" if max(short.values()) < _SLIGHT else "too seldom"
    if len(summaries) > 1:
        degree += (
            f" in {len(short):,} of {len(summaries):,} settings, most of all in {max(short, key=short.__getitem__)}"
        )
    return f"{fact}: {degree}."


def _learning(summary: Summary) -> str:
    value, optimal = (format_number(summary.run[name].value) for name in ("policy_value", "optimal_value"))
    sentence = f"The policy learnt was worth {value} on average, and always taking the best action is worth {optimal}."
    held = summary.estimator("dream", OPTIMAL)["coverage"]
    return sentence + (
        f" The dream interval held that optimal value in {percent(held.value)} of runs." * bool(held.count)
    )


def _subject(monitor: str) -> str:
    return "The verdict that no action beats the control" if monitor == "no_winner" else f"The {monitor} monitor"


def _stop(summary: Summary, monitor: str) -> str:
    stopped, steps, mistakes = summary.stops
    if not stopped[monitor].value:
        return f"{_subject(monitor)} never fired."
    sentence = f"{_subject(monitor)} stopped {percent(stopped[monitor].value)} of runs"
    sentence += f", on average at step {steps[monitor].value:,.0f}."
    if monitor not in mistakes:
        return sentence
    if not mistakes[monitor].value:
        return f"{sentence} It was never wrong."
    if monitor == "futility":
        in_hand = percent(mistakes["futility_in_hand"].value)
        return (
            f"{sentence} The best possible policy does reach the threshold, though the model may be unable to learn "
            f"it. The policy in hand had reached it in {in_hand} of all runs."
        )
    return f"{sentence} It was wrong in {percent(mistakes[monitor].value)} of all runs."


def _stops(summaries: Sequence[Summary], monitor: str) -> str:
    shares = {s.name: s.stops.stopped[monitor].value for s in summaries if monitor in s.stops.stopped}
    wrong = [summary.stops.false_stop[monitor].value for summary in summaries if monitor in summary.stops.false_stop]
    fewest, most = (pick(shares, key=shares.__getitem__) for pick in (min, max))
    sentence = f"{_subject(monitor)} stopped {percent(shares[most])} of runs"
    if not shares[most]:
        return f"{_subject(monitor)} never fired."
    if shares[fewest] < shares[most]:
        sentence += f" with {most}, down to {percent(shares[fewest])} with {fewest}"
    elif len(shares) < len(summaries):
        sentence += f" with {listing(shares, 3)}"
    if not wrong:
        return f"{sentence}."
    return f"{sentence}. " + (f"At most {percent(max(wrong))} stopped falsely." if max(wrong) else "None falsely.")


def _winners(summary: Summary) -> list[str]:
    ranked = sorted(summary.winners.items(), key=lambda pair: -pair[1].value)
    shares = listing((f"action {action} in {percent(figure.value)}" for action, figure in ranked), 4)
    return [f"The winner named was {shares} of runs."] * bool(ranked)


def _answer(group: Group, measure: str) -> str:
    """Which member of one group did best, and by how much."""
    best, rival, lead, clear = group.ranking(measure)
    least, more = (float(member.run[measure].value) for member in (best, rival))
    figures = f"mean {measure} {format_number(least)} against {format_number(more)}"
    if lead.lower is None:
        return f"One run cannot rank them. {group.label(best)} had {figures} for {group.label(rival)}."
    paired = f"a paired difference of {_rounded(lead)}"
    if clear:
        claim = f"{group.label(best)} {_BEST[measure]}, {1 - least / more:.0%} below {group.label(rival)}"
        return f"{claim}: {figures}, {paired}."
    if not lead.se and least == more:
        return f"{group.label(best)} and {group.label(rival)} did exactly alike: mean {measure} {format_number(least)}."
    return f"{group.label(best)} and {group.label(rival)} are too close to call: {figures}, {paired}."


def _answers(groups: Sequence[Group]) -> list[str]:
    ranked = [(group, group.measure) for group in groups if group.measure]
    each = [f"{group.name}: " * bool(group.name) + _answer(group, measure) for group, measure in ranked]
    if len(ranked) < 2 or len(measures := {measure for _, measure in ranked}) > 1:
        return each[:FEW_GROUPS]
    rankings = [(group, group.ranking(measure)) for group, measure in ranked]
    wins = Counter(group.label(ranking.best) for group, ranking in rankings if ranking.clear)
    worlds = len({id(group.members[0].setting.world) for group, _ in ranked})
    total, overall = f"{len(ranked):,} {'worlds' if worlds == len(ranked) else 'comparisons'}", []
    if wins:
        (first, count), *others = wins.most_common()
        parts = [f"{first} {_BEST[ranked[0][1]]} in {count:,} of {total}", *(f"{name} in {n:,}" for name, n in others)]
        close = len(ranked) - wins.total()
        overall.append(
            listing(parts, 5) + f"; {close:,} {'is' if close == 1 else 'are'} too close to call" * (close > 0)
        )
    else:
        overall.append(f"None clearly {_BEST[ranked[0][1]]} in any of {total}")
    if measures == {"regret"} and (ratios := regret_ratios([group for group, _ in ranked])):
        shares = listing((f"{_rounded(ratio)} for {name}" for name, ratio in ratios.items()), 5)
        reference = groups[0].label(groups[0].members[0])
        overall.append(f"Regret relative to {reference}, as a geometric mean, is {shares}")
    return [". ".join(overall) + ".", *(each if len(each) <= FEW_GROUPS else ())]


def verdict(summaries: Sequence[Summary], groups: Sequence[Group], estimators: Sequence[str]) -> list[str]:
    monitors = dict.fromkeys(monitor for summary in summaries for monitor in summary.stops.stopped)
    coverage = [_coverage(summaries, estimator) for estimator in estimators]
    if len(summaries) == 1:
        only = summaries[0]
        return [*(_stop(only, monitor) for monitor in monitors), *_winners(only), *coverage, _learning(only)]
    return [*_answers(groups), *(_stops(summaries, monitor) for monitor in monitors), *coverage]


def warnings(summaries: Sequence[Summary], estimators: Sequence[str]) -> list[str]:
    total, found = sum(summary.table.replications for summary in summaries), []
    lacking = {
        name: round(sum(s.estimator(name)["withheld"].value * s.table.replications for s in summaries))
        for name in estimators
    }
    if any(lacking.values()):
        counts = listing(f"{name} in {count:,}" for name, count in lacking.items() if count)
        found.append(
            f"Of {total:,} runs, a bound was withheld for {counts}. That is no miss, and coverage judges the bounds "
            "that were given. A single run of the setting says what a bound needs."
        )
    if late := [s.name for s in summaries if "late" in s.run and s.run["late"].value]:
        found.append(
            f"Some rewards missed their window{f' with {listing(late, 3)}' * any(late)}. The intervals then speak of "
            "rewards within the window, and the true values of all rewards, so coverage shows what the window loses."
        )
    if any(summary.setting.world.most_steps is not None for summary in summaries):
        found.append(
            "In file order every run meets the same rows, so coverage and spread leave out the luck of the sample. "
            "Sample the rows to judge the intervals."
        )
    return found


def _table(heading: str, columns: list[str], rows: Sequence[Row], *notes: str) -> list[Section]:
    named = any(summary.name for summary, _ in rows)
    grid = Grid(["setting"] * named + columns, [[summary.name] * named + cells for summary, cells in rows])
    return [Section(heading, grid, notes=notes)] if rows else []


def _shares(*figures: Estimate) -> list[object]:
    return [give_or_take(figure, as_share=True) for figure in figures]


def _learning_table(summaries: Sequence[Summary]) -> list[Section]:
    def row(summary: Summary) -> Row:
        amounts = (give_or_take(summary.run[name]) for name in ("regret", "mean_reward", "policy_value"))
        return summary, [*amounts, *_shares(summary.run["exploration"], summary.run["forced"])]

    columns = ["regret", "mean reward", "last policy's value", "exploring", "forced"]
    note = "± is one Monte Carlo standard error. exploring is the chance of a non-greedy action, over all steps."
    return _table("Learning", columns, list(map(row, summaries)), note)


def _ranking_table(groups: Sequence[Group], measure: str) -> Section:
    def row(group: Group) -> list[object]:
        ranking, figures = group.ranking(measure), (give_or_take(member.run[measure]) for member in group.members)
        return [group.name, *figures, group.label(ranking.best) if ranking.clear else "too close"]

    grid = Grid(["", *map(groups[0].label, groups[0].members), _BEST[measure]], list(map(row, groups)))
    return Section(f"Mean {measure}", grid, notes=["Ranked run by run, on the same contexts and noise."])


def _differences_table(groups: Sequence[Group]) -> list[Section]:
    if not (groups := [group for group in groups if group.measure]):
        return []
    if len(groups) > FEW_GROUPS and len({(g.measure, *map(g.label, g.members)) for g in groups}) == 1:
        return [_ranking_table(groups, str(groups[0].measure))]
    shown = {"regret": "regret", "policy_value": "last policy's value"}
    shown = {"steps": "steps"} | shown if any(group.measure == "steps" for group in groups) else shown
    rows: list[Row] = []
    for first, *others in (group.members for group in groups):
        for other in others:
            intervals = [interval_of(difference(other, first, name), first.config.level) for name in shown]
            gaps = [*map(_rounded, intervals)]
            reference = float(first.run["regret"].value)
            rows.append((other, [*gaps, other.run["regret"].value / reference if reference > 0 else None]))
    first = groups[0].members[0]
    note = f"Run by run, on the same contexts and noise, with {100 * first.config.level:g}% intervals."
    return _table(f"Differences from {groups[0].label(first)}", [*shown.values(), "regret ratio"], rows, note)


def _stopping_tables(summaries: Sequence[Summary]) -> list[Section]:
    stops: list[Row] = []
    for summary in summaries:
        stopped, steps, mistakes = summary.stops
        for name, share in stopped.items():
            wrong = _shares(mistakes[name]) if name in mistakes else ["n/a"]
            stops.append((summary, [name, *_shares(share), give_or_take(steps[name]), *wrong]))
    note = "Shares are of all runs. A stop is false if the true values contradict it."
    if any("futility" in summary.stops.stopped for summary in summaries):
        note += " For futility that is if the best possible policy reaches the threshold, learnable or not."
    winners: list[Row] = [(s, [str(name), *_shares(share)]) for s in summaries for name, share in s.winners.items()]
    return [
        *_table("Stopping", ["monitor", "stopped", "mean step", "false stops"], stops, note),
        *_table("Winners", ["action", "named in"], winners),
    ]


def _intervals_table(summaries: Sequence[Summary], estimators: Sequence[str]) -> list[Section]:
    withheld = any(summary.estimator(name)["withheld"].value for name in estimators for summary in summaries)

    def row(summary: Summary, name: str) -> Row:
        own, optimal = summary.estimator(name), summary.estimator(name, OPTIMAL)["coverage"]
        shares = [*_shares(own["coverage"]), *[percent(own["withheld"].value)] * withheld]
        figures = map(give_or_take, (own["bias"], own["se_ratio"], own["width"]))
        return summary, [name, *shares, *figures, percent(optimal.value)]

    return _table(
        "Intervals at the end of a run",
        ["interval", "coverage", *["withheld"] * withheld, "bias", "se / spread", "width", "holds optimal"],
        [row(summary, name) for name in estimators for summary in summaries],
        "; ".join(_MEANINGS.get(name, f"{name} is your own, judged like dream") for name in estimators) + ".",
        "se / spread is the reported standard error over the real one, and should be near 1. An interval can hold the "
        "optimal value only once the agent has nearly learnt the best policy.",
    )


def sections(summaries: Sequence[Summary], groups: Sequence[Group], estimators: Sequence[str]) -> list[Section]:
    return [
        *_stopping_tables(summaries),
        *_differences_table(groups),
        *_learning_table(summaries),
        *_intervals_table(summaries, estimators),
    ]
