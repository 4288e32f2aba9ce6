"""What real traffic adds to a world: users who return, actions that are not always on offer, and second outcomes."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from banditsim.errors import InputError, check_count, check_number
from banditsim.jit.draws import Draws, key_of
from banditsim.worlds.base import World, uniform_by_unit
from banditsim.worlds.noise import Array, NoiseOption, as_noise, midpoints
from banditsim.worlds.rows import UNITS, Codes, Rows, check_offer, check_outcomes
from banditsim.worlds.shifts import Changed, Derived

ByAction = float | Sequence[float] | Callable[[Array], Any]

_USER_LEVELS = 2**12


def draw_units(draws: Draws, users: int, visits: float | None) -> Codes:
    """Who comes at each step: one of `users`, who all make way for new ones once they have had `visits` on average."""
    unit = (draws.uniform("user")[:, 0] * users).astype(np.int64)
    return unit if visits is None else unit + users * (draws.steps // max(round(users * visits), 1))


def _pick_by_unit(draws: Draws, name: str, unit: Codes, count: int) -> Codes:
    """A position below `count` for each row, which is the same whenever that unit comes."""
    return (uniform_by_unit(draws, name, unit) * count).astype(np.int64)


class Returning(Derived):
    """Users who come back, each with a context and a level of reward of their own.

    Each step is a visit by one of `users`. Without `visits` that pool is fixed. With it, a new pool takes over when
    the old one has had that many visits a user, so `users=1` gives unbroken sessions. Each run draws its own users, and
    true values are those of the population that they come from: the given world.

    Where rewards have one sign, a user's means are all multiplied by a level with mean 1 and a gamma distribution of
    standard deviation `spread`, or the beta distribution of that shape which respects an upper bound. Otherwise they
    are moved by a normal number of that deviation.

    >>> from banditsim.worlds import Rates
    >>> world = Returning(Rates([0.3, 0.3]), users=300, spread=0.6**-0.5)  # rates are Beta(0.6, 1.4)
    """

    def __init__(self, world: World, *, users: int = 1_000, visits: float | None = None, spread: float = 1.0) -> None:
        self.users = int(check_number("users", check_count("users", users), below=UNITS))
        self.visits = None if visits is None else check_number("visits", visits, at_least=1)
        check_number("spread", spread, at_least=0, at_most=10)
        pool = f"{users:,} returning users" + ("" if visits is None else f" at a time with {visits:g} visits each")
        super().__init__(world, f"{pool}, spread {spread:g}")
        if world.has_units or any(part is not world for part, _ in world.mixture(np.zeros(1, np.int64))):
            raise InputError(f"{world.name} has users already, or changes over time. Apply Returning first.")
        self.most_steps = None
        low, high = self.bounds or (-math.inf, math.inf)
        self._multiplies = low == 0 or high == 0
        if spread and self.bounds and not self._multiplies:
            raise InputError("Users' levels need rewards that are unbounded, or bounded by 0. Give spread=0.")
        self._levels = self._tabulate(spread, max(high, -low))

    def _tabulate(self, spread: float, largest: float) -> Array:
        from scipy.special import betaincinv, gammaincinv, ndtri

        if not self._multiplies:
            return spread * ndtri(midpoints(_USER_LEVELS))
        top = np.abs(self.world.reference.means).max() / largest
        if spread == 0 or top >= 1:
            return np.ones(1)
        shape = spread**-2
        points = midpoints(_USER_LEVELS)
        levels = betaincinv(shape, shape * (1 - top) / top, points) if top else gammaincinv(shape, points)
        return levels / levels.mean()

    def rows(self, draws: Draws) -> Rows:
        unit = draw_units(draws, self.users, self.visits)
        population = self.world.reference
        rows = population.take(_pick_by_unit(draws, "row", unit, len(population.means)))
        level = self._levels[_pick_by_unit(draws, "level", unit, len(self._levels)), None]
        means = np.clip(rows.means * level, *self.bounds) if self.bounds and self._multiplies else rows.means + level
        return replace(rows, means=means, unit=unit)

    @functools.cached_property
    def reference(self) -> Rows:
        return self.world.reference


def _by_action(what: str, given: ByAction, rows: Rows, bounds: tuple[float, float] | None) -> Array:
    """One number, one for each action, or a function of the contexts, as a table of rows x actions."""
    if callable(given):
        return check_outcomes(what, given(rows.context.copy()), rows.means.shape, bounds)
    values = check_outcomes(what, given, rows.means.shape[1:] if np.ndim(given) else (), bounds)
    return np.ascontiguousarray(np.broadcast_to(values, rows.means.shape))


class Restricted(Changed):
    """Actions that are not always on offer. The best action, regret and true values keep to what is.

    `available` is the probability that an action is on offer: one number, one for each action, or a function from
    contexts to a table of probabilities or booleans. If chance leaves nothing, the action that came nearest is offered.

    >>> from banditsim.worlds import Linear
    >>> world = Restricted(Linear(), lambda rows: np.column_stack([rows[:, 0] < 0.5, np.ones(len(rows))]))
    """

    def __init__(self, world: World, available: ByAction) -> None:
        super().__init__(world, "offers by context" if callable(available) else f"on offer {available}")
        self._available = available
        self.draw(Draws([0], 0, 1))

    def like(self, world: World) -> World:
        return Restricted(world, self._available)

    def _restrict(self, rows: Rows, uniform: Array) -> Rows:
        odds = _by_action("available", self._available, rows, (0, 1)) / uniform
        if rows.available is not None:
            odds *= rows.available
        check_offer(odds > 0)
        available = odds >= 1
        available[np.arange(len(odds)), odds.argmax(axis=1)] = True
        return replace(rows, available=available)

    def rows(self, draws: Draws) -> Rows:
        return self._restrict(self.world.draw(draws), draws.uniform(self.name, len(self.actions)))

    @functools.cached_property
    def reference(self) -> Rows:
        """A short table is repeated, so that each of its rows meets many offers. These are spread quasi-randomly."""
        count = len(self.world.reference.means)
        repeated = self.world.reference.take(np.tile(np.arange(count), max(self.reference_rows // count, 1)))
        strides = Draws([key_of("reference")], 0, 1).uniform(self.name, len(self.actions))
        multiples = np.arange(1.0, len(repeated.means) + 1)[:, None] * strides
        with self._naming_errors():
            return self._restrict(repeated, 1 - (multiples - np.floor(multiples)))


class WithMetric(Changed):
    """A second outcome beside the reward, for a `Guardrail` to watch.

    `mean` is one number, one for each action, or a function from contexts to a table of rows x actions.

    >>> from banditsim.worlds import Rates
    >>> world = WithMetric(Rates([0.10, 0.12]), "returned", mean=[0.05, 0.15])
    """

    def __init__(self, world: World, metric: str, *, mean: ByAction, noise: NoiseOption = "bernoulli") -> None:
        if not isinstance(metric, str):
            raise InputError(f"A metric's name must be text, not {metric!r}.")
        super().__init__(world, f"with {metric}" + ("" if callable(mean) else f" at {mean}"))
        self._metric = metric
        self._mean = mean
        self._metric_noise = as_noise(noise, len(self.actions))
        self.draw(Draws([0], 0, 1))

    def like(self, world: World) -> World:
        return WithMetric(world, self._metric, mean=self._mean, noise=self._metric_noise)

    def _measure(self, rows: Rows, draws: Draws) -> Rows:
        noise = self._metric_noise
        own_draws = Draws([key_of(key, self._metric) for key in draws.keys], draws.start, draws.stop)
        means = _by_action(f"the mean of {self._metric!r}", self._mean, rows, noise.bounds)
        outcomes = noise.observed(means, noise.shocks(own_draws, 1))
        return replace(rows, metrics={**(rows.metrics or {}), self._metric: outcomes})

    def rows(self, draws: Draws) -> Rows:
        return self._measure(self.world.draw(draws), draws)

    @functools.cached_property
    def reference(self) -> Rows:
        return self._measure(self.world.reference, Draws([key_of("reference")], 0, len(self.world.reference.means)))
