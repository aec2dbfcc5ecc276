"""Pearson's r on held-out frames, and its significance for autocorrelated traces."""

import numpy as np
from scipy import fft, special

TIE = 1e-6  # correlations this close differ only by rounding
TREND_COMPONENTS = 16


class CorrelationScorer:
    """The activity that predictions are scored against. All arrays are [frame, channel]; NaN is left out."""

    def __init__(self, activity: np.ndarray):
        self._missing = np.isnan(activity)
        self._frames = np.maximum(len(activity) - self._missing.sum(axis=0), 1)
        self._unit = self.normalize(activity)
        self._varies = self._unit.any(axis=0)

    def normalize(self, traces: np.ndarray) -> np.ndarray:
        """Return `traces` centred and of unit length over the frames with activity, and zero elsewhere."""
        values = traces.astype(np.float32)
        np.putmask(values, self._missing, 0)
        values -= (values.sum(axis=0, dtype=float) / self._frames).astype(np.float32)
        np.putmask(values, self._missing, 0)
        length = np.sqrt(_compute_column_dots(values, values))
        values /= np.where(length > 0, length, np.inf).astype(np.float32)
        return values

    def compute_correlation(self, predicted: np.ndarray) -> np.ndarray:
        """Return Pearson's r [channel]: NaN for a constant channel, and zero for a constant prediction."""
        return np.where(self._varies, _compute_column_dots(self._unit, self.normalize(predicted)), np.nan)

    def compute_p_values(self, predicted: np.ndarray) -> np.ndarray:
        """Return [channel]: the larger p of two tests that keep both traces' autocorrelation.

        The first is the fraction of the prediction's circular shifts, zero included, that match at least as well. A
        shift breaks a trend at the wrap, so that test is too liberal for drift as slow as the recording. The second
        gives the slowest cosine components random signs, and approximates the resulting distribution as normal.
        """
        unit = self.normalize(predicted)
        shifted = fft.irfft(fft.rfft(self._unit, axis=0) * fft.rfft(unit, axis=0).conj(), len(unit), axis=0)
        shift_p = (shifted >= shifted[0] - TIE).mean(axis=0)
        terms = (fft.dct(self._unit, axis=0, norm="ortho") * fft.dct(unit, axis=0, norm="ortho"))[
            :TREND_COMPONENTS
        ]
        sign_p = special.ndtr(-shifted[0] / np.maximum(np.linalg.norm(terms, axis=0), TIE))
        return np.where(self._varies, np.maximum(shift_p, sign_p), np.nan)


def _compute_column_dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("fc,fc->c", first, second, dtype=float)
