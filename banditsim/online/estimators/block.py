"""A block of settled decisions, and the doubly robust scores that every estimator starts from.

With m an action's modelled mean and p its propensity, its score in a row is

    m + [it was played] (reward - m) / p.

Given the past, the score's expectation is that action's mean reward if either m or p is right. Here m comes from a
model that has learnt only the earlier rows, so the scores, less their expectations, are martingale differences.

Arrays have the rows along their last axis, and tables have the actions along their first. Rewards and means are
measured from `Setting.origin`. Several runs of one length may lie along one more axis, just before the last.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.data.logs.base import DISCARDED
from banditsim.online.estimators.base import Setting
from banditsim.online.records import NEVER, LogChunk
from banditsim.stats.late import NO_LATE
from banditsim.stats.running import Running, padded
from banditsim.stats.sums import Floats

Mask = NDArray[np.bool_]


class Greedy(NamedTuple):
    """The greedy policy's part in each row."""

    slot: NDArray[Any]
    mean: Floats
    inverse: Floats  # 1 / p
    weight: Floats  # that where it was played, and otherwise 0
    residual: Floats  # the reward less the mean


@dataclass
class FirstVisits:
    """What held when each sticky unit was drawn, by its code. A unit is scored by that for all its visits.

    A first visit never changes, so estimators that have come more or less far can share these arrays.
    """

    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)

    def find(self, units: NDArray[Any], steps: NDArray[Any]) -> Mask:
        """Which rows are first visits. A row with no unit is one."""
        known = self.arrays.get("step", np.empty(0, np.int64))
        if units.max(initial=-1) >= len(known):
            known = self.arrays["step"] = padded(known, (2 * int(units.max()) + 1,), NEVER)
        has_unit = units >= 0
        np.minimum.at(known, units[has_unit], steps[has_unit])
        return ~has_unit | (known[units] == steps) if len(known) else ~has_unit

    def recall(self, name: str, values: NDArray[Any], units: NDArray[Any], is_first: Mask) -> NDArray[Any]:
        """Note the values of first visits, and give each row those of its unit's."""
        by_row = values.T
        shape = (len(self.arrays["step"]), *by_row.shape[1:])
        table = self.arrays[name] = padded(self.arrays.get(name, np.zeros(shape, values.dtype)), shape)
        table = table[(slice(None), *map(slice, by_row.shape[1:]))]
        noted = is_first & (units >= 0)
        table[units[noted]] = by_row[noted]
        return np.where(is_first, values, table[units].T)


def pick(table: NDArray[Any], place: NDArray[Any]) -> NDArray[Any]:
    """Each row's own entry of a table."""
    return np.take_along_axis(table, place[None].astype(np.intp), axis=0)[0]


