"""LFADS's loss and its inference by posterior averaging."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.errors import UserError
from lfads_suite.inference.posterior import add_sample_variances
from lfads_suite.inference.protocol import FilterState
from lfads_suite.inference.results import Mode, Prediction
from lfads_suite.models.adaptation.model import AdaptableModel
from lfads_suite.models.adaptation.source import Source
from lfads_suite.models.lfads import causal, day_zero, forward
from lfads_suite.models.lfads.network import Encoded, Network
from lfads_suite.models.lfads.sampling import sample_causal_deviations
from lfads_suite.models.lfads.settings import LfadsSettings
from lfads_suite.models.lfads.steps import count_steps, repeat_steps
from lfads_suite.nn.augmentations import coordinated_dropout, jittered
from lfads_suite.nn.jitter import estimate_max_jitter_s
from lfads_suite.nn.likelihoods import make_likelihood, masked_sum
from lfads_suite.nn.mapper import Mapper
from lfads_suite.nn.outliers import OutlierLimits
from lfads_suite.nn.priors import gaussian_kl
from lfads_suite.nn.sessions import InputScaler, Normalizer, SessionLinear
from lfads_suite.nn.stitching import align_sessions
from lfads_suite.ops.gru import Generated
from lfads_suite.ops.masks import dropout_mask
from lfads_suite.ops.memory import limit_malloc_caching
from lfads_suite.ops.sparse import make_sparse_input
from lfads_suite.ops.torch_state import RandomSequence

SHARED_WIDTH = 64  # of the read-ins when there are several sessions and no `read_in_dim`
READ_OUT_GAIN = 0.1  # training starts near each channel's mean
FEW_TRIALS = 64  # with more training trials, weight decay and jitter fall, as the effect of a prior would
AUTO_JITTER_S = 0.02  # with jitter_s=auto, unless the training data has faster structure
AUTO_STEP_S = 0.02  # with step_bins=auto, likewise
STEP_TO_JITTER_RATIO = 2  # interpolating over such a step loses a tenth of the power that the jitter would
MIN_JITTER_BINS = 0.3  # less than this would seldom move anything
SMOOTH_VARIANCE_SAMPLES, CAUSAL_VARIANCE_SAMPLES = 16, 8
RATES = ("dropout", "coordinated_dropout", "channel_dropout")
RAMPED = ("kl_ic_weight", "kl_input_weight", "l2_generator_weight", "l2_controller_weight")


class Lfads(AdaptableModel):
    name = "lfads"
    settings_class = LfadsSettings
    modes: ClassVar[tuple[Mode, ...]] = ("smooth", "filter", "predict")
    static_step = has_posterior = True
    fixed_settings = (
        *("causal", "likelihood", "context_lag", "step_bins"),
        *("factor_dim", "ic_encoder_dim", "ci_encoder_dim", "controller_dim"),
        *("inferred_input_dim", "ic_dim", "generator_dim", "read_in_dim", "read_out_hidden_dim"),
    )

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        super().__init__(layout, settings)
        layout, sessions, channels = self.layout, len(self.layout.sessions), self.layout.n_channels
        width = self.settings.read_in_dim or (min(SHARED_WIDTH, channels) if sessions > 1 else None)
        self.likelihood = make_likelihood(self.settings.likelihood, layout)
        self.normalizer = Normalizer(layout)
        self.limits = OutlierLimits(sessions, channels)
        self.input_scaler = InputScaler(layout.n_inputs)
        self.read_in = SessionLinear(sessions, channels, width) if width else None
        self.network = Network(width or channels, layout.n_inputs, layout.bin_s, self.settings)
        if self.settings.read_out_hidden_dim == "auto":
            self._resolve_setting("read_out_hidden_dim", self.settings.choose_read_out_hidden_dim(layout))
        factor_dim, hidden_dim = self.settings.factor_dim, self.settings.read_out_hidden_dim
        self.read_out = SessionLinear(sessions, factor_dim + hidden_dim, channels, READ_OUT_GAIN)
        self.read_out_hidden = SessionLinear(1, factor_dim, hidden_dim) if hidden_dim else None
        self.supervised = self.settings.supervised  # type: ignore[misc]
        if self.settings.causal and not self.settings.inferred_input_dim:
            raise UserError(
                "With model.causal=true, activity reaches the generator only through the controller, and "
                "model.inferred_input_dim=0 turns that off. Set it to 1 or more."
            )
        if self.network.step_bins > 1 and (self.settings.causal or layout.n_inputs):
            cause = "model.causal=true" if self.settings.causal else "a recording with known inputs"
            raise UserError(
                f"model.step_bins={self.settings.step_bins} cannot be used with {cause}, which needs a step "
                "in every bin. Set model.step_bins=1, or use wider bins."
            )
        self.mapper = Mapper([self.settings.factor_dim, layout.n_behavior]) if self.supervised else None
        self.register_load_state_dict_pre_hook(_resize_mapper)

    def _resolve_setting(self, name: str, value: int) -> None:
        """Replace an "auto" on which the weights depend, so that checkpoints and adapted models keep `value`."""
        setattr(self.settings, name, value)
        self.hparams[name] = value

    def initialize(self, data: RecordingDataModule) -> None:
        self.fit_normalization(data)
        self.input_scaler.fit(data.input_moments)
        if self.mapper is not None:
            self.mapper.fit(data.store.batches("train"))
        self.read_out.bias.copy_(self.likelihood.fit(data.channel_moments))
        self.stored["latent_space"] = align_sessions(
            data, self.normalizer, self.likelihood, self.read_in, self.read_out, self.settings.factor_dim
        )
        self._resolve_time_resolution(data)

    def _resolve_time_resolution(self, data: RecordingDataModule) -> None:
        """Limit the automatic jitter, and choose `step_bins`, so that neither blurs the structure in `data`."""
        settings, bin_s = self.settings, self.layout.bin_s
        is_auto = settings.jitter_s == "auto" and self.likelihood.for_counts and not settings.causal
        can_pool = settings.step_bins == "auto" and 2 * bin_s <= AUTO_STEP_S and not self.layout.n_inputs
        step_s = 0.0
        if is_auto and (can_pool or self.jitter_bins >= MIN_JITTER_BINS):
            # A spectrum continues past its last detectable band, so a binding estimate is tightened further.
            ratio = min(1, estimate_max_jitter_s(data) / AUTO_JITTER_S)
            self.stored["max_jitter_s"] = AUTO_JITTER_S * ratio**2
            step_s = can_pool * min(AUTO_STEP_S, STEP_TO_JITTER_RATIO * self.stored["max_jitter_s"])
        if settings.step_bins == "auto":
            self._resolve_setting("step_bins", max(1, math.floor(step_s / bin_s + 1e-6)))
            if settings.step_bins > 1:
                self.network = Network(len(self.network.ic_encoder.weight), 0, bin_s, settings)

    @classmethod
    def derive_settings(cls, source: Source, is_decoder_kept: bool) -> dict[str, Any]:
        """Labels train through the source's decoder, which takes the mapper's role."""
        model = source.model
        width = model.layout.n_channels if model.read_in is None else model.read_in.bias.shape[1]
        return {"supervised": False, "likelihood": model.likelihood.name, "read_in_dim": width}

    def get_session_layers(self) -> tuple[SessionLinear | None, SessionLinear]:
        return self.read_in, self.read_out

    def fit_normalization(self, data: RecordingDataModule) -> None:
        """Fit `normalizer` and `limits`. A Gaussian read-out is linear, so it needs no limits."""
        super().fit_normalization(data)
        if self.likelihood.name != "gaussian":
            self.limits.fit(data, self.normalizer)

    def finalize_model(self, data: RecordingDataModule) -> None:
        super().finalize_model(data)
        with limit_malloc_caching():  # its many temporaries would otherwise set the run's peak memory
            self.stored["day_zero"] = day_zero.summarize(self, data)

    def update_training_statistics(self, data: RecordingDataModule) -> None:
        """Recompute the limits and the latent statistics, after more training on the training trials of `data`."""
        if self.likelihood.name != "gaussian":
            self.limits.fit(data, self.normalizer)
        for session, summary in enumerate(self.stored["day_zero"]):
            trials = data.train_trials[data.store.session[data.train_trials] == session]
            summary |= day_zero.compute_latent_statistics(self, data.store, trials)

    def normalize_activity(self, batch: Batch) -> Tensor:
        """The encoders' input, so that the decoder follows a session's read-in and NoMAD's alignment."""
        return self._project(self.limits.clip_activity(batch, self.normalizer), batch.shown)

    def get_input_statistics(self) -> dict[str, Any]:
        if self.network.controller is None:
            return {}
        prior_std = self.network.controller.prior.log_variance.div(2).exp()
        return {"input_kl": self.stored.get("input_kl"), "input_prior_std": prior_std.tolist()}

    def estimate_floats_per_bin(self) -> int:
        s = self.settings
        return (
            super().estimate_floats_per_bin()
            + 10 * (2 * s.ic_encoder_dim + 2 * s.ci_encoder_dim + s.controller_dim + s.generator_dim)
            + 3 * s.read_out_hidden_dim
        )

    @property
    def regularization_scale(self) -> float:
        return min(1, FEW_TRIALS / self.layout.n_train_trials)

    @property
    def jitter_bins(self) -> float:
        """Only counts are jittered: a continuous signal can show its fine timing in a single trial."""
        if self.settings.jitter_s == "auto":
            jitter_s = (
                0
                if self.settings.causal
                else min(self.regularization_scale * AUTO_JITTER_S, self.stored.get("max_jitter_s", math.inf))
            )
        else:
            jitter_s = self.regularization_scale * self.settings.jitter_s
        return self.likelihood.for_counts * jitter_s / self.layout.bin_s

    def schedule(self, step: int) -> dict[str, float]:
        ramp = min(1.0, step / max(self.settings.ramp_steps, 1))
        rates = {name: getattr(self.settings, name) for name in RATES}
        ratio = FEW_TRIALS / self.layout.n_train_trials
        decay_scale = min(
            self.settings.max_decay_scale, max(ratio, min(1, ratio) ** self.settings.decay_exponent)
        )
        rates["weight_decay"] = self.settings.weight_decay * decay_scale
        rates["behavior_weight"] = self.settings.behavior_weight
        rates["jitter_bins"] = self.jitter_bins
        rates["read_out_weight"] = self.settings.read_out_precision / 2 / self.layout.n_train_trials
        return super().schedule(step) | rates | {name: ramp * getattr(self.settings, name) for name in RAMPED}

    def prepare_encoder_inputs(self, batch: Batch, visible: Tensor) -> tuple[Tensor, Tensor | None]:
        """The network's inputs: neural [trial, time, width] and known [trial, time, m]."""
        return self._project(
            self.limits.clip_activity(batch, self.normalizer), visible
        ), self._scale_external_inputs(batch)

    def _project(self, batch: Batch, visible: Tensor) -> Tensor:
        x = self.normalizer(batch, visible)
        return x if self.read_in is None else self.read_in(x, batch.session)

    def _scale_external_inputs(self, batch: Batch) -> Tensor | None:
        """NoMAD's later day may have inputs that day 0's network has no use for."""
        return self.input_scaler(batch.inputs) if self.layout.n_inputs else None

    def encode(self, batch: Batch, visible: Tensor, dropout: Tensor | None = None) -> Encoded:
        if dropout is None:  # training passes `dropout`, and its trials are within the limits
            batch = self.limits.clip_activity(batch, self.normalizer)
        mean, compute_gains = self.normalizer.mean, self.normalizer.compute_gains
        sparse = (
            make_sparse_input(batch, visible, mean, compute_gains)
            if self.read_in is None and not self.settings.causal and self.network.step_bins == 1
            else None
        )
        x = self._project(batch, visible) if sparse is None else sparse
        return self.network.encode(x, self._scale_external_inputs(batch), batch.shown_lengths, dropout)

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        if not self.settings.source:
            return self.training_pass(batch)[0]
        terms, generated = self.training_pass(self.limits.clip_activity(batch, self.normalizer))
        series = {"factors": generated.factors, "generator_states": generated.states}
        return self.add_adaptation_terms(terms, series, batch)

    def training_pass(self, batch: Batch) -> tuple[dict[str, Tensor], Generated]:
        knobs, network = self.knobs, self.network
        if self.jitter_bins >= MIN_JITTER_BINS:
            batch = jittered(batch, knobs["jitter_bins"])
        rates = knobs["coordinated_dropout"], knobs["channel_dropout"]
        # One draw for all trials keeps sparse counts sparse, which only the bidirectional encoders exploit.
        visible, weight = coordinated_dropout(batch, *rates, alike=not (self.settings.causal or self.teacher))
        encoded = self.encode(batch, visible, knobs["dropout"])
        terms, log_kernel, generated = self._sample_elbo(batch, encoded, knobs["dropout"])
        loss = knobs["kl_ic_weight"] * terms["kl_ic"] - masked_sum(log_kernel, weight) / len(log_kernel)
        loss = loss + knobs["read_out_weight"] * self.read_out.weight.square().sum()
        loss = loss + knobs["l2_generator_weight"] * network.recurrent.square().mean()
        if network.controller is not None:
            loss = loss + knobs["kl_input_weight"] * terms["kl_input"]
            loss = loss + knobs["l2_controller_weight"] * network.controller.recurrent.square().mean()
        if self.mapper is not None:
            terms["behavior"] = self.mapper.error(generated.factors, batch)
            loss = loss + knobs["behavior_weight"] * log_kernel[0].numel() * terms["behavior"]
        return terms | {"loss": loss}, generated

    def _sample_elbo(
        self, batch: Batch, encoded: Encoded, dropout: Tensor | None, per_dimension: bool = False
    ) -> tuple[dict[str, Tensor], Tensor, Generated]:
        """Return the ELBO and its terms in nats a trial, each entry's log-likelihood, and the one sample used.

        With `per_dimension`, each KL term has one value for each latent dimension.
        """
        trials, bins, _ = batch.neural.shape
        noise = torch.randn(trials, bins, self.settings.inferred_input_dim, device=self.device)
        generated = self.network.generate(encoded, torch.randn_like(encoded.ic_mean), noise, dropout)
        signal = self.compute_signal(generated.factors, batch.session, dropout)
        log_kernel = self.likelihood.log_kernel(signal, batch.neural, batch.session)
        prior_log_variance = math.log(self.settings.ic_prior_variance)
        kl = {"kl_ic": gaussian_kl(encoded.ic_mean, encoded.ic_log_variance, prior_log_variance)}
        if self.network.controller is not None:
            steps = slice(None, None, self.network.step_bins)
            mean, log_variance = generated.posterior[:, steps].chunk(2, dim=-1)
            sample = torch.addcmul(mean, torch.exp(log_variance / 2), noise[:, steps])
            per_step = self.network.controller.prior.kl(mean, log_variance, sample)
            kl["kl_input"] = (per_step * batch.make_length_mask(batch.lengths)[:, steps]).flatten(0, 1)
        kl = {name: values.sum(0 if per_dimension else None) / trials for name, values in kl.items()}
        reconstruction = self.likelihood.total(log_kernel, batch)
        elbo = reconstruction - sum(term.detach().sum() for term in kl.values())
        return {"reconstruction": reconstruction, **kl, "elbo": elbo}, log_kernel, generated

    def predict_for_validation(self, batch: Batch) -> Prediction:
        return self._average_posterior(batch, self.encode(batch, batch.shown), 0)

    def compute_validation_outputs(self, batch: Batch) -> tuple[Prediction, dict[str, Tensor]]:
        encoded = self.encode(batch, batch.shown)
        return self._average_posterior(batch, encoded, 0), self._sample_elbo(
            batch, encoded, None, per_dimension=True
        )[0]

    def predict(self, batch: Batch, mode: Mode, horizon: int) -> Prediction:
        if mode == "smooth":
            encoded, (trial_count, bin_count, _) = self.encode(batch, batch.shown), batch.neural.shape
            prediction = self._average_posterior(batch, encoded, self.settings.posterior_samples)
            if not batch.needs_variances:
                return prediction
            samples = (
                self.network.generate(encoded, ic_noise, input_noise.expand(trial_count, -1, -1)).factors
                for ic_noise, input_noise in self._shared_noise(2 * SMOOTH_VARIANCE_SAMPLES, bin_count)[::2]
            )
            return self._add_variances(prediction, samples, batch.session)
        return self.run_filter(self.make_filter_state(0), batch, horizon if mode == "predict" else 0)[1]

    @property
    def window_bins(self) -> int:
        """The length of the causal window: `filter_bins`, or the length of the training trials if less."""
        return min(self.settings.filter_bins, self.layout.bins - self.layout.forward_bins)

    def make_filter_state(self, session: int) -> FilterState:
        if self.settings.causal:
            return forward.make_forward_state(self.network)
        return causal.make_window_state(self.network, self.window_bins)

    def run_filter(self, state: FilterState, batch: Batch, horizon: int) -> tuple[FilterState, Prediction]:
        run = forward.filter_forward if self.settings.causal else causal.filter_windows
        inputs = self.prepare_encoder_inputs(batch, batch.shown)
        state, generated = run(self.network, state, *inputs, horizon)
        prediction = Prediction.from_series(self.outputs(generated, batch.session))
        if not batch.needs_variances:
            return state, prediction
        noise = self._shared_noise(2 * CAUSAL_VARIANCE_SAMPLES, self.window_bins)[::2]
        deviations = sample_causal_deviations(self.network, *inputs, self.window_bins, horizon, noise)
        return state, self._add_variances(prediction, deviations.add_(prediction.factors), batch.session)

    def _add_variances(
        self, prediction: Prediction, samples: Iterable[Tensor], session: Tensor
    ) -> Prediction:
        """Return `prediction` with the variances that `samples` of its factors give."""
        return add_sample_variances(
            prediction, (Prediction(self._compute_rates(f, session), f) for f in samples)
        )

    def compute_signal(self, factors: Tensor, session: Tensor, dropout: Tensor | None = None) -> Tensor:
        """Return the likelihood's argument [trial, time, channel], from the factors and any hidden units."""
        if self.read_out_hidden is not None:
            if dropout is not None:
                (trial_count, bin_count, width), step_bins = factors.shape, self.network.step_bins
                mask = dropout_mask((trial_count, count_steps(bin_count, step_bins), width), dropout)
                factors = factors * repeat_steps(mask, step_bins, bin_count)
            factors = torch.cat([factors, self.read_out_hidden(factors, session).relu()], -1)
        return self.read_out(factors, session)

    def _compute_rates(self, factors: Tensor, session: Tensor) -> Tensor:
        return self.limits.clip_rates(
            self.likelihood.mean(self.compute_signal(factors, session), session), session
        )

    def _average_posterior(self, batch: Batch, encoded: Encoded, samples: int) -> Prediction:
        """The mean over posterior samples; with none, one pass through the posterior's mean."""
        trials, bins, _ = batch.neural.shape
        total: dict[str, Tensor] = {}
        for ic_noise, input_noise in self._shared_noise(samples, bins):
            generated = self.network.generate(encoded, ic_noise, input_noise.expand(trials, -1, -1))
            outputs = self.outputs(generated, batch.session)
            total = {name: total[name].add_(value) for name, value in outputs.items()} if total else outputs
        mean = {name: value.div_(samples) for name, value in total.items()} if samples else total
        initial = {"initial_condition": encoded.ic_mean}
        return Prediction(mean.pop("rates"), mean.pop("factors"), mean, initial)

    def outputs(self, generated: Generated, session: Tensor) -> dict[str, Tensor]:
        rates = self._compute_rates(generated.factors, session)
        outputs = {"rates": rates, "factors": generated.factors, "generator_states": generated.states}
        if self.settings.inferred_input_dim:
            outputs["inferred_inputs"] = generated.posterior[..., : self.settings.inferred_input_dim]
        return outputs

    def _shared_noise(self, samples: int, bins: int) -> list[tuple[Tensor, Tensor]]:
        """For each sample, noise [ic] and [time, input] that all trials share, in opposite pairs.

        It is drawn in time order from a fixed seed, so a trial's noise depends on neither batch nor padding.
        """
        n_ic, n_inputs = self.settings.ic_dim, self.settings.inferred_input_dim
        if not samples:
            return [(torch.zeros(n_ic, device=self.device), torch.zeros(bins, n_inputs, device=self.device))]
        rng, pairs = np.random.RandomState(0), (samples + 1) // 2  # this generator's sequence is frozen
        ic, inputs = (
            torch.tensor(rng.standard_normal(shape), dtype=torch.float32, device=self.device)
            for shape in ((pairs, n_ic), (bins, pairs, n_inputs))
        )
        return [(sign * ic[pair], sign * inputs[:, pair]) for pair in range(pairs) for sign in (1, -1)][
            :samples
        ]


def _resize_mapper(model: Lfads, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """The mapper has the behaviour columns of training, and `refit_decoder` may have given the layout others."""
    mean = state.get(f"{prefix}mapper.mean")
    if model.mapper is not None and mean is not None and len(mean) != len(model.mapper.mean):
        with RandomSequence(0).activate():
            model.mapper = Mapper([model.settings.factor_dim, len(mean)])
