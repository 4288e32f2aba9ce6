"""Mutable records that Python and compiled code share in place.

numba's own options do not fit a step that takes a tenth of a microsecond: a jitclass cannot be cached, and a named
tuple is unpacked array by array on every call. A struct crosses into compiled code as one pointer.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar, get_args, get_origin

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    typeof_impl,
    unbox,
)
from numba.np.numpy_support import as_dtype
from numpy.typing import NDArray

# An array in a struct, or passed to a kernel, is annotated with its dtype and its number of dimensions.
Floats = Annotated[NDArray[np.float64], np.float64, 1]
Matrix = Annotated[NDArray[np.float64], np.float64, 2]
Cube = Annotated[NDArray[np.float64], np.float64, 3]
Integers = Annotated[NDArray[np.int64], np.int64, 1]
IntegerMatrix = Annotated[NDArray[np.int64], np.int64, 2]
Flags = Annotated[NDArray[np.bool_], np.bool_, 1]

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}
_NUMBER_SLOTS: dict[Any, Any] = {types.int64: ctypes.c_int64, types.float64: ctypes.c_double}
_CACHE_LINE = 64


class Field(NamedTuple):
    offset: int  # in bytes
    kind: Any


class StructType(types.Type):
    def __init__(self, name: str, fields: dict[str, Field]) -> None:
        self.fields = fields
        super().__init__(name)


class Struct(ctypes.Structure):
    """Subclasses carry `@struct` and annotate fields as int, float, an array alias or another struct.

    `derived` names the fields that are no part of its state: settings, scratch space, and structs that others own.
    """

    _numba_type_: ClassVar[StructType]
    derived: ClassVar[tuple[str, ...]] = ()

    def __init__(self, **values: Any) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def raw(self) -> NDArray[np.uint8]:
        """The struct's own bytes, in place."""
        return np.frombuffer(memoryview(self), np.uint8)

    def point_at(self, other: "Struct") -> None:
        """Take the arrays of a struct that has only some of these array fields. It is quicker than setting each."""
        for name, array in vars(other).items():
            setattr(self, f"_{name}", getattr(other, f"_{name}"))
            vars(self)[name] = array

    def fields(self) -> Iterator[tuple[str, Any]]:
        return ((name, getattr(self, name)) for name in self._numba_type_.fields)

    def state(self) -> dict[str, NDArray[Any]]:
        """Every number and array at any depth that is not `derived`, by its dotted path. Arrays are not copied."""
        arrays: dict[str, Any] = {}
        for name, value in self.fields():
            if name not in self.derived:
                arrays |= prefixed(name, value.state()) if isinstance(value, Struct) else {name: np.asarray(value)}
        return arrays

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Copy in the `state` of a struct that was built alike."""
        for name, value in self.fields():
            if name in self.derived:
                continue
            if isinstance(value, Struct):
                value.load_state(within(name, arrays))
            elif arrays[name].shape != np.shape(value):
                raise ValueError(f"{name} has the wrong shape")
            elif isinstance(value, np.ndarray):
                value[...] = arrays[name]
            else:
                setattr(self, name, arrays[name].item())


def prefixed(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def within(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The reverse of `prefixed`."""
    return {name[len(prefix) + 1 :]: array for name, array in arrays.items() if name.startswith(f"{prefix}.")}


StructClass = TypeVar("StructClass", bound=type[Struct])


def _reference(name: str, header: Callable[[Any], tuple[int, ...]]) -> property:
    """A field that points at a Python object, and keeps it alive."""

    def store(self: Struct, value: Any) -> None:
        getattr(self, f"_{name}")[:] = header(value)
        self.__dict__[name] = value

    return property(lambda self: self.__dict__[name], store)


def _array_header(dtype: Any, dimensions: int) -> Callable[[NDArray[Any]], tuple[int, ...]]:
    def header(array: NDArray[Any]) -> tuple[int, ...]:
        if array.dtype != dtype or array.ndim != dimensions or not array.flags.c_contiguous:
            raise TypeError(f"expected a contiguous {dimensions}-dimensional array of {dtype}")
        return (array.ctypes.data, *array.shape)

    return header


