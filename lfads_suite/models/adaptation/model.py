"""A gradient model that can start from a trained one, of which it retrains only the layers next to the channels."""

import logging
from functools import partial
from typing import Any, ClassVar, Self

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from lfads_suite.data.batch import Batch
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.errors import UserError
from lfads_suite.inference.calibration import copy_behavior_weights
from lfads_suite.inference.protocol import AnyDecoder
from lfads_suite.inference.provenance import warn_if_untrusted
from lfads_suite.models.adaptation import sessions, transfer
from lfads_suite.models.adaptation.loss import DecodingLoss, Teacher
from lfads_suite.models.adaptation.source import ChannelMap, Source, match_recording, open_sources
from lfads_suite.models.base import LatentModel, ModelFactory
from lfads_suite.models.gradient import GradientModel, GradientSettings
from lfads_suite.nn.sessions import Normalizer, SessionLinear

log = logging.getLogger(__name__)

# These replace the source's settings. A frozen network needs no regularisation.
FINE_TUNING_SETTINGS = {
    "learning_rate": 0.006,
    "warmup_steps": 5,
    "average_steps": 20,
    "weight_decay": 0.0,
    "dropout": 0.0,
    "jitter_s": 0.0,
    "l2_generator_weight": 0.0,
    "l2_controller_weight": 0.0,
    "ramp_steps": 0,
}
DISTILLATION_MASKS = {"coordinated_dropout": 0.0, "channel_dropout": 0.45}
LABELLED_MASKS = {"coordinated_dropout": 0.0, "channel_dropout": 0.3}
DECODER_SETTINGS = ("decoder", "decoder_features", "decoder_lags")
LABEL_WEIGHT = 3.0  # of the decoder's z-scored squared error, against the likelihood of one entry
READ_IN_RATE = 2.5  # the read-in's learning rate is multiplied by this over the root of the channel count


class AdaptableSettings(GradientSettings):
    source: str | None = None
    source_session: str | None = None
    steps: PositiveInt = 150
    distillation_weight: NonNegativeFloat = 0.3


