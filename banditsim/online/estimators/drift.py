"""A conformal test martingale for a change in the rewards (Vovk, Nouretdinov and Gammerman, 2003).

Each greedy reward is ranked among those of the later part of the past. While nothing changes its rank is uniform, so
bets on the ranks gain nothing, and by Ville's inequality their wealth passes 1 / error with a probability of at most
`error`, however long the run.

Learning is no change in the world, but it can move the ranks in two ways. A better policy raises the rewards, though
not among those of one action with a similar modelled mean. A model that only revises its means moves the ranks among
those, though not among all. So there is a stratified test and a pooled one, and the evidence is the smaller.
"""

import math
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.jit.compile import inner
from banditsim.jit.structs import Cube, Floats, IntegerMatrix, Matrix, Struct, struct
from banditsim.online.estimators.base import (
    DRIFT,
    Feed,
    Figures,
    OnlineEstimator,
    fire,
    is_scored,
    new_rows,
)
from banditsim.online.estimators.series import (
    Outcomes,
    new_outcomes,
    note_outcome,
    outcome_moments,
)
from banditsim.online.estimators.visits import new_visits, visit

_LEVELS, _STRATA = 64, 9  # of rewards, and of modelled means
_ZEROS, _NEGATIVES = _LEVELS, _LEVELS + 1
_POOLED = _STRATA  # the stratum that holds all rewards; only the first action has it
_FIRST_HISTOGRAM = 100  # rewards that only set its scale
_GROWTH = 3  # of the run, between two fresh histograms
# A bet is that a tail's odds have changed. The first two, with a tail of 0, are that all ranks lean towards it.
_TAILS = np.array([0, 0, 1 / 2, 1 / 2, *np.repeat([1 / 8, 1 / 32, 1 / 128, 1 / 512], 4)])
_ODDS = np.array([0.4, 0.8, 2, 8, *np.tile([1 / 8, 1 / 2, 2, 8], 4)])
_STAKES = np.where(_TAILS == 0, 4, 2 / 3)


@struct
class DriftSums(Struct):
    """Two histograms. Ranks come from the older, which starts afresh each time the run has tripled."""

    derived = ("feed", "reading")

    feed: Feed
    cursor: int
    reading: Floats
    outcomes: Outcomes
    counts: Cube  # [action, histogram and stratum, level]
    scales: Matrix  # each histogram's centre and scale
    started: int
    visits: IntegerMatrix
    wealth: Cube  # [stratified or pooled; upper and lower tail of all rewards, then of those other than 0; bet]


@inner(forceinline=True)
def _moved(rank: float, errors: float) -> float:
    return min(max(rank + errors * math.sqrt(rank * (1 - rank)), 0.0), 1.0)


@inner()
def _bet(wealth: Cube, test: int, row: int, below: float, tied: float, total: float) -> None:
    """A reward that ties with others is paid its mean winnings over their ranks.

    An agent favours the actions whose past rewards were lucky. So each rank is moved against the bet, by a part of the
    error of the past's distribution (as in Bates, Candès, Lei, Romano and Sesia, 2023).
    """
    errors = tuning.RANK_ERRORS / math.sqrt(total)
    for tail in range(2):
        beyond = below if tail else total - below - tied
        for sign in (-1.0, 1.0):  # the bets that the tail has thinned, and that it has grown
            start = _moved(beyond / total, sign * errors)
            share = max(_moved((beyond + tied) / total, sign * errors) - start, 1e-12)
            for bet in range(2 if sign > 0 else 0):
                wealth[test, row + tail, bet] *= 1 + _ODDS[bet] * (1 - 2 * start - share)
            for bet in range(2, len(_TAILS)):
                gain = _ODDS[bet] - 1
                if gain * sign > 0:
                    inside = min(max(_TAILS[bet] - start, 0.0) / share, 1.0)
                    wealth[test, row + tail, bet] *= (1 + inside * gain) / (1 + _TAILS[bet] * gain)


