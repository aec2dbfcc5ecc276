"""Rows of a [time, channel] array onto a regular grid of bins: gaps, and trials stacked along time."""

import logging
import math

import numpy as np

from lfads_suite.data import convert
from lfads_suite.data.lazy import cut, scatter_rows, take
from lfads_suite.data.readers.contents import Contents
from lfads_suite.data.readers.groups import has_key
from lfads_suite.data.readers.settings import Settings
from lfads_suite.data.readers.time_units import Clock
from lfads_suite.data.recording import SERIES_FIELDS
from lfads_suite.data.timestamps import PAUSE_S, have_trial_clocks, number_runs, order_samples, place_frames
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

IGNORE_TIMES = "data.fields.start_s=false ignores the times"


def place_rows(contents: Contents, settings: Settings) -> float:
    """Put the continuous series of `contents` on a regular grid, in trials if they are stacked along time.

    Return the total duration of the pauses in seconds.
    """
    fields, times_s = contents.fields, contents.row_times_s
    row_count = len(fields["neural"])
    keys = None
    if "trial_id" in fields and np.size(fields["trial_id"]) == row_count:
        keys = convert.to_labels("trial_id", fields["trial_id"], row_count)
    elif "lengths" in fields and np.sum(fields["lengths"]) == row_count:
        lengths = convert.to_integers("lengths", fields["lengths"], np.size(fields["lengths"]))
        keys = np.repeat(np.arange(len(lengths)), lengths)
    has_table = settings.has_trial_table or contents.trials is not None
    restarts = times_s is not None and number_runs(times_s)[-1] > 0 and _overlaps_itself(times_s)
    if restarts and keys is None and has_table:
        raise UserError(
            "The times of the bins start over. Give them on the session's clock, or name the trial of each bin "
            f"with data.fields.trial_id; {IGNORE_TIMES}."
        )
    if keys is not None and not restarts and has_table and _table_cuts_rows(keys, contents, settings):
        keys = fields["trial_id"] = None
    if keys is not None or restarts:
        _unstack_trials(contents, keys, settings)
        return 0.0
    if times_s is None:
        return 0.0

    times_s, rows = order_samples("the neural data", times_s)
    if len(times_s) < 2:
        raise UserError(f"The neural data has {len(times_s)} distinct times, expected 2 or more.")
    bins, bin_s = place_frames(times_s)
    for name in fields.keys() & SERIES_FIELDS:
        fields[name] = scatter_rows(fields[name] if rows is None else take(fields[name], rows), bins)
    if np.size(fields.get("condition", ())) == row_count:
        condition = np.ravel(fields["condition"])[slice(None) if rows is None else rows]
        fields["condition"] = condition[np.searchsorted(bins, np.arange(bins[-1] + 1), "right") - 1]
    fields |= {"start_s": times_s[0], "bin_s": _choose_bin_s(bin_s, bins[-1] + 1, contents, settings)}
    gaps_s = np.diff(bins) * bin_s
    return float(gaps_s[gaps_s >= max(PAUSE_S, 10 * bin_s)].sum())


def _table_cuts_rows(keys: np.ndarray, contents: Contents, settings: Settings) -> bool:
    """Whether a table of trials has times on the clock of the rows, which then delimit the trials best."""
    bin_s = contents.fields.get("bin_s", settings.bin_s)
    if "lengths" in contents.fields:
        return False
    from lfads_suite.data.readers.side_files import open_table
    from lfads_suite.data.readers.trial_tables import read_trial_table

    times_s = contents.row_times_s
    try:
        if times_s is None:
            bin_s = convert.to_number("bin_s", bin_s)
            times_s = contents.fields.get("start_s", 0.0) + np.arange(len(keys)) * bin_s
        table = open_table(settings.trials, settings) if contents.trials is None else contents.trials
        clock = Clock(settings, np.nanmin(times_s), np.nanmax(times_s), bin_s)
        event_s = read_trial_table(table, clock, delimits_trials=True)["event_s"]
    except (UserError, OSError):  # it has labels only; any other error is raised again when it is joined
        return False
    runs = np.cumsum(np.append(True, keys[1:] != keys[:-1]))
    rows = np.searchsorted(times_s, event_s + 1e-6)
    hit_count = len(np.unique(runs[rows[rows < len(runs)]]))
    min_hit_count = 0.5 * min(len(rows), runs[-1] / 2) + 0.5 * (len(rows) > 1)
    return bool(np.mean(rows < len(runs)) > 0.8 and hit_count > min_hit_count)


