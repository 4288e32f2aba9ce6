"""When a model forgets, and how much: never, by a fixed half-life, or whenever its errors show that the world changed.

Changes are found by CUSUM tests on the error of each prediction, standardised to z. A test bets on a shift d, and adds
psi(d z) - d^2 / 2 to its evidence, which never falls below 0. Here exp(psi(y)) <= 1 + y + y^2 / 2, as in Catoni's
estimator of a mean. So while z has mean 0 and a variance of at most 1, the exponential of the running total is a
supermartingale, whatever the tails: a rare click or a huge basket is no more likely to raise an alarm than normal
noise.

Each action has eight tests. Six bet on its errors having moved up or down, by three sizes. Two bet that its fit will go
on moving as it has lately, which finds a change of slopes that leaves the mean alone.
"""

import math
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.errors import check_choice, check_number
from banditsim.jit import vectors as v
from banditsim.jit.calls import Fault, Hook, call, python_hook
from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Matrix, Struct, aligned_zeros, struct

AUTOMATIC = "auto"

_LARGE, _MEDIUM, _SMALL = tuning.CHANGE_SHIFTS
_SLOW, _FAST = tuning.TREND_MULTIPLES
_SIZES = np.array([_LARGE, _LARGE, _MEDIUM, _MEDIUM, _SMALL, _SMALL, _LARGE, _LARGE])  # of the tests' shifts, at most
_IS_TREND = np.arange(v.LANES) >= 6
# Rewards that are still on their way leave a sum of z out of the rows, which by Little's law is the `imbalance`. A test
# can gain its shift times that when they come, and the fit's bias of imbalance / rows until that is below its shift.
_IN_FLIGHT = _SIZES * (tuning.IN_FLIGHT_ALLOWANCE - np.log(_SIZES))
_FIRST_ROWS = 30  # added to counts of rows, so that nothing is decided on the first few
_REVIEW_GAP = 16  # an action's rows from one review to the next, but for its first rows and while evidence is strong
_NEAR = 8.0  # evidence this close to its threshold could pass before the next review
_OUTLIER = 4.0  # such a z moves the fit, so the deviation is renewed before it judges the errors that follow
_LEVEL_RATE = 0.3
_PERSISTENCE_ROWS = 2_000

# Columns of `Forgetting.tallies`: an action's rows since the last change, the count at which it is next reviewed, the
# variance of its errors, the weight of one row in that variance, one over the deviation that z is measured in, and the
# mean of its errors.
_ROWS, _REVIEW_AT, _VARIANCE, _RATE, _INVERSE_DEVIATION, _BIAS = range(6)


@struct
class Forgetting(Struct):
    """Rows are counted as the model learns them."""

    derived = (
        "automatic",
        "declare",
        "age",
        "suspect_rows",
        "fitted_rows",
        "parameters",
        "watches_outer",
        "outer_error",
    )

    automatic: int
    half_life: float  # in rows; infinite for none
    rows: int
    start: int  # the row at which the latest change was detected
    changes: int
    faded_at: int  # the row up to which the model has been told how much to forget
    due: float  # the half-lives that a change has added since
    clock: float  # all half-lives forgotten so far
    lasted: float  # about how many rows the latest change had lasted when it was detected

    declare: Hook  # into Python, once an action's test has passed. The next four are of that action
    age: float  # its rows since the change began
    suspect_rows: float  # and since the change before
    fitted_rows: float  # what its fit rests on
    parameters: float
    thresholds: Floats  # each test's log odds
    tallies: Matrix
    evidence: Matrix  # for each action and test
    origins: Matrix  # the action's rows when that evidence was last seen near 0

    level: float  # the mean z of the last few rows, and the sums since `reviewed_at` that regress z on it
    level_products: float
    level_squares: float
    reviewed_at: int
    persistence: float  # the slope of that regression
    switch_products: float  # the products of only those rows whose action differs from the last
    last_action: int

    newest: int  # the latest decision whose reward has come
    lag: float  # the mean number of decisions by which a reward is behind that one
    imbalance: float  # the covariance of that lag with z

    is_approximate: int  # only an exact regression's errors have a mean of 0. Others are measured from their own mean
    watches_outer: int  # an ensemble's linear member judges by the ensemble's error, and not its own
    outer_error: float


def check_half_life(given: Any) -> float | str | None:
    """TOML has no None, so the word stands for it."""
    if given is None or isinstance(given, str):
        word = check_choice("half_life, unless it is a number,", given or "none", (AUTOMATIC, "none"))
        return AUTOMATIC if word == AUTOMATIC else None
    check_number("half_life", given, at_least=1)
    return given


