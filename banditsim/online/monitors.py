"""Monitors decide when an experiment has its answer. The first to fire gives `stopped` its name.

They go on watching after that. A guardrail that breaks takes over from any other verdict.
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.errors import InputError, check_count, check_number

__all__ = ["Baseline", "Drift", "Futility", "Guardrail", "Monitor", "Precision", "Success", "Winner"]


def _check_horizon(horizon: Any) -> None:
    if horizon is not None:
        check_number("horizon", check_count("horizon", horizon, at_least=2), at_most=1e12)


@dataclass(frozen=True)
class Futility:
    """Fires when `ceiling`, the most that more learning could reach, falls below the threshold.

    >>> Futility(0.02)  # the same as stop_below=0.02
    Futility(threshold=0.02)
    """

    threshold: float

    def __post_init__(self) -> None:
        check_number("The futility threshold (stop_below)", self.threshold)


@dataclass(frozen=True)
class Success:
    """Fires when the lower confidence sequence of `dream` rises above the threshold.

    >>> Success(0.3)  # the same as stop_above=0.3
    Success(threshold=0.3)
    """

    threshold: float

    def __post_init__(self) -> None:
        check_number("The success threshold (stop_above)", self.threshold)


@dataclass(frozen=True)
class Precision:
    """Fires when the confidence sequence of `dream` reaches no further than `radius` from its middle.

    >>> Precision(0.01)
    Precision(radius=0.01)
    """

    radius: float

    def __post_init__(self) -> None:
        check_number("The precision radius", self.radius, above=0)


@dataclass(frozen=True)
class Baseline:
    """Fires when the greedy policies have surely beaten one action, where it was on offer, by at least `margin`.

    An agent soon stops playing an action that looks worse, and the comparison would starve. So where banditsim makes
    the decisions, the baseline gets half of them until it is beaten, which decides soonest. With a `share`, it gets
    that much on top of what the agent gives it, for good. `horizon` is as for `Winner`.

    >>> Baseline("email", margin=0.01)
    Baseline(action='email', margin=0.01, share=None, horizon=None)
    """

    action: Any
    margin: float = 0.0
    share: float | None = None
    horizon: int | None = None

    def __post_init__(self) -> None:
        _check_horizon(self.horizon)
        if self.share is not None:
            check_number("share", self.share, at_least=0, at_most=0.5)
        check_number("margin", self.margin)


@dataclass(frozen=True)
class Winner:
    """Fires as "winner" when one action is surely the best, or surely within `margin` of the best.

    With a `control`, a winner must also surely beat that action, and the monitor fires as "no_winner" when no action
    can beat it by `margin`. With `best=False` it fires as soon as any action surely beats the control.

    `horizon` is the most decisions that the experiment will take. Knowing that, the monitor needs hardly more users
    than a test with one look at the end, and you may still look as often as you like. If it is reached with no verdict,
    `stopped` is "horizon". Later decisions do not enter the comparison, but they can contradict its verdict.

    >>> Winner(control="old page", horizon=20_000)
    Winner(margin=0.0, control='old page', horizon=20000, best=True)
    """

    margin: float = 0.0
    control: Any = None
    horizon: int | None = None
    best: bool = True

    def __post_init__(self) -> None:
        check_number("margin", self.margin, at_least=0)
        _check_horizon(self.horizon)
        if not isinstance(self.best, bool):
            raise InputError(f"best must be true or false, not {self.best!r}.")
        if not self.best and self.control is None:
            raise InputError("Stopping when any action beats the control (best=False, --any-better) needs a control.")


@dataclass(frozen=True)
class Guardrail:
    """Fires when a second metric's mean is surely `above` or `below` a limit.

    It watches the mean over all decisions, and the mean that always taking each action would give.

    >>> Guardrail("returned", above=0.1)
    Guardrail(metric='returned', above=0.1, below=None)
    """

    metric: str
    above: float | None = None
    below: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or not self.metric:
            raise InputError(f"A guardrail's metric must be a name, not {self.metric!r}.")
        if self.above is None and self.below is None:
            raise InputError(f"The guardrail on {self.metric!r} needs a limit: above= or below=.")
        low = None if self.below is None else check_number("below", self.below)
        if self.above is not None:
            check_number("above", self.above, above=low)


class Monitor:
    """Subclass this and write `check`. A plain function of the status serves too. Each run works on its own copy.

    >>> class Backlog(Monitor):
    ...     every = 100
    ...
    ...     def check(self, status):
    ...         return status.pending > 10_000
    """

    every: int = 1  # rewards between two checks

    @property
    def name(self) -> str:
        return type(self).__name__

    def check(self, status: Any) -> bool:
        """Whether to stop. Use `status.sequence`, not `status.dream`, for an error rate that survives many looks."""
        raise InputError(f"{self.name} must implement check(status).")

    def take_residuals(self, residuals: NDArray[np.float64]) -> None:
        """Called before `check` with each new greedy decision's reward minus its modelled mean, over the noise."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Drift(Monitor):
    """Fires when rewards change. However long nothing does, it fires with a probability of at most 1 - level.

    A river `detector` for numbers, such as ADWIN, takes the place of that test, and has its own rate of false alarms.
    It is shown the reward model's errors after `every` rewards.

    A model that adapts within a few decisions would hide the change from either test. So beside this monitor,
    `half_life="auto"` does not forget. To adapt and go on, leave the monitor out, and read the result's `changes`.

    >>> Drift()
    Drift()
    """

    name = "drift"
    _SETTLING = 200  # residuals of the untrained model, which are no sign of drift
    _LARGEST = 4.0  # deviations

    def __init__(self, detector: Any = None, *, every: int = 100) -> None:
        self.every = check_count("every", every)
        self.detector = detector
        self._seen = 0
        self._found = False
        if detector is not None:
            _check_detector(detector)
        # Errors shrink when clicks stop altogether, and only their sign shows it.
        self._signed = copy.deepcopy(detector) if hasattr(detector, "estimation") else None

    def take_residuals(self, residuals: NDArray[np.float64]) -> None:
        errors = residuals[max(self._SETTLING - self._seen, 0) :].clip(-self._LARGEST, self._LARGEST)
        self._seen += len(residuals)
        self._watch(self.detector, np.abs(errors))
        if self._signed is not None:
            self._watch(self._signed, errors)

    def _watch(self, detector: Any, values: NDArray[np.float64]) -> None:
        for value in values.tolist():
            before = getattr(detector, "estimation", None)
            detector.update(value)
            # A detector also reports errors that shrink, which is learning.
            if detector.drift_detected and (before is None or abs(detector.estimation) > abs(before)):
                self._found = True

    def check(self, status: Any) -> bool:
        return self._found

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Drift) and other.detector is self.detector

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return "Drift()" if self.detector is None else f"Drift({type(self.detector).__name__}(), every={self.every})"


