"""A Numba type for one vector register of float32, with loads, stores, arithmetic and activations.

Each lane gets the same instructions wherever it lies, so a result never depends on its neighbours.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from lfads_suite.ops.jit.cache import TARGET, inline, intrinsic
from lfads_suite.ops.jit.threads import View

_TRIPLE, _, _FEATURES = TARGET
AVX512 = "+avx512f" in _FEATURES.split(",")
LANES = 16 if AVX512 else 8 if "+avx" in _FEATURES.split(",") else 4
REGISTERS = 32 if AVX512 or _TRIPLE.startswith(("aarch64", "arm64")) else 16

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)


class Vector(types.Type):
    pass


vector = Vector("Vector")
register_model(Vector)(lambda manager, value_type: models.PrimitiveModel(manager, value_type, FLOATS))


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    value_type = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, value_type, name), args)


def broadcast(builder: Any, scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, INT32(0)), empty, INTS(None))


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def emit_pointer(builder: Any, view: Any, row: Any, column: Any) -> Any:
    start = builder.inttoptr(builder.extract_value(view, 0), FLOAT.as_pointer())
    return builder.gep(start, [builder.add(builder.mul(row, builder.extract_value(view, 1)), column)])


def emit_prefetch(builder: Any, pointer: Any) -> None:
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(3), INT32(1))


def emit_access(builder: Any, pointer: Any, count: Any = None, value: Any = None) -> Any:
    """Stores `value`, or loads without one, touching the first `count` lanes only. Others load as zero."""
    pointer = builder.bitcast(pointer, FLOATS.as_pointer())

    def whole() -> Any:
        return builder.load(pointer, align=4) if value is None else builder.store(value, pointer, align=4)

    def masked() -> Any:
        limit = broadcast(builder, builder.trunc(count, INT32))
        mask = builder.icmp_signed("<", INTS(list(range(LANES))), limit)
        if value is None:
            name = f"llvm.masked.load.v{LANES}f32.p0"
            return call(builder, name, FLOATS, pointer, INT32(4), mask, FLOATS(None))
        return call(
            builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, pointer, INT32(4), mask
        )

    if count is None:
        return whole()
    if AVX512:  # elsewhere masks are slow, so they are kept for the tail
        return masked()
    loaded = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(builder.icmp_signed(">=", count, INT64(LANES)), likely=True) as branches:
        for branch, access in zip(branches, (whole, masked), strict=True):
            with branch:
                result = access()
                if value is None:
                    builder.store(result, loaded)
    return builder.load(loaded)


def _vectors(context: Any, builder: Any, value_types: Any, args: Any) -> list[Any]:
    return [
        arg
        if value_type == vector
        else broadcast(builder, context.cast(builder, arg, value_type, types.float32))
        for value_type, arg in zip(value_types, args, strict=True)
    ]


def _define(operation: Any, instruction: str) -> None:
    type_callable(operation)(lambda context: lambda a, b: vector if vector in (a, b) else None)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = _vectors(context, builder, signature.args, args)
        return getattr(builder, instruction)(*operands, flags=["contract"])

    for value_types in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(operation, *value_types)(emit)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _instruction)


@intrinsic
def load(typing: Any, view: Any, row: Any, column: Any, width: Any) -> Any:
    """view[row, column : column + LANES], with zeros from `width` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_access(builder, emit_pointer(builder, *args[:3]), builder.sub(args[3], args[2]))

    return vector(view, types.int64, types.int64, types.int64), emit


@intrinsic
def store(typing: Any, view: Any, row: Any, column: Any, width: Any, value: Any) -> Any:
    """view[row, column : min(column + LANES, width)] = value, a vector or a number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (values,) = _vectors(context, builder, signature.args[4:], args[4:])
        emit_access(builder, emit_pointer(builder, *args[:3]), builder.sub(args[3], args[2]), values)

    return types.void(view, types.int64, types.int64, types.int64, value), emit


@intrinsic
def prefetch(typing: Any, view: Any, row: Any, column: Any) -> Any:
    """Starts to fetch view[row, column] into the cache. Any address is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, emit_pointer(builder, *args))

    return types.void(view, types.int64, types.int64), emit


@intrinsic
def scalars(typing: Any, view: Any, value_type: Any) -> Any:
    """The view's memory as a flat sequence of `value_type`, such as np.int32."""
    result = types.CPointer(value_type.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(builder.extract_value(args[0], 0), context.get_value_type(result))

    return result(view, value_type), emit


@intrinsic
def if_greater(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane, `then` if a > b. A NaN takes `otherwise`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, then, otherwise = _vectors(context, builder, signature.args, args)
        return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)

    return vector(a, b, then, otherwise), emit


@intrinsic
def find_nonzero_lanes(typing: Any, values: Any) -> Any:
    """Return an integer with one bit set for each lane that is not zero. NaN is not zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_nonzero = builder.fcmp_unordered("!=", args[0], FLOATS(None))
        return builder.zext(builder.bitcast(is_nonzero, ir.IntType(LANES)), INT64)

    return types.int64(vector), emit


@intrinsic
def count_trailing_zeros(typing: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.cttz(
        args[0], cgutils.true_bit
    )


@intrinsic
def _power_of_two(typing: Any, shifted: Any) -> Any:
    """2 ** n from n + _ROUNDER, whose lowest bits are n's biased exponent."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(args[0], INTS), INTS([23] * LANES)), FLOATS)

    return vector(vector), emit


@inline
def offset(view: View, row: int, column: int) -> View:
    """view[row:, column:] of a matrix."""
    return View(view.address + 4 * (row * view.row + column * view.step), view.row, view.step)


@inline
def at_time(view: View, first: int, t: int) -> View:
    """view[first:, t] of [trial, time, feature]."""
    return View(view.address + 4 * (first * view.row + t * view.step), view.row, 1)


@inline
def of_part(view: View, part: int) -> View:
    """view[part] of [part, row, column]."""
    return View(view.address + 4 * part * view.row, view.step, 1)


@inline
def clip(x: Any, low: float, high: float) -> Any:
    """Keeps NaN."""
    x = if_greater(x, high, high, x)
    return if_greater(low, x, low, x)


_ROUNDER = 1.5 * 2**23 + 127  # adding it rounds a float32 to a whole number
_LN2_HIGH = 355 / 512  # has few bits, so its whole multiples are exact
_LN2_LOW, _LOG2_E = math.log(2) - _LN2_HIGH, 1 / math.log(2)


@inline
def _split_exp(x: Any) -> tuple[Any, Any]:
    """exp(x) as scale * (1 + rest): a power of two, and the Taylor series of what remains."""
    shifted = x * _LOG2_E + _ROUNDER
    n = shifted - _ROUNDER
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    rest = r + r * r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720)))))
    return _power_of_two(shifted), rest


@inline
def exp(x: Any) -> Any:
    scale, rest = _split_exp(clip(x, -88.0, 89.0))  # the limits give scales of zero and infinity
    return scale * (1.0 + rest)


@inline
def sigmoid(x: Any) -> Any:
    return 1.0 / (1.0 + exp(0.0 - x))


@inline
def tanh(x: Any) -> Any:
    scale, rest = _split_exp(clip(x + x, -20.0, 20.0))
    expm1 = scale * rest + (scale - 1.0)
    return expm1 / (expm1 + 2.0)
