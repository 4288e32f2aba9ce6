"""A study's verdict and warnings in plain words."""

import math
from collections.abc import Sequence

from banditsim.errors import listing
from banditsim.interval import defined, format_number, z_score
from banditsim.studies.measures import OPTIMAL, Figure
from banditsim.studies.outcomes import Contrast, Outcome
from banditsim.worlds import Drift

_SLIGHT = 0.025  # of coverage
_TOO_FEW = 30  # replications, to judge coverage by
_FALSE_ALARM = 0.02  # the chance of calling any setting's sound interval short


def percent(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{100 * value:.1f}%"


def _between(lowest: float, highest: float) -> str:
    return " to ".join(dict.fromkeys(map(percent, (lowest, highest))))


def give_or_take(figure: Figure, *, as_share: bool = False) -> str:
    """A figure and its Monte Carlo error, to the error's second digit."""
    value, error = defined(figure.value), defined(figure.error)
    if value is None or not error:
        return percent(figure.value) if as_share else format_number(value)
    if as_share:
        digits = 1 if error >= 5e-4 else 2
        return f"{100 * value:.{digits}f} ± {100 * error:.{digits}f}%"
    digits = max(1 - math.floor(math.log10(error)), 0)
    return f"{value:,.{digits}f} ± {error:,.{digits}f}" if digits <= 8 else format_number(value)


def title(outcomes: Sequence[Outcome]) -> str:
    agents = listing(dict.fromkeys(outcome.setting.agent.name for outcome in outcomes), 3)
    worlds = listing(dict.fromkeys(outcome.setting.world.name for outcome in outcomes), 3)
    count = outcomes[0].sheet.replications
    runs = f"{count:,} run{'s' * (count > 1)}"
    return f"{agents} on {worlds}: {runs}" + (f" of each of {len(outcomes):,} settings" if len(outcomes) > 1 else "")


def _shortfall(outcome: Outcome, estimator: str, tests: int) -> float:
    """How far coverage is below its level, if that is more than chance."""
    coverage, level = outcome.estimator(estimator)["coverage"], outcome.design.level
    noise = z_score(1 - 2 * _FALSE_ALARM / tests) * math.sqrt(level * (1 - level) / coverage.count)
    return level - coverage.value if level - coverage.value > noise + 0.5 / coverage.count else 0.0


def _coverage(outcomes: Sequence[Outcome], estimator: str) -> str:
    judged = [outcome for outcome in outcomes if outcome.estimator(estimator)["coverage"].count]
    if not judged:
        return f"No run came far enough for a {estimator} interval."
    judged.sort(key=lambda outcome: outcome.estimator(estimator)["coverage"].value)
    lowest, highest = (outcome.estimator(estimator)["coverage"] for outcome in (judged[0], judged[-1]))
    levels = listing(dict.fromkeys(f"{100 * outcome.design.level:g}%" for outcome in outcomes))
    often = give_or_take(lowest, as_share=True)
    if len(outcomes) > 1:
        often = _between(lowest.value, highest.value)
    fact = f"The {levels} {estimator} interval held its true value in {often} of runs"
    short = {outcome.setting.name: gap for outcome in judged if (gap := _shortfall(outcome, estimator, len(judged)))}
    if not short:
        return f"{fact}: too few runs to judge it by." if lowest.count < _TOO_FEW else f"{fact}, as it should."
    degree = "a little too seldom" if max(short.values()) < _SLIGHT else "too seldom"
    if len(outcomes) > 1:
        degree += (
            f" in {len(short):,} of {len(outcomes):,} settings, most of all in {max(short, key=short.__getitem__)}"
        )
    return f"{fact}: {degree}."


def _learning(outcome: Outcome) -> str:
    value, optimal = (format_number(outcome.run[name].value) for name in ("policy_value", "optimal_value"))
    sentence = f"The policy learnt was worth {value} on average, and always taking the best action is worth {optimal}."
    held = outcome.estimator("dream", OPTIMAL)["coverage"]
    return sentence + (
        f" The dream interval held that optimal value in {percent(held.value)} of runs." * bool(held.count)
    )


def _stop(outcome: Outcome, monitor: str) -> str:
    stopped, steps, mistakes = outcome.stops
    if not stopped[monitor].value:
        return f"The {monitor} monitor never fired."
    sentence = f"The {monitor} monitor stopped {percent(stopped[monitor].value)} of runs"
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


def _stops(outcomes: Sequence[Outcome], monitor: str) -> str:
    shares = {o.setting.name: o.stops.stopped[monitor].value for o in outcomes if monitor in o.stops.stopped}
    wrong = [outcome.stops.false_stop[monitor].value for outcome in outcomes if monitor in outcome.stops.false_stop]
    fewest, most = (pick(shares, key=shares.__getitem__) for pick in (min, max))
    sentence = f"The {monitor} monitor stopped {percent(shares[most])} of runs"
    if shares[fewest] < shares[most]:
        sentence += f" with {most}, down to {percent(shares[fewest])} with {fewest}"
    elif len(shares) < len(outcomes):
        sentence += f" with {listing(shares, 3)}"
    if not wrong:
        return f"{sentence}."
    return f"{sentence}. " + (f"At most {percent(max(wrong))} stopped falsely." if max(wrong) else "None falsely.")


def _least_regret(outcomes: Sequence[Outcome], paired: Sequence[Contrast]) -> list[str]:
    """Regret grows with every step, so runs of different lengths are not ranked by it."""
    if not paired or any(o.setting.steps != outcomes[0].setting.steps or o.stops.stopped for o in outcomes):
        return []
    ranked = sorted(outcomes, key=lambda outcome: outcome.run["regret"].value)
    least, most = (f"{o.setting.name} ({give_or_take(o.run['regret'])})" for o in (ranked[0], ranked[-1]))
    same = ranked[0].run["regret"].value == ranked[-1].run["regret"].value
    return ["Regret was the same in every setting." if same else f"Regret was lowest in {least} and highest in {most}."]


def verdict(outcomes: Sequence[Outcome], estimators: Sequence[str], paired: Sequence[Contrast]) -> list[str]:
    monitors = dict.fromkeys(monitor for outcome in outcomes for monitor in outcome.stops.stopped)
    coverage = [_coverage(outcomes, estimator) for estimator in estimators]
    stopped = any(outcome.stops.stopped[rule].value for outcome in outcomes for rule in outcome.design.rules)
    if stopped and set(estimators) != {"sequence"}:
        coverage.append("Runs tend to stop just when an estimate has strayed, so intervals are widened at a stop.")
    if len(outcomes) == 1:
        return [*(_stop(outcomes[0], monitor) for monitor in monitors), *coverage, _learning(outcomes[0])]
    return [*(_stops(outcomes, monitor) for monitor in monitors), *coverage, *_least_regret(outcomes, paired)]


def warnings(outcomes: Sequence[Outcome], estimators: Sequence[str]) -> list[str]:
    total, found = sum(outcome.sheet.replications for outcome in outcomes), []
    lacking = {name: total - sum(int(o.estimator(name)["coverage"].count) for o in outcomes) for name in estimators}
    if any(lacking.values()):
        counts = listing(f"{count:,} had none for {name}" for name, count in lacking.items() if count)
        found.append(
            f"Coverage and width count only the runs that ended with an interval. Of {total:,} runs, {counts}. An "
            "interval needs scored decisions, and one very late reward holds back all later ones. Take more steps, or "
            "set a window."
        )
    if any(outcome.setting.world.most_steps is not None for outcome in outcomes):
        found.append(
            "In file order every run meets the same rows, so coverage and spread leave out the luck of the sample. "
            "Sample the rows to judge the intervals."
        )
    if "current" in estimators and any(isinstance(outcome.setting.world, Drift) for outcome in outcomes):
        found.append("current rests on the last fifth or so of a run, so it lags behind a change of the world.")
    return found
