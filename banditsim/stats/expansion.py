"""Further columns for a model: the products, slanted directions and sharp interactions that its target clearly follows.

Greedy trees cannot start on an interaction whose columns say nothing alone, and follow a slanted threshold only by many
small steps. "Clearly" is by more than the largest that chance would give among all that were tried.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from banditsim.stats.interactions import Interaction, parities, sharp_interactions
from banditsim.stats.sums import Floats

# These bound the time.
_PAIRED_COLUMNS = 200
_STEPPED_COLUMNS = 16
_MOST_PRODUCTS = 8


def _clipped(scaled: Floats) -> Floats:
    return np.clip(scaled, -3.0, 3.0)  # an outlier's product would swamp the rest


def _is_clear(z: Floats, tried: int) -> Any:
    return np.square(z) > 2 * math.log(10 * tried)


def most_followed(columns: Floats, targets: Floats, most: int) -> Any:
    """The columns that the targets follow best, as a line or a parabola."""
    if columns.shape[1] <= most:
        return np.arange(columns.shape[1])
    squares = np.square(columns)
    strength = np.maximum(np.abs(targets.T @ columns), np.abs(targets.T @ squares) / np.maximum(squares.std(0), 1))
    return np.sort(np.argsort(-strength.max(axis=0), kind="stable")[:most])


def _telling_pairs(scaled: Floats, residuals: Floats) -> Any:
    """Two rows of positions: the pairs of columns whose product a column of residuals clearly follows."""
    kept = most_followed(scaled, residuals, _PAIRED_COLUMNS)
    columns = _clipped(scaled[:, kept]).astype(np.float32)
    z = np.zeros((len(kept), len(kept)))
    for residual in residuals.T.astype(np.float32):
        terms = columns * residual[:, None]
        z = np.maximum(z, np.abs(terms.T @ columns) / np.sqrt(np.square(terms).T @ np.square(columns) + 1e-12))
    first, second = np.triu_indices(len(kept))
    best = np.argsort(-z[first, second], kind="stable")[:_MOST_PRODUCTS]
    best = best[_is_clear(z[first, second][best], len(first) * residuals.shape[1])]
    return np.array([kept[first[best]], kept[second[best]]])


def _directions(scaled: Floats, target: Floats, residual: Floats, pairs: Any) -> Floats:
    """Columns x directions: each is a sum of columns that matter together, alone or times one other column."""
    z = target @ scaled / np.sqrt(np.square(residual) @ np.square(scaled) + 1e-12)
    groups = [(np.flatnonzero(_is_clear(z, len(z))), target)]
    for anchor in np.unique(pairs):
        partners = np.setdiff1d(pairs[:, (pairs == anchor).any(axis=0)], anchor)
        groups.append((partners, residual * _clipped(scaled[:, anchor])))
    directions = []
    for members, followed in groups:
        if len(members) > 1:
            direction = np.zeros(scaled.shape[1])
            direction[members], *_ = np.linalg.lstsq(scaled[:, members], followed)
            directions.append(direction / (np.std(scaled @ direction) or 1.0))
    return np.reshape(directions, (-1, scaled.shape[1])).T


@dataclass(frozen=True)
class Scaling:
    """Standardises the columns of a design."""

    centre: Floats
    spread: Floats

    @classmethod
    def of(cls, design: Floats) -> "Scaling":
        centre = design.mean(axis=0)
        spread = design.std(axis=0)
        spread[spread <= 1e-12 * np.abs(centre)] = np.inf  # a constant column drops out
        # A column that its maker has centred keeps its zero, which is where a product changes sign.
        centre[np.isfinite(spread) & (np.abs(centre) < 4 * spread / math.sqrt(len(design)))] = 0.0
        return cls(centre, spread)

    def __call__(self, design: Floats) -> Floats:
        return (design - self.centre) / self.spread


@dataclass(frozen=True)
class Expansion:
    """Turns a design into its standardised columns and the further ones."""

    scaling: Scaling
    pairs: Any
    directions: Floats
    sharp: list[Interaction]  # among the columns and then the directions

    @classmethod
    def found(
        cls, scaling: Scaling, scaled: Floats, targets: Floats, residuals: Floats, *, thorough: bool
    ) -> "Expansion":
        """`targets` are centred, `residuals` are what a line leaves of them, and both are weighted."""
        pairs = _telling_pairs(scaled, residuals)
        directions = _directions(scaled, targets[:, 0], residuals[:, 0], pairs)
        likeliest = np.union1d(pairs, most_followed(scaled, targets, _STEPPED_COLUMNS))
        among = np.append(likeliest, scaled.shape[1] + np.arange(directions.shape[1]))
        sharp = sharp_interactions(np.column_stack([scaled, scaled @ directions]), residuals, among, thorough=thorough)
        return cls(scaling, pairs, directions, sharp)

    def __call__(self, design: Floats) -> Floats:
        scaled = self.scaling(design)
        first, second = self.pairs
        products = _clipped(scaled[:, first]) * _clipped(scaled[:, second])
        if self.directions.size:
            scaled = np.column_stack([scaled, scaled @ self.directions])
        # The screen for steps also finds triples that are smooth.
        triples = [each for each in self.sharp if len(each) == 3]
        smooth = [_clipped(scaled[:, list(each)] - list(each.values())).prod(axis=1) for each in triples]
        further = np.reshape([*smooth, *parities(self.sharp, scaled)], (-1, len(design)))
        return np.hstack([scaled, products, further.T])
