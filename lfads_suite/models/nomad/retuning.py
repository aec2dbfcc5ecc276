"""Starting weights by regression: measure each channel's tuning, then read the channels in by that tuning.

Loadings are [whitened factor, normalised channel]. A channel's tuning is measured where it was hidden from the
encoders, so its own noise cannot confirm what day 0 believed of it.
"""

from typing import Any

import torch
from torch import Tensor

from lfads_suite.models.nomad.layers import compute_whitening

WEAK_FRACTION = 0.02  # directions with less than this fraction of the largest information are not corrected
NOISE_MARGIN = 2.0  # so are those that do not rise this far above the loadings' sampling noise
STIFFNESS = 0.1  # resistance to rotating, as a fraction of the pull of every channel at once
SIMILARITY_POWER = 16  # a channel that is 17 degrees off counts half


def compute_loadings(statistics: dict[str, Any], day_zero: dict[str, Any]) -> Tensor:
    return (
        compute_whitening(statistics["factors"]["covariance"], day_zero["factors"]["covariance"])
        @ statistics["tuning"]
    )


def estimate_sampling_noise(statistics: dict[str, Any]) -> Tensor:
    """[channel]: the variance of each entry of `compute_loadings`."""
    return statistics["variance"] / statistics["bins"]


def compute_explained_variance(statistics: dict[str, Any]) -> float:
    """Return the variance of the hidden channels that a linear regression on the factors explains."""
    return float(compute_loadings(statistics, statistics).square().sum())


def estimate_change(now: Tensor, before: Tensor, statistics: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the fraction [channel] of `before` that is retained in `now`, and the remainder without its noise."""
    noise = estimate_sampling_noise(statistics)
    fraction = estimate_retained_fraction(now, before, noise)
    return fraction, shrink_loading_change(now - fraction * before, noise, before)


def align_loadings_procrustes(now: Tensor, before: Tensor) -> Tensor:
    """`now`, rotated so that the channels that nearly match `before` match it best.

    Where the dynamics look the same after a rotation, as in reaches around a circle, nothing else undoes the
    rotation that changed channels cause. With few close matches it leaves the loadings as they are.
    """
    stiffness = STIFFNESS * torch.linalg.matrix_norm(before, 2) ** 2 + 1e-12
    for _ in range(3):
        similarity = torch.cosine_similarity(now, before, dim=0).clamp(min=0) ** SIMILARITY_POWER
        left, _, right = torch.linalg.svd((before * similarity) @ now.T + stiffness * torch.eye(len(now)))
        now = left @ right @ now
    return now


def estimate_retained_fraction(now: Tensor, before: Tensor, noise: Tensor) -> Tensor:
    """[channel]: how much of its earlier tuning each channel keeps, leaning to all of it on weak evidence."""
    overlap, size = (now * before).sum(0) + noise, before.square().sum(0) + noise
    return (overlap / size.clamp(min=1e-12)).clamp(0, 1)


def read_in(
    now: Tensor, statistics: dict[str, Any], retained_weight: Tensor, response: Tensor, shown: Tensor
) -> Tensor:
    """Return [channel, width]: `retained_weight` plus the least noisy correction that restores day 0's `response`."""
    variance = statistics["variance"]
    precision = shown * (variance > 0) / (variance - now.square().sum(0)).clamp(min=0.1 * variance + 1e-12)
    information = (now * precision) @ now.T
    ridge = (
        NOISE_MARGIN * shown.sum() / statistics["bins"]
        + WEAK_FRACTION * torch.linalg.eigvalsh(information)[-1]
    )
    missing = response - (now * shown) @ retained_weight
    return retained_weight + (now * precision).T @ torch.linalg.solve(
        information + ridge * torch.eye(len(now)), missing
    )


def shrink_loading_change(change: Tensor, noise: Tensor, typical: Tensor) -> Tensor:
    """Each channel's `change` in loadings, without what sampling noise explains.

    The prior is shaped like the `typical` loadings and scaled to each channel's change.
    """
    variances, axes = torch.linalg.eigh(typical @ typical.T)
    fractions, along = (variances.clamp(min=0) / variances.sum().clamp(min=1e-12))[:, None], axes.T @ change
    size = (fractions * (along.square() - noise)).sum(0).clamp(min=0) / fractions.square().sum().clamp(
        min=1e-12
    )
    return axes @ (along * fractions * size / (fractions * size + noise).clamp(min=1e-12))
