"""Reading one side of a row, the context or a candidate, for the linear model of candidates and for its policy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from banditsim.data.encoding import ZERO_COLUMN, Encoder, encode, new_encoder
from banditsim.data.features import Feature
from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Matrix, Struct, struct
from banditsim.policies.effects import FIRST_FEATURE, Terms, add_term, new_terms, start_terms

DENSE_CATEGORIES = 8  # of each feature. Every column multiplies those of the other side, so they are few
_MOST_DEVIATIONS = 4.0


@struct
class Side(Struct):
    """All that is not `derived` has an entry for each feature."""

    derived = ("encoder", "terms", "cells")

    encoder: Encoder
    terms: Terms
    cells: Matrix  # the row in hand
    low: Floats  # a number counts up to one range beyond the range learnt, so that an absurd one does not decide
    high: Floats
    centre: Floats  # for the terms, and measured from the encoder's anchor
    inverse_scale: Floats


def new_side(features: Sequence[Feature], has_missing: Sequence[bool], most_categories: Any = DENSE_CATEGORIES) -> Side:
    count = len(features)
    return Side(
        encoder=new_encoder(features, has_missing, most_categories),
        terms=new_terms(count),
        cells=np.zeros((1, count)),
        low=np.zeros(count),
        high=np.zeros(count),
        centre=np.zeros(count),
        inverse_scale=np.zeros(count),
    )


def side_body(side: Side) -> dict[str, Any]:
    """A side as a policy file holds it. A category's range is not kept."""
    encoder = side.encoder
    numbers = {"anchor": encoder.anchor, **side.state()}
    return {
        "has_missing": (encoder.spare != ZERO_COLUMN).tolist(),
        "columns": encoder.levels.clip(0).tolist(),
        **{name: np.where(encoder.levels < 0, array, 0.0).tolist() for name, array in numbers.items()},
    }


def side_of_body(body: Mapping[str, Any], features: Sequence[Feature]) -> Side:
    lists = {name: np.array(cells, dtype=np.float64) for name, cells in body.items()}
    if any(cells.shape != (len(features),) or not np.isfinite(cells).all() for cells in lists.values()):
        raise ValueError("each list that describes the features needs a finite entry for each of them")
    side = new_side(features, lists["has_missing"].astype(bool).tolist(), lists["columns"].clip(0))
    side.encoder.anchor[:] = lists["anchor"]
    side.load_state(lists)
    return side


@inner()
def read_side(side: Side, table: Matrix, row: int) -> None:
    """Fill in the encoder's row and the terms. A missing cell, and a category with no code, has no term."""
    encoder = side.encoder
    terms = side.terms
    start_terms(terms, 0)
    for feature in range(len(encoder.levels)):
        cell = table[row, feature]
        levels = encoder.levels[feature]
        if levels < 0 and cell == cell:
            reach = side.high[feature] - side.low[feature]
            cell = min(max(cell, side.low[feature] - reach), side.high[feature] + reach)
            value = (cell - encoder.anchor[feature] - side.centre[feature]) * side.inverse_scale[feature]
            if value != 0:
                add_term(terms, FIRST_FEATURE + feature, 0, min(max(value, -_MOST_DEVIATIONS), _MOST_DEVIATIONS), False)
        elif cell >= 0:
            add_term(terms, FIRST_FEATURE + feature, int(cell), 1.0, cell >= levels)
        side.cells[0, feature] = cell
    encode(encoder, side.cells, 0)


@inner(fastmath={"contract"})
def multiply_row(encoder: Encoder, table: Matrix, out: Floats) -> None:
    """The encoded row times a table that has a row for each encoded column."""
    for place in range(len(out)):
        out[place] = table[0, place]
    for entry in range(1, len(encoder.columns)):
        value = encoder.values[entry]
        column = encoder.columns[entry]
        if value != 0:
            for place in range(len(out)):
                out[place] += value * table[column, place]
