"""An append-only file of events. Each line is a checksum and a JSON value; the first holds a checkpoint."""

import base64
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from banditsim.errors import InputError
from banditsim.outputs import atomic

VERSION = 1
_FORMAT = "banditsim journal"
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _line(event: Any) -> bytes:
    text = _encode(event).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _parse(line: bytes) -> Any:
    if line[:9] != b"%08x " % zlib.crc32(line[9:-1]):
        raise ValueError("wrong checksum")
    return json.loads(line[9:])


class Journal:
    """An event is with the operating system before `append` returns, and with `sync` it is on the disk."""

    def __init__(self, path: str | Path, size: int, *, sync: bool) -> None:
        self.path, self._size, self._sync, self._unwritten = path, size, sync, b""
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115
        self._file.truncate(size)

    @classmethod
    def create(cls, path: str | Path, checkpoint: bytes, *, sync: bool) -> "Journal":
        if os.path.exists(path):
            raise InputError(f"{path} already exists. Go on from it with Experiment.recover, or choose another name.")
        head = _line({"format": _FORMAT, "version": VERSION, "checkpoint": base64.b64encode(checkpoint).decode()})
        with atomic(path, overwrite=False) as scratch:
            scratch.write_bytes(head)
        return cls(path, len(head), sync=sync)

    def check_sole_writer(self) -> None:
        if self._file.seek(0, os.SEEK_END) != self._size:
            raise InputError(f"Another experiment has written to {self.path}. Only one may use a journal.")

    def append(self, events: list[Any]) -> None:
        """After a failure the events are kept, and go out before the next ones."""
        self._unwritten += b"".join(map(_line, events))
        try:
            written = 0
            while written < len(self._unwritten):
                written += self._file.write(self._unwritten[written:])
            if self._sync:
                os.fsync(self._file.fileno())
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(self._size)
                self._file.seek(self._size)
            raise InputError(f"Cannot write the journal {self.path}: {error.strerror}.") from error
        self._size, self._unwritten = self._size + written, b""

    def close(self) -> None:
        self._file.close()


class JournalReader:
    """A last line without its end was never acknowledged, and is left out. Damage anywhere else is an error."""

    def __init__(self, path: str | Path) -> None:
        self.path, self.size, self.line = path, 0, 0
        self.events = self._events()
        head = next(self.events, None)
        if not isinstance(head, dict) or head.get("format") != _FORMAT:
            raise InputError(f"{path} is not a journal.")
        if head["version"] > VERSION:
            raise InputError(f"{path} was written by a newer banditsim (journal version {head['version']}).")
        self.checkpoint = base64.b64decode(head["checkpoint"])

    def _events(self) -> Iterator[Any]:
        try:
            with open(self.path, "rb") as file:
                for self.line, line in enumerate(file, 1):
                    if line.endswith(b"\n"):
                        self.size += len(line)
                        yield _parse(line)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        except ValueError as error:
            raise InputError(f"{self.path} is damaged at line {self.line:,}, or is not a journal: {error}.") from error
