"""DFINE's loss and its inference."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.inference.decoding import subsample_trials
from lfads_suite.inference.posterior import add_gaussian_variances
from lfads_suite.inference.results import Mode, Prediction
from lfads_suite.models.adaptation.model import AdaptableModel
from lfads_suite.models.adaptation.source import Source
from lfads_suite.models.dfine.dynamics import LinearSystem
from lfads_suite.models.dfine.loss import compute_loss
from lfads_suite.models.dfine.settings import DfineSettings
from lfads_suite.nn.augmentations import coordinated_dropout
from lfads_suite.nn.likelihoods import make_likelihood
from lfads_suite.nn.mapper import Mapper
from lfads_suite.nn.mlp import Mlp
from lfads_suite.nn.sessions import InputScaler, Normalizer, SessionLinear
from lfads_suite.nn.stitching import align_sessions
from lfads_suite.ops import kalman
from lfads_suite.ops.dense import linear

READ_IN_GAIN = 0.5  # the encoder starts nearly linear
READ_OUT_GAIN = 0.1  # training starts near each channel's mean
CALIBRATION_BINS = 50_000
KNOBS = ("coordinated_dropout", "channel_dropout", "smoothing_weight", "behavior_weight")


class DfineState(NamedTuple):
    dynamics: kalman.Dynamics  # its initial moments are the prior of the next bin
    information_weights: Tensor  # [manifold, state]: from the encoder's output to information; constant
    precision: Tensor  # [state, state]: of an observed bin; constant


class Dfine(AdaptableModel):
    name = "dfine"
    settings_class = DfineSettings
    modes = ("smooth", "filter", "predict")
    static_step = has_posterior = True
    fixed_settings = (
        "likelihood",
        "supervised",
        "factor_dim",
        "manifold_dim",
        "hidden_dims",
        "behavior_hidden_dims",
    )
    covariance_scale: Tensor

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        super().__init__(layout, settings)
        layout, options, sessions = self.layout, self.settings, len(self.layout.sessions)
        self.predicts_behavior = options.supervised  # type: ignore[misc]
        self.supervised = options.supervised and not options.source  # type: ignore[misc]
        widths = [layout.n_channels, *options.hidden_dims, options.manifold_dim]
        self.likelihood = make_likelihood(options.likelihood, layout)
        self.normalizer = Normalizer(layout)
        self.input_scaler = InputScaler(layout.n_inputs)
        self.encoder = Mlp(widths, 0, sessions, READ_IN_GAIN)
        self.system = LinearSystem(options.factor_dim, options.manifold_dim, layout.n_inputs)
        self.decoder = Mlp(widths[::-1], -1, sessions, READ_OUT_GAIN)
        mapper_widths = [options.manifold_dim, *options.behavior_hidden_dims, layout.n_behavior]
        self.mapper = Mapper(mapper_widths) if options.supervised else None
        self.register_buffer("covariance_scale", torch.ones(()))

    def initialize(self, data: RecordingDataModule) -> None:
        self.normalizer.fit(data.channel_moments)
        self.input_scaler.fit(data.input_moments)
        self.decoder.layers[-1].bias.copy_(self.likelihood.fit(data.channel_moments))
        self.stored["latent_space"] = align_sessions(
            data, self.normalizer, self.likelihood, self.encoder.layers[0], self.decoder.layers[-1]
        )
        if self.mapper is not None:
            self.mapper.fit(data.store.batches("train"))

    @classmethod
    def derive_settings(cls, source: Source, is_decoder_kept: bool) -> dict[str, Any]:
        """The decoder's members that read the activity are left out, since they bypass the read-in."""
        supervised = source.model.settings.supervised and is_decoder_kept
        return {
            "supervised": supervised,
            "likelihood": source.model.likelihood.name,
            "decoder_reads_activity": False,
        }

    def get_session_layers(self) -> tuple[SessionLinear, SessionLinear]:
        return self.encoder.layers[0], self.decoder.layers[-1]

    def estimate_floats_per_bin(self) -> int:
        settings = self.settings
        encoded = super().estimate_floats_per_bin() + 2 * (settings.manifold_dim + sum(settings.hidden_dims))
        return encoded + 3 * (settings.steps_ahead + 1) * settings.manifold_dim

    def decayed_parameters(self) -> list[nn.Parameter]:
        return [p for name, p in self.named_parameters() if name.endswith(".weight")]

    def schedule(self, step: int) -> dict[str, float]:
        return super().schedule(step) | {name: getattr(self.settings, name) for name in KNOBS}

    def compute_drive(self, inputs: Tensor | None) -> Tensor | None:
        """A fine-tuned model ignores known inputs that its source did not have."""
        if inputs is None or not self.layout.n_inputs:
            return None
        return linear(self.input_scaler(inputs), self.system.input_weight)

    def _encode(self, batch: Batch, visible: Tensor) -> tuple[Tensor, Tensor | None]:
        """Noisy manifold factors, and the bins that have any: None if the masks' shapes say that all do."""
        encoded = self.encoder(self.normalizer(batch, visible), batch.session)
        complete = batch.shown.shape[1] < encoded.shape[1]
        return encoded, None if complete else batch.shown.amax(-1).expand(encoded.shape[:2]) > 0

    def _make_filter_arguments(
        self, batch: Batch, visible: Tensor
    ) -> tuple[kalman.Dynamics, kalman.Evidence, Tensor | None]:
        return (
            self.system.dynamics(),
            self.system.observe(*self._encode(batch, visible)),
            self.compute_drive(batch.inputs),
        )

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        settings, knobs, (trials, bins, _) = self.settings, self.knobs, batch.neural.shape
        visible, hidden = coordinated_dropout(batch, knobs["coordinated_dropout"], knobs["channel_dropout"])
        dynamics, evidence, drive = self._make_filter_arguments(batch, visible)
        if settings.smoothing_weight or settings.supervised or settings.source:
            filtered, smoothed = kalman.both_means(dynamics, evidence, drive, settings.backend)
            manifold = linear(smoothed.float(), self.system.emission.T)
        else:
            filtered = kalman.filter_means(dynamics, evidence, drive, settings.backend)
        series = self._compute_forecasts(dynamics, filtered, drive)
        scales = batch.neural.new_full((len(series),), 1 / len(series))
        if settings.smoothing_weight:
            series["smooth"], scales = manifold, torch.cat([scales, knobs["smoothing_weight"][None]])
        loss, terms = self._compute_loss(
            series, scales / trials, batch, hidden if "smooth" in series else None
        )
        if self.mapper is not None and batch.behavior is not None:
            terms["behavior"] = self.mapper.error(manifold, batch)
            loss = loss + knobs["behavior_weight"] * bins * terms["behavior"]
        if not settings.source:
            return terms | {"loss": loss}
        features = {"factors": smoothed.float(), "manifold_factors": manifold}
        return self.add_adaptation_terms(terms | {"loss": loss}, features, batch)

    def compute_validation_outputs(self, batch: Batch) -> tuple[Prediction, dict[str, Tensor]]:
        dynamics, evidence, drive = self._make_filter_arguments(batch, batch.shown)
        filtered, smoothed = kalman.both_means(dynamics, evidence, drive, self.settings.backend)
        series = self._compute_forecasts(dynamics, filtered, drive)
        _, terms = self._compute_loss(series, batch.neural.new_ones(len(series)), batch)
        return self._read_out(smoothed, batch.session, "smooth"), terms

    def _compute_forecasts(
        self, dynamics: kalman.Dynamics, filtered: Tensor, drive: Tensor | None
    ) -> dict[str, Tensor]:
        forecasts = self.system.compute_forecasts(
            dynamics, filtered.float(), drive, self.settings.steps_ahead
        )
        return {f"predict_{k + 1}": manifold for k, manifold in enumerate(forecasts)}

    def _compute_loss(
        self, series: dict[str, Tensor], scales: Tensor, batch: Batch, hidden: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        manifolds, reference = torch.stack(list(series.values()), 1), self.settings.backend == "reference"
        loss, means = compute_loss(self.decoder, self.likelihood, manifolds, hidden, scales, batch, reference)
        return loss, dict(zip(series, means, strict=True))

    def _read_out(self, states: Tensor, session: Tensor, mode: Mode) -> Prediction:
        states = states.float()
        manifold = linear(states, self.system.emission.T)
        rates = self.likelihood.mean(self.decoder(manifold, session), session)
        behavior = self.mapper(manifold, session) if self.mapper is not None and mode == "smooth" else None
        return Prediction(rates, states, {"manifold_factors": manifold}, behavior=behavior)

    def predict_for_validation(self, batch: Batch) -> Prediction:
        states = kalman.smooth_means(*self._make_filter_arguments(batch, batch.shown), self.settings.backend)
        return self._read_out(states, batch.session, "smooth")

    def predict(self, batch: Batch, mode: Mode, horizon: int) -> Prediction:
        if mode != "smooth":
            return self.run_filter(self.make_filter_state(0), batch, horizon if mode == "predict" else 0)[1]
        result = kalman.smooth(*self._make_filter_arguments(batch, batch.shown), self.settings.backend)
        states, covariances, pattern = result.means, result.covariances.float(), result.pattern
        del result  # its float64 covariances are most of the memory in use
        prediction = self._read_out(states, batch.session, mode)
        covariances.mul_(self.covariance_scale)
        prediction.extras["covariances"] = (
            covariances if len(covariances) == len(states) else covariances[pattern]
        )
        return self._add_variances(prediction, batch, mode)

    def _add_variances(self, prediction: Prediction, batch: Batch, mode: Mode) -> Prediction:
        covariances = prediction.extras["covariances"] if batch.needs_variances else None
        read_out = partial(self._read_out, session=batch.session, mode=mode)
        return add_gaussian_variances(prediction, read_out, prediction.factors, covariances)

    def make_filter_state(self, session: int) -> DfineState:
        weight = self.system.emission
        evidence = self.system.observe(torch.eye(len(weight)).to(weight)[None], None)  # it is linear
        return DfineState(self.system.dynamics(), evidence.information[0], evidence.precision)

    def run_filter(self, state: DfineState, batch: Batch, horizon: int) -> tuple[DfineState, Prediction]:
        past = batch.drop_last_bins(horizon)
        encoded, observed = self._encode(past, past.shown)
        encoded = encoded if observed is None else encoded * observed.unsqueeze(-1)
        information = encoded.double() @ state.information_weights
        evidence = kalman.Evidence(information, state.precision, observed)
        drive = self.compute_drive(batch.inputs)
        shape = (*batch.neural.shape[:2], self.settings.factor_dim)
        drive = information.new_zeros(shape) if drive is None else drive.double()
        dynamics, means, covariances = kalman.filter_chunk(
            state.dynamics, evidence, drive, horizon, self.settings.backend, torch.float32
        )
        assert covariances is not None
        prediction = self._read_out(means, batch.session, "filter")
        prediction.extras["covariances"] = covariances.mul_(self.covariance_scale)
        return DfineState(dynamics, *state[1:]), self._add_variances(prediction, batch, "filter")

    def normalize_activity(self, batch: Batch) -> Tensor | None:
        return self.normalizer(batch, batch.shown) if len(self.layout.sessions) == 1 else None

    def get_decoded_modes(self) -> list[Mode]:
        """The mapper learned from smoothed factors, so the causal modes get a decoder even with one."""
        return ["smooth", "filter"] if self.mapper is None else ["filter"]

    @torch.no_grad()
    def finalize_model(self, data: RecordingDataModule) -> None:
        super().finalize_model(data)
        max_trials = max(1, CALIBRATION_BINS // self.layout.bins)
        sums = [
            self.system.compute_innovation_sums(
                *self._encode(batch, batch.shown), self.compute_drive(batch.inputs)
            )
            for batch in map(
                data.store.batch, data.store.chunks(subsample_trials(data.train_trials, max_trials))
            )
        ]
        squares, count = torch.stack(sums).sum(0)
        self.covariance_scale.copy_(torch.where(squares > 0, squares / count, 1.0))
