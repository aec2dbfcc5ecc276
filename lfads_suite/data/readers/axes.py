"""Deciding which axis of a stored array is which, and viewing it as [trial, time, column]."""

import logging
from functools import lru_cache
from typing import Any

import h5py
import numpy as np

from lfads_suite.data.lazy import LazyArray, Reader
from lfads_suite.data.orientation import is_channel_axis_implausible
from lfads_suite.data.readers.containers import count_rows_per_read, load_entry, unpack_dataset
from lfads_suite.data.readers.settings import Settings
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

AXES = ("trial", "time", "channel")
MANY_CHANNELS = 500


def require_numbers(name: str, entry: Any) -> None:
    if entry.dtype.kind not in "biuf":
        load_entry(name, entry)  # which explains pickles
        raise UserError(f"{name} holds values of type {entry.dtype}. It must hold real numbers.")


def view_entry(name: str, entry: Any, settings: Settings, order: list[int] | None = None) -> LazyArray:
    """The axes `order` of an entry, in that order. Axes left out have length one."""
    require_numbers(name, entry)
    order = list(range(len(entry.shape))) if order is None else order
    if not order:
        raise UserError(f"{name} is a single value, where an array is needed. Check data.fields.")
    dataset = getattr(entry, "dataset", entry)
    compressed = isinstance(dataset, h5py.Dataset) and dataset.compression
    if compressed and settings.is_too_large_to_load(4 * dataset.size):
        order = order if dataset is entry else [len(entry.shape) - 1 - axis for axis in order]
        entry = unpack_dataset(dataset)
    shape = tuple(entry.shape[axis] for axis in order)
    permutation = order + [axis for axis in range(len(entry.shape)) if axis not in order]

    def read(first: int, last: int) -> np.ndarray:
        block = entry[(*[slice(None)] * order[0], slice(first, last))]
        return block.transpose(permutation).reshape(last - first, *shape[1:])

    step = count_rows_per_read(entry, order[0])
    return LazyArray(shape, _cache_blocks(read, step, shape[0]) if compressed and step > 1 else read, step)


def _cache_blocks(read: Reader, step: int, row_count: int) -> Reader:
    """Keep the latest blocks, or each trial cut from a long series would inflate the same chunks again."""
    block = lru_cache(maxsize=2)(lambda start: read(start, min(start + step, row_count)))

    def read_part(first: int, last: int) -> np.ndarray:
        if last - first >= step or (first % step == 0 and last == row_count):
            return read(first, last)
        starts = range(first - first % step, last, step)
        return np.concatenate([block(start)[max(first - start, 0) : last - start] for start in starts])

    return read_part


def get_neural_order(name: str, shape: tuple[int, ...], settings: Settings) -> list[int]:
    """The stored axes that are [trial,] time and channel, once surplus axes of length one are dropped."""
    axes, stored_axes = list(map(str, settings.apply("axes") or [])), list(range(len(shape)))
    is_native = name.rpartition(".")[2] == "neural"
    # In the native layout one trial, or one channel, is meant as it is stored; trials of one bin are not.
    expected_ndim = len(axes) if axes else 3 if is_native and (len(shape) > 3 or shape[1:2] != (1,)) else 2
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1 and len(stored_axes) > expected_ndim:
            stored_axes.remove(axis)
    if not axes:
        if len(stored_axes) not in (2, 3):
            raise UserError(
                f"{name} has shape {list(shape)}. It must be [trial, time, channel] or [time, channel]."
            )
        return stored_axes
    if sorted(axes) != sorted(AXES[-len(stored_axes) :]) or len(stored_axes) < 2:
        raise UserError(
            f"data.axes={axes} does not fit {name}, of shape {list(shape)}. Name each axis once, in the "
            "file's order: time and channel, and trial if there are three."
        )
    return [stored_axes[axes.index(axis)] for axis in AXES[-len(stored_axes) :]]


def check_order(name: str, array: LazyArray, time_sizes: list[int], listing: str) -> None:
    is_native = name.rpartition(".")[2] == "neural"
    assumed = AXES[-array.ndim :]
    if conflict := _find_order_conflict(array, is_native, time_sizes):
        raise UserError(
            f"The axes of {name}, {list(array.shape)}, may not be [{','.join(assumed)}]: {conflict}. Give their "
            f"order in the file, for example data.axes=[{','.join(assumed[::-1])}]. It holds: {listing}."
        )
    if not is_native:
        logger.info(
            "Reading %s %s as [%s]; data.axes changes that.", name, list(array.shape), ",".join(assumed)
        )


def _find_order_conflict(array: LazyArray, is_native: bool, time_sizes: list[int]) -> str | None:
    """Why an array that nobody described may not be [trial, time, channel]."""
    *_, bin_count, channel_count = array.shape
    max_channels = MANY_CHANNELS if array.ndim == 2 else 4 * MANY_CHANNELS
    if channel_count > max(max_channels, 10 * bin_count) and (array.ndim == 2 or not is_native):
        return "its last axis is long for channels"
    if is_native or 0 in array.shape:
        return None
    if array.ndim == 2 and channel_count > bin_count:
        return "it would have more channels than bins"
    if time_sizes and bin_count not in time_sizes and set(time_sizes) & set(array.shape):
        return "the file's time vector matches another axis"
    if array.ndim == 3 and is_channel_axis_implausible(array):
        return "mean activity varies along another axis more than along the last"
    return None


def match_order(
    name: str, shape: tuple[int, ...], leading: tuple[int, ...], preferred_order: list[int]
) -> list[int]:
    """The stored axes that give [*leading, column]: in the order `preferred_order` if that fits, or one that does."""
    stored_axes = [axis for axis, size in enumerate(shape) if size != 1 or 1 in leading]
    ranks = np.argsort(np.argsort(preferred_order)).tolist()
    candidates = [list(range(len(shape))), stored_axes, stored_axes[::-1], stored_axes[1:] + stored_axes[:1]]
    if len(stored_axes) == len(preferred_order):
        candidates.insert(0, [stored_axes[rank] for rank in ranks])
    for order in candidates:
        if tuple(shape[axis] for axis in order[: len(leading)]) == leading and len(order) <= len(leading) + 1:
            return order
    raise UserError(
        f"{name} has shape {list(shape)}, and the neural data has {list(leading)} "
        f"{'bins' if len(leading) == 1 else 'trials and bins'}. Give it the same bins, or its own clock with "
        "data.fields.behavior_times; or leave it out by setting its field to false."
    )
