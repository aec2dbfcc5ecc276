"""Changes to a recording's time axis. Each gives lazy arrays, so that only the final result takes memory."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lfads_suite.data import convert
from lfads_suite.data.lazy import Array, LazyArray, read_window, take
from lfads_suite.data.recording import TRIAL_FIELDS, Recording
from lfads_suite.data.resampling import SignalType, find_angle_ranges, wrap_angles
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)


def rebin(recording: Recording, rebin_s: float, types: Mapping[str, Sequence[SignalType]]) -> Recording:
    """Return `recording` with its bins merged into bins of `rebin_s`. A partial last bin is dropped.

    `types` gives the type of each column of a series. Counts are summed, angles are averaged on the circle
    and other values are averaged. By default only `neural` can be counts, which its values decide.
    """
    factor = _count_bins("rebin_s", rebin_s, recording.bin_s)
    if not 1 <= factor <= recording.n_bins:
        raise UserError(
            f"rebin_s={rebin_s:g} must lie between one bin and the whole {recording.n_bins} bins."
        )
    changes = {}
    if recording.continuous:
        n_bins = recording.n_bins // factor
        if recording.condition is not None:
            changes["condition"] = recording.condition[: n_bins * factor : factor]
        shown, lengths = np.array([recording.n_bins - recording.forward_bins]), np.array([n_bins])
    else:
        if (short := recording.lengths < factor).any():
            logger.warning(
                "Leaving out %d trials that are shorter than one bin of %g s.", short.sum(), rebin_s
            )
            recording = keep_trials(recording, np.flatnonzero(~short))
        shown, lengths = recording.lengths - recording.forward_bins, recording.lengths // factor
        changes["lengths"] = lengths

    types = dict(types)
    if "neural" not in types:
        types["neural"] = ["count" if _are_counts(recording) else "continuous"] * recording.n_channels
    types["true_rates"] = types["neural"]
    for name, values in recording.series().items():
        column_types = types.get(name) or ["continuous"] * values.shape[-1]
        merge = partial(
            _merge_bins,
            factor=factor,
            divisors=np.where(np.array(column_types) == "count", 1, factor).astype(np.float32),
            angle_ranges=find_angle_ranges(values, column_types),
        )
        changes[name] = _regrid(values, merge, factor, 1)
    # A merged bin that holds any forward bin is a forward bin.
    forward_bins = int(np.max(lengths - shown // factor))
    return replace(recording, bin_s=rebin_s, forward_bins=forward_bins, **changes)


def _are_counts(recording: Recording) -> bool:
    """Whether the first thousand non-zero values of `neural` are positive whole numbers, and not in Hz."""
    distinct, value_count, step = np.empty(0), 0, max(1, (1 << 16) // math.prod(recording.neural.shape[1:]))
    for start in range(0, len(recording.neural), step):
        values = recording.neural[start : start + step]
        if not recording.continuous:
            values = values[np.arange(recording.n_bins) < recording.lengths[start : start + step, None]]
        values = values[(values != 0) & np.isfinite(values)]
        if (values < 0).any() or (values % 1).any():
            return False
        distinct, value_count = np.union1d(distinct, values), value_count + len(values)
        if value_count >= 1000:
            break
    return len(distinct) < 2 or not np.gcd.reduce(distinct.astype(np.int64)) == round(1 / recording.bin_s) > 1


def _merge_bins(
    values: np.ndarray, factor: int, divisors: np.ndarray, angle_ranges: dict[int, tuple[float, float]]
) -> np.ndarray:
    *trial_shape, bin_count, width = values.shape
    groups = values[..., : bin_count // factor * factor, :].reshape(*trial_shape, -1, factor, width)
    merged = groups.sum(axis=-2) / divisors
    for column, (_, period) in angle_ranges.items():
        merged[..., column] = np.unwrap(groups[..., column], period=period).mean(axis=-1)
    return wrap_angles(merged, angle_ranges)


def crop_trials(
    values: Array, source_lengths: np.ndarray, rows: np.ndarray, firsts: np.ndarray, lengths: np.ndarray
) -> LazyArray:
    """Return `lengths` bins from bin `firsts` of the trials `rows` of `values`; NaN beyond `source_lengths`."""
    shape, stops = (len(rows), int(lengths.max()), values.shape[-1]), firsts + lengths

    def read(first: int, last: int) -> np.ndarray:
        out = np.full((last - first, *shape[1:]), np.nan, np.float32)
        for index, trial in enumerate(values[rows[first:last]], first):
            observed = trial[: source_lengths[rows[index]]]
            out[index - first, : lengths[index]] = read_window(observed, firsts[index], stops[index])
        return out

    return LazyArray(shape, read, cost=-(-values.shape[1] // shape[1]))


def stagger(recording: Recording, offsets_s: Array, subframes: int) -> Recording:
    """Divide each frame into bins, and put each channel in the one where it was sampled; the rest are NaN."""
    offsets_s = convert.to_numbers("channel_offsets_s", offsets_s, recording.n_channels)
    if offsets_s.min() < 0 or offsets_s.max() >= recording.bin_s:
        raise UserError(
            f"channel_offsets_s must lie within one frame, from 0 to under {recording.bin_s:g} s, and they "
            f"run from {offsets_s.min():g} to {offsets_s.max():g}. Give them in seconds after the frame's "
            "start."
        )
    phase = np.minimum(np.floor(offsets_s / recording.bin_s * subframes + 1e-9), subframes - 1)

    def stagger_values(values: np.ndarray) -> np.ndarray:
        repeated = np.repeat(values, subframes, axis=-2)
        return np.where(np.arange(repeated.shape[-2])[:, None] % subframes == phase, repeated, np.nan)

    repeat = partial(np.repeat, repeats=subframes, axis=-2)
    changes = {
        name: _regrid(values, stagger_values if name == "neural" else repeat, 1, subframes)
        for name, values in recording.series().items()
    }
    if not recording.continuous:
        changes["lengths"] = recording.lengths * subframes
    elif recording.condition is not None:
        changes["condition"] = np.repeat(recording.condition, subframes)
    forward_bins = recording.forward_bins * subframes
    return replace(recording, bin_s=recording.bin_s / subframes, forward_bins=forward_bins, **changes)


def lag_behavior(recording: Recording, lag_s: float) -> Recording:
    """Pair each bin with the behaviour `lag_s` later. What would come from outside the trial is NaN."""
    lag, behavior = _count_bins("behavior_lag_s", lag_s, recording.bin_s), recording.behavior
    if recording.continuous:
        lagged = LazyArray(behavior.shape, lambda first, last: read_window(behavior, first + lag, last + lag))
    else:
        rows = np.arange(recording.n_trials)
        firsts, lengths = np.full_like(rows, lag), np.full_like(rows, recording.n_bins)
        lagged = crop_trials(behavior, recording.lengths, rows, firsts, lengths)
    return replace(recording, behavior=lagged)


def as_continuous(recording: Recording) -> Recording:
    """A recording of one trial, without its trial axis."""
    if recording.continuous:
        return recording
    series = {name: values[:1][0, : recording.lengths[0]] for name, values in recording.series().items()}
    return replace(recording, **series, lengths=None, split=None, condition=None, trial_id=None)


def keep_trials(recording: Recording, rows: np.ndarray) -> Recording:
    """Return the trials `rows` of `recording`, with lazy series."""
    series = {name: take(values, rows) for name, values in recording.series().items()}
    labels = {name: values[rows] for name in TRIAL_FIELDS if (values := getattr(recording, name)) is not None}
    return replace(recording, **series, **labels)


def _count_bins(name: str, duration_s: float, bin_s: float) -> int:
    count = round(duration_s / bin_s)
    if abs(duration_s / bin_s - count) > 1e-4:
        raise UserError(
            f"{name}={duration_s:g} is not a whole number of the data's {bin_s:g} s bins. "
            f"Use a multiple, such as {(count or 1) * bin_s:g}."
        )
    return count


def _regrid(values: Array, change: Callable[[np.ndarray], np.ndarray], old: int, new: int) -> Array:
    """Apply `change`, which turns every `old` bins of a [..., time, column] array into `new` bins."""
    *trials, n_bins, width = values.shape

    def read(first: int, last: int) -> np.ndarray:
        if trials:
            return change(values[first:last])
        low, high = first // new, -(-last // new)
        return change(values[low * old : high * old])[first - low * new : last - low * new]

    return LazyArray((*trials, n_bins // old * new, width), read, cost=old)
