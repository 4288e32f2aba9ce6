"""Sharp interactions: up to four columns whose thresholds matter together, which greedy trees find late and roughly.

Candidates are screened on a coarse grid against the residuals, as in GA2M's FAST. The strongest has its thresholds
moved to where they fit best and is taken out of the residuals, and the screen is repeated.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditsim.stats.sums import Floats

Interaction = dict[int, float]  # the threshold of each of its columns

_GRID = (0.5, 0.3, 0.7, 0.1, 0.9)  # quantiles, the median first
# These bound the time.
_MOST_INTERACTIONS = 4
_MOST_COLUMNS = 4
_SWEEPS = 2
_MOST_TERMS = 1e9  # of the screen for four columns off their medians


def parities(interactions: Sequence[Interaction], design: Floats) -> Iterator[Floats]:
    """Columns of 1 and -1 with which a line can give every cell of each interaction its own value."""
    for interaction in interactions:
        sides = [np.where(design[:, column] > cut, 1.0, -1.0) for column, cut in interaction.items()]
        for count in range(1, len(sides) + 1):
            yield from (np.prod(chosen, axis=0) for chosen in combinations(sides, count))


def _cells(interaction: Interaction, columns: Floats) -> NDArray[np.intp]:
    cells = np.zeros(columns.shape[1], np.intp)
    for column, cut in interaction.items():
        cells = 2 * cells + (columns[column] > cut)
    return cells


def _centred_steps(columns: Floats, owners: Any, cuts: Any) -> NDArray[np.float32]:
    steps = (columns[owners] > np.asarray(cuts)[:, None]).astype(np.float32)
    steps -= steps.mean(axis=1, keepdims=True)
    return steps


def _best_cut(values: Floats, cells: NDArray[np.intp], residual: Floats) -> float:
    """The threshold among sorted values that explains most by halving every one of the other columns' cells."""
    explained = np.zeros(len(values) - 1)
    for cell in np.flatnonzero(np.bincount(cells)):
        inside = cells == cell
        sums = np.cumsum(residual * inside)
        counts = np.cumsum(inside, dtype=np.float64)
        explained += sums[:-1] ** 2 / (counts[:-1] + 1) + (sums[-1] - sums[:-1]) ** 2 / (counts[-1] - counts[:-1] + 1)
    at = np.argmax(np.where(values[1:] > values[:-1], explained, -1.0))
    return float(values[at] + values[at + 1]) / 2


def _refined(interaction: Interaction, columns: Floats, residual: Floats) -> Interaction:
    orders = {column: np.argsort(columns[column]) for column in interaction}
    found = dict(interaction)
    for column, order in list(orders.items()) * _SWEEPS:
        others = _cells({other: cut for other, cut in found.items() if other != column}, columns)
        found[column] = _best_cut(columns[column, order], others[order], residual[order])
    return found


class _Products(NamedTuple):
    """Some interactions, and for each a row with the product of its centred steps."""

    interactions: list[Interaction]
    values: NDArray[np.float32]

    def pairs(self, among: NDArray[np.intp]) -> "_Products":
        """The product of every two of these that have no column in common."""
        found = self.interactions
        chosen = [(one, other) for one, other in combinations(among, 2) if found[one].keys().isdisjoint(found[other])]
        first, second = np.array(chosen, np.intp).reshape(-1, 2).T
        return _Products([found[one] | found[other] for one, other in chosen], self.values[first] * self.values[second])


class _Screen:
    """Every product of one of the `stems` with one of the `extensions` that has no column in common with it."""

    def __init__(self, stems: _Products, extensions: _Products) -> None:
        self._stems = stems
        self._extensions = extensions
        ours, theirs = (
            np.array([sum(1 << column for column in each) for each in side.interactions])
            for side in (stems, extensions)
        )
        self._is_new = (ours[:, None] & theirs) == 0
        self._spreads: dict[int, Any] = {}

    def best(self, outcome: int, residual: NDArray[np.float32]) -> tuple[float, Interaction]:
        """The strongest product, and how far its squared z score is above the largest that chance would give."""
        terms = self._stems.values * residual
        steps = self._extensions.values
        if outcome not in self._spreads:  # later residuals are only smaller
            self._spreads[outcome] = np.square(terms) @ np.square(steps).T + 1e-12
        squares = np.square(terms @ steps.T) / self._spreads[outcome] * self._is_new
        stem, step = np.unravel_index(squares.argmax(), squares.shape)
        found = self._stems.interactions[stem] | self._extensions.interactions[step]
        return float(squares[stem, step]) - 2 * math.log(10 * squares.size), found


def sharp_interactions(design: Floats, residuals: Floats, among: Any, *, thorough: bool = False) -> list[Interaction]:
    """Among these columns, the interactions that a column of residuals follows by more than the largest chance would.

    Pairs are tried on the grid. So is one more column beside each interaction that is found, and three or four at their
    medians, where they show in no pair. A `thorough` search also tries four on either side of their medians.

    >>> x = np.random.default_rng(0).normal(size=(2000, 4))
    >>> (found,) = sharp_interactions(x, ((x[:, [1]] > 0.4) ^ (x[:, [3]] > -0.7)) - 0.58, np.arange(4))
    >>> {column: round(cut, 1) for column, cut in sorted(found.items())}
    {1: 0.4, 3: -0.7}
    """
    among = among[np.ptp(design[:, among], axis=0) > 0]
    if len(among) < 2:
        return []
    columns = np.ascontiguousarray(design[:, among].T)
    left = residuals.T.copy()
    ordered = np.sort(columns, axis=1)
    highest = ordered[np.arange(len(ordered)), (ordered < ordered[:, -1:]).sum(axis=1) - 1]  # with any row above it
    grid = np.minimum(ordered[:, (np.array(_GRID) * len(design)).astype(int)], highest[:, None])
    places = list(dict.fromkeys((owner, cut) for level in grid.T.tolist() for owner, cut in enumerate(level)))
    owners, cuts = (np.array(part) for part in zip(*places, strict=True))
    steps = _Products([dict([place]) for place in places], _centred_steps(columns, owners, cuts))
    medians = _Products(steps.interactions[: len(columns)], steps.values[: len(columns)])
    pairs = steps.pairs(np.arange(len(columns)))
    screens = [_Screen(steps, steps), _Screen(pairs, medians), _Screen(pairs, pairs)]
    if thorough and 4 * len(columns) ** 4 * residuals.size <= _MOST_TERMS:
        beside = {(owner, cut) for level in grid.T[1:3].tolist() for owner, cut in enumerate(level)}
        off_centre = steps.pairs(np.flatnonzero([place in beside for place in places]))
        screens.append(_Screen(off_centre, off_centre))
    found: list[Interaction] = []
    while len(found) < _MOST_INTERACTIONS:
        tried = [(*screen.best(at, row), at) for at, row in enumerate(left.astype(np.float32)) for screen in screens]
        margin, rough, outcome = max(tried, key=lambda each: each[0])
        if margin <= 2 * math.log(len(left)):
            break
        best = _refined(rough, columns, left[outcome])
        found.append(best)
        cells = _cells(best, columns)
        for residual in left:
            residual -= (np.bincount(cells, residual) / np.maximum(np.bincount(cells), 1))[cells]
        if len(best) < _MOST_COLUMNS:
            product = _centred_steps(columns, list(best), list(best.values())).prod(axis=0, keepdims=True)
            screens.append(_Screen(_Products([best], product), steps))
    return [{int(among[column]): cut for column, cut in each.items()} for each in found]
