"""The sentences that back a verdict: what is known of the actions, of the policy, and of whom."""

from datetime import timedelta

from banditsim import tuning
from banditsim.errors import listing
from banditsim.online.results.arms import Arm
from banditsim.online.results.summary import Summary, has_bound, name_of, span
from banditsim.report.outcome import lift_cell

_SECONDS = {"day": 86_400, "hour": 3_600, "minute": 60, "second": 1}
_MOST_NAMED = 4  # actions in one sentence


def names(arms: list[Arm], conjunction: str = "and") -> str:
    *first, last = (name_of(arm.action) for arm in arms)
    if len(arms) > _MOST_NAMED:
        return listing([*first, last], _MOST_NAMED)
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def _contender(summary: Summary) -> Arm | None:
    """The action whose comparison says most: the leader, or the control's best rival."""
    if summary.leader is not summary.control:
        return summary.leader
    rivals = [arm for arm in summary.arms if arm.versus is not None]
    return max(rivals, key=summary.merit, default=None)


def comparison(summary: Summary) -> list[str]:
    """The leading action against its rival, with the figures of the table."""
    arm = _contender(summary)
    if arm is None or arm.versus is None or arm.difference.value is None:
        return []
    outcome = summary.arm_outcome
    rival = summary.arm(arm.versus)
    is_adjusted = summary.shows_adjusted and has_bound(arm.difference)
    means = [summary.adjusted(each) if is_adjusted else each.observed for each in (arm, rival)]
    if None in means:
        return []
    ours, theirs = (outcome.number(mean, summary.error) for mean in means)
    kind = "adjusted " if is_adjusted else ""
    fact = f"The {kind}{outcome.measure} is {ours} for {name_of(arm.action)}, "
    fact += f"against {theirs} for {name_of(rival.action)}"
    if not has_bound(arm.difference):
        if summary.failed_checks or summary.lacks_support:
            return [f"{fact}, but this log cannot show that the action is the cause."]
        return [f"{fact}. There is no interval yet, so that could be chance."]
    if arm.lift.width is None or not summary.is_compared(arm):
        return [f"{fact}: a difference of {outcome.in_words(arm.difference, summary.level, change=True)}."]
    lift = lift_cell(summary.lift(arm)).replace("(", f"({100 * summary.level:g}% interval ")
    return [f"{fact}: a {'lift' if summary.sign > 0 else 'change'} of {lift}."]


def against_control(summary: Summary) -> list[str]:
    """With two actions, the headline has said it. With no winner, it names those that beat the control."""
    if summary.control is None or len(summary.arms) < 3:
        return []
    sentences = []
    better = summary.better_than_control
    if summary.winner is not None and better not in ([], [summary.leader]):
        sentences.append(f"Surely better than the control: {names(better)}.")
    if summary.worse_than_control:
        sentences.append(f"Surely worse than the control: {names(summary.worse_than_control)}.")
    return sentences


def ruled_out(summary: Summary) -> list[str]:
    """The most that any action could still gain over the control, or the leader over its rival."""
    sentences = []
    rivals = [arm for arm in summary.arms if arm.versus is not None] if "winner" in summary.rules else []
    if summary.control is None:
        rivals = [arm for arm in rivals if arm is summary.leader]
    bounds = [summary.best_case(arm.difference) for arm in rivals]
    known = [summary.sign * bound for bound in bounds if bound is not None]
    if known and len(known) == len(rivals) and max(known) > 0:
        arm = rivals[known.index(max(known))]
        size = summary.arm_outcome.amount(max(known), arm.difference.se)
        lift = summary.best_case(arm.lift)
        if lift is not None:
            size = f"{abs(lift):.{0 if (arm.lift.se or 0.0) > 0.02 else 1}%} ({size})"
        who = "any action" if len(rivals) > 1 else name_of(arm.action)
        gain = "A lift" if summary.sign > 0 else "A saving"
        sentences.append(f"{gain} of more than {size} for {who} over {name_of(arm.versus)} is ruled out.")
    gain_over_baseline = summary.status.gain
    if gain_over_baseline is not None and gain_over_baseline.upper is not None:
        size = summary.outcome.amount(max(gain_over_baseline.upper, 0.0), gain_over_baseline.se)
        baseline = name_of(summary.rules["baseline"].action)
        sentences.append(f"A gain of more than {size} for the learnt policy over {baseline} is ruled out.")
    return sentences


