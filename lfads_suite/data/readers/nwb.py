"""NWB files: units, interval tables, and series on their own clocks.

They are read as plain HDF5, and objects are recognised by their structure. Extensions therefore need no
code, and an object that is not used cannot block the read.
"""

import logging
import re
from datetime import datetime
from operator import itemgetter
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lfads_suite.data import convert
from lfads_suite.data.lazy import (
    LazyArray,
    check_declared_size,
    concatenate_columns,
    ensure_column_axis,
    map_rows,
)
from lfads_suite.data.readers import axes, curation
from lfads_suite.data.readers.catalog import match_names
from lfads_suite.data.readers.containers import load_entry, open_hdf5_file, walk_hdf5
from lfads_suite.data.readers.contents import Contents, TimedSeries, format_listing
from lfads_suite.data.readers.settings import Settings, to_list
from lfads_suite.data.readers.time_units import Clock, TimeFormat
from lfads_suite.data.resampling import SignalType
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

NWB_TIME = TimeFormat(is_seconds=True)
_ROOT_GROUPS = re.compile(r"^(processing|acquisition|analysis|intervals|stimulus\.presentation)\.")
_BEHAVIOR_TYPES = {"SpatialSeries", "BehavioralTimeSeries", "Position"}
_EVENT_TYPES = {"BehavioralEvents", "BehavioralEpochs"}

Groups = dict[str, h5py.Group]


def read_nwb(path: Path, settings: Settings) -> Contents:
    """Return the units or a series of an NWB file, with its trials, behaviour and invalid times."""
    file = open_hdf5_file(path, settings.open_files)
    series, tables = _index_objects(file)
    names = _find_series(series, "neural", settings)
    if not names and (units := _find_units(tables)):
        contents, clock = _read_units(units, settings)
    else:
        contents, clock = _read_traces(names or _find_calcium(series), series, settings)
    for name in ("session_start_time", "timestamps_reference_time"):
        if name in file:
            contents.fields["session_start"] = _format_date(convert.to_text(name, file[name][()]))
    contents.trials = _read_trials(tables, settings)
    if (invalid := tables.get("invalid_times")) and len(invalid["start_time"]):
        edges = np.column_stack([_load_column(invalid, name) for name in ("start_time", "stop_time")])
        contents.invalid_s = clock.to_seconds("invalid_times", edges, NWB_TIME)
    for field in ("inputs", "behavior"):
        names = _find_series(series, field, settings)
        if names := _find_behavior(series) if names is None and field == "behavior" else names:
            contents.timed[field] = [_read_timed(name, series[name], settings) for name in names]
    return contents


def read_nwb_behavior(path: Path, settings: Settings) -> list[TimedSeries]:
    """Return the behaviour of an NWB file that is not the source of the neural data."""
    series, _ = _index_objects(open_hdf5_file(path, settings.open_files))
    if not (names := _find_series(series, "behavior", settings) or _find_behavior(series)):
        raise UserError(f"Set data.fields.behavior to one of its series: {_list_series(series)}.")
    return [_read_timed(name, series[name], settings) for name in names]


def _index_objects(file: h5py.File) -> tuple[Groups, Groups]:
    """The numeric series and the tables, by their paths without the root group where that is unique."""
    series: Groups = {}
    tables: Groups = {}
    for path, node in sorted(walk_hdf5(file, skipped=("specifications", "general")), key=itemgetter(0)):
        if isinstance(node, h5py.Group):
            data, name = node.get("data"), _ROOT_GROUPS.sub("", path)
            if "colnames" in node.attrs and "id" in node:
                tables[path if name in tables else name] = node
            elif _is_signal(data) and ("timestamps" in node or "starting_time" in node):
                series[path if name in series else name] = node
    return series, tables


def _is_signal(data: Any) -> bool:
    is_numeric = isinstance(data, h5py.Dataset) and data.dtype.kind in "biuf"
    return is_numeric and data.ndim in (1, 2) and data.size > 0


