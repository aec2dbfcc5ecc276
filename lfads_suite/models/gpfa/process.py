"""Exact inference for independent Gaussian processes with squared-exponential kernels.

A latent's kernel is (1 - WHITE) exp(-lag² / 2 timescale²) + WHITE at lag zero. Its smooth part is a sum of
sines and cosines with independent weights, and only those above `NEGLIGIBLE` are kept. The posterior is
solved for the weights, of which a latent has about 2 bins / timescale, however narrow the bins are.
The white part is folded into each bin's evidence. Times are in bins.
"""

import math
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

WHITE = 1e-3  # as in Yu et al. (2009)
NEGLIGIBLE = 1e-8  # variance of a frequency, where the white part gives each `WHITE`
PERIOD_MARGIN = 6.5  # timescales between a trial's end and the start of its periodic copy
JITTER = 1e-10  # gives the precision of a missing bin a Cholesky factor


def _compute_fourier_features(timescale: float, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Features [time, weight] whose products give the smooth kernel, and d log variance / d log timescale."""
    period = bins + math.ceil(PERIOD_MARGIN * timescale)
    frequency = 2 * np.pi * np.arange(period // 2 + 1) / period
    # Sampling in bins folds the spectrum's tails back; these three copies hold them all.
    squares = ((frequency[:, None] + 2 * np.pi * np.arange(-3, 4)) * timescale) ** 2
    copies = (1 - WHITE) * math.sqrt(2 * math.pi) * timescale * np.exp(-squares / 2)
    variance = copies.sum(1)
    count = np.count_nonzero(variance > NEGLIGIBLE)
    slope = (copies * (1 - squares)).sum(1)[:count] / variance[:count]
    paired = 2 * np.arange(count) % period > 0  # the constant and the fastest wave have no sine
    amplitude = np.sqrt(variance[:count] * (1 + paired) / period)
    phase = np.arange(bins)[:, None] * frequency[:count]
    features = np.hstack([np.cos(phase) * amplitude, (np.sin(phase) * amplitude)[:, paired]])
    return features, np.append(slope, slope[paired])


def estimate_weight_count(timescales: Tensor, bins: int) -> int:
    """Return the approximate number of weights of a latent, which is at most `bins`."""
    periods = bins + PERIOD_MARGIN * timescales
    return min(bins, math.ceil((2 * periods / timescales.clamp(min=2)).mean()))


class Prior:
    """The smooth parts of the latents over so many bins, as features times standard normal weights."""

    def __init__(self, timescales: Tensor, bins: int):
        features, slopes = zip(
            *(_compute_fourier_features(timescale, bins) for timescale in timescales.tolist()), strict=True
        )
        sizes, device = [len(slope) for slope in slopes], timescales.device
        self.size = sum(sizes)
        self.slices = [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]))]  # each latent's weights
        self.features = torch.from_numpy(np.hstack(features)).to(device)  # [time, weight]
        self.latent_index = torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)).to(device)  # [weight]
        self.members = torch.nn.functional.one_hot(self.latent_index).double()  # [weight, latent]
        self.slopes = self.members * torch.from_numpy(np.concatenate(slopes)).to(device)[:, None]

    def compute_paths(self, weights: Tensor, times: Tensor | slice = slice(None)) -> Tensor:
        """[..., weight] -> [..., time, latent]."""
        features = self.features[times]
        return torch.stack([weights[..., columns] @ features[:, columns].T for columns in self.slices], -1)

    def project(self, series: Tensor) -> Tensor:
        """The transpose of `compute_paths`."""
        by_latent = zip(series.movedim(-1, 0).contiguous(), self.slices, strict=True)
        return torch.cat([part @ self.features[:, columns] for part, columns in by_latent], -1)

    def compute_weight_precision(self, precision: Tensor) -> Tensor:
        """The lower triangle of what each bin's precision [group, time, latent, latent] gives the weights."""
        total = precision.new_zeros(len(precision), self.size, self.size)
        for latent, columns in enumerate(self.slices):
            weighted = precision[:, :, latent].index_select(-1, self.latent_index[: columns.stop])
            weighted *= self.features[:, : columns.stop]
            total[:, columns, : columns.stop] = self.features[:, columns].T @ weighted
        return total

    def compute_bin_covariances(self, covariance: Tensor) -> Tensor:
        """[group, weight, weight] -> [group, time, latent, latent]."""
        latents = len(self.slices)
        total = covariance.new_empty(len(covariance), len(self.features), latents, latents)
        for latent, columns in enumerate(self.slices):
            row = self.features[:, columns] @ covariance[:, columns, : columns.stop]
            row = row.mul_(self.features[:, : columns.stop]) @ self.members[: columns.stop, : latent + 1]
            total[:, :, latent, : latent + 1] = total[:, :, : latent + 1, latent] = row
        return total


class Tail(NamedTuple):
    """What shorter trials lack. Leaving out a bin and all later ones adds the outer products of their
    rows to the weights' covariance, so one factorisation serves every length."""

    times: Tensor  # [row]: the bin of each row, from the last bin back
    rows: Tensor  # [group, row, weight]
    log_shrinkage: Tensor  # [group, row]: each row's term of `Posterior.log_shrinkage`


class Uncertainty(NamedTuple):
    covariances: Tensor  # [group, time, latent, latent]: the mean over the members that have the bin
    gradient: Tensor  # [latent]: the part of d log-likelihood / d log timescale that is free of the data
    fisher: Tensor  # [latent, latent]: the information about the log timescales


class Posterior:
    """For groups of trials (see `MaskGroups`), all that depends on their gaps but not on their values."""

    def __init__(self, prior: Prior, precision: Tensor, shortest: int):
        """`precision` [group, time, latent, latent] is the evidence's. No member ends before `shortest`."""
        self.prior, self.times = prior, torch.arange(precision.shape[1], device=precision.device)
        white = torch.linalg.cholesky(_make_identity(precision) + WHITE * precision)
        # The fraction of the evidence that remains after the white part is marginalised.
        self.retention = torch.cholesky_inverse(white)
        precision = self.retention @ precision
        weight_precision = prior.compute_weight_precision(precision)
        weight_precision.diagonal(dim1=1, dim2=2).add_(1)
        self.root = torch.linalg.cholesky(weight_precision)
        # [group]: log det(prior covariance / posterior covariance)
        self.log_shrinkage = _compute_log_pivots(self.root).sum(1) + _compute_log_pivots(white).sum((1, 2))
        later = self.times[shortest:].flip(0)
        self.tail = self._compute_tail(later, precision[:, later], white[:, later]) if len(later) else None

    @cached_property
    def covariance(self) -> Tensor:
        """[group, weight, weight], for the longest trial."""
        return torch.cholesky_inverse(self.root).mT

    def _compute_tail(self, times: Tensor, precision: Tensor, white: Tensor) -> Tail:
        """Return the `Tail` by Woodbury's identity. A Cholesky factor's leading block is independent of the rest."""
        roots = torch.linalg.cholesky(precision + JITTER * _make_identity(precision))

        def whiten_weights(weights: Tensor) -> Tensor:
            return _multiply_per_bin(self.prior.compute_paths(weights, times), roots).flatten(2)

        cross = whiten_weights(self.covariance).mT
        remaining = whiten_weights(cross).neg_()
        remaining.diagonal(dim1=1, dim2=2).add_(1)
        root = torch.linalg.cholesky(remaining)
        return Tail(
            times.repeat_interleave(precision.shape[-1]),
            torch.linalg.solve_triangular(root, cross, upper=False),
            _compute_log_pivots(white).flatten(1) - _compute_log_pivots(root),
        )

    def compute_means(self, information: Tensor, ends: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For information [group, member, time, latent]: the latents' posterior means and, in total, the
        log-likelihood without its log scale and the data's part of the gradient [latent]."""
        passed = _multiply_per_bin(information, self.retention)
        projected = self.prior.project(passed)
        weights = torch.cholesky_solve(projected.mT, self.root).mT.contiguous()
        log_shrinkage = ends.shape[1] * self.log_shrinkage.sum()
        if (tail := self.tail) is not None:
            lacking = tail.times >= ends[..., None]
            weights += (projected @ tail.rows.mT * lacking) @ tail.rows
            log_shrinkage -= (tail.log_shrinkage * lacking.sum(1)).sum()
        smooth = self.prior.compute_paths(weights)
        means = _multiply_per_bin(smooth, self.retention).add(passed, alpha=WHITE)
        if tail is not None:
            means = means.where((self.times < ends[..., None])[..., None], smooth)
        fit = (weights * projected).sum() + WHITE * (information * passed).sum()
        return means, (fit - log_shrinkage) / 2, weights.square().sum((0, 1)) @ self.prior.slopes / 2

    @cached_property
    def _longest(self) -> Uncertainty:
        """Of the smooth parts, for each group's longest trial."""
        slopes, explained = self.prior.slopes, _make_identity(self.covariance) - self.covariance
        gradient = -explained.diagonal(dim1=1, dim2=2).sum(0) @ slopes / 2
        fisher = slopes.T @ explained.square_().sum(0) @ slopes / 2
        return Uncertainty(self.prior.compute_bin_covariances(self.covariance), gradient, fisher)

    def compute_uncertainty(self, ends: Tensor) -> Uncertainty:
        """The gradient and the information are totals over all members."""
        smooth, gradient, fisher = self._longest
        members = ends.shape[1]
        gradient, fisher = members * gradient, members * fisher
        if (tail := self.tail) is not None:
            member_counts = (self.times < ends[..., None]).sum(1).double()  # [group, time]: members
            lacking = members - member_counts[:, tail.times]
            gradient = gradient + (lacking[:, None] @ tail.rows.square()).sum((0, 1)) @ self.prior.slopes / 2
            fisher = fisher * member_counts.mean() / members  # approximate, since it only scales a step
            # [group, time, row]: of the members that have the bin, the fraction that lacks the row
            fractions = (
                1 - member_counts[:, None, tail.times] / member_counts[..., None].clamp(min=1)
            ).clamp(min=0)
            paths = self.prior.compute_paths(tail.rows).transpose(1, 2)
            smooth = smooth + (paths * fractions[..., None]).mT @ paths
        return Uncertainty(
            self.retention @ smooth @ self.retention + WHITE * self.retention, gradient, fisher
        )


def _make_identity(reference_tensor: Tensor) -> Tensor:
    return torch.eye(reference_tensor.shape[-1], dtype=reference_tensor.dtype, device=reference_tensor.device)


def _compute_log_pivots(root: Tensor) -> Tensor:
    """Return the terms of the log-determinant of the matrix whose Cholesky factor is `root`."""
    return 2 * root.diagonal(dim1=-2, dim2=-1).log()


def _multiply_per_bin(vectors: Tensor, matrices: Tensor) -> Tensor:
    """[group, any, time, latent] times [group, time, latent, latent]."""
    return (vectors.transpose(1, 2) @ matrices).transpose(1, 2)
