"""A study's title, verdict and warnings in plain words."""

import math
from collections import Counter
from collections.abc import Sequence

from banditsim.errors import listing
from banditsim.interval import z_score
from banditsim.report.outcome import count
from banditsim.studies.comparison import FEW_GROUPS, Group, regret_ratios
from banditsim.studies.metrics import TOO_FEW, Summary
from banditsim.studies.numbers import give_or_take, interval_name, outcome_of, percent, verdict_name, with_bounds

BEST = {"regret": "lost least", "steps": "stopped soonest"}
_SLIGHT = 0.025  # of coverage
_FALSE_ALARM = 0.02  # the chance of calling any setting's sound interval short
_SUBJECTS = {
    "dream": "for the learnt policy over the whole run",
    "current": "for the learnt policy in the latest stretch",
    "sequence": "that is safe to check at any time",
    "mean_reward": "from the plain average reward",
    "ipw": "from inverse weighting",
    "direct": "from the model alone",
}


def title(summaries: Sequence[Summary]) -> str:
    agents = listing(dict.fromkeys(summary.setting.agent.name for summary in summaries), 3)
    names = dict.fromkeys(summary.setting.world.name for summary in summaries)
    worlds = listing(names) if len(names) < 3 else f"{len(names):,} worlds"
    replications = summaries[0].table.replications
    runs = "1 run" if replications == 1 else f"{replications:,} runs"
    return f"{agents} on {worlds}: {runs}" + (f" of each of {len(summaries):,} settings" if len(summaries) > 1 else "")


def _judged(summaries: Sequence[Summary], estimator: str) -> list[Summary]:
    """Those in which some run gave a bound, from the lowest coverage to the highest."""
    judged = [summary for summary in summaries if summary.estimator(estimator)["coverage"].count]
    return sorted(judged, key=lambda summary: summary.estimator(estimator)["coverage"].value)


def _shortfalls(summaries: Sequence[Summary], estimator: str) -> dict[str, float]:
    """By setting, how far coverage is below its level, where that is more than chance."""
    judged = _judged(summaries, estimator)
    found = {}
    for summary in judged:
        coverage = summary.estimator(estimator)["coverage"]
        level = summary.config.level
        noise = z_score(1 - 2 * _FALSE_ALARM / len(judged)) * math.sqrt(level * (1 - level) / coverage.count)
        if level - coverage.value > noise + 0.5 / coverage.count:
            found[summary.name] = level - coverage.value
    return found


def _coverage(summaries: Sequence[Summary], estimator: str) -> str:
    subject = _SUBJECTS.get(estimator, f"from your estimator {estimator}")
    judged = _judged(summaries, estimator)
    if not judged:
        return f"No run gave an interval {subject}."
    lowest, highest = (summary.estimator(estimator)["coverage"] for summary in (judged[0], judged[-1]))
    levels = listing(dict.fromkeys(f"{100 * summary.config.level:g}%" for summary in summaries))
    often = give_or_take(lowest, as_share=True)
    if len(summaries) > 1:
        often = " to ".join(dict.fromkeys((percent(lowest.value), percent(highest.value))))
    fact = f"The {levels} interval {subject} held the true value in {often} of runs"
    if any(summary.estimator(estimator)["withheld"].value for summary in summaries):
        fact += " that gave a bound"
    short = _shortfalls(summaries, estimator)
    if not short:
        return f"{fact}: too few runs to judge it by." if lowest.count < TOO_FEW else f"{fact}, as it should."
    degree = "a little too seldom" if max(short.values()) < _SLIGHT else "too seldom"
    if len(summaries) > 1:
        worst = max(short, key=short.__getitem__)
        degree += f" in {len(short):,} of {len(summaries):,} settings, most of all in {worst}"
    return f"{fact}: {degree}."


def _loss(summary: Summary) -> str:
    unit = "rewards" if outcome_of(summary).is_rate else "in total reward"
    return f"{count(summary.run['regret'].value)} {unit}"


