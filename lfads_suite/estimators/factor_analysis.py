"""Factor analysis and probabilistic PCA: values = loading @ latents + noise, with standard normal latents."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

MIN_NOISE_FRACTION = 0.01  # of a channel's variance, so that a duplicated channel cannot dominate a latent
MAX_ITERATIONS = 1000
TOLERANCE = 1e-5  # on the change of the noise, in units of each channel's variance
# `summarize_bins` keeps the bins themselves only within these three limits.
MIN_ROW_CHANNELS, MAX_ROWS_PER_CHANNEL, MIN_COVERAGE = 513, 32, 0.9
ROW_ITERATIONS = 50  # of EM on those bins
POWER_ITERATIONS, EXTRA_AXES = 12, 16  # for their principal axes

Chunks = Iterable[tuple[Tensor, Tensor]]  # centred values and their weights, both [..., channel]


class SecondMoments(NamedTuple):
    """A covariance in one of two forms; the other field is None."""

    covariance: Tensor | None  # [channel, channel]
    rows: Tensor | None  # [bin, channel] float32: the covariance is rows.T @ rows / len(rows)


def outer(left: Tensor, right: Tensor) -> Tensor:
    """Return the outer product of the last axes of `left` and `right`, summed over all leading axes."""
    return left.flatten(0, -2).T @ right.flatten(0, -2)


def compute_covariance(chunks: Chunks) -> Tensor:
    """Return the covariance of each pair of channels, over the bins that have both."""
    products, counts = 0, 0
    for values, weights in chunks:
        weighted = values * weights
        products, counts = products + outer(weighted, weighted), counts + outer(weights, weights)  # type: ignore[assignment]
    return products / torch.as_tensor(counts).clamp(min=1e-12)


def summarize_bins(chunks: Chunks) -> SecondMoments:
    """Return the bins themselves if there are many channels, since fitting them is linear in the channel count.

    The covariance is returned if it costs less, or if a channel lacks so many bins that pairs need their own counts.
    """
    chunks, bin_count = iter(chunks), 0
    stored_chunks: list[tuple[Tensor, Tensor]] = []
    for values, weights in chunks:
        channel_count, bin_count = values.shape[-1], bin_count + values.shape[:-1].numel()
        if channel_count < MIN_ROW_CHANNELS or bin_count > MAX_ROWS_PER_CHANNEL * channel_count:
            earlier = ((v.double(), w.double()) for v, w in stored_chunks)
            return SecondMoments(compute_covariance(chain(earlier, [(values, weights)], chunks)), None)
        stored_chunks.append(
            (values.flatten(0, -2).to(torch.float32, copy=True), weights.flatten(0, -2).float())
        )
    counts = torch.stack([weights.square().sum(0).expand(channel_count) for _, weights in stored_chunks]).sum(
        0
    )
    if ((counts > 0) & (counts < MIN_COVERAGE * counts.max())).any():
        return SecondMoments(compute_covariance((v.double(), w.double()) for v, w in stored_chunks), None)
    rows = torch.cat([values.mul_(weights) for values, weights in stored_chunks])
    return SecondMoments(None, rows.mul_((len(rows) / counts.clamp(min=1e-12)).sqrt()))


def compute_posterior(loading: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gain [channel, latent] from a complete bin to the latents' mean, and their covariance."""
    weighted = loading / noise[:, None]
    covariance = torch.linalg.inv(torch.eye(loading.shape[1]).to(loading) + loading.T @ weighted)
    return weighted @ covariance, covariance


def fix_signs(axes: Tensor) -> Tensor:
    """Return `axes` with the largest entry of each column positive, which is the same for every library."""
    return axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()


def fit_probabilistic_pca(moments: SecondMoments, latent_count: int) -> tuple[Tensor, Tensor]:
    """Return the loading [channel, latent] and the one noise variance."""
    if (rows := moments.rows) is None:
        variances, axes = torch.linalg.eigh(moments.covariance)
        return _fit_principal_axes(variances, axes, latent_count)
    axes = _find_leading_axes(rows, min(latent_count + EXTRA_AXES, rows.shape[1]), POWER_ITERATIONS)
    scores = (rows @ axes).double()
    variances, rotation = torch.linalg.eigh(scores.T @ scores / len(rows))
    # Only the mean of the other variances matters.
    other_count, total = rows.shape[1] - len(variances), rows.norm(dim=1).double().square().mean()
    others = ((total - variances.sum()) / max(other_count, 1)).expand(other_count)
    return _fit_principal_axes(torch.cat([others, variances]), axes.double() @ rotation, latent_count)


