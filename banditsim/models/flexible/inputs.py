"""Choosing the columns that the trees and the kernel read."""

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.compile import kernel
from banditsim.jit.structs import Floats, Matrix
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


def fit_inputs(cells: Matrix, is_category: NDArray[np.bool_]) -> Inputs:
    """Each number that varies, and indicators of the commonest categories and missing cells."""
    features = []
    knots = []
    levels = []
    indicators: list[tuple[int, int, int]] = []  # minus the count of rows, so that the commonest sort first
    for feature, column in enumerate(cells.T):
        known = np.sort(column[~np.isnan(column)])
        found = {MISSING: len(column) - len(known)}
        if is_category[feature]:
            codes, counts = np.unique(known[known >= 0].astype(np.int64), return_counts=True)
            found |= zip(codes.tolist(), counts.tolist(), strict=True)
        elif len(known) and known[0] < known[-1]:
            features.append(feature)
            knots.append(known[np.rint(_QUANTILES * (len(known) - 1)).astype(np.int64)])
            levels.append(_levels(known, knots[-1]))
        indicators += [(-rows, feature, category) for category, rows in found.items() if 0 < rows < len(column)]
    indicators = sorted(indicators)[:_MOST_INDICATORS]
    unused = [np.zeros(len(_QUANTILES))] * len(indicators)
    return Inputs(
        feature=np.array(features + [feature for _, feature, _ in indicators], dtype=np.int64),
        category=np.array([NUMBER] * len(features) + [category for _, _, category in indicators], dtype=np.int64),
        knots=np.array(knots + unused).reshape(-1, len(_QUANTILES)),
        levels=np.array(levels + unused).reshape(-1, len(_QUANTILES)),
    )


def fit_action_inputs(actions: int) -> Inputs:
    """An indicator of each action, for trees that all actions share."""
    return fit_inputs(np.arange(actions, dtype=np.float64)[:, None], np.array([True]))


def action_table(inputs: Inputs, actions: int) -> NDArray[np.float32]:
    return input_table(inputs, np.arange(actions, dtype=np.float64)[:, None])


@kernel(nogil=True)
def _read_rows(inputs: Inputs, cells: Matrix, out: SingleMatrix) -> None:
    for row in range(len(cells)):
        read_inputs(inputs, cells[row], out[row])


def input_table(inputs: Inputs, cells: Matrix) -> NDArray[np.float32]:
    table = np.empty((len(cells), len(inputs.feature)), dtype=np.float32)
    _read_rows(inputs, cells, table)
    return table
