"""The timescale of the signal in a continuous recording."""

import numpy as np
from scipy import fft

from lfads_suite.data.lazy import iterate_row_blocks
from lfads_suite.data.recording import Recording

MAX_BINS, MAX_CHANNELS = 2**15, 128
MAX_Z_SCORE = 5.0  # so that artefacts have little influence
MIN_STANDARD_ERRORS = 4.0


def estimate_kernel_width(recording: Recording, start: int, max_width: float) -> float:
    """Return the standard deviation, in bins, of the Gaussian kernel that best predicts a bin from its neighbours.

    It uses a bounded sample of the held-in channels of the continuous `recording`, from the bin `start`, and
    widths up to `max_width`. It returns 0 if no kernel is significantly better than the channel means.
    """
    channels = np.flatnonzero(~recording.heldout)
    channels = channels[:: -(-len(channels) // MAX_CHANNELS)]
    blocks = iterate_row_blocks(recording.neural, min(MAX_BINS, recording.n_bins - start))
    values = np.concatenate(
        [recording.neural[start + rows.start : start + rows.stop][:, channels] for rows in blocks]
    )
    is_observed = ~np.isnan(values)
    counts = is_observed.sum(0).clip(min=1)
    values = np.where(is_observed, values - np.nansum(values, axis=0, dtype=np.float64) / counts, 0)
    std = np.sqrt(np.square(values).sum(0) / counts)
    if not (std > 0).any():
        return 0.0
    z_scores = (values[:, std > 0] / std[std > 0]).clip(-MAX_Z_SCORE, MAX_Z_SCORE).astype(np.float32)
    size = fft.next_fast_len(len(values) + int(4 * max_width))
    power = np.square(np.abs(fft.rfft(z_scores - z_scores.mean(0), size, axis=0))).sum(1, dtype=np.float64)
    lags = np.minimum(np.arange(size), size - np.arange(size))
    best_width, best_gain = 0.0, 0.0
    for width in 2 ** np.arange(0, np.log2(max(max_width, 1)) + 0.5, 0.5):
        kernel = np.exp(-0.5 * (lags / width) ** 2) * (lags > 0)
        kernel /= kernel.sum()
        # By Parseval's theorem, the fraction of the variance that the leave-one-out prediction explains.
        gain = 1 - power @ (1 - fft.rfft(kernel).real) ** 2 / power.sum()
        noise_variance = kernel @ kernel
        standard_error = 2 * np.sqrt(2 * noise_variance / z_scores.size)
        # White noise has the gain -noise_variance.
        if gain + noise_variance > MIN_STANDARD_ERRORS * standard_error and (
            not best_width or gain > best_gain
        ):
            best_width, best_gain = float(width), gain
    return best_width
