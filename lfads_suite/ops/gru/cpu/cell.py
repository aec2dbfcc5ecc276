"""One GRU step for a group of trials, forward and backward, inside a kernel."""

from typing import Any, NamedTuple

import numpy as np

from lfads_suite.ops.gru.reference import STATE_CLIP
from lfads_suite.ops.jit.cache import inline, inner
from lfads_suite.ops.jit.prefetch import NOWHERE, Region, region
from lfads_suite.ops.jit.product import NOTHING, product
from lfads_suite.ops.jit.simd import (
    LANES,
    at_time,
    clip,
    if_greater,
    load,
    offset,
    scalars,
    sigmoid,
    store,
    tanh,
)
from lfads_suite.ops.jit.threads import View


class Cell(NamedTuple):
    """A GRU's weights and history. The weights are packed, and transposed for the backward loop."""

    bins: int
    width: int
    to_gates: Any
    to_candidate: Any
    lengths: Any  # [trial] int32, or None if there is no padding
    states: Any  # this and the next two: [trial, time, ...], as in `fused.Trace`
    gates: Any
    previous: Any
    reset_states: Any  # [trial, width]: workspace


class CellGradients(NamedTuple):
    states: Any  # in: [trial, time, width] or None
    drive: Any  # out: [trial, time, 3 * width]
    carried: Any  # [trial, width]: with respect to the state, from the last one back to the initial one
    workspace: Any  # [trial, width]


@inline
def is_padding(cell: Cell, trial: int, t: int) -> bool:
    return cell.lengths.address != 0 and t >= scalars(cell.lengths, np.int32)[trial]


@inner
def step_forward(
    cell: Cell, state: View, drive: View, next_drive: Region, first: int, rows: int, t: int, next_t: int
) -> View:
    """From state [rows, width] and drive [rows, 3 * width] to the new state, which is returned."""
    width = cell.width
    updates = at_time(cell.gates, first, t)
    resets, candidates = offset(updates, 0, width), offset(updates, 0, 2 * width)
    states, previous = at_time(cell.states, first, t), at_time(cell.previous, first, t)
    reset_states = offset(cell.reset_states, first, 0)

    upcoming = next_drive, region(cell.gates, first, rows, next_t, 3 * width), NOWHERE
    product(updates, drive, state, cell.to_gates, rows, width, 2 * width, upcoming)
    for i in range(rows):
        for j in range(0, 2 * width, LANES):
            store(updates, i, j, 2 * width, sigmoid(load(updates, i, j, 2 * width)))
    for i in range(rows):
        for j in range(0, width, LANES):
            old = load(state, i, j, width)
            store(previous, i, j, width, old)
            store(reset_states, i, j, width, load(resets, i, j, width) * old)

    next_states = region(cell.states, first, rows, next_t, width)
    upcoming = next_states, region(cell.previous, first, rows, next_t, width), NOWHERE
    product(
        candidates, offset(drive, 0, 2 * width), reset_states, cell.to_candidate, rows, width, width, upcoming
    )
    for i in range(rows):
        if is_padding(cell, first + i, t):
            for j in range(0, width, LANES):
                store(states, i, j, width, load(state, i, j, width))
            continue
        for j in range(0, width, LANES):
            update, candidate = load(updates, i, j, width), tanh(load(candidates, i, j, width))
            new = update * load(state, i, j, width) + (1.0 - update) * candidate
            store(candidates, i, j, width, candidate)
            store(states, i, j, width, clip(new, -STATE_CLIP, STATE_CLIP))
    return states


@inner
def step_backward(
    cell: Cell, d: CellGradients, needed: Region, first: int, rows: int, t: int, next_t: int
) -> View:
    """Takes `d.carried` back through step t, and returns that step's rows of `d.drive`. Fetches `needed`."""
    width = cell.width
    updates, d_updates = at_time(cell.gates, first, t), at_time(d.drive, first, t)
    resets, candidates = offset(updates, 0, width), offset(updates, 0, 2 * width)
    d_resets, d_candidates = offset(d_updates, 0, width), offset(d_updates, 0, 2 * width)
    previous, d_states = at_time(cell.previous, first, t), at_time(d.states, first, t)
    carried, d_reset_states = offset(d.carried, first, 0), offset(d.workspace, first, 0)

    for i in range(rows):
        padding = is_padding(cell, first + i, t)
        for j in range(0, width, LANES):
            d_new = load(carried, i, j, width)
            if d.states.address:
                d_new = d_new + load(d_states, i, j, width)
            if padding:
                store(carried, i, j, width, d_new)
                store(d_updates, i, j, width, 0.0)
                store(d_resets, i, j, width, 0.0)
                store(d_candidates, i, j, width, 0.0)
                continue
            update, candidate = load(updates, i, j, width), load(candidates, i, j, width)
            old = load(previous, i, j, width)
            new = update * old + (1.0 - update) * candidate
            d_new = if_greater(new * new, STATE_CLIP * STATE_CLIP, 0.0, d_new)
            d_candidate = d_new * (1.0 - update)
            store(carried, i, j, width, d_new * update)
            store(d_updates, i, j, width, d_candidate * update * (old - candidate))
            store(d_candidates, i, j, width, d_candidate * (1.0 - candidate * candidate))

    upcoming = (
        region(cell.previous, first, rows, next_t, width),
        region(d.states, first, rows, next_t, width),
        NOWHERE,
    )
    product(d_reset_states, NOTHING, d_candidates, cell.to_candidate, rows, width, width, upcoming)
    for i in range(rows):
        if is_padding(cell, first + i, t):
            continue
        for j in range(0, width, LANES):
            reset = load(resets, i, j, width)
            d_old = load(d_reset_states, i, j, width) * reset
            store(d_resets, i, j, width, d_old * (1.0 - reset) * load(previous, i, j, width))
            store(carried, i, j, width, load(carried, i, j, width) + d_old)

    upcoming = (
        region(cell.gates, first, rows, next_t, 3 * width),
        region(d.drive, first, rows, next_t, 3 * width),
        needed,
    )
    product(carried, carried, d_updates, cell.to_gates, rows, 2 * width, width, upcoming)
    return d_updates
