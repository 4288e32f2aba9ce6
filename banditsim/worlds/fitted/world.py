"""`FromLog`: a world with the contexts, units and outcomes of a real log."""

import copy
import functools
import math
from dataclasses import replace
from typing import Any, Self

import numpy as np

from banditsim.data.design import failed_checks
from banditsim.data.encoding import columns_with_missing
from banditsim.data.labels import find_label
from banditsim.data.log import Log
from banditsim.data.logs.reading import read_log
from banditsim.errors import InputError, check_count, check_number
from banditsim.jit.draws import Draws
from banditsim.worlds.base import World, uniform_by_unit
from banditsim.worlds.fitted import outcomes
from banditsim.worlds.fitted.effects import context_effects, estimate_effects, row_weights
from banditsim.worlds.fitted.match import Match
from banditsim.worlds.noise import Array, as_noise
from banditsim.worlds.rows import Codes, Rows

_REPEATED = 0.05  # outcomes are continuous if no value makes up this share of them
_UNITS_AT_A_TIME = 64
_SHIFTS = 50


class FromLog(World):
    """A world fitted to a log. Its visitors are the log's rows, and its rewards are resampled from the log's.

    Differences between actions are shrunk, to nothing where the log cannot tell them from noise, and then multiplied by
    `effect`: 0 makes all actions alike. The `control`, if named, keeps its mean under that scaling. `context=False`
    leaves the context out. Costs become negative rewards. `print(world)` shows how well it matches the log.

    >>> from banditsim.worlds import Rates
    >>> world = FromLog(Rates([0.10, 0.14]).log(20_000), effect=0.5)
    >>> world.values.round(2).tolist()
    [0.11, 0.13]
    """

    name = "fitted log"
    probes_per_step = 16

    def __init__(
        self,
        log: Any,
        *,
        effect: float = 1.0,
        control: Any = None,
        context: bool = True,
        level: float = 0.95,
        seed: int = 0,
    ) -> None:
        self.source = log = _usable(read_log(log).settled())
        self.actions = log.actions
        self.action_features = log.action_features
        self.effect = check_number("effect", effect, at_least=0)
        self._seed = check_count("seed", seed, at_least=0)
        self.effects = estimate_effects(log, None if control is None else find_label(log.actions, control), level)
        shrunk = self.effects.shrunk
        anchor = shrunk.mean() if control is None else shrunk[self.effects.reference]
        self.values: Array = anchor + self.effect * (shrunk - anchor)  # each action's mean reward
        table = log.context if context and log.context is not None and log.context.features else None
        self.features = () if table is None else table.features
        self._has_missing = () if table is None else columns_with_missing(table)
        shared, own = (0.0, 0.0) if table is None else context_effects(log, self.effects.logged, seed)
        rows = self._population()
        fitted = self._fit_noise(np.zeros((len(log), 1)) + self.effects.logged + shared + own)
        means = (np.zeros((len(log), 1)) + self.values + shared + self.effect * own)[rows]
        self._rows = Rows(
            np.zeros((len(rows), 0)) if table is None else table.values[rows],
            self._within_reach(means),
            available=None if log.available is None else log.available[rows],
        )
        if log.unit_index is not None:
            correlation = min(max(outcomes.correlation_within(log.reward - fitted, log.unit_index), 0.0), 1.0)
            self.noise = outcomes.SharedByUnit(self.noise, correlation, lambda draws: self._visits(draws)[1])

    def with_values(self, values: Array) -> Self:
        """This world with other mean rewards for its actions."""
        world = copy.copy(self)
        for name in ("reference", "shortfalls", "optimal", "match"):
            vars(world).pop(name, None)
        world.values = values
        world._rows = replace(self._rows, means=world._within_reach(self._rows.means + (values - self.values)))
        return world

    def _population(self) -> Codes:
        """The log's rows, unit after unit. With weights, or too many rows, units are resampled systematically."""
        log = self.source
        rng = np.random.default_rng(self._seed)
        units = np.arange(len(log)) if log.unit_index is None else np.unique(log.unit_index, return_inverse=True)[1]
        units = rng.permutation(units.max() + 1)[units]
        order = units.argsort(kind="stable")
        sizes = np.bincount(units)
        copies = np.ones(len(sizes))
        if log.weight is not None or len(log) > self.reference_rows:
            copies = copies if log.weight is None else np.bincount(units, log.weight) / sizes
            copies = np.diff(np.floor((copies * self.reference_rows / (copies @ sizes)).cumsum() + 0.5), prepend=0)
        chosen = rng.permutation(np.repeat(np.arange(len(sizes)), copies.astype(np.int64)))
        lengths = sizes[chosen]
        self._unit_start = np.repeat(lengths.cumsum() - lengths, lengths)  # for each row, the first row of its unit
        self._stretch = min(_UNITS_AT_A_TIME * round(lengths @ lengths / lengths.sum()), int(lengths.sum()))
        self._order = rng.permutation(self._stretch)
        within = np.arange(lengths.sum()) - self._unit_start
        return order[np.repeat((sizes.cumsum() - sizes)[chosen], lengths) + within]

    def _fit_noise(self, means: Array) -> Array:
        """Set the noise and the range of means that it can serve, and return the fitted mean of each logged row."""
        log = self.source
        weights = row_weights(self.source)
        fitted = means[np.arange(len(log)), log.action_index]
        bounds = outcomes.natural_bounds(log.reward)
        values, counts = np.unique(log.reward, return_counts=True)
        if counts.max() >= max(_REPEATED * len(log), 2) or (bounds and math.isfinite(bounds[1] - bounds[0])):
            two_part = outcomes.TwoPart(log.reward, weights)
            binary = values.tolist() == [0, 1] and log.unit_index is None
            self.noise, self._reach = as_noise("bernoulli", len(self.actions)) if binary else two_part, two_part.reach
        else:
            self._reach = (values[0], values[-1]) if bounds else (-math.inf, math.inf)
            if bounds:  # a mean near 0 would make ordinary outcomes into huge ratios
                sizes = np.abs(values[values != 0])
                fitted = np.sign(values.sum()) * np.maximum(
                    np.sign(values.sum()) * fitted, np.quantile(sizes, _REPEATED)
                )
            self.noise = outcomes.Residuals(log.reward, weights, fitted)
        return np.clip(fitted, *self._reach)

    def _within_reach(self, means: Array) -> Array:
        """Cut each row's means to the range that the noise can serve, and shift them to keep each action's mean."""
        low, high = self._reach
        if not low <= self.values.min() <= self.values.max() <= high:
            raise InputError(
                f"With this effect, the actions' mean rewards run from {self.values.min():.4g} to "
                f"{self.values.max():.4g}, and this log's outcomes can only give {low:.4g} to {high:.4g}. "
                "Use a smaller effect."
            )
        for _ in range(_SHIFTS):
            within = np.clip(means, low, high)
            error = self.values - within.mean(axis=0)
            if (np.abs(error) <= 1e-9 * np.abs(self.values).max()).all():
                break
            means = means + error / np.maximum((within == means).mean(axis=0), 0.5)
        return within

    @property
    def has_missing(self) -> tuple[bool, ...]:
        return self._has_missing

    def _visits(self, draws: Draws) -> tuple[Codes, Codes]:
        """The row and the unit of each step. Each stretch of steps shuffles a stretch of rows from a random start."""
        count, (stretch, place) = len(self._unit_start), np.divmod(draws.steps, self._stretch)
        start = (uniform_by_unit(draws, "stretch", stretch) * count).astype(np.int64)
        rows = (start + self._order[place]) % count
        return rows, stretch * self._stretch + np.maximum(self._order[place] - (rows - self._unit_start[rows]), 0)

    def rows(self, draws: Draws) -> Rows:
        if self.source.unit_index is None:
            return self._rows.take((draws.uniform("row")[:, 0] * len(self._unit_start)).astype(np.int64))
        rows, unit = self._visits(draws)
        drawn = self._rows.take(rows)
        return Rows(drawn.context, drawn.means, unit, drawn.available)

    @functools.cached_property
    def reference(self) -> Rows:
        return self._rows.take(np.random.default_rng(0).permutation(len(self._unit_start)))

    @functools.cached_property
    def warnings(self) -> list[str]:
        """What is wrong with the log, and so with the effects fitted to it."""
        return [str(failure) for failure in failed_checks(self.source)]

    @functools.cached_property
    def match(self) -> Match:
        """The log beside an even split in this world."""
        return Match(self.source, self.log(self.reference_rows, seed=self._seed), self.values, self.warnings)

    def settings(self) -> dict[str, object]:
        return super().settings() | {"rows": len(self.source), "features": len(self.features), "effect": self.effect}

    def __str__(self) -> str:
        return str(self.match)

    def _repr_html_(self) -> str:
        return self.match._repr_html_()


def _usable(log: Log) -> Log:
    if log.propensity is None:
        raise InputError("Fitting a world needs the log's propensities.")
    if log.weight is not None:
        log = log.take(log.weight > 0)
    if len(log.actions) < 2:
        raise InputError(f"Fitting a world needs at least two actions, and the log has only {log.actions[0]!r}.")
    if not len(log) or not np.ptp(log.reward):
        raise InputError("Every outcome in the log is the same, so it shows nothing of their noise.")
    return log
