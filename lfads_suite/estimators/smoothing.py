"""Gaussian smoothing in time that leaves out missing entries."""

import math

import torch
from scipy.fft import next_fast_len
from torch import Tensor

REACH = 4.0  # standard deviations
FULL_COVERAGE = 0.25  # a smoothed value has full weight if this fraction of its kernel had data


def compute_taps(width: float, causal: bool) -> Tensor:
    """Return the weights of the lags 0, 1, ..., which sum to one over the past or both sides. `width` is in bins."""
    lags = torch.arange(math.floor(REACH * width + 0.5) + 1, dtype=torch.float64)
    weights = torch.exp(-0.5 * (lags / (width or 1.0)).square())
    return weights / (weights.sum() if causal else 2 * weights.sum() - 1)


def normalize_sums(total: Tensor, coverage: Tensor) -> tuple[Tensor, Tensor]:
    """Return weighted means and their weights from 0 to 1, given kernel sums of the values and of their mask."""
    return total / coverage.clip(min=1e-6), (coverage / FULL_COVERAGE).clip(0, 1)


def smooth_series(values: Tensor, shown: Tensor, width: float, causal: bool = False) -> tuple[Tensor, Tensor]:
    """Return `normalize_sums` of `values` [trial, time, channel], which are zero wherever `shown` is false."""
    bins = values.shape[1]
    weights = compute_taps(width, causal)[:bins].to(values)
    if len(weights) == 1:
        return normalize_sums(values * weights, shown * weights)
    size = next_fast_len(bins + len(weights), real=True)
    response = torch.fft.rfft(weights, size)
    if not causal:
        response = 2 * response.real - weights[0]
    total, coverage = (
        torch.fft.irfft(torch.fft.rfft(part.mT, size) * response, size)[..., :bins].mT.contiguous()
        for part in (values, shown.to(values))
    )
    return normalize_sums(total, coverage)
