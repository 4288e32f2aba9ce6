"""A cap on the outcome, which keeps a few huge values from deciding a comparison."""

import copy
from typing import Any

import numpy as np

from banditsim.data.logs.missing import AnyLog
from banditsim.errors import InputError, check_number

_OPTION = "--cap (cap=)"


def is_percentile(cap: Any) -> bool:
    return isinstance(cap, str) and cap.strip().endswith("%")


def _typed_number(cap: Any) -> Any:
    try:
        return float(cap.strip().removesuffix("%")) if isinstance(cap, str) else cap
    except ValueError:
        raise InputError(f"{_OPTION} takes a value such as 250.5 or a percentile such as 99%, not {cap!r}.") from None


def _percentile(log: AnyLog, percent: float) -> float:
    known = ~np.isnan(log.reward)
    if not known.any():
        raise InputError("No row has an outcome.")
    outcomes = -log.reward[known] if log.is_cost else log.reward[known]
    if log.weight is None or not log.weight[known].any():
        value = np.percentile(outcomes, percent)
    else:
        value = np.percentile(outcomes, percent, method="inverted_cdf", weights=log.weight[known])
    if value == outcomes.min() < outcomes.max():
        raise InputError(
            f"At least {percent:g}% of the outcomes are {value + 0:g}, so a cap there would make them all equal. "
            f"Give {_OPTION} a higher percentile, or a value."
        )
    return float(value) + 0.0


def capped(log: AnyLog, cap: Any, *, counted: bool = True) -> AnyLog:
    """The log with every outcome above the cap lowered to it. `counted` says how many those were, in the note."""
    if is_percentile(cap):
        percent = check_number(f"The percentile of {_OPTION}", _typed_number(cap), above=0, at_most=100)
        value = _percentile(log, percent)
        named = f"{value:,.6g} (percentile {percent:g})"
    else:
        value = check_number(_OPTION, _typed_number(cap))
        named = f"{value:,.10g}"

    def lowered(rewards: Any) -> Any:
        return np.maximum(rewards, 0.0 - value) if log.is_cost else np.minimum(rewards, value)

    result = copy.copy(log)
    result.reward = lowered(log.reward)
    result.full_rewards = None if log.full_rewards is None else lowered(log.full_rewards)
    result.cap = value if log.cap is None else min(value, log.cap)
    changed = np.count_nonzero(np.abs(result.reward - log.reward) > 0)
    effect = f", which lowers {changed:,} of them" if counted else ""
    what = "Costs" if log.is_cost else "Outcomes"
    result.notes += (f"{what} are capped at {named}{effect}. Every figure is about the capped {what.lower()}.",)
    return result
