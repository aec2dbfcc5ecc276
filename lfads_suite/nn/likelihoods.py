"""Observation models. A read-out gives one `signal` an entry; any further parameter is per channel.

Tensors are [trial, time, channel] and `session` is [trial]. Unobserved values arrive as zeros, for which
every formula here stays finite.
"""

import math
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from lfads_suite.data.batch import Batch, Moments
from lfads_suite.data.layout import Layout
from lfads_suite.data.units import Support
from lfads_suite.errors import UserError
from lfads_suite.metrics import RATE_FLOOR
from lfads_suite.nn.sessions import gather_rows
from lfads_suite.ops.losses import PoissonKernel, fast_exp

LikelihoodName = Literal["auto", "poisson", "negative_binomial", "gaussian", "gamma", "zero_inflated_gamma"]

SILENT_FRACTION = 0.01  # a silent channel starts at this fraction of the mean over channels
MIN_LOG_NOISE = math.log(1e-3)  # of a channel's variance; a perfectly predictable channel must not take over

_FOUND = {
    "real": "negative values",
    "nonnegative": "fractional values and zeros",
    "positive": "fractional values",
    "counts": "whole counts",
}
_REMEDIES = {
    "real": "gaussian",
    "nonnegative": "gaussian or zero_inflated_gamma",
    "positive": "gaussian or gamma",
    "counts": "poisson, gaussian or zero_inflated_gamma",
}


class Likelihood(nn.Module):
    """The base class has the log link: the mean is exp(signal)."""

    name: ClassVar[str]
    accepts: ClassVar[tuple[Support, ...]]
    for_counts: ClassVar[bool] = False

    def __init__(self, shape: tuple[int, int]):
        """`shape` is [session, channel]."""
        super().__init__()

    def check(self, support: Support) -> None:
        if support not in self.accepts:
            raise UserError(
                f"The data has {_FOUND[support]}, which the {self.name} likelihood does not allow. "
                f"{'Give raw counts, or train' if self.for_counts else 'Train'} a model with "
                f"model.likelihood={_REMEDIES[support]}, such as lfads or dfine."
            )

    def fit(self, moments: Moments) -> Tensor:
        """Adopt the data's scale. Returns the [session, channel] signal of a flat prediction: a first bias."""
        return moments.mean.clamp(min=SILENT_FRACTION * moments.mean.mean().item() + RATE_FLOOR).log()

    def mean(self, signal: Tensor, session: Tensor) -> Tensor:
        return fast_exp(signal)

    def link(self, mean: Tensor, session: Tensor) -> Tensor:
        """The inverse of `mean`."""
        return mean.clamp(min=RATE_FLOOR).log()

    def log_kernel(self, signal: Tensor, values: Tensor, session: Tensor) -> Tensor:
        """Each entry's log-probability. Count models leave out -log(count!), which is costly and constant."""
        raise NotImplementedError

    def log_prob(self, signal: Tensor, values: Tensor, session: Tensor) -> Tensor:
        kernel = self.log_kernel(signal, values, session)
        return kernel - torch.lgamma(values + 1) if self.for_counts else kernel

    def total(self, log_kernel: Tensor, batch: Batch) -> Tensor:
        """The full log-likelihood of the observed entries in nats per trial, for logging."""
        total = masked_sum(log_kernel.detach(), batch.observed)
        return (total - batch.log_factorial.sum() if self.for_counts else total) / len(log_kernel)


def masked_sum(values: Tensor, mask: Tensor) -> Tensor:
    """The sum of values * mask, without forming the product where that can be avoided."""
    if mask.numel() == 1:
        return values.sum() * mask.reshape(())
    if len(mask) == 1:
        values = values.sum(0, keepdim=True)
    return values.flatten().dot(mask.expand_as(values).flatten())


class Poisson(Likelihood):
    name, accepts, for_counts = "poisson", ("counts",), True

    def log_kernel(self, signal: Tensor, values: Tensor, session: Tensor) -> Tensor:
        return PoissonKernel.apply(signal, values)


class NegativeBinomial(Likelihood):
    """The variance is mean + mean² / shape."""

    name, accepts, for_counts = "negative_binomial", ("counts",), True

    def __init__(self, shape: tuple[int, int]):
        super().__init__(shape)
        self.log_shape = nn.Parameter(torch.full(shape, math.log(5.0)))

    def log_kernel(self, signal: Tensor, values: Tensor, session: Tensor) -> Tensor:
        # Past a shape of 1,000 it is Poisson in effect, and float32 loses the difference of the lgammas.
        log_shape = gather_rows(self.log_shape, session).clamp(max=math.log(1e3))
        shape, logit = log_shape.exp(), signal - log_shape
        return (
            torch.lgamma(values + shape)
            - torch.lgamma(shape)
            + values * logit
            - (values + shape) * softplus(logit)
        )


