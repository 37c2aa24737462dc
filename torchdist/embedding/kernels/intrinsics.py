"""What the loops need and Numba lacks: raw pointers, prefetching, and SIMD vectors as values.

The compiler's own vectorised loops pay off only for rows far wider than a table's.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic, models, overload, register_model

VECTOR_BYTES = 32

_INT32 = ir.IntType(32)
_intrinsic: Callable[[Callable[..., Any]], Any] = intrinsic
# The loops check no bounds: their callers have. NaN and infinity keep their meaning.
_OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy"}
jit: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(**_OPTIONS)
inlined: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(inline="always", **_OPTIONS)


class Vector(numba.types.Type):  # type: ignore[misc]
    """Numba's type of one register of floats."""

    def __init__(self, dtype: Any) -> None:
        self.dtype, self.lanes = dtype, VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype})")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """LLVM's type for it."""

    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(
            manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes)
        )


register_model(Vector)(_VectorModel)


@_intrinsic
def pointer(typing: Any, address: Any, like: Any) -> Any:
    """To elements of that array's dtype."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(like.dtype)(numba.int64, like), generate


@_intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to_bytes = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [to_bytes, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [to_bytes], kind)
        builder.call(function, [builder.inttoptr(arguments[0], to_bytes), _INT32(0), _INT32(3), _INT32(1)])
        return context.get_dummy_value()

    return numba.void(numba.int64), generate


@_intrinsic
def spread(typing: Any, value: Any) -> Any:
    """A vector with this number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = context.get_value_type(signature.return_type)
        first = builder.insert_element(kind(None), arguments[0], _INT32(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_INT32, kind.count)(None))

    return Vector(value)(value), generate


def _by_lanes(
    builder: Any, count: Any, lanes: int, whole: Callable[[], Any], one: Callable[[int], Any]
) -> None:
    """Emits `whole` for a count that fills the vector, and otherwise `one` for each lane below the count."""
    with builder.if_else(builder.icmp_signed(">=", count, count.type(lanes)), likely=True) as (full, short):
        with full:
            whole()
        with short:
            for lane in range(lanes - 1):
                with builder.if_then(builder.icmp_signed(">", count, count.type(lane))):
                    one(lane)


@_intrinsic
def load(typing: Any, row: Any, column: Any, width: Any) -> Any:
    """The vector that starts at that column. Lanes past the row's width are 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, start = context.get_value_type(signature.return_type), builder.gep(arguments[0], [arguments[1]])
        result = numba.core.cgutils.alloca_once_value(builder, kind(None))

        def whole() -> None:
            builder.store(builder.load(builder.bitcast(start, kind.as_pointer()), align=1), result)

        def one(lane: int) -> None:
            value = builder.load(builder.gep(start, [_INT32(lane)]))
            builder.store(builder.insert_element(builder.load(result), value, _INT32(lane)), result)

        _by_lanes(builder, builder.sub(arguments[2], arguments[1]), kind.count, whole, one)
        return builder.load(result)

    return Vector(row.dtype)(row, numba.int64, numba.int64), generate


@_intrinsic
def store(typing: Any, row: Any, column: Any, width: Any, vector: Any) -> Any:
    """The reverse of `load`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, values = builder.gep(arguments[0], [arguments[1]]), arguments[3]

        def whole() -> None:
            builder.store(values, builder.bitcast(start, values.type.as_pointer()), align=1)

        def one(lane: int) -> None:
            builder.store(builder.extract_element(values, _INT32(lane)), builder.gep(start, [_INT32(lane)]))

        _by_lanes(builder, builder.sub(arguments[2], arguments[1]), values.type.count, whole, one)
        return context.get_dummy_value()

    return numba.void(row, numba.int64, numba.int64, vector), generate


@_intrinsic
def root(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(arguments[0].type, [arguments[0].type])
        name = f"llvm.sqrt.v{vector.lanes}f{vector.dtype.bitwidth}"
        return builder.call(numba.core.cgutils.get_or_insert_function(builder.module, kind, name), arguments)

    return vector(vector), generate


@_intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, lanes = arguments[0], vector.lanes
        while lanes := lanes // 2:
            swapped = ir.VectorType(_INT32, vector.lanes)([lane ^ lanes for lane in range(vector.lanes)])
            values = builder.fadd(values, builder.shuffle_vector(values, values, swapped))
        return builder.extract_element(values, _INT32(0))

    return vector.dtype(vector), generate


def _define(function: Any, instruction: str) -> None:
    @_intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=["contract"])

        return left(left, right), generate

    def choose(left: Any, right: Any) -> Any:
        def implement(left: Any, right: Any) -> Any:
            return apply(left, right)

        return implement if isinstance(left, Vector) and left == right else None

    overload(function)(choose)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