def _get_text(node: Any, attribute: str) -> str:
    value = node.attrs.get(attribute, "")
    return value.decode() if isinstance(value, bytes) else str(value)


def _get_types(group: h5py.Group) -> set[str]:
    """Return the NWB types of a series and of its container."""
    return {_get_text(node, "neurodata_type") for node in (group, group.parent)}


def _format_date(text: str) -> str:
    try:
        return datetime.fromisoformat(text).isoformat()
    except ValueError:
        return text


def _list_series(series: Groups) -> str:
    return format_listing({name: group["data"] for name, group in series.items()})


def _find_series(series: Groups, field: str, settings: Settings) -> Any:
    def resolve(patterns: Any) -> list[str]:
        paths = [pattern.strip("/").replace("/", ".").removesuffix(".data") for pattern in to_list(patterns)]
        paths = [path if path in series else _ROOT_GROUPS.sub("", path) for path in paths]
        return match_names({name: group["data"] for name, group in series.items()}, f"fields.{field}", paths)

    return settings.apply(f"fields.{field}", resolve)


def _find_behavior(series: Groups) -> list[str]:
    """The file's behaviour, if there is no doubt which series that is."""
    candidates = {}
    for name, group in series.items():
        types = _get_types(group)
        is_behavior = name.lower().startswith("behavio") or types & _BEHAVIOR_TYPES
        if is_behavior and not types & _EVENT_TYPES and len(group["data"]) > 1:
            candidates[name] = group
    if len(candidates) > 1:
        logger.warning(
            "No behaviour is read until data.fields.behavior names one of: %s.", _list_series(candidates)
        )
    return list(candidates) if len(candidates) == 1 else []


def _find_calcium(series: Groups) -> list[str]:
    """The only calcium series, or suite2p's deconvolved traces, of every plane."""
    names = [name for name, group in series.items() if "rois" in group]
    names = [name for name in names if "Deconvolved" in name] or names
    if len({re.sub(r"plane\d+$", "", name) for name in names}) != 1:
        raise UserError(
            f"It has no spike times. Set data.fields.neural to one of its series: {_list_series(series)}."
        )
    return match_names(series, "fields.neural", re.sub(r"plane\d+$", "plane*", names[0]))


def _list_columns(table: h5py.Group) -> list[str]:
    names = np.atleast_1d(table.attrs["colnames"])
    return convert.to_labels("colnames", names, len(names)).tolist()


def _load_column(table: h5py.Group, name: str) -> Any:
    """A whole column: an array, or a list of arrays if it is ragged."""
    if name not in table:
        raise UserError(
            f"The table {table.name} has no column '{name}', only: {', '.join(_list_columns(table))}."
        )
    check_declared_size(name, table[name].shape)
    values = load_entry(name, table[name])
    if f"{name}_index" in table:
        return np.split(values, load_entry(name, table[f"{name}_index"])[:-1].astype(np.int64))
    return values


def _list_plain_columns(table: h5py.Group) -> list[str]:
    """The columns with one value a row. Lists and links to other objects are neither times nor labels."""
    names = [name for name in _list_columns(table) if name in table and f"{name}_index" not in table]
    dtypes = {name: table[name].dtype for name in names}
    return [name for name, dtype in dtypes.items() if not h5py.check_ref_dtype(dtype) and not dtype.names]


def _find_labels(table: h5py.Group) -> np.ndarray | None:
    columns = {name: table[name] for name in _list_plain_columns(table)}
    return curation.find_labels(columns, "", len(table["id"]))


def _find_units(tables: Groups) -> h5py.Group | None:
    """The file's units, or the only such table that a sorter left in a processing module."""
    candidates = {name: table for name, table in tables.items() if "spike_times" in table}
    if len(candidates) > 1 and "units" not in candidates:
        raise UserError(
            f"It has several tables of units ({', '.join(candidates)}) and no main one. Save one as `units`."
        )
    return candidates.get("units", next(iter(candidates.values()), None))


