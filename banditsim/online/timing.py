"""When contexts arrive and when rewards do. Time is in the units of the arrival rate: by default, steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from banditsim.errors import InputError, check_choice, check_count, check_number
from banditsim.jit.draws import Draws
from banditsim.worlds.noise import Array

__all__ = ["Arrivals", "Delay"]


@dataclass(frozen=True)
class Arrivals:
    """`rate` contexts for each unit of time: evenly spaced ("fixed") or at random ("poisson").

    >>> Arrivals("poisson", rate=2_000)  # so that time is in days
    Arrivals(kind='poisson', rate=2000)
    """

    kind: str = "fixed"
    rate: float = 1.0

    def __post_init__(self) -> None:
        check_choice("arrivals", self.kind, ("fixed", "poisson"))
        check_number("rate", self.rate, above=0)

    def gaps(self, draws: Draws) -> Array:
        if self.kind == "poisson":
            return draws.exponential("arrivals")[:, 0] / self.rate
        return np.full(0 if self.rate == 1 else len(draws), 1 / self.rate)


@dataclass(frozen=True)
class Delay:
    """How long a reward takes: "exponential" about its mean, or "fixed".

    `mean` may be a function from an array of rewards to their mean delays. `success_mean` is the common case of that:
    the mean delay of rewards above 0. A share `lost` of rewards never arrives.

    >>> Delay(3_000, "fixed").mean
    3000
    """

    mean: float | Callable[[Array], Any] = 0.0
    kind: str = "exponential"
    success_mean: float | None = None
    lost: float = 0.0

    def __post_init__(self) -> None:
        if not callable(self.mean):
            check_number("delay", self.mean, at_least=0)
        if self.success_mean is not None:
            check_number("success_mean", self.success_mean, at_least=0)
        check_choice("The kind of delay", self.kind, ("exponential", "fixed"))
        check_number("lost", self.lost, at_least=0, below=1)

    @property
    def is_none(self) -> bool:
        return self.mean == 0 and not self.success_mean and not self.lost

    def _means_of(self, rewards: Array) -> Any:
        if not callable(self.mean):
            return self.mean
        answer = self.mean(rewards.copy())
        try:
            if np.asarray(answer).dtype.kind in "biuf" and np.ndim(answer) in (0, 2):
                means = np.broadcast_to(np.asarray(answer, dtype=np.float64), rewards.shape)
                if (means >= 0).all():
                    return means
        except ValueError:
            pass
        raise InputError(
            "The delay's mean function must return a number of at least 0 for each reward that it is given."
        )

    def draw(self, draws: Draws, rewards: Callable[[], Array]) -> Array:
        """One delay a step or, if it depends on the outcome, one for each action's reward."""
        if self.is_none:
            return np.zeros((0, 1))
        means: Any = self.mean
        if callable(self.mean) or self.success_mean is not None:
            table = rewards()
            means = self._means_of(table)
            if self.success_mean is not None:
                means = np.where(table > 0, self.success_mean, means)
        delays = means * (draws.exponential("delay") if self.kind == "exponential" else np.ones((len(draws), 1)))
        if self.lost:
            delays[draws.uniform("lost")[:, 0] < self.lost] = math.inf
        return np.ascontiguousarray(delays)


def check_window(window: float | None, default_reward: float | None, bounds: Any) -> None:
    if window is not None:
        check_number("window", window, above=0)
    if default_reward is not None:
        low, high = bounds or (None, None)
        check_number("default_reward", default_reward, at_least=low, at_most=high)
        if window is None:
            raise InputError("default_reward needs a window: how long to wait for the real reward.")


@dataclass(frozen=True)
class Timing:
    """A simulation's clock. The model and the intervals see rewards after every `batch` decisions.

    With `refresh`, they see them after every such span of time instead.
    """

    arrivals: Arrivals
    delay: Delay
    batch: int
    refresh: float | None
    window: float | None
    default_reward: float | None

    @classmethod
    def take_from(cls, options: dict[str, Any], bounds: Any) -> "Timing":
        """Remove the timing options from those of a simulation."""
        arrivals = options.pop("arrivals", "fixed")
        delay = options.pop("delay", None)
        timing = cls(
            arrivals if isinstance(arrivals, Arrivals) else Arrivals(arrivals),
            delay if isinstance(delay, Delay) else Delay(delay or 0.0),
            check_count("batch", options.pop("batch", 1)),
            options.pop("refresh", None),
            options.pop("window", None),
            options.pop("default_reward", None),
        )
        if timing.refresh is not None and check_number("refresh", timing.refresh, above=0) and timing.batch > 1:
            raise InputError("Rewards are taken in by batch (of decisions) or by refresh (in time), not both.")
        check_window(timing.window, timing.default_reward, bounds)
        return timing

    @property
    def is_immediate(self) -> bool:
        """Whether each reward is learnt before the next decision."""
        return self.delay.is_none and self.batch == 1 and self.refresh is None

    def settings(self) -> dict[str, object]:
        delay = {**vars(self.delay), "mean": "your function" if callable(self.delay.mean) else self.delay.mean}
        given = {name: value for name, value in vars(self).items() if name != "refresh" or value is not None}
        return {**given, "arrivals": vars(self.arrivals), "delay": delay}
