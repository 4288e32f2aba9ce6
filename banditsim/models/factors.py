"""One side of the products in the linear model of candidates: its columns, their scales and their principal axes."""

from collections.abc import Sequence

import numpy as np

from banditsim import limits
from banditsim.data.encoding import matching_columns
from banditsim.data.features import Feature
from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, struct
from banditsim.models.ranges import RANGE_IN_DEVIATIONS, SAMPLE, Ranges, new_ranges, take_over
from banditsim.policies.sides import Side, new_side

BATCH = 256  # rows that wait, at most, before they are added to the sums together
PRECISION = 1e-10  # a variance below this share of the mean square is rounding error


@struct
class Factor(Struct):
    derived = ("point",)

    side: Side
    ranges: Ranges
    columns: Integers  # the encoded columns that have been other than 0, in the order that the sums have them
    axes: Matrix  # from the encoded columns to a 1 and the principal components
    waiting: Matrix  # encoded rows that are not in the sums yet
    point: Floats  # the row in hand, on the axes


def new_factor(features: Sequence[Feature], has_missing: Sequence[bool], earlier: Factor | None = None) -> Factor:
    """`earlier` is the factor as it stood with fewer features or categories."""
    side = new_side(features, has_missing)
    width = side.encoder.width
    ranges = new_ranges(side.encoder)
    side.low = ranges.low
    side.high = ranges.high
    factor = Factor(side=side, ranges=ranges, columns=np.zeros(1, dtype=np.int64), waiting=np.zeros((BATCH, width)))
    factor.axes = np.eye(width, 1)
    if earlier is not None:
        take_over(ranges, earlier.ranges)
        places = matching_columns(earlier.side.encoder, side.encoder)
        factor.columns = places[earlier.columns]
        factor.axes = np.zeros((width, earlier.axes.shape[1]))
        factor.axes[places] = earlier.axes
        factor.waiting[:, places] = earlier.waiting
        side.centre[: len(earlier.side.centre)] = earlier.side.centre
        side.inverse_scale[: len(earlier.side.centre)] = earlier.side.inverse_scale
    return factor


def take_waiting(factor: Factor, rows: int) -> Matrix:
    """The waiting rows, in the columns of the sums. Those gain any that the rows are the first to use."""
    waiting = factor.waiting[:rows]
    is_new = np.count_nonzero(waiting, axis=0) > 0
    is_new[factor.columns] = False
    factor.columns = np.append(factor.columns, np.flatnonzero(is_new))
    taken = waiting[:, factor.columns]
    waiting[:] = 0.0
    return taken


def renew_axes(factor: Factor, gram: Matrix) -> Matrix:
    """Standardise the columns that have varied, and find their principal axes. Returns the rows of `columns`."""
    side = factor.side
    squares = gram / gram[0, 0]
    centre = squares[0]
    covariance = squares - np.outer(centre, centre)
    varied = covariance.diagonal() > np.maximum(PRECISION * squares.diagonal(), limits.CONTEXT_SIZE**-2)

    numbers = np.flatnonzero(side.encoder.levels < 0)
    starts = side.encoder.start[numbers]
    centres, deviations = np.zeros((2, side.encoder.width))
    centres[factor.columns] = centre
    deviations[factor.columns[varied]] = np.sqrt(covariance.diagonal()[varied])
    reach = (side.high[numbers] - side.low[numbers]) / RANGE_IN_DEVIATIONS
    inverse_scales = np.ones(side.encoder.width)
    inverse_scales[starts] = 1 / np.where(deviations[starts] > 0, np.maximum(deviations[starts], reach), np.inf)
    side.centre[numbers] = centres[starts]
    is_settled = factor.ranges.sampled[numbers] >= SAMPLE  # an effect's sums cannot be moved to another scale
    side.inverse_scale[numbers] = 1 / np.where(is_settled & (deviations[starts] > 0), deviations[starts], np.inf)

    scaling = inverse_scales[factor.columns[varied]]
    vectors = np.linalg.eigh(covariance[varied][:, varied] * scaling * scaling[:, None]).eigenvectors
    axes = np.zeros((len(gram), 1 + len(vectors)))
    axes[varied, 1:] = scaling[:, None] * vectors
    axes[0] = -centre @ axes
    axes[0, 0] = 1.0
    factor.axes = np.zeros((side.encoder.width, axes.shape[1]))
    factor.axes[factor.columns] = axes
    return axes


def on_axes(table: Matrix, left: Matrix, right: Matrix) -> Matrix:
    """Each row of a table, which is a flattened matrix M, as left' M right."""
    halfway = table.reshape(-1, len(right)) @ right
    return (left.T @ halfway.reshape(len(table), len(left), -1)).reshape(len(table), -1)


@inner()
def hold_row(factor: Factor, row: int) -> None:
    encoder = factor.side.encoder
    for entry in range(len(encoder.columns)):
        factor.waiting[row, encoder.columns[entry]] = encoder.values[entry]
