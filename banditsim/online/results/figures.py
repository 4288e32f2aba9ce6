"""The figures as they are shown, which is the same for every way of running an experiment."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from banditsim.online.estimators.actions import ActionValues
from banditsim.online.estimators.base import Figures
from banditsim.online.estimators.dream import published_figures, support
from banditsim.online.estimators.inference import Reading
from banditsim.online.estimators.rules import Stop
from banditsim.online.estimators.values import at_stop

_UNCERTAINTY = ("_se", "_lower", "_upper", "ceiling")
_OF_GREEDY = ("dream", "sequence", "current", "ceiling", "baselines", "gain")


def shown_figures(reading: Reading, names: Sequence[str], model_variance: Any = None, fails: bool = False) -> Figures:
    """At a stop, `dream` has the very bounds that the monitors saw. A log that fails the gate gets no bounds.

    `model_variance`, the second term of the published variance, switches `dream` to that formula. `fails` says that the
    log has failed a check of its context.
    """
    running = reading.running
    setting = reading.setting
    shown: Figures = {}
    with np.errstate(all="ignore"):
        has_failed = reading.rules.gate.fails | fails
        is_at_stop = at_stop(running, setting)
        for name in names:
            figures = dict(reading.figures(name))
            if name == "dream" and model_variance is not None:
                figures |= published_figures(running, setting, model_variance)
            if name == "dream" and np.any(is_at_stop):
                for part in ("_lower", "_upper"):
                    sequence = reading.figures("sequence")[f"sequence{part}"]
                    figures[f"dream{part}"] = np.where(is_at_stop, sequence, figures[f"dream{part}"])
            withheld = has_failed
            if name in _OF_GREEDY and not setting.own_draws:
                withheld = has_failed | ~support(running, setting)[1]
            if name.startswith("guardrail"):  # the mean over all decisions makes no use of propensities
                withheld = has_failed & (np.arange(len(figures["metric"])) > 0)[:, None]
            if np.any(withheld):
                figures |= {
                    key: np.where(withheld, np.nan, figures[key]) for key in figures if key.endswith(_UNCERTAINTY)
                }
            shown |= figures
    return shown


def agreeing_with(stop: Stop, figures: Figures, reading: Reading) -> Figures:
    """The figures of one end, with no bound looser than the one that a verdict rested on.

    Bounds that hold at any look hold at all looks together, so the tightest counts for as long as the estimate agrees.
    The value of the policies changes as they do, so there it counts only while the stop lies in the latest stretch.
    """
    bound = stop.bound
    figures = dict(figures)
    if bound is None:
        return figures

    lead = -bound if stop.monitor == "no_winner" else bound

    def tighten(name: str, sign: int, where: Any) -> None:
        key = f"{name}_lower" if sign > 0 else f"{name}_upper"
        if key in figures:
            is_tighter = where & (sign * figures[name] > lead) & (sign * figures[key] < lead)
            figures[key] = np.where(is_tighter, sign * lead, figures[key])

    is_recent = at_stop(reading.running, reading.setting)
    if stop.monitor == "success":
        tighten("sequence", 1, is_recent)
        tighten("dream", 1, is_recent)
    elif stop.monitor == "futility" and "ceiling" in figures:
        figures["ceiling"] = np.where(is_recent & (figures["ceiling"] > bound), bound, figures["ceiling"])
    elif stop.monitor == "baseline":
        tighten("gain", 1, True)
    elif stop.monitor in ("winner", "no_winner") and "reference" in figures and "winner" in reading.setting.rules:
        action = reading.setting.named["control"] if stop.action is None else stop.action
        is_action = np.arange(len(figures["reference"]))[:, None] == action
        were_rivals = ActionValues(reading.running, reading.setting).first_offer < stop.step
        tighten("difference", 1, is_action & were_rivals[figures["reference"][:, 0]])
        tighten("difference", -1, were_rivals & figures["contends"] & (figures["reference"] == action))
    return figures
