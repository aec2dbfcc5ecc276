"""Models that smooth each channel in time and then treat every bin alike."""

import logging
import math
from collections.abc import Iterable
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.store import CHUNK_BINS
from lfads_suite.errors import UserError
from lfads_suite.estimators.factor_analysis import compute_posterior
from lfads_suite.estimators.smoothing import compute_taps, normalize_sums, smooth_series
from lfads_suite.inference.posterior import add_gaussian_variances
from lfads_suite.inference.results import Mode, Prediction
from lfads_suite.models.classical import linear
from lfads_suite.models.classical.base import (
    ClassicalModel,
    FactorSettings,
    GaussianSettings,
    HeldoutRegressionData,
    iterate_training_batches,
)
from lfads_suite.models.classical.regression import Regression
from lfads_suite.training.validation import HIDDEN_FRACTION

log = logging.getLogger(__name__)

SEARCH_BINS = 20_000  # of training data, on which the kernel's width is chosen
MIN_WIDTH_BINS = 0.5  # bins; the search doubles this until it is well past the best, then looks between
MAX_WIDTH_BINS = 10_000  # bins
WIDTHS_PER_WINDOW = 6  # with fewer, the windows of a continuous recording cut the kernel noticeably short


class StaticSettings(GaussianSettings):
    smoothing_s: NonNegativeFloat | Literal["auto"]


class KernelState(NamedTuple):
    taps: Tensor  # [1, 1, lag + 1], oldest bin first; constant
    values: Tensor  # [1, lag, held-in channel]: the centred values of the previous bins, latest last
    mask: Tensor  # likewise: 1 where they were shown


