"""Several trained models as one: rates and behaviour are averaged, and factors are concatenated."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.recording import Recording
from lfads_suite.data.store import TrialStore
from lfads_suite.inference.calibration import calibrate_on_validation, recalibrate_for_decoder
from lfads_suite.inference.decoding import decode_trials
from lfads_suite.inference.protocol import FilterState
from lfads_suite.inference.results import Mode, Prediction
from lfads_suite.models.adaptation.sessions import select_session_model
from lfads_suite.models.base import LatentModel
from lfads_suite.models.checkpoint import get_model_class
from lfads_suite.models.serialization import ModelSettings
from lfads_suite.nn.likelihoods import Likelihood
from lfads_suite.training.decoders import DecoderRefit
from lfads_suite.training.validation import ValidationScorer

MIN_MEMBERS = 2  # the best model was picked on the same validation data, which biases its own score upwards


class EnsembleSettings(ModelSettings):
    members: list[dict[str, Any]] = Field(min_length=1)  # each one's `model` and `hyper_parameters`


class Ensemble(LatentModel):
    """Members of one model class. It is not trained itself, and is scored with its first member's likelihood."""

    name = "ensemble"
    settings_class = EnsembleSettings
    predicts_behavior = True

    def __init__(
        self, layout: Layout | dict[str, Any], settings: dict[str, Any], members: Sequence[LatentModel] = ()
    ):
        super().__init__(layout, settings)
        members = members or [
            get_model_class(m["model"])(**m["hyper_parameters"]) for m in self.settings.members
        ]
        self.members: Any = nn.ModuleList(members)
        self.supervised = members[0].supervised  # type: ignore[misc]
        self.modes = members[0].modes  # type: ignore[misc]
        self.has_posterior = members[0].has_posterior  # type: ignore[misc]

    @classmethod
    def of(cls, members: Sequence[LatentModel]) -> "Ensemble":
        described = [
            {key: member.get_checkpoint_metadata()[key] for key in ("model", "hyper_parameters")}
            for member in members
        ]
        settings = {"members": described, "decoder_features": "factors", "decoder_lags": [0]}
        return cls(members[0].layout, settings, members).to(members[0].device).eval()

    @property
    def likelihood(self) -> Likelihood:  # type: ignore[override]
        return self.members[0].likelihood

    def get_members(self) -> list[LatentModel]:
        return list(self.members)

    def predict(self, batch: Batch, mode: Mode, horizon: int) -> Prediction:
        outputs = (
            decode_trials(member, member.predict(batch, mode, horizon).series(), batch, mode)
            for member in self.members
        )
        return Prediction.from_series(_combine_outputs(outputs))

    def predict_for_validation(self, batch: Batch) -> Prediction:
        outputs = (
            decode_trials(member, member.predict_for_validation(batch).series(), batch, self.modes[0])
            for member in self.members
        )
        return Prediction.from_series(_combine_outputs(outputs))

    def group_by_fold(self) -> dict[int, list[LatentModel]]:
        """Return the members that validated on each fold."""
        groups: dict[int, list[LatentModel]] = {}
        for member in self.members:
            groups.setdefault(member.layout.valid_fold, []).append(member)
        return groups

    def calibrate_on_folds(self, store: TrialStore, recordings: Sequence[Recording]) -> None:
        """Calibrate the uncertainty on trials that the calibrated members did not train on.

        With one fold, those are the validation trials of `store`. With several there is no such trial for the
        whole ensemble, so it takes the mean of the calibrations that its members made on their own folds.
        So does an ensemble that was adapted from a source, whose members may have inherited theirs.
        """
        if len(self.group_by_fold()) == 1 and not getattr(self.members[0].settings, "source", None):
            recalibrate_for_decoder(self, store, recordings)
        elif self.has_posterior:
            self.stored["uncertainty"] = _merge_calibrations([m.stored["uncertainty"] for m in self.members])

    def copy_with_decoder(self, refit: DecoderRefit) -> "Ensemble":
        """Refit each member's decoder on its own fold."""
        ensemble = Ensemble.of([member.copy_with_decoder(refit) for member in self.members])
        ensemble.stored = dict(self.stored)
        ensemble.calibrate_on_folds(refit.prepare_data(self.layout)[1], refit.recordings)
        return ensemble

    def select_session(self, session: str | None = None, data: object = None) -> LatentModel:
        return select_session_model(self, session, data)

    def make_initial_state(self, session: int) -> tuple[FilterState, ...]:
        return tuple(member.make_initial_state(session) for member in self.members)

    def step(
        self, state: tuple[FilterState, ...], batch: Batch, horizon: int = 0
    ) -> tuple[tuple[FilterState, ...], dict[str, Tensor]]:
        steps = [member.step(part, batch, horizon) for member, part in zip(self.members, state, strict=True)]
        states, outputs = zip(*steps, strict=True)
        return states, _combine_outputs(outputs)

    def get_checkpoint_metadata(self) -> dict[str, Any]:
        return super().get_checkpoint_metadata() | {
            "members": [member.get_checkpoint_metadata() for member in self.members]
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.stored = checkpoint["stored"]
        for member, described in zip(self.members, checkpoint["members"], strict=True):
            member.on_load_checkpoint(described)


def _merge_calibrations(calibrations: Sequence[dict[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Combine the members' weights [column, term] as `_combine_outputs` combines their columns."""
    merged: dict[str, dict[str, Any]] = {}
    for key in set.intersection(*map(set, calibrations)):
        entries = [calibration[key] for calibration in calibrations]
        merged[key] = {"is_inherited": any(entry.get("is_inherited") for entry in entries)}
        for name in ("rates", "factors", "behavior"):
            if weights := [entry[name] for entry in entries if name in entry]:
                merged[key][name] = (
                    torch.cat(weights) if name == "factors" else torch.stack(weights).nanmean(0)
                )
    return dict(sorted(merged.items()))


def _combine_outputs(member_outputs: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Average the rates and behaviour as they arrive, and concatenate the factors.

    Posterior variances are those of the mixture of the members, so they include the spread between members.
    """
    totals: dict[str, Tensor] = {}
    factors: dict[str, list[Tensor]] = {}
    for outputs in member_outputs:
        for name in ("factors", "factors_variance"):
            if name in outputs:
                factors.setdefault(name, []).append(outputs[name])
        moments: dict[str, Tensor] = {
            name: outputs[name] for name in ("rates", "behavior") if name in outputs
        }
        if "factors_variance" in outputs:
            moments |= {
                f"{name}_variance": mean.double().square() + outputs.get(f"{name}_variance", 0)
                for name, mean in moments.items()
            }
        totals = {name: totals[name] + value for name, value in moments.items()} if totals else moments
    combined = {name: total / len(factors["factors"]) for name, total in totals.items()}
    for name in ("rates", "behavior"):
        if (square := combined.get(f"{name}_variance")) is not None:
            combined[f"{name}_variance"] = (square - combined[name].double().square()).clamp(min=0).float()
    return combined | {name: torch.cat(parts, dim=-1) for name, parts in factors.items()}


@torch.no_grad()
def compute_selection_score(model: LatentModel, data: RecordingDataModule) -> float:
    validation = ValidationScorer(model, data.store)
    for batch in data.store.batches("valid"):
        validation.add_batch(batch if model.supervised else batch._replace(behavior=None))
    return validation.compute_scores()["score"]


def select_ensemble(
    ranked: Sequence[LatentModel], data: RecordingDataModule, finish: Callable[[LatentModel], None]
) -> tuple[Ensemble, list[float]]:
    """Return the best ensemble of leading `ranked` models, and the validation score of each ensemble size.

    Only the size is chosen: selecting a subset would fit the noise of a small validation set.
    `finish` is called once on every member.
    """
    for model in ranked:
        if model.supervised:  # its score may need its decoder
            finish(model)
    scores = [compute_selection_score(Ensemble.of(ranked[: size + 1]), data) for size in range(len(ranked))]
    smallest = min(MIN_MEMBERS, len(ranked))
    members = ranked[: smallest + int(np.argmax(scores[smallest - 1 :]))]
    for model in members:
        if not model.supervised:
            finish(model)
    ensemble = Ensemble.of(members)
    calibrate_on_validation(ensemble, data.store, data.recordings)
    return ensemble, scores


MODEL = Ensemble
