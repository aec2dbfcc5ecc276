"""The Kalman decoder: the state is the behaviour with its lead and derivatives, and the channels are linear in it."""

import logging
from functools import cache
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import pad

from lfads_suite.data.layout import Layout
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.store import TrialStore
from lfads_suite.models.base import LatentModel
from lfads_suite.models.decoding import least_squares
from lfads_suite.models.decoding.base import BehaviorFilter, DecodingSettings, select_labelled_trials
from lfads_suite.models.decoding.observation import (
    EvidenceMap,
    ObservationModel,
    StoredObservationModel,
    compute_trial_evidence,
    make_evidence_map,
)
from lfads_suite.models.decoding.state import StateDesign, StateExpansion
from lfads_suite.models.decoding.trials import Trials
from lfads_suite.models.em import EmModel
from lfads_suite.ops import kalman
from lfads_suite.robust import compute_robust_r_squared

log = logging.getLogger(__name__)

LEADS_S = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3)
DERIVATIVES = (0, 1, 2, 3)
INTEGRAL_FRACTIONS = (0.0, 0.1, 0.3, 1.0)  # time constants, as fractions of a trial
MIN_GAIN = 0.005  # fraction of the unexplained variance that each further block of states must explain
MAX_AUTO_STATES = 64
SEARCH_VALUES = 2**21  # bins times channels in each of the two samples on which the state is chosen


class KalmanSettings(DecodingSettings):
    lead_s: Annotated[float, Field(ge=0, le=1e6)] | Literal["auto"]
    derivatives: Annotated[int, Field(ge=0, le=8)] | Literal["auto"]
    integral_s: Annotated[float, Field(ge=0, le=1e6)] | Literal["auto"]
    tuning_shrinkage: NonNegativeFloat
    noise_shrinkage: PositiveFloat


