"""What makes trials depend on each other, so that a random split would leak: shared bins and slow behaviour."""

import numpy as np
from scipy import fft, sparse

from lfads_suite.data.fingerprints import iterate_segments
from lfads_suite.data.lazy import BLOCK_VALUES, iterate_row_blocks
from lfads_suite.data.recording import Recording

SLOW_CORRELATION = 0.15  # the autocorrelation of behaviour above which the split is made of blocks
NEGLIGIBLE_CORRELATION = 0.1  # a gap ends at the first lag below this
MIN_Z_SCORE = 3.5  # of that autocorrelation, against independent trials
TRIAL_LAGS = slice(1, 4)
WINDOW_LAGS = slice(3, 6)  # validation blocks of continuous data already span several windows
MAX_GAP_FRACTION = 0.1  # of the recording
MIN_TRIALS = 10
MIN_CONDITION_TRIALS = 5
TRIAL_PARTS = 4
REPEATED_SHAPE_FRACTION = 0.05  # of the variance; see `_compute_trial_autocorrelation`


def has_shared_clock(trials: Recording) -> bool:
    """Return whether `start_s` orders the trials in time. Starts within one trial's duration are offsets."""
    return trials.on_one_clock and np.ptp(trials.start_s) >= trials.lengths.min() * trials.bin_s


def get_time_order(trials: Recording) -> np.ndarray:
    """Return the trial indices sorted by `start_s`, or in their given order without a shared clock."""
    if has_shared_clock(trials):
        return np.argsort(trials.start_s, kind="stable")
    return np.arange(trials.n_trials)


def find_overlaps(trials: Recording) -> sparse.csr_array:
    """Return a symmetric boolean [trial, trial] matrix of the pairs that share bins, by `start_s` or by content."""
    first, second = _find_clock_overlaps(trials) if has_shared_clock(trials) else (np.zeros(0, int),) * 2
    if not len(first):
        first, second = _find_content_overlaps(trials)
    pairs = np.append(first, second), np.append(second, first)
    return sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), shape=(trials.n_trials,) * 2)


def estimate_trial_gap(trials: Recording, threshold: float = SLOW_CORRELATION) -> int:
    """Return the number of trials over which behaviour decorrelates; 0 unless neighbours exceed `threshold`."""
    if trials.behavior is None or trials.n_trials < MIN_TRIALS:
        return 0
    return _find_gap(_compute_trial_autocorrelation(trials), TRIAL_LAGS, threshold)


def estimate_bin_gap(recording: Recording, window_bins: int) -> int:
    """Return the number of bins to leave between the splits of a continuous recording: `window_bins` or more."""
    window_count = recording.n_bins // window_bins
    if recording.behavior is None or window_count < MIN_TRIALS:
        return window_bins
    width = recording.behavior.shape[-1]
    step, stop = max(1, BLOCK_VALUES // (window_bins * width)) * window_bins, window_count * window_bins
    blocks = (recording.behavior[start : min(start + step, stop)] for start in range(0, stop, step))
    moments = np.concatenate([_sum_moments(block.reshape(-1, window_bins, width)) for block in blocks])
    means, variance = _standardize_means(moments)
    return window_bins * max(1, _find_gap(_compute_autocovariance(means) * (variance > 0), WINDOW_LAGS))


def subtract_condition_means(values: np.ndarray, condition: np.ndarray) -> np.ndarray:
    """Return centred `values` [trial, column] without the mean of each condition that is not rare.

    Conditions that ran in blocks would otherwise look like drift.
    """
    _, group, sizes = np.unique(condition, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), values.shape[1]))
    np.add.at(sums, group, values)
    return values - (sums / sizes[:, None] * (sizes[:, None] >= MIN_CONDITION_TRIALS))[group]


def _find_clock_overlaps(trials: Recording) -> tuple[np.ndarray, np.ndarray]:
    order = get_time_order(trials)
    starts = trials.start_s[order]
    stops = starts + (trials.lengths[order] - 0.5) * trials.bin_s
    later_counts = np.searchsorted(starts, stops, side="right") - np.arange(len(order)) - 1
    first = np.repeat(np.arange(len(order)), later_counts)
    offsets = np.arange(len(first)) - np.searchsorted(first, first)
    return order[first], order[first + 1 + offsets]


