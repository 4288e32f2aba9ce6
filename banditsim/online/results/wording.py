"""An experiment's figures in words and tables."""

from banditsim import tuning
from banditsim.errors import listing
from banditsim.interval import Interval, format_number
from banditsim.online.estimators.rules import Stop
from banditsim.online.records import NEVER
from banditsim.online.results.estimates import Estimates
from banditsim.report.document import Grid, Section

_QUIET_BACKLOG = 20, 0.2, 5_000  # held-back rewards are worth a warning past both the first two, or past the third
_MOST_ARMS = 12


def _outcome(status: Estimates) -> str:
    name = "reward" if status.sign > 0 else "cost"
    return f"{name} within the window" if status.late else name


def _stretch(stretch: tuple[int, int] | None) -> str:
    return "" if stretch is None else f"{stretch[0]:,} to {stretch[1]:,}"


def _apart(bound: float | None, threshold: float | None) -> tuple[str, str]:
    """Two numbers with enough digits to tell them apart."""
    gap = None if bound is None or threshold is None else abs(bound - threshold)
    return format_number(bound, gap), f"{threshold:.12g}" if threshold is not None else "n/a"


def _ruled_out(status: Estimates) -> list[str]:
    """The largest lift that each action could still have over the control, or the leader over the runner-up."""
    sentences = []
    arms = [arm for arm in status.arms if arm.versus is not None] if "winner" in status.engine.config.rules else []
    arms.sort(key=lambda arm: -status.sign * (arm.difference.value or 0.0))
    for arm in arms[: _MOST_ARMS if status.control is not None else 1]:
        bound, lift = ((each.upper if status.sign > 0 else each.lower) for each in (arm.difference, arm.lift))
        if bound is not None:
            size = format_number(abs(bound)) if lift is None else f"{abs(lift):.1%} ({format_number(abs(bound))})"
            is_worse = status.sign * bound < 0
            finding = f"is worse than {arm.versus}" if is_worse else f"beats {arm.versus} by more than {size}"
            sentences.append(
                f"The action {arm.action} {finding}." if is_worse else f"It is ruled out that {arm.action} {finding}."
            )
    if (gain := status.gain) is not None and gain.upper is not None:
        sentences.append(f"A gain of more than {format_number(gain.upper)} over the baseline is ruled out.")
    return sentences


def _why_stopped(status: Estimates, stop: Stop) -> str:
    (bound, threshold), rules = _apart(stop.bound, stop.threshold), status.engine.config.rules
    most, least = ("at most", "at least") if status.sign > 0 else ("a cost of at least", "a cost of at most")
    if stop.monitor == "horizon" and stop.step >= max(status.engine.inference.horizons, default=NEVER):
        return " ".join(["The last decision has come with no verdict.", *_ruled_out(status)])
    if stop.bound is None:
        return f"The monitor {stop.monitor} fired."
    match stop.monitor:
        case "futility":
            return f"More learning could reach {most} {bound}, which misses the threshold of {threshold}."
        case "success":
            return f"The greedy policies had reached {least} {bound}, which beats the threshold of {threshold}."
        case "precision":
            return f"Their value was known to within {bound}, and {threshold} was asked for."
        case "baseline":
            beaten = f"had beaten always taking {rules['baseline'].action}"
            return f"The greedy policies {beaten} by at least {bound}; the margin was {threshold}."
        case "winner" if not rules["winner"].best:
            return f"The action {stop.action} surely beats the control, {status.control}."
        case "winner" if stop.bound < 0:
            return f"The action {stop.action} is the best, or within {format_number(-stop.bound)} of it."
        case "winner":
            return f"The action {stop.action} is the best: its lead over every other was then sure."
        case "no_winner":
            return f"No action can beat {rules['winner'].control} by the margin of {threshold}."
        case "guardrail":
            among = "Over all decisions" if stop.action is None else f"Under always taking {stop.action}"
            side = "at least" if stop.bound > (stop.threshold or 0.0) else "at most"
            return f"{among}, the mean of {stop.metric} is {side} {bound}, past its limit of {threshold}."
    return "Rewards are no longer distributed as they were for the same action and a like context."


def _why_running(status: Estimates) -> list[str]:
    rules, sequence, ceiling, sentences = status.engine.config.rules, status.sequence, status.ceiling, []
    sure = sequence.lower if status.sign > 0 else sequence.upper
    if "futility" in rules and ceiling is not None:
        bound, threshold = _apart(ceiling, status.sign * rules["futility"].threshold)
        sentences.append(f"More learning could still reach {bound}; futility needs that to miss {threshold}.")
    if "success" in rules and sure is not None:
        bound, threshold = _apart(sure, status.sign * rules["success"].threshold)
        sentences.append(f"The greedy policies have surely reached {bound}; success needs that to beat {threshold}.")
    return sentences