class KalmanDecoder(BehaviorFilter, EmModel):
    name = "kalman"
    settings_class = KalmanSettings
    closed_form = True
    typical_tuning: Tensor  # [block of states]: the mean square of the z-scored loading in training

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        super().__init__(layout, settings)
        self.by_session = nn.ModuleList(
            StoredObservationModel(len(session.heldout), self.state_count) for session in self.layout.sessions
        )
        block_count = self.state_count // self.layout.n_behavior
        self.register_buffer("typical_tuning", torch.ones(block_count, dtype=torch.float64))

    def get_state_design(self) -> StateDesign:
        values = (getattr(self.settings, name) for name in StateDesign._fields)
        return StateDesign(*(0 if value == "auto" else value for value in values))

    @classmethod
    def create(cls, data: RecordingDataModule, settings: dict[str, Any]) -> LatentModel:
        """The settings of the returned model hold the chosen values in place of "auto"."""
        plain: Any = super().create(data, settings | StateDesign()._asdict())
        design = plain.choose_state_design(data.store, KalmanSettings.parse(settings, "model."))
        log.info("The filter's state has lead_s=%.3g, derivatives=%d and integral_s=%.3g.", *design)
        return super().create(data, settings | design._asdict()) if any(design) else plain

    @torch.no_grad()
    def choose_state_design(self, store: TrialStore, settings: KalmanSettings) -> StateDesign:
        """Resolve each "auto" of `settings` by coordinate ascent on the causal R² of the validation trials."""
        layout, valid = self.layout, select_labelled_trials(store, store.trials("valid"))
        valid_pools = [valid[store.session[valid] == index] for index in range(len(self.pools))]
        max_values = SEARCH_VALUES // len(self.pools)
        train_sample, valid_sample = (
            {
                index: self.make_trials(self.sample_batch(store, pool, max_values), index)
                for index, pool in enumerate(pools)
                if len(pool)
            }
            for pools in (self.pools, valid_pools)
        )
        # A window starts at an arbitrary bin, so an integral over all of it has no meaning.
        fractions = INTEGRAL_FRACTIONS[: -1 if layout.windowed else None]
        grids = (
            sorted({round(round(lead_s / layout.bin_s) * layout.bin_s, 6) for lead_s in LEADS_S}),
            DERIVATIVES,
            [round(fraction * layout.bins * layout.bin_s, 6) for fraction in fractions],
        )
        candidates: dict[str, Any] = {
            name: grid if getattr(settings, name) == "auto" else [getattr(settings, name)]
            for name, grid in zip(StateDesign._fields, grids, strict=True)
        }
        best = StateDesign(*(values[0] for values in candidates.values()))
        max_blocks = max(best.count_blocks(layout.bin_s), MAX_AUTO_STATES // layout.n_behavior)

        @cache
        def compute_cost(design: StateDesign) -> float:
            if (block_count := design.count_blocks(layout.bin_s)) > max_blocks:
                return np.inf
            return (1 - self._score_design(design, train_sample, valid_sample)) * (
                1 + MIN_GAIN
            ) ** block_count

        previous = None
        while best != previous:
            previous = best
            for name, values in candidates.items():
                best = min(best, *(best._replace(**{name: value}) for value in values), key=compute_cost)
        return best

    def _score_design(self, design: StateDesign, train: dict[int, Trials], valid: dict[int, Trials]) -> float:
        """Return the causal R² on `valid` of a filter fitted to `train`. Both are by session index."""
        width = self.layout.n_behavior
        expansion = StateExpansion(design, self.layout.bin_s, width)
        expansion.fit(list(train.values()))
        train = {index: expansion(trials) for index, trials in train.items()}
        sums = [
            least_squares.compute_motion_sums(trials.states, trials.labelled) for trials in train.values()
        ]
        dynamics, drive = least_squares.fit_dynamics(torch.stack(sums).sum(0))
        bins = {index: self._standardize_bins(trials) for index, trials in train.items()}
        tuning = torch.stack([self._estimate_tuning(*each) for each in bins.values()]).mean(0)
        decoded, true = [], []
        for index, trials in valid.items():
            evidence_map = make_evidence_map(self._fit_observation_model(*bins[index], tuning))
            evidence = compute_trial_evidence(evidence_map, trials.values, trials.shown)
            drives = drive.expand_as(evidence.information)
            means = kalman.filter_means(dynamics, evidence, drives, self.settings.backend)
            decoded += list(means[..., :width].cpu().numpy())
            true += list(trials.states.where(trials.labelled[..., None], torch.nan).cpu().numpy())
        return compute_robust_r_squared(decoded, true)

    def update(self, data: RecordingDataModule) -> dict[str, Tensor]:
        tunings = []
        for index, pool in enumerate(self.pools):
            trials = self.make_trials(self.sample_batch(data.store, pool), index)
            tunings.append(self._estimate_tuning(*self._standardize_bins(trials)))
        self.typical_tuning.copy_(torch.stack(tunings).mean(0))
        self.fit_sessions(data.store)
        return {"tuning_depth": self.typical_tuning.sum().sqrt()}

    def _standardize_bins(self, trials: Trials) -> tuple[least_squares.Bins, least_squares.Scale]:
        return least_squares.standardize(trials.bins(), self.likelihood.for_counts)

    def _estimate_tuning(self, bins: least_squares.Bins, scale: least_squares.Scale) -> Tensor:
        """Return [block of states]: the mean square of the channels' loadings."""
        loading = least_squares.fit_coefficients(bins, bins.values.new_ones(()))[scale.is_nonconstant, :-1]
        return loading.square().unflatten(1, (-1, self.layout.n_behavior)).mean((0, 2)).clamp(min=1e-6)

    def _fit_observation_model(
        self, bins: least_squares.Bins, scale: least_squares.Scale, tuning: Tensor
    ) -> ObservationModel:
        strength = (self.settings.tuning_shrinkage / tuning).repeat_interleave(self.layout.n_behavior)
        identity = torch.eye(len(scale.is_nonconstant)).to(strength)
        noise_strength = self.settings.noise_shrinkage * scale.is_nonconstant.sum()
        prior = least_squares.Prior(0.0, pad(strength, (0, 1)), identity, noise_strength)
        return least_squares.fit_observation_model(bins, prior, scale)

    def fit_session(self, session: int, trials: Trials, source_session: str | None) -> None:
        bins, scale = self._standardize_bins(trials)
        self.by_session[session].set(self._fit_observation_model(bins, scale, self.typical_tuning))

    def make_observer_state(self, session: int) -> EvidenceMap:
        return make_evidence_map(self.by_session[session].get())

    def observe(
        self, observer: EvidenceMap, values: Tensor, shown: Tensor
    ) -> tuple[EvidenceMap, kalman.Evidence, None]:
        channels = slice(len(observer.weights))
        return observer, compute_trial_evidence(observer, values[..., channels], shown[..., channels]), None


MODEL = KalmanDecoder
