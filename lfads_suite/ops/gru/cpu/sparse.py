"""Products inside a kernel that skip the zeros of their left side, as in spike counts."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from lfads_suite.ops.jit.cache import inline, inner, intrinsic
from lfads_suite.ops.jit.simd import (
    INT32,
    INT64,
    LANES,
    at_time,
    broadcast,
    count_trailing_zeros,
    emit_access,
    emit_multiply_add,
    emit_pointer,
    find_nonzero_lanes,
    load,
    offset,
    prefetch,
    scalars,
)
from lfads_suite.ops.jit.threads import View

PANEL = min(64, 8 * LANES)  # columns that are summed in registers at once
PREFETCH_ROWS = 4


class Lookup(NamedTuple):
    """One direction of a `reference.SparseDrive`."""

    inputs: int
    x: Any  # [trial, time, input], or None if the drive is given
    table: Any  # [input + time, 3 * width in whole panels]; None in the backward loop
    counts: Any  # [part, list] int32, initially zero: workspace for `Lists`
    lists: Any  # [part, count_workspace_entries]: likewise


class Lists(NamedTuple):
    """A sparse matrix, as one list of (offset in the right-hand matrix, value) pairs for each row."""

    counts: View  # [row] int32
    entries: View  # [row, pair]


@inline
def in_panels(columns: int) -> int:
    return (columns + PANEL - 1) // PANEL * PANEL


@intrinsic
def _sum_panel(typing: Any, out: Any, add: Any, right: Any, entries: Any, count: Any) -> Any:
    """out = add + the sum of value * right[offset:] over `count` (offset, value) pairs, for `PANEL` columns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, add, right, entries, count = args
        columns = [INT64(column) for column in range(0, PANEL, LANES)]

        def access(view: Any, column: Any, value: Any = None) -> Any:
            return emit_access(builder, emit_pointer(builder, view, INT64(0), column), None, value)

        sums = [cgutils.alloca_once_value(builder, access(add, column)) for column in columns]
        with cgutils.for_range(builder, count) as loop:
            start, value = (
                builder.load(emit_pointer(builder, entries, loop.index, INT64(i))) for i in (0, 1)
            )
            start, factor = builder.sext(builder.bitcast(start, INT32), INT64), broadcast(builder, value)
            for column, total in zip(columns, sums, strict=True):
                term = access(right, builder.add(start, column))
                builder.store(emit_multiply_add(builder, factor, term, builder.load(total)), total)
        for column, total in zip(columns, sums, strict=True):
            access(out, column, builder.load(total))

    return types.void(out, add, right, entries, types.int64), emit


@inline
def _get_list_stride(capacity: int) -> int:
    """Return the numbers from one list to the next: an odd count of cache lines, which uses all cache sets."""
    return ((capacity + 7) // 8 | 1) * 16


def count_workspace_entries(input_count: int, row_count: int) -> int:
    """Return the size of one part's `Lookup.lists`, for up to `row_count` rows of x."""
    return max(row_count * _get_list_stride(input_count), input_count * _get_list_stride(row_count))


@inline
def get_lists(lookup: Lookup, part: int, capacity: int) -> Lists:
    entries = View(offset(lookup.lists, part, 0).address, _get_list_stride(capacity), 2)
    return Lists(offset(lookup.counts, part, 0), entries)


@inner
def append_nonzeros(
    lists: Lists, x: View, rows: int, columns: int, stride: int, first_row: int, is_transposed: bool
) -> None:
    """Append the non-zero entries of x [rows, columns] to the lists of their rows, or of their columns.

    `stride` is that of the rows of the right-hand matrix. Row 0 of x is row `first_row` of the sparse matrix.
    """
    counts = scalars(lists.counts, np.int32)
    for i in range(rows):
        values = scalars(offset(x, i, 0), np.float32)
        for start in range(0, columns, 64):
            bits = 0
            for j in range(start, min(start + 64, columns), LANES):
                bits |= find_nonzero_lanes(load(x, i, j, columns)) << (j - start)
            while bits:
                k, bits = start + count_trailing_zeros(bits), bits & (bits - 1)
                index, position = (k, first_row + i) if is_transposed else (first_row + i, k)
                entry = offset(lists.entries, index, counts[index])
                scalars(entry, np.int32)[0], scalars(entry, np.float32)[1] = position * stride, values[k]
                counts[index] += 1


@inner
def sparse_product(out: View, add: View, left: Lists, right: View, rows: int, columns: int) -> None:
    """out = add + left @ right, then empty `left`. The rows of the dense matrices must have room for whole panels.

    All rows use one panel of `right` while it is in the cache.
    """
    counts = scalars(left.counts, np.int32)
    for j in range(0, columns, PANEL):
        for i in range(rows):
            for column in range(j, j + PANEL, 16):
                prefetch(add, i + PREFETCH_ROWS, column)
            entries = View(offset(left.entries, i, 0).address, 2, 1)
            _sum_panel(offset(out, i, j), offset(add, i, j), offset(right, 0, j), entries, counts[i])
    for i in range(rows):
        counts[i] = 0


@inline
def look_up(lookup: Lookup, part: int, drive: View, first: int, rows: int, t: int, columns: int) -> None:
    """Fills drive [rows, columns] for bin t."""
    lists, bias = (
        get_lists(lookup, part, lookup.inputs),
        View(offset(lookup.table, lookup.inputs + t, 0).address, 0, 1),
    )
    append_nonzeros(lists, at_time(lookup.x, first, t), rows, lookup.inputs, lookup.table.row, 0, False)
    sparse_product(drive, bias, lists, lookup.table, rows, columns)
