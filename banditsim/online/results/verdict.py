"""What to do about an experiment, and how sure that is. The first sentence is the decision."""

from typing import NamedTuple

from banditsim.online.estimators.rules import Stop, last_horizon
from banditsim.online.records import NEVER
from banditsim.online.results import findings
from banditsim.online.results.summary import Summary, name_of
from banditsim.report.document import State
from banditsim.report.outcome import Outcome


class Verdict(NamedTuple):
    state: State | None
    sentences: list[str]


def verdict(summary: Summary) -> Verdict:
    """Trouble with the data comes before any stop, and so does a stop that no longer holds."""
    stop = summary.stop
    earlier = summary.engine.inference.stop
    if stop is None and summary.failed_checks:
        headline = "No verdict: the data do not fit the experiment's design. Find the cause before you act."
        return Verdict(State("doubt", "Check the data"), [headline, *(each.message for each in summary.failed_checks)])
    if stop is None and earlier is not None:
        state = State("doubt", "Verdict withdrawn")
        lead = [
            f"Do not act on the verdict given after {earlier.step:,} decisions.",
            "Rewards that came late, or never, could reverse it.",
        ]
    elif stop is not None and summary.status.contradicted:
        state = State("doubt", "Verdict contradicted")
        lead = [
            f"Do not act on the verdict given after {stop.step:,} decisions: later results contradict it.",
            f"That verdict was “{_stopped(summary, stop).sentences[0]}”",
        ]
    elif stop is not None:
        found = _guarded(summary, _stopped(summary, stop))
        return Verdict(found.state, [*found.sentences, *_sureness(summary, stop), *_reservations(summary)])
    else:
        return _guarded(summary, _running(summary))
    return Verdict(state, [*lead, *_evidence(summary), *_reservations(summary)])


def _guarded(summary: Summary, found: Verdict) -> Verdict:
    """Good news says which guardrails are still open, and gives way to one that seems to be broken."""
    if found.state is None or found.state.tone != "settled":
        return found
    leader = summary.leader if summary.leads_with_actions else None
    seems_past, sentences = findings.open_guardrails(summary, leader)
    if not seems_past:
        return Verdict(found.state, [*found.sentences, *sentences])
    who = "the learnt policy" if leader is None else name_of(leader.action)
    headline = f"Do not ship {who} yet: it does well on {summary.arm_outcome.measure}, but seems to break a guardrail."
    return Verdict(State("doubt", "Guardrail in doubt"), [headline, *sentences, *found.sentences[1:]])


def _evidence(summary: Summary) -> list[str]:
    if summary.leads_with_actions:
        return [*findings.comparison(summary), *findings.against_control(summary)]
    return findings.policy_value(summary)


def _reservations(summary: Summary) -> list[str]:
    return [*([] if summary.leads_with_actions else findings.whom(summary)), *findings.changes(summary)]


def _sureness(summary: Summary, stop: Stop) -> list[str]:
    if stop.bound is None:
        return []
    condition = ", if the reward model is right" if stop.monitor == "futility" else ""
    return [
        f"The verdict came after {stop.step:,} decisions. The risk of a false verdict is at most "
        f"{100 * (1 - summary.level):.3g}%, however often you look{condition}."
    ]


def _margin(outcome: Outcome, margin: float | None) -> str:
    return f"{outcome.scale * abs(margin or 0.0):.10g}{' points' if outcome.is_rate else ''}"


def _bound(outcome: Outcome, bound: float | None, threshold: float | None) -> str:
    """With enough digits to tell it from the threshold."""
    gap = abs((bound or 0.0) - (threshold or 0.0))
    return outcome.number(bound, min(gap, 0.05 * abs(bound or 0.0)))


def _stopped(summary: Summary, stop: Stop) -> Verdict:
    if stop.monitor == "horizon" and stop.step >= last_horizon(summary.rules):
        return _horizon(summary, stop)
    if stop.bound is None and stop.monitor != "drift":
        headline = f"Stop: your monitor {stop.monitor} fired after {stop.step:,} decisions."
        return Verdict(State("negative", "Stopped"), [headline, *_evidence(summary)])
    if stop.monitor == "guardrail":
        return _guardrail(summary, stop)
    if stop.monitor in ("winner", "no_winner"):
        return _winner(summary, stop)
    if stop.monitor == "drift":
        lead = [
            "Stop and look: the rewards have changed.",
            "The same action in a like context no longer gives what it did, so earlier figures may not hold.",
        ]
        return Verdict(State("doubt", "Rewards changed"), lead)
    return _of_policy(summary, stop)


