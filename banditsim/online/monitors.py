"""Monitors decide when an experiment has its answer. The first to fire gives `stopped` its name."""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from banditsim.errors import InputError, check_count, check_number

if TYPE_CHECKING:
    from banditsim.online.results.status import Status

__all__ = ["Baseline", "Drift", "Futility", "Monitor", "Precision", "Success"]


@dataclass(frozen=True)
class Futility:
    """Fires when `ceiling`, the most that more learning could reach, falls below the threshold."""

    threshold: float

    def __post_init__(self) -> None:
        check_number("The futility threshold (stop_below)", self.threshold)


@dataclass(frozen=True)
class Success:
    """Fires when the lower confidence sequence of `dream` rises above the threshold."""

    threshold: float

    def __post_init__(self) -> None:
        check_number("The success threshold (stop_above)", self.threshold)


@dataclass(frozen=True)
class Precision:
    """Fires when the confidence sequence of `dream` reaches no further than `radius` from its middle."""

    radius: float

    def __post_init__(self) -> None:
        check_number("The precision radius", self.radius, above=0)


@dataclass(frozen=True)
class Baseline:
    """Fires when the greedy policies have surely beaten always taking one action, by at least `margin`.

    An agent soon stops playing an action that looks worse, and the comparison would starve. So where banditsim makes
    the decisions, it gives the baseline a `share` of them, as a trial keeps a control arm.
    """

    action: Any
    margin: float = 0.0
    share: float = 0.1

    def __post_init__(self) -> None:
        check_number("share", self.share, at_least=0, at_most=0.5)
        check_number("margin", self.margin)


BUILT_IN: dict[str, Any] = {"futility": Futility, "success": Success, "precision": Precision, "baseline": Baseline}


class Monitor:
    """Subclass this and write `check`. A plain function of the status serves too. Each run works on its own copy."""

    every: int = 1  # rewards between two checks

    @property
    def name(self) -> str:
        return type(self).__name__

    def check(self, status: "Status") -> bool:
        """Whether to stop. Use `status.sequence`, not `status.dream`, for an error rate that survives many looks."""
        raise InputError(f"{self.name} must implement check(status).")

    def take_residuals(self, residuals: NDArray[np.float64]) -> None:
        """Called before `check` with each new greedy decision's reward minus its modelled mean, over the noise."""


class Drift(Monitor):
    """Fires when a river drift detector sees the reward model's errors grow or lean. The default detector is ADWIN."""

    name = "drift"
    _SETTLING = 200  # residuals of the untrained model, which are no sign of drift
    _LARGEST = 4.0  # deviations

    def __init__(self, detector: Any = None, *, every: int = 100) -> None:
        self.every, self.is_default = check_count("every", every), detector is None
        if detector is None:
            from river.drift import ADWIN

            detector = ADWIN()
        self.detector, self._seen, self._found = detector, 0, False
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

    def check(self, status: "Status") -> bool:
        return self._found


class _Adapted(Monitor):
    """A function of the status, or any object that has `check`, as a monitor."""

    def __init__(self, given: Any) -> None:
        self.given, self.every = given, getattr(given, "every", 1)

    @property
    def name(self) -> str:
        return getattr(self.given, "name", getattr(self.given, "__name__", type(self.given).__name__))

    def check(self, status: "Status") -> bool:
        return getattr(self.given, "check", self.given)(status)


def own_copy(given: Any) -> Monitor:
    if isinstance(given, type) or not (callable(given) or callable(getattr(given, "check", None))):
        raise InputError(f"{given!r} is not a monitor: give a function of the status, or an object with check(status).")
    monitor = copy.deepcopy(given if isinstance(given, Monitor) else _Adapted(given))
    check_count(f"{monitor.name}.every", monitor.every)
    return monitor
