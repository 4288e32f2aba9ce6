"""The world that a plan is made for: the base rate, noise and traffic of a pilot, with the effect to be found."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from banditsim import limits
from banditsim.data.labels import find_label
from banditsim.data.log import Log
from banditsim.data.logs.reading import read_log
from banditsim.data.shares import parse_share
from banditsim.errors import InputError, check_number, listing
from banditsim.jit.draws import Draws
from banditsim.planning.outcomes import action_values
from banditsim.worlds import FromLog, ScaledEffects, World
from banditsim.worlds.noise import Array
from banditsim.worlds.rows import Rows
from banditsim.worlds.shifts import Derived, WithoutContext

_DAY = 86_400  # seconds
_EARLIEST_DATE = 1e8  # seconds since 1970. Smaller times are simulated ones, or in a unit that the log does not name


@dataclass(frozen=True)
class Lift:
    """An improvement on the control's mean: a share of it, or an amount."""

    size: float
    is_relative: bool

    @classmethod
    def of(cls, given: Any) -> Self:
        size = parse_share(given) if isinstance(given, str) else given
        if size is None:
            raise InputError(f"lift takes a percentage of the control's mean (5%) or an amount (0.01), not {given!r}.")
        return cls(check_number("lift", size, above=0), isinstance(given, str) and "%" in given)

    def over(self, base: float) -> float:
        if self.is_relative and base == 0:
            raise InputError("The control's mean is 0, so a lift cannot be a percentage of it. Give an amount.")
        return self.size * abs(base) if self.is_relative else self.size


class _WithValues(Derived):
    """Each action's means are moved to a new average: by a factor if rewards have one sign, or else by an amount."""

    def __init__(self, world: World, values: Array) -> None:
        super().__init__(world, "with the planned lift")
        low, high = world.bounds or (-math.inf, math.inf)
        if not low <= values.min() <= values.max() <= high:
            raise InputError(
                f"That lift makes a mean of {values.max():.4g}, and rewards lie between {low:g} and {high:g}. A lift "
                "without a percent sign is an amount: write 5% for a twentieth of the control's mean."
            )
        before = action_values(world)[0]
        self._factors = np.divide(values, before, out=np.ones(len(values)), where=(before != 0) & (0 in (low, high)))
        self._amounts = np.where(self._factors == 1, values - before, 0.0)

    def _changed(self, rows: Rows) -> Rows:
        return replace(rows, means=np.clip(rows.means * self._factors + self._amounts, *(self.bounds or (None, None))))

    def rows(self, draws: Draws) -> Rows:
        return self._changed(self.world.draw(draws))

    @functools.cached_property
    def reference(self) -> Rows:
        return self._changed(self.world.reference)


@dataclass(frozen=True)
class Pilot:
    """`plain` is the world without its context, and `personal` the one with it. `fitted` is the fit to a log, if any.

    reference: the control, or else a log's most played action or a world's first.
    is_observed: the effects are those that a log happened to show.
    """

    plain: World
    personal: World | None
    fitted: FromLog | None
    reference: int
    is_observed: bool = False

    @classmethod
    def of_world(cls, world: World, lift: Lift | None, effect: float, control: Any) -> Self:
        _check_actions(len(world.actions))
        if any(part is not world for part, _ in world.mixture(np.zeros(1, np.int64))) or world.most_steps is not None:
            raise InputError(f"A plan needs a world that does not change over time, and {world.name} does.")
        fitted = world if isinstance(world, FromLog) else None
        reference = 0 if fitted is None else fitted.effects.reference
        if control is not None:
            reference = find_label(world.actions, control)
        if lift is not None:
            values = _lifted(action_values(world)[0], reference, lift, effect)
            world = _WithValues(world, values) if fitted is None else fitted.with_values(values)
        elif effect != 1:
            world = ScaledEffects(world, effect, control=control)
        if not world.features:
            return cls(world, None, fitted, reference)
        return cls(WithoutContext(world), world, fitted, reference)

    @classmethod
    def of_log(cls, log: Log, lift: Lift | None, effect: float, control: Any, level: float, seed: int) -> Self:
        """A fitted world shrinks the log's differences, often to nothing. A plan takes them as they were observed."""
        _check_actions(len(log.actions))
        fit = functools.partial(FromLog, log, effect=effect, control=control, level=level, seed=seed)
        plain = fit(context=False)
        logged = plain.effects.logged
        reference = plain.effects.reference
        anchor = logged.mean() if control is None else logged[reference]
        values = anchor + effect * (logged - anchor) if lift is None else _lifted(logged, reference, lift, effect)
        plain = plain.with_values(values)
        personal = None
        if log.context is not None and log.context.features:
            personal = fit().with_values(values)
            personal.probes_per_step = 1  # only the mean of true values over runs is wanted
        return cls(plain, personal, personal or plain, reference, is_observed=lift is None)

    @property
    def sign(self) -> float:
        """What turns a reward into the outcome that was logged."""
        return -1.0 if self.fitted is not None and self.fitted.source.is_cost else 1.0

    @property
    def was_sticky(self) -> bool:
        """Whether the log has units that return, and each kept one action."""
        if self.fitted is None or self.fitted.source.unit_index is None:
            return False
        log = self.fitted.source
        pairs = self.fitted.source.unit_index.astype(np.int64) * len(log.actions) + log.action_index
        return len(np.unique(pairs)) == len(np.unique(pairs // len(log.actions))) < len(log)

    @property
    def per_day(self) -> float | None:
        """The log's decisions a day, if it has dates that span a day and its rows are no weighted sample."""
        if self.fitted is None or self.fitted.source.time is None or self.fitted.source.weight is not None:
            return None
        times = np.unique(self.fitted.source.time)
        if not (times[0] > _EARLIEST_DATE and times[-1] - times[0] >= _DAY):
            return None
        days = (times[-1] - times[0]) / _DAY * len(times) / (len(times) - 1)  # the last date also lasts for one gap
        return float(f"{len(self.fitted.source) / days:.3g}")


def open_pilot(source: Any, reading: dict[str, Any], seed: int) -> Log:
    if not isinstance(source, Log):
        return read_log(source, seed=seed, **reading).settled()
    if others := reading.keys() - {"missing_outcome"}:
        raise InputError(f"{listing(others)}: these options are for reading a file, and this log is read already.")
    how = reading.get("missing_outcome")
    return (source.without_missing(how, seed=seed) if how else source).settled()


def _check_actions(count: int) -> None:
    limits.check_limit("Actions in a plan", count, limits.COMPARED_ACTIONS, "Plan for the likeliest of them.")
    if count < 2:
        raise InputError(
            "A plan needs at least two actions to compare. With only a base rate, give that and the lift to find "
            "(--rates 0.05 --lift 10%)."
        )


def _lifted(values: Array, reference: int, lift: Lift, effect: float) -> Array:
    """The most promising action has the lift, and the rest are like the reference, which is the hardest case."""
    lifted = np.full(len(values), values[reference])
    rivals = np.where(np.arange(len(values)) == reference, -np.inf, values)
    lifted[rivals.argmax()] += effect * lift.over(values[reference])
    return lifted
