"""The linear-Gaussian read-out, values = loading @ latents + offset + noise with a variance a channel."""

import math

import torch
from torch import Tensor

from lfads_suite.estimators.factor_analysis import MIN_NOISE_FRACTION, fix_signs, outer


def compute_precision(loading: Tensor, noise: Tensor, weights: Tensor) -> Tensor:
    """[..., latent, latent]: the precision that channels with weights [..., channel or 1] give the latents."""
    weighted = loading / noise[:, None]
    if weights.shape[-1] == 1:
        return weights[..., None] * (loading.T @ weighted)
    if weights.numel() == len(loading):  # one bin does not repay the products of all pairs of columns
        return (loading.T * weights[..., None, :]) @ weighted
    return torch.tensordot(weights.double(), loading[:, :, None] * weighted[:, None, :], 1)


def append_ones(means: Tensor) -> Tensor:
    return torch.nn.functional.pad(means, (0, 1), value=1.0)


def compute_second_moments(weights: Tensor, means: Tensor) -> Tensor:
    """Return the sum of (mean, 1) outer (mean, 1), weighted by each column of `weights` [trial, time, column]."""
    extended = append_ones(means)
    if weights.shape[-1] == 1:
        return outer(extended * weights, extended)[None]
    return sum_weighted_matrices(weights.double(), extended[..., :, None] * extended[..., None, :])


def sum_weighted_matrices(weights: Tensor, matrices: Tensor) -> Tensor:
    """Return the sum of `matrices` [trial, time, n, n], weighted by each column of `weights` [trial, time, column]."""
    return outer(weights, matrices.flatten(-2)).unflatten(-1, matrices.shape[-2:])


def pool_covariances(weights: Tensor, covariances: Tensor, pattern: Tensor) -> Tensor:
    """Return `sum_weighted_matrices` of `covariances[pattern]`, without allocating that array."""
    totals = covariances.new_zeros(len(covariances), *weights.shape[1:])
    return sum_weighted_matrices(totals.index_add_(0, pattern, weights.double()), covariances)


def compute_orthonormalizer(loading: Tensor) -> Tensor:
    """[latent, factor]: takes latents to coordinates on orthonormal axes of the channels, largest first."""
    return loading.T @ fix_signs(torch.linalg.svd(loading, full_matrices=False).U)


class ReadOutSums:
    """What the read-out's M-step needs, summed over the entries shown."""

    def __init__(self, loading: Tensor, variance: Tensor, alive: Tensor):
        """`variance` and `alive` are those of `Channels`."""
        channels, latents = loading.shape
        self.variance, self.alive = variance, alive
        self.moments = loading.new_zeros(channels, latents + 1, latents + 1)
        self.cross = loading.new_zeros(channels, latents + 1)

    def add_means(self, values: Tensor, shown: Tensor, means: Tensor) -> None:
        """`values` and `shown` are as `Channels` gives them."""
        self.cross += outer(values, append_ones(means))
        self.moments += compute_second_moments(shown, means)

    def add_uncertainty(self, shown: Tensor, covariances: Tensor, pattern: Tensor) -> None:
        """A trial's covariances are covariances[pattern]."""
        self.moments[:, :-1, :-1] += pool_covariances(shown, covariances, pattern)

    def compute_log_scale(self, offset: Tensor, noise: Tensor) -> Tensor:
        """The part of the log-likelihood that does not involve the latents."""
        count = self.moments[:, -1, -1]
        squares = count * (self.variance + offset.square()) - 2 * offset * self.cross[:, -1]
        return -0.5 * (squares / noise + count * (2 * math.pi * noise).log())[self.alive].sum()

    def solve(self) -> tuple[Tensor, Tensor, Tensor]:
        """The loading, offset and noise of greatest expected likelihood. Constant channels stay ignored."""
        variance, alive = self.variance, self.alive
        identity = torch.eye(self.cross.shape[1]).to(self.cross)
        coefficients = torch.linalg.solve(self.moments.where(alive[:, None, None], identity), self.cross)
        noise = variance - (coefficients * self.cross).sum(1) / self.moments[:, -1, -1]
        noise = noise.maximum(MIN_NOISE_FRACTION * variance).where(alive, variance)
        return coefficients[:, :-1], coefficients[:, -1], noise


def compute_information(
    values: Tensor, shown: Tensor, loading: Tensor, offset: Tensor, noise: Tensor
) -> Tensor:
    """[..., latent]: what the values say about the latents; see `kalman.Evidence`."""
    weighted = loading / noise[:, None]
    shift = offset[:, None] * weighted
    if shown.shape[-1] == 1:
        return (values @ weighted).addcmul_(shown, shift.sum(0), value=-1)
    return (values @ weighted).sub_(shown.double() @ shift)
