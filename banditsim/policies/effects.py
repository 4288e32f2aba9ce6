"""Effects of ids and of categories that have no column: a count and a sum for each, in a hash table.

A row has two sides, the context and the action or candidate. Each side is a list of terms: a constant, the numbers, the
categories and perhaps an id. A pair of terms, one from each side, has an effect here if either of them is sparse, which
means that it has no column in the dense model. The effect is sum / (count + penalty), and its variance is the noise's
over (count + penalty). So a row costs the same however many categories there are.
"""

from typing import Any

import numpy as np

from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Floats, IntegerMatrix, Integers, Matrix, Struct, struct

CONSTANT, ITEM, FIRST_FEATURE = range(3)  # the sources of terms; feature f is FIRST_FEATURE + f
SOURCES = 4_096  # a term's key is its code times this, plus its source
ABSENT = -1
COUNT, SUM = range(2)


@struct
class Terms(Struct):
    """One side of the row in hand. The sparse terms come first."""

    keys: Integers
    values: Floats
    size: int
    sparse: int


def new_terms(features: int) -> Terms:
    room = FIRST_FEATURE + features
    return Terms(keys=np.zeros(room, dtype=np.int64), values=np.zeros(room))


@inner(forceinline=True)
def start_terms(terms: Terms, code: int) -> None:
    """Leave only the constant. Fixed actions each have their own, which `code` tells apart."""
    terms.keys[0] = code * SOURCES + CONSTANT
    terms.values[0] = 1.0
    terms.size = 1
    terms.sparse = 0


@inner()
def add_term(terms: Terms, source: int, code: int, value: float, sparse: bool) -> None:
    place = terms.size
    if sparse:
        terms.keys[place] = terms.keys[terms.sparse]
        terms.values[place] = terms.values[terms.sparse]
        place = terms.sparse
        terms.sparse += 1
    terms.keys[place] = code * SOURCES + source
    terms.values[place] = value
    terms.size += 1


@struct
class Effects(Struct):
    """Entries lie in order of first appearance, and `index` finds them by linear probing."""

    keys: IntegerMatrix  # [entry] = the key of the context's term, then that of the other side's
    totals: Matrix  # [entry] = its COUNT and SUM
    used: int
    index: Integers  # entries or ABSENT. Its length is a power of two, and at least twice the room for entries
    penalties: Matrix  # by the sources of the two terms
    weight: float  # of every count and sum, so that forgetting need not touch them


@inner(forceinline=True)
def place_in_index(effects: Effects, left: int, right: int) -> int:
    """Where the index has this pair of keys, or else where it would go."""
    mask = len(effects.index) - 1
    mixed = (left * 0x2545F4914F6CDD1D + right) * 0x5851F42D4C957F2D
    place = (mixed >> 32) & mask
    while True:
        entry = effects.index[place]
        if entry == ABSENT or (effects.keys[entry, 0] == left and effects.keys[entry, 1] == right):
            return place
        place = (place + 1) & mask


@kernel()
def _fill_index(effects: Effects) -> None:
    for entry in range(effects.used):
        effects.index[place_in_index(effects, effects.keys[entry, 0], effects.keys[entry, 1])] = entry


def set_entries(effects: Effects, keys: IntegerMatrix, totals: Matrix, spare: int) -> None:
    """Replace all entries, and leave room for at least `spare` more."""
    used = len(keys)
    room = 2 ** (used + spare).bit_length()
    effects.keys = np.zeros((room, 2), dtype=np.int64)
    effects.totals = np.zeros((room, 2))
    effects.index = np.full(2 * room, ABSENT, dtype=np.int64)
    effects.keys[:used] = keys
    effects.totals[:used] = totals
    effects.used = used
    if used:
        _fill_index(effects)


@inner(forceinline=True)
def penalty_of(effects: Effects, left: int, right: int) -> float:
    return effects.penalties[left & (SOURCES - 1), right & (SOURCES - 1)]


@inner(forceinline=True)
def partners(context: Terms, term: int, other: Terms) -> int:
    """How many of the other side's terms, from the first on, have an effect with this term of the context."""
    return other.size if term < context.sparse else other.sparse


@inner()
def add_up(effects: Effects, context: Terms, other: Terms) -> tuple[float, float]:
    """What the effects add to a row's mean, and the variance of that in units of the noise."""
    mean = 0.0
    variance = 0.0
    for term in range(context.size):
        left = context.keys[term]
        for partner in range(partners(context, term, other)):
            right = other.keys[partner]
            value = context.values[term] * other.values[partner]
            entry = effects.index[place_in_index(effects, left, right)]
            precision = penalty_of(effects, left, right)
            total = 0.0
            if entry != ABSENT:
                precision += effects.weight * effects.totals[entry, COUNT]
                total = effects.weight * effects.totals[entry, SUM]
            gain = value / precision
            mean += gain * total
            variance += gain * value
    return mean, variance


class FixedEffects:
    """The effects that a policy has: for each, a pair of keys and a value."""

    def __init__(self, keys: Any = (), values: Any = ()) -> None:
        self.values = np.array(values, dtype=np.float64)
        self.keys = np.array(keys, dtype=np.int64).reshape(-1, 2)
        if self.values.shape != (len(self.keys),) or not np.isfinite(self.values).all():
            raise ValueError("each effect needs two keys and a finite value")

    def table(self, features: int, other_features: int) -> Effects:
        """A table for `add_up`. Its entries have no count and a penalty of 1, so that each sum is the effect."""
        table = Effects(penalties=np.ones((FIRST_FEATURE + features, FIRST_FEATURE + other_features)), weight=1.0)
        set_entries(table, self.keys, np.column_stack([np.zeros(len(self.values)), self.values]), spare=0)
        return table

    def body(self) -> dict[str, Any]:
        return {"keys": self.keys.ravel().tolist(), "values": self.values.tolist()}
