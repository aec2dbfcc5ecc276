"""A classical model sees the held-in channels alone. A regression on its factors gives the others."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.store import CHUNK_BINS
from lfads_suite.errors import UserError
from lfads_suite.inference.decoding import subsample_trials
from lfads_suite.inference.results import Prediction
from lfads_suite.models.classical.channels import Channels
from lfads_suite.models.classical.regression import Regression
from lfads_suite.models.em import EmModel
from lfads_suite.models.serialization import ModelSettings
from lfads_suite.nn.likelihoods import LikelihoodName, make_likelihood

AUTO_FACTORS = 16
CHANNELS_PER_AUTO_FACTOR = 3
REGRESSION_VALUES = 2**25  # of factors and targets; a regression on more data uses a sample of its bins


class GaussianSettings(ModelSettings):
    likelihood: Literal["auto", "poisson", "gaussian"]
    square_root: bool


class FactorSettings(ModelSettings):
    factor_dim: PositiveInt | Literal["auto"]


class HeldoutRegressionData:
    """The factors and held-out values of training bins, gathered while a pass goes by."""

    def __init__(self, model: "ClassicalModel", data: RecordingDataModule):
        self.columns, self.flat_rate = model.heldout, model.flat_rate[model.heldout]
        bins = data.store.shown_lengths[data.train_trials].sum()
        self.sampled_fraction = REGRESSION_VALUES / bins / (model.n_factors + len(self.columns))
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, batch: Batch, factors: Tensor) -> None:
        if len(self.columns):
            rows = batch.make_length_mask(batch.shown_lengths).flatten().nonzero()[:, 0]
            if self.sampled_fraction < 1:
                rows = rows[
                    subsample_trials(np.arange(len(rows)), 1 + int(self.sampled_fraction * len(rows)))
                ]
            targets, observed = (
                part.expand_as(batch.neural).index_select(-1, self.columns).flatten(0, 1)[rows]
                for part in (batch.neural, batch.observed)
            )
            self._parts.append((factors.flatten(0, 1)[rows], targets, observed))

    def fit_regression(self, regression: Regression) -> None:
        if self._parts:
            factors, targets, observed = (torch.cat(parts) for parts in zip(*self._parts, strict=True))
            regression.fit(factors, targets, observed, self.flat_rate)


class ClassicalModel(EmModel):
    heldout: Tensor  # positions of the held-out channels
    flat_rate: Tensor  # [channel]: the best constant prediction; positive for counts

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        super().__init__(layout, settings)
        self.check_single_session()
        name, square_root = self.get_observation_model()
        self.likelihood = make_likelihood(name, self.layout)
        self.channels = Channels(self.layout, self.likelihood.for_counts, square_root)
        self.register_buffer("heldout", torch.tensor(self.layout.sessions[0].heldout).nonzero()[:, 0], False)
        self.add_zeros("flat_rate", self.layout.n_channels)
        self.n_factors = self.count_factors()
        self.regression = self.create_regression()

    def get_observation_model(self) -> tuple[LikelihoodName, bool]:
        """Return the likelihood that scores the rates, and whether the model sees the square roots of counts."""
        return self.settings.likelihood, self.settings.square_root

    def count_factors(self) -> int:
        factor_dim, channels = self.settings.factor_dim, self.channels.count
        if factor_dim == "auto":
            return int(np.clip(channels // CHANNELS_PER_AUTO_FACTOR, min(2, channels), AUTO_FACTORS))
        if factor_dim > channels:
            raise UserError(
                f"model.factor_dim={factor_dim} asks for more latents than the {channels} held-in channels. "
                f"Set it to {channels} or fewer."
            )
        return factor_dim

    def create_regression(self) -> Regression:
        return Regression(self.n_factors, len(self.heldout), self.likelihood.for_counts)

    def add_zeros(self, name: str, *shape: int) -> None:
        self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def initialize(self, data: RecordingDataModule) -> None:
        signal = self.likelihood.fit(data.channel_moments)
        self.flat_rate.copy_(self.likelihood.mean(signal[:, None], torch.zeros(1, dtype=torch.int64))[0, 0])
        self.to(data.store.device)
        self.channels.fit(data.store.batches("train"))

    def make_prediction(
        self, factors: Tensor, held_in_rates: Tensor, regression: Regression | None = None, **extras: Tensor
    ) -> Prediction:
        rates = held_in_rates
        if self.heldout.numel():
            rates = rates.new_empty(*rates.shape[:-1], self.layout.n_channels)
            rates[..., self.channels.columns] = held_in_rates
            rates[..., self.heldout] = (regression or self.regression)(factors)
        return Prediction(rates, factors.float(), {name: value.float() for name, value in extras.items()})


def iterate_training_batches(
    data: RecordingDataModule, max_bins: int | None = None, chunk_bins: int = CHUNK_BINS
) -> Iterator[Batch]:
    """Yield the training trials in order of length, which minimises padding, without their forward bins.

    With `max_bins`, a fixed sample of them that has about so many bins.
    """
    store, trials = data.store, data.train_trials
    if max_bins is not None:
        trials = subsample_trials(trials, max(1, int(max_bins / store.shown_lengths[trials].mean())))
    trials = trials[np.argsort(store.shown_lengths[trials], kind="stable")]
    for chunk in np.array_split(trials, -(-len(trials) // max(1, chunk_bins // store.n_bins))):
        batch, bins = store.batch(chunk), max(1, store.shown_lengths[chunk].max())
        series = {name: getattr(batch, name) for name in ("neural", "observed", "shown", "inputs")}
        cut = {name: values[:, :bins] for name, values in series.items() if values is not None}
        yield batch._replace(**cut, lengths=batch.shown_lengths, behavior=None)