class Gaussian(Likelihood):
    """The signal is the mean in z-scores, so that the data's units do not matter to the optimiser."""

    name, accepts = "gaussian", ("counts", "positive", "nonnegative", "real")
    location: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, int]):
        super().__init__(shape)
        self.register_buffer("location", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        self.log_noise = nn.Parameter(torch.zeros(shape))  # the noise's variance over the channel's

    def fit(self, moments: Moments) -> Tensor:
        typical = moments.variance.mean().item() or 1.0
        self.location.copy_(moments.mean)
        self.scale.copy_(moments.variance.where(moments.variance > 0, typical).sqrt())
        return torch.zeros_like(moments.mean)

    def mean(self, signal: Tensor, session: Tensor) -> Tensor:
        return torch.addcmul(gather_rows(self.location, session), signal, gather_rows(self.scale, session))

    def link(self, mean: Tensor, session: Tensor) -> Tensor:
        return (mean - gather_rows(self.location, session)) / gather_rows(self.scale, session)

    def log_kernel(self, signal: Tensor, values: Tensor, session: Tensor) -> Tensor:
        log_noise = self.log_noise.clamp(min=MIN_LOG_NOISE)
        constant = gather_rows(-0.5 * (log_noise + math.log(2 * math.pi)) - self.scale.log(), session)
        precision = gather_rows(-0.5 * torch.exp(-log_noise), session)
        return torch.addcmul(constant, (self.link(values, session) - signal).square(), precision)


class Gamma(Likelihood):
    """For positive signals such as rectified EMG. The variance is mean² / shape."""

    name: ClassVar[str] = "gamma"
    accepts: ClassVar[tuple[Support, ...]] = ("positive",)

    def __init__(self, shape: tuple[int, int]):
        super().__init__(shape)
        self.log_shape = nn.Parameter(torch.zeros(shape))

    def log_kernel(self, signal: Tensor, values: Tensor, session: Tensor) -> Tensor:
        log_shape = gather_rows(self.log_shape, session).clamp(max=-MIN_LOG_NOISE)
        shape, log_values = log_shape.exp(), torch.where(values > 0, values.log(), signal.detach())
        log_ratio = log_values - signal
        return shape * (log_ratio - log_ratio.exp() + log_shape) - torch.lgamma(shape) - log_values


class ZeroInflatedGamma(Gamma):
    """For deconvolved calcium: zero with probability exp(-mean / event size), otherwise Gamma."""

    name, accepts = "zero_inflated_gamma", ("counts", "positive", "nonnegative")

    def __init__(self, shape: tuple[int, int]):
        super().__init__(shape)
        self.log_event_size = nn.Parameter(torch.zeros(shape))

    def fit(self, moments: Moments) -> Tensor:
        log_mean = super().fit(moments)
        # Rare exponential events of size s have variance 2 * s * mean.
        log_size = (moments.variance / 2).log() - log_mean
        self.log_event_size.data.copy_(log_size.where(moments.variance > 0, log_mean))
        return log_mean

    def log_kernel(self, signal: Tensor, values: Tensor, session: Tensor) -> Tensor:
        events = (signal - gather_rows(self.log_event_size, session)).exp()
        log_nonzero = torch.log(-torch.expm1(-events.clamp(min=RATE_FLOOR)))
        return torch.where(
            values > 0, log_nonzero + super().log_kernel(signal - log_nonzero, values, session), -events
        )


def make_likelihood(name: LikelihoodName, layout: Layout) -> Likelihood:
    """`auto` is Poisson for counts, and Gaussian for other data, including a digitised continuous signal."""
    if name == "auto":
        is_digitized = any(session.cleaning.is_digitized for session in layout.sessions)
        name = "poisson" if layout.support == "counts" and not is_digitized else "gaussian"
    classes = {
        likelihood_class.name: likelihood_class
        for likelihood_class in (Poisson, NegativeBinomial, Gaussian, Gamma, ZeroInflatedGamma)
    }
    likelihood = classes[name]((len(layout.sessions), layout.n_channels))
    likelihood.check(layout.support)
    return likelihood
