"""Posterior samples of the factors in the causal modes, as deviations from the posterior's mean."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lfads_suite.models.lfads.network import Network

WINDOWS_PER_LENGTH = 5  # windows that end within one window's length; it sets the cost for each bin
CHUNK_BINS = 8192  # in one pass over windows


def sample_causal_deviations(
    network: Network,
    x: Tensor,
    external_inputs: Tensor | None,
    window_bins: int,
    horizon: int,
    noise: Sequence[tuple[Tensor, Tensor]],
) -> Tensor:
    """Return [sample, trial, time, factor], each bin's from the last window that ends `horizon` or more before it.

    `x` and `external_inputs` are the network's inputs. `noise` holds each sample's [ic] and [window_bins, input].
    """
    (trial_count, bin_count, _), stride = x.shape, -(-window_bins // WINDOWS_PER_LENGTH)
    times = torch.arange(bin_count, device=x.device)
    ends = times[::stride]
    noise = [(torch.zeros_like(noise[0][0]), torch.zeros_like(noise[0][1])), *noise]
    parts = []
    for index in torch.arange(trial_count * len(ends), device=x.device).split(
        max(1, CHUNK_BINS // window_bins)
    ):
        trial, end = index[:, None] // len(ends), ends[index % len(ends)]
        lengths = (end + 1).clamp(max=window_bins)
        bins = ((end + 1 - lengths)[:, None] + torch.arange(window_bins, device=x.device)).minimum(
            end[:, None]
        )
        inputs = None if external_inputs is None else external_inputs[trial, bins]
        encoded = network.encode(x[trial, bins], inputs, lengths)
        paths = (network.generate(encoded, ic, each.expand(len(index), -1, -1)).factors for ic, each in noise)
        last = torch.stack([path.take_along_dim(lengths[:, None, None] - 1, 1)[:, 0] for path in paths])
        parts.append(last[1:] - last[0])
    return torch.cat(parts, 1).unflatten(1, (trial_count, -1))[:, :, (times - horizon).clamp(min=0) // stride]