def _value(status: Estimates) -> str:
    current, level = status.current, f"{status.level * 100:g}%"
    if not status.supported and not status.engine.chooses:
        return "This log cannot tell what the greedy policy is worth."
    if current.lower is None and current.upper is None and (dream := status.dream).width is not None:
        return f"The greedy policies so far averaged {dream}. The latest have no interval yet."
    if current.lower is None and current.upper is None:
        return f"There is no interval yet: {status.scored:,} of {status.steps:,} decisions are scored."
    lower, upper = (format_number(bound, current.se) for bound in (current.lower, current.upper))
    bounds = f"interval {lower} to {upper}"
    if current.width is None:
        bounds = f"lower bound {lower}" if current.upper is None else f"upper bound {upper}"
    return (
        f"The greedy policies used lately {'are worth' if status.sign > 0 else 'cost'} "
        f"{format_number(current.value, current.se)} a decision{' within the window' * bool(status.late)} "
        f"({level} {bounds}), over decisions {_stretch(status.stretches['current'])}."
    )


def _best_action(status: Estimates) -> list[str]:
    winner, gain, sentences = status.winner, status.personalising, []
    if winner is not None and status.stopped != "winner":
        sentences.append(f"The best single action is {winner}.")
    elif winner is None and "winner" in status.engine.config.rules and status.stopped is None:
        sentences.append("No action is surely the best yet.")
    if status.beats_control:
        sentences.append(f"These actions surely beat the control, {status.control}: {listing(status.beats_control)}.")
    if gain is not None and gain.lower is not None and gain.lower > 0:
        whom = (
            "On this traffic, returning users included, personalising"
            if status.population == "traffic"
            else "Personalising"
        )
        sentences.append(f"{whom} beats the best single action, by {gain}.")
    if status.population == "traffic":
        sentences.append(
            "Every figure is about this traffic, returning users included. The model may have learnt their own tastes, "
            "so new users could get less."
        )
    if (changes := status.changes)["count"]:
        sentences.append(
            f"The model detected a change in the rewards after {changes['last_step']:,} decisions, and relearnt."
        )
    return sentences


def verdict(status: Estimates) -> list[str]:
    stop, engine, findings = status.verdict, status.engine, [_value(status), *_best_action(status)]
    if status.failed_checks and stop is None:
        return ["No verdict: the log fails a check of its design.", *(check.message for check in status.failed_checks)]
    if stop is None and (earlier := engine.inference.stop) is not None:
        reason = "Rewards that came late, or never, could reverse it."
        return [f"No verdict: the stop for {earlier.monitor} at step {earlier.step:,} is withdrawn.", reason, *findings]
    if stop is not None and status.contradicted:
        headline = f"Do not rely on the stop at step {stop.step:,}: later rows contradict it."
        return [headline, f"That verdict was: {_why_stopped(status, stop)}", *findings]
    if stop is not None:
        return [f"Stop: {stop.monitor.replace('_', ' ')} at step {stop.step:,}.", _why_stopped(status, stop), *findings]
    if engine.config.rules or engine.own_monitors:
        return ["Continue: no monitor has fired.", *_why_running(status), *findings]
    return findings


def _withheld(status: Estimates) -> list[str]:
    sequence, rules = status.sequence, status.engine.config.rules
    sides = [side for side, bound in (("lower", sequence.lower), ("upper", sequence.upper)) if bound is None]
    if not sides or sequence.se is None or not status.supported:
        return []
    if status.scored < tuning.LEAST_SCORES:
        return [
            f"No monitor can fire before {tuning.LEAST_SCORES} decisions are scored, unless bounds are declared."
        ] * bool(rules)
    if status.engine.has_units and len(sides) == 2 and sequence.se:
        return [f"No bound holds at any look before there are {tuning.LEAST_UNITS} units of like size."]
    cause = "have not varied" if not sequence.se else "have a long tail, and its largest values may not have come yet"
    return [
        f"There is no {' or '.join(sides)} bound that holds at any look, and no monitor stops on one: the outcomes "
        f"{cause}. To get one, declare their limits (bounds=, --bounds). Outcomes that you cap give a bound for the "
        "capped outcome."
    ]


def _idle_monitors(status: Estimates) -> list[str]:
    engine, sentences = status.engine, []
    for metric, table in status.guardrails.items() if status.scored >= tuning.LEAST_SCORES else ():
        if table["mean"].value is None:
            others = listing(name for name in engine.metrics if name != metric) or "none"
            sentences.append(
                f"No reward has come with the metric {metric!r}, so its guardrail cannot fire. Others: {others}."
            )
    for role, place in engine.named().items():
        if place in engine.retired_after:
            sentences.append(f"The {role} is {status.actions[place]}, which is no longer offered.")
    return sentences


