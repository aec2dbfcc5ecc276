"""Priors on latent variables, and their divergences from diagonal Gaussian posteriors."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad


def gaussian_kl(offset: Tensor, log_variance: Tensor, prior_log_variance: Tensor | float) -> Tensor:
    """KL(posterior || prior) for each entry; `offset` is the difference of their means."""
    log_ratio = log_variance - prior_log_variance
    prior = prior_log_variance
    precision = math.exp(-prior) if isinstance(prior, float) else torch.exp(-torch.as_tensor(prior))
    return 0.5 * (log_ratio.exp() + offset.square() * precision - log_ratio - 1)


class AutoregressivePrior(nn.Module):
    """A stationary AR(1) process for each input, with a learned time constant (in bins) and variance."""

    def __init__(self, n_inputs: int, time_constant: float, variance: float):
        super().__init__()
        self.log_time_constant = nn.Parameter(torch.full((n_inputs,), math.log(time_constant)))
        self.log_variance = nn.Parameter(torch.full((n_inputs,), math.log(variance)))

    def decay(self) -> Tensor:
        """[input]: the share of one bin's value that is expected in the next."""
        return torch.exp(-torch.exp(-self.log_time_constant))

    def kl(self, mean: Tensor, log_variance: Tensor, sample: Tensor) -> Tensor:
        """Each bin's divergence given the sample of the bin before: all are [trial, time, input]."""
        decay = self.decay()
        expected = pad(sample[:, :-1], (0, 0, 1, 0)) * decay
        innovation = torch.log1p(-decay.square()).expand(mean.shape[1] - 1, -1)
        return gaussian_kl(mean - expected, log_variance, self.log_variance + pad(innovation, (0, 0, 1, 0)))
