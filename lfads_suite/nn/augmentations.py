"""Random hiding and shifting of activity. Rates are device scalars, so they can change under graph replay."""

import torch
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.ops.masks import keep_mask


def coordinated_dropout(
    batch: Batch, entry_rate: Tensor, channel_rate: Tensor, alike: bool = False
) -> tuple[Tensor, Tensor]:
    """Hide random entries, and random channels of each trial, and learn only from what was not seen.

    Returns the mask of visible entries and each entry's weight in the likelihood, which both broadcast to
    [trial, time, channel]. The weights average to `batch.observed`, so the loss keeps the likelihood's scale
    whatever the rates. With `alike`, one draw serves all the trials; the expected loss is the same.
    """
    trials, bins, channels = batch.neural.shape
    draws = 1 if alike else trials
    mask = keep_mask((draws, bins, channels), entry_rate).mul_(keep_mask((draws, 1, channels), channel_rate))
    visible = batch.tie_duplicate_channels(mask) * batch.shown
    rate = 1 - (1 - entry_rate) * (1 - channel_rate)
    boost = torch.where(rate > 0, 1 / rate, 0)
    unless_visible = torch.addcmul(batch.observed, batch.shown, (boost - 1).clamp(min=0))
    return visible, batch.tie_duplicate_weights(torch.addcmul(unless_visible, visible, -boost))


def jittered(batch: Batch, spread_bins: Tensor) -> Batch:
    """Shift each channel in time by its own Gaussian draw, mirrored at the ends of the batch.

    With few trials a network can learn each spike's bin by heart. After this it can learn only the rates.
    """
    _, bins, channels = batch.neural.shape
    shift = batch.tie_duplicate_channels(
        (torch.randn(channels, device=spread_bins.device) * spread_bins).round().long()
    )
    source = (torch.arange(bins, device=shift.device)[:, None] + shift).abs()
    source = torch.minimum(source, 2 * (bins - 1) - source).clamp(min=0).expand_as(batch.neural)
    neural = batch.neural.gather(1, source)
    if batch.observed.numel() == 1:
        return batch._replace(neural=neural)
    observed = batch.observed.gather(1, source) * batch.observed
    return batch._replace(neural=neural * observed, observed=observed, shown=batch.shown * observed)
