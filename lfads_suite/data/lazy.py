"""Arrays that are read in chunks along their first axis, so that a recording need not fit in memory."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike

from lfads_suite.errors import UserError

# An ndarray, or anything with `shape`, `len` and first-axis indexing that returns a float32 ndarray.
Array = Any
Reader = Callable[[int, int], np.ndarray]  # gives the rows `start:stop`

BLOCK_VALUES = 1 << 20
MAX_VALUES = 10**11  # A day of 1,000 channels in 1 ms bins.


class LazyArray:
    """A float32 array whose rows `start:stop` come from `read(start, stop)` when they are indexed."""

    dtype = np.dtype(np.float32)

    def __init__(self, shape: tuple[int, ...], read: Reader, step: int = 1, cost: int = 1):
        """Blocks are multiples of `step` rows (a file's chunks); each value is made from `cost` others."""
        self.shape = tuple(int(size) for size in shape)
        self.ndim = len(self.shape)
        self.step, self.cost = step, cost
        self._read = read

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        if isinstance(index, tuple):
            return self[index[0]][(slice(None),) * _keeps_axis(index[0]) + index[1:]]
        if not _keeps_axis(index):
            return self[[index]][0]
        if isinstance(index, slice):
            rows = np.arange(*index.indices(len(self)))
        else:
            rows = np.asarray(index)
            rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64)
            if rows.size and not -len(self) <= rows.min() <= rows.max() < len(self):
                raise IndexError(f"index out of range for {len(self)} rows")
            rows = rows % len(self)
        out = np.empty((len(rows), *self.shape[1:]), np.float32)
        done = 0
        for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
            for part in iterate_row_blocks(self, len(run)):
                first, size = int(run[part.start]), part.stop - part.start
                with np.errstate(over="ignore"):
                    out[done : done + size] = self._read(first, first + size)
                done += size
        return out

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def _keeps_axis(index: Any) -> bool:
    return isinstance(index, slice) or np.ndim(index) > 0


def iterate_row_blocks(array: Array, n_rows: int | None = None) -> Iterator[slice]:
    """Yield consecutive slices of the first axis, a few megabytes each."""
    n_rows = len(array) if n_rows is None else n_rows
    step, cost = getattr(array, "step", 1), getattr(array, "cost", 1)
    size = max(1, BLOCK_VALUES // max(1, cost * math.prod(array.shape[1:])) // step) * step
    return (slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size))


def read_window(array: Array, start: int, stop: int) -> np.ndarray:
    """Return the rows `start:stop` of `array`, with NaN for those before its first or after its last."""
    low, high = max(start, 0), min(stop, len(array))
    if (low, high) == (start, stop):
        return array[start:stop]
    window = np.full((stop - start, *array.shape[1:]), np.nan, np.float32)
    if high > low:
        window[low - start : high - start] = array[low:high]
    return window


def pad_rows(
    row_shape: tuple[int, ...], lengths: np.ndarray | list[int], read_row: Callable[[int], np.ndarray]
) -> LazyArray:
    """Return [row, longest, *row_shape]: `read_row(index)`, which has `lengths[index]` bins, padded with NaN."""
    shape = (len(lengths), int(np.max(lengths)), *row_shape)

    def read(first: int, last: int) -> np.ndarray:
        padded = np.full((last - first, *shape[1:]), np.nan, np.float32)
        for index, row in enumerate(padded, first):
            row[: lengths[index]] = read_row(index)
        return padded

    return LazyArray(shape, read)


def cut(array: Array, starts: np.ndarray, lengths: np.ndarray) -> Array:
    """Return windows [window, longest, ...] of `array` [time, ...]. Padding, and bins outside it, are NaN."""
    stops = starts + lengths
    return pad_rows(array.shape[1:], lengths, lambda index: read_window(array, starts[index], stops[index]))


def map_rows(array: Array, shape: tuple[int, ...], function: Callable, cost: int = 1) -> LazyArray:
    """Return the array of `shape` whose blocks of rows are `function` of the same rows of `array`."""
    return LazyArray(shape, lambda first, last: function(array[first:last]), getattr(array, "step", 1), cost)


def take(array: Array, rows: np.ndarray) -> Array:
    return LazyArray((len(rows), *array.shape[1:]), lambda first, last: array[rows[first:last]])


def concatenate_rows(arrays: list[Array]) -> LazyArray:
    """Return the lazy concatenation of `arrays` along the first axis."""
    offsets = np.cumsum([0, *map(len, arrays)])

    def read(first: int, last: int) -> np.ndarray:
        parts = zip(arrays, offsets[:-1], strict=True)
        return np.concatenate([array[max(first - at, 0) : max(last - at, 0)] for array, at in parts])

    return LazyArray((offsets[-1], *arrays[0].shape[1:]), read, getattr(arrays[0], "step", 1))


def concatenate_columns(arrays: list[Array]) -> Array:
    """Return the lazy concatenation of `arrays` along the last axis."""
    if len(arrays) == 1:
        return arrays[0]
    shape = (*arrays[0].shape[:-1], sum(array.shape[-1] for array in arrays))
    return LazyArray(shape, lambda first, last: np.concatenate([a[first:last] for a in arrays], axis=-1))


def take_columns(array: Array, columns: np.ndarray) -> LazyArray:
    """Return the `columns` of the last axis of `array`, with NaN for -1."""

    def select(block: np.ndarray) -> np.ndarray:
        selected = block[..., columns]
        selected[..., columns < 0] = np.nan
        return selected

    cost = math.ceil(array.shape[-1] / max(1, len(columns)))
    return map_rows(array, (*array.shape[:-1], len(columns)), select, cost)


def scatter_rows(array: Array, rows: np.ndarray) -> Array:
    """Return an array that has the rows of `array` at the increasing indices `rows`, and NaN elsewhere."""
    if rows[-1] == len(array) - 1 and np.all(np.diff(rows) == 1):
        return array

    def read(first: int, last: int) -> np.ndarray:
        low, high = np.searchsorted(rows, [first, last])
        out = np.full((last - first, *array.shape[1:]), np.nan, np.float32)
        out[rows[low:high] - first] = array[low:high]
        return out

    return LazyArray((rows[-1] + 1, *array.shape[1:]), read)


def ensure_column_axis(array: Array, ndim: int) -> Array:
    """Add a last axis of length one to an array that is one short of `ndim`."""
    if len(array.shape) != ndim - 1:
        return array
    if isinstance(array, np.ndarray):
        return array[..., None]
    return LazyArray((*array.shape, 1), lambda first, last: array[first:last][..., None])


def make_nan_array(shape: tuple[int, ...]) -> LazyArray:
    return LazyArray(shape, lambda first, last: np.full((last - first, *shape[1:]), np.nan, np.float32))


def check_declared_size(name: str, shape: tuple[int, ...]) -> None:
    if not math.prod(float(size) for size in shape) <= MAX_VALUES:
        sizes = " x ".join(f"{size:.12g}" for size in shape)
        raise UserError(
            f"{name} has {sizes} values, more than the limit of {MAX_VALUES:.0e}. "
            "The file may be damaged, or its times in another unit; otherwise use wider bins or split it."
        )


def check_fits_in_memory(name: str, n_bytes: float, hint: str) -> None:
    if n_bytes < BLOCK_VALUES:  # asking the system takes longer than reading so little
        return
    available = psutil.virtual_memory().available
    if n_bytes > available:
        raise UserError(
            f"{name} needs {n_bytes / 1e9:.1f} GB of memory and {available / 1e9:.1f} GB is free. {hint}"
        )