def _check_detector(detector: Any) -> None:
    from river import base, drift

    name = type(detector).__name__
    advice = "Use Drift() with no detector, or ADWIN."
    if isinstance(detector, type) or not (hasattr(detector, "update") and hasattr(detector, "drift_detected")):
        raise InputError(f"{detector!r} is not a drift detector: it needs update() and drift_detected. {advice}")
    if isinstance(detector, base.BinaryDriftDetector):
        raise InputError(f"{name} watches a classifier's mistakes, and a reward model's errors are numbers. {advice}")
    if isinstance(detector, drift.KSWIN):
        raise InputError(f"{name} repeats its test at every row, so it soon stops a run that has no drift. {advice}")


# These are judged at the looks of `stats/looks.py`, by `estimators/rules.py`.
BUILT_IN: dict[str, Any] = {
    "futility": Futility,
    "success": Success,
    "precision": Precision,
    "baseline": Baseline,
    "winner": Winner,
    "guardrail": Guardrail,
    "drift": Drift,
}


def rule_name(monitor: Any) -> str | None:
    """What a built-in monitor is known by, of which an experiment has at most one; None for any other."""
    if type(monitor) is Drift and monitor.detector is not None:
        return None
    name = next((name for name, kind in BUILT_IN.items() if type(monitor) is kind), None)
    return f"guardrail {monitor.metric}" if name == "guardrail" else name


class _Adapted(Monitor):
    """A function of the status, or any object that has `check`, as a monitor."""

    def __init__(self, given: Any) -> None:
        self.given = given
        self.every = getattr(given, "every", 1)

    @property
    def name(self) -> str:
        return getattr(self.given, "name", getattr(self.given, "__name__", type(self.given).__name__))

    def check(self, status: Any) -> bool:
        return getattr(self.given, "check", self.given)(status)


def own_copy(given: Any) -> Monitor:
    if isinstance(given, type) or not (callable(given) or callable(getattr(given, "check", None))):
        raise InputError(f"{given!r} is not a monitor: give a function of the status, or an object with check(status).")
    monitor = copy.deepcopy(given if isinstance(given, Monitor) else _Adapted(given))
    check_count(f"{monitor.name}.every", monitor.every)
    return monitor