def _learning(summary: Summary) -> str:
    outcome = outcome_of(summary)
    value, optimal = (outcome.number(float(summary.run[name].value)) for name in ("policy_value", "optimal_value"))
    return (
        f"The policy learnt by the end had a {outcome.measure} of {value} on average, against {optimal} for always "
        f"taking the best action. Compared with that, a run cost about {_loss(summary)}."
    )


def _ending(monitor: str) -> str:
    if monitor == "winner":
        return "named a winner"
    if monitor == "horizon":
        return "reached the horizon with no verdict"
    return f"stopped with the verdict “{verdict_name(monitor)}”"


def _stop(summary: Summary, monitor: str) -> str:
    stopped, steps, mistakes = summary.stops
    if not stopped[monitor].value:
        return f"No run {_ending(monitor)}."
    sentence = f"{percent(stopped[monitor].value)} of runs {_ending(monitor)}"
    if monitor == "horizon":
        return f"{sentence}."
    sentence += f", after {steps[monitor].value:,.0f} decisions on average."
    if monitor not in mistakes:
        return sentence
    if not mistakes[monitor].value:
        return f"{sentence} It was never wrong."
    if monitor == "futility":
        in_hand = percent(mistakes["futility_in_hand"].value)
        return (
            f"{sentence} The best possible policy does reach the target, though the model may be unable to learn "
            f"it. The policy in hand had reached it in {in_hand} of all runs."
        )
    return f"{sentence} It was wrong in {percent(mistakes[monitor].value)} of all runs."


def _stops(summaries: Sequence[Summary], monitor: str) -> str:
    shares = {each.name: each.stops.stopped[monitor].value for each in summaries if monitor in each.stops.stopped}
    wrong = [each.stops.false_stop[monitor].value for each in summaries if monitor in each.stops.false_stop]
    fewest = min(shares, key=shares.__getitem__)
    most = max(shares, key=shares.__getitem__)
    if not shares[most]:
        return f"No run {_ending(monitor)}."
    sentence = f"{percent(shares[most])} of runs {_ending(monitor)}"
    if shares[fewest] < shares[most]:
        sentence += f" with {most}, down to {percent(shares[fewest])} with {fewest}"
    elif len(shares) < len(summaries):
        sentence += f" with {listing(shares, 3)}"
    if not wrong:
        return f"{sentence}."
    return f"{sentence}. " + (f"At most {percent(max(wrong))} were wrong." if max(wrong) else "None was wrong.")


def _winners(summary: Summary) -> list[str]:
    ranked = sorted(summary.winners.items(), key=lambda pair: -pair[1].value)
    shares = listing((f"action {action} in {percent(figure.value)}" for action, figure in ranked), 4)
    return [f"The winner named was {shares} of runs."] if ranked else []


def _answer(group: Group, measure: str) -> list[str]:
    """Which member of one group did best, and then by how much."""
    best, rival, lead, clear = group.ranking(measure)
    least, more = (float(member.run[measure].value) for member in (best, rival))
    ours = group.label(best)
    theirs = group.label(rival)
    figures = f"A run took {count(least)} decisions on average with {ours}, and {count(more)} with {theirs}."
    if measure == "regret":
        figures = (
            f"Compared with always taking the best action, a run cost {_loss(best)} with {ours}, and {count(more)} "
            f"with {theirs}."
        )
    if lead.lower is None:
        return ["One run cannot rank them.", figures]
    if not lead.se and least == more:
        return [f"{ours} and {theirs} did exactly alike.", figures]
    figures += f" The difference, with its {100 * best.config.level:g}% interval, is {with_bounds(lead)}."
    if clear:
        return [f"{ours} {BEST[measure]}, {1 - least / more:.0%} below {theirs}.", figures]
    return [f"{ours} and {theirs} are too close to call.", figures]


