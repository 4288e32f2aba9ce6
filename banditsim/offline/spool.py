"""Weighted rewards set aside while a log is read in pieces, so that the solver's passes need not read it again."""

import tempfile
import weakref
from collections.abc import Iterator

import numpy as np

from banditsim.errors import InputError
from banditsim.offline.sample import Block, Sample

_BYTES_IN_MEMORY = 200_000_000


class Spool:
    """The first rows stay in memory, and the rest go to a temporary file that disappears with this object."""

    def __init__(self, share_of_memory: float = 1.0) -> None:
        self._file = tempfile.SpooledTemporaryFile(int(_BYTES_IN_MEMORY * share_of_memory))  # noqa: SIM115
        self._lengths: list[int] = []
        weakref.finalize(self, self._file.close)

    def append(self, block: Block) -> None:
        try:
            for column in block:
                self._file.write(np.ascontiguousarray(column).data)
        except OSError as error:
            raise InputError(
                f"Cannot set the log's matching rows aside in {tempfile.gettempdir()}: {error.strerror}. "
                "Point TMPDIR at a folder with 16 bytes free for each row."
            ) from error
        self._lengths.append(len(block[0]))

    def _blocks(self) -> Iterator[Block]:
        position = 0
        for length in self._lengths:
            both = np.empty((2, length))
            self._file.seek(position)  # another pass may have moved it
            position += self._file.readinto(both.data)
            yield both[0], both[1]

    def sample(self) -> Sample:
        return Sample(self._blocks)
