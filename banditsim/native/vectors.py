"""Eight floats at a time.

Rows here are 3 to 60 numbers long. On such rows the compiler's own vector loops spend more on set-up and remainders
than on arithmetic, so the kernels pad rows to whole vectors and use these operations, which LLVM fits to any processor.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

LANES = 8
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


def padded(length: int) -> int:
    return -(-length // LANES) * LANES


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("vector")


_vector = _VectorType()


@register_model(_VectorType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, _VECTOR)


def _lane(index: int) -> ir.Constant:
    return ir.Constant(ir.IntType(32), index)


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(ir.IntType(32), LANES), lanes))


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset], inbounds=True), _VECTOR.as_pointer())


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    """The vector at a position of the flattened array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, *values), align=8)

    return _vector(array, types.intp), generate


@intrinsic
def store(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, array, *values[:2]), align=8)

    return types.void(array, types.intp, _vector), generate


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    """One number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _shuffle(builder, builder.insert_element(_VECTOR(None), values[0], _lane(0)), [0] * LANES)

    return _vector(types.float64), generate


@intrinsic
def pack(typing: Any, numbers: Any) -> Any:
    """A tuple of eight floats as a vector."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _VECTOR(None)
        for index, number in enumerate(cgutils.unpack_tuple(builder, values[0])):
            vector = builder.insert_element(vector, number, _lane(index))
        return vector

    return _vector(types.UniTuple(types.float64, LANES)), generate


@intrinsic
def first(typing: Any, vector: Any) -> Any:
    return types.float64(_vector), lambda _, builder, __, values: builder.extract_element(values[0], _lane(0))


@intrinsic
def with_first(typing: Any, vector: Any, number: Any) -> Any:
    return _vector(_vector, types.float64), lambda _, builder, __, values: builder.insert_element(*values, _lane(0))


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        folded = values[0]
        for half in (4, 2, 1):
            folded = builder.fadd(folded, _shuffle(builder, folded, [lane ^ half for lane in range(LANES)]))
        return builder.extract_element(folded, _lane(0))

    return types.float64(_vector), generate


@intrinsic
def multiply_add(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.fmuladd.v8f64"), values)

    return _vector(_vector, _vector, _vector), generate


def _binary(operation: Any) -> Any:
    def typed(typing: Any, left: Any, right: Any) -> Any:
        return _vector(_vector, _vector), lambda _, builder, __, values: operation(builder, *values)

    return intrinsic(typed)


add = _binary(lambda builder, left, right: builder.fadd(left, right))
subtract = _binary(lambda builder, left, right: builder.fsub(left, right))
multiply = _binary(lambda builder, left, right: builder.fmul(left, right))
smaller = _binary(lambda builder, left, right: builder.select(builder.fcmp_ordered("<", left, right), left, right))
larger = _binary(lambda builder, left, right: builder.select(builder.fcmp_ordered(">", left, right), left, right))
