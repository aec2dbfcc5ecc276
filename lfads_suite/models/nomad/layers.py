"""The parts that NoMAD adds to a frozen LFADS."""

import torch
from torch import Tensor, nn

from lfads_suite.ops import kalman
from lfads_suite.ops.dense import linear

FLOOR = 0.01  # of the largest variance, added to every one: directions weaker than this are noise
RESIDUAL_GAIN = 3.0


def add_variance_floor(covariance: Tensor, reference: Tensor) -> Tensor:
    floor = FLOOR * torch.linalg.eigvalsh(reference.double())[-1].clamp(min=1e-12)
    return covariance.double() + floor * torch.eye(len(covariance))


def compute_whitening(covariance: Tensor, reference: Tensor) -> Tensor:
    """The symmetric inverse root, which rotates nothing, over the floor that `reference` sets."""
    variances, axes = torch.linalg.eigh(add_variance_floor(covariance, reference))
    return (axes * variances.rsqrt() @ axes.T).float()


class Alignment(nn.Module):
    """Day K's normalised channels to the input that the encoders expect.

    What is trained starts at zero, so that weight decay pulls back to `start`.
    """

    start: Tensor  # [channel, width]

    def __init__(self, n_channels: int, width: int):
        super().__init__()
        self.register_buffer("start", torch.zeros(n_channels, width))
        self.gain = nn.Parameter(torch.zeros(n_channels, 1))
        self.residual = nn.Parameter(torch.zeros(n_channels, width))
        self.bias = nn.Parameter(torch.zeros(1, width))

    @property
    def weight(self) -> Tensor:
        """[1, channel, width], as in a `SessionLinear` of one session."""
        # Adam moves every weight alike, so the noise that a step adds grows with the root of the channels.
        scale = RESIDUAL_GAIN / len(self.start) ** 0.5
        return (self.start * (1 + self.gain) + scale * self.residual)[None]

    def forward(self, x: Tensor, session: Tensor) -> Tensor:
        return linear(x, self.weight.squeeze(0), self.bias.squeeze(0))


class Divergence(nn.Module):
    """KL(day K || day 0) in nats, between full-covariance Gaussians fitted to the bins of each day."""

    mean: Tensor
    whitening: Tensor
    floor: Tensor  # whitened

    def __init__(self, width: int):
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.register_buffer("floor", torch.zeros(width, width))

    def fit(self, mean: Tensor, covariance: Tensor) -> None:
        self.mean.copy_(mean)
        self.whitening.copy_(compute_whitening(covariance, covariance))
        white = self.whitening.double()
        self.floor.copy_(white @ add_variance_floor(torch.zeros_like(covariance), covariance) @ white)

    def forward(self, values: Tensor, within: Tensor) -> Tensor:
        """values [trial, time, width]; `within` [trial, time, 1] is 0 in padding."""
        with torch.autocast(values.device.type, enabled=False):
            count = within.sum()
            mean = (values * within).sum((0, 1)) / count
            centred = ((values - mean) * within).flatten(0, 1)
            return self.compute_from_moments(mean, centred.T @ centred / count)

    def compute_from_moments(self, mean: Tensor, covariance: Tensor) -> Tensor:
        white = self.whitening.double()
        offset, ratio = (mean - self.mean).double() @ white, white @ covariance.double() @ white + self.floor
        log_det = kalman.invert(ratio)[1]
        return (0.5 * (ratio.diagonal().sum() + offset.square().sum() - len(ratio) - log_det)).float()

    def dimensions(self) -> float:
        """How many directions rise above the floor on day 0."""
        return float(len(self.floor) - self.floor.trace())
