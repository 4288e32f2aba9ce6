"""An experiment's standing in words and tables."""

from typing import TYPE_CHECKING

from banditsim.errors import listing
from banditsim.interval import Interval, format_number
from banditsim.online.engine.engine import Trial
from banditsim.report.document import Grid, Section

if TYPE_CHECKING:
    from banditsim.online.results.status import Status, Stop

_QUIET_BACKLOG = 20, 0.2, 5_000  # held-back rewards are worth a warning past both the first two, or past the third


def _apart(bound: float | None, threshold: float | None) -> tuple[str, str]:
    """Two numbers with enough digits to tell them apart."""
    gap = None if bound is None or threshold is None else abs(bound - threshold)
    return format_number(bound, gap), f"{threshold:.12g}" if threshold is not None else "n/a"


def _why_stopped(status: "Status", trial: Trial, stop: "Stop") -> str:
    bound, threshold = _apart(stop.bound, stop.threshold)
    most, least = ("at most", "at least") if status.sign > 0 else ("a cost of at least", "a cost of at most")
    if stop.bound is None:
        return f"The monitor {stop.monitor} fired."
    if stop.monitor == "futility":
        return f"More learning could reach {most} {bound}, which misses the threshold of {threshold}."
    if stop.monitor == "success":
        return f"The greedy policies had reached {least} {bound}, which beats the threshold of {threshold}."
    if stop.monitor == "precision":
        return f"Their value was known to within {bound}, and {threshold} was asked for."
    action = trial.design.rules["baseline"].action
    return f"The greedy policies had beaten always taking {action} by at least {bound}; the margin was {threshold}."


def _why_running(status: "Status", trial: Trial) -> list[str]:
    rules, sequence, sentences = trial.design.rules, status.sequence, []
    if "futility" in rules and status.ceiling is not None:
        bound, threshold = _apart(status.ceiling, status.sign * rules["futility"].threshold)
        sentences.append(f"More learning could still reach {bound}; futility needs that to miss {threshold}.")
    if "success" in rules and sequence.lower is not None:
        sure = sequence.lower if status.sign > 0 else sequence.upper
        bound, threshold = _apart(sure, status.sign * rules["success"].threshold)
        sentences.append(f"The greedy policies have surely reached {bound}; success needs that to beat {threshold}.")
    if rules and sequence.lower is None and status.supported:
        sentences.append(
            "There can be no verdict before 50 decisions are scored and 10 rewards differ from the commonest. "
            "Declaring the rewards' bounds lifts the second condition."
        )
    return sentences


def verdict(status: "Status", trial: Trial) -> list[str]:
    stop, current, level = status.verdict, status.current, f"{status.level * 100:g}%"
    worth = "is worth" if status.sign > 0 else "costs"
    if not status.supported and not trial.chooses:
        value = "This log cannot tell what the greedy policy is worth."
    elif current.lower is None:
        value = f"There is no interval yet: {status.scored:,} of {status.steps:,} decisions are scored."
    else:
        bounds = " to ".join(format_number(bound, current.se) for bound in (current.lower, current.upper))
        value = f"The policy learnt in {status.steps:,} steps {worth} {format_number(current.value, current.se)}"
        value += f" a decision ({level} interval {bounds})."
    if stop is not None:
        return [f"Stop: {stop.monitor} at step {stop.step:,}.", _why_stopped(status, trial, stop), value]
    if trial.design.rules or trial.monitors:
        return ["Continue: no monitor has fired.", *_why_running(status, trial), value]
    return [value]


def warnings(status: "Status", trial: Trial) -> list[str]:
    engine, found = trial.engine, []
    held, (least, share, most) = engine.decided - engine.settled - status.pending, _QUIET_BACKLOG
    if not (engine.watch.final and status.stopped) and held > min(max(least, share * engine.decided), most):
        ways_out = "Give such rows a --default-reward if silence means something, or else --discard-pending."
        if trial.chooses:
            ways_out = "Set a window, with a default reward if silence means something, or discard the decision."
        found.append(
            f"Decision {engine.settled} (counted from 0) still has no reward, and holds {held:,} later rewards out of "
            f"the intervals, because scores enter in the order of decision. {ways_out}"
        )
    if engine.discarded:
        found.append(
            f"Decisions discarded without a reward: {engine.discarded:,}. The intervals hold only if their rewards "
            "were like the rest. If silence means failure, give a default reward instead."
        )
    if not status.supported:
        found.append(
            f"The log cannot support the greedy policy: its weights average {status.support:.2f}, not 1, so for part "
            "of the population the greedy action was never tried, or the propensities are wrong. No monitor can fire."
        )
    return found


def _row(name: str, meaning: str, interval: Interval) -> list[object]:
    cells = (format_number(number, interval.se) for number in (interval.value, interval.lower, interval.upper))
    return [name, *cells, meaning]


def estimates(status: "Status", trial: Trial) -> Section:
    ceiling, sequence = status.ceiling, status.sequence
    reach = Interval(upper=ceiling) if status.sign > 0 else Interval(lower=ceiling)
    rows = [
        _row("current", "today's greedy policy", status.current),
        _row("dream", "the greedy policies so far, on average", status.dream),
        _row("sequence", "dream, however often you look", sequence),
        ["" if cell == "n/a" and ceiling is not None else cell for cell in _row("ceiling", "the best in reach", reach)],
    ]
    if (gain := status.gain) is not None:
        rows.append(_row("gain", "over the baseline action", gain))
    notes = [
        "current is approximate while the policy still improves quickly. ceiling rests on the linear model, and is a "
        "calibrated heuristic where that is wrong."
    ]
    if status.scored and status.scored == trial.engine.tally.stopped_on:
        notes.append(
            "A stop comes when the estimates have strayed, so at this one all intervals are widened to allow for it."
        )
    columns = ["estimate", "value", "lower", "upper", "of what"]
    return Section(
        f"Mean {'reward' if status.sign > 0 else 'cost'}, at {status.level * 100:g}%", Grid(columns, rows), notes=notes
    )


def counts(status: "Status", trial: Trial) -> Section:
    figures = {
        "steps": status.steps,
        "scored": status.scored,
        "pending": status.pending,
        **({"forced": status.forced} if trial.chooses else {}),
        **({"given the default": trial.engine.defaulted} if trial.engine.defaulted else {}),
        "mean reward" if status.sign > 0 else "mean cost": status.mean_reward,
    }
    context = listing(feature.name for feature in trial.features) or "none"
    notes = [f"Actions: {listing(status.actions)}.", f"Context: {context}."]
    return Section("Decisions", Grid(list(figures), [list(figures.values())]), notes=notes)
