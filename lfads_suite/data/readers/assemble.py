"""From what a reader found to a Recording: binning, cutting trials, aligning behaviour, and loading."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lfads_suite.data import convert, transforms
from lfads_suite.data.lazy import (
    LazyArray,
    check_declared_size,
    check_fits_in_memory,
    concatenate_columns,
    cut,
    take_columns,
)
from lfads_suite.data.readers.contents import Contents, attribute_errors
from lfads_suite.data.readers.curation import select_channels
from lfads_suite.data.readers.names import name_columns
from lfads_suite.data.readers.rows import place_rows
from lfads_suite.data.readers.settings import DEFAULT_SUBFRAMES, TRIAL_LABELS, Settings
from lfads_suite.data.readers.time_units import Clock
from lfads_suite.data.readers.timed import get_signal_types, resample_series
from lfads_suite.data.readers.trials import Trials, apply_window, get_source_trials, join_table
from lfads_suite.data.recording import NAME_FIELDS, SERIES_FIELDS, Recording, is_one_clock
from lfads_suite.data.resampling import bin_continuous, bin_trials
from lfads_suite.data.timestamps import PAUSE_S, count_whole_bins
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

MAX_PAUSE_BYTES = 1 << 28  # a recording whose pauses would take more than this, and most of it, stays lazy


def assemble_recording(contents: Contents, settings: Settings, session: str) -> Recording:
    """Return the recording that `contents` and the side tables in `settings` describe."""
    if settings.behavior is not None or settings.events is not None:
        from lfads_suite.data.readers.side_files import add_side_files

        add_side_files(contents, settings)
    fields = contents.fields
    fields.setdefault("session", session)
    fields |= {name: value for name in ("session", "day") if (value := getattr(settings, name)) is not None}
    if settings.channel_offsets_s:
        fields["channel_offsets_s"] = settings.channel_offsets_s
    _apply_curation(contents, settings)
    offsets_s = fields.pop("channel_offsets_s", None)

    if contents.spikes:
        recording, trials, clock, pause_s = _bin_spikes(contents, settings)
        recording = _resample_binned(recording, offsets_s, 0.0, settings)
    else:
        pause_s = place_rows(contents, settings) if contents.is_continuous else 0.0
        fields["bin_s"] = _get_bin_s(fields, settings)
        is_transformed = settings.has_trial_table or contents.trials is not None or offsets_s is not None
        if not (is_transformed or settings.rebin_s or _stays_lazy(fields, settings, pause_s)):
            fields |= _load_series(fields)  # before construction, which would read it all to find the lengths
        recording = _resample_binned(Recording(**fields), offsets_s, contents.stored_lag_s, settings)
        recording, trials, clock = _cut_binned(recording, contents, settings)

    if settings.rebin_s:
        if trials:
            trials = trials.select(recording.lengths >= round(settings.rebin_s / recording.bin_s))
        types = _get_binned_types(recording, contents, settings)
        recording = transforms.rebin(recording, settings.rebin_s, types)
    changes = _resample_timed(recording, contents, trials, clock)
    if contents.invalid_s is not None:
        changes["neural"] = _mask_intervals(recording, trials, contents.invalid_s)
    changes |= {key: None for key in ("behavior_names", "input_names") if settings.fields.get(key) is False}
    if changes:
        recording = replace(recording, **changes)
    if settings.heldout_fraction:
        from lfads_suite.data.splits import hold_out_channels

        seed = settings.apply("heldout_seed")
        recording = hold_out_channels(recording, settings.heldout_fraction, seed)
    settings.check_all_applied()

    pause_s = pause_s if recording.continuous else 0.0
    if pause_s:
        hint = " If the silence is real, set data.time_range_s." if contents.spikes else ""
        logger.warning("The recording has pauses of %.6g s in all, whose bins are missing.%s", pause_s, hint)
    if _stays_lazy(recording.series() | {"bin_s": recording.bin_s}, settings, pause_s):
        logger.info("Session '%s' is too large to load, so it is read as needed.", recording.session)
        for name, values in recording.series().items():
            convert.check_no_infinities(name, values)
    elif loaded := _load_series(recording.series()):
        recording = replace(recording, **loaded)
    recording.read_settings = settings.to_plain(contents.neural_name)
    if contents.stored_lag_s:
        recording.read_settings.setdefault("behavior_lag_s", contents.stored_lag_s)
    return recording


def _apply_curation(contents: Contents, settings: Settings) -> None:
    if contents.channel_labels is None:
        return
    fields, channel_count = contents.fields, len(contents.channel_labels)
    channels = select_channels(contents.channel_labels, channel_count, settings)
    if np.isin(contents.channel_labels, ("accepted", "rejected")).any() or len(channels) < channel_count:
        fields.setdefault("channel_id", np.arange(channel_count))
    if len(channels) < channel_count:
        for name in fields.keys() & {"neural", "true_rates"}:
            fields[name] = take_columns(fields[name], channels)
        for name in fields.keys() & {"channel_id", "heldout", "channel_offsets_s"}:
            if np.size(fields[name]) == channel_count:
                fields[name] = np.ravel(fields[name])[channels]


def _get_bin_s(fields: dict[str, Any], settings: Settings) -> float:
    if fields.get("bin_s") is None:
        return settings.require_bin_s()
    stored_s = convert.to_number("bin_s", fields["bin_s"])
    if not settings.bin_s:
        return stored_s
    # A width estimated from timestamps gives way to the setting, if no bin would move by half its width.
    if abs(stored_s - settings.bin_s) * max(1000, len(fields.get("neural", ()))) < stored_s / 2:
        return settings.require_bin_s()
    if not math.isclose(stored_s, settings.bin_s, rel_tol=1e-3) and not settings.is_optional("bin_s"):
        raise UserError(
            f"Its bins are {stored_s:g} s wide, but data.bin_s is {settings.bin_s:g}. "
            f"Set data.bin_s={stored_s:g}, or leave it out; data.rebin_s merges bins into wider ones, and "
            "data.fields.start_s=false ignores a file's times."
        )
    return stored_s


def _plan_trials(source: Trials | None, contents: Contents, clock: Clock) -> tuple[Trials | None, bool]:
    """The trials to read, given the `source` trials if there are any, and whether a window delimits them."""
    settings, trials, table = clock.settings, source, contents.trials
    is_side_table = table is None and settings.has_trial_table
    if is_side_table and settings.is_optional("trials") and isinstance(settings.trials, str):
        is_side_table = Path(settings.trials).expanduser().exists()  # or it names a table of an NWB file
    if table is not None or is_side_table:
        from lfads_suite.data.readers.side_files import open_table
        from lfads_suite.data.readers.trial_tables import read_trial_table

        with attribute_errors(settings.trials if is_side_table else None):
            table = open_table(settings.apply("trials"), settings) if is_side_table else table
            trials = read_trial_table(table, clock, delimits_trials=source is None)
            if source is not None:
                trials = join_table(source, trials, table.attrs.get("follows_data", False))
    if trials is None or not (window_s := settings.trial_window_s):
        return trials, False
    if source and settings.is_optional("trial_window_s") and "event_s" not in trials.columns:
        # The window was meant for another clock if its event is absent, or if binned trials do not cover it.
        start_s, stop_s = (np.median(trials[name] - trials["origin_s"]) for name in ("start_s", "stop_s"))
        is_covered = start_s - 1e-6 <= window_s[0] < window_s[1] <= stop_s + 1e-6
        if not contents.spikes and (settings.align or not is_covered):
            return trials, False
    return apply_window(trials, settings.apply("trial_window_s")), True


def _count_bins(trials: Trials, bin_s: float, first_s: Any, last_s: Any) -> Trials:
    """The trials that hold a whole bin within the data's span from `first_s` to `last_s`, with `lengths`."""
    start_s, stop_s = (np.nan_to_num(trials[name]) for name in ("start_s", "stop_s"))
    trials.columns["lengths"] = count_whole_bins(start_s, stop_s, bin_s)
    is_empty = (trials["lengths"] < 1) | (stop_s <= first_s) | (start_s >= last_s)
    if is_empty.all():
        raise UserError(
            f"No trial holds a whole bin of data: the trials run from {start_s.min():g} to {stop_s.max():g} s "
            f"and the data from {np.min(first_s):g} to {np.max(last_s):g} s. "
            "Check data.bin_s and the unit of the times (data.time_unit, data.sample_rate_hz)."
        )
    return trials.exclude(is_empty, "that are shorter than a bin or lie outside the data")


