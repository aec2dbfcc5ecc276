"""Hashes of short segments of activity, which identify shared bins however a recording is sliced or cut.

A segment starts at any bin and ends once `SEGMENT_CHANGES` entries have changed from one bin to the next. Its length
thus adapts to the sparsity of the data, and independent recordings do not share a segment by chance.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lfads_suite.data.lazy import iterate_row_blocks
from lfads_suite.data.recording import Recording

SEGMENT_CHANGES = 40
MAX_CHANGES_PER_BIN = 16  # so that one array-wide artefact is not a segment
# Nonzero entries that identify a trial with too few changes; at most a third in one bin.
MIN_TRIAL_ENTRIES = 15
STORED_STRIDE = 8  # a checkpoint stores the segments that start this many bins apart
BLOCK_OVERLAP_BINS = 1024  # read past each block of a continuous recording, for the segments that start in it
HASH_BASE = 0x9E3779B97F4A7C15  # odd, and so invertible modulo 2**64


class Segments(NamedTuple):
    """Each field is [segment]. A continuous recording counts as trial 0."""

    trial: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    hash: np.ndarray  # int64


def iterate_segments(recording: Recording) -> Iterator[Segments]:
    """Yield the segments of the shown bins and channels of `recording`, one block of rows at a time."""
    # Weights follow the order of the ids, so that the order of the columns changes no hash.
    shown = np.flatnonzero(~recording.heldout)
    shown = shown[np.argsort(recording.channel_id[shown].astype(str))]
    for rows in iterate_row_blocks(recording.neural):
        if recording.continuous:
            values = recording.neural[rows.start : min(rows.stop + BLOCK_OVERLAP_BINS, recording.n_bins)]
            trial, start, stop, hashes = _hash_segments(values[None, :, shown], np.array([len(values)]))
            keep = start < rows.stop - rows.start
            yield Segments(trial[keep], start[keep] + rows.start, stop[keep] + rows.start, hashes[keep])
        else:
            lengths = recording.lengths[rows] - recording.forward_bins
            segments = _hash_segments(recording.neural[rows][..., shown], lengths)
            yield segments._replace(trial=segments.trial + rows.start)


def add_fingerprints(
    seen: dict[str, list[int]], trials: Recording, split: np.ndarray
) -> dict[str, list[int]]:
    """Return `seen`, a checkpoint's record of its data, extended by the `trials` whose `split` is train or valid."""
    hashes = {name: [np.array(seen.get(f"{name}_segments", []), np.int64)] for name in ("train", "valid")}
    for segments in iterate_segments(trials):
        is_last = np.diff(segments.trial, append=-1) != 0
        is_stored = is_last | (segments.start % STORED_STRIDE == 0)
        for name, parts in hashes.items():
            parts.append(segments.hash[is_stored & (split[segments.trial] == name)])
    segment_hashes = {f"{name}_segments": np.concatenate(parts) for name, parts in hashes.items()}
    return seen | {key: np.unique(values).tolist() for key, values in segment_hashes.items()}


def _hash_segments(values: np.ndarray, lengths: np.ndarray) -> Segments:
    """Hash `values` [trial, time, channel]. A short trial with enough nonzero entries is a single segment."""
    trial, time = np.nonzero(np.arange(values.shape[1]) < lengths[:, None])
    bins = values[trial, time]
    bins[np.isnan(bins) | (bins == 0)] = 0  # NaN and zero each have several bit patterns
    changes = np.count_nonzero(bins[1:] != bins[:-1], axis=1).clip(max=MAX_CHANGES_PER_BIN)
    total_changes = np.append(0, np.cumsum(changes))
    stop = np.searchsorted(total_changes, total_changes + SEGMENT_CHANGES) + 1
    trial_stop = np.cumsum(lengths)
    is_complete = stop <= trial_stop[trial]
    first = trial_stop - lengths
    entries = np.add.reduceat(np.count_nonzero(bins, axis=1).clip(max=MIN_TRIAL_ENTRIES // 3), first)
    is_complete[first] |= entries >= np.minimum(MIN_TRIAL_ENTRIES, MIN_TRIAL_ENTRIES // 3 * lengths)
    start = np.flatnonzero(is_complete)
    stop = np.minimum(stop, trial_stop[trial])[start]

    # A polynomial hash modulo 2**64, from prefix sums.
    weights = _mix_bits(np.arange(1, bins.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    bin_hashes = _mix_bits(np.einsum("tc,c->t", bins.view(np.uint32), weights) + np.uint64(1))
    powers, inverse_powers = (
        np.cumprod(np.full(len(bins), pow(HASH_BASE, exponent, 2**64), np.uint64)) for exponent in (1, -1)
    )
    prefix = np.append(np.uint64(0), np.cumsum(bin_hashes * powers))
    hashes = (prefix[stop] - prefix[start]) * inverse_powers[start]
    return Segments(trial[start], time[start], time[start] + stop - start, hashes.view(np.int64))


def _mix_bits(values: np.ndarray) -> np.ndarray:
    for _ in range(3):
        values = (values ^ (values >> np.uint64(32))) * np.uint64(HASH_BASE)
    return values
