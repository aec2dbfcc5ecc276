"""Fitting, calibration and inference for a filter whose state is the behaviour."""

import math
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.cleaning import Cleaning, clean_training_trials
from lfads_suite.data.fingerprints import add_fingerprints
from lfads_suite.data.layout import Layout, Session, measure_range
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.recording import Recording
from lfads_suite.data.store import TrialStore
from lfads_suite.data.units import Support, infer_support, unite_supports
from lfads_suite.errors import UserError
from lfads_suite.inference.decoding import subsample_trials
from lfads_suite.inference.posterior import add_gaussian_variances
from lfads_suite.inference.protocol import FilterState
from lfads_suite.inference.results import Mode, Prediction
from lfads_suite.metrics import RATE_FLOOR
from lfads_suite.models.base import LatentModel
from lfads_suite.models.classical.channels import RATE_FLOOR_FRACTION
from lfads_suite.models.decoding import least_squares
from lfads_suite.models.decoding.state import StateDesign, StateExpansion
from lfads_suite.models.decoding.trials import (
    FIT_VALUES,
    Trials,
    check_determined,
    compute_value_bounds,
    make_calibration_set,
)
from lfads_suite.models.serialization import ModelSettings
from lfads_suite.nn.likelihoods import make_likelihood
from lfads_suite.ops import kalman
from lfads_suite.ops.backends import Backend
from lfads_suite.ops.torch_state import RandomSequence, float32_by_default


class DecodingSettings(ModelSettings):
    backend: Backend
    outlier_std: PositiveFloat | None
    # The filter is the decoder, so these two have no effect and no place in the config.
    decoder_features: Literal["factors"] = "factors"
    decoder_lags: list[NonNegativeInt] = [0]


class DecodingState(NamedTuple):
    dynamics: kalman.Dynamics  # its initial moments are the prior of the next bin
    observer: FilterState  # see `make_observer_state`
    drive: Tensor  # [state]; this and the rest are constant
    rate_weight: Tensor  # [state, channel]
    rate_bias: Tensor  # [channel]
    lowest_rate: Tensor  # [channel]
    value_bounds: tuple[Tensor, ...]  # the lower and the upper, each [channel]