def warnings(status: Estimates) -> list[str]:
    engine, state = status.engine, status.engine.state
    sentences, (least, share, most) = list(engine.notes), _QUIET_BACKLOG
    held = state.decided - state.settled - status.pending
    if not (status.ends_at_stop and status.stopped) and held > min(max(least, share * state.decided), most):
        hint = "Give such rows a --default-reward if silence means something, or else --discard-pending."
        if engine.chooses:
            hint = "Set a window, with a default reward if silence means something, or discard the decision."
        sentences.append(
            f"Decision {state.settled} (counted from 0), the oldest that is pending, holds {held:,} later rewards "
            f"out of the intervals, because scores enter in the order of decision. {hint}"
        )
    sentences += status.gate_cautions
    if not status.supported:
        sentences.append(
            f"The log cannot support the greedy policy: its weights average {status.support:.2f}, not 1, so for part "
            "of the population the greedy action was never tried, or the propensities are wrong. No monitor can fire."
        )
    return sentences + _idle_monitors(status) + _withheld(status)


def _cells(interval: Interval) -> list[str]:
    return [format_number(number, interval.se) for number in (interval.value, interval.lower, interval.upper)]


def estimates(status: Estimates) -> Section:
    ceiling, stretches = status.ceiling, status.stretches
    reach = ["", "", format_number(ceiling)] if status.sign > 0 else ["", format_number(ceiling), ""]
    rows = [
        ["current", *_cells(status.current), _stretch(stretches["current"]), "the greedy policies used lately"],
        ["dream", *_cells(status.dream), _stretch(stretches["dream"]), "the greedy policies so far"],
        ["sequence", *_cells(status.sequence), _stretch(stretches["sequence"]), "dream, at any look"],
        ["ceiling", *reach, _stretch(stretches["ceiling"]), "the best in reach, if the model is right"],
    ]
    if (gain := status.gain) is not None:
        rows.append(["gain", *_cells(gain), _stretch(stretches["sequence"]), "over the baseline action"])
    rows += [
        [name, *_cells(own), _stretch(stretches["sequence"]), "your own"] for name, own in status.estimates.items()
    ]
    notes = []
    if status.engine.inference.stopped_at(status.engine) in range(
        stretches["current"][0] if stretches["current"] else 0, status.steps + 1
    ):
        notes.append("A stop comes when the estimates have strayed, so all intervals are widened to hold at one.")
    grid = Grid(["estimate", "value", "lower", "upper", "decisions", "of what"], rows)
    return Section(f"Mean {_outcome(status)}, at {status.level * 100:g}%", grid, notes=notes)


def arms(status: Estimates) -> list[Section]:
    table, gain = status.arms, status.personalising
    if (stretch := status.stretches["arms"]) is None or len(table) < 2:
        return []
    shown = sorted(
        sorted(table, key=lambda arm: -arm.count)[:_MOST_ARMS],
        key=lambda arm: (arm.value is None, -status.sign * (arm.value or 0)),
    )
    rows = [
        [
            f"{arm.action}{' (retired)' * arm.retired}",
            arm.count,
            format_number(arm.observed),
            *_cells(arm.interval),
            *(("", "") if arm.versus is None else (str(arm.difference), str(arm.versus))),
        ]
        for arm in shown
    ]
    notes = [
        f"Always taking each action where it was on offer, over decisions {_stretch(stretch)}. These hold at any look."
    ]
    if table[0].per_visit is not None:
        visits = "; ".join(f"{arm.action} {arm.per_visit}" for arm in shown)
        notes.append(f"Units keep their action, so values are of a unit's total. For one visit they are: {visits}.")
    if len(table) > len(shown):
        notes.append(
            f"The other {len(table) - len(shown):,} actions, which were played less, are in arms and the JSON."
        )
    if gain is not None and gain.lower is not None and gain.lower <= 0:
        notes.append(f"Personalising is not shown to beat the best single action: it gains {gain}.")
    return [
        Section(
            "Actions",
            Grid(["action", "count", "observed", "value", "lower", "upper", "difference", "from"], rows),
            notes=notes,
        )
    ]


def guardrails(status: Estimates) -> list[Section]:
    rows = []
    for metric, table in status.guardrails.items():
        limits = ", ".join(f"{side} {table[side]:g}" for side in ("above", "below") if table[side] is not None)
        rows.append([metric, "all", *_cells(table["mean"]), limits])
        worst = sorted(
            table["by_action"].items(), key=lambda item: (item[1].value or 0) * (1 if table["above"] is None else -1)
        )
        rows += [["", str(action), *_cells(mean), ""] for action, mean in worst[:_MOST_ARMS] if mean.value is not None]
    return (
        [Section("Guardrails", Grid(["metric", "among", "mean", "lower", "upper", "stops if"], rows))] if rows else []
    )


def counts(status: Estimates) -> Section:
    engine = status.engine
    figures = {
        "steps": status.steps,
        "scored": status.scored,
        "pending": status.pending,
        **({"forced": status.forced} if engine.chooses else {}),
        **({"given the default": engine.state.defaulted} if engine.state.defaulted else {}),
        **({"late": status.late} if status.late else {}),
        f"mean {_outcome(status)}": status.mean_reward,
    }
    notes = [f"Context: {listing(engine.schema.names) or 'none'}."]
    return Section("Decisions", Grid(list(figures), [list(figures.values())]), notes=notes)
