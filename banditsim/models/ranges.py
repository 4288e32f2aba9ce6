"""The range of each number in the rows learnt, and the values that lie too far outside it to be believed.

In least squares one such value, a timestamp among ages for instance, outweighs all other rows for good. A value is far
if it lies more than `tuning.FAR_RANGES` times the range beyond either end. A number's first values cannot be judged
when they come, so they are kept, and judged together once there are enough.
"""

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.data.encoding import Encoder
from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, struct

RANGE_IN_DEVIATIONS = 6  # a rare or heavy-tailed number is scaled by its range, or it would escape the penalty
SAMPLE = 16  # first values, not counting one that repeats the one before
_TRIMMED = 2  # of those at each end, to find a range that far ones have no part in
_FAR_HALF_LIFE = 50  # rows
_COMMON = 12.0  # far values, so faded, that show the range to have moved: a run of 13, or one row in six


@struct
class Ranges(Struct):
    """Every array has an entry for each feature. A category counts as a number whose range is settled and infinite."""

    anchor: Floats  # the encoder's own: a number's first value, unless its column was cleared
    low: Floats
    high: Floats
    sample: Matrix
    sampled: Integers
    usual: Floats  # until the sample is full, the value that most rows have, if there is one, by a majority vote
    votes: Integers
    margins: Floats  # in ranges: how far beyond one a value is believed
    last_far: Floats
    far: Floats  # how many far values there have been lately
    far_at: Integers  # the row of the last one
    spoilt: Integers  # 1 where a far value was learnt before it could be judged. The model must clear that column
    any_spoilt: int
    cleared: int  # how many columns have been


def new_ranges(encoder: Encoder, *, unbounded: bool = False) -> Ranges:
    """With `unbounded`, every value is believed and nothing is anchored."""
    count = len(encoder.levels)
    infinite = (encoder.levels >= 0) | unbounded
    return Ranges(
        anchor=encoder.anchor,
        low=np.where(infinite, -np.inf, 0.0),
        high=np.where(infinite, np.inf, 0.0),
        sample=np.zeros((count, SAMPLE)),
        sampled=np.where(infinite, SAMPLE, 0).astype(np.int64),
        usual=np.zeros(count),
        votes=np.zeros(count, dtype=np.int64),
        margins=np.full(count, tuning.FAR_RANGES),
        last_far=np.zeros(count),
        far=np.zeros(count),
        far_at=np.zeros(count, dtype=np.int64),
        spoilt=np.zeros(count, dtype=np.int64),
    )


def take_over(ranges: Ranges, earlier: Ranges) -> None:
    """Copy in the ranges of the first features."""
    for name, array in earlier.fields():
        if isinstance(array, np.ndarray):
            getattr(ranges, name)[: len(array)] = array
    ranges.cleared = earlier.cleared


def far_cells(ranges: Ranges, row: Floats) -> NDArray[np.bool_]:
    margin = ranges.margins * (ranges.high - ranges.low)
    return (ranges.sampled >= SAMPLE) & ((row < ranges.low - margin) | (row > ranges.high + margin))


def check_ranges(ranges: Ranges) -> None:
    if (ranges.sampled < 0).any():
        raise ValueError("its ranges do not fit its features")


def take_spoilt(ranges: Ranges) -> Integers:
    """The features whose columns must be cleared. Each is now anchored at its usual value, or else its median."""
    features = np.flatnonzero(ranges.spoilt)
    anchors = np.where(ranges.votes > 1, ranges.usual, ranges.sample[:, SAMPLE // 2]).clip(ranges.low, ranges.high)
    ranges.anchor[features] = anchors[features]
    ranges.spoilt[:] = 0
    ranges.any_spoilt = 0
    ranges.cleared += len(features)
    return features


@inner(forceinline=True)
def _is_far(cell: float, low: float, high: float, ranges: float) -> bool:
    margin = ranges * (high - low)
    return cell < low - margin or cell > high + margin


@inner()
def _judge_sample(ranges: Ranges, feature: int) -> None:
    sample = ranges.sample
    for stop in range(1, SAMPLE):
        cell = sample[feature, stop]
        place = stop
        while place > 0 and sample[feature, place - 1] > cell:
            sample[feature, place] = sample[feature, place - 1]
            place -= 1
        sample[feature, place] = cell
    low = sample[feature, _TRIMMED]
    high = sample[feature, SAMPLE - 1 - _TRIMMED]
    margin = tuning.FIRST_FAR_RANGES
    if _is_far(ranges.low[feature], low, high, margin) or _is_far(ranges.high[feature], low, high, margin):
        ranges.low[feature] = low
        ranges.high[feature] = high
        ranges.spoilt[feature] = 1
        ranges.any_spoilt = 1


@inner()
def _admit_value(ranges: Ranges, feature: int, cell: float, rows: int) -> bool:
    sampled = ranges.sampled[feature]
    if sampled == 0:
        ranges.anchor[feature] = cell
        ranges.low[feature] = cell
        ranges.high[feature] = cell
    elif sampled >= SAMPLE and _is_far(cell, ranges.low[feature], ranges.high[feature], ranges.margins[feature]):
        if ranges.far[feature] > 0 and cell != ranges.last_far[feature]:  # a long tail, and not one code for 'unknown'
            ranges.margins[feature] = min(2 * ranges.margins[feature], tuning.MOST_FAR_RANGES)
        ranges.last_far[feature] = cell
        ranges.far[feature] = 1 + ranges.far[feature] * 0.5 ** ((rows - ranges.far_at[feature]) / _FAR_HALF_LIFE)
        ranges.far_at[feature] = rows
        if ranges.far[feature] < _COMMON:
            return False
    ranges.low[feature] = min(ranges.low[feature], cell)
    ranges.high[feature] = max(ranges.high[feature], cell)
    if sampled < SAMPLE:
        if ranges.votes[feature] == 0:
            ranges.usual[feature] = cell
        ranges.votes[feature] += 1 if cell == ranges.usual[feature] else -1
    if sampled == 0 or (sampled < SAMPLE and cell != ranges.sample[feature, sampled - 1]):
        ranges.sample[feature, sampled] = cell
        ranges.sampled[feature] += 1
        if sampled + 1 == SAMPLE:
            _judge_sample(ranges, feature)
    return True


@inner(forceinline=True)
def admit(ranges: Ranges, table: Matrix, row: int, rows: int) -> bool:
    """Widen the ranges to a row's values, but for far ones, and say whether it had none. `rows` were learnt before."""
    believed = True
    for feature in range(len(ranges.low)):
        cell = table[row, feature]
        is_new = ranges.sampled[feature] < SAMPLE or cell < ranges.low[feature] or cell > ranges.high[feature]
        if is_new and cell == cell:
            believed &= _admit_value(ranges, feature, cell, rows)
    return believed