def new_forgetting(half_life: float | str | None, actions: int, fault: Fault) -> Forgetting:
    forgetting = Forgetting(
        automatic=half_life == AUTOMATIC,
        half_life=math.inf if half_life is None or isinstance(half_life, str) else half_life,
        thresholds=np.log(tuning.CHANGE_ODDS * np.where(_IS_TREND, tuning.TREND_ODDS, 1.0)),
        evidence=aligned_zeros(0, v.LANES),
        origins=aligned_zeros(0, v.LANES),
        tallies=aligned_zeros(0, v.LANES),
    )
    forgetting.declare = python_hook(lambda: _declare_change(forgetting), fault)
    set_actions(forgetting, actions)
    return forgetting


def set_actions(forgetting: Forgetting, actions: int) -> None:
    """Give new actions tests of their own."""
    for name in ("tallies", "evidence", "origins"):
        known = getattr(forgetting, name)
        table = aligned_zeros(actions, v.LANES)
        table[: len(known)] = known
        setattr(forgetting, name, table)


@inner(forceinline=True)
def memory(forgetting: Forgetting) -> float:
    """How many rows a running mean should rest on: the later half of those since the last change, or a half-life."""
    return min((forgetting.rows - forgetting.start) / 2, forgetting.half_life)


@inner(forceinline=True)
def trend_kept(forgetting: Forgetting, action: int) -> float:
    """The share of an action's trend that remains after one more row. It is that of the last quarter of its rows."""
    return 1 - 4 * forgetting.tallies[np.uint64(action), _RATE]


@inner(forceinline=True)
def clock_now(forgetting: Forgetting) -> float:
    """The half-lives so far. A row's weight is a half to the power of those that have passed since it came."""
    return forgetting.clock + forgetting.due + (forgetting.rows - forgetting.faded_at) / forgetting.half_life


@inner()
def fade(forgetting: Forgetting) -> float:
    """The factor by which the model must now multiply the weights of all its rows."""
    rows = forgetting.rows - forgetting.faded_at
    half_lives = forgetting.due + rows / forgetting.half_life
    forgetting.clock += half_lives
    forgetting.due = 0.0
    forgetting.faded_at = forgetting.rows
    if forgetting.changes:
        forgetting.half_life += tuning.HALF_LIFE_GROWTH * rows / forgetting.changes
    return 0.5**half_lives


@inner(forceinline=True)
def _note_order(forgetting: Forgetting, step: int, z: float) -> None:
    if step < forgetting.newest or forgetting.lag > 0:
        lag = max(forgetting.newest - step, 0) - forgetting.lag
        rate = 2 / (forgetting.rows + 2)
        forgetting.lag += rate * lag
        forgetting.imbalance += rate * (lag * z - forgetting.imbalance)
    if step > forgetting.newest:
        forgetting.newest = step


@inner(forceinline=True)
def _psi(bets: Any) -> Any:
    """Below log(1 + y + y^2 / 2) in each lane: y from -1 to 0, y - y^3 / 6 up to 1, then a line up to 4."""
    bets = v.larger(v.smaller(bets, v.splat(4.0)), v.splat(-1.0))
    middle = v.smaller(v.larger(bets, v.splat(0.0)), v.splat(1.0))
    cubic = v.multiply_add(v.multiply(middle, middle), v.multiply(middle, v.splat(-1 / 6)), bets)
    return v.smaller(cubic, v.multiply_add(v.larger(bets, v.splat(1.0)), v.splat(0.5), v.splat(1 / 3)))


@inner(forceinline=True)
def note_error(forgetting: Forgetting, action: int, error: float, inflation: float, trend: float, step: int) -> bool:
    """Take a row's error, made before it was learnt, and say whether the action is due for a `review`.

    The error's variance is `inflation` times the noise's. `trend` is how far the action's mean at this row has lately
    moved.
    """
    tally = forgetting.tallies[np.uint64(action)]
    if forgetting.watches_outer:
        error = forgetting.outer_error
    if forgetting.is_approximate:
        error -= tally[_BIAS]
        tally[_BIAS] += tally[_RATE] * error
    damped = error / inflation  # a row that the fit knew little about says little about a change
    z = damped * tally[_INVERSE_DEVIATION]
    trend *= tally[_INVERSE_DEVIATION]
    tally[_VARIANCE] += tally[_RATE] * (error * damped - tally[_VARIANCE])
    tally[_ROWS] += 1
    _note_order(forgetting, step, z)

    # The rows of one user's visit share their errors, so what the last few rows predict of z is no evidence.
    level = forgetting.level
    forgetting.level_products += z * level
    forgetting.level_squares += level * level
    forgetting.switch_products += z * level * (action != forgetting.last_action)
    forgetting.level = level + _LEVEL_RATE * (z - level)
    forgetting.last_action = action
    z -= forgetting.persistence * level

    fixed = v.pack((_LARGE, -_LARGE, _MEDIUM, -_MEDIUM, _SMALL, -_SMALL, 0.0, 0.0))
    shifts = v.multiply_add(v.splat(trend), v.pack((0.0, 0.0, 0.0, 0.0, 0.0, 0.0, _SLOW, _FAST)), fixed)
    shifts = v.larger(v.smaller(shifts, v.splat(_LARGE)), v.splat(-_LARGE))
    gains = v.multiply_add(shifts, v.multiply(shifts, v.splat(-0.5)), _psi(v.multiply(shifts, v.splat(z))))
    evidence = v.add(v.load(forgetting.evidence, action * v.LANES), gains)
    v.store(forgetting.evidence, action * v.LANES, v.larger(evidence, v.splat(0.0)))
    return tally[_ROWS] >= tally[_REVIEW_AT] or abs(z) > _OUTLIER


