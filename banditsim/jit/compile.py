"""The three kinds of compiled function, and the list of all that `banditsim compile` prepares.

Python calls a *kernel*, compiled code calls a *hook* by its address, and both call *inner* functions. Kernels and hooks
are compiled for the types in their annotations, so all of them can be compiled without being called. None counts
references, and so none can create or return an array.

With the "reassoc" option, a loop that adds up must not also write to an array. Such a loop is compiled in two forms,
which add in different orders, and the distance between its arrays in memory decides which one runs.
"""

import functools
import importlib
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, Protocol, TypeVar

import numba
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.typeconv import Conversion

from banditsim.errors import InputError
from banditsim.jit.cache import PACKAGE, Cache
from banditsim.jit.pipelines import InnerCompiler, OuterCompiler
from banditsim.jit.structs import numba_type

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer", covariant=True)

if numba.config.DISABLE_JIT:
    raise InputError("banditsim needs numba's compiler, and NUMBA_DISABLE_JIT switches it off. Unset that variable.")

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_FUNCTION_OPTIONS = {**_OPTIONS, "nopython": True, "no_cfunc_wrapper": True}


@dataclass(frozen=True)
class Part:
    """A kernel or a hook."""

    compiled: Any  # numba's object for it, which compiles on first use
    signature: Any  # as numba gives it to the cache
    compile_afresh: Callable[[], Any]

    def is_prepared(self) -> bool:
        return self.compiled._cache.is_portable(self.signature)

    def prepare(self) -> None:
        """Compile it for every processor of this architecture."""
        with global_compiler_lock:
            self.compiled._cache.save_portable(self.signature, self.compile_afresh())


_PARTS: dict[Callable[..., Any], Part] = {}


def all_parts() -> list[Part]:
    """Every kernel and hook of the package. Only a module that names this one can have any."""
    for path in sorted(PACKAGE.rglob("*.py")):
        if __name__.encode() in path.read_bytes():
            names = path.relative_to(PACKAGE.parent).with_suffix("").parts
            importlib.import_module(".".join(names).removesuffix(".__init__"))
    return [part for function, part in _PARTS.items() if _is_ours(function)]


def _is_ours(function: Callable[..., Any]) -> bool:
    return function.__module__.startswith("banditsim.")


def _cache_for(function: Callable[..., Any]) -> Any:
    """The cache would not notice a change to code outside the package."""
    return Cache(function) if _is_ours(function) else NullCache()


def _annotated_types(function: Callable[..., Any]) -> tuple[Any, ...]:
    return tuple(numba_type(parameter.annotation) for parameter in inspect.signature(function).parameters.values())


class Kernel(Protocol[Arguments, Answer]):
    def __call__(self, *arguments: Arguments.args, **named: Arguments.kwargs) -> Answer: ...

    def unchecked(self, *arguments: Arguments.args, **named: Arguments.kwargs) -> Answer: ...


class _Kernel(CPUDispatcher):
    """numba would compile again for an int in place of a float, or for an array that is read-only."""

    def compile(self, given: tuple[Any, ...]) -> Any:
        annotated = _annotated_types(self.py_func)
        if given == annotated:
            return super().compile(given)
        if not all(map(self._fits, given, annotated)):  # the tests make this warning an error
            warnings.warn(f"Unprepared types: {self.__name__} is compiled again for {given}.", stacklevel=1)
            return super().compile(given)
        entry_point = super().compile(annotated)
        self._insert([kind._code for kind in given], entry_point, False)  # the next such call goes straight there
        return entry_point

    @functools.cached_property
    def unchecked(self) -> Callable[..., Any]:
        """The machine code itself, for a caller that is sure of its types. numba takes a microsecond to check them."""
        return super().compile(_annotated_types(self.py_func))

    def _fits(self, given: Any, annotated: Any) -> bool:
        if isinstance(given, numba.types.Array):
            given = given.copy(readonly=False)
        return self.typingctx.can_convert(given, annotated) in (Conversion.exact, Conversion.promote, Conversion.safe)


def kernel(**options: Any) -> Callable[[Callable[Arguments, Answer]], Kernel[Arguments, Answer]]:
    """Compile and cache a function that Python calls. Pass it contiguous arrays of the types that it names."""

    def decorate(function: Callable[Arguments, Answer]) -> Kernel[Arguments, Answer]:
        compiled: Any = _Kernel(function, targetoptions=_FUNCTION_OPTIONS | options, pipeline_class=OuterCompiler)
        compiled._cache = _cache_for(function)
        types = _annotated_types(function)
        _PARTS[function] = Part(compiled, types, functools.partial(compiled._compiler.compile, types, None))
        return compiled

    return decorate


def hook(function: Function) -> Function:
    """Compile and cache a function of one struct, for `calls.compiled_hook`."""
    compiled = CFunc(function, (_annotated_types(function), numba.void), {}, _OPTIONS, OuterCompiler)
    compiled._cache = _cache_for(function)
    _PARTS[function] = Part(compiled, compiled._sig, compiled._compile_uncached)
    return function


@functools.cache
def compile_hook(function: Callable[[Any], None], argument: Any) -> Any:
    """A hook's code. A closure stands for a user's function, which may create arrays and cannot be cached."""
    if function.__closure__:
        compiled = CFunc(function, ((argument,), numba.void), {}, _OPTIONS | {"_nrt": True})
    elif function in _PARTS and _annotated_types(function) == (argument,):
        compiled = _PARTS[function].compiled
    else:
        raise TypeError(f"{function.__qualname__} needs @hook, and {argument} as the annotation of its argument")
    compiled.compile()
    return compiled


def _widest(kind: Any) -> Any:
    """numba would compile a function again for each constant, and each size of number, that it is called with."""
    kind = numba.types.unliteral(kind)
    if isinstance(kind, numba.types.Integer) and kind.signed:
        return numba.int64
    return numba.float64 if isinstance(kind, numba.types.Float) else kind


class _Inner(CPUDispatcher):
    def get_call_template(self, arguments: Any, named: Any) -> Any:
        return super().get_call_template(tuple(map(_widest, arguments)), named)

    def add_overload(self, compiled: Any) -> None:
        """numba finds a function by its entry point from Python. This has none, so any unique object stands in."""
        compiled = compiled._replace(entry_point=object())
        self.targetctx.insert_user_function(compiled.entry_point, compiled.fndesc, [compiled.library])
        self.overloads[tuple(compiled.signature.args)] = compiled


def inner(**options: Any) -> Callable[[Function], Function]:
    """Compile a function that only other compiled functions call. It is cached as part of them."""
    options |= _FUNCTION_OPTIONS | {"no_cpython_wrapper": True}
    return lambda function: _Inner(function, targetoptions=options, pipeline_class=InnerCompiler)
