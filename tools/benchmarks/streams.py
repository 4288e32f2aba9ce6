"""Streams for the benchmark of learning: some that drift, and some that stand still. Each is drawn from a seed."""

import itertools

import numpy as np
import pandas as pd
from river.datasets import synth

import banditsim as bs
from banditsim.data.context import as_context
from banditsim.data.features import Context, Feature
from banditsim.worlds import Rows, World
from banditsim.worlds.noise import as_noise

STEPS = 20_000


class Stream(World):
    """Contexts and mean rewards that are written out for each step."""

    name = "stream"
    probes_per_step = 1

    def __init__(self, context, means, noise):
        self.table = as_context(np.empty((len(means), 0)) if context is None else context)
        self.means = np.ascontiguousarray(means, dtype=np.float64)
        self.features = self.table.features
        self.actions = tuple(range(self.means.shape[1]))
        self.noise = as_noise(noise, len(self.actions))
        self.most_steps = len(means)

    def rows(self, draws):
        return Rows(self.table.values[draws.steps], self.means[draws.steps])

    @property
    def reference(self):
        return Rows(self.table.values[:256], self.means[:256])


def linear(seed, *, actions=3, features=5, every=STEPS, period=None, noise=0.5, log_odds=None):
    """The coefficients are drawn afresh `every` so many steps, or turn full circle in a `period`.

    With `log_odds` the rewards are clicks, whose log-odds vary about that.
    """
    random = np.random.default_rng(seed)
    context = random.normal(size=(STEPS, features))
    design = np.column_stack([np.ones(STEPS), context]) / np.sqrt(features + 1)

    def drawn(rows):
        return rows @ random.normal(size=(features + 1, actions))

    if period is None:
        means = np.vstack([drawn(design[start : start + every]) for start in range(0, STEPS, every)])
    else:
        angles = 2 * np.pi * np.arange(STEPS)[:, None] / period
        means = np.cos(angles) * drawn(design) + np.sin(angles) * drawn(design)
    if log_odds is None:
        return Stream(context, means, noise)
    return Stream(context, 1 / (1 + np.exp(-log_odds - means)), "bernoulli")


def rates(*stretches, steps=STEPS, noise="bernoulli"):
    """No context, and each list of rates for an equal share of the steps."""
    return Stream(None, np.repeat(stretches, steps // len(stretches), axis=0), noise)


def seasonal_rates(period):
    phases = np.arange(STEPS)[:, None] / period + np.arange(3) / 3
    return Stream(None, 0.3 + 0.15 * np.sin(2 * np.pi * phases), "bernoulli")


def classes(context, labels):
    codes = pd.factorize(np.asarray(labels), sort=True)[0]
    return Stream(context, np.eye(codes.max() + 1)[codes], 0.0)


def from_river(*generators):
    """One of river's generators after another."""
    rows = [row for generator in generators for row in itertools.islice(generator, STEPS // len(generators))]
    context = pd.DataFrame([cells for cells, _ in rows]).rename(columns=lambda name: f"x{name}")
    return classes(context, [label for _, label in rows])


def electricity(folder):
    """All 45,312 rows in time order."""
    world = bs.worlds.Classification.read(folder / "openml" / "151" / "dataset.arff")
    return classes(world.table, world.label_index)


def visits(seed, rows=20):
    """Users stay for some rows, and each has a level and tastes that the context does not show."""
    stream = linear(seed)
    random = np.random.default_rng([seed, 1])
    users = 0.4 * random.normal(size=(STEPS // rows, 1)) + 0.15 * random.normal(size=(STEPS // rows, 3))
    return Stream(stream.table, stream.means + np.repeat(users, rows, axis=0), 0.5)


def shops(seed, count=500, steps=30_000):
    """The only feature is one of many ids, each with rates of its own."""
    random = np.random.default_rng(seed)
    shop = random.integers(count, size=steps)
    features = (Feature("shop", tuple(f"shop {number}" for number in range(count))),)
    return Stream(Context(features, shop[:, None] * 1.0), random.random((count, 3))[shop], "bernoulli")


DRIFTING = {
    "Linear, one change": lambda seed: linear(seed, every=STEPS // 2),
    "Linear, a change every 2,000 steps": lambda seed: linear(seed, every=2_000),
    "Linear, ten actions, two changes": lambda seed: linear(seed, actions=10, features=20, every=7_000),
    "Linear, gradual": lambda seed: linear(seed, period=2 * STEPS),
    "Linear, gradual and noisy": lambda seed: linear(seed, actions=4, features=8, period=2 * STEPS, noise=2.0),
    "Linear, seasonal": lambda seed: linear(seed, period=4_000),
    "Clicks, one change": lambda seed: linear(seed, every=STEPS // 2, log_odds=-2.5),
    "Clicks, gradual": lambda seed: linear(seed, period=30_000, log_odds=-1.0),
    "Rates of 20% to 60% swap": lambda _: rates([0.2, 0.4, 0.6], [0.6, 0.4, 0.2]),
    "Rates of 5% to 15% swap": lambda _: rates([0.05, 0.1, 0.15], [0.15, 0.1, 0.05]),
    "Rates of 1% to 3% swap": lambda _: rates([0.01, 0.02, 0.03], [0.03, 0.02, 0.01], steps=100_000),
    "Rates, seasonal": lambda _: seasonal_rates(5_000),
    "River's SEA": lambda seed: from_river(*(synth.SEA(kind, noise=0.1, seed=seed + kind) for kind in range(4))),
    "River's Sine": lambda seed: from_river(*(synth.Sine(kind, seed=seed + kind) for kind in range(4))),
    "River's STAGGER": lambda seed: from_river(*(synth.STAGGER(kind % 3, seed=seed + kind) for kind in range(4))),
    "River's Agrawal": lambda seed: from_river(*(synth.Agrawal(kind, seed=seed + kind) for kind in (0, 3, 6, 8))),
    "River's Hyperplane": lambda seed: from_river(synth.Hyperplane(seed, n_drift_features=10, mag_change=0.01)),
    "River's RandomRBFDrift": lambda seed: from_river(
        synth.RandomRBFDrift(seed, seed, n_classes=3, n_centroids=15, change_speed=0.001, n_drift_centroids=15)
    ),
}

_SOONER = {"delay": bs.Delay(1_000, success_mean=20)}
_WINDOW = {"delay": bs.Delay(1e9, success_mean=50), "window": 1_000, "default_reward": 0.0}
STILL = {  # each with the options of its simulation
    "Linear": (linear, {}),
    "Linear, ten actions": (lambda seed: linear(seed, actions=10, features=20), {}),
    "Rates": (lambda _: rates([0.2, 0.25, 0.3]), {}),
    "Rare clicks": (lambda _: rates([0.005, 0.007, 0.01], steps=100_000), {}),
    "Rare clicks with a context": (lambda seed: linear(seed, log_odds=-4.5), {}),
    "Log-normal baskets": (lambda _: rates([2.0, 2.6, 3.2], steps=50_000, noise=bs.worlds.LogNormal(1.5)), {}),
    "Student's t with 2.5 degrees": (lambda seed: linear(seed, noise=bs.worlds.Student(2.5)), {}),
    "Visits of 20 rows": (visits, {}),
    "Successes come sooner": (lambda _: rates([0.2, 0.25, 0.3]), _SOONER),
    "Zeros come when a window closes": (lambda _: rates([0.1, 0.13, 0.16]), _WINDOW),
    "The same with a context": (lambda seed: linear(seed, log_odds=-1.0), _WINDOW),
    "Updates every 2,000 steps": (linear, {"delay": 100, "refresh": 2_000}),
}
