"""How a study writes its figures, and what it calls its intervals and verdicts."""

import math

from banditsim.interval import Interval, defined, format_number
from banditsim.report.outcome import Outcome
from banditsim.studies.metrics import Estimate, Summary

_MOST_DECIMALS = 8
_INTERVALS = {
    "dream": "whole run",
    "current": "latest stretch",
    "sequence": "whole run, at any look",
    "mean_reward": "plain average",
    "ipw": "inverse weighting",
    "direct": "model alone",
}
_VERDICTS = {
    "winner": "a winner",
    "no_winner": "nothing beats the control",
    "horizon": "no verdict by the horizon",
    "success": "target met",
    "futility": "target out of reach",
    "baseline": "baseline beaten",
    "precision": "precise enough",
    "drift": "rewards changed",
    "guardrail": "guardrail broken",
}


def interval_name(estimator: str) -> str:
    """A user's own estimator keeps its name, and so does their own monitor."""
    return _INTERVALS.get(estimator, estimator)


def verdict_name(monitor: str) -> str:
    return _VERDICTS.get(monitor, monitor)


def outcome_of(summary: Summary) -> Outcome:
    return Outcome("reward", is_rate=summary.setting.world.noise.binary)


def percent(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{100 * value:.1f}%"


def _decimals(error: float) -> int:
    """As many as show the error's second digit."""
    return max(1 - math.floor(math.log10(error)), 0)


def give_or_take(figure: Estimate, *, as_share: bool = False) -> str:
    """A figure and its Monte Carlo error."""
    value = defined(figure.value)
    error = defined(figure.error)
    if value is None or not error:
        return percent(figure.value) if as_share else format_number(value)
    if as_share:
        digits = 1 if error >= 5e-4 else 2
        return f"{100 * value:.{digits}f} ± {100 * error:.{digits}f}%"
    digits = _decimals(error)
    return f"{value:,.{digits}f} ± {error:,.{digits}f}" if digits <= _MOST_DECIMALS else format_number(value)


def with_bounds(interval: Interval) -> str:
    if not interval.se or _decimals(interval.se) > _MOST_DECIMALS:
        return str(interval)
    numbers = (interval.value, interval.lower, interval.upper)
    return "{} ({} to {})".format(*(f"{number:,.{_decimals(interval.se)}f}" for number in numbers))
