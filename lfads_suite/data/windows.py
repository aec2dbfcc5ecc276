"""Continuous recordings as windows: split into blocks for training, covered and merged for inference."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from lfads_suite.data.chunks import Chunk, Chunks
from lfads_suite.data.dependence import estimate_bin_gap
from lfads_suite.data.lazy import cut
from lfads_suite.data.recording import Recording, find_observed_bins
from lfads_suite.data.splits import assign_split, dilate_mask, get_fold_offset
from lfads_suite.data.timescale import estimate_kernel_width
from lfads_suite.data.transforms import as_continuous
from lfads_suite.errors import UserError

WindowSeconds = float | Literal["auto"] | None

WIDTHS_PER_WINDOW = 8  # an automatic window holds the best smoothing kernel to four standard deviations
MIN_BASE_WINDOW_BINS, MAX_BASE_WINDOW_BINS = 30, 200  # bounds on the window of one second
MAX_AUTO_WINDOW_BINS = 2048
MAX_CUT_BINS = 8192  # in one chunk of `WindowCutter`
MAX_VALID_BLOCKS = 8
WINDOWS_PER_VALID_BLOCK = 40  # so that the two gaps around a block cost at most 5% of the data


def as_trials(
    recording: Recording,
    window_s: WindowSeconds,
    overlap: float,
    valid_fraction: float,
    seed: int,
    window_factor: int = 1,
    fold: int = 0,
) -> Recording:
    """Trials with a split. Continuous data, or a lone trial, gives lazy windows with their first bin as id.

    Training and validation windows come from separate blocks, at least one window apart. Only training
    windows overlap by `overlap`, and windows with no data are left out. `window_s` None is about a second, and
    "auto" is longer than that if the signal is slow, and at least `window_factor` times as long.
    """
    if recording.n_trials > 1 or recording.split is not None:
        return assign_split(recording, valid_fraction, seed, fold)
    recording = as_continuous(recording)
    offset = get_fold_offset(valid_fraction, fold)
    if not 0 <= overlap < 1:
        raise UserError(
            f"overlap is {overlap}. It is the share of a window, from 0 up to but not including 1."
        )
    observed = np.flatnonzero(find_observed_bins(recording.neural))
    window = _choose_window(recording, observed, window_s, window_factor)
    if window < 2:
        raise UserError(
            f"window_s={window_s} is under two bins of {recording.bin_s:g} s. Use a longer window."
        )
    if len(observed) < 3 * window:
        raise UserError(
            f"Session '{recording.session}' has {len(observed)} bins with data, fewer than three windows of "
            f"{window}: one to train on, one to validate on and a gap. Use a shorter window_s or more data."
        )
    starts, split = [], []
    gap = max(window, min(estimate_bin_gap(recording, window), len(observed) // 10))
    # Blocks are laid out over the bins that hold data, so that none falls wholly in a gap of the recording.
    blocks = _lay_out_blocks(len(observed), gap, valid_fraction, np.random.default_rng(seed), offset)
    if len({name for name, _, _ in blocks}) < 2:
        raise UserError(
            f"Session '{recording.session}' is too short for valid_fold={fold}. Set valid_fold=0."
        )
    for name, first, last in blocks:
        stride = max(1, round(window * (1 - overlap))) if name == "train" else window
        block = _compute_window_starts(observed[first], observed[last - 1] + 1, window, stride)
        block = block[np.searchsorted(observed, block + window) > np.searchsorted(observed, block)]
        starts.append(block)
        split += [name] * len(block)
    return _cut_windows(recording, np.concatenate(starts), window, split=split)


def lengthen_windows(
    recording: Recording, trials: Recording, window_s: WindowSeconds, overlap: float, window_factor: int
) -> Recording:
    """Cut the training and validation bins of `trials`, the windows of `recording`, as for `window_factor`.

    No bin changes its split, and the test windows are left out. A window is at most as long as the longest block
    of each split, and blocks that are shorter than it are dropped.
    """
    recording = replace(as_continuous(recording), heldout=trials.heldout)
    blocks = {}
    for name in ("train", "valid"):
        bins = np.unique(trials.trial_id[trials.split == name, None] + np.arange(trials.n_bins))
        blocks[name] = np.split(bins, np.flatnonzero(np.diff(bins) > 1) + 1)
    window = _choose_window(
        recording, np.flatnonzero(find_observed_bins(recording.neural)), window_s, window_factor
    )
    window = min(window, *(max(map(len, each)) for each in blocks.values()))
    strides = {"train": max(1, round(window * (1 - overlap))), "valid": window}
    starts, split = zip(
        *sorted(
            (start, name)
            for name, stride in strides.items()
            for block in blocks[name]
            if len(block) >= window
            for start in _compute_window_starts(block[0], block[-1] + 1, window, stride)
        ),
        strict=True,
    )
    return _cut_windows(recording, np.array(starts), window, split=split)


def split_into_windows(recording: Recording, window_bins: int) -> Recording:
    """Return half-overlapping lazy windows over every bin of a continuous recording; `merge` is the inverse."""
    window = min(window_bins, recording.n_bins)
    return _cut_windows(recording, _compute_covering_starts(recording.n_bins, window), window, forward_bins=0)


def slice_time_range(recording: Recording, start: int, stop: int) -> Recording:
    """The bins `start:stop` of a continuous recording, as one lazy trial."""
    return _cut_windows(recording, np.array([start]), stop - start, forward_bins=0)


class WindowCutter:
    """Cuts windows of `window_bins`, which begin at the ascending bins `starts`, from consecutive chunks of time."""

    def __init__(self, starts: np.ndarray, window_bins: int):
        self._starts, self._window_bins = starts, window_bins
        self._tail: Chunk = {}  # the last bins so far, from which a window may continue
        self._stop = 0

    def cut(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yield [window, time, ...] for the windows that end within `chunk` [time, ...], a bounded number at once."""
        self._stop += len(next(iter(chunk.values())))
        joined = {name: np.concatenate([self._tail.get(name, v[:0]), v]) for name, v in chunk.items()}
        self._tail = {name: values[-self._window_bins :] for name, values in joined.items()}
        count = np.searchsorted(self._starts, self._stop - self._window_bins, "right")
        starts, self._starts = np.split(self._starts, [count])
        step = max(1, MAX_CUT_BINS // self._window_bins)
        for first in range(0, count, step):
            bins = starts[first : first + step, None] - self._stop + np.arange(self._window_bins)  # negative
            yield {name: values[bins] for name, values in joined.items()}


def merge(chunks: Chunks, n_bins: int, window_bins: int) -> Iterator[Chunk]:
    """Cross-fade consecutive chunks [window, time, ...] of `split_into_windows` into chunks [time, ...]."""
    window = min(window_bins, n_bins)
    starts = np.append(_compute_covering_starts(n_bins, window), n_bins)
    taper = np.sin(np.pi * (np.arange(window) + 0.5) / window).astype(np.float32) ** 2
    unfinished: Chunk = {}  # weighted sums over the bins that later windows also cover

    def add(name: str, windows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Sum tapered windows at offsets[:-1], and give the bins before offsets[-1]."""
        total = np.zeros((offsets[-2] + window, *windows.shape[2:]), np.float32)
        if name in unfinished:
            total[: len(unfinished[name])] = unfinished[name]
        for offset, values in zip(offsets[:-1], windows, strict=True):
            total[offset : offset + window] += (values.T * taper).T
        unfinished[name] = total[offsets[-1] :].copy()
        return total[: offsets[-1]]

    done = 0
    for chunk in chunks:
        count = len(next(iter(chunk.values())))
        offsets = starts[done : done + count + 1] - starts[done]
        done += count
        weight = add("", np.ones((count, window), np.float32), offsets)
        yield {name: (add(name, values, offsets).T / weight).T for name, values in chunk.items()}


def _choose_window(recording: Recording, observed: np.ndarray, window_s: WindowSeconds, factor: int) -> int:
    """Return the window length in bins. `observed` holds the indices of the bins that have data."""
    if window_s is not None and window_s != "auto":
        return round(window_s / recording.bin_s)
    longest = max(2, min(MAX_AUTO_WINDOW_BINS, len(observed) // 10))
    window = min(
        int(np.clip(round(1 / recording.bin_s), MIN_BASE_WINDOW_BINS, MAX_BASE_WINDOW_BINS)), longest
    )
    if window_s is None or window == longest:
        return window
    required = WIDTHS_PER_WINDOW * estimate_kernel_width(recording, observed[0], longest / WIDTHS_PER_WINDOW)
    return min(max(factor * window, round(required) if required > 1.5 * window else 0), longest)


def _lay_out_blocks(
    n_bins: int, window: int, valid_fraction: float, rng: np.random.Generator, offset: float
) -> list[tuple[str, int, int]]:
    """Return (split, first bin, end) of each block. Validation blocks are spread out, so that drift reaches both.

    Each is rotated by the fraction `offset` of its part of the recording.
    """
    n_valid = int(np.clip(round(valid_fraction * n_bins), window, n_bins - 2 * window))
    n_blocks = min(
        MAX_VALID_BLOCKS,
        n_bins // (WINDOWS_PER_VALID_BLOCK * window),
        n_valid // window,
        (n_bins - n_valid) // (5 * window),
    )
    size, spacing = n_valid // max(n_blocks, 1), n_bins // max(n_blocks, 1)
    is_valid = np.zeros(n_bins, bool)
    for index in range(max(n_blocks, 1)):
        start = rng.integers(2 * window, spacing - size - 2 * window + 1) if n_blocks else spacing - size
        is_valid[index * spacing + (start - round(offset * spacing) + np.arange(size)) % spacing] = True

    def find_runs(mask: np.ndarray) -> list[list[int]]:
        runs = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
        return runs[runs[:, 1] - runs[:, 0] >= window].tolist()

    masks = {"train": ~dilate_mask(is_valid, window), "valid": is_valid}
    blocks = [(name, first, end) for name, mask in masks.items() for first, end in find_runs(mask)]
    return sorted(blocks, key=lambda block: block[1])


def _compute_window_starts(start: int, stop: int, window: int, stride: int) -> np.ndarray:
    """Return the first bin of each window, at intervals of `stride`. The last window ends at `stop`."""
    return np.append(np.arange(start, stop - window, stride), stop - window)


def _compute_covering_starts(n_bins: int, window: int) -> np.ndarray:
    return _compute_window_starts(0, n_bins, window, max(1, window // 2))


def _cut_windows(recording: Recording, starts: np.ndarray, window: int, **changes: Any) -> Recording:
    lengths = np.full(len(starts), window)
    return replace(
        recording,
        **{name: cut(values, starts, lengths) for name, values in recording.series().items()},
        lengths=lengths,
        trial_id=starts,
        start_s=(recording.start_s or 0.0) + starts * recording.bin_s,
        condition=None,
        **changes,
    )
