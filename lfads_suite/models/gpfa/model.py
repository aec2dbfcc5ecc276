"""GPFA's EM steps and inference. Trials longer than a segment are solved in windows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.data.lazy import check_fits_in_memory
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.estimators.factor_analysis import MIN_NOISE_FRACTION
from lfads_suite.inference.posterior import add_gaussian_variances
from lfads_suite.inference.results import Mode, Prediction
from lfads_suite.models.classical import linear
from lfads_suite.models.classical.base import GaussianSettings, HeldoutRegressionData
from lfads_suite.models.classical.temporal import POSITIVE, TemporalModel, TemporalSettings
from lfads_suite.models.gpfa.mask_groups import MaskGroups, group_trials_by_mask
from lfads_suite.models.gpfa.process import Posterior, Prior, estimate_weight_count

MIN_TIMESCALE = 0.3  # bins; a shorter timescale is white noise too
MAX_TIMESCALE = 20.0  # trial lengths; a longer one is a constant too
MAX_LOG_STEP = 0.3  # of a timescale in one epoch
SEGMENT_S, SEGMENT_BINS = 2.0, (50, 200)  # the automatic segment, and its bounds
BATCHED_VALUES = 2**22  # in the matrices of the trials with different gaps that are solved at once
CACHED_POSTERIORS = 2  # of several trials each: the next chunk of trials usually has the same gaps


class GpfaSettings(GaussianSettings, TemporalSettings):
    segment_bins: Annotated[int, Field(ge=4)] | Literal["auto"]


@dataclass
class Sums:
    read_out: linear.ReadOutSums
    sample: HeldoutRegressionData
    total: Tensor
    gradient: Tensor  # [latent]: of the log-likelihood in the log timescales
    fisher: Tensor  # [latent, latent]


class Gpfa(TemporalModel):
    name = "gpfa"
    settings_class = GpfaSettings
    noise: Tensor  # [held-in channel] variances
    timescales: Tensor  # [latent], in bins
    orthonormalizer: Tensor  # [latent, factor]

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        super().__init__(layout, settings)
        self.add_fitted("noise", POSITIVE, self.channels.count)
        self.add_fitted("timescales", POSITIVE, self.n_factors)
        self.add_zeros("orthonormalizer", self.n_factors, self.n_factors)
        self.segment_bins = self.settings.segment_bins
        if self.segment_bins == "auto":
            self.segment_bins = int(np.clip(round(SEGMENT_S / self.layout.bin_s), *SEGMENT_BINS))
        self._posterior_cache: dict[tuple, Posterior] = {}

    @property
    def timescales_s(self) -> np.ndarray:
        return self.timescales.cpu().numpy() * self.layout.bin_s

    def initialize_prior(
        self, timescale: float, noise: Tensor, paths: Iterator[tuple[Batch, Tensor]]
    ) -> None:
        self.noise.copy_(noise)
        self.timescales.fill_(timescale)
        weights = self.n_factors * min(self.layout.bins, self.segment_bins)  # at worst
        hint = "Lower model.factor_dim or model.segment_bins."
        check_fits_in_memory("The posterior of one trial", 4 * 8 * weights**2, hint)

    def run_e_step(self, data: RecordingDataModule) -> Sums:
        self.orthonormalizer = linear.compute_orthonormalizer(self.loading)
        zeros, latents = self.loading.new_zeros, self.n_factors
        sums = Sums(
            linear.ReadOutSums(self.loading, self.channels.variance, self.channels.alive),
            HeldoutRegressionData(self, data),
            zeros(()),
            zeros(latents),
            zeros(latents, latents),
        )
        for batch, values, shown in self.get_training_chunks(data):
            trials, bins, _ = values.shape
            length = min(bins, self.segment_bins)
            means = self._compute_means(values, shown, batch.lengths, length, length, sums)
            means = means.reshape(trials, -1, latents)[:, :bins]
            sums.sample.add(batch, means @ self.orthonormalizer)
        sums.total += sums.read_out.compute_log_scale(self.offset, self.noise)
        return sums

    def run_m_step(self, sums: Sums) -> None:
        """Update the read-out by EM, and the timescales by Fisher scoring, because EM converges slowly for them."""
        self.loading, self.offset, self.noise = sums.read_out.solve()
        damping = torch.diag(sums.gradient.abs() / MAX_LOG_STEP + 1e-6)
        step = torch.linalg.solve(sums.fisher + damping, sums.gradient).clamp(-MAX_LOG_STEP, MAX_LOG_STEP)
        self.timescales = self.timescales * step.exp()
        self.constrain_parameters()

    def constrain_parameters(self) -> None:
        self.timescales = self.timescales.clamp(MIN_TIMESCALE, MAX_TIMESCALE * self.shown_bins)
        self.noise = self.noise.maximum(MIN_NOISE_FRACTION * self.channels.variance)

    def iterate_proposals(self, sums: Sums) -> Iterator[None]:
        """Add two smaller updates. The last keeps the timescales unchanged, so that the likelihood cannot fall."""
        before = self.timescales
        yield from super().iterate_proposals(sums)
        self.streak.zero_()
        self.timescales = before.lerp(self.timescales, 0.25)
        yield
        self.timescales = before
        yield

    def predict(self, batch: Batch, mode: Mode, horizon: int) -> Prediction:
        (values, shown), needs_variances = self.channels(batch), bool(batch.needs_variances)
        if values.shape[1] <= self.segment_bins:
            moments = self._compute_means(
                values, shown, batch.lengths, values.shape[1], 1, None, needs_variances
            )
        else:
            moments = self._blend_windows(values, shown, batch.lengths, needs_variances)
        latents, flattened = moments.tensor_split([self.n_factors], -1)
        covariances = flattened.unflatten(-1, (self.n_factors, -1)) if needs_variances else None
        return add_gaussian_variances(self._read_out(latents), self._read_out, latents, covariances)

    def _read_out(self, latents: Tensor) -> Prediction:
        rates = self.channels.compute_rates(latents @ self.loading.T + self.offset)
        return self.make_prediction(latents @ self.orthonormalizer, rates, latents=latents)

    def _blend_windows(self, values: Tensor, shown: Tensor, lengths: Tensor, needs_variances: bool) -> Tensor:
        """Return posterior means from half-overlapping windows; a trial uses as many as its own length needs."""
        (trials, bins, _), window = values.shape, self.segment_bins
        stride = window // 2
        means = self._compute_means(values, shown, lengths, window, stride, None, needs_variances)
        means = linear.append_ones(means).unflatten(0, (trials, -1))  # the ones will sum the tapers
        times = torch.arange(window, device=self.device)
        starts = stride * torch.arange(means.shape[1], device=self.device)
        needed = (starts == 0) | (starts - stride + window < lengths[:, None])
        means *= needed[..., None, None] * torch.sin(torch.pi * (times[:, None] + 0.5) / window).square()
        total = means.new_zeros(trials, (means.shape[1] - 1) * stride + window, means.shape[-1])
        total = total.index_add_(1, (starts[:, None] + times).flatten(), means.flatten(1, 2))[:, :bins]
        return total[..., :-1] / total[..., -1:].clamp(min=1e-30)

    def _compute_means(
        self,
        values: Tensor,
        shown: Tensor,
        lengths: Tensor,
        window: int,
        stride: int,
        sums: Sums | None = None,
        needs_variances: bool = False,
    ) -> Tensor:
        """The posterior means [trial * window, time, latent] of each window by itself. Adds to `sums` if given.

        With `needs_variances`, each bin's flattened covariance follows its mean.
        """
        values, shown = (_split_windows(part, window, stride) for part in (values, shown))
        remaining_bins = lengths.cpu().numpy()[:, None] - stride * np.arange(len(values) // len(lengths))
        information = linear.compute_information(values, shown, self.loading, self.offset, self.noise)
        means, weights = torch.zeros_like(information), estimate_weight_count(self.timescales, window)
        covariances = means.new_zeros(*means.shape[:2], needs_variances * self.n_factors**2)
        # While a group's tail has no more bins than a latent has weights, it costs about one factorisation.
        max_length_difference = weights
        max_group_count = max(1, BATCHED_VALUES // (self.n_factors**2 * weights * window))
        for groups in group_trials_by_mask(
            shown.cpu().numpy(),
            remaining_bins.ravel().clip(0, window),
            max_length_difference,
            max_group_count,
        ):
            posterior = self._get_posterior(groups, shown)
            trials, ends = (torch.from_numpy(part).to(self.device) for part in groups[:2])
            indices = trials.flatten(), slice(groups.bins)
            part, fit, gradient = posterior.compute_means(
                information[indices].unflatten(0, trials.shape), ends
            )
            means[indices] = part = part.flatten(0, 1)
            if sums is None and not needs_variances:
                continue
            uncertainty = posterior.compute_uncertainty(ends)
            group = torch.arange(len(trials), device=self.device).repeat_interleave(trials.shape[1])
            if sums is None:
                covariances[indices] = uncertainty.covariances[group].flatten(2)
            else:
                sums.read_out.add_uncertainty(shown[indices], uncertainty.covariances, group)
                sums.total += fit
                sums.gradient += gradient + uncertainty.gradient
                sums.fisher += uncertainty.fisher
        if sums is not None:
            sums.read_out.add_means(values, shown, means)
        return torch.cat([means, covariances], -1) if needs_variances else means

    def _get_posterior(self, groups: MaskGroups, shown: Tensor) -> Posterior:
        gaps, shortest = shown[groups.trials[:, 0], : groups.bins], groups.ends.min()
        contents = (
            part.cpu().numpy().tobytes() for part in (gaps, self.loading, self.noise, self.timescales)
        )
        key = (*contents, gaps.shape, shortest, self.device)
        posterior = self._posterior_cache.pop(key, None) or Posterior(
            Prior(self.timescales, groups.bins),
            linear.compute_precision(self.loading, self.noise, gaps),
            shortest,
        )
        if groups.trials.shape[1] > 1:
            self._posterior_cache = dict(
                [*self._posterior_cache.items(), (key, posterior)][-CACHED_POSTERIORS:]
            )
        return posterior


def _split_windows(series: Tensor, length: int, stride: int) -> Tensor:
    """[trial, time, n] -> [trial * window, length, n], padded with zeros."""
    if series.shape[1] == length:
        return series
    padded = torch.nn.functional.pad(series, (0, 0, 0, -(series.shape[1] - length) % stride))
    return padded.unfold(1, length, stride).mT.flatten(0, 1)
