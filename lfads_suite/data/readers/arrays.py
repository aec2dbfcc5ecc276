"""From a catalogue of named arrays to contents: the native layout, and any arrays that `fields` names."""

import logging
import math
import re
from functools import partial

import numpy as np

from lfads_suite.data import convert
from lfads_suite.data.lazy import concatenate_columns, ensure_column_axis
from lfads_suite.data.readers import axes, cells, curation, presplit
from lfads_suite.data.readers.catalog import FieldFinder, match_names
from lfads_suite.data.readers.containers import Catalog, load_entry, load_labels, load_number
from lfads_suite.data.readers.contents import Contents, count_values, format_listing
from lfads_suite.data.readers.names import TICKS_PER_SECOND, TIME_STEMS, TRIAL_STEMS, name_columns
from lfads_suite.data.readers.series import add_series, match_bins
from lfads_suite.data.readers.settings import NATIVE_FIELDS, TRIAL_LABELS, Settings, to_list
from lfads_suite.data.readers.time_units import TimeFormat
from lfads_suite.data.recording import SERIES_FIELDS, TRIAL_FIELDS
from lfads_suite.data.timestamps import convert_ticks, have_trial_clocks
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

LABEL_FIELDS = tuple(field for field in (*NATIVE_FIELDS, "channel_offsets_s") if field not in SERIES_FIELDS)
# The [channel, time] traces of suite2p and CaImAn in order of preference, by the entry that marks the format.
IMAGING_TRACES = {"iscell": ("spks", "F", "Fneu", "F_chan2"), "idx_components": ("C", "F_dff", "S", "YrA")}


def read_catalog(catalog: Catalog, settings: Settings, time_format: TimeFormat) -> Contents:
    """Return the neural data of `catalog` with every other field that it holds or `settings` name."""
    finder = FieldFinder(catalog, settings, time_format)
    if contents := presplit.read_splits(catalog, settings):
        _add_labels(contents, finder)
        _add_event_table(contents, finder)
        return contents
    field, names = _find_neural(finder)
    finder.parent = names[0].rpartition(".")[0]
    if settings.is_optional("axes") and names == ["neural"] and "neural" in settings.fields:
        settings.axes = None  # they describe another array than this native one
    if field == "spike_times":
        from lfads_suite.data.readers.spike_arrays import read_spike_arrays

        contents = read_spike_arrays(names, finder)
    else:
        contents = _read_binned(names, finder)
    _add_labels(contents, finder)
    for field in SERIES_FIELDS[1:]:
        if series_names := finder.find_all(field):
            add_series(contents, field, series_names, finder)
    if "behavior_lag_s" in catalog and "neural" in catalog and settings.behavior is None:
        contents.stored_lag_s = load_number("behavior_lag_s", catalog)
    if not contents.spikes:
        _add_time_vector(contents, finder)
    _add_event_table(contents, finder)
    return contents


def _find_neural(finder: FieldFinder) -> tuple[str, list[str]]:
    """Whether the activity is binned or spike times, and the entries that hold it."""
    catalog, fields = finder.catalog, ["neural", "spike_times"]
    for field in fields[:: -1 if finder.settings.is_optional("fields.neural") else 1]:
        if names := finder.find_named(field):
            return field, names
    for field, ending in zip([*fields, "spike_times"], [*fields, "spikes.times"], strict=True):
        names = [ending] if ending in catalog else [name for name in catalog if name.endswith(f".{ending}")]
        if len({id(catalog[name]) for name in names}) == 1:
            return field, names[:1]
    for trace in (trace for traces in IMAGING_TRACES.values() for trace in traces):
        if any(_is_imaging_trace(name, catalog) for name in catalog if name.rpartition(".")[2] == trace):
            logger.info("Reading the traces %s; data.fields.neural chooses others.", trace)
            return "neural", match_names(catalog, "fields.neural", trace)
    if name := finder.find_only_matrix():
        return "neural", [name]
    raise UserError(
        "It is not clear which array is the neural data. Set data.fields.neural=<name>, or "
        f"data.fields.spike_times=<name> for spike times. The file holds: {format_listing(catalog)}."
    )


def _is_imaging_trace(name: str, catalog: Catalog) -> bool:
    parent, dot, trace = name.rpartition(".")
    shape, flag_shape = (getattr(catalog.get(key), "shape", ()) for key in (name, f"{parent}{dot}iscell"))
    is_transposed = shape[:1] != flag_shape[:1] == shape[1:]
    markers = [parent + dot + marker for marker, traces in IMAGING_TRACES.items() if trace in traces]
    return len(shape) == 2 and not is_transposed and any(marker in catalog for marker in markers)


