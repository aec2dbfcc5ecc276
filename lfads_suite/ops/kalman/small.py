"""Float64 algebra on small matrices, for the kernels.

Every axis of the state is padded with zeros to a multiple of `LANES`; `size` is its true length.
Numba's own loops do not vectorise at these sizes and BLAS calls cost more than the arithmetic.
"""

import math
from itertools import batched
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lfads_suite.ops.jit.cache import inline, inner
from lfads_suite.ops.jit.simd import AVX512

LANES = 8
_DOUBLES, _INT32, _INT64 = ir.VectorType(ir.DoubleType(), LANES), ir.IntType(32), ir.IntType(64)
_REGISTER_ROWS = LANES if AVX512 else LANES // 2  # the rows of a tile whose sums fit in the registers
_FUSE = ["contract"]
_intrinsic: Any = intrinsic  # its callers leave out the first argument


@_intrinsic
def _tile(typing: Any, out: Any, add: Any, scale: Any, left: Any, right: Any, corner: Any, depth: Any) -> Any:
    """`multiply` for LANES columns of LANES rows (or of the only row), summed in registers."""
    row_count = LANES if out.ndim == 2 else 1

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        top, column = cgutils.unpack_tuple(builder, args[5])

        def pointer(position: int, *indices: Any) -> Any:
            array_type = signature.args[position]
            array = context.make_array(array_type)(context, builder, args[position])
            return cgutils.get_item_pointer(context, builder, array_type, array, indices[-array_type.ndim :])

        def vector(position: int, row: Any) -> Any:
            return builder.bitcast(pointer(position, row, column), _DOUBLES.as_pointer())

        def broadcast_scalar(number: Any) -> Any:
            first = builder.insert_element(_DOUBLES(ir.Undefined), number, _INT32(0))
            return builder.shuffle_vector(first, first, ir.VectorType(_INT32, LANES)(None))

        for rows in batched(range(row_count), _REGISTER_ROWS):
            numbers = [builder.add(top, _INT64(row)) for row in rows]
            sums = [cgutils.alloca_once_value(builder, _DOUBLES(None)) for _ in rows]
            with cgutils.for_range(builder, args[6]) as loop:
                values = builder.load(vector(4, loop.index), align=8)
                for row, total in zip(numbers, sums, strict=True):
                    term = builder.fmul(
                        broadcast_scalar(builder.load(pointer(3, row, loop.index))), values, flags=_FUSE
                    )
                    builder.store(builder.fadd(builder.load(total), term, flags=_FUSE), total)
            for row, total in zip(numbers, sums, strict=True):
                result = builder.fmul(broadcast_scalar(args[2]), builder.load(total), flags=_FUSE)
                result = builder.fadd(builder.load(vector(1, row), align=8), result, flags=_FUSE)
                builder.store(result, vector(0, row), align=8)

    return types.void(out, add, types.float64, left, right, types.UniTuple(types.int64, 2), types.int64), emit


@inner
def multiply(out: Any, add: Any, scale: float, left: Any, right: Any, depth: int) -> None:
    """out = add + scale * left[:, :depth] @ right[:depth]. Only left may be transposed; add may be out."""
    for row in range(0, len(out), LANES):
        for column in range(0, len(out), LANES):
            _tile(out, add, scale, left, right, (row, column), depth)


@inline
def apply(out: Any, add: Any, scale: float, vectors: Any, matrix: Any, size: int) -> None:
    """out = add + scale * vectors @ matrix, for one vector or for LANES of them as rows."""
    for column in range(0, len(matrix), LANES):
        _tile(out, add, scale, vectors, matrix, (0, column), size)


@inner
def blend(out: Any, add: Any, scale: float, matrix: Any) -> None:
    """out = add + scale * matrix."""
    result, first, second = out.flat, add.flat, matrix.flat
    for i in range(out.size):
        result[i] = first[i] + scale * second[i]


@inner
def symmetrise(matrix: Any, size: int) -> None:
    for i in range(size):
        for j in range(i):
            matrix[i, j] = matrix[j, i] = (matrix[i, j] + matrix[j, i]) / 2


@inner
def sweep(matrix: Any, sign: float, workspace: Any, size: int) -> float:
    """Replaces a symmetric matrix by minus its inverse, exactly symmetric, and returns log |det|.

    `sign * matrix` must be positive definite; otherwise everything becomes NaN.
    """
    log_det, det = 0.0, 1.0
    for k in range(size):
        pivot = matrix[k, k] if sign * matrix[k, k] > 0 else np.nan
        for j in range(len(matrix)):
            workspace[0, j] = matrix[k, j]
        reciprocal = 1 / pivot
        multiply(matrix, matrix, -reciprocal, workspace.T, workspace, 1)
        for j in range(size):
            matrix[k, j] = matrix[j, k] = workspace[0, j] * reciprocal
        matrix[k, k] = -reciprocal
        det *= abs(pivot)
        if not 1e-100 < det < 1e100:
            log_det, det = log_det + math.log(det), 1.0
    return log_det + math.log(det)