def _horizon(summary: Summary, stop: Stop) -> Verdict:
    ended = f"All {stop.step:,} planned decisions are in."
    better = summary.better_than_control
    if better:
        subject = "it surely beats" if len(better) == 1 else "each surely beats"
        headline = f"Stop and choose {findings.names(better, 'or')}: {subject} the control."
        sentences = [headline, f"{ended} No action is surely the best.", *_evidence(summary)]
        return Verdict(State("settled", "Control beaten"), sentences)
    if summary.control is not None:
        headline = f"Stop and keep {name_of(summary.control.action)}: nothing has surely beaten it."
    elif "winner" in summary.rules:
        headline = "Stop: no action is surely the best."
    else:
        baseline = name_of(summary.rules["baseline"].action)
        headline = f"Stop and keep {baseline}: the learnt policy has not surely beaten it."
    if summary.status.is_verdict_held:
        lead = ["No verdict: rewards that are late or missing could reverse the result.", ended]
        return Verdict(State("doubt", "Verdict withheld"), [*lead, *_evidence(summary)])
    sentences = [headline, " ".join([ended, *findings.ruled_out(summary)]), *_evidence(summary)]
    return Verdict(State("negative", "No winner"), sentences)


def _guardrail(summary: Summary, stop: Stop) -> Verdict:
    assert stop.metric is not None
    outcome = summary.metric_outcome(stop.metric)
    table = summary.guardrails[stop.metric]
    if stop.action is None:
        headline = f"Stop: the experiment breaks the guardrail on {stop.metric}."
        subject = f"Over all decisions, the {outcome.measure} is"
        mean = table["mean"]
    else:
        headline = f"Stop offering {name_of(stop.action)}: it breaks the guardrail on {stop.metric}."
        subject = f"If everyone got it, the {outcome.measure} would be"
        mean = table["by_action"][stop.action]
    side = "at most" if stop.threshold == table["above"] else "at least"
    sentences = [
        headline,
        f"{subject} {outcome.number(mean.value, mean.se)}, and it must be {side} {outcome.limit(stop.threshold)}.",
    ]
    if summary.leader is not None and summary.leader.action == stop.action:
        sentences.append(f"It leads on {summary.arm_outcome.measure}, but that does not make it a winner.")
    others = [arm for arm in summary.breaking_guardrails if arm.action != stop.action]
    if others:
        sentences.append(f"Also past a limit: {findings.names(others)}.")
    return Verdict(State("harm", "Guardrail broken"), sentences)


def _winner(summary: Summary, stop: Stop) -> Verdict:
    rule = summary.rules["winner"]
    margin = _margin(summary.arm_outcome, rule.margin)
    state = State("settled", "Winner")
    if stop.monitor == "no_winner":
        state = State("negative", "Keep the control")
        finding = f"nothing beats it by {margin} or more" if rule.margin else "nothing beats it"
        headline = f"Stop and keep {name_of(summary.status.control)}: {finding}."
    elif not rule.best and len(summary.arms) > 2:
        state = State("settled", "Control beaten")
        headline = f"Stop: {name_of(stop.action)} beats the control, though it may not be the best action."
    elif (stop.bound or 0.0) < 0:
        headline = f"Stop and choose {name_of(stop.action)}: it is the best, or within {margin} of it."
    elif len(summary.arms) == 2:
        headline = f"Stop and choose {name_of(stop.action)}: it is the better action."
    else:
        headline = f"Stop and choose {name_of(stop.action)}: it is the best of {len(summary.arms):,} actions."
    return Verdict(state, [headline, *_evidence(summary)])


def _of_policy(summary: Summary, stop: Stop) -> Verdict:
    outcome = summary.outcome
    target = outcome.limit(stop.threshold)
    bound = _bound(outcome, stop.bound, stop.threshold)
    at_least, at_most = ("at least", "at most") if summary.sign > 0 else ("at most", "at least")
    if stop.monitor == "success":
        state = State("settled", "Target met")
        lead = [
            f"Stop and use the learnt policy: it beats the target of {target}.",
            f"Over the whole run, its {outcome.measure} was {at_least} {bound}.",
        ]
    elif stop.monitor == "futility":
        state = State("negative", "Target out of reach")
        lead = [
            f"Stop: the target of {target} is out of reach.",
            f"However long the model learns, the {outcome.measure} will be {at_most} {bound}.",
        ]
    elif stop.monitor == "baseline":
        state = State("settled", "Baseline beaten")
        margin = f" by more than {_margin(outcome, stop.threshold)}" if (stop.threshold or 0.0) > 0 else ""
        verb = "beats" if (stop.bound or 0.0) >= 0 else f"is within {_margin(outcome, stop.threshold)} of"
        baseline = name_of(summary.rules["baseline"].action)
        lead = [f"Stop and use the learnt policy: it {verb} always choosing {baseline}{margin}.", *_gain(summary)]
    else:
        state = State("settled", "Precise enough")
        lead = [f"Stop: the learnt policy's {outcome.measure} is known to within {_margin(outcome, stop.threshold)}."]
        lead += _evidence(summary)
    return Verdict(state, lead)


