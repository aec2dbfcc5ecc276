"""pynapple and Neo objects. Neither library is imported: whoever passes one has it already."""

from typing import Any

import numpy as np

from lfads_suite.data.readers import curation
from lfads_suite.data.readers.contents import Contents, TimedSeries
from lfads_suite.data.readers.settings import Settings
from lfads_suite.errors import UserError


def read_object(source: Any, settings: Settings) -> Contents:
    """Return the contents of a pynapple group or frame, or of Neo spike trains, segments or a signal."""
    if series := read_signal("neural", source):
        fields = {"channel_id": source.columns} if _is_instance(source, "TsdFrame") else {}
        return Contents({"neural": series.values} | fields, row_times_s=series.ticks)
    from lfads_suite.data.readers.spike_lists import collect_spikes

    if _is_instance(source, "TsGroup"):
        trains, support = [source[unit].t for unit in source], source.time_support
        # The default support only says where the spikes end.
        is_default = len(support) == 1 and any(support.end[0] in times[-1:] for times in trains)
        metadata = {name: np.asarray(source.get_info(name)) for name in source.metadata_columns}
        labels = curation.find_labels(metadata, "", len(trains))
        observed_s: Any = None if is_default else [[support.values] * len(trains)]
        return collect_spikes([trains], settings, 1.0, {"channel_id": list(source)}, labels, None, observed_s)

    parts = source.segments if _is_instance(source, "Block") else source
    is_list = _is_instance(parts, "list", "tuple", "ObjectList") and len(parts)
    segments = [_get_neo_trains(part) for part in parts] if is_list else [[]]
    if not all(segments) and not all(segments := [_get_neo_trains(source)]):
        raise UserError(
            f"A {type(source).__name__} cannot be read. Give a path, a DataFrame, a pynapple TsGroup or TsdFrame, "
            "or Neo spike trains, a Segment or a Block. For arrays, use Recording(neural=..., bin_s=...)."
        )
    names = [train.name for train in segments[0]]
    fields = {"channel_id": names} if all(names) and len(set(names)) == len(names) else {}
    for index, trains in enumerate(segments):
        if len(trains) != len(names):
            raise UserError(f"Segment {index} has {len(trains)} units, and segment 0 has {len(names)}.")
        if fields and {train.name for train in trains} == set(names):
            trains.sort(key=lambda train: names.index(train.name))
    annotations = {
        name: np.array([str(train.annotations.get(name, "unsorted")) for train in segments[0]])
        for name in segments[0][0].annotations
    }
    observed_s = [
        [np.r_[_to_seconds(t.t_start), _to_seconds(t.t_stop)] for t in trains] for trains in segments
    ]
    times_s = [list(map(_to_seconds, trains)) for trains in segments]
    labels = curation.find_labels(annotations, "", len(names))
    return collect_spikes(times_s, settings, 1.0, fields, labels, None, observed_s)


def read_signal(name: str, source: Any) -> TimedSeries | None:
    """Return a pynapple or Neo signal as a series, and None for any other object."""
    if _is_instance(source, "Tsd", "TsdFrame"):
        times_s, values = source.t, source.values
    elif _is_instance(source, "AnalogSignal", "IrregularlySampledSignal"):
        times_s, values = _to_seconds(source.times), source.magnitude
    else:
        return None
    names: Any = list(source.columns) if _is_instance(source, "TsdFrame") else [None]
    series = TimedSeries(name, "time_s", np.asarray(times_s), np.reshape(values, (len(times_s), -1)))
    series.column_names = names if all(isinstance(column, str) for column in names) else None
    series.signal_type = {"deg": "degrees", "rad": "radians"}.get(str(getattr(source, "dimensionality", "")))  # type: ignore[assignment]
    return series


def _is_instance(source: Any, *class_names: str) -> bool:
    return any(base.__name__ in class_names for base in type(source).__mro__)


def _to_seconds(quantity: Any) -> np.ndarray:
    return np.asarray(quantity.magnitude, np.float64) * float(quantity.units.rescale("s").magnitude)


def _get_neo_trains(source: Any) -> list[Any]:
    trains = source.spiketrains if _is_instance(source, "Segment") else source
    is_list = _is_instance(trains, "list", "tuple", "SpikeTrainList")
    return list(trains) if is_list and all(_is_instance(train, "SpikeTrain") for train in trains) else []