def _get_trial_fields(trials: Trials, is_windowed: bool, settings: Settings) -> dict[str, Any]:
    names = (*TRIAL_LABELS, "lengths", "start_s")
    fields: dict[str, Any] = {name: trials.columns.get(name) for name in names}
    if is_windowed and settings.trial_window_s:
        fields["alignment_offset_s"] = settings.trial_window_s[0]
    if not trials.on_session_clock and is_one_clock(trials["start_s"], len(trials["start_s"])):
        # Distinct starts on separate clocks would pass for overlapping trials on one clock.
        fields["start_s"] = np.full(len(trials["start_s"]), fields.get("alignment_offset_s", 0.0))
    return fields


def _bin_spikes(contents: Contents, settings: Settings) -> tuple[Recording, Trials | None, Clock, float]:
    """The recording, its trials, its clock, and the duration of its pauses."""
    from lfads_suite.data.spikes import check_firing_rates, measure_duration_s

    fields, segments, source, pause_s = contents.fields, contents.spikes or [], None, 0.0
    fields["bin_s"] = bin_s = _get_bin_s(fields, settings)
    if not contents.spikes_are_trials and not settings.time_range_s:
        segments[0], pause_s = segments[0].mask_pauses()
    duration_s = measure_duration_s(segments) - pause_s
    if settings.time_unit != "s":
        check_firing_rates(segments, duration_s)
    first_s, last_s = -math.inf, math.inf
    if contents.spikes_are_trials:
        source = get_source_trials(contents, bin_s, settings, None)
        clock = _make_trial_clock(source, settings, None)
    else:
        if range_s := settings.apply("time_range_s"):
            start_s, bin_count = range_s[0], int(count_whole_bins(range_s[0], range_s[1], bin_s))
        else:
            start_s, bin_count = segments[0].get_extent(bin_s)
        margin_s = 0 if range_s or segments[0].observed_s else PAUSE_S
        first_s, last_s = start_s - margin_s, start_s + bin_count * bin_s + margin_s
        spike_span_s = segments[0].get_span_s() if duration_s > 0 else (0.0, math.nan)
        clock = Clock(settings, *spike_span_s)
    trials, is_windowed = _plan_trials(source, contents, clock)
    if trials is None:
        fields |= {"neural": bin_continuous(segments[0], start_s, bin_count, bin_s), "start_s": start_s}
    else:
        trials = _count_bins(trials, bin_s, first_s, last_s)
        signals = [segments[row] for row in trials.columns.get("row", 0 * trials["position"])]
        own_start_s = trials["start_s"] - trials.columns.get("shift_s", 0)
        fields |= _get_trial_fields(trials, is_windowed, settings)
        fields["neural"] = bin_trials(signals, own_start_s, trials["lengths"], bin_s)
    return Recording(**fields), trials, clock, pause_s


