"""Trials, behaviour and events from a second file or a Python object."""

import logging
import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lfads_suite.data.readers import columns
from lfads_suite.data.readers import names as stems
from lfads_suite.data.readers.catalog import FieldFinder
from lfads_suite.data.readers.columns import find_column, find_field, format_columns
from lfads_suite.data.readers.containers import Catalog, load_labels
from lfads_suite.data.readers.contents import Contents, TimedSeries, attribute_errors, format_listing
from lfads_suite.data.readers.csv_files import read_table
from lfads_suite.data.readers.directories import open_catalog
from lfads_suite.data.readers.names import TIME_COLUMN_STEMS, get_stem, parse_name
from lfads_suite.data.readers.objects import read_signal
from lfads_suite.data.readers.series import add_series
from lfads_suite.data.readers.settings import Settings, to_list
from lfads_suite.data.readers.time_units import TimeFormat
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

ARRAY_SUFFIXES = (".mat", ".npy", ".npz", ".h5", ".hdf5", ".hdf")


def add_side_files(contents: Contents, settings: Settings) -> None:
    """Add `settings.behavior` and `settings.events` to `contents`."""
    for field, add in (("behavior", _add_behavior), ("events", _add_events)):
        if (source := getattr(settings, field)) is not None:
            with attribute_errors(source):
                add(source, contents, settings)
            for series in contents.timed.get(field, ()):
                series.source = source


def open_table(source: Any, settings: Settings) -> pd.DataFrame:
    """Return a CSV file or a Python object as a table, or the equally long vectors of an array file."""
    if not _is_array_file(source):
        return read_table(source)
    catalog, time_format = open_catalog(Path(source).expanduser(), settings)
    if list(catalog) == ["array"] and catalog["array"].shape[1:] == (2,):
        return pd.DataFrame(load_labels("array", catalog["array"]), columns=["start", "stop"])
    lengths = {name: _get_vector_length(entry) for name, entry in catalog.items()}
    counts = Counter(length for length in lengths.values() if length > 1) or Counter([1])
    names = [name for name, length in lengths.items() if length == counts.most_common(1)[0][0]]
    if not names:
        raise UserError(
            f"A table needs one named vector for each column. It holds: {format_listing(catalog)}."
        )
    vectors = {name.rpartition(".")[2]: load_labels(name, catalog[name]).ravel() for name in names}
    table = pd.DataFrame(vectors)
    table.attrs["time_format"] = time_format
    return table.rename(columns={"array": "time"})


def _get_vector_length(entry: Any) -> int:
    if isinstance(entry, list):
        return len(entry)
    return max(entry.shape, default=0) if sum(size > 1 for size in entry.shape) <= 1 else 0


def _is_array_file(source: Any) -> bool:
    is_path = isinstance(source, str | os.PathLike)
    return is_path and (Path(source).suffix.lower() in ARRAY_SUFFIXES or Path(source).expanduser().is_dir())


def _add_behavior(source: Any, contents: Contents, settings: Settings) -> None:
    if series := read_signal("behavior", source):
        contents.timed["behavior"] = [series]
    elif isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".nwb":
        from lfads_suite.data.readers.nwb import read_nwb_behavior

        contents.timed["behavior"] = read_nwb_behavior(Path(source).expanduser(), settings)
    elif isinstance(source, np.ndarray) and source.dtype.names is None:
        _add_behavior_arrays({"behavior": source}, TimeFormat(), contents, settings)
    elif _is_array_file(source):
        _add_behavior_arrays(*open_catalog(Path(source).expanduser(), settings), contents, settings)
    else:
        _add_behavior_table(read_table(source), contents, settings)


def _add_behavior_arrays(
    catalog: Catalog, time_format: TimeFormat, contents: Contents, settings: Settings
) -> None:
    finder = FieldFinder(catalog, settings, time_format)
    time_names = finder.find_all("behavior_times")
    others = [name for name in catalog if name not in time_names and get_stem(name) not in stems.TIME_STEMS]
    names = finder.find_all("behavior")
    names = names or (others if len(others) == 1 else to_list(finder.find_only_matrix()))
    if not names:
        raise UserError(
            f"Name the behaviour with data.fields.behavior. The file holds: {format_listing(catalog)}."
        )
    add_series(contents, "behavior", names, finder, is_side_file=True)
    if name := finder.find_one("behavior_names"):
        contents.fields["behavior_names"] = load_labels(name, catalog[name])


def _add_behavior_table(table: pd.DataFrame, contents: Contents, settings: Settings) -> None:
    time = next(iter(find_field(table, "behavior_times", settings, TIME_COLUMN_STEMS)), None)
    trial = _find_trial_columns(table)
    if not (names := find_field(table, "behavior", settings)):
        used = {time, *trial}
        others = [name for name in table if name not in used and parse_name(name)[0] not in TIME_COLUMN_STEMS]
        names = [name for name in others if not columns.is_text(table[name]) and table[name].notna().any()]
        if skipped := [name for name in others if name not in names]:
            logger.warning("Not reading the text or empty columns %s as behaviour.", ", ".join(skipped))
    row_count = len(contents.fields["neural"]) if contents.is_continuous and not contents.spikes else None
    if time is None and trial and not (contents.is_continuous or contents.spikes):
        table, time = table.assign(bin=table.groupby(trial).cumcount()), "bin"
    if not names or (time is None and len(table) != row_count):
        raise UserError(
            f"The behaviour table needs a time column, or one row for each bin, and values. It has {len(table)} "
            f"rows of: {format_columns(table)}. Name the time column with data.fields.behavior_times."
        )
    values = columns.get_matrix(table, names)
    column_names = names if columns.has_header(table) else None
    ticks = np.arange(len(table)) if time is None else columns.get_ticks(table, time)
    counts_rows = ticks[0] in (0, 1) and np.all(np.diff(ticks) == 1) and len(table) == row_count
    if time is None or (counts_rows and parse_name(time)[1] in ("sample", "bin")):
        if abs((settings.sample_rate_hz or 0) * (settings.bin_s or 0) - 1) < 0.02:
            settings.apply("sample_rate_hz")
        contents.fields |= {"behavior": values, "behavior_names": column_names}
    else:
        keys = columns.get_labels(table, *trial) if trial else None
        contents.timed["behavior"] = [TimedSeries("behavior", time, ticks, values, column_names, None, keys)]


def _find_trial_columns(table: pd.DataFrame) -> list[str]:
    trial = to_list(find_column(table, stems.TRIAL_STEMS))
    return columns.qualify_trials(table, trial, are_rows_samples=True)


def _add_events(source: Any, contents: Contents, settings: Settings) -> None:
    """One column of counts for each kind of event, in sorted order."""
    table = open_table(source, settings)
    event_column = find_column(table, stems.EVENT_STEMS)
    time = find_column(table, TIME_COLUMN_STEMS + stems.START_STEMS)
    if not event_column or not time:
        raise UserError(
            f"data.events needs the columns 'event' and 'time', and has: {format_columns(table)}."
        )
    columns.check_filled(table, event_column)
    event_types, codes = columns.encode_labels(table, event_column)
    ticks, counts = columns.get_ticks(table, time), codes[:, None] == np.arange(len(event_types))
    keys = columns.get_labels(table, *trial) if (trial := _find_trial_columns(table)) else None
    series = TimedSeries("the events", time, ticks, counts, event_types.astype(str).tolist(), "count", keys)
    series.time_format = columns.get_time_format(table)
    contents.timed["events"] = [series]