def _gain(summary: Summary) -> list[str]:
    gain = summary.status.gain
    if gain is None or gain.value is None:
        return []
    size = summary.outcome.in_words(gain, summary.level, change=True)
    return [f"Its gain over {name_of(summary.rules['baseline'].action)} is {size}."]


def _running(summary: Summary) -> Verdict:
    """No monitor has fired. A simulation or a replay is over by then, so it is not told to continue."""
    status = summary.status
    is_watched = bool(summary.rules or summary.engine.own_monitors)
    waiting = [] if status.ends_at_stop else findings.waiting(summary)
    if not summary.engine.settled and not status.ends_at_stop:
        headline = "Continue: results are waiting for rewards." if waiting else "Waiting for the first decision."
        return Verdict(State("continue", "Waiting"), [headline, *waiting])
    is_clear, finding = _standing(summary)
    has_goal = any(not name.startswith("guardrail") for name in summary.rules) or bool(summary.engine.own_monitors)
    if status.is_verdict_held:
        state = State("doubt", "Verdict withheld")
        headline = "No verdict: rewards that are late or missing could still reverse the result."
    elif summary.lacks_support:
        state = State("doubt", "Check the data")
        headline = "No verdict: the propensities are wrong, or some users could never get some of the actions."
    elif is_clear and not has_goal:
        state = State("settled", "Winner" if summary.leads_with_actions else "Personalising pays")
        headline = f"Use the learnt policy: {finding}"
        if summary.leads_with_actions:
            headline = f"Choose {name_of(summary.winner)}: it is surely the best action."
    elif status.ends_at_stop:
        state = State("continue", "No verdict")
        headline = f"No verdict after {summary.engine.state.decided:,} decisions: {finding}"
    else:
        state = State("continue", "Continue")
        headline = f"Continue: {finding}"
    if not summary.engine.compared_actions and not is_watched:
        return Verdict(None, [*findings.policy_value(summary), *waiting, *_reservations(summary)] or [headline])
    details = _evidence(summary)
    if not summary.leads_with_actions:
        details += _gain(summary) or ([] if has_goal else findings.personalising(summary))
    return Verdict(state, [headline, *waiting, *details, *_progress(summary), *_reservations(summary)])


def _standing(summary: Summary) -> tuple[bool, str]:
    """Whether the question has a clear answer, and how it stands, as the end of a sentence."""
    rules = summary.rules
    if summary.leads_with_actions:
        if summary.winner is not None:
            return True, f"the best action is surely {name_of(summary.winner)}, but no monitor has fired."
        finding = f"no action is surely the best{'' if summary.status.ends_at_stop else ' yet'}."
        better = summary.better_than_control
        if better:
            verb = "beats" if len(better) == 1 else "beat"
            finding = f"{findings.names(better)} surely {verb} the control, but {finding}"
        return False, finding
    if "success" in rules:
        target = summary.outcome.limit(summary.sign * rules["success"].threshold)
        return False, f"the learnt policy has not surely beaten the target of {target}."
    if "futility" in rules:
        target = summary.outcome.limit(summary.sign * rules["futility"].threshold)
        return False, f"the target of {target} has not been ruled out."
    if "baseline" in rules:
        return False, f"the learnt policy has not surely beaten always choosing {name_of(rules['baseline'].action)}."
    if "precision" in rules:
        radius = _margin(summary.outcome, rules["precision"].radius)
        return False, f"the learnt policy's {summary.outcome.measure} is not known to within {radius}."
    if findings.personalising_pays(summary):
        return True, "personalising surely beats giving everyone the same action."
    gain = summary.status.personalising
    if gain is not None and gain.width is None:
        return False, "there is too little data on single actions to say whether personalising beats them."
    if gain is not None:
        return False, "the learnt policy has not surely beaten giving everyone the best single action."
    return False, "no monitor has fired."


def _progress(summary: Summary) -> list[str]:
    sentences = []
    if summary.better_than_control and summary.winner is None and not summary.status.ends_at_stop:
        sentences.append("If beating the control is enough, it is safe to stop now.")
    horizon = last_horizon(summary.rules)
    if horizon != NEVER:
        sentences.append(f"So far {min(summary.engine.settled, horizon):,} of {horizon:,} planned decisions are in.")
    ceiling = summary.status.ceiling if "futility" in summary.rules else None
    if ceiling is not None:
        reach = _bound(summary.outcome, ceiling, summary.sign * summary.rules["futility"].threshold)
        sentences.append(f"If the reward model is right, more learning could at best reach {reach}.")
    return sentences
