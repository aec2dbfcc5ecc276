"""The Kalman filter and the Rauch-Tung-Striebel smoother as plain loops, with a covariance for every trial.

`offsets` [trial, time, state] holds the initial mean and then the drive: see `system.make_offsets`.
"""

import torch
from torch import Tensor

from lfads_suite.ops.kalman.system import Dynamics, Evidence, Filtered, Smoothed, symmetric


def update_moments(
    mean: Tensor, covariance: Tensor, information: Tensor, precision: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the mean [..., state, 1] and the covariance after conditioning on one bin's evidence."""
    shrinkage = covariance @ precision + torch.eye(mean.shape[-2], dtype=mean.dtype, device=mean.device)
    covariance = symmetric(torch.linalg.solve_ex(shrinkage, covariance).result)
    return mean + covariance @ (information - precision @ mean), covariance


def filter(dynamics: Dynamics, evidence: Evidence, offsets: Tensor) -> Filtered:
    transition = dynamics.transition
    trial_count, _, width = offsets.shape
    mean = offsets.new_zeros(trial_count, width, 1)
    predicted = dynamics.initial_covariance.expand(trial_count, -1, -1)
    means, covariances, total = [], [], offsets.new_zeros(trial_count)
    for offset, information, precision in zip(
        offsets[..., None].unbind(1),
        evidence.information[..., None].unbind(1),
        evidence.precisions().unbind(1),
        strict=True,
    ):
        prior_mean = transition @ mean + offset
        mean, covariance = update_moments(prior_mean, predicted, information, precision)
        fit = (information * prior_mean + (information - precision @ prior_mean) * mean).sum((1, 2))
        total = total + (fit - predicted.slogdet().logabsdet + covariance.slogdet().logabsdet) / 2
        predicted = transition @ covariance @ transition.T + dynamics.covariance
        means.append(mean[..., 0])
        covariances.append(covariance)
    pattern = torch.arange(trial_count, device=offsets.device)
    return Filtered(torch.stack(means, 1), torch.stack(covariances, 1), pattern, total + evidence.log_scale)


def smooth(dynamics: Dynamics, evidence: Evidence, offsets: Tensor) -> Smoothed:
    transition = dynamics.transition
    filtered = filter(dynamics, evidence, offsets)
    means, covariances = list(filtered.means.unbind(1)), list(filtered.covariances.unbind(1))
    lags, drives = [], offsets.unbind(1)
    for t in reversed(range(len(means) - 1)):
        predicted = transition @ covariances[t] @ transition.T + dynamics.covariance
        gain = torch.linalg.solve_ex(predicted, transition @ covariances[t]).result.mT
        correction = means[t + 1] - means[t] @ transition.T - drives[t + 1]
        means[t] = means[t] + (gain @ correction[..., None])[..., 0]
        covariances[t] = symmetric(covariances[t] + gain @ (covariances[t + 1] - predicted) @ gain.mT)
        lags.append(covariances[t + 1] @ gain.mT)
    return Smoothed(
        torch.stack(means, 1),
        torch.stack(covariances, 1),
        torch.stack(lags[::-1], 1) if lags else filtered.covariances[:, :0],
        filtered.pattern,
        filtered.log_likelihood,
    )


def filter_means(dynamics: Dynamics, evidence: Evidence, offsets: Tensor) -> Tensor:
    return filter(dynamics, evidence, offsets).means


def filter_moments(
    dynamics: Dynamics, evidence: Evidence, offsets: Tensor, bins: slice
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the filtered means, the covariances [pattern, time, state, state] of `bins`, and `pattern`."""
    means, covariances, pattern, _ = filter(dynamics, evidence, offsets)
    return means, covariances[:, bins], pattern


def both_means(dynamics: Dynamics, evidence: Evidence, offsets: Tensor) -> tuple[Tensor, Tensor]:
    return filter_means(dynamics, evidence, offsets), smooth(dynamics, evidence, offsets).means
