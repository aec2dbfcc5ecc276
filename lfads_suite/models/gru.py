"""The baseline decoder: one forward GRU from the activity to the behaviour, with no model of the activity."""

from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.errors import UserError
from lfads_suite.inference.results import Mode, Prediction
from lfads_suite.models.gradient import GradientModel, GradientSettings
from lfads_suite.nn.likelihoods import LikelihoodName, make_likelihood, masked_sum
from lfads_suite.nn.mapper import Mapper
from lfads_suite.nn.recurrent_decoder import run_gru
from lfads_suite.nn.sessions import Normalizer, SessionLinear
from lfads_suite.settings import Rate

INITIAL_GAIN = 0.5
READ_OUT_GAIN = 0.1  # training starts near each channel's mean


class GruSettings(GradientSettings):
    hidden_dim: PositiveInt
    dropout: Rate
    likelihood: LikelihoodName
    warmup_bins: NonNegativeInt


class GruDecoder(GradientModel):
    """It ignores known inputs. Smooth mode is the same forward pass as filter mode."""

    name = "gru"
    settings_class = GruSettings
    modes = ("smooth", "filter")
    supervised = predicts_behavior = True

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        super().__init__(layout, settings)
        layout, width = self.layout, self.settings.hidden_dim
        if not layout.n_behavior:
            raise UserError(
                "gru is fitted to behaviour, and Recording.behavior is None. Set data.fields.behavior, or choose "
                "another model."
            )
        self.likelihood = make_likelihood(self.settings.likelihood, layout)
        self.normalizer = Normalizer(layout)
        self.read_in = SessionLinear(len(layout.sessions), layout.n_channels, 3 * width, INITIAL_GAIN)
        self.recurrent = nn.Parameter(torch.randn(width, 3 * width) * INITIAL_GAIN / width**0.5)
        self.gate_bias = nn.Parameter(torch.zeros(3 * width))
        self.mapper = Mapper([width, layout.n_behavior])
        self.read_out = SessionLinear(len(layout.sessions), width, layout.n_channels, READ_OUT_GAIN)

    def initialize(self, data: RecordingDataModule) -> None:
        self.normalizer.fit(data.channel_moments)
        self.read_out.bias.copy_(self.likelihood.fit(data.channel_moments))
        self.mapper.fit(data.store.batches("train"))

    def _compute_states(self, state: Tensor, batch: Batch, dropout: float = 0.0) -> Tensor:
        activity = self.normalizer(batch, batch.shown)
        drive = self.read_in(nn.functional.dropout(activity, dropout) if dropout else activity, batch.session)
        return run_gru(state.expand(len(drive), -1), drive, self.recurrent, self.gate_bias)

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.behavior is not None
        states = self._compute_states(self.make_filter_state(0), batch, self.settings.dropout * self.training)
        first = min(self.settings.warmup_bins, states.shape[1] // 2) if self.layout.windowed else 0
        error = self.mapper.error(states[:, first:], batch._replace(behavior=batch.behavior[:, first:]))
        log_kernel = self.likelihood.log_kernel(
            self.read_out(states.detach(), batch.session), batch.neural, batch.session
        )
        return {
            "behavior": error,
            "loss": error - masked_sum(log_kernel, batch.observed) / log_kernel.numel(),
        }

    def predict(self, batch: Batch, mode: Mode, horizon: int) -> Prediction:
        return self.run_filter(self.make_filter_state(0), batch, 0)[1]

    def make_filter_state(self, session: int) -> Tensor:
        return self.recurrent.new_zeros(1, self.settings.hidden_dim)

    def run_filter(self, state: Tensor, batch: Batch, horizon: int) -> tuple[Tensor, Prediction]:
        states, session = self._compute_states(state, batch), batch.session
        rates = self.likelihood.mean(self.read_out(states, session), session)
        return states[:, -1], Prediction(rates, states, behavior=self.mapper(states, session))


MODEL = GruDecoder
