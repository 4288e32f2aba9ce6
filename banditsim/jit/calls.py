"""Calling a function by its address.

The step reaches agents, reward models and estimators this way. It is therefore compiled once for all of them, and
cannot tell a compiled one from one in Python.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import typeof, types
from numba.core import cgutils
from numba.extending import intrinsic

from banditsim.jit.compile import c_function, inner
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
            self.raised, self.__dict__["error"] = 1, error

    def check(self) -> None:
        """Raise the exception that is waiting, if there is one."""
        if self.raised:
            self.raised = 0
            raise self.__dict__.pop("error")


def _call(builder: Any, address: Any, arguments: list[Any]) -> None:
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


@intrinsic
def call_with(typing: Any, address: Any, pointers: Any) -> Any:
    """Call a C or Fortran routine with a tuple of addresses and sizes as its arguments."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _call(builder, values[0], cgutils.unpack_tuple(builder, values[1]))

    return types.void(types.int64, pointers), generate


@inner(forceinline=True)
def call(hook: Hook) -> None:
    call_with(hook.address, (hook.argument,))


@intrinsic
def address_of(typing: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, cgutils.intp_t)

    return types.int64(array), generate


@functools.cache
def _compile(function: Callable[[Any], None], argument: type[Struct]) -> Any:
    return c_function(function, argument._numba_type_)


def compiled_hook(function: Callable[[Any], None], argument: Struct) -> Hook:
    """A hook that calls a plain function of one struct, which is compiled here."""
    hook = Hook(address=_compile(function, type(argument)).address, argument=ctypes.addressof(argument))
    hook.__dict__["target"] = argument
    return hook


def python_hook(function: Callable[[], None], fault: Fault) -> Hook:
    """A hook into Python. What the function raises goes to `fault`."""

    def guarded(_: int) -> None:
        try:
            function()
        except BaseException as error:
            fault.note(error)

    hook = Hook()
    callback = hook.__dict__["callback"] = _CALLBACK(guarded)
    hook.address = ctypes.cast(callback, ctypes.c_void_p).value or 0
    return hook


def run_hook(hook: Hook) -> None:
    """Call a hook from Python."""
    _HOLDING_THE_GIL(hook.address)(hook.argument)


def entry_point(function: Any, *examples: Any) -> Callable[..., Any]:
    """A kernel fixed to the types of the examples, which spares each call numba's look at its arguments."""
    return function.compile(tuple(map(typeof, examples)))
