"""Linear dynamics with known inputs, x[t + 1] = transition @ x[t] + input_weights @ (u[t], 1) + noise."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.estimators.factor_analysis import outer
from lfads_suite.models.classical.linear import append_ones, pool_covariances
from lfads_suite.models.classical.temporal import COVARIANCE, FREE, TemporalModel
from lfads_suite.nn.sessions import InputScaler
from lfads_suite.ops import kalman
from lfads_suite.ops.kalman.system import symmetric

JITTER = 1e-8  # keeps covariances positive definite; the states have variances near one


class DynamicsSums:
    """What the M-step of the dynamics needs: moments of (x[t + 1], x[t], u[t], 1) and of (x[0], 1)."""

    def __init__(self, model: "StateSpaceModel"):
        self.states = model.n_factors
        size = 2 * self.states + model.layout.n_inputs + 1
        self.steps = model.loading.new_zeros(size, size)
        self.first = model.loading.new_zeros(self.states + 1, self.states + 1)

    def add_means(self, means: Tensor, inputs: Tensor, length_mask: Tensor) -> None:
        """`inputs` [trial, time, m + 1] end in ones, and `length_mask` is [trial, time, 1]."""
        rows = torch.cat([means[:, 1:], means[:, :-1], inputs[:, :-1]], -1).mul_(length_mask[:, 1:])
        self.steps += outer(rows, rows)
        self.first += outer(append_ones(means[:, 0]), append_ones(means[:, 0]))

    def add(self, smoothed: kalman.Smoothed, inputs: Tensor, length_mask: Tensor) -> None:
        self.add_means(smoothed.means, inputs, length_mask)
        n, covariances = self.states, smoothed.covariances
        later, earlier, lag = (
            pool_covariances(length_mask[:, 1:], part, smoothed.pattern)[0]
            for part in (covariances[:, 1:], covariances[:, :-1], smoothed.lag_covariances)
        )
        self.steps[: 2 * n, : 2 * n] += torch.cat(
            [torch.cat([later, lag], 1), torch.cat([lag.T, earlier], 1)]
        )
        self.first[:n, :n] += covariances[smoothed.pattern, 0].sum(0)

    def _regress(self, targets: Tensor, first: int) -> Tensor:
        """Return coefficients for the combinations `targets` [state, column] on the columns from `first` on."""
        moments = self.steps[first:, first:]
        ridge = JITTER * (self.steps[-1, -1] + 1) * torch.eye(len(moments)).to(moments)
        return torch.linalg.solve(moments + ridge, targets @ self.steps[:, first:], left=False)

    def solve(self) -> tuple[kalman.Dynamics, Tensor]:
        """Return the dynamics of greatest expected likelihood, with clipped eigenvalues, and the input weights."""
        n = self.states
        errors = torch.eye(n, len(self.steps)).to(self.steps)  # each state's prediction error, by column
        jitter = JITTER * errors[:, :n]
        transition = _clip_eigenvalues(self._regress(errors, n)[:, :n])
        errors[:, n : 2 * n] = -transition
        input_weights = self._regress(errors, 2 * n)
        errors[:, 2 * n :] = -input_weights
        noise = errors @ self.steps @ errors.T / self.steps[-1, -1].clamp(min=1)
        first = self.first / self.first[-1, -1]
        mean = first[-1, :n]
        initial = first[:n, :n] - mean.outer(mean)
        dynamics = kalman.Dynamics(transition, symmetric(noise) + jitter, mean, symmetric(initial) + jitter)
        return dynamics, input_weights


def _clip_eigenvalues(transition: Tensor) -> Tensor:
    """Move eigenvalues outside the unit circle onto it, so that forecasts and long gaps stay finite."""
    values, vectors = np.linalg.eig(transition.cpu().numpy())
    if np.abs(values).max() <= 1:
        return transition
    excess = values - values / np.maximum(np.abs(values), 1)
    return transition - torch.from_numpy((vectors * excess @ np.linalg.inv(vectors)).real).to(transition)


class StateSpaceModel(TemporalModel):
    modes = ("smooth", "filter", "predict")
    transition: Tensor
    covariance: Tensor
    initial_mean: Tensor
    initial_covariance: Tensor
    input_weights: Tensor  # [state, m + 1]: on the z-scored inputs and a constant

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        super().__init__(layout, settings)
        states = self.n_factors
        self.input_scaler = InputScaler(self.layout.n_inputs)
        self.add_fitted("transition", FREE, states, states)
        self.add_fitted("covariance", COVARIANCE, states, states)
        self.add_fitted("initial_mean", FREE, states)
        self.add_fitted("initial_covariance", COVARIANCE, states, states)
        self.add_fitted("input_weights", FREE, states, self.layout.n_inputs + 1)

    @property
    def dynamics(self) -> kalman.Dynamics:
        return kalman.Dynamics(self.transition, self.covariance, self.initial_mean, self.initial_covariance)

    @property
    def eigenvalues(self) -> np.ndarray:
        """Of the transition over one bin, slowest first."""
        values = np.linalg.eigvals(self.transition.cpu().numpy())
        return values[np.argsort(-np.abs(values), kind="stable")]

    def initialize(self, data: RecordingDataModule) -> None:
        self.input_scaler.fit(data.input_moments)
        super().initialize(data)

    def initialize_prior(
        self, timescale: float, noise: Tensor, paths: Iterator[tuple[Batch, Tensor]]
    ) -> None:
        """Initialise the dynamics with the rotations of the smoothed latents, and a decay over `timescale` bins."""
        sums = DynamicsSums(self)
        for batch, means in paths:
            sums.add_means(means, self.get_scaled_inputs(batch), batch.make_length_mask(batch.lengths))
        fitted, identity = sums.solve()[0].transition, torch.eye(self.n_factors).to(noise)
        decay = math.exp(-1 / timescale)
        self.transition.copy_(decay * torch.linalg.matrix_exp((fitted - fitted.T) / 2))
        self.covariance.copy_((1 - decay**2) * identity)
        self.initial_covariance.copy_(identity)

    def get_scaled_inputs(self, batch: Batch) -> Tensor:
        """[trial, time, m + 1]: the z-scored known inputs and a constant."""
        inputs = batch.neural[..., :0] if batch.inputs is None else batch.inputs
        return append_ones(self.input_scaler(inputs).double())

    def compute_drive(self, batch: Batch) -> Tensor:
        return self.get_scaled_inputs(batch) @ self.input_weights.T

    def make_filter_state(self, session: int) -> kalman.Dynamics:
        return self.dynamics

    def constrain_parameters(self) -> None:
        self.transition = _clip_eigenvalues(self.transition)

    def update_dynamics(self, sums: DynamicsSums) -> None:
        dynamics, self.input_weights = sums.solve()
        self.transition, self.covariance, self.initial_mean, self.initial_covariance = dynamics