@inner()
def _rank(sums: DriftSums, test: int, counts: Floats, level: int, reward: float) -> None:
    wealth, count, below, events = sums.wealth, sums.outcomes.count, 0.0, 0.0
    for other in range(_LEVELS):
        below, events = below + (counts[other] if other < level else 0.0), events + counts[other]
    # New bets start at every row, with a stake that adds up to 1 over an endless run.
    stake = math.log(_FIRST_HISTOGRAM) / (count * math.log(count) ** 2)
    for row in range(wealth.shape[1]):
        for bet in range(len(_TAILS)):
            wealth[test, row, bet] = min(wealth[test, row, bet] + stake * _STAKES[bet], 1e200)
    tied, total = counts[level if reward != 0 else _ZEROS], events + counts[_ZEROS]
    if reward != 0:
        _bet(wealth, test, 2, below, tied, events)
    below = counts[_NEGATIVES] if reward == 0 else below + (counts[_ZEROS] if reward > 0 else 0.0)
    _bet(wealth, test, 0, below, tied, total)


@inner()
def _add_row(sums: DriftSums, decision: Any) -> None:
    reward, count = decision.reward, sums.outcomes.count
    note_outcome(sums.outcomes, reward, 0.0)
    if count == _FIRST_HISTOGRAM * _GROWTH**sums.started:
        centre, deviation, _ = outcome_moments(sums.outcomes)
        fresh = sums.started % 2
        sums.scales[fresh, 0], sums.scales[fresh, 1], sums.started = centre, deviation, sums.started + 1
        for action in range(len(sums.counts)):
            for stratum in range(_POOLED + 1):
                for level in range(_NEGATIVES + 1):
                    sums.counts[action, fresh * (_POOLED + 1) + stratum, level] = 0.0
    for histogram in range(min(sums.started, 2)):
        centre, scale = sums.scales[histogram, 0], max(sums.scales[histogram, 1], 1e-300)
        stratum = int(min(max(2 * (decision.ordered_mean - centre) / scale + _STRATA / 2, 0.0), _STRATA - 1))
        level = int(min(max(5 * math.asinh(8 * (reward - centre) / scale) + _LEVELS / 2, 0.0), _LEVELS - 1))
        for test in range(2):
            action, place = (0, _POOLED) if test else (int(decision.action), stratum)
            counts = sums.counts[action, histogram * (_POOLED + 1) + place]
            counts[level if reward != 0 else _ZEROS] += 1
            counts[_NEGATIVES] += reward < 0
            if histogram == (sums.started % 2 if sums.started > 1 else 0):
                _rank(sums, test, counts, level, reward)


def _update(sums: DriftSums) -> None:
    feed = sums.feed
    for row in range(*new_rows(feed, sums.cursor)):
        decision = feed.buffer.decisions[row]
        if is_scored(feed, row) and decision.action == decision.ordered_greedy:
            step = feed.buffer.first + row  # a unit's rewards are alike, so it counts once in a quarter of the run
            if step < feed.units_from or visit(sums.visits, decision.unit, step, step - step // 4):
                _add_row(sums, decision)
    sums.cursor, evidence = feed.stop, math.inf
    for test in range(2):
        total = 0.0
        for row in range(sums.wealth.shape[1]):
            for bet in range(len(_TAILS)):
                total += sums.wealth[test, row, bet]
        evidence = min(evidence, 2 * total / sums.wealth.size)
    sums.reading[0] = evidence
    if feed.watching and evidence >= 1 / feed.error:
        fire(feed, DRIFT, evidence, 1 / feed.error)


class DriftTest(OnlineEstimator):
    update = _update

    def build(self) -> Struct:
        return DriftSums(
            reading=np.zeros(1),
            outcomes=new_outcomes(),
            counts=np.zeros((len(self.setting.actions), 2 * (_POOLED + 1), _NEGATIVES + 1)),
            scales=np.zeros((2, 2)),
            visits=new_visits(self.setting.groups),
            wealth=np.zeros((2, 4, len(_TAILS))),
        )

    def figures(self, readings: Floats, at_stop: Any) -> Figures:
        return {"drift_evidence": readings[..., 0]}