def _make_trial_clock(source: Trials, settings: Settings, bin_s: float | None) -> Clock:
    """Bin numbers count from the start of their trial."""
    if source.on_session_clock:
        return Clock(settings, 0.0, float(np.nanmax(source["stop_s"])), bin_s)
    return Clock(settings, float(np.nanmedian(source["start_s"])), math.nan, bin_s)


def _resample_binned(
    recording: Recording, offsets_s: Any, stored_lag_s: float, settings: Settings
) -> Recording:
    """Apply the changes that precede the cutting of trials."""
    has_lag = settings.behavior_lag_s is not None and recording.behavior is not None
    if has_lag and (lag_s := settings.apply("behavior_lag_s") - stored_lag_s):
        recording = transforms.lag_behavior(recording, lag_s)
    if offsets_s is not None:
        recording = transforms.stagger(recording, offsets_s, settings.apply("subframes") or DEFAULT_SUBFRAMES)
    return recording


def _cut_binned(
    recording: Recording, contents: Contents, settings: Settings
) -> tuple[Recording, Trials | None, Clock]:
    """Trials start at the nearest edge of the existing bins, which `start_s` then gives."""
    has_table = settings.has_trial_table or contents.trials is not None
    if recording.n_trials == 1 and has_table:
        recording = transforms.as_continuous(recording)
    bin_s, source = recording.bin_s, None
    if recording.continuous:
        first_s: Any = recording.start_s or 0.0
        last_s: Any = first_s + recording.n_bins * bin_s
        clock = Clock(settings, first_s, last_s, contents.fields["bin_s"])
    else:
        source = get_source_trials(contents, bin_s, settings, recording.lengths)
        clock = _make_trial_clock(source, settings, contents.fields["bin_s"])
    trials, is_windowed = _plan_trials(source, contents, clock)
    if trials is None:
        return recording, None, clock
    if trials is source and not contents.has_trial_clocks:
        recording.trial_id = trials["trial_id"]
        return recording, trials, clock
    if source is not None:
        first_s = source["start_s"][trials["row"]] + trials["shift_s"]
        last_s = source["stop_s"][trials["row"]] + trials["shift_s"]
    trials.columns["first_s"] = np.broadcast_to(first_s, len(trials["start_s"]))
    trials = _count_bins(trials, bin_s, first_s, last_s)
    firsts = np.rint((trials["start_s"] - trials["first_s"]) / bin_s).astype(np.int64)
    trials.columns["start_s"] = trials["first_s"] + firsts * bin_s
    changes, lengths = _get_trial_fields(trials, is_windowed, settings), trials["lengths"]
    if source is None:
        for name, values in recording.series().items():
            changes[name] = cut(values, firsts, lengths)
        if changes["condition"] is None and recording.condition is not None:
            event_bins = np.rint((trials["event_s"] - first_s) / bin_s).astype(np.int64)
            changes["condition"] = recording.condition[event_bins.clip(0, recording.n_bins - 1)]
    elif is_windowed or len(firsts) < recording.n_trials:
        if is_windowed and recording.forward_bins:
            raise UserError("forward_bins are the end of each trial, which data.trial_window_s would move.")
        for name, values in recording.series().items():
            changes[name] = transforms.crop_trials(values, recording.lengths, trials["row"], firsts, lengths)
    if source and recording.start_s is None and not (is_windowed or trials.on_session_clock):
        changes["start_s"] = None
    return replace(recording, **changes), trials, clock


