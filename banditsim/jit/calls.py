"""Calling a function by its address.

The step reaches agents and reward models this way. It is therefore compiled once for all of them, and
cannot tell a compiled one from one in Python.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from banditsim.jit.compile import compile_hook, inner
from banditsim.jit.structs import Struct, struct

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int64)
_HOLDING_THE_GIL = ctypes.PYFUNCTYPE(None, ctypes.c_int64)


@struct
class Hook(Struct):
    """A function (0 for none), and the struct that it is called on."""

    derived = ("address", "argument")

    address: int
    argument: int


@struct
class Fault(Struct):
    """An exception cannot cross compiled code. It waits here, and kernels return as soon as they see `raised`."""

    derived = ("raised",)

    raised: int

    def note(self, error: BaseException) -> None:
        if not self.raised:
            self.raised = 1
            vars(self)["error"] = error

    def check(self) -> None:
        """Raise the exception that is waiting, if there is one."""
        if self.raised:
            self.raised = 0
            raise vars(self).pop("error")


@intrinsic
def call_with(typing: Any, address: Any, pointers: Any) -> Any:
    """Call a C or Fortran routine with a tuple of addresses and sizes as its arguments."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        routine, packed = values
        arguments = cgutils.unpack_tuple(builder, packed)
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.inttoptr(routine, kind.as_pointer()), arguments)

    return types.void(types.int64, pointers), generate


@inner(forceinline=True)
def call(hook: Hook) -> None:
    call_with(hook.address, (hook.argument,))


@intrinsic
def address_of(typing: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, cgutils.intp_t)

    return types.int64(array), generate


def compiled_hook(function: Callable[[Any], None], argument: Struct) -> Hook:
    """A hook that calls a function of one struct, which carries `@hook`."""
    compiled = compile_hook(function, argument._numba_type_)
    hook = Hook(address=compiled.address, argument=ctypes.addressof(argument))
    vars(hook)["target"] = argument  # keeps it alive
    return hook


def python_hook(function: Callable[[], None], fault: Fault) -> Hook:
    """A hook into Python. What the function raises goes to `fault`."""

    def guarded(_: int) -> None:
        try:
            function()
        except BaseException as error:
            fault.note(error)

    callback = _CALLBACK(guarded)
    hook = Hook(address=ctypes.cast(callback, ctypes.c_void_p).value)
    vars(hook)["callback"] = callback  # keeps it alive
    return hook


def run_hook(hook: Hook) -> None:
    """Call a hook from Python."""
    _HOLDING_THE_GIL(hook.address)(hook.argument)
