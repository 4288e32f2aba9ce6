"""Keeping compiled code on disk, so that it is never stale and never runs on a processor that lacks its instructions.

numba's own cache does not fit. It checks only a function's own file, so a caller would keep an outdated callee from
another one. It also ignores a folder that it cannot write to, and code that another type of processor compiled.

Here each file holds one function for one processor. Nothing in it depends on where the package lies, or on file times.
"""

import contextlib
import functools
import hashlib
import logging
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.misc.appdirs import user_cache_dir

from banditsim.errors import InputError, StorageError
from banditsim.jit.processors import Processor, machine_code, portable_processors, this_processor
from banditsim.outputs import atomic, check_outputs
from banditsim.version import __version__

PACKAGE = Path(__file__).parent.parent


def _hash_source() -> bytes:
    digest = hashlib.sha256(numba.__version__.encode())
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


_STAMP = _hash_source()  # each file begins with it, and is stale if it begins with another


def _folders() -> list[Path]:
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR) / "banditsim"]
    return [PACKAGE / "__pycache__", Path(user_cache_dir("banditsim", appauthor=False))]


@functools.cache
def writable_folder() -> Path | None:
    """Where new code is kept. It is looked for in all of the folders."""
    for folder in _folders():
        with contextlib.suppress(InputError):
            check_outputs([folder / "probe"], overwrite=True)
            return folder
    return None


def no_folder_error() -> StorageError:
    folders = " or ".join(map(str, _folders()))
    return StorageError(f"Cannot write compiled code to {folders}. Name another folder in NUMBA_CACHE_DIR.")


@functools.cache
def _announce_compiling() -> None:
    if writable_folder():
        message = "Compiling for this machine. This happens once and takes some seconds."
    else:
        message = "Compiling. There is no writable folder to keep the result in; NUMBA_CACHE_DIR can name one."
    logging.getLogger("banditsim").info(message)


class Cache(NullCache):
    """The files of one function. numba calls `load_overload` before it compiles, and `save_overload` afterwards."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__.removeprefix('banditsim.')}.{function.__name__}"

    def _file_name(self, signature: Any, processor: Processor) -> str:
        key = (__version__, sys.implementation.cache_tag, str(signature), processor)
        return f"{self._name}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"

    def _stored(self, signature: Any, processor: Processor) -> Iterator[Any]:
        for folder in _folders():
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):  # absent, or cut short
                content = (folder / self._file_name(signature, processor)).read_bytes()
                if content.startswith(_STAMP):
                    yield pickle.loads(content.removeprefix(_STAMP))

    def _store(self, signature: Any, processor: Processor, parts: tuple[Any, ...]) -> None:
        folder = writable_folder()
        if folder is None:
            raise no_folder_error()
        with atomic(folder / self._file_name(signature, processor)) as scratch:
            scratch.write_bytes(_STAMP + serialize.dumps(parts))

    def load_overload(self, signature: Any, context: Any) -> Any:
        """The code for this very processor, or else the fastest portable code that it can run."""
        here = this_processor()
        for processor in (here, *filter(here.can_run, portable_processors())):
            for parts in self._stored(signature, processor):
                rtsys.initialize(context)  # all of numba that stored code needs; the rest takes long to load
                return CompileResult._rebuild(context, *parts)
        _announce_compiling()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(StorageError):  # a full disk costs the next run a compilation, nothing more
            self._store(signature, this_processor(), compiled._reduce())

    def is_portable(self, signature: Any) -> bool:
        return all(any(self._stored(signature, processor)) for processor in portable_processors())

    def save_portable(self, signature: Any, compiled: Any) -> None:
        """Store code for this processor and for each portable one. Only the last stage of compiling is repeated."""
        parts = compiled._reduce()
        self._store(signature, this_processor(), parts)
        (name, kind, (_, code_to_link)), *description = parts
        for processor in portable_processors():
            code = machine_code(compiled.library.bitcode, processor)
            self._store(signature, processor, ((name, kind, (code, code_to_link)), *description))
