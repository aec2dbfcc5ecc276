"""How a program, which owns one trial, reads each weight matrix. Decided from the widths alone."""

from dataclasses import dataclass, replace

from triton import cdiv, next_power_of_2

MAX_WIDTH = 512
WORKSPACE_FLOATS = 3 * MAX_WIDTH  # the longest vector is the gradient of a drive
WARPS = 4  # more would make each sum across warps slower
LOAD_FLOATS = 4  # one thread's widest load
MIN_BLOCK = 16
LOADS_IN_FLIGHT = 16  # for each thread, when a matrix is re-read at every bin
HELD_FLOATS = 192  # registers of each thread that may hold weights
HELD_FLOATS_WITH_CONTROLLER = 96  # this loop keeps more vectors alive
CACHED_BYTES = 180_000  # weights that may compete for L1; more would evict each other before their next use


@dataclass(frozen=True)
class Matrix:
    """`groups` adjacent blocks of [rows, columns], multiplied by one vector. A compile-time constant."""

    rows: int
    columns: int
    stride: int
    groups: int
    block: int  # columns, padded
    tile_rows: int  # a tile is one load by every thread
    tiles: int  # tiles in one pass
    passes: int = 1
    held: bool = False  # in registers for the whole loop
    cache: str = ""


def matrix(rows: int, columns: int, stride: int | None = None, groups: int = 1) -> Matrix:
    block = max(MIN_BLOCK, next_power_of_2(columns))
    tile_rows = max(1, min(32 * WARPS * LOAD_FLOATS // (groups * block), next_power_of_2(rows)))
    return Matrix(rows, columns, stride or groups * columns, groups, block, tile_rows, cdiv(rows, tile_rows))


def forward_cell(width: int, inputs: int = 0) -> list[Matrix]:
    """The gates and the candidate, within recurrent weights stacked on input weights."""
    return [matrix(width + inputs, width, 3 * width, groups) for groups in (2, 1)]


def backward_cell(width: int) -> list[Matrix]:
    """The gates and the candidate, within transposed recurrent weights."""
    return [matrix(2 * width, width), matrix(width, width)]


def place(matrices: list[Matrix], held_floats: int) -> list[Matrix]:
    """In the order given, matrices go to registers while they fit, then to L1, then to L2."""
    placed, cached_bytes = [], CACHED_BYTES
    for m in matrices:
        floats, size = m.tiles * LOAD_FLOATS, 4 * m.rows * m.columns * m.groups
        if floats <= held_floats:
            held_floats -= floats
            placed.append(replace(m, held=True))
            continue
        cached = size <= cached_bytes
        cached_bytes -= size * cached
        passes = cdiv(m.tiles, LOADS_IN_FLIGHT)
        placed.append(replace(m, tiles=cdiv(m.tiles, passes), passes=passes, cache="" if cached else ".cg"))
    return placed
