"""The parts of a result, as plain records. Costs are costs in all of them."""

from dataclasses import dataclass
from typing import Any

from banditsim.interval import Interval


def figures_of(interval: Interval) -> dict[str, Any]:
    return Interval.to_dict(interval)


def _optional(interval: Interval | None) -> dict[str, Any] | None:
    return None if interval is None else interval.to_dict()


@dataclass(frozen=True)
class RobustValue(Interval):
    """An interval at one radius."""

    delta: float = 0.0

    def to_dict(self) -> dict[str, float | None]:
        return {"delta": self.delta, **super().to_dict()}


@dataclass(frozen=True)
class BreakEven:
    """Where the policy stops beating something. A radius is 0 if it never does, and None if no shift ends its lead.

    `confident_delta` is where the interval, not just the estimate, stops showing a lead. It is also None if the bound
    that would say so is `withheld`.
    """

    delta: float | None
    confident_delta: float | None
    withheld: bool = False


@dataclass(frozen=True)
class PopulationValue(Interval):
    """The value in a new population, and how far its contexts lie from the logged ones.

    `suggested_delta` is the upper bound of that distance. It says nothing about how outcomes differ there. `columns`
    are those that the log covers least.
    """

    suggested_delta: float = 0.0
    distance: Interval | None = None
    effective_rows: float = 0.0
    uncovered: float = 0.0
    columns: tuple[str, ...] = ()
    difference: Interval | None = None
    better: bool | None = None


@dataclass(frozen=True)
class Breakdown(Interval):
    """The mean with no shift, in one group of rows or of one guardrail outcome, beside the baseline's."""

    name: Any = None
    rows: int = 0
    baseline: Interval | None = None
    difference: Interval | None = None
    better: bool | None = None  # never judged for a guardrail, which may be good high or low

    @property
    def label(self) -> str:
        return "(empty)" if self.name is None else str(self.name)

    def to_dict(self) -> dict[str, Any]:
        beside = {"baseline": _optional(self.baseline), "difference": _optional(self.difference)}
        return {"name": self.name, "rows": self.rows, **super().to_dict(), **beside, "better": self.better}


@dataclass(frozen=True)
class Across:
    """What a new site or period would reach, judging by the `groups` that the log has in `column`.

    A new group does at least as well as `value` with probability `level`, and its lead over the baseline is at least as
    good as `difference`. `delta` is the radius at which the robust value is `value`. `mean` is that of a typical group,
    `differ` says whether the groups differ by more than chance, and `kind` is "group" or the length of a period.
    """

    column: str
    groups: int
    value: float
    difference: float | None
    delta: float | None
    mean: float
    differ: bool
    kind: str
    by_group: tuple[Breakdown, ...]

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"by_group": [each.to_dict() for each in self.by_group]}


@dataclass(frozen=True)
class Arm(Interval):
    """What always taking one action is worth where it was on offer, and how it compares with the action `versus`.

    `observed` is the plain mean of its rows. Where actions were drawn for whole units, all figures are of each unit's
    total, and `per_visit` has the mean of one row.
    """

    action: Any = None
    count: int = 0
    observed: float | None = None
    versus: Any = None
    difference: Interval = Interval()  # noqa: RUF009  (it is frozen)
    lift: Interval = Interval()  # noqa: RUF009
    better: bool | None = None
    per_visit: Interval | None = None
    retired: bool = False

    def to_dict(self) -> dict[str, Any]:
        intervals = {name: _optional(getattr(self, name)) for name in ("difference", "lift", "per_visit")}
        return {"action": self.action, "count": self.count, **vars(self), **intervals}

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]
