"""Calling a function by its address.

The step kernel reaches agents' rules and plug-in models this way. It is therefore compiled once for all of them, and
cannot tell a compiled rule from a Python one.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from banditsim.jit.compile import with_cache
from banditsim.jit.structs import Struct, struct


@struct
class Hook(Struct):
    """Where a function of one struct lives (0 for none), and whether its last call failed."""

    address: int
    failed: int


def _call(builder: Any, address: Any, arguments: list[Any]) -> None:
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


@intrinsic
def call(typing: Any, address: Any, argument: Any) -> Any:
    """Call a function of one struct."""
    return types.void(types.int64, argument), lambda _, builder, __, values: _call(builder, values[0], [values[1]])


@intrinsic
def call_with(typing: Any, address: Any, pointers: Any) -> Any:
    """Call a C or Fortran routine with a tuple of addresses and sizes as its arguments."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _call(builder, values[0], cgutils.unpack_tuple(builder, values[1]))

    return types.void(types.int64, pointers), generate


@intrinsic
def address_of(typing: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, cgutils.intp_t)

    return types.int64(array), generate


@functools.cache
def _compile(function: Callable[[Any], None], argument: type[Struct]) -> CFunc:
    ours = function.__closure__ is None  # a closure wraps a user's function, which may allocate and cannot be cached
    options = {"error_model": "numpy", "_nrt": not ours}
    compiled = CFunc(function, ((argument._numba_type_,), types.void), {}, options)
    (with_cache(compiled, function) if ours else compiled).compile()
    return compiled


def compiled_hook(function: Callable[[Any], None], argument: type[Struct]) -> Hook:
    return Hook(address=_compile(function, argument).address)


def python_hook(function: Callable[[], None]) -> Hook:
    """A hook into Python. An exception cannot cross compiled code, so it waits for `raise_failure`."""
    hook = Hook()

    def guarded(_: int) -> None:
        try:
            function()
        except BaseException as error:
            hook.failed, hook.__dict__["error"] = 1, error

    callback = hook.__dict__["callback"] = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(guarded)
    hook.address = ctypes.cast(callback, ctypes.c_void_p).value or 0
    return hook


def raise_failure(*hooks: Hook) -> None:
    for hook in hooks:
        if hook.failed:
            hook.failed = 0
            raise hook.__dict__.pop("error")


def entry_point(function: Any, *examples: Any) -> Callable[..., Any]:
    """A kernel fixed to the types of the examples, which spares each call numba's look at its arguments."""
    return function.compile(tuple(function.typeof_pyval(example) for example in examples))


def run_hook(hook: Hook, argument: Struct) -> None:
    """Call a hook from Python."""
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(hook.address)(ctypes.addressof(argument))
    raise_failure(hook)