def _overlaps_itself(times_s: np.ndarray) -> bool:
    """Whether rows after a backward step cover earlier times again, and are not merely out of order."""
    steps = np.diff(times_s)
    period_s = np.median(steps[steps > 0]) if (steps > 0).any() else 0
    repeats = np.count_nonzero(np.diff(np.sort(times_s)) <= 0.51 * period_s) - np.count_nonzero(steps == 0)
    return bool(np.count_nonzero(steps < 0) < min(0.4 * len(steps), int(repeats)))


def _choose_bin_s(measured_s: float, bin_count: int, contents: Contents, settings: Settings) -> float:
    """The stated width if timestamps `measured_s` apart stay within a bin of it, and else the measured one."""
    stored_s = contents.fields.get("bin_s")
    stated_s = settings.bin_s if stored_s is None else convert.to_number("bin_s", stored_s)
    if stated_s is None:
        return measured_s
    is_close = math.isclose(measured_s, stated_s, rel_tol=0.1)
    is_unsynchronized = not (settings.has_side_tables or contents.timed or contents.trials is not None)
    stays_within_bin = abs(measured_s - stated_s) * (bin_count - 1) < 1.01 * stated_s
    return stated_s if is_close and (is_unsynchronized or stays_within_bin) else measured_s


def _unstack_trials(contents: Contents, keys: np.ndarray | None, settings: Settings) -> None:
    """A trial is a run of rows with one key, within which the clock does not restart."""
    fields, times_s = contents.fields, contents.row_times_s
    row_count = len(fields["neural"])
    rows = np.arange(row_count)
    keys = np.zeros(row_count, int) if keys is None else keys
    if np.mean(keys[1:] != keys[:-1]) > 0.9:  # sorted by time first
        rows = np.argsort(keys, kind="stable")
        keys = keys[rows]
    is_first = np.append(True, keys[1:] != keys[:-1])
    # Rows between trials have an empty key, or a recurring one of zero or less.
    in_trial, run_keys = has_key(keys), keys[is_first]
    is_numeric = keys.dtype.kind != "U"
    if (
        is_numeric
        and (lowest := run_keys.min()) <= 0
        and 2 < np.sum(run_keys == lowest) >= len(run_keys) // 2
    ):
        in_trial &= keys != lowest
    if times_s is not None:
        in_trial &= np.isfinite(times_s[rows])
    if not in_trial.all():
        logger.warning("Leaving out %d rows that have no trial or no time.", np.count_nonzero(~in_trial))
        rows, is_first = rows[in_trial], np.diff(np.cumsum(is_first)[in_trial], prepend=0) > 0
    steps = np.ones(len(rows), np.int64)
    if times_s is not None:
        times_s = times_s[rows]
        steps_s = np.diff(times_s, prepend=times_s[0])
        is_first |= steps_s < 0
        longest_s = max(np.split(times_s, np.flatnonzero(is_first)[1:]), key=len)
        if len(longest_s) < 2:
            raise UserError(
                "Each trial has one row. If the rows are not trials, set data.fields.trial_id=false."
            )
        bins, bin_s = place_frames(order_samples("the neural data", longest_s)[0])
        fields["bin_s"] = bin_s = _choose_bin_s(bin_s, bins[-1] + 1, contents, settings)
        is_gap = ~is_first & (steps_s > 1.5 * max(bin_s, np.quantile(steps_s[~is_first], 0.8)))
        steps[is_gap] = np.rint(steps_s[is_gap] / bin_s)
    firsts, bins = np.flatnonzero(is_first), np.cumsum(steps) - 1
    lengths = np.diff(np.append(bins[firsts], bins[-1] + 1))
    for name in fields.keys() & SERIES_FIELDS:
        fields[name] = cut(scatter_rows(take(fields[name], rows), bins), bins[firsts], lengths)
    for name in ("trial_id", "condition", "split", "start_s"):
        if fields.get(name) is not None and np.size(fields[name]) == row_count:
            fields[name] = np.ravel(fields[name])[rows[firsts]]
    fields["lengths"] = lengths
    if times_s is not None:
        fields["start_s"] = times_s[firsts]
        contents.has_trial_clocks = have_trial_clocks(times_s[firsts], times_s[firsts] + lengths * bin_s)
    elif np.size(fields.get("start_s", ())) != len(firsts):
        fields.pop("start_s", None)
    logger.info("The rows are %d trials, stacked along time.", len(firsts))
