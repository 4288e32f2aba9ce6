"""Variance-stabilising weights for logs whose propensities depended on the past.

A row counts in proportion to one over the standard deviation of its importance weight, as earlier rows predict it
(Hadad et al. 2021, Zhan et al. 2021). Errors then form a martingale of steady variance, so their mean is near normal.
"""

import numpy as np

from banditsim.data.log import Log
from banditsim.offline.choices import Choices, importance_weights, uniform
from banditsim.offline.sample import Floats

_FIRST_PERIOD = 20
_GROWTH = 1.2
_PROBED_ROWS = 500  # of each period, when the logging policy's whole vectors make so few enough
_MEMORY = 4  # periods: about the later half of the past


class Stabiliser:
    """Gives the weights for consecutive pieces of one log. They hold still within periods that grow with the log."""

    def __init__(self) -> None:
        self._seen, self._start, self._end = 0, 0, _FIRST_PERIOD
        self._past: list[tuple[int, float]] = []  # each finished period's length and mean squared importance weight
        self._sum, self._count = 0.0, 0

    def __call__(self, log: Log, choices: Choices) -> Floats:
        weights, done = np.empty(len(log)), 0
        while done < len(log):
            stop = min(len(log), done + self._end - self._seen)
            weights[done:stop] = self._predicted(len(log.actions)) ** -0.5
            self._observe(log, choices, done, stop)
            done = stop
        return weights

    def _predicted(self, actions: int) -> float:
        if not self._past:
            return float(actions)
        # The whole past guards against a recent stretch in which the rare, heavy rows happened not to occur.
        recent, whole = (
            sum(length * mean for length, mean in periods) / sum(length for length, _ in periods)
            for periods in (self._past[-_MEMORY:], self._past)
        )
        return max(recent, whole, 1.0)

    def _observe(self, log: Log, choices: Choices, start: int, stop: int) -> None:
        if log.probabilities is None:
            rows = slice(start, stop)
            squares = importance_weights(choices.take(rows), log.action_index[rows], log.propensity[rows]) ** 2
        else:
            stride = max((self._end - self._start) // _PROBED_ROWS, 1)
            rows = slice(start + -self._seen % stride, stop, stride)
            table = log.probabilities[rows]
            squares = choices.take(rows).average(np.divide(1, table, out=np.zeros_like(table), where=table > 0), 2)
        self._sum, self._count = self._sum + float(squares.sum()), self._count + len(squares)
        self._seen += stop - start
        if self._seen == self._end:
            self._past.append((self._end - self._start, self._sum / self._count))
            self._start, self._end = self._end, max(round(self._end * _GROWTH), self._end + _FIRST_PERIOD)
            self._sum, self._count = 0.0, 0


def stabilising_weights(log: Log, choices: Choices | None = None) -> Floats:
    """Factors for the importance weights, with mean 1; all 1 unless the log is adaptive.

    Without `choices` they suit every policy about equally, as a search over policies needs.
    """
    if not log.adaptive:
        return np.ones(len(log))
    weights = Stabiliser()(log, choices or uniform(len(log.actions), len(log)))
    return weights / weights.mean()
