"""Telling from its values whether an array has its channels on the last axis."""

import math

import numpy as np

from lfads_suite.data.lazy import BLOCK_VALUES, Array


def is_channel_axis_implausible(array: Array) -> bool:
    """Neighbouring channels differ in their means far more than neighbouring bins or trials do."""
    sample = np.nan_to_num(
        array[: max(4, 4 * BLOCK_VALUES // math.prod(array.shape[1:]))], posinf=0, neginf=0
    )
    if min(sample.shape) < 4:
        return False
    sample = sample[:, : max(4, np.count_nonzero(np.cumprod(sample.any(axis=2).mean(axis=0) > 0.9)))]
    variance, excess = sample.var(dtype=np.float64), []
    for axis, size in enumerate(sample.shape):
        means = sample.mean(axis=tuple({0, 1, 2} - {axis}), dtype=np.float64)
        excess.append(np.median(np.diff(means) ** 2) - (4 * size + 40) * variance / sample.size)
    return max(excess[:2]) > max(4 * excess[2], 0.01 * variance)


def is_time_axis_last(array: Array) -> bool:
    """Return whether `array` [trial, ., .] is autocorrelated along its last axis, and hardly along its second."""
    sample = np.array(array[: max(4, BLOCK_VALUES // math.prod(array.shape[1:]))], np.float64)
    if min(sample.shape[1:]) < 4 or not np.isfinite(sample).any():
        return False
    sample = np.where(np.isfinite(sample), sample, sample[np.isfinite(sample)].mean())
    for axes in ((0, 1), (0, 2)):
        sample -= sample.mean(axis=axes, keepdims=True)
    autocorrelations = []
    for values in (sample.swapaxes(1, 2), sample):
        # Relative to a distant lag, since a component that all channels share correlates them at every lag.
        lags = 1, values.shape[2] // 2
        near, far = (np.square(values[..., lag:] - values[..., :-lag]).mean() for lag in lags)
        autocorrelations.append(1 - near / far if far > 0 else 0.0)
    second, last = autocorrelations
    return last > max(4 * abs(second), 8 / math.sqrt(sample.size))
