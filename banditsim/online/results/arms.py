"""The rows of the table of actions."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from banditsim.interval import Interval, defined
from banditsim.online.engine.engine import Engine
from banditsim.online.estimators.base import PARTS, Figures
from banditsim.stats.intervals import relative_difference


@dataclass(frozen=True)
class Arm:
    """What always taking one action is worth where it was on offer, and how it compares. Bounds hold at any look.

    In a sticky experiment, values are those of a unit's total reward, and `per_visit` is that of one decision.
    """

    action: Any
    count: int
    value: float | None = None
    se: float | None = None
    lower: float | None = None
    upper: float | None = None
    difference: Interval = field(default_factory=Interval)  # its value less that of `versus`
    versus: Any = None  # the control; or else the leader, and for the leader the runner-up
    retired: bool = False
    observed: float | None = None  # the plain mean of its settled rewards
    lift: Interval = field(default_factory=Interval)  # the difference as a share of the value of `versus`
    units: int | None = None
    per_visit: Interval | None = None

    @property
    def interval(self) -> Interval:
        return Interval(self.value, self.se, self.lower, self.upper)

    def to_dict(self) -> dict[str, Any]:
        shown = {name: value for name, value in vars(self).items() if self.units is not None or name not in _OF_UNITS}
        return {name: value.to_dict() if isinstance(value, Interval) else value for name, value in shown.items()}

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]


_OF_UNITS = ("units", "per_visit")


def interval_of(figures: Figures, name: str, place: Any = ()) -> Interval:
    return Interval(*(np.asarray(figures[name + part])[place].item() for part in PARTS))


def _lift(figures: Figures, place: int, versus: int) -> Interval:
    difference = interval_of(figures, "difference", place)
    control = interval_of(figures, "arm", versus)
    if difference.se is None or control.value is None or control.se is None:
        return Interval()
    covariance = -(control.se**2)
    if "pair_share" in figures:  # only the control's own rewards are common to the two estimates
        covariance = max(covariance, -(difference.se**2) * figures["pair_share"][place, versus].item())
    return relative_difference(difference, control.value, control.se**2, covariance)


def arms_of(engine: Engine, figures: Figures) -> list[Arm]:
    """Past the limit on actions there are no figures, and a row has only its count."""
    retired = set(engine.retired())
    played = engine.state.played.tolist()
    arms = []
    for place, action in enumerate(engine.actions):
        known: dict[str, Any] = {}
        if figures:
            known |= interval_of(figures, "arm", place).to_dict()
            known["observed"] = defined(figures["observed"][place].item())
            versus = figures["reference"][place].item()
            if versus >= 0:
                known["difference"] = interval_of(figures, "difference", place)
                known["versus"] = engine.actions[versus]
                known["lift"] = _lift(figures, place, versus)
        if "visit" in figures:
            known["units"] = int(figures["units"][place].item())
            known["per_visit"] = interval_of(figures, "visit", place)
        arms.append(Arm(action, played[place], retired=place in retired, **known))
    return arms
