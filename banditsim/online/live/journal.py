"""The journal's file: a checkpoint, then a line for each call since. A line is a checksum and a JSON value."""

import base64
import io
import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from banditsim.errors import StorageError
from banditsim.migration.journals import after_head
from banditsim.online.interrupts import to_the_end
from banditsim.outputs import atomic, make_folder
from banditsim.storage import WriterLock, check_version

VERSION = 3
COMPACT_BYTES = 4_000_000  # of calls, after which they are folded into a new checkpoint
_FORMAT = "banditsim journal"
_CHUNK_BYTES = 2**20

encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _line(text: bytes) -> bytes:
    return b"%08x %b\n" % (zlib.crc32(text), text)


class _CheckpointLines:
    """A file to write a checkpoint to, which becomes lines without ever being whole in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._waiting = bytearray()

    def write(self, data: bytes) -> int:
        self._waiting += data
        if len(self._waiting) >= _CHUNK_BYTES:
            self.flush()
        return len(data)

    def flush(self) -> None:
        if self._waiting and not self._file.closed:
            self._file.write(_line(b'"%b"' % base64.b64encode(self._waiting)))
            self._waiting.clear()


class Journal:
    """A line is with the operating system before `append` returns, and with `sync` it is on the disk.

    Creating one takes the writer's lock. Then `rewrite` starts the file, or `resume` goes on with it.
    """

    def __init__(self, path: str | Path, *, sync: bool) -> None:
        self.path = Path(path).resolve()
        self._sync = sync
        if self.path.is_dir():
            raise StorageError(f"A journal is a file, and {path} is a folder.")
        make_folder(self.path.parent)
        self.lock = WriterLock(path)
        self.size = self.compact_at = 0
        self.write_checkpoint: Callable[[IO[bytes]], None] | None = None  # for `compact`
        self._file: Any = None
        self._in_doubt = False  # whether the file may be longer than `size`, or may have been replaced
        self._was_changed = False  # by something else, after which no line of ours may go there
        self._rewritten: tuple[os.stat_result, int] | None = None

    def resume(self, size: int, checkpoint_size: int) -> None:
        """Go on after so many bytes. Any beyond were never acknowledged."""
        try:
            self._file = open(self.path, "ab", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._cannot_write(error) from error
        # A large checkpoint is rewritten less often, so that a call's share of that work stays constant.
        self.compact_at = checkpoint_size + max(COMPACT_BYTES, checkpoint_size // 2)
        self.size = size
        self._in_doubt = True

    def compact(self) -> None:
        """Fold the calls into a new checkpoint. If that cannot be done now, they still hold everything."""
        self.compact_at = self.size + COMPACT_BYTES // 4  # when to try again
        if self.write_checkpoint is not None:
            with suppress(StorageError):
                self.rewrite(self.write_checkpoint)

    def rewrite(self, write_checkpoint: Callable[[IO[bytes]], object], calls: Iterable[Any] = ()) -> None:
        """Replace the file, atomically, by one that holds a checkpoint and these calls since."""
        if self._file is not None:
            self.check()
        scratch_name = f".{self.path.name}.partial"  # always the same, so that kills leave no heap of them
        try:
            with atomic(self.path, scratch_name=scratch_name) as scratch, scratch.open("wb") as file:
                file.write(_line(encode({"format": _FORMAT, "version": VERSION}).encode()))
                lines = _CheckpointLines(file)
                write_checkpoint(lines)  # type: ignore[arg-type]
                lines.flush()
                file.writelines(_line(encode(events).encode()) for events in calls)
                self._in_doubt, self._rewritten = True, (os.fstat(file.fileno()), file.tell())
            self._settle_doubt()
        except BaseException:
            if self._file is not None:
                to_the_end(self.cut, None)
            raise

    def _settle_doubt(self) -> None:
        """Open the file that `rewrite` put in place, if it got so far, and cut off what no call was told of."""
        try:
            if self._rewritten is not None and os.path.samestat(self._rewritten[0], self.path.stat()):
                if self._file is not None:
                    self._file.close()
                self.resume(self._rewritten[1], self._rewritten[1])
            self._rewritten = None
            if os.fstat(self._file.fileno()).st_size > self.size and not self._was_changed:
                self._file.truncate(self.size)
        except OSError as error:
            raise self._cannot_write(error) from error
        self._in_doubt = False

    def append(self, text: bytes) -> None:
        """Add one call's JSON. If this fails, or the call does, `cut` must follow."""
        if self._in_doubt:
            self._settle_doubt()
        line = b"%08x %b\n" % (zlib.crc32(text), text)
        try:
            written = self._file.write(line)
            while written < len(line):
                written += self._file.write(line[written:])
            if self._sync:
                os.fsync(self._file.fileno())
        except OSError as error:
            raise self._cannot_write(error) from error
        self.size += written

    def cut(self, size: int | None) -> None:
        """Take back what was appended since the journal had this size. If the disk refuses, the next append tries."""
        self._in_doubt, self.size = True, self.size if size is None else size
        with suppress(StorageError, ValueError):  # the latter if the file is closed
            self._settle_doubt()

    def check(self) -> None:
        """Raise if the file is no longer the one that is being written, or something else has changed it."""
        self.lock.check()
        if self._in_doubt:
            self._settle_doubt()
        try:
            there = self.path.stat()
        except OSError as error:
            raise self._cannot_write(error) from error
        ours = os.fstat(self._file.fileno())
        self._was_changed |= ours.st_size != self.size
        if self._was_changed or not os.path.samestat(there, ours):
            raise StorageError(f"Cannot write the journal {self.path}: it was replaced or cut short while in use.")

    def flush_to_disk(self) -> None:
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            raise self._cannot_write(error) from error

    def _cannot_write(self, error: OSError) -> StorageError:
        return StorageError(f"Cannot write the journal {self.path}: {error.strerror or error}. Nothing was changed.")

    def close(self) -> None:
        self.write_checkpoint = None
        if self._file is not None:
            self._file.close()
        self.lock.release()


class JournalReader:
    """A last line without its end was never acknowledged, and is left out. Damage anywhere else is an error."""

    def __init__(self, path: str | Path, file: IO[bytes]) -> None:
        self.path = path
        self.size = 0
        self.line = 0
        self._values = self._read(file)
        head = next(self._values, None)
        if not isinstance(head, dict) or head.get("format") != _FORMAT:
            raise StorageError(f"{path} is not a journal.")
        check_version(path, "journal", head.get("version"), VERSION)
        self.version = head["version"]
        self._values = after_head(head, self._values)
        self.checkpoint = io.BytesIO()
        self.checkpoint_size = self.size
        while isinstance(value := next(self._values, None), str):
            self.checkpoint.write(base64.b64decode(value))
            self.checkpoint_size = self.size
        self._first_call = value

    def calls(self) -> Iterator[list[list[Any]]]:
        """The events of each call."""
        return itertools.chain([] if self._first_call is None else [self._first_call], self._values)

    def _read(self, file: IO[bytes]) -> Iterator[Any]:
        for self.line, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            try:
                text = line[9:-1]
                if line[:9] != b"%08x " % zlib.crc32(text):
                    raise ValueError("wrong checksum")
                value = json.loads(text)
            except ValueError as error:
                raise StorageError(
                    f"{self.path} is damaged at line {self.line:,}, or is not a journal: {error}."
                ) from error
            self.size += len(line)
            yield value
