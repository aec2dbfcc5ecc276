"""The initial weights of an adapted model: the source's, with each channel renormalised."""

from typing import Any

import torch
from torch import Tensor

from lfads_suite.data.batch import Moments
from lfads_suite.models.adaptation.source import ChannelMap, Source, reindex_channels
from lfads_suite.nn.renormalization import compute_channel_scales
from lfads_suite.nn.sessions import MAX_GAIN, Normalizer


def get_read_in(model: Any, session: int) -> tuple[Tensor, Tensor]:
    """Return the weight [channel, width] and the bias, with zero rows for channels that `model` never read."""
    is_held_in = ~torch.tensor(model.layout.sessions[session].heldout)
    is_used = model.normalizer.inverse_scale[session] > 0
    is_used[: len(is_held_in)] &= is_held_in
    read_in, _ = model.get_session_layers()
    if read_in is None:
        return torch.diag(is_used.float()), torch.zeros(len(is_used))
    return read_in.weight[session] * is_used[:, None], read_in.bias[session]


def renormalize_read_in(model: Any, source: Source, channels: ChannelMap) -> tuple[Tensor, Tensor]:
    """Return the weight [channel, width] and the bias that read `model`'s normalised channels as `source` would."""
    before: Normalizer = source.model.normalizer
    now: Normalizer = model.normalizer
    is_live = (now.inverse_scale[0] > 0) & ~torch.tensor(model.layout.sessions[0].heldout)
    read_ins = {session: get_read_in(source.model, session) for session in channels.origins}

    def compute_scales(session: int) -> Tensor:
        origin = channels.origins[session]
        mean, inverse_scale = (
            reindex_channels(v[session], origin) for v in (before.mean, before.inverse_scale)
        )
        moments = Moments(mean, inverse_scale**-2), Moments(now.mean[0], now.inverse_scale[0] ** -2)
        scales = compute_channel_scales(*moments, now.counts, model.layout.bin_s)
        scales = (scales * inverse_scale / now.inverse_scale[0]).where(is_live & (inverse_scale > 0), 0)
        # The remaining channels make up for the lost ones, as they do for hidden ones in training.
        power = before.mean[session] * before.inverse_scale[session] ** 2 if now.counts else 1.0
        power = power * read_ins[session][0].any(1)
        gain = power.sum() / reindex_channels(power, origin)[is_live].sum()
        return scales * gain.clamp(max=MAX_GAIN).nan_to_num(1)

    weight = channels.average(lambda session: read_ins[session][0].T, compute_scales).T
    return weight, torch.stack([bias for _, bias in read_ins.values()]).mean(0)


def copy_noise_parameters(model: Any, source: Source, channels: ChannelMap) -> None:
    """Give each matched channel of `model` the source's parameters of the likelihood."""
    for name, values in model.likelihood.named_parameters():
        if name != "log_event_size":  # that one is in the recording's own units
            inherited = channels.average(source.model.likelihood.get_parameter(name).__getitem__)
            values[0] = inherited.where(channels.is_matched, values[0])


def copy_read_out(model: Any, source: Source, channels: ChannelMap) -> None:
    """Give each matched channel the source's read-out, shifted by the change in its mean.

    The read-out's bias must hold the signal of each channel's mean.
    """
    earlier, read_out = source.model, model.get_session_layers()[1]
    layer, sessions = earlier.get_session_layers()[1], torch.arange(len(earlier.layout.sessions))
    offsets = layer.bias - earlier.likelihood.link(earlier.normalizer.mean[:, None], sessions)[:, 0]
    is_kept = channels.is_matched & (model.normalizer.inverse_scale[0] > 0)
    is_live = earlier.normalizer.inverse_scale > 0
    read_out.weight.copy_(
        channels.average(lambda session: layer.weight[session] * is_live[session]) * is_kept
    )
    read_out.bias.add_(
        channels.average(lambda session: offsets[session].where(is_live[session], 0)) * is_kept
    )