def _read_units(units: h5py.Group, settings: Settings) -> tuple[Contents, Clock]:
    from lfads_suite.data.readers.spike_lists import collect_spikes
    from lfads_suite.data.spikes import are_rates_possible

    def load_field(field: str, default: str) -> Any:
        values = settings.apply(f"fields.{field}", lambda name: _load_column(units, str(name)))
        return _load_column(units, default) if values is None and default in units else values

    trains, ids = load_field("spike_times", "spike_times"), _load_column(units, "id")
    trains = trains if isinstance(trains, list) else [trains]
    fields = {"channel_id": ids} if len(np.unique(ids)) == len(ids) else {}
    for field in ("channel_id", "heldout"):
        if isinstance(values := load_field(field, "heldout" if field == "heldout" else "-"), np.ndarray):
            fields[field] = values
    # `time_unit` may be meant for a side table. It holds for this file too if its rates say so.
    edges = np.concatenate([train[[0, -1]] for train in trains if len(train)] or [np.zeros(1)])
    spike_counts = np.array(list(map(len, trains)))
    is_seconds = settings.has_side_tables and are_rates_possible(spike_counts, np.ptp(edges))
    rate_hz = Clock(settings).get_tick_rate("spike_times", edges, TimeFormat(is_seconds), are_spikes=True)
    clock = Clock(settings, 0.0, float(np.nanmax(edges)) / rate_hz)
    observed_s = None
    if "obs_intervals_index" in units:
        intervals = _load_column(units, "obs_intervals")
        interval_rate_hz = clock.get_tick_rate("obs_intervals", np.concatenate(intervals), NWB_TIME, False)
        observed_s = [[unit_intervals / interval_rate_hz for unit_intervals in intervals]]
    return collect_spikes([trains], settings, rate_hz, fields, _find_labels(units), None, observed_s), clock


def _read_traces(names: list[str], series: Groups, settings: Settings) -> tuple[Contents, Clock]:
    """Several series, such as planes or probes, are concatenated along the channels."""
    parts, ids, labels = [], [], []
    for name in names:
        group, shape = series[name], series[name]["data"].shape
        region = group.get("rois", group.get("electrodes"))
        if settings.axes:
            order = axes.get_neural_order(name, shape, settings)
        else:
            order = _get_order(name, group, len(region or ()) or shape[-1])
        values = _view_values(name, group, settings, order)
        if "timestamps" not in group and region is None and not settings.axes:
            axes.check_order(name, values, [], _list_series(series))
        parts.append(values)
        if region is not None and len(region) == values.shape[1]:
            table, rows = group.file[region.attrs["table"]], region[:]
            table_labels = _find_labels(table) if "rois" in group else None
            ids.append(table["id"][:][rows])
            labels.append(np.full(len(rows), "") if table_labels is None else table_labels[rows])
    if len({len(part) for part in parts}) > 1:
        raise UserError(
            f"{_list_series({n: series[n] for n in names})} differ in length. Name one in data.fields.neural."
        )
    neural = concatenate_columns(parts)
    contents = Contents({"neural": neural}, neural_name=names[0] if len(names) == 1 else names)
    if len(ids) == len(names):
        if len(np.unique(np.concatenate(ids))) == neural.shape[1]:
            contents.fields["channel_id"] = np.concatenate(ids)
        if (np.concatenate(labels) != "").any():
            contents.channel_labels = np.concatenate(labels)
    group = series[names[0]]
    if "timestamps" in group:
        ticks, time_format = load_entry(names[0], group["timestamps"]), TimeFormat(settings.has_side_tables)
        contents.row_times_s = Clock(settings).to_seconds("timestamps", ticks, time_format)
        return contents, Clock(settings, 0.0, float(np.nanmax(contents.row_times_s)))
    start_s, bin_s = float(group["starting_time"][()]), 1 / float(group["starting_time"].attrs["rate"])
    contents.fields |= {"bin_s": bin_s, "start_s": start_s}
    return contents, Clock(settings, 0.0, start_s + len(parts[0]) * bin_s)


