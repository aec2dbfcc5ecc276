"""Models whose latents have a prior in time, fitted by EM from a start in factor analysis."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import PositiveFloat
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.errors import UserError
from lfads_suite.estimators.factor_analysis import (
    MIN_NOISE_FRACTION,
    compute_posterior,
    fit_factor_analysis,
    summarize_bins,
)
from lfads_suite.estimators.smoothing import smooth_series
from lfads_suite.models.classical.base import ClassicalModel, FactorSettings, iterate_training_batches

TrainingChunk = tuple[Batch, Tensor, Tensor]

MIN_CHUNK_BINS = 1024  # with fewer, torch's overhead for each call would dominate
MAX_CACHED_VALUES = 2**22  # training data up to this size is prepared once; more is read again in every epoch
INITIALIZATION_BINS = 100_000  # of training data, for the starting values
INITIAL_SMOOTHING = 0.4  # the width of the start's kernel, in timescales


class Coordinates(NamedTuple):
    """Maps a parameter to numbers that may be extrapolated freely, and back."""

    of: Callable[[Tensor], Tensor]
    back: Callable[[Tensor], Tensor]


def _multiply_by_transpose(root: Tensor) -> Tensor:
    return root @ root.T


FREE = Coordinates(torch.clone, torch.clone)
POSITIVE = Coordinates(torch.log, torch.exp)
COVARIANCE = Coordinates(torch.linalg.cholesky, _multiply_by_transpose)


class TemporalSettings(FactorSettings):
    initial_timescale_s: PositiveFloat


class TemporalModel(ClassicalModel):
    """A subclass supplies `initialize_prior`, `run_e_step` and `run_m_step`, and calls `add_fitted` for its parameters.

    An epoch is an M-step and then an E-step, so that what is logged, and the regression for the held-out
    channels, belong to the parameters that are validated. The first epoch has the E-step alone.
    """

    has_posterior = True
    objective: ClassVar[str] = "log_likelihood"
    chunk_values: ClassVar[int] = 2**23  # in a chunk's largest array; its trials share their covariances
    streak: Tensor  # updates since the momentum was last dropped
    last_plain: Tensor  # the coordinates after the previous M-step
    loading: Tensor  # [held-in channel, latent]
    offset: Tensor  # [held-in channel]

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        super().__init__(layout, settings)
        self.shown_bins = self.layout.bins - self.layout.forward_bins
        self._sums: Any = None
        self._chunks: list[TrainingChunk] = []
        self._fitted: dict[str, Coordinates] = {}
        self.add_zeros("streak")
        self.add_zeros("last_plain", 0)
        self.add_fitted("loading", FREE, self.channels.count, self.n_factors)
        self.add_fitted("offset", FREE, self.channels.count)

    def add_fitted(self, name: str, coordinates: Coordinates, *shape: int) -> None:
        self.add_zeros(name, *shape)
        self.add_zeros("last_plain", len(self.last_plain) + math.prod(shape))
        self._fitted[name] = coordinates

    def initialize_prior(
        self, timescale: float, noise: Tensor, paths: Iterator[tuple[Batch, Tensor]]
    ) -> None:
        """Initialise the prior from factor analysis's `noise` and smoothed latents `paths`. `timescale` is in bins."""
        raise NotImplementedError

    def run_e_step(self, data: RecordingDataModule) -> Any:
        """Return the sufficient statistics, with a `sample` and a `total` objective in nats."""
        raise NotImplementedError

    def run_m_step(self, sums: Any) -> None:
        """Update the parameters from `sums`, the result of `run_e_step`."""
        raise NotImplementedError

    def constrain_parameters(self) -> None:
        """Project parameters that momentum has moved out of their bounds back onto them."""

    @property
    def chunk_bins(self) -> int:
        min_bins = MIN_CHUNK_BINS * (1 if self.device.type == "cpu" else 4)
        return max(min_bins, self.chunk_values // max(self.layout.n_channels, self.n_factors**2))

    def get_training_chunks(self, data: RecordingDataModule) -> Iterable[TrainingChunk]:
        """Return the training trials for an E-step, each batch with its `Channels` values and mask."""
        if self._chunks:
            return self._chunks

        def prepare(batch: Batch) -> TrainingChunk:
            values, shown = self.channels(batch)
            return batch, values, shown

        chunks = map(prepare, iterate_training_batches(data, chunk_bins=self.chunk_bins))
        if len(data.train_trials) * self.layout.bins * self.layout.n_channels <= MAX_CACHED_VALUES:
            self._chunks = list(chunks)
        return self._chunks or chunks

    def initialize(self, data: RecordingDataModule) -> None:
        if data.store.shown_lengths[data.train_trials].max() < 2:
            raise UserError(f"{self.name} needs trials of two bins or more. Use narrower bins, or model=fa.")
        super().initialize(data)
        timescale = min(max(self.settings.initial_timescale_s / self.layout.bin_s, 1.0), self.shown_bins / 2)

        def iterate_smoothed_chunks() -> Iterator[TrainingChunk]:
            for batch in iterate_training_batches(data, INITIALIZATION_BINS):
                values, shown = self.channels(batch)
                values, weights = smooth_series(values, shown, INITIAL_SMOOTHING * timescale)
                yield batch, values, weights * batch.make_length_mask(batch.lengths)

        loading, noise = fit_factor_analysis(
            summarize_bins(chunk[1:] for chunk in iterate_smoothed_chunks()), self.n_factors
        )
        self.loading.copy_(loading)
        gain, variance = compute_posterior(loading, noise)[0], self.channels.variance
        self.initialize_prior(
            timescale,
            (variance - loading.square().sum(1)).maximum(MIN_NOISE_FRACTION * variance),
            ((batch, (values * weights) @ gain) for batch, values, weights in iterate_smoothed_chunks()),
        )

    def update(self, data: RecordingDataModule) -> dict[str, Tensor]:
        starting = self._sums is None and not self.training_state.epoch
        self._sums = self._sums or self.run_e_step(data)
        if not starting:
            self._run_em_iteration(data)
        self._sums.sample.fit_regression(self.regression)
        return {self.objective: self._sums.total / len(data.train_trials)}

    def _run_em_iteration(self, data: RecordingDataModule) -> None:
        before = self._sums
        for _ in self.iterate_proposals(before):
            for name in self._fitted:  # laid out as a checkpoint's are, so that a resumed run rounds alike
                setattr(self, name, getattr(self, name).clone(memory_format=torch.contiguous_format))
            self._sums = self.run_e_step(data)
            if self._sums.total >= before.total:
                break

    def iterate_proposals(self, sums: Any) -> Iterator[None]:
        """Set the parameters to successively smaller updates, and yield after each for the caller to test it.

        Sparse spikes make EM creep, so the first have Nesterov's momentum; the next are plain EM's.
        """
        self.run_m_step(sums)
        plain = {name: getattr(self, name) for name in self._fitted}
        position = torch.cat([self._fitted[name].of(value).flatten() for name, value in plain.items()])
        target = position + (position - self.last_plain) * self.streak / (self.streak + 3)
        self.last_plain, self.streak = position, self.streak + 1
        if self.streak > 1:
            chunks = target.split([value.numel() for value in plain.values()])
            for (name, value), chunk in zip(plain.items(), chunks, strict=True):
                setattr(self, name, self._fitted[name].back(chunk.view(value.shape)))
            self.constrain_parameters()
            yield
            self.streak.fill_(1)
            for name, value in plain.items():
                setattr(self, name, value)
        yield

    def on_train_end(self) -> None:
        super().on_train_end()
        self._chunks = []
        self._sums = None  # the best weights come back now, and these sums are not theirs
