"""The span of time of each trial, from the source's own trials, a table, and the window to cut."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lfads_suite.data import convert
from lfads_suite.data.matching import find_indices
from lfads_suite.data.readers.contents import Contents
from lfads_suite.data.readers.settings import TRIAL_LABELS, Settings
from lfads_suite.data.recording import is_one_clock
from lfads_suite.data.timestamps import get_tolerance_s, have_trial_clocks, resolve_trial_times
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

MIN_SPIKES_FOR_SPAN = 20  # in a typical trial, for its first and last spike to delimit it


@dataclass
class Trials:
    """Columns with one value a trial. Times are in seconds, on the session's clock if there is one.

    `start_s` and `stop_s` delimit the trial, `origin_s` is the zero of times that are relative to it, and
    `event_s` is the event to align on. `position` is its index among the source's `source_count` trials,
    `row` its index in the neural data, and `shift_s` the offset from its own clock to the session's.
    """

    columns: dict[str, np.ndarray]
    source_count: int
    has_ids: bool
    on_session_clock: bool = True

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def select(self, rows: np.ndarray) -> "Trials":
        return replace(self, columns={name: values[rows] for name, values in self.columns.items()})

    def exclude(self, is_excluded: np.ndarray, reason: str) -> "Trials":
        """Return the other trials, and warn about those that `reason` describes."""
        if is_excluded.all():
            raise UserError(
                f"There are no trials other than ones {reason}. Check data.trials and data.align."
            )
        if is_excluded.any():
            logger.warning("Leaving out %d trials %s.", is_excluded.sum(), reason)
        return self.select(~is_excluded)

    def match_keys(self, name: str, keys: np.ndarray | None, key_count: int) -> np.ndarray:
        """Return, for each trial, the index of its id in `keys`, or -1. Without ids, match by position."""
        ids = self["trial_id"] if self.has_ids else None
        if keys is not None and ids is None and keys.dtype.kind in "iu":
            # The data's trials are numbered from 0 or from 1, if the keys say which.
            is_from_one = keys.min() > 0 and keys.max() == self.source_count
            if is_from_one or (keys.min() == 0 and keys.max() < self.source_count):
                ids = self["position"] + is_from_one
        if keys is not None and ids is not None and len(np.unique(keys)) == len(keys):
            matches = find_indices(keys, ids)
            if (matches < 0).all():
                raise UserError(
                    f"No trial id of the {name} ({', '.join(keys[:5].astype(str))}, ...) is one of the data's "
                    f"({', '.join(ids[:5].astype(str))}, ...). Check data.fields.trial_id."
                )
            return matches
        if key_count != self.source_count:
            raise UserError(
                f"The data is in {self.source_count} trials, and the {name} has {key_count}. Give both the ids of "
                "the trials, or the same trials in the same order."
            )
        return self["position"]


def get_source_trials(contents: Contents, bin_s: float, settings: Settings, lengths: Any) -> Trials:
    """Return the trials of a source that is in trials: `lengths` bins each if it is binned."""
    fields = contents.fields
    trial_count = len(contents.spikes or lengths)
    positions = np.arange(trial_count) if contents.trial_rows is None else contents.trial_rows
    columns = {"row": np.arange(trial_count), "position": positions, "trial_id": positions}
    for name in TRIAL_LABELS:
        if fields.get(name) is not None:
            columns[name] = convert.to_labels(name, fields[name], trial_count)
    shift_s = np.zeros(trial_count)
    stored_s = fields.get("start_s")
    stored_s = stored_s if stored_s is None else convert.to_numbers("start_s", stored_s, trial_count)
    if contents.spikes:
        start_s, stop_s, on_session_clock = _find_spike_spans(contents, bin_s, settings)
        origin_s = start_s * on_session_clock
        if stored_s is not None and not on_session_clock:
            shift_s, origin_s, on_session_clock = stored_s, stored_s, True
    else:
        offset_s = convert.to_number("alignment_offset_s", fields.get("alignment_offset_s", 0))
        start_s = np.full(trial_count, offset_s) if stored_s is None else stored_s
        stop_s = start_s + lengths * bin_s
        on_session_clock = not contents.has_trial_clocks and is_one_clock(start_s, trial_count)
        on_session_clock &= trial_count > 1 or bool(start_s[0] >= 0)
        origin_s = (start_s - offset_s) * on_session_clock
    start_s, stop_s = start_s + shift_s, stop_s + shift_s
    columns |= {"start_s": start_s, "stop_s": stop_s, "origin_s": origin_s, "shift_s": shift_s}
    source_count = len(contents.cell_paths or positions)
    return Trials(columns, source_count, fields.get("trial_id") is not None, on_session_clock)


def _find_spike_spans(
    contents: Contents, bin_s: float, settings: Settings
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The start and stop of each trial, as stored or else from its spikes, and whether they share a clock."""
    segments = contents.spikes or []
    if all(segment.observed_s for segment in segments):
        start_s, stop_s = np.array([segment.observed_s for segment in segments]).T
        return start_s, stop_s, not have_trial_clocks(start_s, stop_s)
    first_s, last_s = np.transpose([segment.get_span_s() for segment in segments])
    window_s = settings.trial_window_s
    is_in_window = bool(window_s and np.nanmedian(first_s) < window_s[1])
    on_session_clock = not (is_in_window or have_trial_clocks(first_s, last_s))
    if window_s and (not on_session_clock or settings.align or settings.has_trial_table):
        return np.nan_to_num(first_s), np.nan_to_num(last_s), on_session_clock
    spike_counts = np.array([len(segment.times) for segment in segments])
    if window_s:
        raise UserError(
            "The spike times are on the session's clock, and the starts of their trials are not stored, so "
            "data.trial_window_s has no zero. Set data.trials or data.align."
        )
    if np.median(spike_counts) < MIN_SPIKES_FOR_SPAN:
        raise UserError(
            "The spikes are in trials, whose ends are not stored. If their times are relative to each trial, set "
            "data.trial_window_s=[start,stop] in seconds; otherwise set data.trials, or data.fields.trial_id=false."
        )
    if not on_session_clock:
        # Trials share an edge if their outermost spikes are as near to it as their firing rates predict.
        with np.errstate(invalid="ignore", divide="ignore"):
            slack_s = (np.log(len(segments)) + 7) * (last_s - first_s + bin_s) / spike_counts
        earliest_s, latest_s = np.nanmin(first_s), np.nanmax(last_s)
        starts_at_zero = 0 <= earliest_s < np.nanmedian(slack_s)
        if starts_at_zero or not (first_s - earliest_s > slack_s).any():
            first_s = np.full(len(segments), 0.0 if starts_at_zero else earliest_s)
        if not (latest_s - last_s > slack_s).any():
            last_s = np.full(len(segments), latest_s)
    logger.info("The ends of the trials are not stored, so their first and last spikes delimit them.")
    first_bins = np.floor((first_s + get_tolerance_s(first_s)) / bin_s)
    last_bins = np.floor((last_s + get_tolerance_s(last_s)) / bin_s)
    return first_bins * bin_s, (last_bins + 1) * bin_s, on_session_clock