def _get_binned_types(recording: Recording, contents: Contents, settings: Settings) -> dict[str, Any]:
    types: dict[str, Any] = {}
    for field in ("behavior", "inputs"):
        if (values := getattr(recording, field)) is not None:
            names = getattr(recording, NAME_FIELDS[field])
            names = contents.column_names.get(field, [field] * values.shape[-1]) if names is None else names
            types[field] = get_signal_types(field, list(map(str, names)), values, settings)
    if neural_type := settings.apply("signal_types.neural") or ("count" if contents.spikes else None):
        types["neural"] = [neural_type] * recording.n_channels
    return types


def _resample_timed(
    recording: Recording, contents: Contents, trials: Trials | None, clock: Clock
) -> dict[str, Any]:
    """The fields that come from series with their own timestamps. Events become further `inputs`."""
    changes: dict[str, Any] = {}
    for field, series_list in sorted(contents.timed.items(), key=lambda pair: pair[0] == "events"):
        lag_s = (clock.settings.apply("behavior_lag_s") or 0.0) if field == "behavior" else 0.0
        parts, names = [], []
        for series in series_list:
            with attribute_errors(series.source):
                parts.append(resample_series(field, series, recording, trials, clock, lag_s))
            names += series.column_names or name_columns([series.name], [parts[-1].shape[-1]])
        is_named = len(parts) > 1 or series_list[0].column_names
        if field == "events":
            field = "inputs"
            if (inputs := changes.get("inputs", recording.inputs)) is not None:
                input_names = changes.get("input_names", recording.input_names)
                default_names = [f"input {index}" for index in range(inputs.shape[-1])]
                parts.insert(0, inputs)
                names = [*(default_names if input_names is None else input_names), *names]
        changes |= {field: concatenate_columns(parts), NAME_FIELDS[field]: names}
        if not is_named:
            changes[NAME_FIELDS[field]] = contents.fields.get(NAME_FIELDS[field])
    return changes


def _mask_intervals(recording: Recording, trials: Trials | None, intervals_s: np.ndarray) -> LazyArray:
    from lfads_suite.data.spikes import SpikeTrains

    logger.info(
        "The file marks %d intervals as invalid, so bins that touch them are missing.", len(intervals_s)
    )
    neural, bin_s, gaps = recording.neural, recording.bin_s, SpikeTrains.from_gaps(intervals_s)
    if trials is None:
        blanks = bin_continuous(gaps, recording.start_s or 0.0, recording.n_bins, bin_s)
    else:
        blanks = bin_trials([gaps] * recording.n_trials, trials["start_s"], recording.lengths, bin_s)
    return LazyArray(neural.shape, lambda first, last: neural[first:last] + blanks[first:last])


def _count_bytes(fields: dict[str, Any]) -> int:
    shapes = {name: fields[name].shape for name in SERIES_FIELDS if name in fields}
    for name, shape in shapes.items():
        check_declared_size(name, shape)
    return 4 * sum(map(math.prod, shapes.values()))


def _stays_lazy(fields: dict[str, Any], settings: Settings, pause_s: float) -> bool:
    byte_count = _count_bytes(fields)
    pause_fraction = pause_s / fields["bin_s"] / max(1, len(fields["neural"]))
    is_mostly_pause = pause_fraction > 0.5 and pause_fraction * byte_count > MAX_PAUSE_BYTES
    return is_mostly_pause or settings.is_too_large_to_load(byte_count)


def _load_series(fields: dict[str, Any]) -> dict[str, Any]:
    lazy = {name: values for name, values in fields.items() if isinstance(values, LazyArray)}
    check_fits_in_memory(
        f"Data of shape {list(fields['neural'].shape)}",
        _count_bytes(lazy),
        "Check that times are in seconds, use wider bins, or set data.memory_gb to read it as needed.",
    )
    return {name: values[:] for name, values in lazy.items()}
