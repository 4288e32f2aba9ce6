"""Parts of the population: those of a column, and those that the worst case makes more common."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Context, Feature
from banditsim.data.log import Log
from banditsim.errors import InputError
from banditsim.limits import check_limit
from banditsim.stats.crossfit import Rows
from banditsim.stats.sums import Floats

MOST_GROUPS = 200
_MOST_NUMBERS = 31  # a column with more is cut at its quartiles
_MOST_ROWS = 200_000
_SURE = 3.5  # standard errors; many groups are tried, and some always gain a little by chance


@dataclass(frozen=True)
class Group:
    """A part of the population, with its share as logged and in the worst case."""

    description: str
    share: float
    worst_case_share: float


def _quartiles(numbers: Floats) -> tuple[NDArray[Any], tuple[Any, ...]]:
    cuts = np.unique(np.nanquantile(numbers, [0.25, 0.5, 0.75], method="lower"))
    middle = (f"over {low:.6g}, up to {high:.6g}" for low, high in pairwise(cuts))
    codes = np.where(np.isnan(numbers), -1, np.searchsorted(cuts, numbers))
    return codes, (f"up to {cuts[0]:.6g}", *middle, f"over {cuts[-1]:.6g}")


def rows_by(log: Log, column: str) -> list[tuple[Any, Rows]]:
    """Each value of a column with its rows. Rows with an empty cell come last, under None."""
    try:
        numbers = log.metric(column)
    except InputError:  # it holds text, or is not there, which `groups` will say
        numbers = np.empty(0)
    is_measure = len(np.unique(numbers)) > _MOST_NUMBERS
    codes, labels = _quartiles(numbers) if is_measure else log.groups(column)
    check_limit(f"Groups in {column!r}", len(labels), MOST_GROUPS, "Give --by a column with fewer values.")
    found = ((label, np.flatnonzero(codes == code)) for code, label in [*enumerate(labels), (-1, None)])
    return [(label, rows) for label, rows in found if len(rows)]


def _groups(feature: Feature, column: Floats) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    missing = np.isnan(column)
    if missing.any():
        yield f"{feature.name} is missing", missing
    if feature.categories is not None:
        for code, category in enumerate(feature.categories):
            yield f"{feature.name} = {category}", column == code
    elif len(levels := np.unique(column[~missing])) <= 2:
        for level in levels:
            yield f"{feature.name} = {level:g}", column == level
    else:
        cuts = sorted({float(f"{cut:.3g}") for cut in np.quantile(column[~missing], np.arange(1, 10) / 10)})
        for cut in cuts:
            yield f"{feature.name} <= {cut:g}", column <= cut
            yield f"{feature.name} > {cut:g}", column > cut
        for low, high in zip(cuts, cuts[4:], strict=False):
            yield f"{low:g} < {feature.name} <= {high:g}", (column > low) & (column <= high)


def favoured_groups(
    context: Context, weights: Floats, ratios: Floats, proof: Floats | None, most: int = 5
) -> list[Group]:
    """For each feature, the group that gains most, if the gain is beyond chance. The largest gains come first.

    Where the ratios come from a model, `proof` has each row's weighted shortfall of reward, which must bear them out.
    """
    rows = np.flatnonzero(weights)
    rows = rows[:: -(-len(rows) // _MOST_ROWS) or 1]
    before, after = weights[rows], weights[rows] * ratios[rows]
    if not after.any():
        return []
    before, after = before / before.sum(), after / after.sum()
    moved, best = after - before, []
    shown = moved if proof is None else proof[rows] - proof[rows].mean()
    for index, feature in enumerate(context.features):
        sure = []
        for description, members in _groups(feature, context.values[rows, index]):
            share, gain = float(before @ members), float(moved @ members)
            if gain > 1e-9 and shown @ members > _SURE * np.linalg.norm(shown * (members - share)):
                sure.append((gain, Group(description, share, share + gain)))
        best += [max(sure, key=lambda found: found[0])] if sure else []
    return [group for _, group in sorted(best, key=lambda found: -found[0])[:most]]
