"""Bytes to text, and text to a plain UTF-8 file for the parsers that need one."""

import gzip
import io
import math
import os
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TextIO, cast

from banditsim.errors import InputError

BLOCK = 1 << 20
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]  # in order of preference: nearly any bytes fit the last


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def encoding_of(file: IO[bytes], name: object) -> str:
    """Judged by the first megabyte that is more than ASCII, since a file's only accent may be on its last line."""
    sample = next((block for block in iter(partial(file.read, BLOCK), b"") if not block.isascii()), b"")
    if not sample:
        return "utf_8_sig"
    from charset_normalizer import from_bytes

    if b"\0" not in sample:  # a character of UTF-8 may span the end of the block
        sample += file.readline(BLOCK)
    matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    fitting = [encoding for match in matches for encoding in match.could_be_from_charset]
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
