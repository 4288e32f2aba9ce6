"""The counts of decisions at which a verdict may be given.

The schedule depends on the count alone, so a live experiment, a simulation and a monitored log stop at the same one.
Looks come after every 8 decisions at first, then whenever the count has grown by 1.6 to 3.1%, and at least every 4,096.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]

SHORTEST_GAP = 8
LONGEST_GAP = 4_096
_LOOKS_PER_DOUBLING = 32
_EVEN_FROM = LONGEST_GAP * _LOOKS_PER_DOUBLING


def _gap(count: int) -> int:
    power_of_two = 1 << max(count.bit_length() - 1, 0)
    return min(max(power_of_two // _LOOKS_PER_DOUBLING, SHORTEST_GAP), LONGEST_GAP)


def last_look(count: int) -> int:
    """The latest look at or before this count."""
    return count - count % _gap(count)


def next_look(count: int) -> int:
    """The first look after this count.

    >>> next_look(0), next_look(1_000), next_look(1_000_000)
    (8, 1008, 1003520)
    """
    return last_look(count) + _gap(count)


@functools.cache
def _early_looks() -> Counts:
    looks = [0]
    while looks[-1] < _EVEN_FROM:
        looks.append(next_look(looks[-1]))
    return np.array(looks)


def looks_between(after: int, until: int) -> Counts:
    """The looks past `after`, up to and including `until`."""
    early = _early_looks()
    early = early[early.searchsorted(after, "right") : early.searchsorted(until, "right")]
    if until <= _EVEN_FROM:
        return early
    return np.append(early, np.arange(next_look(max(after, _EVEN_FROM)), until + 1, LONGEST_GAP))


def stretch_start(count: Any) -> Counts:
    """How many decisions lie before the latest stretch: its latest 20 to 25%, and at least 32. It is always a look.

    >>> stretch_start([20, 200, 2_000]).tolist()
    [0, 160, 1600]
    """
    count = np.asarray(count, dtype=np.int64)
    latest = np.maximum(np.minimum(count * 4 // 5, count - 32), 0)
    return latest - latest % _spacing_of_starts(latest)


def is_stretch_start(count: Counts) -> NDArray[np.bool_]:
    """Whether a stretch can start at each count."""
    return count % _spacing_of_starts(count) == 0


def _spacing_of_starts(count: Counts) -> Counts:
    power_of_two = np.int64(1) << np.maximum(np.frexp(count)[1] - 1, 0).astype(np.int64)
    return np.maximum(power_of_two // 16, SHORTEST_GAP)