class BehaviorFilter(LatentModel):
    """A subclass fills `by_session` with one module a session, and supplies the next three methods."""

    modes = ("smooth", "filter", "predict")
    supervised = predicts_behavior = has_posterior = True
    by_session: Any
    behavior_mean: Tensor
    behavior_spread: Tensor
    motion: Tensor  # `compute_motion_sums` of all the behaviour seen so far
    rate_map: Tensor  # [session, channel, state + 1]
    lowest_rate: Tensor  # [session, channel]
    value_bounds: Tensor  # [session, lower or upper, channel]: inference clips the activity to them

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        super().__init__(layout, settings)
        width, shape = self.layout.n_behavior, (len(self.layout.sessions), self.layout.n_channels)
        if not width:
            raise UserError(
                f"{self.name} is fitted to behaviour, and Recording.behavior is None. Set data.fields.behavior, "
                "or choose another model."
            )
        self.likelihood = make_likelihood("auto", self.layout).requires_grad_(False)
        self.expansion = StateExpansion(self.get_state_design(), self.layout.bin_s, width)
        self.state_count = count = len(self.expansion.projection) - 1
        sizes = {"behavior_mean": [width], "behavior_spread": [width], "motion": [3, *[2 * count + 1] * 2]}
        for name, size in (sizes | {"rate_map": [*shape, count + 1], "lowest_rate": list(shape)}).items():
            self.register_buffer(name, torch.zeros(size, dtype=torch.float64))
        bounds = torch.tensor([[-math.inf], [math.inf]]).repeat(shape[0], 1, shape[1])
        self.register_buffer("value_bounds", bounds, persistent=self.settings.outlier_std is not None)

    # Abstract methods

    def fit_session(self, session: int, trials: Trials, source_session: str | None) -> None:
        """Fit `by_session[session]` with no gradient step. `source_session` names a similar training session."""
        raise NotImplementedError

    def make_observer_state(self, session: int) -> FilterState:
        """Return the initial state of `observe`, with the session's observation models."""
        raise NotImplementedError

    def observe(
        self, observer: FilterState, values: Tensor, shown: Tensor
    ) -> tuple[FilterState, kalman.Evidence, Tensor | None]:
        """For [trial, time, channel], return the next state, the evidence, and factors if not the means."""
        raise NotImplementedError

    def compute_expected_factors(self, observer: FilterState, means: Tensor) -> Tensor:
        return means[..., : self.layout.n_behavior]

    def get_state_design(self) -> StateDesign:
        """Return what the filter's state holds after its first entries, which are the z-scored behaviour."""
        return StateDesign()

    # Fitting

    def attach_data(self, store: TrialStore) -> None:
        """Set `pools`: for each session, the training trials that have behaviour."""
        train = select_labelled_trials(store, store.trials("train"))
        self._store = store
        self.pools = [train[store.session[train] == index] for index in range(len(store.recordings))]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != "predict":
            self.attach_data(self.data.store)

    def initialize(self, data: RecordingDataModule) -> None:
        self.likelihood.fit(data.channel_moments)
        store = data.store
        self.attach_data(store)
        valid = select_labelled_trials(store, store.trials("valid"))
        for session, pool in zip(self.layout.sessions, self.pools, strict=True):
            if not len(pool) or not len(valid):
                raise UserError(
                    f"{self.name} needs behaviour in training and validation trials, and session "
                    f"'{session.name}' lacks it. Label more trials, or choose another model."
                )
        batches = [self.sample_batch(store, pool) for pool in self.pools]
        behavior = torch.cat([batch.behavior.flatten(0, 1) for batch in batches]).double()  # type: ignore[union-attr]
        behavior = behavior[~behavior.isnan().any(-1)]
        std, mean = torch.std_mean(behavior, 0, correction=0)
        self.behavior_mean.copy_(mean)
        self.behavior_spread.copy_(std.where(std > 1e-6 * mean.abs(), 1.0))
        self.expansion.fit([self._standardize_behavior(batch) for batch in batches])
        for index, batch in enumerate(batches):
            self._fit_motion_and_rates(index, batch)
        for index, (session, batch) in enumerate(zip(self.layout.sessions, batches, strict=True)):
            check_determined(
                self._standardize_behavior(batch, index), self.motion, f"Session '{session.name}'"
            )

    def sample_batch(self, store: TrialStore, trials: np.ndarray, max_values: int | None = None) -> Batch:
        """Return a sample of `trials` with about `max_values` of activity at most, by default `FIT_VALUES`."""
        max_trials = (max_values or FIT_VALUES) // (store.n_bins * store.widths["neural"])
        return store.batch(subsample_trials(trials, max(2, max_trials)))

    def make_trials(self, batch: Batch, session: int | None = None) -> Trials:
        """Return `batch` with the filter's states; with `session`, only that session's channels."""
        return self.expansion(self._standardize_behavior(batch, session))

    def _standardize_behavior(self, batch: Batch, session: int | None = None) -> Trials:
        assert batch.behavior is not None
        states = (batch.behavior - self.behavior_mean) / self.behavior_spread
        labelled = ~states.isnan().any(-1)
        channels = slice(None if session is None else len(self.layout.sessions[session].heldout))
        shown = batch.shown.bool().expand_as(batch.neural)
        return Trials(
            states.where(labelled[..., None], 0.0),
            labelled,
            batch.neural[..., channels],
            shown[..., channels],
        )

    def _fit_motion_and_rates(self, session: int, batch: Batch) -> None:
        trials = self.make_trials(batch._replace(shown=batch.observed))
        self.motion += least_squares.compute_motion_sums(trials.states, trials.labelled)
        bins = trials.bins()
        ridge = torch.ones_like(self.rate_map[0, 0])
        ridge[-1] = 0
        self.rate_map[session] = least_squares.fit_coefficients(bins, ridge)
        count = bins.count * trials.shown.flatten(0, 1).any(0)
        mean = bins.values.sum(0).clamp(min=1) / count.clamp(min=1)  # positive for a silent channel too
        self.lowest_rate[session] = (
            RATE_FLOOR_FRACTION * mean + RATE_FLOOR if self.likelihood.for_counts else -math.inf
        )
        # The fits are not clipped: from an artefact, the noise covariance learns which direction to ignore.
        if std_count := self.settings.outlier_std:
            shown = self._standardize_behavior(batch)
            self.value_bounds[session] = compute_value_bounds(shown, std_count, self.likelihood.for_counts)

    def fit_sessions(self, store: TrialStore) -> None:
        for index, (session, pool) in enumerate(zip(self.layout.sessions, self.pools, strict=True)):
            self.fit_session(index, self.make_trials(self.sample_batch(store, pool), index), session.name)

    @torch.no_grad()
    @float32_by_default()
    def calibrate(
        self, neural: Recording | ArrayLike, behavior: ArrayLike | None = None, session: str | None = None
    ) -> Self:
        """Return a new model for the channels of a few labelled trials, refitted on them with no gradient step.

        Only `kalman` and `meta_kf` have this method.

        Args:
            neural: An array, [trial, time, channel] or [time, channel], or a `Recording`, whose test trials are
                left out. The channels may differ from those of training.
            behavior: The matching behaviour, unless the `Recording` holds it.
            session: The name of the training session that the channels resemble most.
        """
        recording = make_calibration_set(self.layout, neural, behavior, session)
        cleaning = Cleaning()
        if self.layout.sessions[0].cleaning.detects_padding:  # training had data.clean=true
            recording, cleaning = clean_training_trials(recording)
        store = TrialStore([recording], count_units=[cleaning.count_unit])
        store.move_to(self.device, resident=False)
        usable = np.flatnonzero(store.split != "test")
        # Where only part of the trials can be fitted, it should be those with behaviour.
        labelled = select_labelled_trials(store, usable)
        batch = self.sample_batch(store, labelled if len(labelled) else usable)
        model = self._copy_for_session(
            Session.of(recording, cleaning), infer_support(batch.neural.cpu().numpy())
        )
        if known_range := self.layout.behavior_range:
            assert batch.behavior is not None
            model.layout.behavior_range = measure_range([np.array(known_range), batch.behavior.cpu().numpy()])
        if seen := self.stored.get("seen"):
            model.stored["seen"] = add_fingerprints(
                seen, recording, np.where(store.split == "test", "test", "train")
            )
        check_determined(model._standardize_behavior(batch), self.motion, "The calibration set")
        model._fit_motion_and_rates(0, batch)
        model.fit_session(0, model.make_trials(batch), session)
        return model.eval()

    def _copy_for_session(self, session: Session, support: Support) -> Self:
        """Return a model for the channels of `session`, with every weight that does not depend on channels."""
        changes: dict[str, Any] = {
            "sessions": [session],
            "support": unite_supports({self.layout.support, support}),
        }
        if "behavior_lag_s" in session.read_settings:
            changes["behavior_lag_s"] = session.read_settings["behavior_lag_s"]
        layout = self.layout.model_copy(update=changes | {"n_inputs": 0})
        with RandomSequence(0).activate():
            model = type(self)(layout, self.settings.model_dump()).to(self.device)
        session_keys = ("by_session.", "likelihood.", "rate_map", "lowest_rate", "value_bounds")
        shared = {
            name: value for name, value in self.state_dict().items() if not name.startswith(session_keys)
        }
        model.load_state_dict(shared, strict=False)
        model.stored = {name: value for name, value in self.stored.items() if name != "uncertainty"}
        return model

    # Inference

    def make_filter_state(self, session: int) -> DecodingState:
        dynamics, drive = least_squares.fit_dynamics(self.motion)
        rate_map, lowest_rate = self.rate_map[session].T, self.lowest_rate[session]
        observer, bounds = self.make_observer_state(session), self.value_bounds[session].unbind()
        return DecodingState(dynamics, observer, drive, rate_map[:-1], rate_map[-1], lowest_rate, bounds)

    def run_filter(
        self, state: DecodingState, batch: Batch, horizon: int
    ) -> tuple[DecodingState, Prediction]:
        past, backend = batch.drop_last_bins(horizon), self.settings.backend
        shown = past.shown.bool().expand_as(past.neural)
        drive = state.drive.expand(*batch.neural.shape[:2], -1)
        observer, evidence, factors = self.observe(
            state.observer, past.neural.clamp(*state.value_bounds), shown
        )
        dtype = torch.float64 if batch.needs_variances else None
        dynamics, means, covariances = kalman.filter_chunk(
            state.dynamics, evidence, drive, horizon, backend, dtype
        )
        prediction = self._read_out(state, means, None if horizon else factors, covariances)
        return DecodingState(dynamics, observer, *state[2:]), prediction

    def predict(self, batch: Batch, mode: Mode, horizon: int) -> Prediction:
        series: dict[str, Tensor] = {}
        shown = batch.shown.bool().expand_as(batch.neural)
        for session in batch.session.unique().tolist():
            rows, state = batch.session == session, self.make_filter_state(session)
            trials = Batch.unscored(batch.neural[rows], shown[rows], batch.session[rows])
            trials = trials._replace(needs_variances=batch.needs_variances)
            if mode == "smooth":
                values = trials.neural.clamp(*state.value_bounds)
                _, evidence, factors = self.observe(state.observer, values, trials.shown)
                arguments = (
                    state.dynamics,
                    evidence,
                    state.drive.expand_as(evidence.information),
                    self.settings.backend,
                )
                if batch.needs_variances:
                    means, covariances, _, pattern, _ = kalman.smooth(*arguments)
                    prediction = self._read_out(state, means, factors, covariances[pattern])
                else:
                    prediction = self._read_out(state, kalman.smooth_means(*arguments), factors)
            else:
                prediction = self.run_filter(state, trials, horizon if mode == "predict" else 0)[1]
            for name, values in prediction.series().items():
                if name not in series:
                    series[name] = values.new_empty(len(rows), *values.shape[1:])
                series[name][rows] = values
        return Prediction.from_series(series)

    def _read_out(
        self,
        state: DecodingState,
        means: Tensor,
        factors: Tensor | None = None,
        covariances: Tensor | None = None,
    ) -> Prediction:
        rates = (means @ state.rate_weight).add_(state.rate_bias).clamp_(min=state.lowest_rate)
        factors = self.compute_expected_factors(state.observer, means) if factors is None else factors
        behavior = torch.addcmul(
            self.behavior_mean, means[..., : self.layout.n_behavior], self.behavior_spread
        )
        prediction = Prediction(rates.float(), factors.float(), behavior=behavior.float())
        return add_gaussian_variances(prediction, partial(self._read_out, state), means, covariances)


def select_labelled_trials(store: TrialStore, trials: np.ndarray) -> np.ndarray:
    """Return those of `trials` that have every column of behaviour in some bin."""
    behaviors = (store.batch(chunk).behavior for chunk in store.chunks(trials))
    is_labelled = [(~behavior.isnan().any(-1)).any(-1) for behavior in behaviors if behavior is not None]
    return trials[torch.cat(is_labelled).cpu().numpy()]
