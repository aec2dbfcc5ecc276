"""Statistics of an evenly spaced sample of a recording, gathered in one pass and little memory."""

import numpy as np

from lfads_suite.data.cleaning import convert_to_counts
from lfads_suite.data.lazy import BLOCK_VALUES, cut, take
from lfads_suite.data.recording import Recording

SAMPLE_VALUES = 1 << 24
MAX_CHUNKS = 1000
MAX_PAIRED_CHANNELS = 2048  # pairs are compared within blocks of this many channels
CONTINUOUS_CHUNK_BINS = 200


class SampleStatistics:
    """Per-channel statistics of sampled `chunks`, in time order: trials, or time ranges of a continuous recording."""

    def __init__(self, recording: Recording, training_only: bool = False, count_unit: float = 1.0):
        self.recording, self.training_only, self.count_unit = recording, training_only, count_unit
        n_channels = recording.n_channels
        if recording.continuous:
            self._chunk_bins = int(np.clip(recording.n_bins // 50, 2, CONTINUOUS_CHUNK_BINS))
            candidates = np.arange(0, recording.n_bins, self._chunk_bins)
        else:
            self._chunk_bins = min(recording.n_bins, max(2, SAMPLE_VALUES // (10 * n_channels)))
            candidates = np.arange(recording.n_trials)
            if recording.on_one_clock:
                candidates = np.argsort(recording.start_s)
            if training_only and recording.split is not None:
                candidates = candidates[recording.split[candidates] == "train"]
        count = min(len(candidates), MAX_CHUNKS, max(10, SAMPLE_VALUES // (self._chunk_bins * n_channels)))
        self.chunks = candidates[np.linspace(0, len(candidates) - 1, count).astype(int)]
        has_every_bin = recording.continuous or self._chunk_bins == recording.n_bins
        self.is_complete = count == len(candidates) and has_every_bin

        self.sums = np.zeros((count, n_channels))
        self.counts = np.zeros((count, n_channels), np.int64)
        self.squares = np.zeros(n_channels)
        self.minimum, self.maximum = np.full(n_channels, np.inf), np.full(n_channels, -np.inf)
        self.are_counts, self.n_entries = True, 0
        # Products of the changes from bin to bin, which shared slow rates hardly affect.
        self.channel_blocks: list[slice] = []
        self.change_products: list[np.ndarray] = []
        for first in range(0, n_channels, MAX_PAIRED_CHANNELS):
            size = min(MAX_PAIRED_CHANNELS, n_channels - first)
            self.channel_blocks.append(slice(first, first + size))
            self.change_products.append(np.zeros((size, size), np.float32))
        step = max(1, BLOCK_VALUES // (self._chunk_bins * n_channels))
        for first in range(0, count, step):
            self._accumulate(slice(first, first + step))

    @property
    def means(self) -> np.ndarray:
        """[channel], per bin; NaN for a channel with no data."""
        with np.errstate(invalid="ignore"):
            return self.sums.sum(axis=0) / self.counts.sum(axis=0)

    @property
    def deviations(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.sqrt(np.maximum(self.squares / self.counts.sum(axis=0) - self.means**2, 0))

    def select_trials(self) -> Recording:
        """Return the sampled chunks as lazy trials, without a split."""
        recording = self.recording
        if recording.continuous:
            lengths = np.minimum(self._chunk_bins, recording.n_bins - self.chunks)
            neural, behavior = cut(recording.neural, self.chunks, lengths), None
        else:
            neural, lengths = take(recording.neural, self.chunks), recording.lengths[self.chunks]
            behavior = None if recording.behavior is None else take(recording.behavior, self.chunks)
        return Recording(neural, recording.bin_s, behavior, lengths=lengths, heldout=recording.heldout)

    def make_raster(self, n_bins: int, n_channels: int) -> tuple[np.ndarray, np.ndarray]:
        """The first bins of evenly spaced channels, [time, channel] from 0 to 1, and those channels."""
        recording = self.recording
        channels = np.linspace(0, recording.n_channels - 1, min(n_channels, recording.n_channels)).astype(int)
        if recording.continuous:
            values = recording.neural[:n_bins][:, channels]
        else:
            lengths = recording.lengths[: np.searchsorted(np.cumsum(recording.lengths), n_bins) + 1]
            trials = [recording.neural[row][:length, channels] for row, length in enumerate(lengths)]
            values = np.concatenate(trials)[:n_bins]
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        low = 0 if self.are_counts else low
        return (values - low) / np.where(high > low, high - low, 1), channels

    def _accumulate(self, rows: slice) -> None:
        recording, chunks = self.recording, self.chunks[rows]
        values = np.full((len(chunks), self._chunk_bins, recording.n_channels), np.nan, np.float32)
        for row, chunk in zip(values, chunks, strict=True):
            if recording.continuous:
                part = recording.neural[chunk : chunk + self._chunk_bins]
            else:
                part = recording.neural[chunk][: min(self._chunk_bins, recording.lengths[chunk])]
            row[: len(part)] = convert_to_counts(part, self.count_unit)
            self.n_entries += part.size
        self.minimum = np.fmin(self.minimum, np.fmin.reduce(values, axis=(0, 1)))
        self.maximum = np.fmax(self.maximum, np.fmax.reduce(values, axis=(0, 1)))
        with np.errstate(over="ignore", invalid="ignore"):
            changes = np.diff(values, axis=1).reshape(-1, values.shape[2])
            changes[np.isnan(changes)] = 0
            for block, products in zip(self.channel_blocks, self.change_products, strict=True):
                products += changes[:, block].T @ changes[:, block]
        absent = np.isnan(values)
        values[absent] = 0
        self.counts[rows] = self._chunk_bins - absent.sum(axis=1)
        self.sums[rows] = values.sum(axis=1, dtype=np.float64)
        self.squares += np.einsum("ptc,ptc->c", values, values, dtype=np.float64)
        self.are_counts = (
            self.are_counts and bool(values.min() >= 0) and np.array_equal(values, np.rint(values))
        )
