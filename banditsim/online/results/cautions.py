"""Warnings: what keeps an experiment from a verdict, or weakens its figures, and what to do about it."""

from banditsim import tuning
from banditsim.errors import listing
from banditsim.online.results.conclusions import Conclusions

# Rewards that are held back are worth a warning past both the first two of these, or past the third.
_FEW_HELD = 20
_SMALL_SHARE_HELD = 0.2
_MANY_HELD = 5_000


def warnings(status: Conclusions) -> list[str]:
    return [
        *status.engine.notes,
        *_held_back(status),
        *status.gate_cautions,
        *_unsupported(status),
        *_idle_monitors(status),
        *_withheld(status),
    ]


def _held_back(status: Conclusions) -> list[str]:
    """With a window, waiting is as planned, and the verdict says so."""
    state = status.engine.state
    held = status.engine.held_back
    is_slight = held <= min(max(_FEW_HELD, _SMALL_SHARE_HELD * state.decided), _MANY_HELD)
    if is_slight or status.reason_to_wait or (status.ends_at_stop and status.stopped):
        return []
    advice = "Give such rows a --default-reward if silence means something, or else --discard-pending."
    if status.engine.chooses:
        advice = "Set a window, with a default reward if silence means something, or discard the decision."
    return [
        f"Decision {state.settled} (counted from 0) has no reward yet, and holds {held:,} later rewards out of the "
        f"figures, because decisions count in order. {advice}"
    ]


def _unsupported(status: Conclusions) -> list[str]:
    if status.supported or status.failed_checks:
        return []
    return [
        "The log cannot support the learnt policy: for some users its action was never tried, or the propensities are "
        f"wrong (the importance weights average {status.support:.2f}, not 1). There can be no verdict on that policy."
    ]


def _idle_monitors(status: Conclusions) -> list[str]:
    engine = status.engine
    sentences = []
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


def _withheld(status: Conclusions) -> list[str]:
    sequence = status.sequence
    sides = [side for side, bound in (("lower", sequence.lower), ("upper", sequence.upper)) if bound is None]
    if not sides or sequence.se is None or not status.supported:
        return []
    if status.scored < tuning.LEAST_SCORES:
        if not status.engine.config.rules:
            return []
        return [f"No monitor can fire before {tuning.LEAST_SCORES} decisions are counted, unless bounds are declared."]
    if status.engine.has_units and len(sides) == 2 and sequence.se:
        return [f"No bound holds at any look before there are {tuning.LEAST_UNITS} units of like size."]
    cause = "have not varied" if not sequence.se else "have a long tail, and its largest values may not have come yet"
    return [
        f"There is no {' or '.join(sides)} bound that holds at any look, and no monitor stops on one: the outcomes "
        f"{cause}. To get one, declare their limits (bounds=, --bounds). Outcomes that you cap give a bound for the "
        "capped outcome."
    ]
