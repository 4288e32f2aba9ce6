"""Bytes to text, and text to a plain UTF-8 file for the parsers that need one."""

import gzip
import io
import itertools
import math
import os
import re
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

from banditsim.errors import InputError

BLOCK = 1 << 20
_ENCODINGS = [
    "utf_8",
    "utf_32",
    "utf_16",
    "cp1252",
]  # the first that fits wins: a few accents are too little to rank by
_MOST_MESS = 0.2  # the decoder's own default. Nearly any bytes fit Windows-1252, so its text must also look like text
_PAST_ASCII = re.compile(rb"[\x80-\xff][^\x00-\x1f,;|0-9]*")  # up to a digit: prices such as €12.50 read as a mess


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def _sample(file: IO[bytes]) -> bytes:
    """Cells that are more than ASCII, from all over the file: its only accent may be on the last line.

    The decoder's measures are shares of its sample, so each cell gets the same few plain words beside it, however
    narrow or wide the table is.
    """
    cells: list[bytes] = []
    while len(cells) < 2000 and (block := file.read(BLOCK)):
        if b"\0" in block:
            return block
        block += file.readline(BLOCK)
        for match in () if block.isascii() else itertools.islice(_PAST_ASCII.finditer(block), 20):
            start = re.split(rb"\W", block[max(0, match.start() - 12) : match.start()])[-1]
            cells.append(start + match[0] + b" and so on\n")
    return b"".join(cells)


def encoding_of(file: IO[bytes], name: object) -> str:
    if not (sample := _sample(file)):
        return "utf_8_sig"
    from charset_normalizer import from_bytes

    matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    fitting = [
        encoding
        for match in matches
        for encoding in match.could_be_from_charset
        if encoding != "cp1252" or match.chaos < _MOST_MESS
    ]
    if not fitting:
        raise InputError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252, or mixes them. Save it again as UTF-8.")
    return min(fitting, key=_ENCODINGS.index).replace("utf_8", "utf_8_sig")


@contextmanager
def open_text(path: Path, name: str) -> Iterator[TextIO]:
    """The file as text, whatever its compression, encoding and line ends."""
    try:
        with cast(IO[bytes], gzip.open(path) if is_gzip(path) else path.open("rb")) as file:
            encoding = encoding_of(file, name)
            file.seek(0)
            yield io.TextIOWrapper(file, encoding)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is cut short or damaged: {error}.") from error
    except UnicodeError as error:
        raise InputError(f"{name} is cut short or mixes encodings ({error}). Save it again as UTF-8.") from error


def blocks(text: TextIO) -> Iterator[str]:
    """Whole lines, about a megabyte at a time."""
    while block := text.read(BLOCK):
        yield block + text.readline()


class ScratchFile:
    """A temporary file that lasts as long as this object."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        handle, name = tempfile.mkstemp(prefix="banditsim-")
        self.path = Path(name)
        weakref.finalize(self, _remove, self.path, os.getpid())
        with os.fdopen(handle, "wb") as file:
            file.writelines(pieces)


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # not a forked worker
        path.unlink(missing_ok=True)
