"""The loss terms that keep an adapted model's factors where the source's decoder expects them."""

from copy import deepcopy

import torch
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.store import TrialStore
from lfads_suite.inference.decoding import subsample_trials
from lfads_suite.models.base import LatentModel
from lfads_suite.nn.decoder import Decoder
from lfads_suite.nn.recurrent_decoder import RecurrentDecoder

SAMPLE_BINS = 4096  # on which the variance of the factors is measured


class Teacher:
    """A frozen copy of a model before its adaptation. It sees every channel, and the student only some."""

    def __init__(self, model: LatentModel):
        self._model = deepcopy(model).requires_grad_(False)

    @torch.no_grad()
    def compute_factors(self, batch: Batch) -> Tensor:
        if self._model.device != batch.neural.device:
            self._model.to(batch.neural.device)
        return self._model.predict_for_validation(batch).factors

    def compute_error(self, factors: Tensor, batch: Batch, weight: Tensor) -> Tensor:
        """Return the squared error of `factors` times `weight` [trial, time, 1], over the teacher's variance."""
        targets, within = self.compute_factors(batch), batch.make_length_mask(batch.shown_lengths)
        return ((factors - targets).square() * weight).sum() / _sum_squares(targets, within)

    @torch.no_grad()
    def compute_gain(self, student: LatentModel, store: TrialStore) -> Tensor:
        """Return the standard deviation of the teacher's factors over the student's, on some training trials."""
        batch = store.batch(subsample_trials(store.trials("train"), max(2, SAMPLE_BINS // store.n_bins)))
        within = batch.make_length_mask(batch.shown_lengths)
        factors = self.compute_factors(batch), student.predict_for_validation(batch).factors
        return (_sum_squares(factors[0], within) / _sum_squares(factors[1], within)).sqrt()


def _sum_squares(values: Tensor, within: Tensor) -> Tensor:
    mean = (values * within).sum((0, 1)) / within.sum()
    return ((values - mean).square() * within).sum().clamp(min=1e-12)


class DecodingLoss:
    """The error of a frozen `decoder` of whole trials, in units of the variance of the labels in `store`."""

    def __init__(self, decoder: Decoder | RecurrentDecoder, store: TrialStore):
        chunks = store.chunks(store.get_labelled_trials("train"))
        behavior = torch.cat([store.batch(chunk).behavior.flatten(0, 1) for chunk in chunks])  # type: ignore[union-attr]
        variance = (behavior - behavior.nanmean(0)).square().nanmean(0)
        self._lags = decoder.lags if isinstance(decoder, Decoder) else None
        weights = decoder[:2] if isinstance(decoder, Decoder) else decoder
        # Rounding gives a constant some variance.
        is_varying = variance > 1e-10 * behavior.square().nanmean(0)
        self._tensors = [variance.reciprocal().where(is_varying, 0), *map(torch.as_tensor, weights)]

    def compute_error(self, features: Tensor, behavior: Tensor) -> Tensor:
        """Return the mean over all entries of `behavior`, in which a NaN counts as no error."""
        self._tensors = [tensor.to(features.device) for tensor in self._tensors]
        precision, *weights = self._tensors
        if self._lags is None:
            decoder = RecurrentDecoder(*weights)
            decoded = decoder.decode(decoder.make_state(len(features)), features)[1]
        else:
            bins = torch.arange(features.shape[1], device=features.device)
            lagged = torch.cat([features[:, (bins - lag).clamp(min=0)] for lag in self._lags], -1)
            decoded = lagged @ weights[0].nan_to_num() + weights[1]
        errors = decoded - behavior
        return (errors.where(errors == errors, 0).square() * precision).mean()
