"""The linear-Gaussian system, its named results, and the algebra that needs no time loop.

    x[0] ~ N(initial_mean, initial_covariance)
    x[t + 1] = transition @ x[t] + drive[t] + N(0, covariance)
    y[t] = emission @ x[t] + N(0, noise)

Observations enter as `Evidence`, which has the size of the state however many channels there are.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Dynamics(NamedTuple):
    """Both covariances must be symmetric positive definite."""

    transition: Tensor  # [state, state]
    covariance: Tensor  # [state, state]
    initial_mean: Tensor  # [state] or [trial, state]
    initial_covariance: Tensor  # [state, state]

    def double(self) -> "Dynamics":
        return Dynamics(*(part.double() for part in self))


class Evidence(NamedTuple):
    """An observed bin scales the density of its state x by exp(information @ x - x @ precision @ x / 2).

    `observe` makes it from Gaussian observations; a Laplace approximation can fill it in directly.
    """

    information: Tensor  # [trial, time, state]; zero in bins that are not observed
    precision: Tensor  # [state, state], or [trial or 1, time, state, state] if it varies; semidefinite
    observed: Tensor | None = None  # [trial, time] bool; None means every bin
    log_scale: Tensor | float = 0.0  # [trial]: the part of the log-likelihood that is free of the state

    def double(self) -> "Evidence":
        return self._replace(information=self.information.double(), precision=self.precision.double())

    def precisions(self) -> Tensor:
        """[trial, time, state, state], zero in gaps; the first axis has length 1 if trials do not differ."""
        precision = self.precision
        if precision.ndim == 2:
            precision = precision.expand(1, self.information.shape[1], -1, -1)
        return precision if self.observed is None else precision * self.observed[..., None, None]


class Filtered(NamedTuple):
    """`covariances[pattern]` is each trial's own: trials with the same gaps may share them."""

    means: Tensor  # [trial, time, state]
    covariances: Tensor  # [pattern, time, state, state]
    pattern: Tensor  # [trial]
    log_likelihood: Tensor  # [trial], float64: log p(the trial's observations)


class Smoothed(NamedTuple):
    means: Tensor
    covariances: Tensor
    lag_covariances: Tensor  # [pattern, time - 1, state, state]: Cov(x[t + 1], x[t])
    pattern: Tensor
    log_likelihood: Tensor


def observe(
    emission: Tensor, noise: Tensor, observations: Tensor, observed: Tensor | None = None, scaled: bool = True
) -> Evidence:
    """The evidence in observations [trial, time, channel], in float64. Unobserved values may be anything.

    emission is [channel, state]. noise is a covariance [channel, channel] or variances [channel].
    observed is [trial, time] or, with variances only, [trial, time, channel].
    `scaled=False` saves the work that only the log-likelihood needs.
    """
    emission, noise, values = emission.double(), noise.double(), observations.double()
    by_channel = observed is not None and observed.ndim == 3
    if by_channel and noise.ndim == 2:
        raise ValueError("Single missing channels need independent noise: pass variances [channel].")
    present = observed if observed is None or by_channel else observed[..., None]
    if present is not None:
        values = torch.where(present, values, 0.0)
    if noise.ndim == 1:
        weights = emission / noise[:, None]
    else:
        root = torch.linalg.cholesky_ex(noise).L
        weights = torch.cholesky_solve(emission, root)

    log_scale: Tensor | float = 0.0
    if scaled:
        if noise.ndim == 1:
            squares, log_variances = values.square() / noise, noise.log()
        else:
            whitened = torch.linalg.solve_triangular(root.T, values.flatten(0, 1), upper=True, left=False)
            squares, log_variances = whitened.square().reshape(values.shape), 2 * root.diagonal().log()
        terms = squares + (log_variances + math.log(2 * math.pi))
        log_scale = -0.5 * (terms if present is None else terms * present).sum((1, 2))

    if observed is not None and by_channel:
        precision = torch.tensordot(observed.double(), weights[:, :, None] * emission[:, None, :], 1)
        return Evidence(values @ weights, precision, observed.any(-1), log_scale)
    return Evidence(values @ weights, emission.T @ weights, observed, log_scale)


def make_offsets(dynamics: Dynamics, drive: Tensor | None, reference_tensor: Tensor) -> Tensor:
    """What each bin's mean adds to transition @ the previous state, taking the state before bin 0 as zero."""
    trials, bins, width = reference_tensor.shape
    first = dynamics.initial_mean.reshape(-1, 1, width).expand(trials, -1, -1).to(reference_tensor.dtype)
    if drive is None:
        return torch.nn.functional.pad(first, (0, 0, 0, bins - 1))
    return torch.cat([first, drive[:, :-1].to(reference_tensor.dtype)], 1)


def restart_dynamics(dynamics: Dynamics, mean: Tensor, covariance: Tensor, drive: Tensor) -> Dynamics:
    """Return `dynamics` with the initial moments of the bin that follows one with these filtered moments."""
    transition, noise = dynamics[:2]
    next_covariance = torch.addmm(noise, transition @ covariance, transition.T)
    return Dynamics(transition, noise, torch.addmv(drive, transition, mean), next_covariance)


def advance_means(dynamics: Dynamics, means: Tensor, offsets: Tensor) -> Tensor:
    """Each bin's mean as predicted from the bin before."""
    return torch.nn.functional.pad(means[:, :-1], (0, 0, 1, 0)) @ dynamics.transition.T + offsets


def advance_covariances(dynamics: Dynamics, covariances: Tensor) -> Tensor:
    later = dynamics.transition @ covariances[:, :-1] @ dynamics.transition.T + dynamics.covariance
    return symmetric(torch.cat([dynamics.initial_covariance.expand(len(later), 1, -1, -1), later], 1))


def log_likelihood(
    dynamics: Dynamics, evidence: Evidence, offsets: Tensor, means: Tensor, log_shrinkage: Tensor
) -> Tensor:
    """From the filtered means, and the sum over bins of log det(predicted / filtered covariance) [trial]."""
    predicted = advance_means(dynamics, means, offsets)
    if evidence.precision.ndim == 2:
        expected = predicted @ evidence.precision
    else:
        expected = torch.einsum("btij,btj->bti", evidence.precision, predicted)
    terms = (evidence.information * (predicted + means) - expected * means).sum(-1)
    if evidence.observed is not None:
        terms = terms * evidence.observed
    return evidence.log_scale + 0.5 * (terms.sum(1) - log_shrinkage)


def symmetric(matrices: Tensor) -> Tensor:
    return (matrices + matrices.mT) / 2
