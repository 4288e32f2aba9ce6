"""Four floats in one processor register, for compiled code.

Tree search does the same arithmetic for every action. Loops over so few items are too short for numba to vectorise,
so these functions spell out LLVM's portable vector operations.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

intrinsic: Any = extending.intrinsic  # callers leave out the first argument, which type checkers cannot follow

LANES = 4
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class _LanesType(types.Type):
    pass


_lanes = _LanesType("Lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = signature.args[0]
    table = context.make_array(kind)(context, builder, arguments[0])
    place = [context.cast(builder, arguments[at], signature.args[at], types.intp) for at in (1, 2)]
    return builder.bitcast(cgutils.get_item_pointer(context, builder, kind, table, place), _VECTOR.as_pointer())


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(ir.IntType(32), LANES), order))


def _larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _pairwise(emit: Callable[[Any, Any, Any], Any]) -> Any:
    def operation(typing: Any, first: Any, second: Any) -> Any:
        return _lanes(_lanes, _lanes), lambda context, builder, signature, arguments: emit(builder, *arguments)

    return intrinsic(operation)


plus = _pairwise(lambda builder, first, second: builder.fadd(first, second))
minus = _pairwise(lambda builder, first, second: builder.fsub(first, second))
times = _pairwise(lambda builder, first, second: builder.fmul(first, second))
larger = _pairwise(_larger)


@intrinsic
def load(typing: Any, table: Any, row: Any, column: Any) -> Any:
    """`table[row, column : column + LANES]` of a C-contiguous table."""
    return _lanes(table, row, column), lambda *call: call[1].load(_address(*call), align=8)


@intrinsic
def store(typing: Any, table: Any, row: Any, column: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[3], _address(context, builder, signature, arguments), align=8)
        return context.get_dummy_value()

    return types.none(table, row, column, _lanes), emit


@intrinsic
def spread(typing: Any, number: Any) -> Any:
    """One number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(ir.Constant(_VECTOR, ir.Undefined), arguments[0], ir.IntType(32)(0))
        return _shuffle(builder, first, [0] * LANES)

    return _lanes(types.float64), emit


@intrinsic
def others(typing: Any, vector: Any) -> Any:
    """In each lane, the largest of the other three."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        neighbour = _shuffle(builder, arguments[0], [1, 0, 3, 2])
        return _larger(builder, neighbour, _shuffle(builder, _larger(builder, arguments[0], neighbour), [2, 3, 0, 1]))

    return _lanes(_lanes), emit


@intrinsic
def largest(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        halves = _larger(builder, arguments[0], _shuffle(builder, arguments[0], [2, 3, 0, 1]))
        whole = _larger(builder, halves, _shuffle(builder, halves, [1, 0, 3, 2]))
        return builder.extract_element(whole, ir.IntType(32)(0))

    return types.float64(_lanes), emit
