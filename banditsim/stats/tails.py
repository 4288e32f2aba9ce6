"""How far a sample's rewards can reach, and whether its worst ones thin out fast enough for a bound under shift."""

import math
from dataclasses import dataclass, field
from functools import partial
from statistics import NormalDist

import numpy as np

from banditsim import tuning
from banditsim.stats.sample import BLOCK_ROWS, Sample, smallest
from banditsim.stats.sums import Floats

_KEPT_EXTREMES = 100
_LONGEST_TAIL = 10_000  # rows, which bounds the time


@dataclass(frozen=True)
class Extremes:
    """The most extreme rewards of a whole log, each side from the outermost inwards, and any range `known` to hold."""

    lowest: Floats = field(default_factory=partial(np.empty, 0))
    highest: Floats = field(default_factory=partial(np.empty, 0))
    rows: int = 0
    known: tuple[float, float] | None = None

    def including(self, rewards: Floats) -> "Extremes":
        negated = smallest(-self.highest, -rewards[:BLOCK_ROWS], _KEPT_EXTREMES)  # spares negating every row
        later = rewards[BLOCK_ROWS:]
        negated = smallest(negated, -later[later > -negated[-1]], _KEPT_EXTREMES)
        return Extremes(smallest(self.lowest, rewards, _KEPT_EXTREMES), -negated, self.rows + len(rewards))

    def __neg__(self) -> "Extremes":
        known = self.known and (0.0 - max(self.known), 0.0 - min(self.known))
        return Extremes(-self.highest, -self.lowest, self.rows, known)

    @property
    def observed(self) -> tuple[float, float]:
        return float(self.lowest[0]), float(self.highest[0])

    @property
    def ends(self) -> tuple[float, float]:
        return self.known or self.observed

    def range_for(self, sample: Sample) -> tuple[float, float]:
        """The range of the rewards that a sample of the log's rows could have held.

        Each end is the log's, unless so many of its rows lie beyond the sample that chance cannot have kept them all
        out. That is the exceedance test: k given rows all miss a share s of the log with probability (1 - s)^k.
        """
        return self._lowest_for(sample.lowest, sample.count), -(-self)._lowest_for(-sample.highest, sample.count)

    def _lowest_for(self, own: float, count: int) -> float:
        beyond = np.count_nonzero(self.lowest < own)
        if beyond == _KEPT_EXTREMES or count >= self.rows:
            return own
        is_chance = -beyond * math.log1p(-count / self.rows) < tuning.ROWS_DUE
        return min(float(self.lowest[0]), own) if is_chance else own


def _lower_half(sample: Sample, most: int) -> Floats:
    """The rewards below the median in rising order, or the `most` lowest, and then the first that is not among them."""
    rewards = sample.lowest_rewards(min(sample.count // 2, most) + 1)
    return rewards[: np.searchsorted(rewards, rewards[-1]) + 1]


def has_light_tail(sample: Sample) -> bool:
    """Whether the lowest rewards thin out faster than exponentially. If not, the worst case may be infinitely bad.

    That is so if they end at a floor, or if the lowest of n lies within sqrt(2 log n) standard deviations, as that of a
    normal sample does. Otherwise the residual coefficient of variation must show it. For the m excesses beyond a
    threshold, it is 1 with a standard error of 1 / sqrt(m) under an exponential tail, and less under a lighter one. The
    first threshold is the median, and each further one halves the excesses.

    >>> draws = np.random.default_rng(0).normal(size=1000)
    >>> has_light_tail(Sample.of(draws)), has_light_tail(Sample.of(-np.exp(draws)))
    (True, False)
    """
    if sample.count < tuning.FEWEST_TAIL_ROWS:
        return sample.has_floor
    if sample.mean - sample.lowest <= math.sqrt(2 * math.log(sample.count)) * sample.spread or sample.has_floor:
        return True
    tail = _lower_half(sample, _LONGEST_TAIL)
    count = len(tail) - 1
    while count >= tuning.FEWEST_TAIL_ROWS:
        excesses = tail[count] - tail[:count]
        z = (excesses.std() / excesses.mean() - 1) * math.sqrt(count)
        if NormalDist().cdf(z) < tuning.TAIL_TEST_LEVEL:
            return True
        count //= 2
    return False


def _floor(sample: Sample) -> float:
    """A floor for a heavy tail: the first percentile, or if most rewards are alike, the second of those below."""
    beyond = max(round(2 * tuning.CAPPED_SHARE * (len(_lower_half(sample, sample.count)) - 1)), tuning.FLOOR_REPEATS)
    return float(sample.lowest_rewards(beyond)[-1])


def floor_for(samples: list[Sample]) -> float:
    """A lowest reward that cuts off each heavy tail among these samples, or minus infinity if none has one."""
    heavy = [sample for sample in samples if sample.lowest < sample.highest and not has_light_tail(sample)]
    return max(map(_floor, heavy), default=-math.inf)
