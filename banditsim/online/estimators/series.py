"""Running sums of weighted scores, and what is known of the outcomes behind them."""

import math

import numpy as np

from banditsim import tuning
from banditsim.jit.compile import inner
from banditsim.jit.structs import Cube, Matrix, Struct, struct

# Scores y are measured from the first one, so that an offset costs no precision. H is the variance that the importance
# weights give to a residual of variance 1.
W, WW, WY, WWY, WWYY, WWWYYY, WWH, COUNT, ORIGIN = range(9)
_BEFORE_UNITS, _EXCESS, _UNIT_ROWS, _UNIT_SKEW, _NEXT_REFRESH = range(9, 14)
_REFRESH_GROWTH = 1 + 1 / 16


@struct
class Series(Struct):
    """Several weighted means. With units, each also has its weight and total in each group of units."""

    sums: Matrix
    groups: Cube


def new_series(count: int, groups: int) -> Series:
    return Series(sums=np.zeros((count, _NEXT_REFRESH + 1)), groups=np.zeros((count, groups, 2)))


@inner(forceinline=True)
def _scatter(sums: Matrix, index: int) -> float:
    shift = sums[index, WY] / sums[index, W]
    return max(sums[index, WWYY] - shift * (2 * sums[index, WWY] - shift * sums[index, WW]), 0.0)


@inner()
def _add_to_group(series: Series, index: int, group: int, weight: float, total: float) -> None:
    """Keep the design effect: the variance of the groups' totals over that of single rows (Wolter's random groups)."""
    sums, groups = series.sums, series.groups[index]
    if sums[index, _NEXT_REFRESH] == 0 and sums[index, COUNT] > 1:
        sums[index, _BEFORE_UNITS] = _scatter(sums, index)
    groups[group, 0] += weight
    groups[group, 1] += total
    if sums[index, COUNT] < sums[index, _NEXT_REFRESH]:
        return
    shift, squares, cubes = sums[index, WY] / sums[index, W], sums[index, _BEFORE_UNITS], 0.0
    sizes = 0.0
    for other in range(len(groups)):
        deviation = groups[other, 1] - shift * groups[other, 0]
        squares, cubes = squares + deviation * deviation, cubes + deviation * deviation * deviation
        sizes += groups[other, 0] * groups[other, 0]
    rows, scatter = sums[index, W] ** 2 / sizes, _scatter(sums, index)
    effect = squares * rows / (rows - 1) / scatter if scatter > 0 and rows > 1 else 1.0
    sums[index, _EXCESS], sums[index, _UNIT_ROWS] = max(effect - 1, 0.0) / sums[index, COUNT], rows
    sums[index, _UNIT_SKEW] = cubes / (squares * math.sqrt(squares)) if squares > 0 else 0.0
    sums[index, _NEXT_REFRESH] = sums[index, COUNT] * _REFRESH_GROWTH


@inner(forceinline=True)
def add(series: Series, index: int, weight: float, score: float, heaviness: float, group: int) -> None:
    sums, at = series.sums, np.uint64(index)
    if sums[at, COUNT] == 0:
        sums[at, ORIGIN] = score
    total = weight * (score - sums[at, ORIGIN])
    sums[at, W] += weight
    sums[at, WW] += weight * weight
    sums[at, WY] += total
    sums[at, WWY] += weight * total
    sums[at, WWYY] += total * total
    sums[at, WWWYYY] += total * total * total
    sums[at, WWH] += weight * weight * heaviness
    sums[at, COUNT] += 1
    if group >= 0:
        _add_to_group(series, index, group, weight, total)


@inner()
def clear(series: Series, index: int) -> None:
    for column in range(series.sums.shape[1]):
        series.sums[index, column] = 0.0
    for group in range(series.groups.shape[1]):
        series.groups[index, group, 0], series.groups[index, group, 1] = 0.0, 0.0


@inner(forceinline=True)
def mean_of(series: Series, index: int) -> float:
    at = np.uint64(index)
    return series.sums[at, ORIGIN] + series.sums[at, WY] / series.sums[at, W]


@inner(forceinline=True)
def design_effect(series: Series, index: int) -> float:
    """How many times larger the variance is because units return. It is taken to grow until it is next measured."""
    return 1 + series.sums[index, _EXCESS] * series.sums[index, COUNT]


@inner(forceinline=True)
def has_enough_units(series: Series, index: int) -> bool:
    """The design effect of a few units is unknown, and reads as 1."""
    return not 0 < series.sums[index, _UNIT_ROWS] < tuning.LEAST_UNITS


@inner()
def moments_of(series: Series, index: int, residual_variance: float) -> tuple[float, float, float]:
    """The variance and skewness of a series' mean, and its degrees of freedom.

    Until the rare, heavily weighted rows have come, scores look far steadier than they are. So the variance is never
    below what the weights imply for residuals of this variance.
    """
    sums = series.sums
    weight, square = sums[index, W], sums[index, WW]
    if sums[index, COUNT] < 2:
        return math.nan, 0.0, 0.0
    scatter, shift = max(_scatter(sums, index), sums[index, WWH] * residual_variance), sums[index, WY] / weight
    lower_terms = 3 * sums[index, WWYY] - shift * (3 * sums[index, WWY] - shift * square)
    cubes = sums[index, WWWYYY] - shift * lower_terms * square / weight  # exact where the weights are equal
    skewness, rows = cubes / (scatter * math.sqrt(scatter)) if scatter > 0 else 0.0, weight * weight / square
    if sums[index, _UNIT_ROWS] > 0:
        skewness, rows = sums[index, _UNIT_SKEW], min(rows, sums[index, _UNIT_ROWS])
    variance = scatter * design_effect(series, index) / (weight * weight - square)
    return variance if rows > 1 else math.nan, min(max(skewness, -1.0), 1.0), rows - 1


