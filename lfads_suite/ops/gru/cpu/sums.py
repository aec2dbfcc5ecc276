"""The gradients of a GRU's weights, summed inside the backward loop while each step is in the cache.

The rows of a few steps are stacked first, so that each pass over a gradient does enough work. A row holds the
drive's gradient, the previous state, that state after the reset gate, and the inputs that made the drive.
"""

from typing import Any, NamedTuple

from lfads_suite.ops.gru.cpu.cell import Cell, is_padding
from lfads_suite.ops.gru.cpu.sparse import Lookup, append_nonzeros, get_lists, in_panels, sparse_product
from lfads_suite.ops.jit.cache import inline, inner
from lfads_suite.ops.jit.prefetch import NO_FETCH
from lfads_suite.ops.jit.product import padded, product
from lfads_suite.ops.jit.simd import LANES, at_time, load, of_part, offset, store
from lfads_suite.ops.jit.threads import View

STACK_ROWS = 96


class Sums(NamedTuple):
    inputs: int
    total: Any  # out: [part, width + input (+ time, with a lookup), 3 * width in whole panels]; None skips it
    stack: Any  # [part, STACK_ROWS, first_input(width) + dense input]: workspace


@inline
def first_input(width: int) -> int:
    return in_panels(3 * width) + 2 * padded(width)


@inline
def _get_step_rows(sums: Sums, part: int, rows: int, remaining_steps: int) -> View:
    """Its rows of the stack, given the number of steps that remain."""
    return offset(of_part(sums.stack, part), remaining_steps % (STACK_ROWS // rows) * rows, 0)


@inline
def _copy(target: View, source: View, rows: int, columns: int) -> None:
    for i in range(rows):
        for j in range(0, columns, LANES):
            store(target, i, j, columns, load(source, i, j, columns))


@inner
def stack_inputs(
    cell: Cell, sums: Sums, part: int, rows: int, remaining_steps: int, values: View, start: int, count: int
) -> None:
    """Sets this step's inputs from `start` on to values [rows, count]. Call it before `add_step`."""
    if sums.total.address:
        target = offset(_get_step_rows(sums, part, rows, remaining_steps), 0, first_input(cell.width) + start)
        _copy(target, values, rows, count)


@inline
def _transposed(stack: View, column: int) -> View:
    return View(offset(stack, 0, column).address, 1, stack.row)


@inner
def add_step(
    cell: Cell,
    sums: Sums,
    lookup: Lookup,
    d_drive: View,
    part: int,
    first: int,
    rows: int,
    t: int,
    remaining_steps: int,
) -> None:
    if not sums.total.address:
        return
    width, columns = cell.width, 3 * cell.width
    old_column, reset_column = in_panels(columns), in_panels(columns) + padded(width)
    stacked, total = _get_step_rows(sums, part, rows, remaining_steps), of_part(sums.total, part)
    olds, reset_olds = offset(stacked, 0, old_column), offset(stacked, 0, reset_column)
    previous, resets = at_time(cell.previous, first, t), offset(at_time(cell.gates, first, t), 0, width)
    _copy(stacked, d_drive, rows, columns)
    for i in range(rows):
        padding = is_padding(cell, first + i, t)
        for j in range(0, width, LANES):
            old = load(previous, i, j, width)
            store(olds, i, j, width, old)
            store(reset_olds, i, j, width, old if padding else old * load(resets, i, j, width))
    capacity, lists = STACK_ROWS // rows, get_lists(lookup, part, STACK_ROWS)
    if lookup.x.address:
        x, first_row = at_time(lookup.x, first, t), remaining_steps % capacity * rows
        append_nonzeros(lists, x, rows, sums.inputs, stacked.row, first_row, True)
        d_bias = offset(total, width + sums.inputs + t, 0)
        for i in range(rows):
            for j in range(0, columns, LANES):
                store(d_bias, 0, j, columns, load(d_bias, 0, j, columns) + load(d_drive, i, j, columns))

    if remaining_steps % capacity:
        return
    stack, depth = of_part(sums.stack, part), rows * min(capacity, cell.bins - remaining_steps)
    product(total, total, _transposed(stack, old_column), stack, width, depth, 2 * width, NO_FETCH)
    out, d_candidates = offset(total, 0, 2 * width), offset(stack, 0, 2 * width)
    product(out, out, _transposed(stack, reset_column), d_candidates, width, depth, width, NO_FETCH)
    out, inputs = offset(total, width, 0), _transposed(stack, first_input(width))
    if lookup.x.address:
        sparse_product(out, out, lists, stack, sums.inputs, columns)
    elif sums.inputs:
        product(out, out, inputs, stack, sums.inputs, depth, columns, NO_FETCH)
