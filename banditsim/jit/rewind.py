"""Putting structs back as they were, in about a microsecond."""

import ctypes
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.calls import call_with
from banditsim.jit.compile import kernel
from banditsim.jit.structs import Struct

_MEMMOVE = ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0


@kernel()
def _copy_spans(memmove: int, spans: NDArray[np.int64]) -> None:
    for span in range(len(spans)):
        call_with(memmove, (spans[span, 0], spans[span, 1], spans[span, 2]))


class Rewind:
    """Call it to restore all numbers and arrays but those named in `skip`. No array may be replaced meanwhile."""

    def __init__(self, structs: Sequence[Struct], skip: Collection[str]) -> None:
        live, waiting = {}, list(structs)
        while waiting:
            owner = waiting.pop()
            if id(owner) not in live:
                live[id(owner)] = owner.raw()
                waiting += [value for value in vars(owner).values() if isinstance(value, Struct)]
                arrays = (value for name, value in owner.fields() if isinstance(value, np.ndarray) and name not in skip)
                live |= {id(array): array for array in arrays if array.size}
        self._pairs = [(array, array.copy()) for array in live.values()]
        self._spans = np.array([(now.ctypes.data, then.ctypes.data, now.nbytes) for now, then in self._pairs], np.int64)

    def __call__(self) -> None:
        _copy_spans(_MEMMOVE, self._spans)
