"""Each action's rewards as a few values with their probabilities, so that the totals of many can be drawn at once."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from banditsim.data.log import Log
from banditsim.stats.sums import Sums
from banditsim.worlds.base import World
from banditsim.worlds.noise import Array, Bounds, midpoints

_SAMPLE_CELLS = 2**19
_LEAST_SAMPLE = 2**15
_NODES = 4  # values other than 0, which keep the first seven moments
_NEWTON_STEPS = 20


def action_values(world: World) -> tuple[Array, Array]:
    """Each action's mean reward, and the value of shipping it. Where it is not on offer, the next best stands in."""
    rows = world.reference
    means = rows.means.mean(axis=0)
    if rows.available is None:
        return means, means
    next_best = np.where(rows.available, means, -np.inf).argmax(axis=1)
    stand_in = np.take_along_axis(rows.means, next_best[:, None], axis=1)
    return means, np.where(rows.available, rows.means, stand_in).mean(axis=0)


def _quadrature(sample: Array) -> tuple[Array, Array]:
    """The Gaussian quadrature of a sample, from its orthogonal polynomials (Golub and Welsch)."""
    values, counts = np.unique(sample, return_counts=True)
    if len(values) <= _NODES:
        return values, counts / len(sample)
    standardised = (sample - sample.mean()) / sample.std()
    basis = np.linalg.qr(np.vander(standardised, _NODES, increasing=True))[0]
    nodes, vectors = np.linalg.eigh(basis.T @ (standardised[:, None] * basis))
    return sample.mean() + sample.std() * nodes, vectors[0] ** 2


def _few_values(sample: Array, mean: float) -> tuple[Array, Array]:
    """Zero keeps its own place, since the monitors count events. An exponential tilt then makes the mean exact."""
    events = sample[sample != 0]
    nodes, shares = _quadrature(events)
    values = np.zeros(_NODES + 1)
    odds = np.zeros(_NODES + 1)
    values[1 : 1 + len(nodes)] = nodes
    odds[1 : 1 + len(nodes)] = shares * len(events) / len(sample)
    odds[0] = 1 - len(events) / len(sample)
    if not values[odds > 0].min() < mean < values[odds > 0].max():
        return values + (mean - values @ odds), odds
    for _ in range(_NEWTON_STEPS):
        deviations = (values - values @ odds) * (odds > 0)
        odds = odds * np.exp(np.clip(deviations * (mean - values @ odds) / (deviations**2 @ odds), -1, 1))
        odds /= odds.sum()
    return values, odds


def _even_sample(world: World, seed: int) -> Array:
    """Rewards at evenly spaced quantiles, since a random sample misjudges the variance of rare, large ones."""
    means = world.reference.means
    levels = np.random.default_rng(seed).permutation(midpoints(len(means)))
    return world.noise.quantile(means, np.tile(levels[:, None], means.shape[1]))


def _design_effect(log: Log, means: Array) -> float:
    """For the difference between the actions in odd places and those in even ones."""
    count = len(means)
    signs = np.where(log.action_index % 2, 1 / (count // 2), -1 / (count - count // 2))
    influence = signs * (log.reward - means[log.action_index])
    clustered = Sums.of_influence(0, influence, np.ones(len(log)), log.unit_index).variance
    plain = Sums.of_influence(0, influence, np.ones(len(log))).variance
    return float(clustered / plain) if plain > 0 else 1.0


@dataclass(frozen=True)
class Outcomes:
    """What a design that sees no context meets in a world. Tables have a row for each action.

    shipped: the value of shipping each action, and `even_value` that of an even split.
    shares: of the decisions in an even split. They differ where some actions are not always on offer.
    design_effect: by how much returning users multiply the variance of a difference.
    """

    values: Array
    odds: Array
    means: Array
    shipped: Array
    even_value: float
    shares: Array
    design_effect: float
    bounds: Bounds

    @classmethod
    def of(cls, world: World, *, sticky: bool, seed: int) -> Self:
        count = len(world.actions)
        means, shipped = action_values(world)
        rows = world.reference
        split = np.full((1, count), 1 / count)
        if rows.available is not None:
            split = rows.available / rows.available.sum(axis=1, keepdims=True)
        log = None
        if world.has_units:
            size = max(_SAMPLE_CELLS // count, _LEAST_SAMPLE)
            log = world.log(size, lambda rows: np.full((len(rows), count), 1 / count), seed=seed, sticky=sticky)
        values = np.tile([0.0, 1.0], (count, 1))
        odds = np.clip(np.column_stack([1 - means, means]), 0, 1)
        if not world.noise.binary:
            rewards = _even_sample(world, seed) if log is None else log.full_rewards
            assert rewards is not None
            tables = np.array([_few_values(*pair) for pair in zip(rewards.T, means, strict=True)])
            values, odds = tables[:, :, tables[:, 1].any(axis=0)].transpose(1, 0, 2)
        design_effect = 1.0 if log is None else _design_effect(log, means)
        even_value = float((split * rows.means).mean(axis=0).sum())
        return cls(values, odds, means, shipped, even_value, split.mean(axis=0), design_effect, world.bounds)

    @property
    def deviations(self) -> Array:
        return self.values - self.means[:, None]

    @property
    def variances(self) -> Array:
        return np.vecdot(self.deviations**2, self.odds)
