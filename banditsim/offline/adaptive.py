"""Variance-stabilising weights for logs whose propensities depended on the past.

A row counts in proportion to one over the standard deviation of its importance weights, as earlier rows predict it
(Hadad et al. 2021, Zhan et al. 2021). Errors then form a martingale of steady variance, so their mean is near normal.
Policies that are compared share these weights, so that a trend in the rewards cancels in their difference.
"""

from collections.abc import Sequence

import numpy as np

from banditsim.data.log import Log
from banditsim.offline.choices import Choices, Logged, importance_weights
from banditsim.stats.sums import Floats

# The weights are refreshed after 20 rows, and then whenever the log has grown by a fifth.
_FIRST_PERIOD = 20
_GROWTH = 1.2
_PROBED_ROWS = 500  # of each period, when the logging policy's whole vectors make so few enough


class Stabiliser:
    """Gives the weights for consecutive pieces of one log."""

    def __init__(self) -> None:
        self._seen = 0
        self._period_start = 0
        self._period_end = _FIRST_PERIOD
        self._past_squares = 0.0  # the sum of the squared importance weights over the finished periods
        self._period_squares = 0.0
        self._period_terms = 0

    def __call__(self, log: Log, policies: Sequence[Choices]) -> Floats:
        policies = [choices for choices in policies if not isinstance(choices, Logged)]
        weights = np.ones(len(log))
        done = 0
        while policies and done < len(log):
            stop = min(len(log), done + self._period_end - self._seen)
            mean_square = self._past_squares / self._period_start if self._period_start else len(log.actions)
            weights[done:stop] = max(mean_square, 1.0) ** -0.5
            self._observe(log, policies, done, stop)
            done = stop
        return weights

    def _observe(self, log: Log, policies: Sequence[Choices], start: int, stop: int) -> None:
        length = self._period_end - self._period_start
        if log.probabilities is None:
            rows = slice(start, stop)
            played = log.action_index[rows], log.propensity[rows]
            squares = [importance_weights(choices.take(rows), *played) ** 2 for choices in policies]
        else:
            stride = max(length // _PROBED_ROWS, 1)
            rows = slice(start + -self._seen % stride, stop, stride)
            table = log.probabilities[rows]
            inverse = np.divide(1, table, out=np.zeros_like(table), where=table > 0)
            squares = [choices.take(rows).average(inverse, 2) for choices in policies]
        self._period_squares += float(np.sum(squares))
        self._period_terms += np.size(squares)
        self._seen += stop - start
        if self._seen == self._period_end:
            self._past_squares += length * self._period_squares / self._period_terms
            self._period_start = self._seen
            self._period_end = max(round(self._seen * _GROWTH), self._seen + _FIRST_PERIOD)
            self._period_squares = 0.0
            self._period_terms = 0


def row_weights(log: Log, policies: Sequence[Choices], stabiliser: Stabiliser) -> Floats | None:
    """How much each row counts, whatever was played: its own weight times its stabiliser. None if all count alike."""
    if not log.adaptive:
        return log.weight
    return stabiliser(log, policies) * (1.0 if log.weight is None else log.weight)