def open_guardrails(summary: Summary, arm: Arm | None) -> tuple[bool, list[str]]:
    """Whether an action, or with None the experiment, seems to be past a limit; and which limits it may be past."""
    seems_past = False
    sentences = []
    for metric, table in summary.guardrails.items():
        mean = table["mean"] if arm is None else table["by_action"].get(arm.action, table["mean"])
        outcome = summary.metric_outcome(metric)
        for sign, limit, bound in ((1, table["above"], mean.upper), (-1, table["below"], mean.lower)):
            if limit is None or mean.value is None or (bound is not None and sign * (bound - limit) <= 0):
                continue
            seems_past = seems_past or sign * (mean.value - limit) > 0
            value = outcome.in_words(mean, summary.level)
            sentences.append(
                f"The guardrail is not yet surely met: the {outcome.measure} is {value}, and it must be "
                f"{'at most' if sign > 0 else 'at least'} {outcome.limit(limit)}."
            )
    return seems_past, sentences


def policy_value(summary: Summary) -> list[str]:
    status = summary.status
    if not status.supported and not summary.engine.chooses:
        return ["This log cannot tell how well the learnt policy does."]
    for name, interval in (("current", status.current), ("dream", status.dream)):
        if has_bound(interval):
            value = summary.outcome.in_words(interval, summary.level)
            stretch = span(status.stretches[name])
            return [f"The learnt policy's {summary.outcome.measure} was {value} over decisions {stretch}."]
    return ["It is too early to say how well the learnt policy does."] if summary.engine.settled else []


def personalising_pays(summary: Summary) -> bool:
    gain = summary.status.personalising
    return gain is not None and gain.lower is not None and gain.lower > 0


def personalising(summary: Summary) -> list[str]:
    gain = summary.status.personalising
    if gain is None or gain.width is None or summary.leader is None:
        return []
    size = summary.outcome.in_words(gain, summary.level, change=True)
    return [f"Its gain over the best single action is {size}."]


def whom(summary: Summary) -> list[str]:
    """Said with the verdict where a reader would otherwise take a policy's figures to hold for new users."""
    if summary.status.population != "traffic" or not summary.has_context:
        return []
    return ["That is for this traffic, returning users included. New users could get less."]


def window_in_words(window: float | timedelta | None, default_reward: float | None) -> str:
    if window is None:
        return ""
    if isinstance(window, timedelta):
        seconds = window.total_seconds()
        unit = next((unit for unit, size in _SECONDS.items() if seconds % size == 0), "second")
        count = seconds / _SECONDS[unit]
    else:
        unit = "later decision"
        count = window
    fate = "is discarded" if default_reward is None else f"counts as {default_reward:g}"
    return (
        f"Results wait for the window of {count:,.10g} {unit}{'' if count == 1 else 's'}: only after that long is it "
        f"known that a decision got no reward, and it then {fate}."
    )


def waiting(summary: Summary) -> list[str]:
    """Why decisions have been made that no figure counts yet."""
    status = summary.status
    settled = summary.engine.settled
    decided = summary.engine.state.decided
    if decided - settled <= (max(settled, tuning.LEAST_SCORES) if settled else 0):
        return []
    counted = f"only the first {settled:,}" if settled else "none"
    fact = f"Of {decided:,} decisions, {counted} can be counted yet."
    reason = status.reason_to_wait or "Decisions count in order, and the next one has no reward so far."
    if not summary.engine.chooses:
        reason += " If an empty outcome means that nothing happened, say --default-reward 0."
    return [f"{fact} {reason}"]


def changes(summary: Summary) -> list[str]:
    found = summary.status.changes
    if not found["count"]:
        return []
    when = f"after {found['last_step']:,} decisions"
    when = when if found["count"] == 1 else f"{found['count']:,} times, last {when}"
    return [
        f"The model detected a change in the rewards {when}, and has relearnt. Figures that span the change mix what "
        "came before and after it."
    ]
