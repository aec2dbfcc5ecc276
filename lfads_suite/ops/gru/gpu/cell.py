# mypy: disable-error-code="no-untyped-def, assignment"
"""Vector-matrix products and the GRU cell, for a program that owns one trial.

Vectors are padded with zeros to a power of two. Upper-case arguments are `plan.Matrix` constants.
A vector enters a product through `workspace`, the program's own row of memory, where it can be joined
to another and read in slices, which Triton's register tensors do not allow.
"""

import triton
import triton.language as tl

from lfads_suite.ops.gru.reference import STATE_CLIP

CLIP = tl.constexpr(STATE_CLIP)


@triton.jit
def read(pointer, M: tl.constexpr, present=True):
    """A vector as wide as one group of M's columns; zero if not `present`."""
    columns = tl.arange(0, M.block)
    return tl.load(pointer + columns, columns < M.columns * present, 0.0)


@triton.jit
def write(pointer, vector, M: tl.constexpr, enabled=True):
    columns = tl.arange(0, M.block)
    tl.store(pointer + columns, vector, columns < M.columns * enabled)


@triton.jit
def read_gates(pointer, M: tl.constexpr, present=True):
    update = read(pointer, M, present)
    return update, read(pointer + M.columns, M, present), read(pointer + 2 * M.columns, M, present)


@triton.jit
def _tiles(pointer, first_row, M: tl.constexpr):
    lanes = tl.arange(0, M.groups * M.block)[None, :]
    rows = tl.arange(0, M.tile_rows)[:, None]
    pointers = (
        pointer + first_row * M.stride + (rows * M.stride + lanes // M.block * M.columns + lanes % M.block)
    )
    tiles = ()
    for i in tl.static_range(tl.constexpr(M.tiles)):
        inside = (rows < M.rows - i * M.tile_rows - first_row) & (lanes % M.block < M.columns)
        tiles += (tl.load(pointers + i * M.tile_rows * M.stride, inside, 0.0, cache_modifier=M.cache),)
    return tiles


@triton.jit
def hold(pointer, M: tl.constexpr):
    """What `product` takes as weights: the matrix itself if it stays in registers, else its address."""
    return _tiles(pointer, 0, M) if M.held else pointer


@triton.jit
def _accumulate(total, workspace, first_row, tiles, M: tl.constexpr):
    rows = tl.arange(0, M.tile_rows)[:, None]
    for i in tl.static_range(tl.constexpr(M.tiles)):
        inside = rows < M.rows - i * M.tile_rows - first_row
        total += tl.load(workspace + first_row + rows + i * M.tile_rows, inside, 0.0) * tiles[i]
    return total


@triton.jit
def product(workspace, weights, M: tl.constexpr):
    """workspace[:M.rows] @ weights. The barriers make it safe to write `workspace` between any two products."""
    total = tl.full((M.tile_rows, M.groups * M.block), 0.0, tl.float32)
    tl.debug_barrier()
    if M.held:
        total = _accumulate(total, workspace, 0, weights, M)
    else:
        for row in range(0, M.rows, M.tiles * M.tile_rows):
            total = _accumulate(total, workspace, row, _tiles(weights, row, M), M)
    tl.debug_barrier()
    return tl.sum(total, 0)


@triton.jit
def product_pair(workspace, weights, M: tl.constexpr):
    return tl.split(tl.trans(tl.reshape(product(workspace, weights, M), (2, M.block))))


@triton.jit
def step(state, drive, weights, workspace, trace, row, record, GATES: tl.constexpr, CANDIDATE: tl.constexpr):
    """The next state. The cell's input, if it has one, must lie in `workspace` after room for the state."""
    write(workspace, state, GATES)
    update, reset = product_pair(workspace, weights[0], GATES)
    update, reset = tl.sigmoid(drive[0] + update), tl.sigmoid(drive[1] + reset)
    write(workspace, reset * state, GATES)
    candidate = 2 * tl.sigmoid(2 * (drive[2] + product(workspace, weights[1], CANDIDATE))) - 1  # tanh

    at = row * GATES.columns
    write(trace.gates + 3 * at, update, GATES, record)
    write(trace.gates + 3 * at + GATES.columns, reset, GATES, record)
    write(trace.gates + 3 * at + 2 * GATES.columns, candidate, GATES, record)
    write(trace.previous + at, state, GATES, record)
    write(trace.reset_states + at, reset * state, GATES, record)
    return tl.clamp(update * state + (1 - update) * candidate, -CLIP, CLIP, tl.PropagateNan.ALL)


@triton.jit
def load_trace(trace, row, M: tl.constexpr, present=True):
    """What `step_back` needs of a step's record."""
    update, reset, candidate = read_gates(trace.gates + 3 * row * M.columns, M, present)
    return update, reset, candidate, read(trace.previous + row * M.columns, M, present)


@triton.jit
def step_back(d_state, saved, weights, workspace, d_drive, GATES: tl.constexpr, CANDIDATE: tl.constexpr):
    """The gradient of the previous state. That of the drive goes to `d_drive` and stays in `workspace`."""
    update, reset, candidate, previous = saved
    d_state = tl.where(tl.abs(update * previous + (1 - update) * candidate) <= CLIP, d_state, 0.0)
    d_candidate = d_state * (1 - update) * (1 - candidate * candidate)
    d_update = d_state * (previous - candidate) * update * (1 - update)
    write(workspace, d_update, GATES)
    write(workspace + 2 * GATES.columns, d_candidate, GATES)
    write(d_drive, d_update, GATES)
    write(d_drive + 2 * GATES.columns, d_candidate, GATES)
    d_reset_state = product(workspace + 2 * GATES.columns, weights[1], CANDIDATE)
    d_reset = d_reset_state * previous * reset * (1 - reset)
    write(workspace + GATES.columns, d_reset, GATES)
    write(d_drive + GATES.columns, d_reset, GATES)
    return d_state * update + d_reset_state * reset + product(workspace, weights[0], GATES)