@inner(forceinline=True)
def _renew_persistence(forgetting: Forgetting) -> None:
    """A normalised gradient step, so that the huge errors that follow a change count no more than any others."""
    rows = forgetting.rows - forgetting.reviewed_at
    rate = rows / (min(forgetting.rows / 4, _PERSISTENCE_ROWS) + rows)
    gradient = forgetting.level_products - forgetting.persistence * forgetting.level_squares
    persistence = forgetting.persistence + rate * gradient / (forgetting.level_squares / 2 + _LEVEL_RATE * rows)
    is_opposed = forgetting.switch_products < -tuning.OPPOSED_ERRORS  # no visit makes one action's gain another's loss
    forgetting.persistence = 0.0 if is_opposed else min(max(persistence, 0.0), 1.0)
    forgetting.switch_products *= 1 - rows / (_PERSISTENCE_ROWS + rows)
    forgetting.level = min(max(forgetting.level, -_OUTLIER), _OUTLIER)
    forgetting.level_products = 0.0
    forgetting.level_squares = 0.0
    forgetting.reviewed_at = forgetting.rows


@inner()
def review(forgetting: Forgetting, action: int, noise: float, rows: float, parameters: float) -> None:
    """Renew what changes slowly, and look for a change. After one, `due` is above 0 until the model calls `fade`.

    The action's fit has `parameters`, and rests on `rows`.
    """
    tally = forgetting.tallies[action]
    variance = max(noise, tally[_VARIANCE])
    tally[_INVERSE_DEVIATION] = 1 / math.sqrt(variance) if variance > 0 and forgetting.rows > _FIRST_ROWS else 0.0
    tally[_RATE] = 1 / (rows + 4)

    _renew_persistence(forgetting)

    log_rows = math.log(tally[_ROWS] + _FIRST_ROWS)
    margin = -math.inf
    for test in range(v.LANES):
        evidence = forgetting.evidence[action, test]
        if evidence < 1:
            forgetting.origins[action, test] = tally[_ROWS]
        excess = evidence - forgetting.thresholds[test] - log_rows
        if excess > 0:  # while the evidence waits for late rewards, a lasting shift must not pass for a long visit
            forgetting.persistence = 0.0
        excess -= _IN_FLIGHT[test] * abs(forgetting.imbalance)
        if excess > margin:
            margin = excess
            forgetting.age = tally[_ROWS] - forgetting.origins[action, test]
    tally[_REVIEW_AT] = tally[_ROWS] + (2 if tally[_ROWS] < _FIRST_ROWS or margin > -_NEAR else _REVIEW_GAP)
    if margin > 0:
        forgetting.suspect_rows = tally[_ROWS]
        forgetting.fitted_rows = rows
        forgetting.parameters = parameters
        call(forgetting.declare)


def _declare_change(forgetting: Forgetting) -> None:
    stretch = forgetting.rows - forgetting.start
    kept_rows = tuning.KEPT_AFTER_CHANGE * forgetting.age + forgetting.parameters / 2
    half_life = min(tuning.HALF_LIFE_AFTER_CHANGE * stretch, forgetting.half_life)
    forgetting.due += math.log2(max(forgetting.fitted_rows / kept_rows, 2.0))
    forgetting.half_life = max(half_life, forgetting.parameters * len(forgetting.tallies))
    forgetting.lasted = stretch * forgetting.age / forgetting.suspect_rows
    forgetting.faded_at = forgetting.rows
    forgetting.start = forgetting.rows
    forgetting.changes += 1
    odds = max(tuning.CHANGE_ODDS / (forgetting.changes + 1) ** 2, tuning.LEAST_CHANGE_ODDS)
    forgetting.thresholds[:] = math.log(odds)
    for table in (forgetting.tallies, forgetting.evidence, forgetting.origins):
        table[:] = 0.0