class Block:
    """Each property is worked out once, and only if an estimator asks.

    earlier: gives the rows just before these.
    late: the late rewards that came while these rows were settled.
    gaps: the number of steps that the log lacks before each row, or -1 where it repeats one.
    """

    def __init__(
        self,
        chunk: LogChunk,
        setting: Setting,
        first_visits: FirstVisits | None = None,
        earlier: Callable[[], LogChunk] | None = None,
        late: NDArray[Any] = NO_LATE,
        gaps: NDArray[Any] | None = None,
    ) -> None:
        self.chunk = chunk
        self.setting = setting
        self.decisions = chunk.decisions
        self.late = late
        self.gaps = gaps
        self._first_visits = first_visits or FirstVisits()
        self._earlier = earlier

    @cached_property
    def steps(self) -> NDArray[np.int64]:
        """Counted from 0."""
        return np.arange(self.chunk.first, self.chunk.first + self.decisions.shape[-1])

    @cached_property
    def rewarded(self) -> Mask:
        return self.decisions["status"] != DISCARDED

    @cached_property
    def scored(self) -> Mask:
        """Rewarded, and past the warm-up."""
        if self.chunk.first >= self.setting.warmup:
            return self.rewarded
        return self.rewarded & (self.steps >= self.setting.warmup)

    @cached_property
    def outcome(self) -> Floats:
        """The reward as it was given, or NaN."""
        return np.ascontiguousarray(self.decisions["reward"])

    @cached_property
    def reward(self) -> Floats:
        return masked(self.outcome - self.setting.origin, self.rewarded)

    def _mean(self, values: Floats) -> Floats:
        """The first reward has no model to go by. It stands in for its own mean, or it would swamp the variance."""
        means = values - self.setting.origin
        row = self.setting.first_rewarded - self.chunk.first
        if self.setting.rescale and 0 <= row < means.shape[-1]:
            means[..., row] = 0.0
        return means

    @cached_property
    def residual(self) -> Floats:
        """The reward less the played action's modelled mean."""
        return masked(self.reward - self._mean(self.decisions["played_mean"]), self.rewarded)

    def range_before(self, running: Running, name: str) -> tuple[Floats, Floats]:
        """The lowest and the highest reward before each row. The estimator of this name keeps them between blocks."""
        signed = np.where(self.rewarded, np.array([-self.reward, self.reward]), -np.inf)
        earlier = running.before.get(f"{name}.range", np.full((*signed.shape[:-1], 1), -np.inf))
        running.add_largest(f"{name}.range", signed)
        extremes = np.maximum.accumulate(np.concatenate([earlier, signed], axis=-1), axis=-1)[..., :-1]
        return -extremes[0], extremes[1]

    @cached_property
    def units(self) -> NDArray[np.int32] | None:
        units = self.decisions["unit"]
        return np.ascontiguousarray(units) if units.max(initial=-1) >= 0 else None

    @cached_property
    def is_first(self) -> Mask | None:
        """Which rows drew their action afresh, or None if all did."""
        if not self.setting.sticky or self.units is None:
            return None
        return self._first_visits.find(self.units, self.steps)

    @cached_property
    def drawn_at(self) -> NDArray[np.int64]:
        """The step at which each row's action was drawn: its own, or that of its sticky unit's first visit."""
        if self.is_first is None or self.units is None:
            return self.steps
        return np.where(self.is_first, self.steps, self._first_visits.arrays["step"][self.units])

    def at_first_visit(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        if self.is_first is None or self.units is None:
            return values
        return self._first_visits.recall(name, values, self.units, self.is_first)

    def remember_first_visits(self) -> None:
        """Note all that any estimator could later need of this block's units."""
        if self.is_first is not None:
            _ = self.greedy, self.first_action, self.first_inverses, self.typical_inverses, self.eligible
            self.at_first_visit("greedy inverse", self.greedy.inverse)

    @cached_property
    def greedy(self) -> Greedy:
        slot = self.decisions["greedy"]
        mean = self._mean(self.decisions["greedy_mean"])
        propensity = self.decisions["greedy_propensity"]
        if self.is_first is not None:
            slot, mean, propensity = self._greedy_of_first_visit(mean, propensity)
        inverse = 1 / (propensity if propensity.min(initial=1.0) > 0 else np.where(propensity > 0, propensity, 1.0))
        weight = inverse * (self.decisions["action"] == slot)
        return Greedy(slot, mean, inverse, weight, self.reward - mean)

    def _greedy_of_first_visit(self, mean: Floats, propensity: Floats) -> tuple[Any, Floats, Floats]:
        """That of a unit's first visit, for as long as it is on offer; or -1 if that visit is not known."""
        own = self.decisions["greedy"]
        action = self.at_first_visit("greedy", self._action_in(own))
        first_mean = self.at_first_visit("mean", mean)
        first_propensity = self.at_first_visit("propensity", np.ascontiguousarray(propensity))
        slot = (self.chunk.items == action[:, None]).argmax(axis=1) if self.chunk.items.size else action
        is_offered = pick(self.offered, action)
        now = pick(self.probabilities, action)
        first_propensity = np.where(self.setting.exact & (now > 0), now, first_propensity)
        return (
            np.where(action < 0, -1, np.where(is_offered, slot, own)),
            np.where(is_offered, first_mean, mean),
            np.where(is_offered, first_propensity, propensity),
        )

    def _action_in(self, slot: NDArray[Any]) -> NDArray[np.int32]:
        if self.chunk.items.shape[-1] and self.setting.actions:
            return pick(self.chunk.items.T, slot)
        return slot.astype(np.int32)

    @cached_property
    def action(self) -> NDArray[np.int32]:
        """The place of the played action in the tables."""
        return self._action_in(self.decisions["action"])

    @cached_property
    def greedy_action(self) -> NDArray[np.int32]:
        return self._action_in(self.greedy.slot)

    @cached_property
    def first_action(self) -> NDArray[np.int32]:
        """The action that the row's unit was drawn for."""
        return self.at_first_visit("action", self.action)

    def _by_action(self, chunk: LogChunk, table: NDArray[Any], absent: float) -> Floats:
        """A table by slot as one by action. Candidates that come and go stay by slot."""
        if not chunk.items.shape[-1] or not self.setting.actions:
            return np.ascontiguousarray(np.moveaxis(table, -1, 0))
        rows, slots = np.nonzero(chunk.items >= 0)
        spread = np.full((self.setting.actions, len(chunk)), absent)
        spread[chunk.items[rows, slots], rows] = table[rows, slots]
        return spread

    @cached_property
    def probabilities(self) -> Floats:
        return self._by_action(self.chunk, self.chunk.probabilities, 0.0)

    @cached_property
    def offered(self) -> Mask:
        return self._by_action(self.chunk, self.chunk.predictions, -np.inf) != -np.inf

    @property
    def in_order(self) -> Floats:
        """The in-order model's means, with the slots along the last axis."""
        return self.chunk.in_order if self.chunk.in_order.shape[-1] else self.chunk.predictions

    @cached_property
    def means(self) -> Floats:
        """The in-order model's mean of each action, or 0 where it was not on offer or the row has no reward."""
        means = self._mean(self._by_action(self.chunk, self.in_order, -np.inf))
        return np.where(self.offered & self.rewarded, means, 0.0)

    @cached_property
    def played(self) -> Mask:
        """Whether each action is the one that the row's unit was drawn for."""
        places = np.arange(len(self.probabilities), dtype=np.int32)
        return places.reshape(-1, *[1] * self.action.ndim) == self.first_action

    @cached_property
    def first_inverses(self) -> Floats:
        """1 / p of each action when the row's unit was drawn: 0 where p was 0, and NaN where the log does not say."""
        return self.at_first_visit("inverses", _inverted(self.probabilities))

    @cached_property
    def weights(self) -> Floats:
        """The importance weight of each action."""
        return np.where(self.played, self.first_inverses, 0.0)

    @cached_property
    def visit_weights(self) -> Floats:
        """The same for the action of the row itself. That is another where a sticky unit's is not on offer."""
        if self.is_first is None:
            return self.weights
        places = np.arange(len(self.probabilities))[:, None]
        return np.where(places == self.action, _inverted(self.probabilities), 0.0)

    @cached_property
    def inverses(self) -> Floats:
        """1 / p of each action. Where a log gives only the played one's p, the squared weight, which has that mean."""
        is_partial = np.isnan(self.first_inverses).any(axis=0)
        return np.where(is_partial, self.weights**2, self.first_inverses) if is_partial.any() else self.first_inverses

    @cached_property
    def typical_inverses(self) -> Floats:
        """Each action's 1 / p as weights may use it. If it depended on the row's context, they would favour some.

        Where banditsim drew the action with no context, that is the row's own. Otherwise it is a recent mean.
        """
        has_context = ~np.isnan(self.chunk.contexts).all(axis=-1) | (not self.setting.own_draws)
        if has_context.all():
            typical = self._recent_inverses()
        else:
            with np.errstate(divide="ignore"):
                typical = 1 / self.probabilities
            typical = np.where(has_context, self._recent_inverses(), typical) if has_context.any() else typical
        return np.maximum(self.at_first_visit("typical inverses", typical), 1.0)  # 0 for an action added since

    def _recent_inverses(self) -> Floats:
        memory = tuning.WEIGHT_MEMORY
        table = self.probabilities
        rows = table.shape[-1]
        if self._earlier is not None:
            earlier = self._earlier()
            before = padded(self._by_action(earlier, earlier.probabilities, 0.0), table.shape[:1])
            table = np.concatenate([before[: len(table)], table], axis=-1)
        missing = memory + rows - table.shape[-1]
        inverses = _inverted(np.pad(table, [(0, 0)] * (table.ndim - 1) + [(missing, 0)])[..., :-1])
        counts = (inverses > 0).astype(np.float64)
        possible = np.count_nonzero(table, axis=0)  # with no recent rows, suppose an even split of the row before
        fallback = np.concatenate([possible[..., :1], possible[..., :-1]], axis=-1)[..., table.shape[-1] - rows :]
        if np.isnan(inverses).any():  # only plays show a propensity, and each stands for 1 / p rows
            is_partial = np.isnan(inverses).any(axis=0)
            inverses = np.nan_to_num(inverses)
            counts = np.where(is_partial, inverses, counts)
            inverses = inverses * counts
            fallback = np.maximum(fallback, memory)
        totals = _window_sums(inverses, memory)
        counts = _window_sums(counts, memory)
        return np.where(counts > 0, totals / counts, fallback)

    @cached_property
    def eligible(self) -> Mask:
        """Whether each action was on offer when the row's unit was drawn. Scores begin with the first reward."""
        return self.at_first_visit("offered", self.offered & (self.steps >= self.setting.first_rewarded))

    @cached_property
    def is_counted(self) -> Mask:
        """A row needs a reward, but a sticky unit counts even if its first one was discarded, since it was drawn."""
        return self.rewarded if self.is_first is None else self.rewarded | (self.decisions["unit"] >= 0)


def masked(values: Floats, mask: Mask) -> Floats:
    """The values where the mask holds, and 0 elsewhere."""
    return values if mask.all() else np.where(mask, values, 0.0)


def _inverted(probabilities: Floats) -> Floats:
    return np.divide(1.0, probabilities, out=np.zeros(probabilities.shape), where=probabilities != 0)


def _window_sums(values: Floats, length: int) -> Floats:
    """The sum of every run of `length` values, a power of two. Doubling gives the same bits wherever a block starts."""
    width = 1
    while width < length:
        values = values[..., width:] + values[..., :-width]
        width *= 2
    return values
