"""The filter's two least-squares fits, in float64. Leading axes, written `...`, are separate fits."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lfads_suite.models.classical.linear import append_ones
from lfads_suite.models.decoding.observation import ObservationModel
from lfads_suite.ops import kalman

JITTER = 1e-6  # keeps covariances positive definite when one behaviour column determines another
VARIANCE_FLOOR_FRACTION = 0.1  # of the mean variance, added to each count's to bound a rare spike's z-score


@dataclass(frozen=True)
class Bins:
    """The data of a fit, with cached sums over bins."""

    states: Tensor  # [..., bin, state]
    values: Tensor  # [..., bin, channel]; zero where not shown
    shown: Tensor  # [..., bin, channel, or 1 if bins are whole]: 1 where the value and the state are known

    @cached_property
    def count(self) -> Tensor:
        """[..., channel or 1]"""
        return self.shown.sum(-2)

    @cached_property
    def gram(self) -> Tensor:
        """[..., channel or 1, state + 1, state + 1]"""
        design = append_ones(self.states)
        if self.shown.shape[-1] == 1:
            return ((design * self.shown).mT @ design)[..., None, :, :]
        pairs = (design[..., :, None] * design[..., None, :]).flatten(-2)
        return (self.shown.mT @ pairs).unflatten(-1, (design.shape[-1], -1))

    @cached_property
    def cross(self) -> Tensor:
        """[..., channel, state + 1]"""
        return (append_ones(self.states).mT @ self.values).mT

    @cached_property
    def products(self) -> Tensor:
        """[..., channel, channel]"""
        return self.values.mT @ self.values


class Prior(NamedTuple):
    """The values that a fit shrinks towards. Strengths are numbers of bins."""

    coefficients: Tensor | float  # [..., channel, state + 1]: the loading, then the offset
    strength: Tensor  # broadcasts to the same
    noise: Tensor  # [..., channel, channel]
    noise_strength: Tensor | float  # [..., 1, 1]


class Scale(NamedTuple):
    mean: Tensor  # [..., channel]
    std: Tensor  # [..., channel]
    is_nonconstant: Tensor  # [..., channel] bool: false for a channel that never varied


def standardize(bins: Bins, counts: bool) -> tuple[Bins, Scale]:
    bin_count = bins.count.clamp(min=1)
    mean = bins.values.sum(-2) / bin_count
    centred = torch.addcmul(bins.values, mean[..., None, :], bins.shown, value=-1)
    variance = centred.square().sum(-2) / bin_count
    is_nonconstant = variance > 1e-12 * mean.square()
    if counts:
        variance = variance + VARIANCE_FLOOR_FRACTION * variance.sum(-1, keepdim=True) / is_nonconstant.sum(
            -1, keepdim=True
        )
    std = variance.where(is_nonconstant, 1.0).sqrt()
    z_scores = centred.mul_((is_nonconstant / std)[..., None, :])
    return Bins(bins.states, z_scores, bins.shown), Scale(mean, std, is_nonconstant)


def fit_coefficients(bins: Bins, strength: Tensor, centre: Tensor | float = 0.0) -> Tensor:
    """Return the ridge coefficients [..., channel, state + 1] of each channel, from its shown bins."""
    strength = (strength + JITTER).expand_as(bins.cross)
    target = bins.cross + strength * centre
    return torch.linalg.solve(bins.gram + torch.diag_embed(strength), target[..., None])[..., 0]


def fit_noise(bins: Bins, coefficients: Tensor, noise: Tensor, strength: Tensor | float) -> Tensor:
    """Return the residuals' covariance, pooled with `strength` bins of `noise`. Gaps shrink correlations only."""
    if bins.shown.shape[-1] == 1:  # then the sums are enough, and no gradient passes through each bin
        cross_term = (bins.cross - coefficients @ bins.gram[..., 0, :, :] / 2) @ coefficients.mT
        squares = bins.products - cross_term - cross_term.mT
    else:
        residuals = (bins.values - append_ones(bins.states) @ coefficients.mT) * bins.shown
        squares = residuals.mT @ residuals
    weight = (bins.count[..., None, :] + strength).rsqrt()
    return (squares + strength * noise) * weight * weight.mT


def fit_observation_model(bins: Bins, prior: Prior, scale: Scale | None = None) -> ObservationModel:
    """With `scale`, the bins and the prior are in z-scores and the result is in the data's units."""
    coefficients = fit_coefficients(bins, prior.strength, prior.coefficients)
    noise = fit_noise(bins, coefficients, prior.noise, prior.noise_strength)
    identity = torch.eye(noise.shape[-1]).to(noise)
    loading, offset = coefficients[..., :-1], coefficients[..., -1]
    if scale is None:
        return ObservationModel(loading, offset, torch.linalg.inv(noise + JITTER * identity))
    noise = noise.where(scale.is_nonconstant[..., :, None] & scale.is_nonconstant[..., None, :], identity)
    weight = scale.is_nonconstant / scale.std
    return ObservationModel(
        loading * (scale.std * scale.is_nonconstant)[..., None],
        offset * scale.std * scale.is_nonconstant + scale.mean,
        torch.linalg.inv(noise + JITTER * identity) * weight[..., :, None] * weight[..., None, :],
    )


def compute_motion_sums(states: Tensor, labelled: Tensor) -> Tensor:
    """Return [3, 2 * state + 1, same]: the moments of (next state, state, 1) over steps, first bins and all bins.

    states is [trial, time, state], and zero where `labelled` [trial, time] is false.
    """
    rows = append_ones(torch.cat([pad(states[:, 1:], (0, 0, 0, 1)), states], -1))
    steps = labelled & pad(labelled[:, 1:], (0, 1))
    parts = rows[steps], rows[:, 0][labelled[:, 0]], rows[labelled]
    return torch.stack([part.T @ part for part in parts])


def compute_state_covariance(sums: Tensor) -> Tensor:
    """Return the covariance of the states, from the last matrix of `compute_motion_sums`."""
    width = len(sums) // 2
    moments = sums[width:, width:] / sums[-1, -1].clamp(min=1)
    return moments[:-1, :-1] - moments[:-1, -1:] * moments[-1:, :-1]


def fit_dynamics(sums: Tensor) -> tuple[kalman.Dynamics, Tensor]:
    """Return the dynamics of z-scored states, and their constant drive [state], from `compute_motion_sums`."""
    steps, first, all_bins = sums
    width = len(steps) // 2
    identity = torch.eye(width + 1).to(sums)
    cross, count = steps[width:, :width], steps[-1, -1].clamp(min=1)
    coefficients = torch.linalg.solve(steps[width:, width:] + JITTER * count * identity, cross).T
    residual = (steps[:width, :width] - coefficients @ cross) / count
    if steps[-1, -1] <= width + 1:  # too few pairs of labelled bins: bins are then independent
        coefficients, residual = torch.zeros_like(coefficients), compute_state_covariance(all_bins)
    # One pseudo-trial drawn from all bins regularises the initial covariance when trials are few.
    first = first + all_bins / all_bins[-1, -1]
    floor = JITTER * identity[:-1, :-1]
    dynamics = kalman.Dynamics(
        coefficients[:, :-1].contiguous(),
        (residual + residual.T) / 2 + floor,
        first[-1, width:-1] / first[-1, -1],
        compute_state_covariance(first) + floor,
    )
    return dynamics, coefficients[:, -1]
