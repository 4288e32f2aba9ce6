"""Choosing the columns that the trees and the kernel read."""

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.compile import kernel
from banditsim.jit.structs import Floats, Integers, Matrix
from banditsim.policies.boosted import MISSING, NUMBER, Inputs, SingleMatrix, read_inputs

_QUANTILES = np.linspace(0, 1, 17)
_MOST_INDICATORS = 256  # the linear member still has every category
_MOST_DEVIATIONS = 4


def _levels(column: Floats, knots: Floats) -> Floats:
    """Halfway between standard scores, which keep a smooth relation smooth, and ranks, which tame a long tail."""
    distinct, group = np.unique(knots, return_inverse=True)
    ranks = np.bincount(group, _QUANTILES) / np.bincount(group)
    levels = np.zeros(len(distinct))
    for values in ((distinct - distinct[0]) / (distinct[-1] - distinct[0]), ranks):
        mapped = np.interp(column, distinct, values)
        levels += np.clip((values - mapped.mean()) / mapped.std(), -_MOST_DEVIATIONS, _MOST_DEVIATIONS) / 2
    return levels[group]


def fit_inputs(cells: Matrix, categories: Integers) -> Inputs:
    """Each number that varies, and indicators of the commonest categories and missing cells.

    `categories` counts each feature's categories, and is negative for a number.
    """
    made, indicators, unused = [], [], np.zeros(len(_QUANTILES))
    for feature, count in enumerate(categories):
        column = cells[:, feature]
        known = column[~np.isnan(column)]
        found = {MISSING: len(column) - len(known)}
        if count >= 0:
            found |= enumerate(np.bincount(known[(known >= 0) & (known < count)].astype(np.int64)).tolist())
        elif len(known) and known.min() < known.max():
            known.sort()
            knots = known[np.rint(_QUANTILES * (len(known) - 1)).astype(np.int64)]
            made.append((feature, NUMBER, knots, _levels(known, knots)))
        indicators += [(-rows, feature, category) for category, rows in found.items() if 0 < rows < len(column)]
    made += [(feature, category, unused, unused) for _, feature, category in sorted(indicators)[:_MOST_INDICATORS]]
    features, kinds = (np.array([part[at] for part in made], dtype=np.int64) for at in (0, 1))
    knots, levels = (np.array([part[at] for part in made]).reshape(-1, len(unused)) for at in (2, 3))
    return Inputs(feature=features, category=kinds, knots=knots, levels=levels)


@kernel(nogil=True)
def _read_rows(inputs: Inputs, cells: Matrix, out: SingleMatrix) -> None:
    for row in range(len(cells)):
        read_inputs(inputs, cells[row], out[row])


def input_table(inputs: Inputs, cells: Matrix) -> NDArray[np.float32]:
    table = np.empty((len(cells), len(inputs.feature)), dtype=np.float32)
    _read_rows(inputs, cells, table)
    return table
