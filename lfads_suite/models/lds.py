"""A linear dynamical system with Gaussian observations and known inputs, fitted by EM."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.estimators.factor_analysis import MIN_NOISE_FRACTION
from lfads_suite.inference.posterior import add_gaussian_variances
from lfads_suite.inference.results import Mode, Prediction
from lfads_suite.models.classical import linear
from lfads_suite.models.classical.base import GaussianSettings, HeldoutRegressionData
from lfads_suite.models.classical.state_space import DynamicsSums, StateSpaceModel
from lfads_suite.models.classical.temporal import POSITIVE, TemporalSettings
from lfads_suite.ops import kalman


class LdsSettings(GaussianSettings, TemporalSettings):
    pass


@dataclass
class Sums:
    read_out: linear.ReadOutSums
    dynamics: DynamicsSums
    sample: HeldoutRegressionData
    total: Tensor


class Lds(StateSpaceModel):
    name = "lds"
    settings_class = LdsSettings
    noise: Tensor  # [held-in channel] variances

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        super().__init__(layout, settings)
        self.add_fitted("noise", POSITIVE, self.channels.count)

    def initialize_prior(
        self, timescale: float, noise: Tensor, paths: Iterator[tuple[Batch, Tensor]]
    ) -> None:
        super().initialize_prior(timescale, noise, paths)
        self.noise.copy_(noise)

    def compute_evidence(self, values: Tensor, shown: Tensor) -> kalman.Evidence:
        information = linear.compute_information(values, shown, self.loading, self.offset, self.noise)
        observed = shown.any(-1)
        # Gaps that are common to all bins, or to all trials, let them share covariances.
        if observed.numel() > 1:
            by_time = shown.any(0, keepdim=True)
            for common in (by_time[0].any(0), by_time):
                if torch.equal(shown, common & observed[..., None]):
                    shown = common
                    break
        return kalman.Evidence(
            information, linear.compute_precision(self.loading, self.noise, shown), observed
        )

    def run_e_step(self, data: RecordingDataModule) -> Sums:
        sums = Sums(
            linear.ReadOutSums(self.loading, self.channels.variance, self.channels.alive),
            DynamicsSums(self),
            HeldoutRegressionData(self, data),
            self.noise.new_zeros(()),
        )
        for batch, values, shown in self.get_training_chunks(data):
            inputs = self.get_scaled_inputs(batch)
            smoothed = kalman.smooth(
                self.dynamics, self.compute_evidence(values, shown), inputs @ self.input_weights.T
            )
            sums.read_out.add_means(values, shown, smoothed.means)
            sums.read_out.add_uncertainty(shown, smoothed.covariances, smoothed.pattern)
            sums.dynamics.add(smoothed, inputs, batch.make_length_mask(batch.lengths))
            sums.sample.add(batch, smoothed.means)
            sums.total += smoothed.log_likelihood.sum()
        sums.total += sums.read_out.compute_log_scale(self.offset, self.noise)
        return sums

    def run_m_step(self, sums: Sums) -> None:
        self.loading, self.offset, self.noise = sums.read_out.solve()
        self.update_dynamics(sums.dynamics)

    def constrain_parameters(self) -> None:
        super().constrain_parameters()
        self.noise = self.noise.maximum(MIN_NOISE_FRACTION * self.channels.variance)

    def predict(self, batch: Batch, mode: Mode, horizon: int) -> Prediction:
        if mode != "smooth":
            return self.run_filter(self.dynamics, batch, horizon if mode == "predict" else 0)[1]
        evidence = self.compute_evidence(*self.channels(batch))
        if not batch.needs_variances:
            return self._read_out(kalman.smooth_means(self.dynamics, evidence, self.compute_drive(batch)))
        means, covariances, _, pattern, _ = kalman.smooth(self.dynamics, evidence, self.compute_drive(batch))
        return self._read_out(means, covariances[pattern])

    def run_filter(
        self, state: kalman.Dynamics, batch: Batch, horizon: int
    ) -> tuple[kalman.Dynamics, Prediction]:
        evidence = self.compute_evidence(*self.channels(batch.drop_last_bins(horizon)))
        dtype = torch.float64 if batch.needs_variances else None
        state, means, covariances = kalman.filter_chunk(
            state, evidence, self.compute_drive(batch), horizon, "auto", dtype
        )
        return state, self._read_out(means, covariances)

    def _read_out(self, states: Tensor, covariances: Tensor | None = None) -> Prediction:
        prediction = self.make_prediction(
            states, self.channels.compute_rates((states @ self.loading.T).add_(self.offset))
        )
        return add_gaussian_variances(prediction, self._read_out, states, covariances)


MODEL = Lds
