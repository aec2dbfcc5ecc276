"""Scores from additive sums, so that they can be accumulated in chunks and resampled."""

import math

import numpy as np
from scipy.special import xlogy

RATE_FLOOR = 1e-9  # stands in for a predicted rate of zero, as in the Neural Latents Benchmark


def compute_poisson_sums(rates: np.ndarray, counts: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """[3, ...]: entries, spikes, and log-likelihood without its constant. NaN counts are left out."""
    present = ~np.isnan(counts)
    counts, rates = np.where(present, counts, 0), np.where(present, np.maximum(rates, RATE_FLOOR), 1)
    terms = (present, counts, (counts * np.log(rates) - rates) * present)
    return np.stack([term.sum(axis, dtype=np.float64) for term in terms])


def reduce_poisson_sums(sums: np.ndarray) -> float:
    """Return the gain over each channel's own mean count, pooled over channels. `sums` is [3, channel...]."""
    entries, spikes, log_likelihood = sums
    if spikes.sum() == 0:
        return math.nan
    mean = spikes / np.maximum(entries, 1)
    flat = xlogy(spikes, mean) - entries * mean
    return float((log_likelihood - flat).sum() / spikes.sum() / math.log(2))


def bits_per_spike(rates: np.ndarray, counts: np.ndarray) -> float:
    """Return the Poisson log-likelihood gain of `rates` for `counts`, both [..., channel], in bits per spike."""
    rates, counts = np.asarray(rates, np.float64), np.asarray(counts, np.float64)
    return reduce_poisson_sums(compute_poisson_sums(rates, counts, tuple(range(counts.ndim - 1))))


def compute_error_sums(predicted: np.ndarray, true: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """[4, ...]: entries, sum, sum of squares and squared error. NaN in either array is left out."""
    error = predicted - true.astype(np.float64)
    present = ~np.isnan(error)
    true = np.where(present, true, 0).astype(np.float64)
    return np.stack([term.sum(axis) for term in (present, true, true**2, np.where(present, error, 0) ** 2)])


def reduce_error_sums(sums: np.ndarray, pooled: bool = False) -> float:
    """The mean R² of the columns that vary, or with `pooled` their mean weighted by variance."""
    entries, total, squares, error = sums
    total_sum_of_squares = squares - total**2 / np.maximum(entries, 1)
    varies = total_sum_of_squares > 1e-12 * squares
    if not varies.any():
        return math.nan
    return float(
        1
        - np.average(
            error[varies] / total_sum_of_squares[varies],
            weights=total_sum_of_squares[varies] if pooled else None,
        )
    )


def r_squared(predicted: np.ndarray, true: np.ndarray) -> float:
    """Return the mean R² of the columns of `predicted` against `true`, both [..., column]."""
    return reduce_error_sums(compute_error_sums(predicted, true, tuple(range(true.ndim - 1))))
