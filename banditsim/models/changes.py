"""Detecting a change in the world from a model's errors.

The tests are CUSUMs on the error of each prediction, standardised to z. A test bets on a shift d, and adds
psi(d z) - d^2 / 2 to its evidence, which never falls below 0. Here exp(psi(y)) <= 1 + y + y^2 / 2, as in Catoni's
estimator of a mean. So while z has mean 0 and a variance of at most 1, the exponential of the running total is a
supermartingale whatever the tails, and a rare click or a huge basket raises an alarm no more often than normal noise.

Each action has eight tests. Six bet on its errors having moved up or down, by three sizes. Two bet that its fit will go
on moving as it has lately, which finds a change of slopes that leaves the mean alone. A row costs a few vector
operations. All that changes slowly is renewed in a review, every few rows.
"""

import math
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.jit import vectors as v
from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Matrix, Struct, aligned_zeros, struct

_LARGE, _MEDIUM, _SMALL = tuning.CHANGE_SHIFTS
_SLOW, _FAST = tuning.TREND_MULTIPLES
_SIZES = np.array([_LARGE, _LARGE, _MEDIUM, _MEDIUM, _SMALL, _SMALL, _LARGE, _LARGE])  # of the tests' shifts, at most
_IS_TREND = np.arange(v.LANES) >= 6
# Rewards that are still on their way leave a sum of z out of the rows, which by Little's law is the `imbalance`. A test
# can gain its shift times that when they come, and the fit's bias of imbalance / rows until that is below its shift.
_IN_FLIGHT = _SIZES * (tuning.IN_FLIGHT_ALLOWANCE - np.log(_SIZES))
_FIRST_ROWS = 30  # of a model give no evidence, and as many are added to an action's count in its threshold
_GAP_SHARE = 1 / 16  # of an action's rows, from one review to the next
_LONGEST_GAP = 30.0
_NEAR = 8.0  # evidence this close to its threshold could pass before the next review
_OUTLIER = 4.0  # such a z moves the fit, so the deviation is renewed before it judges the errors that follow
_LEVEL_RATE = 0.3
_PERSISTENCE_ROWS = 2_000
_TREND_SHARE = 4  # a trend is that of the last quarter of an action's rows

# The columns of `Detector.tallies`.
_ROWS = 0  # since the last change
_REVIEW_AT = 1
_RATE = 2  # the weight of one row in the action's fit, and so in the next two
_VARIANCE = 3
_BIAS = 4
_INVERSE_DEVIATION = 5  # what turns an error into z


@struct
class Detector(Struct):
    """Each table has a row for each action."""

    derived = ("watches_outer", "outer_error")

    thresholds: Floats  # each test's log odds
    evidence: Matrix
    origins: Matrix  # the action's rows when that evidence was last seen near 0
    tallies: Matrix

    level: float  # the mean z of the last few rows
    persistence: float  # the slope of z on that level
    level_products: float  # the sums for that slope, since `reviewed_at`
    level_squares: float
    reviewed_at: int
    switch_products: float  # the products of only those rows whose action differs from the one before
    last_action: int

    newest: int  # the latest decision whose reward has come
    lag: float  # the mean number of decisions by which a reward is behind that one
    imbalance: float  # the covariance of that lag with z

    is_approximate: int  # only an exact regression's errors have a mean of 0. Others are measured from their own mean
    watches_outer: int  # an ensemble's linear member judges by the ensemble's error, and not its own
    outer_error: float


def new_detector(actions: int) -> Detector:
    detector = Detector(
        thresholds=np.log(tuning.CHANGE_ODDS * np.where(_IS_TREND, tuning.TREND_ODDS, 1.0)),
        evidence=np.zeros((0, v.LANES)),
        origins=np.zeros((0, v.LANES)),
        tallies=np.zeros((0, v.LANES)),
    )
    set_actions(detector, actions)
    return detector


def set_actions(detector: Detector, actions: int) -> None:
    """Give new actions tests of their own."""
    for name in ("evidence", "origins", "tallies"):
        known = getattr(detector, name)
        table = aligned_zeros(actions, v.LANES)
        table[: len(known)] = known
        setattr(detector, name, table)


def rows_since_change(detector: Detector, action: int) -> float:
    return float(detector.tallies[action, _ROWS])


def start_again(detector: Detector, changes: int) -> None:
    """After this many changes. The more there have been, the less evidence the next one needs."""
    detector.thresholds[:] = math.log(max(tuning.CHANGE_ODDS / (changes + 1) ** 2, tuning.LEAST_CHANGE_ODDS))
    for table in (detector.evidence, detector.origins, detector.tallies):
        table[:] = 0.0


@inner(forceinline=True)
def trend_kept(detector: Detector, action: int) -> float:
    """The share of an action's trend that remains after one more row."""
    return 1 - _TREND_SHARE * detector.tallies[np.uint64(action), _RATE]


@inner(forceinline=True)
def _psi(bets: Any) -> Any:
    """Below log(1 + y + y^2 / 2) in each lane: y from -1 to 0, y - y^3 / 6 up to 1, then a line up to 4."""
    bets = v.larger(v.smaller(bets, v.splat(4.0)), v.splat(-1.0))
    middle = v.smaller(v.larger(bets, v.splat(0.0)), v.splat(1.0))
    cubic = v.multiply_add(v.multiply(middle, middle), v.multiply(middle, v.splat(-1 / 6)), bets)
    return v.smaller(cubic, v.multiply_add(bets, v.splat(0.5), v.splat(1 / 3)))


