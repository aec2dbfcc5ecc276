"""Arithmetic on timestamps: bin edges, clock restarts, and the regular grid of a sequence of frames."""

import logging
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lfads_suite.data import convert
from lfads_suite.data.lazy import check_declared_size
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

PAUSE_S = 10.0  # the shortest interval without data that counts as a pause in the recording
RESTART_FRACTION = 0.1  # of the range of a clock: a shorter backward step is jitter
MIN_GRID_FRAMES = 50  # in fewer frames, a dropped frame cannot be told from rounding


def get_tolerance_s(time_s: Any) -> Any:
    """Return how far rounding can move `time_s` off a bin edge: far less than any acquisition tick."""
    return 1e-9 + 4 * np.spacing(np.abs(time_s))


def count_whole_bins(start_s: Any, stop_s: Any, bin_s: float) -> Any:
    """Return the number of complete bins between `start_s` and `stop_s`, which may be arrays."""
    bin_count = np.floor((stop_s - start_s + get_tolerance_s(stop_s)) / bin_s)
    check_declared_size("The time axis", (np.max(bin_count),))
    return bin_count.astype(np.int64)


def convert_ticks(name: str, ticks: ArrayLike, ticks_per_second: float = 1.0) -> np.ndarray:
    """Return `ticks` in seconds, as float64."""
    ticks = convert.to_real(name, convert.to_numpy(name, ticks))
    if ticks.dtype == np.float32:
        # float32 may have rounded a time on an edge downward: take the top of its rounding interval.
        ticks = ticks.astype(np.float64) + np.abs(np.spacing(ticks)) / 2
    elif ticks.dtype == np.uint64:
        ticks = ticks.view(np.int64)  # a negative sample number that was stored unsigned
    return np.asarray(ticks, np.float64) if ticks_per_second == 1 else ticks / np.float64(ticks_per_second)


def number_runs(times: np.ndarray) -> np.ndarray:
    """Return, for each of `times`, the number of restarts of the clock before it."""
    finite = times[np.isfinite(times)]
    threshold = RESTART_FRACTION * np.ptp(finite) if len(finite) else 0
    return np.cumsum(np.diff(times, prepend=times[:1]) < -threshold)


def has_restarts(sequences: list[np.ndarray]) -> bool:
    """Return whether most `sequences` consist of increasing runs that cover the same times.

    Times in random order, and disjoint blocks in any order, are on one clock and only need sorting.
    """
    backward_count = forward_count = switch_count = restarting_count = 0
    for times in sequences:
        steps, runs = np.diff(times), number_runs(times)
        backward_count += int(np.count_nonzero(steps < 0))
        forward_count += int(np.count_nonzero(steps > 0))
        switch_count += int(np.count_nonzero(np.diff(runs[np.argsort(times, kind="stable")])))
        restarting_count += bool(runs[-1])
    step_count = backward_count + forward_count
    is_ordered = forward_count - backward_count > max(0.2 * step_count, 3 * step_count**0.5)
    return is_ordered and 2 * restarting_count > len(sequences) and switch_count > 0.1 * step_count


def have_trial_clocks(first_s: np.ndarray, last_s: np.ndarray) -> bool:
    """Return whether trials that span `first_s` to `last_s` overlap too much to be on one clock."""
    order = np.argsort(first_s)[: np.count_nonzero(~np.isnan(first_s))]
    overlaps = first_s[order][1:] <= np.maximum.accumulate((first_s + last_s)[order] / 2)[:-1]
    return bool(overlaps.sum() > 0.3 * len(overlaps))


def resolve_trial_times(times_s: np.ndarray, origin_s: np.ndarray) -> np.ndarray:
    """Return one time a trial on the clock of `origin_s`. Times nearer to zero than to it are relative."""
    is_nearer_zero = np.abs(times_s) < np.abs(times_s - origin_s)
    is_relative = 2 * is_nearer_zero.sum() > np.isfinite(times_s + origin_s).sum()
    return times_s + origin_s if is_relative else times_s


def order_samples(name: str, times_s: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return strictly increasing times, and the rows that they belong to (None for all rows, in order).

    Times that are missing or rounded to equal values are restored if the rows are evenly spaced.
    """
    if np.all(np.diff(times_s) > 0) and np.isfinite(times_s[[0, -1]] if len(times_s) else 0).all():
        return times_s, None
    rows = np.flatnonzero(np.isfinite(times_s))
    if (period_s := fit_period(times_s[rows], rows)) is not None:
        logger.info("%s has missing or rounded times; its rows are %g s apart.", name, period_s)
        return times_s[rows[0]] + (np.arange(len(times_s)) - rows[0]) * period_s, None
    distinct_s, first_indices = np.unique(times_s[rows], return_index=True)
    if len(distinct_s) < 0.9 * len(rows):
        raise UserError(
            f"{name} has {len(rows)} rows but {len(distinct_s)} distinct times, which are not evenly spaced. "
            "Save the times with more digits, or name the column of trials with data.fields.trial_id."
        )
    if dropped_count := len(times_s) - len(distinct_s):
        logger.warning("Leaving out %d rows of %s whose time is missing or repeated.", dropped_count, name)
    return distinct_s, rows[first_indices]


def fit_period(times_s: np.ndarray, rows: np.ndarray) -> float | None:
    """Return the time from one row to the next if `times_s` is linear in `rows` up to rounding, else None."""
    steps = np.diff(times_s)
    if not len(steps) or steps.min() < 0 or times_s[-1] == times_s[0]:
        return None
    row_span = rows[-1] - rows[0]
    centered_rows = rows - rows.mean()
    period_s = centered_rows @ (times_s - times_s[0]) / (centered_rows @ centered_rows)
    error_s = np.ptp(times_s - period_s * rows)
    steps_after_ties = steps[1:][(steps[:-1] == 0) & (steps[1:] > 0)]
    if np.mean(steps == 0) > 0.01 and len(steps_after_ties) > 1:
        max_error_s = 2 * np.quantile(steps_after_ties, 0.9, method="lower")
    else:
        max_error_s = period_s * (0.8 if len(times_s) >= MIN_GRID_FRAMES else 1e-3)
    if error_s > max_error_s:
        return None
    # The period or rate with the fewest digits that the rounding allows.
    for digit_count in range(1, 9):
        for candidate in (float(f"{period_s:.{digit_count}g}"), 1 / float(f"{1 / period_s:.{digit_count}g}")):
            if abs(candidate - period_s) * row_span <= error_s:
                return candidate
    return float(f"{period_s:.9g}")


def place_frames(times_s: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the bin of each frame on a regular grid from the first of increasing `times_s`, and its width.

    Frames between gaps take consecutive bins despite jitter, unless one would then be over a bin off.
    """
    indices, steps = np.arange(len(times_s)), np.diff(times_s)
    if (period_s := fit_period(times_s, indices)) is not None:
        return indices, period_s
    is_regular = steps < 1.5 * np.median(steps)
    bin_s = float(f"{steps[is_regular].mean():.9g}")
    positions = (times_s - times_s[0]) / bin_s
    check_declared_size("The time axis", (positions[-1],))
    run_starts = np.maximum.accumulate(indices * np.append(True, ~is_regular))
    bins = np.rint(positions[run_starts]) + indices - run_starts
    if np.abs(bins - positions).max() > 1 or (np.diff(bins) < 1).any():
        bins = np.rint(positions)
        if shared_count := np.count_nonzero(np.diff(bins) == 0):
            logger.warning(
                "The frame rate varies: leaving out %d frames that share a bin with the next.", shared_count
            )
    return bins.astype(np.int64), bin_s
