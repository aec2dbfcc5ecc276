"""Behaviour and other series of a catalogue: in the neural data's bins, or with their own timestamps."""

from typing import Any

import numpy as np

from lfads_suite.data import convert
from lfads_suite.data.lazy import Array, concatenate_columns, ensure_column_axis
from lfads_suite.data.readers import axes, cells
from lfads_suite.data.readers.catalog import FieldFinder
from lfads_suite.data.readers.containers import load_entry
from lfads_suite.data.readers.contents import Contents, TimedSeries, count_values
from lfads_suite.data.readers.names import TIME_STEMS, get_stem, name_columns
from lfads_suite.data.recording import NAME_FIELDS
from lfads_suite.errors import UserError


def add_series(
    contents: Contents, field: str, names: list[str], finder: FieldFinder, is_side_file: bool = False
) -> None:
    """Add the entries `names` to `contents` as `field`.

    A time vector beside an entry is used if the entry does not fit the neural bins, or is in a side file.
    """
    time_names: list[Any] = finder.find_all("behavior_times") if field == "behavior" else []
    if len(time_names) > 1 and len(time_names) != len(names):
        raise UserError(f"data.fields.behavior_times has {len(time_names)} names for {len(names)} arrays.")
    if not time_names and field in NAME_FIELDS and finder.settings.fields.get("behavior_times") is not False:
        candidates = [_find_time_name(name, finder) for name in names]
        if all(candidates) and (is_side_file or not all(_fits_bins(n, contents, finder) for n in names)):
            time_names = candidates
    if time_names:
        pairs = zip(names, time_names * len(names), strict=False)
        contents.timed[field] = [_read_timed(name, time_name, contents, finder) for name, time_name in pairs]
        return
    parts = [match_bins(name, contents, finder) for name in names]
    contents.fields[field] = concatenate_columns(parts)
    contents.column_names[field] = name_columns(names, [part.shape[-1] for part in parts])
    if len(names) > 1 and field in NAME_FIELDS:
        contents.fields.setdefault(NAME_FIELDS[field], contents.column_names[field])


def match_bins(name: str, contents: Contents, finder: FieldFinder) -> Array:
    """Return the entry `name` with the trials and bins of the neural data, and its columns last."""
    entry = finder.catalog[name]
    if contents.spikes:
        raise UserError(
            f"{name} has no timestamps, so it cannot be matched to spike times. Name them with "
            "data.fields.behavior_times, or leave it out by setting its field to false."
        )
    neural = contents.fields["neural"]
    if isinstance(entry, list):
        if contents.cell_paths and contents.trial_rows is not None:
            trials = cells.select_cells(name, entry, contents.cell_paths)
            trials, lengths = [trials[row] for row in contents.trial_rows], contents.fields["lengths"]
        elif neural.ndim == 3 and len(entry) == len(neural):
            trials, lengths = entry, [neural.shape[1]] * len(entry)
        else:
            raise UserError(
                f"{name} has {len(entry)} cells, and the neural data has shape {list(neural.shape)}."
            )
        return cells.pad_lazily(name, cells.match_lengths(name, trials, lengths))
    axes.require_numbers(name, entry)
    return _view_like(name, neural.shape[:-1], contents.axis_order, finder)


def _view_like(name: str, leading: tuple[int, ...], preferred_order: list[int], finder: FieldFinder) -> Array:
    """Return the entry `name` as [*leading, column]."""
    entry = finder.catalog[name]
    order = axes.match_order(name, entry.shape, leading, preferred_order)
    return ensure_column_axis(axes.view_entry(name, entry, finder.settings, order), len(leading) + 1)


def _fits_bins(name: str, contents: Contents, finder: FieldFinder) -> bool:
    try:
        match_bins(name, contents, finder)
    except UserError:
        return False
    return True


def _find_time_name(name: str, finder: FieldFinder) -> str | None:
    """The only time vector that fits the entry `name`: `hand_times`, or `time` in the same group."""
    entry, parent = finder.catalog[name], name.rpartition(".")[0]
    for stems in ([get_stem(name) + stem for stem in TIME_STEMS], TIME_STEMS):
        for candidate in finder.find_by_stem(stems):
            times = finder.catalog[candidate]
            fits = isinstance(times, list) if isinstance(entry, list) else count_values(times) in entry.shape
            if fits and candidate.rpartition(".")[0] == parent:
                return candidate
    return None


def _read_timed(name: str, time_name: str, contents: Contents, finder: FieldFinder) -> TimedSeries:
    entry, ticks = finder.catalog[name], load_entry(time_name, finder.catalog[time_name])
    sizes = sorted(size for size in getattr(entry, "shape", ()) if size > 1)
    trial_count = len(contents.spikes or contents.fields["neural"])
    series = TimedSeries(name, time_name, ticks, entry, time_format=finder.time_format)
    if isinstance(entry, list):
        trials = cells.list_cells(entry)
        trial_ticks = cells.list_cells(ticks) if isinstance(ticks, list) else [ticks] * len(trials)
        if len(trial_ticks) != len(trials):
            raise UserError(f"{time_name} must have one cell for each of the {len(trials)} cells of {name}.")
    elif isinstance(ticks, list):
        raise UserError(f"{time_name} is a cell array and {name} is not. Save both in the same form.")
    else:
        ticks = np.atleast_1d(ticks.squeeze())
        has_trial_rows = not contents.is_continuous and sizes == sorted([trial_count, ticks.size])
        if not (ticks.ndim == 2 or len(sizes) == 3 or has_trial_rows):
            series.ticks, series.values = ticks, _view_like(name, (ticks.size,), [0, 1], finder)
            return series
        ticks = ticks if len(ticks) == trial_count else ticks.T
        trial_ticks = list(np.broadcast_to(ticks, (trial_count, ticks.shape[-1])))
        trials = list(_view_like(name, (trial_count, ticks.shape[-1]), contents.axis_order, finder)[:])
    lengths = [times.size for times in trial_ticks]
    series.values = convert.to_real(name, np.concatenate(cells.match_lengths(name, trials, lengths)))
    series.ticks = np.concatenate([times.ravel() for times in trial_ticks])
    series.trial_keys, series.keys_are_positions = np.repeat(np.arange(len(lengths)), lengths), True
    return series
