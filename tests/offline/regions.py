"""The `regions` world with the fixed tree that the paper evaluates, and a shifted copy."""

import numpy as np

import banditsim as bs

REGIONS = bs.worlds.Regions()


def regions_tree(x):
    x = np.asarray(x)
    return np.where(x[:, 5] < 0.6, np.where(x[:, 7] < 0.3, 2, 1), np.where(x[:, 7] < 0.8, 0, 3))


def tilted(rng, rows):
    """`regions` with more of low x7 and high x5: KL distance 2 (log 2 - 1/2)."""
    x = rng.random((rows, 10))
    x[:, 5] = np.sqrt(x[:, 5])
    x[:, 7] = 1 - np.sqrt(x[:, 7])
    return x


def regions_means(x):
    x5 = x[:, 5]
    x7 = x[:, 7]
    inner = 1 - (x5 / 0.6) ** 2 - (x7 / 0.35) ** 2
    outer = 1 - ((x5 - 1) / 0.4) ** 2 - ((x7 - 1) / 0.35) ** 2
    return np.column_stack([np.zeros(len(x)), 1 - np.maximum((1 - x7) / 0.65, x5 / 0.6), inner, outer])


TILTED = bs.worlds.Function(context=tilted, mean=regions_means)
