"""What every stored format shares: the container of a header and arrays, the version check, and the writer's lock."""

import json
import os
import weakref
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from banditsim.errors import InputError, StorageError

if TYPE_CHECKING:
    from filelock import BaseFileLock

Arrays = dict[str, NDArray[Any]]

LOCK_NAME = ".lock"  # of the file inside a locked folder; a folder that holds nothing else counts as empty


def check_version(name: str | Path, kind: str, version: object, newest_version: int) -> None:
    """Refuse a stored format's version that this banditsim does not know."""
    if type(version) is not int or version < 1:
        raise StorageError(f"{name} is damaged: its {kind} version is {version!r}.")
    if version > newest_version:
        raise StorageError(
            f"{name} was written by a newer banditsim ({kind} version {version}, and this one reads up to "
            f"{newest_version}). Upgrade banditsim."
        )


def write_container(
    file: IO[bytes], kind: str, version: int, header: Mapping[str, Any], arrays: Mapping[str, ArrayLike]
) -> None:
    """Write a zip that `numpy.load` opens: a JSON header and plain arrays, each with a checksum, and no pickle."""
    stamped = {**header, "format": f"banditsim {kind}", "version": version}
    text = json.dumps(stamped, default=lambda value: value.tolist()).encode()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in {"header": np.frombuffer(text, np.uint8), **arrays}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.asarray(array), allow_pickle=False)


def is_container(path: str | Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return "header.npy" in archive.namelist()
    return False


def _read_container(source: str | Path | IO[bytes]) -> tuple[dict[str, Any], Arrays]:
    with zipfile.ZipFile(source) as archive:
        arrays = {
            entry.removesuffix(".npy"): np.lib.format.read_array(archive.open(entry), allow_pickle=False)
            for entry in archive.namelist()
        }
        return json.loads(arrays.pop("header").tobytes()), arrays


@contextmanager
def open_container(
    source: str | Path | IO[bytes], name: str | Path, kind: str, newest_version: int
) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """A container's header, which has its "version", and its arrays.

    Put them to use inside the block: what fails there is blamed on the file, and an `InputError` gets the file's name.
    """
    try:
        header, arrays = _read_container(source)
        if (stored_kind := header["format"].removeprefix("banditsim ")) != kind:
            raise StorageError(f"Cannot open {name}. It is the checkpoint of a {stored_kind}, not of a {kind}.")
        check_version(name, "checkpoint", header["version"], newest_version)
        yield header, arrays
    except (StorageError, MemoryError):
        raise
    except InputError as error:
        raise type(error)(f"Cannot open {name}. {error}") from error
    except OSError as error:
        raise StorageError(f"Cannot read {name}: {error.strerror or error}.") from error
    except Exception as error:  # zip, numpy and JSON each have their own ways to fail on damaged bytes
        raise StorageError(f"{name} is damaged, or is not a checkpoint ({type(error).__name__}: {error}).") from error


class WriterLock:
    """The sole right to write to a folder or a file, taken at once or refused with a `StorageError`.

    The operating system holds it, so it goes with a killed process, and a copy of the lock's file locks nothing. A
    forked child does not inherit it. Readers need none. It lasts until `release`, the end of a `with` block, or until
    nothing refers to it.

    path: an existing folder, which gets the file `.lock`; or a file, existing or not, with `.NAME.lock` beside it.
    """

    def __init__(self, path: str | Path) -> None:
        from filelock import FileLock, Timeout

        self.path = Path(path)
        target = Path(path).resolve()
        self._file = target / LOCK_NAME if target.is_dir() else target.with_name(f".{target.name}{LOCK_NAME}")
        lock = FileLock(self._file, blocking=False, thread_local=False)
        try:
            lock.acquire()
            self._identity = self._file.stat()
        except Timeout:
            raise StorageError(
                f"{path} is in use: another experiment or command is writing to it. Stop that one, or choose another "
                "name."
            ) from None
        except OSError as error:
            raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error
        self._pid = os.getpid()
        self._finalizer = weakref.finalize(self, _let_go, lock, self._file, self._identity, self._pid)
        self._finalizer.atexit = False  # its owner may still write at exit, after which the system lets go

    def check(self) -> None:
        """Raise unless this process still holds the lock on what is at the path now."""
        if os.getpid() != self._pid:
            raise StorageError(
                f"{self.path} belongs to process {self._pid}, from which this one was forked. Only one process may "
                "write to it. To share an experiment among workers, use `banditsim serve`."
            )
        if not self._finalizer.alive or not _still_there(self._file, self._identity):
            raise StorageError(f"Cannot write {self.path}: it was closed, moved or removed while in use.")

    def release(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"WriterLock({str(self.path)!r})"


def _still_there(file: Path, identity: os.stat_result) -> bool:
    try:
        return os.path.samestat(file.stat(), identity)
    except OSError:
        return False


def _let_go(lock: "BaseFileLock", file: Path, identity: os.stat_result, pid: int) -> None:
    if os.getpid() == pid:
        if _still_there(file, identity):
            with suppress(OSError):
                file.unlink()  # while it is held: filelock does not accept a lock on a file that has no name
        lock.release()
