"""How code is compiled with numba, and how it is cached without ever going stale.

All that rests on numba's internals is here: its cache classes, the typing of a call, and the option that leaves
out reference counting.
"""

import contextlib
import functools
import gc
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import event
from numba.core.caching import FunctionCache, NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock

from banditsim.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])

if numba.config.DISABLE_JIT:
    raise InputError("banditsim needs numba's compiler, and NUMBA_DISABLE_JIT switches it off. Unset that variable.")


@functools.cache
def fingerprint() -> str:
    """A hash of the whole package's source."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _announce(message: str) -> None:
    logging.getLogger("banditsim").info(message)


class _Cache(FunctionCache):
    """numba checks only a function's own file, so a caller would keep an outdated callee from another one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = (self._cache_file._source_stamp, fingerprint())

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            compiled = super().load_overload(sig, target_context)
        except Exception:  # a file cut short by a crash fails in many ways, and would do so on every later run
            compiled = None
            with contextlib.suppress(OSError):
                self.flush()
        if compiled is None:
            _announce("Compiling for this machine. This happens once and takes some seconds.")
        return compiled

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk costs the next run a compilation, nothing more
            super().save_overload(sig, data)


class _NoCache(NullCache):
    def load_overload(self, sig: Any, target_context: Any) -> None:
        _announce("Compiling. There is no writable folder to keep the result in; NUMBA_CACHE_DIR can name one.")


def _with_cache(compiled: Any, function: Callable[..., Any]) -> Any:
    try:
        compiled._cache = _Cache(function)
    except RuntimeError:
        compiled._cache = _NoCache()
    return compiled


class _Effort(event.Listener):
    """Spares the compiler work that would be thrown away. It holds numba's lock, so no other code is affected.

    An inner function is optimised again inside the kernel that calls it, so alone it needs only a light pass. And
    compiling makes millions of short-lived objects, on which the garbage collector would spend an eighth of the time.
    """

    def __init__(self) -> None:
        self.inner: set[Any] = set()
        self._before: list[tuple[Any, int, bool]] = []
        self._light = type(numba.config.OPT)(1)

    def on_start(self, started: event.Event) -> None:
        self.start(started.data["dispatcher"].py_func)

    def on_end(self, _: object) -> None:
        numba.config.OPT, numba.config.LOOP_VECTORIZE, collecting = self._before.pop()
        if collecting:
            gc.enable()

    def start(self, function: Callable[..., Any]) -> None:
        config = numba.config
        self._before.append((config.OPT, config.LOOP_VECTORIZE, gc.isenabled()))
        config.OPT, config.LOOP_VECTORIZE = (self._light, 0) if function in self.inner else self._before[0][:2]
        if (function.__module__ or "").startswith("banditsim."):
            gc.disable()


_EFFORT = _Effort()
event.register("numba:compile", _EFFORT)


def _options(allocates: bool, options: dict[str, Any]) -> dict[str, Any]:
    return {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": allocates, **options}


def kernel(*, allocates: bool = False, **options: Any) -> Callable[[Function], Function]:
    """Compile and cache a function that Python calls.

    Without `allocates` the function cannot create or return arrays, and in exchange pays for no reference counting.
    """
    return lambda function: _with_cache(numba.njit(**_options(allocates, options))(function), function)


def _widest(kind: Any) -> Any:
    """numba would compile a function again for each constant, and each size of number, that it is called with."""
    kind = numba.types.unliteral(kind)
    if isinstance(kind, numba.types.Integer) and kind.signed:
        return numba.int64
    return numba.float64 if isinstance(kind, numba.types.Float) else kind


def inner(*, allocates: bool = False, **options: Any) -> Callable[[Function], Function]:
    """Compile a function that only other compiled functions call. It is cached as part of them."""

    def decorate(function: Function) -> Function:
        _EFFORT.inner.add(function)
        compiled = numba.njit(no_cpython_wrapper=True, **_options(allocates, options))(function)
        typed = compiled.get_call_template
        compiled.get_call_template = lambda arguments, named: typed(tuple(map(_widest, arguments)), named)
        return compiled

    return decorate


def c_function(function: Callable[[Any], None], argument: Any) -> Any:
    """Compile a function of one argument for calls by address."""
    ours = function.__closure__ is None  # a closure wraps a user's function, which may allocate and cannot be cached
    compiled = CFunc(function, ((argument,), numba.void), {}, {"error_model": "numpy", "_nrt": not ours})
    with global_compiler_lock:
        _EFFORT.start(function)
        try:
            (_with_cache(compiled, function) if ours else compiled).compile()
        finally:
            _EFFORT.on_end(None)
    return compiled