@inner(forceinline=True)
def note_error(detector: Detector, action: int, error: float, inflation: float, trend: float, step: int) -> bool:
    """Take a row's error, made before it was learnt, and say whether the action is due for a `review`.

    The error's variance is `inflation` times the noise's. `trend` is how far the action's mean at this row has lately
    moved, and `step` is the number of the row's decision.
    """
    tally = detector.tallies[np.uint64(action)]
    if detector.watches_outer:
        error = detector.outer_error
    if detector.is_approximate:
        error -= tally[_BIAS]
        tally[_BIAS] += tally[_RATE] * error
    damped = error / inflation  # a row that the fit knew little about says little about a change
    z = damped * tally[_INVERSE_DEVIATION]
    trend *= tally[_INVERSE_DEVIATION]
    tally[_VARIANCE] += tally[_RATE] * (error * damped - tally[_VARIANCE])
    tally[_ROWS] += 1

    if step > detector.newest:
        detector.newest = step
    if step < detector.newest or detector.lag > 0:
        lag = detector.newest - step - detector.lag
        rate = 2 / (detector.reviewed_at + _FIRST_ROWS)
        detector.lag += rate * lag
        detector.imbalance += rate * (lag * z - detector.imbalance)

    # The rows of one user's visit share their errors, so what the last few rows predict of z is no evidence.
    level = detector.level
    detector.level_products += z * level
    detector.level_squares += level * level
    detector.switch_products += z * level * (action != detector.last_action)
    detector.level = level + _LEVEL_RATE * (z - level)
    detector.last_action = action
    z -= detector.persistence * level

    fixed = v.pack((_LARGE, -_LARGE, _MEDIUM, -_MEDIUM, _SMALL, -_SMALL, 0.0, 0.0))
    shifts = v.multiply_add(v.splat(trend), v.pack((0.0, 0.0, 0.0, 0.0, 0.0, 0.0, _SLOW, _FAST)), fixed)
    shifts = v.larger(v.smaller(shifts, v.splat(_LARGE)), v.splat(-_LARGE))
    gains = v.multiply_add(shifts, v.multiply(shifts, v.splat(-0.5)), _psi(v.multiply(shifts, v.splat(z))))
    evidence = v.add(v.load(detector.evidence, action * v.LANES), gains)
    v.store(detector.evidence, action * v.LANES, v.larger(evidence, v.splat(0.0)))
    return tally[_ROWS] >= tally[_REVIEW_AT] or abs(z) > _OUTLIER


@inner(forceinline=True)
def _renew_persistence(detector: Detector, all_rows: int) -> None:
    """A normalised gradient step, so that the huge errors that follow a change count little more than any others."""
    rows = all_rows - detector.reviewed_at
    rate = rows / (min(all_rows / 4, _PERSISTENCE_ROWS) + rows)
    gradient = detector.level_products - detector.persistence * detector.level_squares
    persistence = detector.persistence + rate * gradient / (detector.level_squares / 2 + _LEVEL_RATE * rows)
    is_opposed = detector.switch_products < -tuning.OPPOSED_ERRORS  # no visit makes one action's gain another's loss
    detector.persistence = 0.0 if is_opposed else min(max(persistence, 0.0), 1.0)
    detector.switch_products *= 1 - rows / (_PERSISTENCE_ROWS + rows)
    detector.level = min(max(detector.level, -_OUTLIER), _OUTLIER)
    detector.level_products = 0.0
    detector.level_squares = 0.0
    detector.reviewed_at = all_rows


@inner()
def review(detector: Detector, action: int, noise: float, fitted_rows: float, all_rows: int) -> float:
    """How many of the action's rows ago a change began, or -1 if no test has passed its threshold.

    The action's fit rests on `fitted_rows`, and the model has learnt `all_rows`.
    """
    tally = detector.tallies[action]
    variance = max(noise, tally[_VARIANCE])
    tally[_INVERSE_DEVIATION] = 1 / math.sqrt(variance) if variance > 0 and all_rows > _FIRST_ROWS else 0.0
    tally[_RATE] = 1 / (fitted_rows + _TREND_SHARE)
    _renew_persistence(detector, all_rows)

    log_rows = math.log(tally[_ROWS] + _FIRST_ROWS)
    margin = -math.inf
    age = -1.0
    for test in range(v.LANES):
        evidence = detector.evidence[action, test]
        detector.origins[action, test] = max(detector.origins[action, test], tally[_ROWS] * (evidence < 1))
        excess = evidence - detector.thresholds[test] - log_rows
        if excess > 0:  # while the evidence waits for late rewards, a lasting shift must not pass for a long visit
            detector.persistence = 0.0
        excess -= _IN_FLIGHT[test] * abs(detector.imbalance)
        margin = max(margin, excess)
        if excess > 0:
            age = tally[_ROWS] - detector.origins[action, test]
    gap = 0.0 if margin > -_NEAR else min(tally[_ROWS] * _GAP_SHARE, _LONGEST_GAP)
    tally[_REVIEW_AT] = tally[_ROWS] + 2 + gap
    return age
