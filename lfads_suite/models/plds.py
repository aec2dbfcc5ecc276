"""A linear dynamical system with Poisson counts (Macke et al. 2011), fitted by variational EM.

The posterior over a trial's states is the Gaussian that maximises the ELBO. It is found by Newton-like steps,
each a Kalman smoother on the likelihood's expansion log_rates the expected rates.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn.functional import pad

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.errors import UserError
from lfads_suite.estimators.factor_analysis import outer
from lfads_suite.inference.posterior import add_gaussian_variances
from lfads_suite.inference.results import Mode, Prediction
from lfads_suite.models.classical import linear
from lfads_suite.models.classical.base import HeldoutRegressionData
from lfads_suite.models.classical.state_space import JITTER, DynamicsSums, StateSpaceModel
from lfads_suite.models.classical.temporal import TemporalSettings
from lfads_suite.nn.likelihoods import LikelihoodName
from lfads_suite.ops import kalman
from lfads_suite.ops.kalman.point_process import MAX_RISE, MAX_STEPS, filter_counts

TOLERANCE = 0.05  # root mean square change of a trial's log rates; the error after it is of second order
MAX_LOADING_STEP = 0.5  # root mean square change of a channel's log rate in one M-step
CEILING_DEVIATIONS = 20  # over a channel's mean count: a long gap's uncertainty must not overflow its rate
LOWEST_LOG_RATE = -50


class PldsSettings(TemporalSettings):
    log_rate_variance: PositiveFloat


class Posterior(NamedTuple):
    smoothed: kalman.Smoothed  # with a pattern a trial, and minus the KL divergence as its log_likelihood
    signal: Tensor  # [trial, time, held-in channel]: the mean log rate
    correction: Tensor  # half its variance; the expected rate is exp(signal + correction)


@dataclass
class Sums:
    gradient: Tensor  # [held-in channel, state + 1]: of the ELBO in the loading and the offset
    curvature: Tensor  # [held-in channel, state + 1, state + 1]
    dynamics: DynamicsSums
    sample: HeldoutRegressionData
    total: Tensor


class Plds(StateSpaceModel):
    name = "plds"
    settings_class = PldsSettings
    objective = "elbo"
    chunk_values = 2**18  # no trials share covariances, and small chunks stay in the cache

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        if Layout.model_validate(layout).support != "counts":
            raise UserError(
                "plds needs whole counts, and the data has other values. Give raw counts, or use model=lds."
            )
        super().__init__(layout, settings)

    def get_observation_model(self) -> tuple[LikelihoodName, bool]:
        return "poisson", False

    def initialize_prior(
        self, timescale: float, noise: Tensor, paths: Iterator[tuple[Batch, Tensor]]
    ) -> None:
        """Initialise log-normal rates with the means and variances of the linear model's."""
        super().initialize_prior(timescale, noise, paths)
        rate = self.channels.flat_rate
        variance = (self.loading.square().sum(1) / rate.square()).log1p()
        self.loading = torch.nn.functional.normalize(self.loading, dim=1) * variance.sqrt()[:, None]
        self.offset = rate.log() - variance / 2

    def restore_counts(self, values: Tensor, shown: Tensor) -> Tensor:
        """Return the counts for the centred `values` of `Channels`."""
        return torch.addcmul(values, self.channels.mean, shown).round_()

    @property
    def highest_log_rate(self) -> Tensor:
        return (self.channels.flat_rate + CEILING_DEVIATIONS * self.channels.variance.sqrt() + 1).log()

    def compute_posterior(self, counts: Tensor, shown: Tensor, drive: Tensor) -> Posterior:
        """Return the variational posterior. Each trial stops at its own convergence, whatever its batch."""
        loading, active = self.loading, torch.arange(len(counts), device=self.device)
        log_rates = self.channels.flat_rate.log().expand_as(counts)
        correction = torch.zeros_like(counts)
        pairs = (loading[:, :, None] * loading[:, None, :]).flatten(1)
        for step in range(MAX_STEPS):
            rates = log_rates.exp().mul_(shown)
            information = (
                torch.addcmul(counts, rates, (log_rates - correction).sub_(self.offset + 1)) @ loading
            )
            precision = (rates @ pairs).unflatten(-1, self.transition.shape)
            smoothed = kalman.smooth(
                self.dynamics, kalman.Evidence(information, precision, shown.any(-1)), drive
            )
            means, covariances = smoothed.means, smoothed.covariances
            signal = (means @ loading.T).add_(self.offset)
            correction = covariances.flatten(2) @ (pairs.T / 2)
            # The posterior is the prior times the evidence, so the evidence's expectation gives the KL.
            squares = (signal - self.offset).square_().add_(correction, alpha=2)
            expected = (information * means).sum((1, 2)) - (rates * squares).sum((1, 2)) / 2
            parts = (*smoothed[:3], smoothed.log_likelihood - expected, signal, correction)
            if step == 0:
                results = parts
            else:
                for result, part in zip(results, parts, strict=True):
                    result[active] = part
            change = (signal + correction).sub_(log_rates).mul_(shown)
            is_unconverged = (rates * change.square()).sum((1, 2)) > TOLERANCE**2 * rates.sum((1, 2))
            is_unconverged |= change.amax((1, 2)) > MAX_RISE
            log_rates = change.clamp_(max=MAX_RISE).add_(log_rates)
            if not is_unconverged.any():
                break
            if not is_unconverged.all():
                active, counts, shown, drive, log_rates, correction = (
                    part[is_unconverged] for part in (active, counts, shown, drive, log_rates, correction)
                )
        pattern = torch.arange(len(results[0]), device=self.device)
        return Posterior(kalman.Smoothed(*results[:3], pattern, results[3]), *results[4:])

    def run_e_step(self, data: RecordingDataModule) -> Sums:
        zeros, (channel_count, state_count) = self.loading.new_zeros, self.loading.shape
        sums = Sums(
            zeros(channel_count, state_count + 1),
            zeros(channel_count, state_count + 1, state_count + 1),
            DynamicsSums(self),
            HeldoutRegressionData(self, data),
            zeros(()),
        )
        for batch, values, shown in self.get_training_chunks(data):
            counts, inputs = self.restore_counts(values, shown), self.get_scaled_inputs(batch)
            smoothed, signal, correction = self.compute_posterior(
                counts, shown, inputs @ self.input_weights.T
            )
            rates = (signal + correction).exp_().masked_fill_(~shown, 0)
            extended = linear.append_ones(smoothed.means)
            covariance = linear.sum_weighted_matrices(rates, smoothed.covariances)
            sums.gradient += outer(counts - rates, extended)
            sums.gradient[:, :-1] -= (covariance @ self.loading[..., None])[..., 0]
            sums.curvature += linear.compute_second_moments(rates, smoothed.means)
            sums.curvature[:, :-1, :-1] += covariance
            sums.dynamics.add(smoothed, inputs, batch.make_length_mask(batch.lengths))
            sums.sample.add(batch, smoothed.means)
            constant = torch.lgamma(counts[counts > 1] + 1).sum()
            sums.total += (counts * signal).sum() - rates.sum() - constant + smoothed.log_likelihood.sum()
        return sums

    def run_m_step(self, sums: Sums) -> None:
        """Take one Newton step for each channel, under a prior that keeps sparse channels from overfitting."""
        state_count, is_nonconstant = self.n_factors, self.channels.alive[:, None]
        steps = sums.dynamics.steps / sums.dynamics.steps[-1, -1]
        covariance = steps[:state_count, :state_count] - steps[-1, :state_count].outer(
            steps[-1, :state_count]
        )
        prior = pad(covariance, (0, 1, 0, 1)) * state_count / self.settings.log_rate_variance
        prior.diagonal().add_(JITTER)
        gradient = sums.gradient - pad(self.loading, (0, 1)) @ prior
        step = torch.linalg.solve(sums.curvature + prior, gradient)
        size = ((step * gradient).sum(1) / sums.curvature[:, -1, -1].clamp(min=JITTER)).sqrt()
        step = (step / (size[:, None] / MAX_LOADING_STEP).clamp(min=1)).where(is_nonconstant, 0)
        self.loading, self.offset = self.loading + step[:, :-1], self.offset + step[:, -1]
        self.update_dynamics(sums.dynamics)

    def predict(self, batch: Batch, mode: Mode, horizon: int) -> Prediction:
        if mode != "smooth":
            return self.run_filter(self.dynamics, batch, horizon if mode == "predict" else 0)[1]
        values, shown = self.channels(batch)
        trial_count = max(1, self.chunk_bins // values.shape[1])
        series = self.restore_counts(values, shown), shown, self.compute_drive(batch)
        chunks = zip(*(part.split(trial_count) for part in series), strict=True)
        moments = [
            (smoothed.means, correction, *([smoothed.covariances] if batch.needs_variances else []))
            for smoothed, _, correction in starmap(self.compute_posterior, chunks)
        ]
        return self._read_out(*(torch.cat(parts) for parts in zip(*moments, strict=True)))

    def run_filter(
        self, state: kalman.Dynamics, batch: Batch, horizon: int
    ) -> tuple[kalman.Dynamics, Prediction]:
        next_state, means, correction = self._filter_counts(state, batch, horizon, self.loading)
        covariances = self._compute_covariances(state, batch, horizon) if batch.needs_variances else None
        return next_state, self._read_out(means, correction, covariances)

    def _compute_covariances(self, state: kalman.Dynamics, batch: Batch, horizon: int) -> Tensor:
        """Return the filter's covariances, by polarisation from the variances of the sums of two states."""
        identity, channel_count = torch.eye(self.n_factors).to(self.loading), len(self.loading)
        rows, columns = torch.triu_indices(*identity.shape)
        directions = pad(identity[rows] + identity[columns], (0, 0, 0, -len(rows) % channel_count))
        parts = [
            self._filter_counts(state, batch, horizon, part)[2] for part in directions.split(channel_count)
        ]
        halves = parts[0].new_empty(*parts[0].shape[:2], *identity.shape)
        halves[..., rows, columns] = halves[..., columns, rows] = torch.cat(parts, -1)[..., : len(rows)]
        diagonal = halves.diagonal(dim1=-2, dim2=-1) / 4
        return halves - diagonal[..., None] - diagonal[..., None, :]

    def _filter_counts(
        self, state: kalman.Dynamics, batch: Batch, horizon: int, directions: Tensor
    ) -> tuple[kalman.Dynamics, Tensor, Tensor]:
        """Return the next state, the means, and half the variances along `directions` [held-in channel, state]."""
        past, drive = batch.drop_last_bins(horizon), self.compute_drive(batch)
        columns, loading, bin_count = self.channels.columns, self.loading, past.neural.shape[1]
        is_observed = past.shown.index_select(-1, columns).logical_and(self.channels.alive)
        counts = past.neural.index_select(-1, columns).where(is_observed, torch.nan)
        horizon = min(horizon, drive.shape[1])
        projection = (
            directions @ torch.linalg.matrix_power(self.transition, horizon) if horizon else directions
        )
        next_state, means, correction = filter_counts(
            state, loading, self.offset, projection, counts, drive[:, :bin_count]
        )
        if horizon:
            # A forecast's variance is the filter's, propagated, plus that of the process noise in between.
            zeros = loading.new_zeros(1, horizon + 1, *self.transition.shape)
            added = (directions @ kalman.predict_covariances(state, zeros, horizon) * directions).sum(-1) / 2
            first, later = added[:, :horizon].expand(len(means), -1, -1), correction + added[:, -1:]
            correction = torch.cat([first, later], 1)[:, : drive.shape[1]]
            means = kalman.predict_means(
                state, pad(means, (0, 0, 0, drive.shape[1] - bin_count)), horizon, drive
            )
        return next_state, means, correction

    def _read_out(self, states: Tensor, correction: Tensor, covariances: Tensor | None = None) -> Prediction:
        log_rates = (states @ self.loading.T).add_(self.offset).add_(correction).clamp_(min=LOWEST_LOG_RATE)
        prediction = self.make_prediction(states, log_rates.clamp_(max=self.highest_log_rate).float().exp_())
        return add_gaussian_variances(
            prediction, partial(self._read_out, correction=correction), states, covariances
        )


MODEL = Plds
