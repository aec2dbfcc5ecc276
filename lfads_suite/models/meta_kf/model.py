"""channels -> read-in -> learner -> manifold -> Kalman filter. The first and last are fitted on the support."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout, Session
from lfads_suite.data.lazy import check_fits_in_memory
from lfads_suite.data.matching import match_channels
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.store import TrialStore
from lfads_suite.errors import UserError
from lfads_suite.inference.results import Prediction
from lfads_suite.models.decoding import least_squares
from lfads_suite.models.decoding.base import BehaviorFilter, DecodingSettings
from lfads_suite.models.decoding.least_squares import Prior
from lfads_suite.models.decoding.observation import (
    EvidenceMap,
    ObservationModel,
    StoredObservationModel,
    compute_evidence,
    compute_trial_evidence,
    make_evidence_map,
)
from lfads_suite.models.decoding.trials import Trials
from lfads_suite.models.gradient import GradientModel, GradientSettings
from lfads_suite.models.meta_kf import episodes, learners
from lfads_suite.models.meta_kf.read_in import ReadIn, Reference
from lfads_suite.models.meta_kf.tuning import CURVES, TuningBasis
from lfads_suite.ops import kalman

VALIDATION_EPISODES = 24
PRIOR_TRIALS = 16  # what the manifold's prior counts for at the start


class MetaKfSettings(DecodingSettings, GradientSettings):  # type: ignore[misc]
    factor_dim: PositiveInt | Literal["auto"]
    extra_features: NonNegativeInt = Field(le=CURVES)
    learner: Literal["lstm", "transformer"]
    learner_dim: PositiveInt = Field(multiple_of=learners.HEADS)
    context_bins: PositiveInt = Field(le=10_000)
    episodes: PositiveInt
    support_trials: PositiveInt
    query_trials: PositiveInt
    drift: NonNegativeFloat = Field(le=2)
    smoothing_weight: NonNegativeFloat


class Calibration(nn.Module):
    def __init__(self, channels: int, features: int, factors: int, states: int):
        super().__init__()
        self.read_in = StoredObservationModel(channels, features)
        self.manifold = StoredObservationModel(factors, states)


class ObserverState(NamedTuple):
    read_in: EvidenceMap  # constant
    manifold: EvidenceMap  # constant
    memory: learners.Memory | None


class MetaKf(BehaviorFilter, GradientModel):
    name = "meta_kf"
    settings_class = MetaKfSettings

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        super().__init__(layout, settings)
        options, states = self.settings, self.layout.n_behavior
        features = states + options.extra_features
        factors = features if options.factor_dim == "auto" else options.factor_dim
        if factors < states:
            raise UserError(
                f"model.factor_dim={factors} cannot carry the {states} columns of behaviour. Raise it, or use auto."
            )
        self.basis, self.read_in = TuningBasis(self.layout, features), ReadIn(self.likelihood.for_counts)
        self.learner = (
            learners.Lstm(2 * features, options.learner_dim)
            if options.learner == "lstm"
            else learners.Transformer(2 * features, options.learner_dim, options.context_bins)
        )
        # The manifold starts as the read-in's output, which is a Kalman decoder already.
        self.skip = nn.Parameter(torch.eye(features, factors))
        self.head = nn.Parameter(0.01 * torch.randn(options.learner_dim, factors))
        self.prior_coefficients = nn.Parameter(torch.zeros(factors, states + 1))
        self.log_prior_noise = nn.Parameter(torch.zeros(factors))
        self.log_prior_strength = nn.Parameter(torch.full([2], float(PRIOR_TRIALS * self.layout.bins)).log())
        self.by_session = nn.ModuleList(
            Calibration(len(session.heldout), features, factors, states) for session in self.layout.sessions
        )

    def decayed_parameters(self) -> list[nn.Parameter]:
        return [
            self.head,
            *(p for name, p in self.learner.named_parameters() if p.ndim == 2 and "bias" not in name),
        ]

    # The network

    def _encode(
        self, read_in: EvidenceMap, values: Tensor, shown: Tensor, memory: learners.Memory | None = None
    ) -> tuple[Tensor, Tensor, learners.Memory]:
        """From [..., trial, time, channel], return the manifold, its mask of observed bins and the next memory."""
        information, precision, observed, _ = compute_evidence(
            read_in, values.flatten(-3, -2), shown.flatten(-3, -2)
        )
        assert observed is not None
        identity = torch.eye(information.shape[-1], dtype=precision.dtype, device=precision.device)
        covariance = torch.linalg.inv_ex(precision + identity).inverse
        if covariance.shape[-3] == 1:
            features = information @ covariance[..., 0, :, :]
        else:
            features = (covariance @ information[..., None])[..., 0]
        # The fraction of each feature's variance that a bin explains: zero marks a missing bin.
        explained = (1 - covariance.diagonal(dim1=-2, dim2=-1)) * observed[..., None]
        features = (features * explained.clamp(min=1e-4).rsqrt()).float()
        x = torch.cat([features, explained.clamp(min=1e-8).sqrt().float()], -1)
        hidden, next_memory = self.learner(x.view(-1, values.shape[-2], x.shape[-1]), memory)
        manifold = (features @ self.skip + hidden.reshape(*x.shape[:-1], -1) @ self.head).double()
        manifold = manifold.view(*values.shape[:-1], -1)
        return manifold, observed.view(*values.shape[:-1], 1).expand_as(manifold), next_memory

    def _fit_manifold(self, support: Trials, manifold: Tensor, shown: Tensor) -> ObservationModel:
        strength, noise_strength = self.log_prior_strength.double().exp()
        noise = self.log_prior_noise.double().exp().diag()
        prior = Prior(self.prior_coefficients.double(), strength, noise, noise_strength)
        bins = support._replace(values=manifold, shown=shown).bins()
        return least_squares.fit_observation_model(bins, prior)

    def make_observer_state(self, session: int) -> ObserverState:
        calibration = self.by_session[session]
        read_in, manifold = (
            make_evidence_map(stored.get()) for stored in (calibration.read_in, calibration.manifold)
        )
        return ObserverState(read_in, manifold, self.learner.make_memory())

    def observe(
        self, observer: ObserverState, values: Tensor, shown: Tensor
    ) -> tuple[ObserverState, kalman.Evidence, Tensor]:
        channels = slice(len(observer.read_in.weights))
        memory = observer.memory if len(values) == 1 else None  # only a single trial is ever continued
        values, shown = values[..., channels], shown[..., channels]
        manifold, shown, memory = self._encode(observer.read_in, values, shown, memory)
        evidence = compute_trial_evidence(observer.manifold, manifold, shown)
        return observer._replace(memory=memory), evidence, manifold

    def compute_expected_factors(self, observer: ObserverState, means: Tensor) -> Tensor:
        return means @ observer.manifold.model.loading.T + observer.manifold.model.offset

    # Calibration

    def attach_data(self, store: TrialStore) -> None:
        super().attach_data(store)
        sources = self.layout.sessions
        self._reference_indices = np.array(
            [[self._match_channels(first, second) for second in sources] for first in sources]
        )

    def initialize(self, data: RecordingDataModule) -> None:
        self._check_memory()
        super().initialize(data)
        counts = self.likelihood.for_counts
        sessions = [self.make_trials(self.sample_batch(data.store, pool)) for pool in self.pools]
        self.basis.fit(sessions, counts)
        references = [Reference.fit(self.basis(trials), self.basis.depth, counts) for trials in sessions]
        # Kept apart from the weights, since a calibrated model has other sessions than these.
        self.stored = {
            "sessions": [session.model_dump() for session in self.layout.sessions],
            "references": [torch.stack(parts) for parts in zip(*references, strict=True)],
        }

        strength = self.log_prior_strength.clone()
        self.log_prior_strength.zero_()
        self.fit_sessions(data.store)
        unregularized = self.by_session[0].manifold.get()
        self.prior_coefficients.copy_(torch.column_stack([unregularized.loading, unregularized.offset]))
        self.log_prior_noise.copy_(torch.linalg.inv(unregularized.precision).diagonal().clamp(min=0.1).log())
        self.log_prior_strength.copy_(strength)

    def _check_memory(self) -> None:
        """Raise if one step's episodes exceed the free memory. The bytes for each value were measured."""
        options, channels = self.settings, self.layout.n_channels
        bins = (
            min(options.support_trials, self.layout.n_train_trials) + options.query_trials
        ) * self.layout.bins
        episode = 50 * bins * (channels + options.learner_dim) + 400 * channels**2
        hint = "Lower model.episodes or model.support_trials, or use wider bins."
        check_fits_in_memory("One step's episodes", options.episodes * episode, hint)

    def _match_channels(self, source: Session, new: Session) -> np.ndarray:
        columns = match_channels(source, new, "partial")
        return np.pad(columns, (0, self.layout.n_channels - len(columns)), constant_values=-1)

    def _select_references(self, indices: np.ndarray | list[int]) -> Reference:
        return Reference(*(part[indices].to(self.device) for part in self.stored["references"]))

    def fit_session(self, session: int, trials: Trials, source_session: str | None) -> None:
        sources = [Session(**stored) for stored in self.stored["sessions"]]
        reference_indices = [
            match_channels(each, self.layout.sessions[session], "partial") for each in sources
        ]
        # Unless one is named, the last of the training sessions that share the most channels.
        matches = zip(sources, reference_indices, strict=True)
        ranks = [(source.name == source_session, (indices >= 0).sum()) for source, indices in matches]
        index = max(reversed(range(len(ranks))), key=ranks.__getitem__)
        support = Trials(*(part[None] for part in trials))
        positions = torch.from_numpy(reference_indices[index][None]).to(self.device)
        read_in = self.read_in(
            self.basis(support), self.basis.depth, self._select_references([index]), positions
        )
        manifold = self._fit_manifold(
            support, *self._encode(make_evidence_map(read_in), support.values, support.shown)[:2]
        )
        calibration = self.by_session[session]
        for stored, get_observation_model in (
            (calibration.read_in, read_in),
            (calibration.manifold, manifold),
        ):
            stored.set(ObservationModel(*(part[0] for part in get_observation_model)))

    @torch.no_grad()
    def update_derived_state(self) -> None:
        self.fit_sessions(self._store)

    # Episodes

    def _gather_trials(self, trials: np.ndarray) -> Trials:
        """Return the training trials with the indices `trials` [episode, trial]."""
        parts = self.make_trials(self._store.batch(trials.ravel()))
        return Trials(*(part.unflatten(0, trials.shape) for part in parts))

    def _decode_queries(
        self, trials: Trials, size: int, sessions: np.ndarray, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return filtered and smoothed states [episode * query, time, state]. The support is `size` trials."""
        drift, count = self.settings.drift, len(sessions)
        # Against another session's channels, the drift is the real one between the two.
        sources = rng.integers(len(self.pools), size=count)
        reference = self._select_references(sources)
        indices = self._reference_indices[sources, sessions]
        if drift:
            session_reference = self._select_references(sessions)
            generator = torch.Generator(self.device).manual_seed(int(rng.integers(2**62)))
            changes = episodes.Drift.draw(session_reference.is_nonconstant.cpu().numpy(), drift, rng)
            trials = changes.apply(trials, session_reference.std, generator)
            reference, indices = episodes.hide_channel_identities(reference, indices, drift, rng)
        support = Trials(*(part[:, :size] for part in trials))
        positions = torch.from_numpy(indices).to(self.device)
        read_in = self.read_in(self.basis(support), self.basis.depth, reference, positions)
        manifold, shown, _ = self._encode(make_evidence_map(read_in), trials.values, trials.shown)
        fitted = self._fit_manifold(support, manifold[:, :size], shown[:, :size])
        evidence = compute_trial_evidence(make_evidence_map(fitted), manifold[:, size:], shown[:, size:])
        dynamics, drive = least_squares.fit_dynamics(self.motion)
        return kalman.both_means(
            dynamics, evidence, drive.expand_as(evidence.information), self.settings.backend
        )

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        """A query needs support from its own session, so episodes are drawn from all the training trials."""
        options, rng = self.settings, np.random.default_rng(int(torch.randint(2**62, ())))
        sizes = np.array([len(pool) for pool in self.pools])
        sessions = rng.choice(len(sizes), options.episodes, p=sizes / sizes.sum())
        pools = [self.pools[session] for session in sessions]
        rows, size = episodes.draw_trials(pools, options.support_trials, options.query_trials, rng)
        trials = self._gather_trials(rows)
        states, labelled = trials.states[:, size:].flatten(0, 1), trials.labelled[:, size:].flatten(0, 1)
        filtered, smoothed = (
            (((means - states).square().mean(-1) * labelled).sum() / labelled.sum().clamp(min=1)).float()
            for means in self._decode_queries(trials, size, sessions, rng)
        )
        loss = filtered + options.smoothing_weight * smoothed
        return {"filter_error": filtered, "smoother_error": smoothed, "loss": loss}

    def compute_validation_outputs(self, batch: Batch) -> tuple[Prediction, dict[str, Tensor]]:
        """Selection is on the model's purpose: each validation trial is a query, in the same episode every epoch."""
        prediction, queries = self.predict_for_validation(batch), self.make_trials(batch)
        assert prediction.behavior is not None
        rng, trial_sessions = np.random.default_rng(0), batch.session.cpu().numpy()
        for session in np.unique(trial_sessions):
            rows, pool = np.flatnonzero(trial_sessions == session), self.pools[session]
            count = min(VALIDATION_EPISODES, len(rows))
            rows = np.resize(rows, (count, -(-len(rows) // count)))
            size = max(1, min(self.settings.support_trials // 2, len(pool)))
            support = self._gather_trials(
                np.stack([rng.choice(pool, size, replace=False) for _ in range(count)])
            )
            trials = episodes.concatenate_trials(support, Trials(*(part[rows] for part in queries)))
            filtered, _ = self._decode_queries(trials, size, np.full(count, session), rng)
            rows, first = np.unique(rows, return_index=True)
            decoded = filtered[first, : batch.neural.shape[1]] * self.behavior_spread + self.behavior_mean
            prediction.behavior[rows] = decoded.float()
        return prediction, {}