def _find_content_overlaps(trials: Recording) -> tuple[np.ndarray, np.ndarray]:
    parts = [(segments.trial, segments.hash) for segments in iterate_segments(trials)]
    trial, hashes = map(np.concatenate, zip(*parts, strict=True))
    _, segment, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    # A segment in most trials is a constant of the task or of a simulation, and identifies no time.
    is_shared = (counts[segment] > 1) & (counts[segment] <= max(2, trials.n_trials // 2))
    incidence = sparse.csr_array(
        (np.ones(is_shared.sum(), bool), (trial[is_shared], segment[is_shared])),
        shape=(trials.n_trials, len(counts)),
    )
    return sparse.triu(incidence @ incidence.T, 1).nonzero()


def _compute_trial_autocorrelation(trials: Recording) -> np.ndarray:
    """Return [lag, column]: the autocovariance of the trials' mean behaviour, over the variance of all bins.

    Trials that are sorted by condition are alike without any drift, and each split needs all conditions. So labelled
    conditions have their means removed, and a column whose time course repeats between neighbours is left out.
    """
    blocks = []
    for rows in iterate_row_blocks(trials.behavior):
        behavior = trials.behavior[rows]
        part = np.arange(trials.n_bins) * TRIAL_PARTS // trials.lengths[rows, None]
        masked = (np.where(part[..., None] == index, behavior, np.nan) for index in range(TRIAL_PARTS))
        blocks.append(np.stack([_sum_moments(values) for values in masked], axis=1))
    order = get_time_order(trials)
    moments = np.concatenate(blocks)[order]  # [trial, part, moment, column]
    means, variance = _standardize_means(moments.sum(axis=1))
    part_means, _ = _standardize_means(moments.reshape(-1, *moments.shape[2:]))
    shapes = (part_means.reshape(len(means), TRIAL_PARTS, -1) - means[:, None]) * (moments[:, :, 0] > 0)
    repeated = _compute_autocovariance(shapes - shapes.mean(axis=0))[TRIAL_LAGS].mean(axis=(0, 1))
    if trials.condition is not None:
        means = subtract_condition_means(means, trials.condition[order])
    return _compute_autocovariance(means) * ((variance > 0) & (repeated < REPEATED_SHAPE_FRACTION))


def _sum_moments(values: np.ndarray) -> np.ndarray:
    """Reduce [row, time, column] to [row, 3, column]: the count, sum and sum of squares of the finite values."""
    is_finite = np.isfinite(values)
    values = np.where(is_finite, values, 0).astype(float)
    return np.stack([np.einsum("rtc->rc", term, dtype=float) for term in (is_finite, values, values**2)], 1)


def _standardize_means(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's mean as a z-score among all bins (0 for an empty row), and the variance of all bins."""
    count, total, squares = moments.sum(axis=0)
    mean, mean_square = total / np.maximum(count, 1), squares / np.maximum(count, 1)
    variance = np.where(mean_square - mean**2 > 1e-12 * mean_square, mean_square - mean**2, 0)
    deviations = (moments[:, 1] - moments[:, 0] * mean) / np.maximum(moments[:, 0], 1)
    return deviations / np.sqrt(np.where(variance > 0, variance, np.inf)), variance


def _compute_autocovariance(values: np.ndarray) -> np.ndarray:
    """Return [lag, ...] for centred `values` [row, ...], in which a missing row is zero."""
    power = np.abs(fft.rfft(values, 2 * len(values), axis=0)) ** 2
    return fft.irfft(power, axis=0)[: len(values)] / np.maximum(np.count_nonzero(values, axis=0), 1)


def _find_gap(autocorrelation: np.ndarray, lags: slice, threshold: float = SLOW_CORRELATION) -> int:
    """Return the lag by which every slow column of `autocorrelation` [lag, column] has decayed; 0 if none is slow."""
    row_count, nearby = len(autocorrelation), autocorrelation[lags]
    standard_error = autocorrelation[0] / np.sqrt(len(nearby) * row_count)
    is_slow = nearby.mean(axis=0) > np.maximum(threshold, MIN_Z_SCORE * standard_error)
    if not is_slow.any():
        return 0
    decay_lags = (autocorrelation[:, is_slow] < NEGLIGIBLE_CORRELATION).argmax(axis=0)
    return int(np.clip(decay_lags.max(), 1, max(1, MAX_GAP_FRACTION * row_count)))
