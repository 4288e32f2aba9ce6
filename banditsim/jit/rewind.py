"""Putting structs back as they were, in about a microsecond."""

import ctypes
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.calls import call_with
from banditsim.jit.compile import kernel
from banditsim.jit.structs import IntegerMatrix, Struct

_MEMMOVE = ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
_TARGET, _SOURCE, _BYTES = range(3)


@kernel()
def _copy_spans(memmove: int, spans: IntegerMatrix) -> None:
    for span in range(len(spans)):
        call_with(memmove, (spans[span, _TARGET], spans[span, _SOURCE], spans[span, _BYTES]))


def _memory_of(structs: Sequence[Struct], skip: Collection[str]) -> list[NDArray[Any]]:
    """The bytes of these structs and of all that they reach, and their arrays. Each is listed once."""
    found: dict[int, NDArray[Any]] = {}
    waiting = list(structs)
    while waiting:
        owner = waiting.pop()
        if id(owner) in found:
            continue
        found[id(owner)] = owner.raw()
        for name, value in vars(owner).items():
            if isinstance(value, Struct):
                waiting.append(value)
            elif isinstance(value, np.ndarray) and value.size and name not in skip:
                found[id(value)] = value
    return list(found.values())


class Rewind:
    """Call it to restore all numbers and arrays but those named in `skip`. No array may be replaced meanwhile."""

    def __init__(self, structs: Sequence[Struct], skip: Collection[str]) -> None:
        self._pairs = [(array, array.copy()) for array in _memory_of(structs, skip)]
        spans = [(array.ctypes.data, saved.ctypes.data, array.nbytes) for array, saved in self._pairs]
        self._spans = np.array(spans, np.int64)

    def __call__(self) -> None:
        _copy_spans(_MEMMOVE, self._spans)