def _fit_principal_axes(variances: Tensor, axes: Tensor, latent_count: int) -> tuple[Tensor, Tensor]:
    """Return `fit_probabilistic_pca` from all of the eigenvalues and the leading eigenvectors, in ascending order."""
    variances = variances.flip(0).clamp(min=1e-12 * variances[-1].item() or 1.0)
    noise = variances[latent_count:].mean() if latent_count < len(variances) else 1e-3 * variances[-1]
    noise = noise.minimum(0.99 * variances[latent_count - 1])
    return fix_signs(axes[:, -latent_count:].flip(1)) * (variances[:latent_count] - noise).sqrt(), noise


def _find_leading_axes(rows: Tensor, axis_count: int, iteration_count: int) -> Tensor:
    """Return an orthonormal basis [channel, axis] near the leading principal axes, by subspace iteration."""
    axes = torch.randn(rows.shape[1], axis_count, generator=torch.Generator().manual_seed(0)).to(rows)
    for _ in range(iteration_count):
        axes = torch.linalg.qr(_multiply_covariance(rows, axes)).Q
    return axes


def _multiply_covariance(rows: Tensor, matrix: Tensor) -> Tensor:
    return ((rows @ matrix.to(rows)).T @ rows).T.to(matrix) / len(rows)


def fit_factor_analysis(moments: SecondMoments, latent_count: int) -> tuple[Tensor, Tensor]:
    """Return the loading [channel, latent] and the noise variances [channel]. It overwrites `moments.rows`."""
    covariance, rows = moments
    diagonal = covariance.diagonal() if rows is None else rows.norm(dim=0).double().square() / len(rows)  # type: ignore[union-attr]
    is_nonconstant = diagonal > 0
    scale = diagonal.where(is_nonconstant, diagonal.max().item() or 1.0).sqrt()
    if rows is None:
        assert covariance is not None
        variances, axes = torch.linalg.eigh(covariance / scale / scale[:, None])
        correlation = axes * variances.clamp(min=0) @ axes.T  # gaps can make the pairwise estimate indefinite
        loading, noise = _run_em(
            lambda gain: (gain.T @ correlation).T,  # twice as fast as correlation @ gain
            correlation.diagonal().where(is_nonconstant, 1.0),
            _fit_principal_axes(variances, axes, latent_count)[0],
            MAX_ITERATIONS,
        )
    else:
        start = fit_probabilistic_pca(SecondMoments(None, rows.div_(scale.float())), latent_count)[0]
        loading, noise = _run_em(
            partial(_multiply_covariance, rows), torch.ones_like(scale), start, ROW_ITERATIONS
        )
    rotation = torch.linalg.eigh(loading.T @ (loading / noise[:, None])).eigenvectors.flip(-1)
    return fix_signs(loading @ rotation) * (scale * is_nonconstant)[:, None], noise * scale.square()


def fit_factor_analysis_to_rows(
    rows: Tensor, latent_count: int, iteration_count: int
) -> tuple[Tensor, Tensor]:
    """Return the loading and the noise variances for `rows` [bin, channel], in time linear in the channels.

    EM starts from approximate principal axes, and takes at most `iteration_count` steps.
    """
    rows = rows - rows.mean(0)
    scale = rows.square().mean(0).sqrt()
    is_nonconstant = scale > 0
    scale = scale.where(is_nonconstant, 1.0)
    rows /= scale
    multiply, axes = partial(_multiply_covariance, rows), _find_leading_axes(rows, latent_count, 4)
    axes = torch.nn.functional.pad(axes, (0, latent_count - axes.shape[1]))
    # Half of each axis's variance leaves every channel some noise to start from.
    loading = axes * ((axes * multiply(axes)).sum(0).clamp(min=0) / 2).sqrt()
    loading, noise = _run_em(multiply, torch.ones_like(scale), loading, iteration_count)
    return loading * (scale * is_nonconstant)[:, None], noise * scale.square()


def _run_em(
    multiply: Callable[[Tensor], Tensor], variances: Tensor, loading: Tensor, max_iterations: int
) -> tuple[Tensor, Tensor]:
    """Refine `loading`. `multiply` applies a correlation matrix whose diagonal is `variances`."""
    noise = (variances - loading.square().sum(1)).clamp(min=MIN_NOISE_FRACTION)
    for iteration in range(max_iterations):
        gain, uncertainty = compute_posterior(loading, noise)
        cross = multiply(gain)
        # Whitening the latents' own covariance (parameter expansion) saves most of plain EM's iterations.
        root = torch.linalg.cholesky(uncertainty + gain.T @ cross)
        loading = torch.linalg.solve_triangular(root.T, cross, upper=True, left=False)
        previous, noise = noise, (variances - loading.square().sum(1)).clamp(min=MIN_NOISE_FRACTION)
        if iteration % 10 == 0 and (noise - previous).abs().max() < TOLERANCE:
            break
    return loading, noise
