"""Fetching the next step's memory a little at a time, while a product keeps the arithmetic units busy."""

from typing import NamedTuple

from lfads_suite.ops.jit.cache import inline
from lfads_suite.ops.jit.simd import at_time, prefetch
from lfads_suite.ops.jit.threads import View

_LINE = 16  # numbers in a cache line


class Region(NamedTuple):
    view: View
    rows: int
    width: int


Upcoming = tuple[Region, Region, Region]
NOWHERE = Region(View(0, 0, 0), 0, 0)
NO_FETCH = NOWHERE, NOWHERE, NOWHERE


@inline
def region(series: View, first: int, rows: int, t: int, width: int) -> Region:
    """series[first : first + rows, t, :width], or nothing if it is the same memory at every time."""
    return Region(at_time(series, first, t), rows if series.step else 0, width)


@inline
def fetch(upcoming: Upcoming, first_row: int, stop_row: int) -> None:
    """Prefetch the rows from `first_row` up to `stop_row` of each region."""
    for view, rows, width in upcoming:
        for i in range(first_row, min(stop_row, rows)):
            for j in range(0, width + _LINE - 1, _LINE):
                prefetch(view, i, j)
