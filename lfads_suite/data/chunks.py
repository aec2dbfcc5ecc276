"""Outputs travel as chunks: named arrays for consecutive trials, or consecutive stretches of time."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from lfads_suite.data.recording import Recording

Chunk = dict[str, np.ndarray]
Chunks = Iterable[Chunk]


def is_series(values: np.ndarray, recording: Recording) -> bool:
    """Return whether an array of a chunk of `recording`'s outputs has a time axis."""
    return recording.continuous or (values.ndim > 2 and values.shape[1] == recording.n_bins)


def iterate_row_slices(chunks: Chunks, row_count: int) -> Iterator[tuple[str, slice, np.ndarray]]:
    """Yield the name, the row slice and the values of each array of each chunk."""
    done: dict[str, int] = {}
    for chunk in chunks:
        for name, values in chunk.items():
            if values is not None:
                start = done.get(name, 0)
                done[name] = start + len(values)
                yield name, slice(start, done[name]), values
    if set(done.values()) != {row_count}:
        raise ValueError(f"The chunks hold {done} rows, and the recording has {row_count}.")


def gather(chunks: Chunks, row_count: int, check: Callable[[str, int], None] | None = None) -> Chunk:
    """Return the concatenated arrays. `check` receives each one's name and byte count before it is allocated."""
    arrays: Chunk = {}
    for name, rows, values in iterate_row_slices(chunks, row_count):
        if name not in arrays:
            if check:
                check(name, row_count * values[:1].nbytes)
            arrays[name] = np.empty((row_count, *values.shape[1:]), values.dtype)
        arrays[name][rows] = values
    return arrays
