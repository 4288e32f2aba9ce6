"""Context as the columns of a linear model: an intercept, the numbers, and one indicator for each category."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.features import Context, Feature
from banditsim.errors import LimitError
from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, struct

ZERO_COLUMN = -1


@struct
class Encoder(Struct):
    """Where each feature's columns lie, and the row encoded last.

    An encoded row has one entry for each feature, after the intercept's, however many categories there are.
    """

    width: int
    start: Integers  # a feature's first column
    levels: Integers  # how many categories have a column, or -1 for a number
    spare: Integers  # the column for a missing cell or any other category; ZERO_COLUMN for none
    anchor: Floats  # subtracted from a number, so that a large offset costs no precision
    columns: Integers
    values: Floats


def new_encoder(
    features: Sequence[Feature], has_missing: Sequence[bool], most_categories: Any = limits.ENCODED_FEATURES
) -> Encoder:
    """Lay out columns. A number has a spare column only if it is `has_missing`: known to have missing cells.

    Only the first `most_categories` of a feature get a column. That is one number, or one for each feature.
    """
    start = []
    levels = []
    spare = []
    width = 1
    for feature, gaps, most in zip(features, has_missing, np.broadcast_to(most_categories, len(features)), strict=True):
        count = -1 if feature.categories is None else min(len(feature.categories), int(most))
        start.append(width)
        levels.append(count)
        width += abs(count)
        spare.append(width if gaps or count >= 0 else ZERO_COLUMN)
        width += spare[-1] != ZERO_COLUMN
    if width > limits.ENCODED_FEATURES:
        widest = features[int(np.argmax(levels))]
        advice = f" Column {widest.name!r} alone has {max(levels):,} categories." if max(levels) > 20 else ""
        hint = f"Use fewer context columns (--context), or group rare categories.{advice}"
        limits.check_limit("Encoded features", width, limits.ENCODED_FEATURES, hint)
    return Encoder(
        width=width,
        start=np.array(start, dtype=np.int64),
        levels=np.array(levels, dtype=np.int64),
        spare=np.array(spare, dtype=np.int64),
        anchor=np.zeros(len(features)),
        columns=np.zeros(len(features) + 1, dtype=np.int64),
        values=np.ones(len(features) + 1),
    )


def check_size(what: str, values: NDArray[np.float64], limit: float, names: Sequence[str] = ()) -> None:
    """Refuse numbers whose squares and cubes a model could not add up."""
    if values.size and max(np.fmax.reduce(values, axis=None), -np.fmin.reduce(values, axis=None)) > limit:
        place = tuple(np.argwhere(np.abs(values) > limit)[0])
        column = f", column {names[place[-1]]!r}" if names else ""
        raise LimitError(
            f"{what} holds {values[place]:g} in row {place[0] + 1:,}{column}, past the limit of {limit:g}. "
            "If that stands for a missing value, leave the cell empty; otherwise use larger units."
        )


def columns_with_missing(context: Context) -> tuple[bool, ...]:
    return tuple(map(bool, np.isnan(context.values).sum(axis=0)))


def numeric_columns(encoder: Encoder) -> NDArray[np.int64]:
    return encoder.start[encoder.levels < 0]


def matching_columns(old: Encoder, new: Encoder) -> NDArray[np.int64]:
    """Where each column of `old` lies in `new`, which may have gained features, categories and spare columns."""
    places = np.zeros(old.width, dtype=np.int64)
    for index, (start, levels, spare) in enumerate(zip(old.start, np.abs(old.levels), old.spare, strict=True)):
        places[start : start + levels] = new.start[index] + np.arange(levels)
        if spare != ZERO_COLUMN:
            places[spare] = new.spare[index]
    return places


@inner(forceinline=True)
def encode(encoder: Encoder, rows: NDArray[np.float64], row: int) -> None:
    for index in range(len(encoder.start)):
        cell = rows[row, index]
        column = encoder.start[index]
        value = 1.0
        if encoder.levels[index] < 0 and cell == cell:
            value = cell - encoder.anchor[index]
        elif 0 <= cell < encoder.levels[index]:
            column += int(cell)
        elif encoder.spare[index] == ZERO_COLUMN:
            value = 0.0
        else:
            column = encoder.spare[index]
        encoder.columns[index + 1] = column
        encoder.values[index + 1] = value


@kernel()
def _spread(encoder: Encoder, rows: Matrix, out: Matrix) -> None:
    for row in range(len(rows)):
        encode(encoder, rows, row)
        for entry in range(1, len(encoder.columns)):
            out[row, encoder.columns[entry] - 1] = encoder.values[entry]


def one_hot(context: Context) -> NDArray[np.float64]:
    """A plain matrix for any regressor. A missing number becomes 0, with an indicator column beside it."""
    encoder = new_encoder(context.features, columns_with_missing(context))
    out = np.zeros((len(context), encoder.width - 1))
    _spread(encoder, context.values, out)
    return out