def _read_binned(names: list[str], finder: FieldFinder) -> Contents:
    """Several arrays, such as areas, planes or single neurons, are concatenated along the channels."""
    catalog, settings, name = finder.catalog, finder.settings, names[0]
    if isinstance(catalog[name], list) and len(settings.axes or ()) == 3:
        catalog[name] = cells.stack_channels(name, catalog[name], settings)
    read = _read_cells if isinstance(catalog[name], list) else _read_matrix
    contents = read(name, finder, allow_vectors=len(names) > 1)
    parts = [contents.fields["neural"], *(match_bins(other, contents, finder) for other in names[1:])]
    widths = [part.shape[-1] for part in parts]
    contents.fields["neural"] = concatenate_columns(parts)
    contents.neural_name = name if len(names) == 1 else names
    if len(names) > 1:
        contents.fields["channel_id"] = name_columns(names, widths)
    prefixes = [re.sub(r"[^.]*$", "", other) for other in names]
    if len(set(prefixes)) == 1:
        prefixes, widths = prefixes[:1], [sum(widths)]
    labels = list(map(partial(curation.find_labels, catalog), prefixes, widths))
    if any(part is not None for part in labels):
        filled = [["unsorted"] * n if part is None else part for part, n in zip(labels, widths, strict=True)]
        contents.channel_labels = np.concatenate(filled)
    return contents


def _read_matrix(name: str, finder: FieldFinder, allow_vectors: bool) -> Contents:
    catalog, settings, entry = finder.catalog, finder.settings, finder.catalog[name]
    axes.require_numbers(name, entry)
    if allow_vectors and sum(size > 1 for size in entry.shape) == 1:
        order = [int(np.argmax(entry.shape))]
        return Contents({"neural": ensure_column_axis(axes.view_entry(name, entry, settings, order), 2)})
    if allow_vectors and len(entry.shape) == 2 and set(settings.axes or ()) == {"trial", "time"}:
        order = [settings.apply("axes").index(axis) for axis in ("trial", "time")]
        neural = ensure_column_axis(axes.view_entry(name, entry, settings, order), 3)
        return Contents({"neural": neural}, axis_order=order)
    is_known_order = _is_imaging_trace(name, catalog) and not settings.axes
    order = [1, 0] if is_known_order else axes.get_neural_order(name, entry.shape, settings)
    neural = axes.view_entry(name, entry, settings, order)
    if not settings.axes and not is_known_order:
        time_sizes = [count_values(catalog[time_name]) for time_name in finder.find_by_stem(TIME_STEMS)]
        axes.check_order(name, neural, time_sizes, format_listing(catalog))
    return Contents({"neural": neural}, axis_order=order)


def _read_cells(name: str, finder: FieldFinder, allow_vectors: bool) -> Contents:
    paths = cells.list_cell_paths(finder.catalog[name])
    trials = cells.select_cells(name, finder.catalog[name], paths)
    rows = np.flatnonzero([trial.size for trial in trials])
    trials = cells.orient_trials(name, [trials[row] for row in rows], finder.settings)
    is_explicit = "time" in (finder.settings.axes or ()) and len(paths[0]) == 1
    if trials[0].shape[1] == 1 and not allow_vectors and not is_explicit:
        raise UserError(
            f"{name} holds one vector a cell. If these are spike times, set data.fields.spike_times={name}; "
            "if they are trials of one channel, set data.axes."
        )
    if empty_count := len(paths) - len(rows):
        logger.info("Leaving out %d of %d trials, in which %s is empty.", empty_count, len(paths), name)
    fields = {"neural": cells.pad_lazily(name, trials), "lengths": np.array([len(trial) for trial in trials])}
    return Contents(fields, cell_paths=paths, trial_rows=rows)


def _load_trial_labels(name: str, contents: Contents, finder: FieldFinder) -> np.ndarray:
    """One value for each trial that has data. A label of an outer cell applies to each trial within it."""
    entry, paths = finder.catalog[name], contents.cell_paths
    if not paths:
        return load_labels(name, entry)
    labels = load_labels(name, cells.select_cells(name, entry, paths) if isinstance(entry, list) else entry)
    if labels.size == paths[-1][0] + 1 != len(paths):
        labels = labels.ravel()[[path[0] for path in paths]]
    elif labels.squeeze().ndim > 1 and len(paths[0]) > 1:
        labels = labels.ravel(order="F")
    return convert.to_labels(name, labels, len(paths))[contents.trial_rows]


