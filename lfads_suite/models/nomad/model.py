"""A frozen LFADS with a new read-in and read-out, trained on a later day's activity alone."""

from typing import Any

from torch import Tensor, nn

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.errors import UserError
from lfads_suite.inference.results import Prediction
from lfads_suite.models.adaptation.model import DISTILLATION_MASKS, FINE_TUNING_SETTINGS
from lfads_suite.models.adaptation.source import ChannelMap, Source, match_recording
from lfads_suite.models.base import LatentModel
from lfads_suite.models.lfads import day_zero
from lfads_suite.models.lfads.model import Lfads
from lfads_suite.models.nomad import retuning, verdict
from lfads_suite.models.nomad.candidates import initialize_layers
from lfads_suite.models.nomad.layers import Alignment, Divergence
from lfads_suite.models.nomad.settings import AlignedSettings, NomadSettings

# The source's moments were taken with this much hidden, and the paper's method compares with them.
PAPER_MASKS = {"coordinated_dropout": day_zero.HIDDEN_ENTRIES, "channel_dropout": day_zero.HIDDEN_CHANNELS}
BINS_PER_DIMENSION = 5  # fewer say too little about a covariance
INHERITED_STATISTICS = ("factors", "generator_states", "held_out_gain")


class Nomad(Lfads):
    name = "nomad"
    settings_class = NomadSettings  # type: ignore[assignment]
    read_in: Any

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        self.settings_class = AlignedSettings  # type: ignore[assignment, misc]
        super().__init__(layout, settings)
        parsed = self.settings
        self.read_in = Alignment(self.layout.n_channels, parsed.read_in_dim)
        self.divergence = Divergence(
            parsed.factor_dim if parsed.aligned == "factors" else parsed.generator_dim
        )

    @classmethod
    def get_source_class(cls) -> type[LatentModel]:
        return Lfads

    @classmethod
    def finalize_assembly(cls, model: LatentModel, settings: dict[str, Any]) -> None:
        """An alignment keeps no earlier session. An ensemble's verdict rests on the means of its members' checks."""
        if members := getattr(model, "members", None):
            model.stored["verdict"] = verdict.combine_verdicts([each.stored["verdict"] for each in members])
            verdict.log_verdict(model.stored["verdict"], "The ensemble as a whole: ")

    @classmethod
    def adapt_source(cls, source: Source, data: RecordingDataModule, overrides: dict[str, Any]) -> "Nomad":
        parsed, layout = NomadSettings.parse(overrides, "model."), match_recording(source, data)
        summary = source.summary
        _check_bin_counts(summary, data, parsed.aligned)
        settings = (
            source.model.settings.model_dump() | FINE_TUNING_SETTINGS | cls.derive_settings(source, True)
        )
        settings |= PAPER_MASKS if parsed.method == "paper" else DISTILLATION_MASKS
        model = cls(layout, settings | parsed.model_dump())
        channels = ChannelMap.match(source, layout.sessions[0], is_overlap_required=True)
        model.inherit_weights(source, data, channels)
        model.divergence.fit(**summary[parsed.aligned])
        last = source.model.stored.get("verdict")
        model.stored["source"] = {name: summary[name] for name in INHERITED_STATISTICS}
        model.stored["source"]["untrusted"] = last["untrusted_sources"] + (not last["trusted"]) if last else 0
        candidate = model.stored["source"]["candidate"] = initialize_layers(model, source, data, channels)
        if candidate == "renormalised":
            model.read_in.requires_grad_(False)
        elif parsed.method == "auto":
            model.start_distillation()
        return model

    def fit_normalization(self, data: RecordingDataModule) -> None:
        """The frozen network and the regressed read-out hold only for typical bins."""
        super().fit_normalization(data)
        self.limits.max_rms.copy_(self.limits.robust_rms)

    def set_read_in(self, weight: Tensor, bias: Tensor) -> None:
        self.read_in.start.copy_(weight)
        self.read_in.bias.copy_(bias)

    def scale_read_in(self, gain: Tensor) -> None:
        self.read_in.start.mul_(gain)
        self.read_in.residual.mul_(gain)

    def schedule(self, step: int) -> dict[str, float]:
        weights = {name: getattr(self.settings, name) for name in ("kl_alignment_weight", "weight_decay")}
        return super().schedule(step) | weights

    def decayed_parameters(self) -> list[nn.Parameter]:
        return [self.read_in.gain, self.read_in.residual]

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        if self.settings.method != "paper":
            return super().loss_terms(batch)
        terms, generated = self.training_pass(self.limits.clip_activity(batch, self.normalizer))
        within = batch.make_length_mask(batch.shown_lengths)
        values = generated.factors if self.settings.aligned == "factors" else generated.states
        divergence, bins = self.divergence(values, within), within.sum() / len(within)
        loss = terms.pop("loss") + self.knobs["kl_alignment_weight"] * bins * divergence
        return terms | {"kl_alignment": divergence, "loss": loss}

    def compute_validation_outputs(self, batch: Batch) -> tuple[Prediction, dict[str, Tensor]]:
        prediction, terms = super().compute_validation_outputs(batch)
        values = prediction.series()[self.settings.aligned]
        return prediction, terms | {
            "kl_alignment": self.divergence(values, batch.make_length_mask(batch.shown_lengths))
        }

    def finalize_model(self, data: RecordingDataModule) -> None:
        """The decoders stay day 0's, and so does the target of any later day that is aligned to this one."""
        self.restore_factor_scale(data)
        source = self.stored["source"]
        train = day_zero.compute_latent_statistics(self, data.store, data.train_trials)
        valid = day_zero.compute_latent_statistics(self, data.store, data.store.trials("valid"))
        moments = (values.to(self.device) for values in train[self.settings.aligned].values())
        self.stored["verdict"] = outcome = verdict.evaluate_alignment(
            held_out_gain=valid["gain"] / source["held_out_gain"] if source["held_out_gain"] > 0 else 0.0,
            divergence=float(self.divergence.compute_from_moments(*moments)) / self.divergence.dimensions(),
            anchoring=verdict.compute_anchoring(retuning.compute_loadings(train, source), source["loadings"]),
            untrusted_sources=source["untrusted"],
        )
        verdict.log_verdict(outcome)
        target = {name: source[name] for name in INHERITED_STATISTICS}
        self.stored["day_zero"] = [train | target | {"day": data.recordings[0].day}]


def _check_bin_counts(summary: dict[str, Any], data: RecordingDataModule, aligned: str) -> None:
    width, bin_count = len(summary[aligned]["mean"]), data.store.shown_lengths[data.train_trials].sum()
    for whose, bins in (("This data", bin_count), ("The source's data", summary["bins"])):
        if bins < BINS_PER_DIMENSION * width:
            raise UserError(
                f"{whose} has {bins} training bins, too little for the covariance of {width} {aligned}. "
                f"Use at least {BINS_PER_DIMENSION * width} bins, or a source with fewer {aligned}."
            )
