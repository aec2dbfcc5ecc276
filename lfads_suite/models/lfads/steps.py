"""Conversions between bins and the network's steps, when one step spans `step_bins` bins.

Step j covers the bins from j * step_bins on, and its state belongs to the last of them. No bin therefore depends
on a later step, and a trial's outputs do not depend on its padding.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad


def count_steps(bin_count: int, step_bins: int) -> int:
    return -(-bin_count // step_bins)


def pool_bins(values: Tensor, lengths: Tensor, step_bins: int) -> tuple[Tensor, Tensor]:
    """Return `values` [trial, bin, width] as [trial, step, width], and `lengths` [trial] in steps.

    Bins past a trial's length count as zero. Independent noise keeps its variance.
    """
    is_within = torch.arange(values.shape[1], device=lengths.device) < lengths[:, None]
    weighted = pad(values * (is_within * step_bins**-0.5)[..., None], (0, 0, 0, -values.shape[1] % step_bins))
    return weighted.unflatten(1, (-1, step_bins)).sum(2), is_within[:, ::step_bins].sum(1)


def interpolate_steps(initial: Tensor, values: Tensor, step_bins: int, bin_count: int) -> Tensor:
    """Return [trial, bin_count, width], linear between `initial` [trial, width] and `values` [trial, step, width]."""
    previous = torch.cat([initial[:, None].to(values.dtype), values[:, :-1]], 1)
    fractions = torch.arange(1, step_bins + 1, dtype=values.dtype, device=values.device)[:, None] / step_bins
    return torch.addcmul(previous[:, :, None], (values - previous)[:, :, None], fractions).flatten(1, 2)[
        :, :bin_count
    ]


def repeat_steps(values: Tensor, step_bins: int, bin_count: int) -> Tensor:
    """Return `values` [trial, step, width] as [trial, bin_count, width], constant within each step."""
    return values[:, :, None].expand(-1, -1, step_bins, -1).flatten(1, 2)[:, :bin_count]
