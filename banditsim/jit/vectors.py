"""Several floats at a time.

Rows here are 3 to 60 numbers long. On such rows the compiler's own vector loops spend more on set-up and remainders
than on arithmetic, so the kernels pad rows to whole vectors and use these operations, which LLVM fits to any processor.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

LANES = 8
SINGLE_LANES = 32
Operation = Callable[[Any, Any, Any], Any]


def padded(length: int) -> int:
    return math.ceil(length / LANES) * LANES


class _Vector(types.Type):
    def __init__(self, lanes: int, number: Any = types.float64) -> None:
        self.lanes = lanes
        self.bits = number.bitwidth
        super().__init__(f"vector of {lanes} {number}")

    @property
    def layout(self) -> ir.VectorType:
        return ir.VectorType(ir.DoubleType() if self.bits == 64 else ir.FloatType(), self.lanes)


register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.layout))


def _lane(index: int) -> ir.Constant:
    return ir.Constant(ir.IntType(32), index)


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes))


def _address(context: Any, builder: Any, signature: Any, values: Any, vector: _Vector) -> Any:
    """An index is a tuple, or a position in the flattened array."""
    array_kind, index_kind, *_ = signature.args
    array, index, *_ = values
    array = context.make_array(array_kind)(context, builder, array)
    if isinstance(index_kind, types.BaseTuple):
        parts = zip(cgutils.unpack_tuple(builder, index), index_kind, strict=True)
        place = [context.cast(builder, part, part_kind, types.intp) for part, part_kind in parts]
        pointer = cgutils.get_item_pointer(context, builder, array_kind, array, place)
    else:
        pointer = builder.gep(array.data, [context.cast(builder, index, index_kind, types.intp)], inbounds=True)
    return builder.bitcast(pointer, vector.layout.as_pointer())


def sources(lanes: int, kind: Any = types.float64) -> tuple[Any, Any]:
    """For vectors of this length: `load(array, index)`, and `splat(number)`, which fills every lane."""
    vector = _Vector(lanes, kind)

    def load(typing: Any, array: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.load(_address(context, builder, signature, values, vector), align=4)

        return (vector(array, index), generate) if array.dtype == kind else None

    def splat(typing: Any, number: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _shuffle(builder, builder.insert_element(vector.layout(None), values[0], _lane(0)), [0] * lanes)

        return vector(kind), generate

    return intrinsic(load), intrinsic(splat)


load, splat = sources(LANES)
load_singles, splat_single = sources(SINGLE_LANES, types.float32)


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        *_, stored = values
        builder.store(stored, _address(context, builder, signature, values, vector), align=4)

    return types.void(array, index, vector), generate


@intrinsic
def pack(typing: Any, numbers: Any) -> Any:
    """A tuple of floats as a vector."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = signature.return_type.layout(None)
        for index, number in enumerate(cgutils.unpack_tuple(builder, values[0])):
            vector = builder.insert_element(vector, number, _lane(index))
        return vector

    return _Vector(len(numbers))(types.UniTuple(types.float64, len(numbers))), generate


@intrinsic
def with_first(typing: Any, vector: Any, number: Any) -> Any:
    """The vector with this number in its first lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.insert_element(*values, _lane(0))

    return vector(vector, types.float64), generate


@intrinsic
def multiply_add(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(values[0].type, [values[0].type] * 3)
        name = f"llvm.fmuladd.v{left.lanes}f{left.bits}"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

    return left(left, left, left), generate


def _smaller(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _swapped(builder: Any, vector: Any, distance: int) -> Any:
    return _shuffle(builder, vector, [lane ^ distance for lane in range(vector.type.count)])


def _lane_by_lane(operation: Operation) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return operation(builder, *values)

    return intrinsic(lambda typing, left, right: (left(left, left), generate))


def _over_lanes(operation: Operation) -> Any:
    """Combine a vector's lanes into one number, by halves."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (vector,) = values
        distance = vector.type.count // 2
        while distance:
            vector = operation(builder, vector, _swapped(builder, vector, distance))
            distance //= 2
        return builder.extract_element(vector, _lane(0))

    return intrinsic(lambda typing, vector: (types.float64(vector), generate))


add = _lane_by_lane(ir.IRBuilder.fadd)
subtract = _lane_by_lane(ir.IRBuilder.fsub)
multiply = _lane_by_lane(ir.IRBuilder.fmul)
larger = _lane_by_lane(_larger)
smaller = _lane_by_lane(_smaller)
total = _over_lanes(ir.IRBuilder.fadd)
largest = _over_lanes(_larger)


@intrinsic
def largest_other(typing: Any, vector: Any) -> Any:
    """In each of four lanes, the largest of the other three."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (own,) = values
        neighbour = _swapped(builder, own, 1)
        other_pair = _swapped(builder, _larger(builder, own, neighbour), 2)
        return _larger(builder, neighbour, other_pair)

    return vector(vector), generate