def join_table(trials: Trials, table: Trials, follows_data: bool) -> Trials:
    """Return `trials` with the labels, events and session times in `table`.

    With `follows_data`, the table has one row for each of `trials`, in order.
    """
    if not follows_data:
        keys = table["trial_id"] if table.has_ids else None
        rows = trials.match_keys("table of trials", keys, table.source_count)
        if keys is None:  # rows without a time or a split have been left out of the table
            rows = find_indices(table["position"], rows)
        trials, table = trials.exclude(rows < 0, "that are not in the table"), table.select(rows[rows >= 0])
    elif table.source_count == len(trials["row"]):
        trials = trials.select(table["position"])
    else:
        raise UserError(f"data.align has {table.source_count} times for {len(trials['row'])} trials.")
    labels = {name: table[name] for name in TRIAL_LABELS[not table.has_ids :] if name in table.columns}
    columns, on_session_clock = trials.columns | labels, trials.on_session_clock
    start_s = table.columns.get("start_s")
    if not on_session_clock and start_s is not None and is_one_clock(start_s, len(start_s)):
        columns |= {name: columns[name] + start_s for name in ("start_s", "stop_s", "origin_s", "shift_s")}
        on_session_clock = True
    if "event_s" in table.columns:
        columns["event_s"] = resolve_trial_times(table["event_s"], columns["origin_s"])
    return Trials(columns, trials.source_count, trials.has_ids or table.has_ids, on_session_clock)


def apply_window(trials: Trials, window_s: tuple[float, float]) -> Trials:
    """Return the trials that span `window_s` around their event, or else around their origin."""
    event_s = trials.columns.get("event_s", trials["origin_s"])
    span = {"start_s": event_s + window_s[0], "stop_s": event_s + window_s[1]}
    return replace(trials, columns=trials.columns | span)
