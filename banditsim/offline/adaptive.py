"""Variance-stabilising weights for logs whose propensities depended on the past.

A row counts in proportion to one over the standard deviation of its importance weights, as earlier rows predict it
(Hadad et al. 2021, Zhan et al. 2021). Errors then form a martingale of steady variance, so their mean is near normal.
Policies that are compared share these weights, so that a trend in the rewards cancels in their difference.
"""

from collections.abc import Sequence

import numpy as np

from banditsim.data.log import Log
from banditsim.offline.target_policy import Choices, Logged, importance_weights, uniform
from banditsim.stats.sums import Floats

# The weights are refreshed after 20 rows, and then whenever the log has grown by a fifth.
_FIRST_PERIOD, _GROWTH = 20, 1.2
_PROBED_ROWS = 500  # of each period, when the logging policy's whole vectors make so few enough


class Stabiliser:
    """Gives the weights for consecutive pieces of one log."""

    def __init__(self) -> None:
        self._seen, self._start, self._end = 0, 0, _FIRST_PERIOD
        self._past = 0.0  # the sum of the squared importance weights over the finished periods
        self._sum, self._count = 0.0, 0

    def __call__(self, log: Log, policies: Sequence[Choices]) -> Floats:
        policies = [choices for choices in policies if not isinstance(choices, Logged)]
        weights, done = np.ones(len(log)), 0
        while policies and done < len(log):
            stop = min(len(log), done + self._end - self._seen)
            weights[done:stop] = max(self._past / self._start if self._start else len(log.actions), 1.0) ** -0.5
            self._observe(log, policies, done, stop)
            done = stop
        return weights

    def _observe(self, log: Log, policies: Sequence[Choices], start: int, stop: int) -> None:
        if log.probabilities is None:
            rows = slice(start, stop)
            played = log.action_index[rows], log.propensity[rows]
            squares = [importance_weights(choices.take(rows), *played) ** 2 for choices in policies]
        else:
            stride = max((self._end - self._start) // _PROBED_ROWS, 1)
            rows = slice(start + -self._seen % stride, stop, stride)
            table = log.probabilities[rows]
            inverse = np.divide(1, table, out=np.zeros_like(table), where=table > 0)
            squares = [choices.take(rows).average(inverse, 2) for choices in policies]
        self._sum, self._count = self._sum + float(np.sum(squares)), self._count + np.size(squares)
        self._seen += stop - start
        if self._seen == self._end:
            self._past += (self._end - self._start) * self._sum / self._count
            self._start, self._end = self._end, max(round(self._end * _GROWTH), self._end + _FIRST_PERIOD)
            self._sum, self._count = 0.0, 0


def row_weights(log: Log, policies: Sequence[Choices], stabiliser: Stabiliser) -> Floats | None:
    """How much each row counts, whatever was played: its own weight times its stabiliser. None if all count alike."""
    if not log.adaptive:
        return log.weight
    return stabiliser(log, policies) * (1.0 if log.weight is None else log.weight)


def stabilising_weights(log: Log, choices: Choices | None = None) -> Floats:
    """Row weights with mean 1. Without `choices` they suit every policy about equally, as a search needs."""
    weights = row_weights(log, [choices or uniform(len(log.actions), len(log))], Stabiliser())
    return np.ones(len(log)) if weights is None else weights / weights.mean()