def _tally(groups: Sequence[Group], measure: str) -> list[str]:
    """How often each member was clearly the best, over many groups."""
    rankings = [(group, group.ranking(measure)) for group in groups]
    wins = Counter(group.label(ranking.best) for group, ranking in rankings if ranking.clear)
    worlds = len({id(group.members[0].setting.world) for group in groups})
    total = f"{len(groups):,} {'worlds' if worlds == len(groups) else 'comparisons'}"
    tally = f"None clearly {BEST[measure]} in any of {total}"
    if wins:
        (first, times), *others = wins.most_common()
        parts = [f"{first} {BEST[measure]} in {times:,} of {total}", *(f"{name} in {n:,}" for name, n in others)]
        tally = listing(parts, 5)
        close = len(groups) - wins.total()
        if close:
            tally += f"; {close:,} {'is' if close == 1 else 'are'} too close to call"
    ratios = regret_ratios(groups) if measure == "regret" else {}
    if not ratios:
        return [f"{tally}."]
    shares = listing((f"{with_bounds(ratio)} for {name}" for name, ratio in ratios.items()), 5)
    reference = groups[0].label(groups[0].members[0])
    return [f"{tally}.", f"The reward lost relative to {reference}, as a geometric mean, is {shares}."]


def _answers(groups: Sequence[Group]) -> list[str]:
    ranked = [group for group in groups if group.measure]
    each = []
    for group in ranked[:FEW_GROUPS]:
        claim, figures = _answer(group, str(group.measure))
        each += [f"{group.name}: {claim} {figures}"] if group.name else [claim, figures]
    measures = {str(group.measure) for group in ranked}
    if len(ranked) < 2 or len(measures) > 1:
        return each
    return [*_tally(ranked, measures.pop()), *(each if len(ranked) <= FEW_GROUPS else ())]


def verdict(summaries: Sequence[Summary], groups: Sequence[Group], estimators: Sequence[str]) -> list[str]:
    """Where a study compares or stops, its intervals get a sentence only for the first, and for any that fall short."""
    monitors = dict.fromkeys(monitor for summary in summaries for monitor in summary.stops.stopped)
    only = summaries[0]
    if len(summaries) == 1:
        by_share = sorted(monitors, key=lambda monitor: -only.stops.stopped[monitor].value)
        lead = [*(_stop(only, monitor) for monitor in by_share), *_winners(only)]
    else:
        lead = [*_answers(groups), *(_stops(summaries, monitor) for monitor in monitors)]
    told = [name for name in estimators if not lead or name == estimators[0] or _shortfalls(summaries, name)]
    coverage = [_coverage(summaries, estimator) for estimator in told]
    return [*lead, *coverage, *([_learning(only)] if len(summaries) == 1 else [])]


def warnings(summaries: Sequence[Summary], estimators: Sequence[str]) -> list[str]:
    total = sum(summary.table.replications for summary in summaries)
    found = []
    lacking = {
        name: round(sum(each.estimator(name)["withheld"].value * each.table.replications for each in summaries))
        for name in estimators
    }
    if any(lacking.values()):
        counts = "; ".join(f"{runs:,} ({interval_name(name)})" for name, runs in lacking.items() if runs)
        found.append(
            f"Of {total:,} runs, an interval lacked a bound in {counts}. That is no miss, and coverage judges the "
            "bounds that were given. A single run of the setting says what a bound needs."
        )
    late = [each.name for each in summaries if "late" in each.run and each.run["late"].value]
    if late:
        where = f" with {listing(late, 3)}" if any(late) else ""
        found.append(
            f"Some rewards missed their window{where}. The intervals then speak of rewards within the window, and the "
            "true values of all rewards, so coverage shows what the window loses."
        )
    if any(summary.setting.world.most_steps is not None for summary in summaries):
        found.append(
            "In file order every run meets the same rows, so coverage and spread leave out the luck of the sample. "
            "Sample the rows to judge the intervals."
        )
    return found