def _get_order(name: str, group: h5py.Group, column_count: int) -> list[int]:
    """The axes of time and columns. Some converters store [column, time], against the schema."""
    shape = group["data"].shape
    if "timestamps" in group:
        return axes.match_order(name, shape, (len(group["timestamps"]),), [0, 1])
    return [1, 0] if shape[0] == column_count != shape[-1] else list(range(len(shape)))


def _view_values(name: str, group: h5py.Group, settings: Settings, order: list[int]) -> LazyArray:
    """[sample, column] in the series' units."""
    data = group["data"]
    check_declared_size(name, data.shape)
    stored = ensure_column_axis(axes.view_entry(name, data, settings, order), 2)
    scale, offset = data.attrs.get("conversion", 1.0), data.attrs.get("offset", 0.0)
    if "channel_conversion" in group:
        scale = scale * group["channel_conversion"][:]
    if np.all(scale == 1) and offset == 0:
        return stored
    return map_rows(stored, stored.shape, lambda block: block * scale + offset)


def _get_signal_type(group: h5py.Group) -> SignalType | None:
    types = _get_types(group)
    continuity, unit = _get_text(group["data"], "continuity"), _get_text(group["data"], "unit").lower()
    if continuity == "step" or types & {"AbstractFeatureSeries", "IntervalSeries", "IndexSeries"}:
        return "step"
    if continuity == "instantaneous" or (not continuity and "BehavioralEvents" in types):
        return "count"
    if re.fullmatch(r"deg(rees?)?|°|rad(ians?)?", unit):
        return "radians" if unit.startswith("rad") else "degrees"
    if "CompassDirection" in types:
        return "degrees" if np.nanmax(np.abs(group["data"][:])) > 6.3 else "radians"
    return None


def _read_timed(name: str, group: h5py.Group, settings: Settings) -> TimedSeries:
    # A stimulus may have more features than samples, so only a far wider array is taken to be transposed.
    row_count, column_count = group["data"].shape[0], group["data"].shape[-1]
    order = _get_order(name, group, row_count if column_count > row_count**2 > 1 else column_count)
    values: Any = _view_values(name, group, settings, order)
    if _get_text(group, "neurodata_type") == "IntervalSeries":
        values = values[:] > 0  # positive values start an interval, and negative ones end it
    elif not settings.is_too_large_to_load(16 * len(values) * values.shape[1]):
        values = values[:]
    if "timestamps" in group:
        time_name, ticks = "timestamps", load_entry(name, group["timestamps"])
    else:
        start = group["starting_time"]
        time_name, ticks = "time_s", float(start[()]) + np.arange(len(values)) / float(start.attrs["rate"])
    features = group.get("features")
    names = None if features is None else convert.to_labels(name, features[:], values.shape[1]).tolist()
    return TimedSeries(name, time_name, ticks, values, names, _get_signal_type(group), time_format=NWB_TIME)


def _read_trials(tables: Groups, settings: Settings) -> Any:
    """The table that `settings.trials` names as a DataFrame, or None if that is not one of this file's."""
    intervals = {name.rpartition(".")[2]: table for name, table in tables.items() if "start_time" in table}
    name = "trials" if settings.trials is None else settings.trials
    if not isinstance(name, str) or (name not in intervals and Path(name).expanduser().is_file()):
        return None
    if name not in intervals:
        if settings.trials is not None and not settings.is_optional("trials"):
            raise UserError(
                f"data.trials={name} is neither a file nor one of its tables: {', '.join(intervals) or 'none'}."
            )
        if intervals:
            logger.info("Reading it as continuous; data.trials cuts it by a table: %s.", ", ".join(intervals))
        return None
    import pandas as pd

    settings.apply("trials")
    columns = {}
    for key in ("id", *_list_plain_columns(intervals[name])):
        values = _load_column(intervals[name], key)
        columns[key] = values if values.ndim == 1 else list(map(str, values))
    table = pd.DataFrame(columns)
    table.attrs["time_format"] = NWB_TIME
    return table if len(table) else None
