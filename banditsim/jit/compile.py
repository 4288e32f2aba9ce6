"""How code is compiled with numba, and how it is cached without ever going stale."""

import contextlib
import functools
import gc
import hashlib
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core.caching import FunctionCache, NullCache
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE_PARENT = Path(__file__).parent.parent.parent
_IMPORT = re.compile(r"^from (banditsim[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def _source(module: str) -> str:
    path = _PACKAGE_PARENT.joinpath(*module.split(".")).with_suffix(".py")
    return path.read_text(encoding="utf-8") if path.is_file() else ""


@functools.cache
def fingerprint(module: str) -> str:
    """A hash of a module and of every module of ours that it imports at the top, directly or not."""
    seen, waiting = set(), [module]
    while waiting:
        name = waiting.pop()
        if name not in seen:
            seen.add(name)
            for parent, names in _IMPORT.findall(_source(name)):
                waiting += [parent, *(f"{parent}.{child}" for child in re.findall(r"\w+", names))]
    return hashlib.sha256("".join(_source(name) for name in sorted(seen)).encode()).hexdigest()


@functools.cache
def _announce(message: str) -> None:
    logging.getLogger("banditsim").info(message)


class _Cache(FunctionCache):
    """numba checks only a function's own file, so a caller would keep an outdated callee from another one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = (self._cache_file._source_stamp, fingerprint(function.__module__))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            found = super().load_overload(sig, target_context)
        except Exception:  # a file cut short by a crash fails in many ways, and would do so on every later run
            found = None
            with contextlib.suppress(OSError):
                self.flush()
        if found is None:
            _announce("Compiling for this machine. This happens once and takes some seconds.")
        return found

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk costs the next run a compilation, nothing more
            super().save_overload(sig, data)


class _NoCache(NullCache):
    def load_overload(self, sig: Any, target_context: Any) -> None:
        _announce("Compiling. There is no writable folder to keep the result in; NUMBA_CACHE_DIR can name one.")


def with_cache(compiled: Any, function: Callable[..., Any]) -> Any:
    try:
        compiled._cache = _Cache(function)
    except RuntimeError:
        compiled._cache = _NoCache()
    return compiled


class _Compiler(Compiler):
    """Compiling makes millions of short-lived objects, and the garbage collector would take an eighth of its time."""

    def compile_extra(self, func: Callable[..., Any]) -> Any:
        collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(func)
        finally:
            if collecting:
                gc.enable()


class _RoughLibrary(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager(opt=1, loop_vectorize=False, slp_vectorize=False)
        passes.run(self._final_module, builder)

    def _finalize_final_module(self) -> None:
        """Callers link in a copy of the code, so this one needs no machine code."""
        self._finalized = True
        self._shared_module = self._get_module_for_linking().clone()
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_final_module()


class _InnerCompiler(_Compiler):
    """numba would fully optimise a function again at every level that calls it. Once, in the kernel, is enough."""

    def compile_extra(self, func: Callable[..., Any]) -> Any:
        self.state.library = _RoughLibrary(self.state.targetctx.codegen(), func.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(func)


def _options(allocates: bool, options: dict[str, Any]) -> dict[str, Any]:
    return {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": allocates, **options}


def kernel(*, allocates: bool = False, **options: Any) -> Callable[[Function], Function]:
    """Compile and cache a function that Python calls.

    Without `allocates` the function cannot create or return arrays, and in exchange pays for no reference counting.
    """
    return lambda function: with_cache(
        numba.njit(pipeline_class=_Compiler, **_options(allocates, options))(function), function
    )


def c_function(function: Callable[[Any], None], argument: Any) -> Any:
    """Compile a function of one argument for calls by address."""
    ours = function.__closure__ is None  # a closure wraps a user's function, which may allocate and cannot be cached
    compiled = CFunc(function, ((argument,), numba.void), {}, {"error_model": "numpy", "_nrt": not ours})
    (with_cache(compiled, function) if ours else compiled).compile()
    return compiled


def inner(*, allocates: bool = False, **options: Any) -> Callable[[Function], Function]:
    """Compile a function that only other compiled functions call. It is cached as part of them."""
    return numba.njit(pipeline_class=_InnerCompiler, no_cpython_wrapper=True, **_options(allocates, options))