@struct
class Outcomes(Struct):
    """The range and shape of all outcomes so far, and their spread about the model."""

    count: float
    origin: float
    total: float
    squares: float
    cubes: float
    lowest: float
    highest: float
    events: float  # outcomes other than 0
    unlike_clicks: int  # some outcome was not 0, 1 or -1
    residuals: float  # their count
    residual_squares: float  # each times its place, so that those of the untrained model fade


def new_outcomes() -> Outcomes:
    return Outcomes(lowest=math.inf, highest=-math.inf)


@inner(forceinline=True)
def note_outcome(outcomes: Outcomes, outcome: float, shift: float) -> None:
    """`shift` moves the outcome for the moments alone."""
    if outcomes.count == 0:
        outcomes.origin = outcome
    change = outcome + shift - outcomes.origin
    outcomes.count += 1
    outcomes.total += change
    outcomes.squares += change * change
    outcomes.cubes += change * change * change
    outcomes.lowest, outcomes.highest = min(outcomes.lowest, outcome), max(outcomes.highest, outcome)
    outcomes.events += outcome != 0
    outcomes.unlike_clicks |= (outcome != 0) & (abs(outcome) != 1)


@inner(forceinline=True)
def note_residual(outcomes: Outcomes, residual: float) -> None:
    outcomes.residuals += 1
    outcomes.residual_squares += residual * residual * outcomes.residuals


@inner(forceinline=True)
def residual_variance(outcomes: Outcomes) -> float:
    """It starts from the outcomes' own variance, as if the first residuals had that."""
    start, mean = tuning.LEAST_EVENTS**2 / 2, outcomes.total / outcomes.count
    variance = max(outcomes.squares / outcomes.count - mean * mean, 0.0)
    return (outcomes.residual_squares + start * variance) / (outcomes.residuals * (outcomes.residuals + 1) / 2 + start)


@inner(forceinline=True)
def within_range(outcomes: Outcomes, mean: float) -> float:
    """An outlying context throws a modelled mean far past any outcome, and that only adds variance."""
    return min(max(mean, outcomes.lowest), outcomes.highest) if outcomes.count > 0 and mean == mean else 0.0


@inner(forceinline=True)
def known_range(outcomes: Outcomes, low: float, high: float) -> tuple[float, float]:
    """The declared range, or else 0 on the side that outcomes of one sign never cross, and 1 too for clicks."""
    size = math.inf if outcomes.unlike_clicks else 1.0
    if outcomes.events < tuning.LEAST_EVENTS and (outcomes.unlike_clicks or outcomes.events == outcomes.count):
        return low, high
    if outcomes.lowest >= 0 and outcomes.highest > 0:
        return (0.0 if low == -math.inf else low), (size if high == math.inf else high)
    if outcomes.highest <= 0 and outcomes.lowest < 0:
        return (-size if low == -math.inf else low), (0.0 if high == math.inf else high)
    return low, high


@inner()
def outcome_moments(outcomes: Outcomes) -> tuple[float, float, float]:
    """The mean, standard deviation and skewness of one outcome."""
    mean, square = outcomes.total / outcomes.count, outcomes.squares / outcomes.count
    deviation = math.sqrt(max(square - mean * mean, 0.0))
    third = outcomes.cubes / outcomes.count - mean * (3 * square - 2 * mean * mean)
    return outcomes.origin + mean, deviation, third / deviation**3 if deviation > 0 else math.nan


@inner(forceinline=True)
def is_light(outcomes: Outcomes, skewness: float, sign: float) -> bool:
    """The tail test: whether the mean of all outcomes, which have this skewness, is nearly normal on one side."""
    return sign * skewness < tuning.LIGHT_TAIL * math.sqrt(outcomes.count) and outcomes.events >= tuning.LEAST_EVENTS


@inner(forceinline=True)
def effective_rows(series: Series, index: int) -> float:
    """How many outcomes of equal weight a series of importance-weighted scores is worth."""
    sums = series.sums
    return sums[index, W] ** 2 / (sums[index, WW] + sums[index, WWH]) / design_effect(series, index)


@inner()
def value_moments(series: Series, index: int, outcomes: Outcomes, scale: float) -> tuple[float, float, float, float]:
    """`moments_of` a mean of outcomes, and one outcome's skewness. `scale` is 0 if the scores have no residuals.

    A short or thinly weighted series can miss the rare large outcomes, so it is at least as skewed as they imply.
    """
    variance, skewness, df = moments_of(series, index, scale * residual_variance(outcomes))
    shape = outcome_moments(outcomes)[2]
    implied = min(max(shape / math.sqrt(effective_rows(series, index)), -1.0), 1.0)
    implied += tuning.UNSEEN_TAIL * shape * abs(shape) / outcomes.count
    return variance, implied if abs(implied) > abs(skewness) else skewness, df, shape


@inner()
def has_known_tails(outcomes: Outcomes, low: float, high: float) -> bool:
    """Whether each side has a limit or passes the tail test."""
    (low, high), shape = known_range(outcomes, low, high), outcome_moments(outcomes)[2]
    return (low > -math.inf or is_light(outcomes, shape, -1.0)) and (high < math.inf or is_light(outcomes, shape, 1.0))
