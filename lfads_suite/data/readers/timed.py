"""Behaviour, inputs and events with their own timestamps, onto the bins of a recording."""

import logging
from typing import Any

import numpy as np

from lfads_suite.data import convert
from lfads_suite.data.lazy import Array, LazyArray
from lfads_suite.data.matching import find_indices
from lfads_suite.data.readers.contents import TimedSeries
from lfads_suite.data.readers.groups import group_rows, has_key
from lfads_suite.data.readers.settings import Settings
from lfads_suite.data.readers.time_units import Clock
from lfads_suite.data.readers.trials import Trials
from lfads_suite.data.recording import Recording
from lfads_suite.data.resampling import Samples, SignalType, bin_continuous, bin_trials, infer_signal_type
from lfads_suite.data.timestamps import (
    has_restarts,
    have_trial_clocks,
    number_runs,
    order_samples,
    resolve_trial_times,
)
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)


def get_signal_types(
    field: str, names: list[str], values: Array, settings: Settings, declared_type: SignalType | None = None
) -> list[SignalType]:
    """Return the type of each column: from `signal_types`, the source's declaration, or its name and values."""
    types = []
    for column, name in enumerate(names):
        array_name = name.partition("[")[0]
        keys = (name, array_name, array_name.rpartition(".")[2], field)
        key = next((key for key in keys if key in (settings.signal_types or ())), None)
        signal_type = settings.apply(f"signal_types.{key}") if key else declared_type
        types.append(signal_type or infer_signal_type(name, values, column))
    return types


def resample_series(
    field: str, series: TimedSeries, recording: Recording, trials: Trials | None, clock: Clock, lag_s: float
) -> LazyArray:
    """Return `series`, `lag_s` later, in the bins of `recording`, whose trials `trials` describes."""
    values, bin_s = series.values, recording.bin_s
    names = series.column_names or [f"{series.name}[{index}]" for index in range(values.shape[1])]
    types = get_signal_types(field, names, values, clock.settings, series.signal_type)
    are_events = set(types) == {"count"}
    if len(values) != len(series.ticks):
        raise UserError(f"{series.name} has {len(values)} samples and {len(series.ticks)} times.")
    times_s = clock.to_seconds(series.time_name, series.ticks, series.time_format)
    counts_frames = clock.get_unit(series.time_name, series.ticks) in ("sample", "bin")
    if counts_frames and not are_events and len(times_s) > 1:
        # A frame lasts until the next, so its value belongs to its middle.
        times_s = times_s + np.abs(np.nanmedian(np.diff(times_s) / np.diff(series.ticks.astype(float)))) / 2

    def make_samples(rows: np.ndarray | slice) -> Samples:
        sample_times_s, sample_values = times_s[rows], values if isinstance(rows, slice) else values[rows]
        if are_events:
            order: Any = np.argsort(sample_times_s, kind="stable")[: np.isfinite(sample_times_s).sum()]
            if missing_count := len(sample_times_s) - len(order):
                logger.warning("Leaving out %d rows of %s that have no time.", missing_count, series.name)
            return Samples(sample_times_s[order], sample_values[:][order], types)
        sample_times_s, order = order_samples(series.name, sample_times_s)
        return Samples(sample_times_s, sample_values if order is None else sample_values[:][order], types)

    groups = _group_by_trial_clock(series, times_s, trials, are_events)
    if trials is None:
        start_s, lengths = np.array([recording.start_s or 0.0]), np.array([recording.n_bins])
    else:
        start_s, lengths = trials["start_s"], recording.lengths
    if groups is None or trials is None:
        if trials and not trials.on_session_clock and len(start_s) > 1:
            if np.nanmax(times_s) > 2 * trials["stop_s"].max():
                raise UserError(
                    f"To align the {field} by time, the trials need their times on that clock: set "
                    "data.fields.start_s, or data.trials to a table with their starts."
                )
            if series.trial_keys is None:
                logger.warning("The %s has no trial ids, so every trial gets the same values.", field)
        if not are_events or len(times_s) > 20:
            clock.check_span(field, times_s)
        signals = [make_samples(slice(None))] * len(start_s)
        if len(signals[0].times_s) < 2 and not {"count", "step"} & set(types):
            raise UserError(f"{series.name} has fewer than two distinct times. Check its time column.")
    else:
        keys, trial_rows = groups
        values = values[:]
        if series.keys_are_positions and keys is not None:
            matches = find_indices(keys, trials["position"])
        else:
            matches = trials.match_keys(field, keys, len(trial_rows))
        signals = [make_samples(trial_rows[match] if match >= 0 else trial_rows[0][:0]) for match in matches]
        first_s = np.array([signal.times_s[0] if len(signal.times_s) else np.nan for signal in signals])
        start_s = start_s - np.nan_to_num(resolve_trial_times(first_s, trials["origin_s"]) - first_s)
        longest = max(signals, key=lambda signal: len(signal.times_s))
        clock.check_span(field, longest.times_s, float(lengths.max() * bin_s))
        if not are_events and (matches < 0).any():
            logger.warning("%d trials have no %s, which is missing in them.", (matches < 0).sum(), field)

    start_s = start_s + lag_s
    first_s, last_s = start_s.min(), (start_s + lengths * bin_s).max()
    if len(times_s) and not ((times_s <= last_s) & ((times_s >= first_s) | ("step" in types))).any():
        raise UserError(
            f"The times of the {field}, {np.nanmin(times_s):g} to {np.nanmax(times_s):g} s, miss the neural "
            f"data, {first_s:g} to {last_s:g} s. Check data.time_unit, and that both are on one clock. "
            "data.fields.behavior=false leaves out a file's own behaviour."
        )
    if trials is None:
        return bin_continuous(signals[0], float(start_s[0]), recording.n_bins, bin_s)
    return bin_trials(signals, start_s, lengths, bin_s)


def _group_by_trial_clock(
    series: TimedSeries, times_s: np.ndarray, trials: Trials | None, are_events: bool
) -> tuple[np.ndarray | None, list[np.ndarray]] | None:
    """The id and the rows of each trial of `series`, or None if its times are on the session's clock."""
    keys = series.trial_keys
    if keys is None:
        if are_events or np.all(np.diff(times_s) > 0) or not has_restarts([times_s]):
            return None
        keys = number_runs(times_s)
    rows = np.flatnonzero(has_key(keys))
    if not len(rows):
        return None
    groups = group_rows("trial_id", keys[rows], len(rows))
    row_groups = sorted(zip(groups.split(rows), groups.ids, strict=True), key=lambda pair: pair[0][0])
    first_s = np.array([np.fmin.reduce(times_s[group]) for group, _ in row_groups])
    last_s = np.array([np.fmax.reduce(times_s[group]) for group, _ in row_groups])
    has_trial_clocks = have_trial_clocks(first_s, last_s)
    if trials is None:
        if has_trial_clocks:
            raise UserError(
                f"The times of {series.name} start over, and the neural data is continuous. Give them on the "
                "session's clock, or set data.trials to a table with the start of each trial."
            )
        return None
    if trials.on_session_clock and not has_trial_clocks:
        spacing_s = np.median(np.diff(np.sort(trials["origin_s"]))) if len(trials["origin_s"]) > 1 else 0
        if len(first_s) < 2 or not np.nanquantile(np.abs(first_s), 0.9, method="higher") < spacing_s:
            return None
    ids = convert.to_labels("trial_id", [key for _, key in row_groups], len(row_groups))
    return None if series.trial_keys is None else ids, [group for group, _ in row_groups]