def _add_labels(contents: Contents, finder: FieldFinder) -> None:
    """Add the fields that have no time axis, unless the reader has derived them from the data."""
    for field in LABEL_FIELDS:
        is_derived = field in contents.fields and (field != "channel_id" or contents.spikes)
        if not is_derived and (name := finder.find_one(field)):
            if field in TRIAL_FIELDS:
                contents.fields[field] = _load_trial_labels(name, contents, finder)
            elif field == "bin_s" and contents.cell_paths and count_values(finder.catalog[name]) > 1:
                contents.fields[field] = np.unique(_load_trial_labels(name, contents, finder))
            else:
                contents.fields[field] = load_labels(name, finder.catalog[name])


def _add_time_vector(contents: Contents, finder: FieldFinder) -> None:
    """Use the file's time of each bin, and its trial of each bin if trials are stacked along time."""
    catalog, settings, fields = finder.catalog, finder.settings, contents.fields
    neural, bin_s = fields["neural"], fields.get("bin_s", settings.bin_s)
    if contents.is_continuous and "trial_id" not in fields and settings.fields.get("trial_id") is not False:
        for name in finder.find_by_stem(TRIAL_STEMS, len(neural))[:1]:
            keys = load_labels(name, catalog[name]).ravel()
            if 0 < np.mean(keys[1:] != keys[:-1]) < 0.5:
                logger.info("Taking each bin's trial from %s; data.fields.trial_id=false ignores it.", name)
                fields["trial_id"] = keys
    if "start_s" in fields or settings.fields.get("start_s") is False or bin_s is None:
        return
    bin_s = convert.to_number("bin_s", bin_s)
    for name in finder.find_by_stem(TIME_STEMS):
        # One vector for all trials, or one for each.
        vectors = [cell for cell in cells.list_cells(catalog[name]) if count_values(cell) > 1]
        sizes = list(map(count_values, vectors))
        if sizes not in ([neural.shape[-2]], np.ravel(fields.get("lengths", 0)).tolist()):
            continue
        if any(vector.dtype.kind not in "iuf" for vector in vectors):
            continue
        ticks = [convert_ticks(name, load_entry(name, vector)).ravel() for vector in vectors]
        steps_per_s = np.nanmedian(np.diff(ticks[0])) / bin_s
        # A vector in none of these units counts frames, say.
        for unit, rate_hz in TICKS_PER_SECOND.items():
            if math.isclose(steps_per_s, rate_hz, rel_tol=0.1):
                if unit == settings.time_unit:
                    settings.apply("time_unit")
                logger.info("Timing the bins by %s; data.fields.start_s=false ignores it.", name)
                # Centres or ends of bins that start at zero.
                offset = ticks[0][0] if 0 < ticks[0][0] < 1.01 * bin_s * rate_hz else 0.0
                if contents.is_continuous:
                    contents.row_times_s = (np.concatenate(ticks) - offset) / rate_hz
                else:
                    first_s = [(vector[0] - offset) / rate_hz for vector in ticks]
                    fields["start_s"] = start_s = np.broadcast_to(first_s, len(neural))
                    contents.has_trial_clocks = have_trial_clocks(start_s, start_s + sizes[0] * bin_s)
                return


def _add_event_table(contents: Contents, finder: FieldFinder) -> None:
    """Make a table of trials from the array of event times that `align` names."""
    settings, fields = finder.settings, contents.fields
    if settings.has_trial_table:
        return
    try:
        names = settings.apply("align", partial(match_names, finder.catalog, "align"))
    except UserError as error:
        raise UserError(f"{error} To align on a column of a table, set data.trials.") from None
    if names:
        import pandas as pd

        event_times = _load_trial_labels(names[0], contents, finder).ravel()
        table = pd.DataFrame({to_list(settings.align)[0]: event_times})
        for field in TRIAL_LABELS if contents.is_continuous else ():
            if np.size(fields.get(field, ())) == len(table):
                table[field] = convert.to_labels(field, fields.pop(field), len(table))
        table.attrs |= {"time_format": finder.time_format, "follows_data": True}
        contents.trials = table
