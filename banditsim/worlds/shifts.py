"""Worlds made from other worlds: a shifted population, changed rewards, and change over time."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from banditsim.data.labels import find_label
from banditsim.errors import InputError, check_choice, check_count, check_number
from banditsim.jit.draws import Draws
from banditsim.worlds.base import Mixture, World, check_world
from banditsim.worlds.noise import Array, Bounds
from banditsim.worlds.rows import Codes, Rows, combine


class Derived(World):
    """A world with the actions, features and noise of another."""

    def __init__(self, world: World, change: str) -> None:
        self.world = check_world(world)
        self.name = f"{world.name}, {change}"
        if not world.actions:
            raise InputError(f"{world.name} has no list of actions to build on. Write the change into its requests.")
        self.actions = world.actions
        self.features = world.features
        self.noise = world.noise
        self.action_features = world.action_features
        self.most_steps = world.most_steps
        self.probes_per_step = world.probes_per_step

    @property
    def has_missing(self) -> tuple[bool, ...]:
        return self.world.has_missing

    @property
    def bounds(self) -> Bounds:
        return self.world.bounds

    def settings(self) -> dict[str, object]:
        return self.world.settings() | {"world": self.name}


class Changed(Derived):
    """The same change to every row of another world, which may itself change over time."""

    def __init__(self, world: World, change: str) -> None:
        super().__init__(world, change)
        self._parts: dict[World, World] = {}

    @abstractmethod
    def like(self, world: World) -> World:
        """This change, made to another world."""

    def mixture(self, steps: Codes) -> Mixture:
        parts = self.world.mixture(steps)
        for part, _ in parts:
            if part is not self.world and part not in self._parts:
                self._parts[part] = self.like(part)
        return [(self._parts.get(part, self), share) for part, share in parts]


class Shifted(Derived):
    """Covariate shift: the same rewards for each context, in a population that favours other contexts.

    `towards` is a function from context rows to weights, or maps features to strengths: a strength s multiplies a
    row's weight by exp(s z), z being the standardised feature, and so moves its mean by about s deviations.
    Rows are drawn from the world's reference population.

    >>> from banditsim.worlds import Regions
    >>> world = Shifted(Regions(), {"x5": 1.0})
    """

    def __init__(self, world: World, towards: Mapping[str, float] | Callable[[Array], Any]) -> None:
        super().__init__(world, "shifted" if callable(towards) else f"shifted towards {dict(towards)}")
        if world.has_units:
            raise InputError("Shift the population before its users return: Returning(Shifted(world, ...)).")
        self.most_steps = None
        self.probes_per_step = 64
        context = world.reference.context
        weights = np.asarray(towards(context.copy()) if callable(towards) else self._tilt(context, towards), float)
        if weights.shape != (len(context),) or not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
            raise InputError("towards must give each row a finite weight of at least 0, and some row more than 0.")
        self._cumulative_weights = weights.cumsum()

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
        points = draws.uniform("row")[:, 0] * self._cumulative_weights[-1]
        return self.world.reference.take(np.searchsorted(self._cumulative_weights, points))


class _NewMeans(Changed):
    @abstractmethod
    def change(self, means: Array) -> Array: ...

    def rows(self, draws: Draws) -> Rows:
        rows = self.world.draw(draws)
        return replace(rows, means=self.change(rows.means))

    @functools.cached_property
    def reference(self) -> Rows:
        return replace(self.world.reference, means=self.change(self.world.reference.means))


class Rotated(_NewMeans):
    """Concept drift: the same contexts, with each action taking over the mean rewards of the one before it.

    >>> from banditsim.worlds import Cosine
    >>> world = Drift(Cosine(), Rotated(Cosine()), at=2_000)
    """

    def __init__(self, world: World) -> None:
        super().__init__(world, "rotated")

    def like(self, world: World) -> World:
        return Rotated(world)

    def change(self, means: Array) -> Array:
        return np.roll(means, 1, axis=1)


class Scaled(_NewMeans):
    """Every mean times `factor`, which must leave it within the bounds of rewards.

    >>> from banditsim.worlds import Clicks
    >>> world = Drift(Clicks(), Scaled(Clicks(), 0.5), at=10_000)  # clicks halve
    """

    def __init__(self, world: World, factor: float) -> None:
        self.factor = check_number("factor", factor, at_least=0)
        super().__init__(world, f"times {factor:g}")

    def like(self, world: World) -> World:
        return Scaled(world, self.factor)

    def change(self, means: Array) -> Array:
        return means * self.factor


class ScaledEffects(_NewMeans):
    """Differences between actions times `factor`, about the `control` or else their mean. 0 makes them all alike.

    >>> from banditsim.worlds import Rates
    >>> world = ScaledEffects(Rates([0.10, 0.14]), 0.5, control=0)  # 0.10 and 0.12
    """

    def __init__(self, world: World, factor: float, *, control: Any = None) -> None:
        self.factor = check_number("effect", factor, at_least=0)
        self.control = control
        super().__init__(world, f"effects times {factor:g}")
        self._anchors = list(range(len(self.actions))) if control is None else [find_label(self.actions, control)]

    def like(self, world: World) -> World:
        return ScaledEffects(world, self.factor, control=self.control)

    def change(self, means: Array) -> Array:
        anchor = sum(means[:, action, None] for action in self._anchors) / len(self._anchors)
        return np.asarray(anchor + self.factor * (means - anchor))


class WithoutContext(Derived):
    """The same visitors and rewards, for an agent that sees nothing of the context."""

    def __init__(self, world: World) -> None:
        super().__init__(world, "without context")
        self.features = ()

    @property
    def has_missing(self) -> tuple[bool, ...]:
        return ()

    def rows(self, draws: Draws) -> Rows:
        return replace(self.world.draw(draws), context=np.zeros((len(draws), 0)))

    @functools.cached_property
    def reference(self) -> Rows:
        return replace(self.world.reference, context=np.zeros((len(self.world.reference.means), 0)))


class _Levels(Derived):
    """Means that are multiplied by a number between 1 and `factor`, which depends on the step."""

    def __init__(self, world: World, change: str, factor: float, long_run_progress: float) -> None:
        super().__init__(world, change)
        self._scaled = Scaled(world, factor)
        self._long_run = Scaled(world, 1 + long_run_progress * (factor - 1))

    @abstractmethod
    def _progress(self, steps: Codes) -> Array:
        """0 where the multiplier is 1, and 1 where it is the factor."""

    def rows(self, draws: Draws) -> Rows:
        rows = self.world.draw(draws)
        level = 1 + (self._scaled.factor - 1) * self._progress(draws.steps)
        return replace(rows, means=rows.means * level[:, None])

    @functools.cached_property
    def reference(self) -> Rows:
        return self._long_run.reference

    def mixture(self, steps: Codes) -> Mixture:
        return _blend(self.world, self._scaled, steps, self._progress(steps))


class Trend(_Levels):
    """A base rate that moves evenly, until after `over` steps every mean is `factor` times what it was.

    `optimal` and `true_value` speak of the end.

    >>> from banditsim.worlds import Rates
    >>> world = Trend(Rates([0.1, 0.1]), 3.0, over=14_000)  # from 0.1 to 0.3
    """

    def __init__(self, world: World, factor: float, *, over: int) -> None:
        self.over = check_count("over", over)
        super().__init__(world, f"times {check_number('factor', factor):g} by step {over:,}", factor, 1.0)

    def _progress(self, steps: Codes) -> Array:
        return np.minimum(steps / self.over, 1.0)


class Weekly(_Levels):
    """A weekly cycle: on the last two days of each seven, every mean is `weekend` times that of a weekday.

    `optimal` and `true_value` speak of a whole week.

    >>> from banditsim.worlds import Rates
    >>> world = Weekly(Rates([0.10, 0.12]), weekend=1.3, per_day=2_000)
    """

    def __init__(self, world: World, *, weekend: float, per_day: int) -> None:
        self.per_day = check_count("per_day", per_day)
        factor = check_number("weekend", weekend, at_least=0)
        super().__init__(world, f"weekends times {factor:g} at {per_day:,} steps a day", factor, 2 / 7)

    def _progress(self, steps: Codes) -> Array:
        return (steps // self.per_day % 7 >= 5).astype(np.float64)


class Drift(Derived):
    """`before` for the first `at` steps, then `after`: at once, or for a share that grows evenly `over` some steps.

    Rewards keep the noise of `before`. `optimal` and `true_value` speak of `after`.

    >>> from banditsim.worlds import Cosine
    >>> world = Drift(Cosine(), Rotated(Cosine()), at=2_000, over=500)
    """

    def __init__(self, before: World, after: World, *, at: int, over: int = 0) -> None:
        check_same_shape(check_world(before), check_world(after))
        self.after = after
        self.at = check_count("at", at, at_least=0)
        self.over = check_count("over", over, at_least=0)
        super().__init__(before, f"then from step {at:,}{f' to {at + over:,}' if over else ''} {after.name}")

    def _progress(self, steps: Codes) -> Array:
        return np.clip((steps - self.at + 1) / (self.over + 1), 0, 1)

    def _side(self, world: World, draws: Draws) -> Rows:
        rows = world.draw(draws)
        if rows.available is None and (self.world.has_availability or self.after.has_availability):
            return replace(rows, available=np.ones(rows.means.shape, bool))
        return rows

    def rows(self, draws: Draws) -> Rows:
        if draws.stop <= self.at:
            return self._side(self.world, draws)
        if draws.start >= self.at + self.over:
            return self._side(self.after, draws)
        moved = draws.uniform(f"drift at {self.at}")[:, 0] < self._progress(draws.steps)
        return _chosen(moved, self._side(self.after, draws), self._side(self.world, draws))

    @property
    def has_missing(self) -> tuple[bool, ...]:
        return tuple(old or new for old, new in zip(self.world.has_missing, self.after.has_missing, strict=True))

    @functools.cached_property
    def reference(self) -> Rows:
        return self.after.reference

    def mixture(self, steps: Codes) -> Mixture:
        return _blend(self.world, self.after, steps, self._progress(steps))


class Succession(Derived):
    """Worlds that each take over at a step, as when a process assigns a simulation's world. There may be any number."""

    def __init__(self, worlds: Sequence[World], starts: Sequence[int]) -> None:
        self.worlds = tuple(worlds)
        self.starts = tuple(starts)
        changes = f"then from step {starts[-1]:,} {worlds[-1].name}"
        super().__init__(worlds[0], changes if len(worlds) == 2 else f"{len(worlds) - 2:,} other worlds, {changes}")

    @classmethod
    def of(cls, before: World, after: World, *, at: int) -> "Succession":
        worlds, starts = (before.worlds, before.starts) if isinstance(before, cls) else ((before,), (0,))
        check_same_shape(worlds[0], check_world(after))
        return cls((*worlds, after), (*starts, at))

    def _places(self, steps: Codes) -> Codes:
        return np.searchsorted(self.starts, steps, "right") - 1

    def rows(self, draws: Draws) -> Rows:
        places = self._places(draws.steps)
        rows = None
        for place in np.unique(places).tolist():
            drawn = self.worlds[place].draw(draws)
            if drawn.available is None:
                drawn = replace(drawn, available=np.ones(drawn.means.shape, bool))
            rows = drawn if rows is None else _chosen(places == place, drawn, rows)
        assert rows is not None
        return rows

    @property
    def has_missing(self) -> tuple[bool, ...]:
        return tuple(map(any, zip(*(world.has_missing for world in self.worlds), strict=True)))

    @functools.cached_property
    def reference(self) -> Rows:
        return self.worlds[-1].reference

    def mixture(self, steps: Codes) -> Mixture:
        numbers = {world: number for number, world in enumerate(dict.fromkeys(self.worlds))}
        in_force = np.array([numbers[world] for world in self.worlds])[self._places(steps)]
        parts = ((world.mixture(steps), in_force == number) for world, number in numbers.items())
        return [(part, share * is_on) for mixture, is_on in parts for part, share in mixture]


def _chosen(is_first: Any, first: Rows, second: Rows) -> Rows:
    """Each row from one or the other."""
    return combine(
        lambda one, other: np.where(is_first if one.ndim == 1 else is_first[:, None], one, other), first, second
    )


def _blend(first: World, second: World, steps: Codes, progress: Array) -> Mixture:
    sides = ((first, 1 - progress), (second, progress))
    return [(part, share * weight) for world, weight in sides for part, share in world.mixture(steps)]


def check_same_shape(before: World, after: World) -> None:
    for words, names in (
        ("actions, features or reward ranges", ("actions", "features", "bounds")),
        ("units or metrics", ("has_units", "metric_names")),
    ):
        if any(getattr(before, name) != getattr(after, name) for name in names):
            raise InputError(f"{after.name} cannot follow {before.name}: their {words} differ.")
