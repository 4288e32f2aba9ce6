"""A conformal test martingale for a change in the rewards (Vovk, Nouretdinov and Gammerman, 2003).

Each greedy reward is ranked among those of the later part of the past. While nothing changes its rank is uniform, so
bets on the ranks gain nothing, and by Ville's inequality their wealth passes 1 / error with a probability of at most
`error`, however long the run.

Learning is no change in the world, but it can move the ranks in two ways. A better policy raises the rewards, though
not among those of one action with a similar modelled mean. A model that only revises its means moves the ranks among
those, though not among all. So there is a stratified test and a pooled one, and the evidence is the smaller.

The ranks are exactly uniform only if ties are broken at random. A tied reward is paid its mean winnings over that
draw, which has the same expectation. Each bet depends on the one before, so this loop is compiled.
"""

import math

import numpy as np

from banditsim import tuning
from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Cube, Floats, IntegerMatrix, Integers, Matrix, Struct, struct
from banditsim.online.estimators.base import Figures, OnlineEstimator, Setting
from banditsim.online.estimators.block import Block
from banditsim.stats.running import Running, padded

_LEVELS, _STRATA = 64, 9  # of rewards, and of modelled means
_ZEROS = _LEVELS
_NEGATIVES = _LEVELS + 1
_VISIT_SLOTS = 2**15  # a unit that shares its slot with a later one counts as new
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

    moments: Floats  # the count, mean and scatter of the rewards that were ranked
    counts: Cube  # [action, histogram and stratum, level]
    scales: Matrix  # each histogram's centre and scale
    started: Integers  # how many histograms have been
    visits: IntegerMatrix  # a unit, and the step at which it last counted
    wealth: Cube  # [stratified or pooled; upper and lower tail of all rewards, then of those other than 0; bet]


@inner(forceinline=True)
def _moved(rank: float, errors: float) -> float:
    return min(max(rank + errors * math.sqrt(rank * (1 - rank)), 0.0), 1.0)


@inner()
def _bet(wealth: Cube, test: int, row: int, below: float, tied: float, total: float) -> None:
    """A reward that ties with others is paid its mean winnings over their ranks.

    An agent favours the actions whose past rewards were lucky. So each rank is moved against the bet, by a part of the
    error of the past's distribution.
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
    wealth = sums.wealth
    count = sums.moments[0]
    below = events = 0.0
    for other in range(_LEVELS):
        below += counts[other] if other < level else 0.0
        events += counts[other]
    # New bets start at every row, with a stake that adds up to 1 over an endless run.
    stake = math.log(_FIRST_HISTOGRAM) / (count * math.log(count) ** 2)
    for row in range(wealth.shape[1]):
        for bet in range(len(_TAILS)):
            wealth[test, row, bet] = min(wealth[test, row, bet] + stake * _STAKES[bet], 1e200)
    tied = counts[level if reward != 0 else _ZEROS]
    total = events + counts[_ZEROS]
    if reward != 0:
        _bet(wealth, test, 2, below, tied, events)
    below = counts[_NEGATIVES] if reward == 0 else below + (counts[_ZEROS] if reward > 0 else 0.0)
    _bet(wealth, test, 0, below, tied, total)


@inner()
def _start_histogram(sums: DriftSums) -> None:
    fresh = sums.started[0] % 2
    sums.scales[fresh, 0] = sums.moments[1]
    sums.scales[fresh, 1] = max(math.sqrt(sums.moments[2] / sums.moments[0]), 1e-300)
    sums.started[0] += 1
    for action in range(len(sums.counts)):
        for stratum in range(_POOLED + 1):
            for level in range(_NEGATIVES + 1):
                sums.counts[action, fresh * (_POOLED + 1) + stratum, level] = 0.0


@inner()
def _add_row(sums: DriftSums, action: int, reward: float, mean: float) -> None:
    moments = sums.moments
    change = reward - moments[1]
    moments[0] += 1
    moments[1] += change / moments[0]
    moments[2] += change * (reward - moments[1])
    if moments[0] - 1 == _FIRST_HISTOGRAM * _GROWTH ** sums.started[0]:
        _start_histogram(sums)
    started = sums.started[0]
    for histogram in range(min(started, 2)):
        centre = sums.scales[histogram, 0]
        scale = sums.scales[histogram, 1]
        stratum = int(min(max(2 * (mean - centre) / scale + _STRATA / 2, 0.0), _STRATA - 1))
        level = int(min(max(5 * math.asinh(8 * (reward - centre) / scale) + _LEVELS / 2, 0.0), _LEVELS - 1))
        for test in range(2):
            owner, place = (0, _POOLED) if test else (action, stratum)
            counts = sums.counts[owner, histogram * (_POOLED + 1) + place]
            counts[level if reward != 0 else _ZEROS] += 1
            counts[_NEGATIVES] += reward < 0
            if histogram == (started % 2 if started > 1 else 0):
                _rank(sums, test, counts, level, reward)


@inner()
def _counts_again(visits: IntegerMatrix, unit: int, step: int) -> bool:
    """A unit's rewards are alike, so it counts once in the latest quarter of the run."""
    slot = unit % len(visits)
    if visits[slot, 0] == unit and visits[slot, 1] >= step - step // 4:
        return False
    visits[slot, 0] = unit
    visits[slot, 1] = step
    return True


@kernel()
def _rank_rows(sums: DriftSums, labels: IntegerMatrix, values: Matrix, ends: Integers, evidence: Floats) -> None:
    """`labels` are the rows' steps, actions and units, and `values` their rewards and modelled means."""
    row = 0
    for end in range(len(ends)):
        while row < labels.shape[1] and labels[0, row] < ends[end]:
            if labels[2, row] < 0 or _counts_again(sums.visits, labels[2, row], labels[0, row]):
                _add_row(sums, labels[1, row], values[0, row], values[1, row])
            row += 1
        evidence[end] = math.inf
        for test in range(2):
            total = 0.0
            for tail in range(sums.wealth.shape[1]):
                for bet in range(len(_TAILS)):
                    total += sums.wealth[test, tail, bet]
            evidence[end] = min(evidence[end], 2 * total / sums.wealth.size)


def _add(block: Block, running: Running, setting: Setting) -> None:
    blank = {
        "moments": np.zeros(3),
        "counts": np.zeros((max(setting.actions, 1), 2 * (_POOLED + 1), _NEGATIVES + 1)),
        "scales": np.zeros((2, 2)),
        "started": np.zeros(1, np.int64),
        "visits": np.full((0 if block.units is None else _VISIT_SLOTS, 2), -1),
        "wealth": np.zeros((2, 4, len(_TAILS))),
    }
    arrays = {}
    for name, array in blank.items():
        earlier = running.kept(f"drift.{name}")
        arrays[name] = array if earlier is None or not earlier.size else padded(earlier, array.shape).copy()
        running.keep(f"drift.{name}", arrays[name])
    ranked = block.scored & (block.decisions["action"] == block.decisions["greedy"])
    labels = np.array([block.steps, block.action * bool(setting.actions), block.decisions["unit"]], np.int64)
    values = np.array([block.outcome, block.decisions["greedy_mean"]])
    evidence = running.totals["drift.evidence"] = np.empty(len(running.ends))
    _rank_rows(DriftSums(**arrays), labels.compress(ranked, 1), values.compress(ranked, 1), running.ends, evidence)


def _figures(running: Running, setting: Setting) -> Figures:
    return {"drift_evidence": running["drift.evidence"]}


DRIFT = OnlineEstimator(_add, _figures)
