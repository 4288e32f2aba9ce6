"""A handicap for actions where the log seldom took them, so that they cannot win on a few lucky rows."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from banditsim.data.log import Log
from banditsim.policies.nodes import Indices as Rows
from banditsim.stats.sample import Floats

_ERRORS = (2.5, 4.0, 4.5)  # by depth: about the most luck that a search of so many rules finds
_FAR_RARER = 16  # in variance; below it the two lines of `Handicap.tables` are much the same
_RARE = 2  # an action is rare where its weight is this many times that under even propensities


def implied_probabilities(log: Log) -> Floats:
    """Rows x actions, from the logged action's propensity alone.

    The other actions share what that leaves, in proportion to their harmonic mean propensities. This is exact where
    the logging policy ignores the context, and close where it has one favourite and explores evenly.
    """
    weights, actions = 1 / log.propensity, len(log.actions)
    first, second = (np.bincount(log.action_index, part, actions) for part in (weights, weights**2))
    usual = np.divide(first, second, out=np.zeros(actions), where=second > 0)
    others = np.maximum(usual.sum() - usual, 1e-12)
    table = np.outer((1 - log.propensity) / others[log.action_index], usual)
    table[np.arange(len(log)), log.action_index] = log.propensity
    return table


def _variances(log: Log, shares: Floats) -> Floats | None:
    """Rows x actions: what each choice adds to the variance of a value, in units of the noise's. None if none is rare.

    Half is what the propensities lead one to expect, and half falls on the heavy rows that did occur: the search would
    otherwise go out of its way for the lucky ones.
    """
    table = implied_probabilities(log) if log.probabilities is None else log.probabilities
    weights = 1 / np.maximum(table, 1 / len(log))
    excess = np.maximum(weights - _RARE * len(log.actions), 0.0) / 2
    if not excess.any():
        return None
    logged = np.arange(len(log)), log.action_index
    excess[logged] *= 1 + weights[logged]
    excess += weights.min(axis=1, keepdims=True)
    return excess * np.square(shares)[:, None]


class Handicap:
    """Some standard errors of a rule's value, as they follow from the propensities of its actions.

    Only rarity counts: in a log whose propensities are about even, no rule has a handicap.
    """

    def __init__(self, log: Log, shares: Floats, noise: float) -> None:
        self._unit = noise / math.sqrt(len(log))
        self._variances = _variances(log, shares) if noise else None
        self.applies = self._variances is not None

    def of(self, chosen: Rows, depth: int) -> float:
        if self._variances is None:
            return 0.0
        return self._size(depth) * math.sqrt(self._variances[np.arange(len(chosen)), chosen].mean())

    def tables(self, scores: Floats, depth: int) -> Iterator[Floats]:
        """Scores less the handicap. A square root does not add up over rows, so straight lines stand in for it.

        The steep one is its tangent at the best known rule. The gentle one lets a rare action win if it is far better.
        """
        if self._variances is None:
            yield scores
            return
        least, most = self._range
        for variance in (least, most / 4) if most > _FAR_RARER * least else (least,):
            yield scores - self._variances * (self._size(depth) / (2 * math.sqrt(variance)))

    @cached_property
    def _range(self) -> tuple[float, float]:
        assert self._variances is not None
        return float(self._variances.min(axis=1).mean()), float(self._variances.mean(axis=0).max())

    def _size(self, depth: int) -> float:
        return self._unit * _ERRORS[min(depth, len(_ERRORS) - 1)]
