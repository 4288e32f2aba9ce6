"""Every figure that a tally gives, read into one row of numbers."""

import numpy as np

from banditsim.jit.compile import kernel
from banditsim.jit.structs import Integers, Matrix
from banditsim.online.estimators import sequences
from banditsim.online.estimators.dream import (
    CURRENT,
    DREAM,
    GAIN,
    OBSERVED,
    SUPPORT,
    Decisions,
    Tally,
    add_score,
    interval_of,
    mean_of,
    recent_headroom,
)
from banditsim.online.estimators.sequences import Sequence

INTERVALS = ("dream", "current", "reward", "ipw", "direct", "gain")  # in the order of their lanes
FIGURES = (
    *(f"{name}{part}" for name in INTERVALS for part in ("", "_se", "_lower", "_upper")),
    *("sequence_lower", "sequence_upper", "ceiling", "gain_sequence_lower", "support", "supported"),
)
COLUMN = {name: index for index, name in enumerate(FIGURES)}


def new_readings(rows: int) -> Matrix:
    return np.full((rows, len(FIGURES)), np.nan)


@kernel()
def read(sequence: Sequence, tally: Tally, out: Matrix, row: int, unscored: float) -> None:
    """`unscored` is the share of the model's rewards that wait in the backlog: today's policy has learnt from them."""
    if tally.count == 0:
        return
    # A monitor picks the moment at which the scores have strayed furthest, and only a sequence's radius holds there.
    z = sequences.anytime_z(sequence, tally, DREAM) if tally.count == tally.stopped_on else tally.z
    for series in range(GAIN + 1):
        at = 4 * series
        gain = unscored * recent_headroom(tally) if series == CURRENT else 0.0
        out[row, at], out[row, at + 1], out[row, at + 2], out[row, at + 3] = interval_of(tally, series, z, gain)
    at = 4 * (GAIN + 1)
    out[row, at] = sequences.value_bound(sequence, tally, -1.0)
    out[row, at + 1] = sequences.value_bound(sequence, tally, 1.0)
    if tally.count == tally.stopped_on:  # `dream` then shows the very bounds that the monitors saw
        out[row, 4 * DREAM + 2], out[row, 4 * DREAM + 3] = out[row, at], out[row, at + 1]
    out[row, at + 2] = sequences.ceiling(sequence, tally)
    out[row, at + 3] = sequences.gain_bound(sequence, tally)
    out[row, at + 4] = mean_of(tally, SUPPORT)
    out[row, at + 5] = sequences.is_supported(tally)


@kernel()
def retrace(sequence: Sequence, tally: Tally, decisions: Decisions, skip: int, looks: Integers, out: Matrix) -> None:
    """Score these decisions again, but for the first `skip`, and take a reading after each one listed in `looks`."""
    look = 0
    for index in range(len(decisions)):
        if index >= skip and decisions[index].status == OBSERVED:
            add_score(tally, decisions[index], 0.0)
        if look < len(looks) and looks[look] == index:
            read(sequence, tally, out, look, 0.0)
            look += 1
