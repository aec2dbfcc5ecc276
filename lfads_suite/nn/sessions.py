"""Layers with one set of weights a session. A batch may mix sessions at no extra cost."""

import torch
from torch import Tensor, nn

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.data.module import Moments
from lfads_suite.ops.dense import linear

MAX_GAIN = 4.0  # so that a bin with one channel left is not blown up into noise
SESSION_GRADIENT_FRACTION = 0.2  # of a shared channel's gradient; the rest is its group's mean


def gather_rows(values: Tensor, session: Tensor) -> Tensor:
    """Return each trial's row of `values` [session, width], as [trial or 1, 1, width]."""
    return (values if values.shape[0] == 1 else values.index_select(0, session)).unsqueeze(1)


class ChannelSharing(nn.Module):
    """Groups of (session, channel) pairs that record one source, and so share their weights in a `SessionLinear`."""

    group: Tensor  # [session * channel]
    group_size: Tensor  # [session * channel, 1]

    def __init__(self, group: Tensor, channel_axis: int, session_fraction: float = SESSION_GRADIENT_FRACTION):
        """`group` [session, channel] holds indices below its size; the weights' channels are on `channel_axis`."""
        super().__init__()
        self.channel_axis, self.session_fraction = channel_axis, session_fraction
        self.register_buffer("group", group.flatten(), persistent=False)
        self.register_buffer("group_size", self.group.bincount()[self.group, None].float(), persistent=False)

    def average_groups(self, weight: Tensor) -> Tensor:
        """Return `weight` [session, in, out] with each channel's weights replaced by the mean of its group."""
        by_channel = weight.transpose(1, self.channel_axis)
        rows = by_channel.flatten(0, 1)
        means = torch.zeros_like(rows).index_add(0, self.group, rows).index_select(0, self.group)
        return (means / self.group_size).view_as(by_channel).transpose(1, self.channel_axis)

    def forward(self, weight: Tensor) -> Tensor:
        """Return the value of `weight`, through which each channel receives mostly its group's mean gradient.

        The differences within a group then learn more slowly than its mean, but decay at the same rate. That acts
        as a hierarchical prior, and leaves each session's stored weights complete for inference.
        """
        mixed = self.average_groups(weight).lerp(weight, self.session_fraction)
        return weight.detach() + (mixed - mixed.detach())


class SessionLinear(nn.Module):
    def __init__(self, n_sessions: int, n_in: int, n_out: int, gain: float = 1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(n_sessions, n_in, n_out) * gain / n_in**0.5)
        self.bias = nn.Parameter(torch.zeros(n_sessions, n_out))
        self.sharing: ChannelSharing | None = None  # these two affect training only
        self.bias_sharing: ChannelSharing | None = None

    def forward(self, x: Tensor, session: Tensor) -> Tensor:
        """[trial, time, in] -> [trial, time, out]."""
        if len(self.weight) == 1:
            return linear(x, self.weight.squeeze(0), self.bias.squeeze(0))
        weight, bias = self.weight, self.bias
        if torch.is_grad_enabled():
            weight = self.sharing(weight) if self.sharing else weight
            bias = self.bias_sharing(bias[:, None])[:, 0] if self.bias_sharing else bias
        return torch.baddbmm(gather_rows(bias, session), x, weight.index_select(0, session)).float()


class Normalizer(nn.Module):
    """Centres and scales channels. Hidden entries become zero, and the rest of their bin makes up for them."""

    mean: Tensor
    inverse_scale: Tensor
    n_held_in: Tensor

    def __init__(self, layout: Layout):
        super().__init__()
        shape = (len(layout.sessions), layout.n_channels)
        self.counts = layout.support == "counts"
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("inverse_scale", torch.ones(shape))
        self.register_buffer(
            "n_held_in", torch.tensor([[float(s.heldout.count(False))] for s in layout.sessions])
        )

    def fit(self, moments: Moments) -> None:
        is_nonconstant = moments.variance > 0
        variance = moments.variance
        if self.counts:
            # Plain z-scores would turn each spike of a nearly silent unit into a huge value.
            variance = (variance + variance.sum(-1, keepdim=True) / is_nonconstant.sum(-1, keepdim=True)) / 2
        self.mean.copy_(moments.mean)
        self.inverse_scale.copy_(torch.where(is_nonconstant, variance.rsqrt(), 0))

    def standardize(self, batch: Batch) -> Tensor:
        """Return the centred and scaled activity [trial, time, channel], with no entry hidden."""
        mean, inverse_scale = (gather_rows(part, batch.session) for part in (self.mean, self.inverse_scale))
        return (batch.neural - mean) * inverse_scale

    def forward(self, batch: Batch, visible: Tensor) -> Tensor:
        """[trial, time, channel]. `visible` is `batch.shown`, or a part of it."""
        return (batch.neural - gather_rows(self.mean, batch.session)).mul_(self.compute_gains(batch, visible))

    def compute_gains(self, batch: Batch, visible: Tensor) -> Tensor:
        gain = (gather_rows(self.n_held_in, batch.session) / visible.sum(-1, keepdim=True)).clamp(
            max=MAX_GAIN
        )
        return (visible * gather_rows(self.inverse_scale, batch.session)).mul_(gain)


class InputScaler(nn.Module):
    """Z-scores known inputs, whose units are arbitrary."""

    mean: Tensor
    inverse_scale: Tensor

    def __init__(self, n_inputs: int):
        super().__init__()
        self.register_buffer("mean", torch.zeros(n_inputs))
        self.register_buffer("inverse_scale", torch.ones(n_inputs))

    def fit(self, moments: Moments | None) -> None:
        if moments is not None:
            self.mean.copy_(moments.mean)
            self.inverse_scale.copy_(torch.where(moments.variance > 0, moments.variance.rsqrt(), 0))

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean) * self.inverse_scale
