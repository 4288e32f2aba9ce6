"""Worlds made from other worlds: a shifted population, changed rewards, and a passage from one world to another."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.errors import InputError, check_choice, check_count, check_number
from banditsim.jit.draws import Draws
from banditsim.worlds.base import Rows, World
from banditsim.worlds.noise import Array


class _Derived(World):
    def __init__(self, world: World, change: str) -> None:
        self.world, self.name = world, f"{world.name}, {change}"
        self.actions, self.features, self.noise = world.actions, world.features, world.noise
        self.most_steps, self.probes_per_step = world.most_steps, world.probes_per_step

    @property
    def has_missing(self) -> tuple[bool, ...]:
        return self.world.has_missing

    @property
    def bounds(self) -> tuple[float, float] | None:
        return self.world.bounds

    def settings(self) -> dict[str, object]:
        return self.world.settings() | {"world": self.name}


class Shifted(_Derived):
    """Covariate shift: the same rewards for each context, in a population that favours other contexts.

    `towards` is a function from context rows to weights, or maps features to strengths: a strength s multiplies a
    row's weight by exp(s z), z being the standardised feature, and so moves its mean by about s deviations.
    Rows are drawn from the world's reference population.
    """

    def __init__(self, world: World, towards: Mapping[str, float] | Callable[[Array], Any]) -> None:
        super().__init__(world, "shifted" if callable(towards) else f"shifted towards {dict(towards)}")
        self.most_steps, self.probes_per_step = None, 64
        context = world.reference.context
        weights = np.asarray(towards(context.copy()) if callable(towards) else self._tilt(context, towards), float)
        if weights.shape != (len(context),) or not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
            raise InputError("towards must give each row a finite weight of at least 0, and some row more than 0.")
        self._ladder = weights.cumsum()

    def _tilt(self, context: Array, strengths: Mapping[str, float]) -> Array:
        names = [feature.name for feature in self.features]
        numeric = [feature.name for feature in self.features if feature.categories is None]
        exponent = np.zeros(len(context))
        for name, strength in strengths.items():
            column = context[:, names.index(check_choice("The shifted feature", name, numeric))]
            standardised = np.nan_to_num((column - np.nanmean(column)) / (np.nanstd(column) or 1.0))
            exponent += check_number(f"The strength of {name}", strength) * standardised
        return np.exp(exponent - exponent.max())

    def rows(self, draws: Draws) -> Rows:
        chosen = np.searchsorted(self._ladder, draws.uniform("row")[:, 0] * self._ladder[-1])
        return Rows(*(table[chosen] for table in self.world.reference))


class Rotated(_Derived):
    """Concept drift: the same contexts, with each action taking over the mean rewards of the one before it."""

    def __init__(self, world: World) -> None:
        super().__init__(world, "rotated")

    def rows(self, draws: Draws) -> Rows:
        return self._rotate(self.world.rows(draws))

    @functools.cached_property
    def reference(self) -> Rows:
        return self._rotate(self.world.reference)

    @staticmethod
    def _rotate(rows: Rows) -> Rows:
        return Rows(rows.context, np.roll(rows.means, 1, axis=1))


class Drift(_Derived):
    """`before` for the first `at` steps, then `after`: at once, or for a share that grows evenly `over` some steps.

    Rewards keep the noise of `before`. `optimal` and `true_value` speak of `after`.
    """

    def __init__(self, before: World, after: World, *, at: int, over: int = 0) -> None:
        check_same_shape(before, after)
        self.after, self.at, self.over = after, check_count("at", at, at_least=0), check_count("over", over, at_least=0)
        super().__init__(before, f"then from step {at:,}{f' to {at + over:,}' if over else ''} {after.name}")

    def _progress(self, steps: NDArray[np.int64]) -> Array:
        return np.clip((steps - self.at + 1) / (self.over + 1), 0, 1)

    def rows(self, draws: Draws) -> Rows:
        if draws.stop <= self.at:
            return self.world.rows(draws)
        if draws.start >= self.at + self.over:
            return self.after.rows(draws)
        moved = draws.uniform(f"drift at {self.at}") < self._progress(draws.steps)[:, None]
        pairs = zip(self.after.rows(draws), self.world.rows(draws), strict=True)
        return Rows(*(np.where(moved, new, old) for new, old in pairs))

    @property
    def has_missing(self) -> tuple[bool, ...]:
        return tuple(old or new for old, new in zip(self.world.has_missing, self.after.has_missing, strict=True))

    @functools.cached_property
    def reference(self) -> Rows:
        return self.after.reference

    def mixture(self, steps: NDArray[np.int64]) -> Sequence[tuple[World, Array]]:
        progress = self._progress(steps)
        sides = ((self.world, 1 - progress), (self.after, progress))
        return [(part, share * weight) for world, weight in sides for part, share in world.mixture(steps)]


def check_same_shape(before: World, after: World) -> None:
    if (before.actions, before.features, before.bounds) != (after.actions, after.features, after.bounds):
        raise InputError(f"{after.name} cannot follow {before.name}: their actions, features or reward ranges differ.")