class StaticModel(ClassicalModel):
    """A subclass supplies `fit_bins` and `read_bins`. Filter mode uses the past half of the same kernel."""

    settings_class: ClassVar[type[StaticSettings]] = StaticSettings
    closed_form = True
    modes = ("smooth", "filter")
    width: Tensor  # the kernel's standard deviation in bins

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        super().__init__(layout, settings)
        smoothing_s = self.settings.smoothing_s
        if smoothing_s != "auto" and smoothing_s > MAX_WIDTH_BINS * self.layout.bin_s:
            raise UserError(
                f"model.smoothing_s={smoothing_s:g} is over {MAX_WIDTH_BINS} bins. Give it in seconds."
            )
        self.add_zeros("width")
        self.causal_regression = self.create_regression()  # half a kernel gives noisier factors

    @property
    def smoothing_s(self) -> float:
        return self.width.item() * self.layout.bin_s

    def fit_bins(self, chunks: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fit to smoothed values and their weights, as `smooth_series` gives them."""

    def read_bins(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factors, and the expected centred values of the held-in channels."""
        raise NotImplementedError

    def update(self, data: RecordingDataModule) -> dict[str, Tensor]:
        if self.settings.smoothing_s == "auto":
            self._fit(
                iterate_training_batches(data),
                self._select_width(list(iterate_training_batches(data, SEARCH_BINS))),
            )
            log.info("Chose a smoothing kernel with a standard deviation of %.3g s.", self.smoothing_s)
        else:
            self._fit(iterate_training_batches(data), self.settings.smoothing_s / self.layout.bin_s)
        if self.layout.windowed and self.width * WIDTHS_PER_WINDOW > self.layout.bins:
            log.warning(
                "The recording is smoothed in windows of %.3g s, which cut the kernel short. "
                "Set data.window_s=%.3g or more.",
                self.layout.bins * self.layout.bin_s,
                WIDTHS_PER_WINDOW * self.smoothing_s,
            )
        if len(self.heldout):
            for causal, regression in ((False, self.regression), (True, self.causal_regression)):
                sample = HeldoutRegressionData(self, data)
                for batch in iterate_training_batches(data):
                    sample.add(batch, self.read_bins(*self._smooth_batch(batch, causal))[0])
                sample.fit_regression(regression)
        return {"smoothing_s": self.width * self.layout.bin_s}

    def predict(self, batch: Batch, mode: Mode, horizon: int) -> Prediction:
        causal = mode == "filter"
        regression = self.causal_regression if causal else self.regression
        return self._predict_bins(*self._smooth_batch(batch, causal), regression, batch)

    def _predict_bins(
        self, values: Tensor, weights: Tensor, regression: Regression, batch: Batch
    ) -> Prediction:
        factors, expected = self.read_bins(values, weights)
        return self.make_prediction(factors, self.channels.compute_rates(expected), regression)

    def make_filter_state(self, session: int) -> KernelState:
        taps = compute_taps(self.width.item(), causal=True).flip(0).to(self.device)
        return KernelState(taps[None, None], *taps.new_zeros(2, 1, len(taps) - 1, self.channels.count))

    def run_filter(self, state: KernelState, batch: Batch, horizon: int) -> tuple[KernelState, Prediction]:
        values, shown = self.channels(batch)
        bin_count, mask = values.shape[1], state.mask
        if bin_count > 1 and torch.equal(mask, mask[..., :1].expand_as(mask)):
            mask = mask[..., : shown.shape[-1]]  # whole bins need only one convolution of the mask
        values = torch.cat([state.values, values], 1)
        mask = torch.cat([mask, shown.expand(-1, -1, mask.shape[-1])], 1)
        state = KernelState(state.taps, values[:, bin_count:], mask[:, bin_count:].expand_as(state.mask))
        if bin_count == 1:
            values, weights = normalize_sums(state.taps.bmm(values), state.taps.bmm(mask))
        else:
            smoothed = smooth_series(values, mask, self.width.item(), causal=True)
            values, weights = (part[:, -bin_count:] for part in smoothed)
        return state, self._predict_bins(values, weights, self.causal_regression, batch)

    def _smooth_batch(self, batch: Batch, causal: bool = False) -> tuple[Tensor, Tensor]:
        values, shown = self.channels(batch)
        return smooth_series(values, shown, self.width.item(), causal)

    def _fit(self, batches: Iterable[Batch], width: float) -> None:
        self.width.fill_(width)
        chunks = ((*self._smooth_batch(batch), batch.make_length_mask(batch.lengths)) for batch in batches)
        self.fit_bins((values, weights * length_mask) for values, weights, length_mask in chunks)

    def _select_width(self, batches: list[Batch]) -> float:
        """Return the kernel width whose predictions correlate best with hidden entries of `batches`."""
        rng, masked_batches = np.random.default_rng(0), []
        for batch in batches:
            keep = torch.from_numpy(rng.random(batch.neural.shape) >= HIDDEN_FRACTION).to(batch.neural)
            masked_batches.append(batch._replace(shown=batch.shown * batch.tie_duplicate_channels(keep)))

        @cache
        def score(width: float) -> float:
            self._fit(batches, width)
            product, square = np.sum(list(map(self._compute_hidden_sums, batches, masked_batches)), axis=0)
            return product / math.sqrt(square or 1.0)

        best, width = 0.0, MIN_WIDTH_BINS
        while width <= min(self.layout.bins / 2, max(best, 2.0) * 4):
            best, width = max(best, width, key=score), 2 * width
        return max(best, best / math.sqrt(2), best * math.sqrt(2), key=score)

    def _compute_hidden_sums(self, whole: Batch, masked: Batch) -> np.ndarray:
        """Return the sums of prediction times value and of squared prediction, over the hidden entries, in z-scores."""
        hidden = (whole.shown - masked.shown).index_select(-1, self.channels.columns)
        expected = self.read_bins(*self._smooth_batch(masked))[1]
        weighted = (expected * hidden).div_(self.channels.variance).flatten()
        return np.array([weighted.dot(part.flatten()).item() for part in (self.channels(whole)[0], expected)])


class StaticFactorSettings(StaticSettings, FactorSettings):
    pass


class StaticFactorModel(StaticModel):
    """Smoothed values = loading @ latents + noise, with standard normal latents.

    A subclass supplies `fit_bins`, and `get_factor_axes` if its factors are not the latents themselves.
    """

    settings_class = StaticFactorSettings
    has_posterior = True
    loading: Tensor  # [held-in channel, latent]
    noise: Tensor  # [held-in channel] variances

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        super().__init__(layout, settings)
        self.add_zeros("loading", self.channels.count, self.n_factors)
        self.add_zeros("noise", self.channels.count)

    def get_factor_axes(self) -> tuple[Tensor, Tensor]:
        """Return the factors' scale [latent], and the axes [held-in channel, factor] that take them to values."""
        return self.loading.new_ones(self.n_factors), self.loading

    def read_bins(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        scale, axes = self.get_factor_axes()
        factors = self._infer_latents(values.flatten(0, 1), weights.flatten(0, 1)).mul_(scale)
        factors = factors.unflatten(0, values.shape[:2])
        return factors, factors @ axes.T

    def _predict_bins(
        self, values: Tensor, weights: Tensor, regression: Regression, batch: Batch
    ) -> Prediction:
        prediction = super()._predict_bins(values, weights, regression, batch)
        if not batch.needs_variances:
            return prediction
        scale, axes = self.get_factor_axes()
        precision = torch.eye(self.n_factors).to(scale) + linear.compute_precision(
            self.loading, self.noise, weights
        )
        return add_gaussian_variances(
            prediction,
            lambda factors: self.make_prediction(
                factors, self.channels.compute_rates(factors @ axes.T), regression
            ),
            prediction.factors.double(),
            torch.linalg.inv(precision) * scale.outer(scale),
        )

    def _infer_latents(self, values: Tensor, weights: Tensor) -> Tensor:
        """Return the posterior means for `values` [bin, channel]. A value of weight w has 1 / w times the noise."""
        loading, noise, weighted = self.loading, self.noise, values * weights

        def solve_bins(weighted: Tensor, weights: Tensor) -> Tensor:
            identity = torch.eye(self.n_factors, dtype=noise.dtype, device=noise.device)
            precision = identity + linear.compute_precision(loading, noise, weights)
            return torch.linalg.solve_ex(precision, (weighted / noise) @ loading).result

        if len(values) == 1:
            return solve_bins(weighted, weights)
        means = weighted @ compute_posterior(loading, noise)[0]
        min_weight, max_weight = weights.aminmax(dim=-1)
        for gaps in ((min_weight < 1) & (max_weight > 1e-12)).nonzero()[:, 0].split(CHUNK_BINS):
            means[gaps] = solve_bins(weighted[gaps], weights[gaps])
        return means