def numba_type(annotation: Any) -> Any:
    """The type of a number, an array alias, a struct, or a named tuple of those."""
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if get_origin(annotation) is Annotated:
        _, dtype, dimensions = get_args(annotation)
        return types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C")
    if hasattr(annotation, "_numba_type_"):
        return annotation._numba_type_
    if hasattr(annotation, "_fields"):
        return types.BaseTuple.from_types(list(map(numba_type, annotation.__annotations__.values())), annotation)
    raise TypeError(f"compiled code needs an exact type, such as int, Matrix or a struct, not {annotation}")


def struct(cls: StructClass) -> StructClass:
    """Lay out a subclass of `Struct`. An array is held as its address and shape, and a struct as its address."""
    kinds = {name: numba_type(annotation) for name, annotation in cls.__annotations__.items()}
    slots = []
    for name, kind in kinds.items():
        if isinstance(kind, types.Array):
            slots.append((f"_{name}", ctypes.c_int64 * (1 + kind.ndim)))
            setattr(cls, name, _reference(name, _array_header(as_dtype(kind.dtype), kind.ndim)))
        elif isinstance(kind, StructType):
            slots.append((f"_{name}", ctypes.c_int64 * 1))
            setattr(cls, name, _reference(name, lambda value: (ctypes.addressof(value),)))
        else:
            slots.append((name, _NUMBER_SLOTS[kind]))
    cls._fields_ = slots
    fields = {}
    for (name, kind), (slot, _) in zip(kinds.items(), slots, strict=True):
        fields[name] = Field(getattr(cls, slot).offset, kind)
    cls._numba_type_ = StructType(f"{cls.__module__}.{cls.__name__}", fields)
    return cls


def aligned_zeros(*shape: int) -> NDArray[np.float64]:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = math.prod(shape)
    spare = np.zeros(size + _CACHE_LINE // 8)
    skip = -spare.ctypes.data % _CACHE_LINE // 8
    return spare[skip : skip + size].reshape(shape)


register_model(StructType)(models.OpaqueModel)
typeof_impl.register(Struct)(lambda instance, _: instance._numba_type_)


@unbox(StructType)
def _unbox(kind: StructType, instance: Any, c: Any) -> NativeValue:
    view = c.pyapi.alloca_buffer()
    c.pyapi.get_buffer(instance, view)
    address = c.builder.load(c.builder.bitcast(view, cgutils.voidptr_t.as_pointer()))
    c.pyapi.release_buffer(view)
    return NativeValue(address)


@infer_getattr
class _Fields(AttributeTemplate):
    key = StructType

    def generic_resolve(self, kind: StructType, name: str) -> Any:
        return kind.fields[name].kind if name in kind.fields else None


def _slot(builder: Any, base: Any, offset: int, element: Any) -> Any:
    return builder.bitcast(builder.gep(base, [cgutils.intp_t(offset)], inbounds=True), element.as_pointer())


def _load_fixed(builder: Any, base: Any, offset: int, element: Any) -> Any:
    """Load a pointer or a shape. Only Python changes those, so the compiler may keep them across our stores."""
    value = builder.load(_slot(builder, base, offset, element))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


@lower_getattr_generic(StructType)
def _get(context: Any, builder: Any, owner: StructType, base: Any, name: str) -> Any:
    offset, kind = owner.fields[name]
    if isinstance(kind, StructType):
        return _load_fixed(builder, base, offset, cgutils.voidptr_t)
    if not isinstance(kind, types.Array):
        return builder.load(_slot(builder, base, offset, context.get_value_type(kind)))
    element: ir.Type = context.get_data_type(kind.dtype)
    shape = [_load_fixed(builder, base, offset + 8 * (1 + axis), cgutils.intp_t) for axis in range(kind.ndim)]
    strides = [cgutils.intp_t(context.get_abi_sizeof(element))]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind)(context, builder)
    data = _load_fixed(builder, base, offset, element.as_pointer())
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


@lower_setattr_generic(StructType)
def _set(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    owner, given_kind = signature.args
    base, given = arguments
    offset, kind = owner.fields[name]
    value = context.cast(builder, given, given_kind, kind)
    builder.store(value, _slot(builder, base, offset, value.type))