class AdaptableModel(GradientModel):
    """A subclass supplies `get_session_layers`, and passes its loss through `add_adaptation_terms`."""

    normalizer: Normalizer
    fixed_settings: ClassVar[tuple[str, ...]] = ()  # the source's weights depend on these
    teacher: Teacher | None = None
    decoding_loss: DecodingLoss | None = None
    has_shared_channels = False  # with its source
    uses_labels = False  # to fit the source's decoder

    def get_session_layers(self) -> tuple[SessionLinear | None, SessionLinear]:
        """Return the read-in, if there is one, and the read-out."""
        raise NotImplementedError

    def fit_normalization(self, data: RecordingDataModule) -> None:
        self.normalizer.fit(data.channel_moments)

    @classmethod
    def get_source_class(cls) -> type[LatentModel]:
        return cls

    @classmethod
    def derive_settings(cls, source: Source, is_decoder_kept: bool) -> dict[str, Any]:
        """Return the settings that the adapted model needs in place of the source's."""
        raise NotImplementedError

    # Construction

    @classmethod
    def create(cls, data: RecordingDataModule, settings: dict[str, Any]) -> LatentModel:
        if not settings.get("source"):
            return super().create(data, settings)
        adapt, *others = cls.make_member_factories(settings)
        if others:
            raise UserError(
                f"source={settings['source']} is an ensemble, which only `train` and lfads_suite.fit can adapt. "
                "Save one of its `members` with save_checkpoint, and use that file."
            )
        model = adapt(data)
        cls.finalize_assembly(model, settings)
        return model

    @classmethod
    def make_member_factories(cls, settings: dict[str, Any]) -> list[ModelFactory]:
        if not settings.get("source"):
            return super().make_member_factories(settings)
        sources = open_sources(settings["source"], settings.get("source_session"), cls.get_source_class())
        return [partial(torch.no_grad()(cls.adapt_source), each, overrides=settings) for each in sources]

    @classmethod
    def finalize_assembly(cls, model: LatentModel, settings: dict[str, Any]) -> None:
        if settings.get("source"):
            sessions.keep_source_sessions(model, settings["source"])

    def select_session(self, session: str | None = None, data: object = None) -> LatentModel:
        return sessions.select_session_model(self, session, data)

    @classmethod
    def adapt_source(cls, source: Source, data: RecordingDataModule, overrides: dict[str, Any]) -> Self:
        """Return the model for `data` before its fine-tuning. `overrides` replace the source's settings."""
        layout = match_recording(source, data)
        channels = ChannelMap.match(source, layout.sessions[0], is_overlap_required=False)
        warn_if_untrusted(source.model)
        has_labels = len(data.store.get_labelled_trials("train")) > 0
        if not has_labels and len(data.store.get_labelled_trials("valid")):
            log.warning(
                "Only validation trials have behaviour, so fine-tuning uses no labels. Set another split_seed, or "
                "mark labelled trials as `train` in Recording.split."
            )
        is_decoder_kept = bool(source.model.decoders) and (has_labels or bool(channels.origins))
        if source.model.decoders and not is_decoder_kept:
            log.warning(
                "The recording has neither the source's channels nor behaviour, so it gets no decoder."
            )
            layout.n_behavior, layout.behavior_names, layout.behavior_range = 0, None, None
        masks = (LABELLED_MASKS if has_labels else DISTILLATION_MASKS) if channels.origins else {}
        model = cls(layout, cls._merge_settings(source, masks | overrides, is_decoder_kept))
        model.inherit_weights(source, data, channels, is_decoder_kept)
        if channels.origins:
            model.start_distillation()
        if has_labels and is_decoder_kept:
            model.uses_labels = True
            data.oversample_labelled_trials()
            if decoder := model.decoders.get("smooth"):
                model.decoding_loss = DecodingLoss(decoder, data.store)
        return model

    @classmethod
    def _merge_settings(
        cls, source: Source, overrides: dict[str, Any], is_decoder_kept: bool
    ) -> dict[str, Any]:
        """Return the source's settings with `overrides`. Raise a `UserError` for one that cannot differ."""
        inherited, derived = source.model.settings.model_dump(), cls.derive_settings(source, is_decoder_kept)
        for name in overrides.keys() & {*cls.fixed_settings, *(DECODER_SETTINGS if is_decoder_kept else ())}:
            if overrides[name] not in (inherited[name], (inherited | derived)[name]):
                hint = ", and use refit_decoder afterwards" if name in DECODER_SETTINGS else ""
                raise UserError(
                    f"model.{name}={overrides[name]} differs from the source's {inherited[name]}, whose weights "
                    f"depend on it. Leave it out{hint}."
                )
        names = cls.settings_class.model_fields.keys() - {"source_session", "steps", "distillation_weight"}
        if source.model.name != cls.name:  # NoMAD's value is for its own short schedule
            names.remove("plateau_steps")
        return {name: (inherited | FINE_TUNING_SETTINGS)[name] for name in names} | overrides | derived

    def inherit_weights(
        self, source: Source, data: RecordingDataModule, channels: ChannelMap, is_decoder_kept: bool = True
    ) -> None:
        """Copy and freeze what sessions share, and start each matched channel as it was in `source`."""
        earlier, (read_in, read_out) = source.model, self.get_session_layers()
        assert read_in is not None
        own_modules = [read_in, read_out, self.likelihood, self.normalizer, getattr(self, "limits", None)]
        prefixes = tuple(f"{name}." for name, module in self.named_modules() if module in own_modules)
        shared = {
            name: value for name, value in earlier.state_dict().items() if not name.startswith(prefixes)
        }
        self.load_state_dict(shared, strict=False)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name.startswith(prefixes))
        self.fit_normalization(data)
        read_out.bias.copy_(self.likelihood.fit(data.channel_moments))
        if channels.origins:
            self.set_read_in(*transfer.renormalize_read_in(self, source, channels))
            transfer.copy_noise_parameters(self, source, channels)
            transfer.copy_read_out(self, source, channels)
        self.stored["seen"] = earlier.stored.get("seen", {})
        self.has_shared_channels = bool(channels.origins)
        if is_decoder_kept:
            self.decoders = source.get_decoders()
            self.stored["uncertainty"] = {  # replaced if the validation trials have behaviour
                key.replace(f"/{source.session}", "/0"): copy_behavior_weights(weights)
                for key, weights in earlier.stored.get("uncertainty", {}).items()
                if key.endswith(f"/{source.session}")
            }

    def set_read_in(self, weight: Tensor, bias: Tensor) -> None:
        read_in: Any = self.get_session_layers()[0]
        read_in.weight.copy_(weight)
        read_in.bias.copy_(bias)

    def start_distillation(self) -> None:
        """Make the present weights the teacher."""
        self.teacher = Teacher(self) if self.settings.distillation_weight else None

    # Training

    @property
    def keeps_last_epoch(self) -> bool:
        """The validation likelihood measures neither distillation nor decoding, so it must not select."""
        return self.teacher is not None or (self.uses_labels and self.has_shared_channels)

    @property
    def should_stop_early(self) -> bool:
        """A model that starts near its optimum would improve slightly for ever, so it has a budget of steps."""
        if not self.has_shared_channels:
            return super().should_stop_early
        return self.patience is not None and self.training_state.step >= self.settings.steps

    def get_trained_parameters(self) -> list[Any]:
        read_in = self.get_session_layers()[0]
        if not self.has_shared_channels or not isinstance(read_in, SessionLinear):
            return super().get_trained_parameters()
        # Adam moves every weight alike, so the noise that a step adds grows with the root of the channel count.
        rate = self.settings.learning_rate * min(1, READ_IN_RATE / self.layout.n_channels**0.5)
        others: list[nn.Parameter] = [p for p in super().get_trained_parameters() if p is not read_in.weight]
        return [{"params": others}, {"params": [read_in.weight], "lr": rate}]

    def add_adaptation_terms(
        self, terms: dict[str, Tensor], series: dict[str, Tensor], batch: Batch
    ) -> dict[str, Tensor]:
        """Return the loss `terms` with those of adaptation. `series` holds the factors and the decoder's features."""
        loss, entry_count = terms.pop("loss"), batch.neural[0].numel()
        weight = batch.make_length_mask(batch.shown_lengths)
        if self.teacher is not None:
            if batch.behavior is not None and self.uses_labels:
                weight = weight * batch.behavior.isnan().all(-1, keepdim=True)
            terms["distillation"] = self.teacher.compute_error(series["factors"], batch, weight)
            loss = loss + self.settings.distillation_weight * entry_count * terms["distillation"]
        if self.decoding_loss is not None and batch.behavior is not None:
            features = series[self.settings.decoder_features]
            terms["behavior"] = self.decoding_loss.compute_error(features, batch.behavior)
            loss = loss + LABEL_WEIGHT * entry_count * terms["behavior"]
        return terms | {"loss": loss}

    def get_fixed_decoder(self) -> AnyDecoder | None:
        return self.decoders.get("smooth") if self.settings.source else None

    def finalize_model(self, data: RecordingDataModule) -> None:
        """An adapted model keeps its source's decoders."""
        self.restore_factor_scale(data)
        if not (self.settings.source and self.decoders):
            super().finalize_model(data)

    @torch.no_grad()
    def restore_factor_scale(self, data: RecordingDataModule) -> None:
        """Regression on a part of the channels shrinks the factors. The read-in's gain undoes that."""
        if self.teacher is not None and not self.uses_labels:
            for _ in range(2):
                self.scale_read_in(self.teacher.compute_gain(self, data.store).clamp(0.5, 2))

    def scale_read_in(self, gain: Tensor) -> None:
        self.get_session_layers()[0].weight.mul_(gain)  # type: ignore[union-attr]
