"""The causal filter for Poisson counts whose log rates are linear in the state, on the CPU.

Each update is the Gaussian closest to the posterior. One Newton step about the predicted rates gives it, as
in the classical filter (Eden et al. 2004); further steps follow only after improbable counts.
A channel's variance correction is half the variance of its log rate: its expected rate is
exp(mean log rate + variance correction).
"""

import math

import numpy as np
import torch
from torch import Tensor

from lfads_suite.ops.jit import jit, run_parts
from lfads_suite.ops.jit.cache import inner
from lfads_suite.ops.kalman.small import LANES, apply, multiply, sweep, symmetrise
from lfads_suite.ops.kalman.system import Dynamics

MAX_RISE = 1.5  # of a log rate in one Newton step, which would overshoot from below
TOLERANCE = 0.3  # a step that changes no log rate by more leaves an error of second order
MAX_STEPS = 30


def reference_update(
    prior: np.ndarray,
    prior_covariance: np.ndarray,
    loading: np.ndarray,
    offset: np.ndarray,
    counts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the kernel's update of a mean and a covariance, in plain NumPy, for the observed channels."""
    signal, correction = loading @ prior + offset, (loading @ prior_covariance * loading).sum(1) / 2
    log_rates = np.minimum(signal + correction, np.log1p(counts) + MAX_RISE)  # the point of expansion
    for _ in range(MAX_STEPS):
        rates = np.exp(log_rates)
        covariance = np.linalg.inv(np.linalg.inv(prior_covariance) + loading.T * rates @ loading)
        mean = prior + covariance @ loading.T @ (counts - rates * (1 + signal + correction - log_rates))
        correction = (loading @ covariance * loading).sum(1) / 2
        change = loading @ mean + offset + correction - log_rates
        if np.abs(change).max(initial=0) <= TOLERANCE:
            break
        log_rates += np.minimum(change, MAX_RISE)
    return mean, covariance


@inner
def _project(
    out: np.ndarray,
    rows: np.ndarray,
    mean: np.ndarray,
    covariance: np.ndarray,
    zero: np.ndarray,
    work: np.ndarray,
    size: int,
) -> None:
    """Write the mean of `rows @ state`, and half its variance, to `out` [2, row]."""
    for first in range(0, len(rows), LANES):
        apply(work[:LANES], zero, 1.0, rows[first : first + LANES], covariance, size)
        for row in range(first, first + LANES):
            signal, variance = 0.0, 0.0
            for j in range(size):
                signal += rows[row, j] * mean[j]
                variance += rows[row, j] * work[row - first, j]
            out[0, row], out[1, row] = signal, variance / 2


@jit
def _filter(
    start: int,
    stop: int,
    squares: np.ndarray,
    loadings: np.ndarray,
    offset: np.ndarray,
    priors: np.ndarray,
    prior_covariances: np.ndarray,
    counts: np.ndarray,
    drive: np.ndarray,
    means: np.ndarray,
    corrections: np.ndarray,
) -> None:
    """Filter trials `start` to `stop`, updating their priors in place. Arrays are padded as in `small`."""
    transition, transposed, noise, zero = squares[0], squares[1], squares[2], squares[3]
    loading, projection, size = loadings[0], loadings[1], drive.shape[2]
    covariance, work, weighted = np.zeros(zero.shape), np.zeros(zero.shape), np.zeros(loading.shape)
    mean, innovation = np.zeros(len(zero)), np.zeros(len(zero))
    moments, signal, log_rates = np.zeros((2, len(loading))), np.zeros(len(loading)), np.zeros(len(loading))
    for trial in range(start, stop):
        prior, prior_covariance = priors[trial], prior_covariances[trial]
        for t in range(counts.shape[1]):
            bin_counts = counts[trial, t]
            _project(moments, loading, prior, prior_covariance, zero, work, size)
            for c in range(len(bin_counts)):
                signal[c] = moments[0, c] + offset[c]
                log_rates[c] = signal[c] + moments[1, c]
                if log_rates[c] > MAX_RISE:  # the bound is at least MAX_RISE
                    log_rates[c] = min(log_rates[c], math.log1p(bin_counts[c]) + MAX_RISE)
            sweep(prior_covariance, 1.0, work, size)
            for _ in range(MAX_STEPS):
                innovation[:] = 0
                for c in range(len(bin_counts)):
                    rate, error = 0.0, 0.0
                    if not math.isnan(bin_counts[c]):
                        rate = math.exp(log_rates[c])
                        error = bin_counts[c] - rate * (1 + signal[c] + moments[1, c] - log_rates[c])
                    for j in range(len(zero)):
                        weighted[c, j] = rate * loading[c, j]
                        innovation[j] += error * loading[c, j]
                multiply(covariance, prior_covariance, -1.0, weighted.T, loading, len(bin_counts))
                symmetrise(covariance, size)
                sweep(covariance, -1.0, work, size)
                apply(mean, prior, 1.0, innovation, covariance, size)
                _project(moments, loading, mean, covariance, zero, work, size)
                max_change = 0.0
                for c in range(len(bin_counts)):
                    if not math.isnan(bin_counts[c]):
                        change = moments[0, c] + offset[c] + moments[1, c] - log_rates[c]
                        log_rates[c] += min(change, MAX_RISE)
                        max_change = max(max_change, abs(change))
                if max_change <= TOLERANCE:
                    break
            _project(moments, projection, mean, covariance, zero, work, size)
            for c in range(len(bin_counts)):
                corrections[trial, t, c] = moments[1, c]
            apply(prior, zero[0], 1.0, mean, transposed, size)
            for j in range(size):
                means[trial, t, j] = mean[j]
                prior[j] += drive[trial, t, j]
            multiply(work, zero, 1.0, covariance, transposed, size)
            multiply(prior_covariance, noise, 1.0, transition, work, size)
            symmetrise(prior_covariance, size)


def _stack_padded(*arrays: Tensor) -> np.ndarray:
    """Stack vectors or matrices of one shape on the CPU, with each axis padded to a multiple of `LANES`."""
    stacked = np.stack([array.cpu().numpy() for array in arrays])
    padded = np.zeros([len(arrays), *(-(-length // LANES) * LANES for length in stacked.shape[1:])])
    padded[tuple(map(slice, stacked.shape))] = stacked
    return padded


def filter_counts(
    dynamics: Dynamics, loading: Tensor, offset: Tensor, projection: Tensor, counts: Tensor, drive: Tensor
) -> tuple[Dynamics, Tensor, Tensor]:
    """Filter consecutive bins of counts, and return the state from which to continue.

    Args:
        dynamics: In float64. Its initial moments are the filter's state: the prior of the first bin.
        loading: [channel, state]. The log rates are `loading @ state + offset`.
        offset: [channel].
        projection: [channel, state]. The variance corrections are those of `projection @ state`.
        counts: [trial, time, channel], float32, with NaN where missing.
        drive: [trial, time, state].

    Returns:
        The dynamics for the bins that follow the first trial, the filtered means [trial, time, state], and the
        variance corrections [trial, time, channel] in float32.
    """
    transition, noise, mean, covariance = dynamics
    trial_count, size = len(counts), len(transition)
    squares = _stack_padded(transition, transition.T, noise, torch.zeros_like(noise))
    priors, prior_covariances = (_stack_padded(part).repeat(trial_count, 0) for part in (mean, covariance))
    series = [part.contiguous().cpu().numpy() for part in (counts, drive)]
    results = np.empty_like(series[1]), np.empty_like(series[0])
    system = squares, _stack_padded(loading, projection), offset.contiguous().cpu().numpy()
    run_parts(_filter, trial_count, *system, priors, prior_covariances, *series, *results)
    arrays = priors[0, :size], prior_covariances[0, :size, :size], *results
    mean, covariance, means, corrections = (torch.from_numpy(array).to(counts.device) for array in arrays)
    return Dynamics(transition, noise, mean, covariance), means, corrections
