"""Cell and struct arrays, nested to any depth, as sequences of trials."""

from typing import Any

import numpy as np

from lfads_suite.data import convert
from lfads_suite.data.lazy import LazyArray
from lfads_suite.data.readers.settings import Settings
from lfads_suite.errors import UserError

CellPath = tuple[int, ...]


def is_nested(cell: Any) -> bool:
    return isinstance(cell, list) or cell.dtype == object


def list_cell_paths(entry: Any) -> list[CellPath]:
    """Return the indices of each innermost cell. A matrix of cells is listed down its columns, as in MATLAB."""

    paths: list[CellPath] = []
    for index, cell in enumerate(entry):
        paths += [(index, *path) for path in list_cell_paths(cell)] if is_nested(cell) else [(index,)]
    is_matrix = all(map(is_nested, entry)) and len(set(map(len, entry))) == 1
    return sorted(paths, key=lambda path: path[::-1]) if is_matrix else paths


def select_cells(name: str, entry: Any, paths: list[CellPath]) -> list[Any]:
    """Return the cells of `entry` at `paths`. A cell of an outer level applies to all paths within it."""
    if len(entry) == len(paths) and not any(map(is_nested, entry)):
        return list(entry)
    cells = []
    for path in paths:
        cell = entry
        for index in path:
            if is_nested(cell):
                if index >= len(cell) or len(entry) != paths[-1][0] + 1:
                    raise UserError(f"{name} must have one cell for each of the {len(paths)} trials.")
                cell = cell[index]
        cells.append(cell)
    return cells


def list_cells(entry: Any) -> list[np.ndarray]:
    """Return the innermost cells of `entry`, or `entry` alone if it is a plain array."""
    return select_cells("", entry, list_cell_paths(entry)) if isinstance(entry, list) else [entry]


def stack_channels(name: str, entry: list[Any], settings: Settings) -> list[Any]:
    """Return one matrix a trial, if three `settings.axes` say that `entry` has a cell for each channel.

    That is [trial][channel] or [channel][trial] vectors, or one [trial, time] matrix a channel.
    """
    axes, paths = settings.axes or [], list_cell_paths(entry)
    are_vectors = len(paths[0]) == 2 and all(cell.squeeze().ndim < 2 for cell in list_cells(entry))
    if axes[-1] != "time" or not (are_vectors or (axes[0] == "channel" and len(paths[0]) == 1)):
        return entry
    try:
        trials = entry if axes[0] == "trial" else zip(*entry, strict=True)
        return [np.array([vector.ravel() for vector in trial]) for trial in trials]
    except ValueError:
        raise UserError(f"The channels of {name} differ in their trials or bins. Check data.axes.") from None


def orient_trials(name: str, cells: list[np.ndarray], settings: Settings) -> list[np.ndarray]:
    """Return non-empty `cells` as [time, channel]: the axis of constant length is the channels."""
    if not cells or any(cell.ndim != 2 for cell in cells):
        raise UserError(f"{name} must hold one matrix a trial. For spike times, set data.fields.spike_times.")
    constant_axes = [axis for axis in (0, 1) if len({cell.shape[axis] for cell in cells}) == 1]
    vector_axes = [axis for axis in constant_axes if cells[0].shape[axis] == 1]
    if settings.axes and {"time", "channel"} <= set(settings.axes):
        axes = settings.apply("axes")
        channel_axis = int(axes.index("channel") > axes.index("time"))
    elif len(constant_axes) == 2 and not vector_axes:
        raise UserError(
            f"Every trial of {name} has shape {list(cells[0].shape)}, so either axis could be time. "
            "Set data.axes=[time,channel] or data.axes=[channel,time]."
        )
    else:
        channel_axis = (vector_axes + constant_axes + [1])[0]
    for index, cell in enumerate(cells):
        if (channel_count := cell.shape[channel_axis]) != (expected_count := cells[0].shape[channel_axis]):
            raise UserError(
                f"{name}: trial {index} has {channel_count} channels, expected {expected_count}. "
                "Check data.axes and data.fields."
            )
    return cells if channel_axis == 1 else [cell.T for cell in cells]


def match_lengths(name: str, cells: list[np.ndarray], lengths: Any) -> list[np.ndarray]:
    """Return `cells` as [time, column] with the given `lengths`. An empty cell is a trial of missing values."""
    filled = [(np.atleast_2d(cell), length) for cell, length in zip(cells, lengths, strict=True) if cell.size]
    if not filled:
        raise UserError(f"{name} is empty in every trial. Choose another with data.fields.")
    for axis in (0, 1):
        if all(cell.shape[axis] == length for cell, length in filled):
            if len(widths := {cell.shape[1 - axis] for cell, _ in filled}) > 1:
                raise UserError(
                    f"{name} has trials of {sorted(widths)} columns. Choose another with data.fields."
                )
            return [
                np.moveaxis(np.atleast_2d(cell), axis, 0) if cell.size else np.full((length, *widths), np.nan)
                for cell, length in zip(cells, lengths, strict=True)
            ]
    cell, length = next((pair for pair in filled if pair[1] not in pair[0].shape), filled[0])
    raise UserError(
        f"A trial of {name} has shape {list(cell.shape)}, expected {length} samples. Name its sample times "
        "with data.fields.behavior_times, or choose another array with data.fields."
    )


def pad_lazily(name: str, trials: list[np.ndarray]) -> LazyArray:
    bin_count = max(map(len, trials))
    return LazyArray(
        (len(trials), bin_count, trials[0].shape[1]),
        lambda first, last: convert.pad_trials(name, trials[first:last], bin_count)[0],
    )
