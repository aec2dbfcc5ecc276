"""The matrix product inside a time loop: a tile of the result is summed in registers.

The right-hand matrix is packed into panels, a few vectors wide, that are read front to back.
Each sum runs in one order whatever the tile, so a row's result does not depend on the other rows.
"""

from functools import lru_cache
from itertools import product as combinations
from typing import Any

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from torch import Tensor

from lfads_suite.ops.jit import simd
from lfads_suite.ops.jit.cache import inline, inner, intrinsic
from lfads_suite.ops.jit.prefetch import Upcoming, fetch
from lfads_suite.ops.jit.simd import FLOATS, INT64, LANES, offset
from lfads_suite.ops.jit.threads import View

TILE_ROWS = 6
TILE_VECTORS = 4 if simd.REGISTERS == 32 else 2
NOTHING = View(0, 0, 0)


def _emit_tile(builder: Any, rows: int, vectors: int, args: Any) -> None:
    out, add, left, panel, _, depth, columns = args
    tail = builder.sub(columns, INT64((vectors - 1) * LANES))
    cells = combinations(range(rows), range(vectors))
    sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}

    def access(view: Any, row: int, v: int, value: Any = None) -> Any:
        pointer = simd.emit_pointer(builder, view, INT64(row), INT64(v * LANES))
        return simd.emit_access(builder, pointer, tail if v == vectors - 1 else None, value)

    for row, column in combinations(range(rows), (*range(0, vectors * LANES, 16), vectors * LANES - 1)):
        simd.emit_prefetch(builder, simd.emit_pointer(builder, out, INT64(row), INT64(column)))
    with cgutils.for_range(builder, depth) as loop:
        starts = [simd.emit_pointer(builder, panel, loop.index, INT64(v * LANES)) for v in range(vectors)]
        right = [simd.emit_access(builder, start) for start in starts]
        column = builder.mul(loop.index, builder.extract_value(left, 2))
        for row in range(rows):
            factor = simd.broadcast(
                builder, builder.load(simd.emit_pointer(builder, left, INT64(row), column))
            )
            for v in range(vectors):
                total = simd.emit_multiply_add(builder, factor, right[v], builder.load(sums[row, v]))
                builder.store(total, sums[row, v])
    with builder.if_then(builder.icmp_signed("!=", builder.extract_value(add, 0), INT64(0))):
        for cell, total in sums.items():
            builder.store(builder.fadd(builder.load(total), access(add, *cell)), total)
    for cell, total in sums.items():
        access(out, *cell, builder.load(total))


@intrinsic
def _tile(typing: Any, out: Any, add: Any, left: Any, panel: Any, rows: Any, depth: Any, columns: Any) -> Any:
    """Unrolled code for every shape of tile, and a jump to the right one."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vectors = builder.udiv(builder.add(args[6], INT64(LANES - 1)), INT64(LANES))
        done = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(args[4], INT64(TILE_VECTORS)), vectors), done)
        for height, width in combinations(range(1, TILE_ROWS + 1), range(1, TILE_VECTORS + 1)):
            block = builder.append_basic_block()
            switch.add_case(INT64(height * TILE_VECTORS + width), block)
            builder.position_at_end(block)
            _emit_tile(builder, height, width, args)
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(out, add, left, panel, types.int64, types.int64, types.int64), emit


@inline
def padded(columns: int) -> int:
    return (columns + LANES - 1) // LANES * LANES


@inline
def _count_panels(columns: int) -> int:
    return (columns + TILE_VECTORS * LANES - 1) // (TILE_VECTORS * LANES)


@inline
def _panel_width(remaining: int) -> int:
    """Panels are of nearly equal width, since a narrow last one would be slow."""
    vectors, panels = (remaining + LANES - 1) // LANES, _count_panels(remaining)
    return (vectors + panels - 1) // panels * LANES


@inner
def product(
    out: View, add: View, left: View, packed: View, rows: int, depth: int, columns: int, upcoming: Upcoming
) -> None:
    """out = add + left [rows, depth] @ packed [depth, columns]. `add` may be `out` or NOTHING.

    `packed` is a flat tensor from `pack`, or else a matrix whose rows are padded to whole vectors.
    """
    if not rows or not columns:
        return
    # Tiles are of nearly equal height: one of under four rows has too few sums to hide the adder's latency.
    tile_count = (rows + TILE_ROWS - 1) // TILE_ROWS
    min_height, taller_count = divmod(rows, tile_count)
    fetch_rows = max(upcoming[0].rows, upcoming[1].rows, upcoming[2].rows)
    total_tiles = tile_count * _count_panels(columns)
    column, fetched, fetch_step = 0, 0, (fetch_rows + total_tiles - 1) // total_tiles
    while column < columns:
        width = _panel_width(columns - column)
        in_panels = View(packed.address + 4 * column * depth, width, 1)
        panel = in_panels if packed.row == 1 else offset(packed, 0, column)
        row = 0
        for tile in range(tile_count):
            height = min_height + (tile < taller_count)
            if fetched < fetch_rows:
                fetch(upcoming, fetched, fetched + fetch_step)
                fetched += fetch_step
            target, term = offset(out, row, column), offset(add, row, column)
            _tile(target, term, offset(left, row, 0), panel, height, depth, min(width, columns - column))
            row += height
        column += width


@lru_cache(maxsize=64)
def get_packing_order(shape: tuple[int, int], start: int, stop: int | None, transposed: bool) -> Tensor:
    indices = np.arange(shape[0] * shape[1], dtype=np.int32).reshape(shape)[:, start:stop]
    indices, panels = indices.T if transposed else indices, []
    indices = np.pad(
        indices, ((0, 0), (0, -indices.shape[1] % LANES))
    )  # the padding's products are never stored
    while indices.shape[1]:
        panel, indices = np.hsplit(indices, [_panel_width(indices.shape[1])])
        panels.append(panel.ravel())
    return torch.from_numpy(np.concatenate(panels or [indices.ravel()]))


def pack(matrix: Tensor, transposed: bool, start: int = 0, stop: int | None = None) -> Tensor:
    """matrix[:, start:stop], or its transpose, as the right-hand side of `product`."""
    return matrix.reshape(-1).index_select(0, get_packing_order(matrix.shape, start, stop, transposed))
