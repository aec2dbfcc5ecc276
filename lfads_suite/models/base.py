"""The interface that every model shares: its predictions and the calls that users make."""

import importlib.util
import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.recording import Recording, list_recordings
from lfads_suite.data.store import TrialStore
from lfads_suite.errors import UserError, make_missing_extra_error
from lfads_suite.files import write_atomically
from lfads_suite.inference import calibration, chunks, decoding
from lfads_suite.inference.protocol import AnyDecoder, FilterState
from lfads_suite.inference.results import Inference, Mode, Prediction
from lfads_suite.inference.step import make_initial_state, run_step
from lfads_suite.inference.stream import Stream
from lfads_suite.models.serialization import ModelSettings, SerializableModel
from lfads_suite.nn.likelihoods import Likelihood
from lfads_suite.ops.torch_state import float32_by_default
from lfads_suite.settings import make_unknown_key_error
from lfads_suite.training.decoders import DecoderRefit, fit_decoders

log = logging.getLogger(__name__)

type ModelFactory = Callable[[RecordingDataModule], LatentModel]


class LatentModel(SerializableModel):
    """A subclass sets `likelihood` and supplies `predict`. `GradientModel` and `EmModel` add the training contract."""

    modes: ClassVar[tuple[Mode, ...]] = ("smooth",)
    supervised: ClassVar[bool] = False  # selected on behaviour
    predicts_behavior: ClassVar[bool] = False  # its predictions hold behaviour, so it needs no decoder
    has_posterior: ClassVar[bool] = False  # it adds variances for `Batch.needs_variances`
    likelihood: Likelihood

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        super().__init__(layout, settings)
        if self.settings.decoder_features == "rates" and len(self.layout.sessions) > 1:
            raise UserError(
                "Sessions have different channels, so one decoder needs model.decoder_features=factors."
            )
        self.run_dir: Path | None = None

    def __repr__(self) -> str:
        """A summary in place of torch's list of layers, which `named_modules` still gives."""
        layout, settings = self.layout, self.settings.model_dump()
        parts = [
            f"{name}={settings[name]}"
            for name in ("factor_dim", "causal", "supervised")
            if settings.get(name)
        ]
        if members := getattr(self, "members", None):
            parts.append(f"{len(members)} {members[0].name} members")
        names = [session.name for session in layout.sessions]
        parts.append(f"session={names[0]!r}" if len(names) == 1 else f"{len(names)} sessions")
        parts += [f"{layout.n_channels} channels", f"bin_s={layout.bin_s:g}", f"modes={'/'.join(self.modes)}"]
        if likelihood := getattr(self, "likelihood", None):
            parts.append(f"likelihood={likelihood.name}")
        if layout.n_behavior:
            parts.append(f"behavior={layout.behavior_names or layout.n_behavior}")
        if self.run_dir is not None:
            parts.append(f"run_dir={str(self.run_dir)!r}")
        return f"{type(self).__name__}({', '.join(parts)})"

    # What a model supplies

    @classmethod
    def create(cls, data: RecordingDataModule, settings: dict[str, Any]) -> "LatentModel":
        model = cls(data.layout, settings)
        with torch.no_grad():
            model.initialize(data)
        return model

    @classmethod
    def make_member_factories(cls, settings: dict[str, Any]) -> list[ModelFactory]:
        """Return the functions that create an ensemble's members, in turn. Several imply the ensemble's size."""
        return [partial(cls.create, settings=settings)]

    @classmethod
    def finalize_assembly(cls, model: "LatentModel", settings: dict[str, Any]) -> None:
        """Add to `model`, which is of this class or an ensemble of it, what its members need not hold each."""

    def initialize(self, data: RecordingDataModule) -> None:
        """Set normalisation and starting weights from the training trials."""

    def predict(self, batch: Batch, mode: Mode, horizon: int) -> Prediction:
        """Return deterministic outputs, in which a trial depends on neither the others nor its padding."""
        raise NotImplementedError

    def predict_for_validation(self, batch: Batch) -> Prediction:
        """Return the prediction that validation scores; override it if `predict` is costly."""
        return self.predict(batch, self.modes[0], 1)

    def compute_validation_outputs(self, batch: Batch) -> tuple[Prediction, dict[str, Tensor]]:
        """Return `predict_for_validation`, and the scalars to log for validation, as means over the trials."""
        return self.predict_for_validation(batch), {}

    def make_filter_state(self, session: int) -> FilterState:
        """Return the state of `run_filter` before the first bin of the session with index `session`.

        It may also hold constants that would be costly to derive from the weights at every step.
        """
        raise UserError(
            f"{self.name} needs `make_filter_state` and `run_filter` to stream, or to filter a long recording. "
            "docs/extending.md describes them."
        )

    def run_filter(self, state: FilterState, batch: Batch, horizon: int) -> tuple[FilterState, Prediction]:
        """Continue from `state` over the consecutive bins of one trial in `batch`, without changing either.

        Return the state after `batch.drop_last_bins(horizon)`, and a prediction for every bin of `batch`, each
        from the bins up to `horizon` before it. The first `horizon` are used only at the start of a trial.
        """
        raise NotImplementedError

    def get_default_early_stopping_epochs(self, steps_per_epoch: int) -> int:
        return 10

    def estimate_floats_per_bin(self) -> int:
        """Return the approximate number of floats that a training step holds for each bin of its batch."""
        return 8 * self.layout.n_channels

    def get_fixed_decoder(self) -> AnyDecoder | None:
        """Return the decoder that training must use unchanged, if there is one."""
        return None

    def normalize_activity(self, batch: Batch) -> Tensor | None:
        """Return the shown activity [trial, time, width] for the recurrent decoder, or None if it gets none.

        Each bin must be centred, depend on that bin alone, and have the same columns in every session.
        """
        return None

    def get_members(self) -> list["LatentModel"]:
        """Return the members of an ensemble, or else this model alone."""
        return [self]

    def get_input_statistics(self) -> dict[str, Any]:
        """Return the fields of `Inference` by which figures judge whether an inferred input is in use."""
        return {}

    def get_decoded_modes(self) -> list[Mode]:
        """Return the modes that get a decoder. "predict" uses that of "filter"."""
        return [] if self.predicts_behavior else [mode for mode in self.modes if mode != "predict"]

    def finalize_model(self, data: RecordingDataModule) -> None:
        """Fit the decoders, and whatever else is stored with the model. It is called on the best weights."""
        if not self.layout.n_behavior or not self.get_decoded_modes():
            return
        self.fit_decoders(data.store, self.get_decoded_modes(), self.layout.windowed)
        if not self.decoders:
            log.warning("No training trial has any behaviour, so the model gets no decoder.")

    @float32_by_default()
    def fit_decoders(self, store: TrialStore, modes: Sequence[Mode], are_windows: bool) -> None:
        """Replace all decoders by those of `modes`. The trials of `store` may be windows of continuous recordings."""
        self.decoders = {}
        for mode in modes:
            self.decoders |= fit_decoders(self, store, mode, are_windows)

    def get_decoder(self, mode: str, session: int) -> AnyDecoder | None:
        """Return the decoder of `mode` for the session with index `session`: its own, or else the pooled one."""
        name = "smooth" if mode == "smooth" else "filter"
        return self.decoders.get(f"{name}/{session}", self.decoders.get(name))

    # What users call

    def infer(
        self,
        data: Recording | ArrayLike | os.PathLike,
        mode: Mode = "smooth",
        horizon: int = 1,
        session: str | None = None,
        inputs: ArrayLike | None = None,
        check_units: bool = True,
        uncertainty: bool = False,
    ) -> Inference:
        """Return the rates, factors and behaviour for `data`.

        Args:
            data: A `Recording`, a [trial, time, channel] or [time, channel] array, a DataFrame whose columns are
                channels, or the path of a file, which is read with the settings of training.
            mode: "smooth" uses the whole trial, "filter" the bins up to each one, and "predict" those up to
                `horizon` bins before it.
            horizon: The number of bins to look ahead, for `mode="predict"` only.
            session: The training session that `data` belongs to, if the model has several.
            inputs: The known inputs, if the model was trained with some.
            check_units: Whether to raise a `UserError` for data in other units than the training data.
            uncertainty: Whether to add `rates_std`, `factors_std` and `behavior_std`.
        """
        return chunks.infer(self, data, mode, horizon, session, inputs, check_units, uncertainty)

    def select_session(self, session: str | None = None, data: object = None) -> "LatentModel":
        """Return the model that serves a session: this one, or one that it was fine-tuned from.

        Args:
            session: The session's name, or None to choose by `data`.
            data: A `Recording` or an array. Its channels decide, then its session name; the latest wins a tie.
        """
        return self

    def calibrate_uncertainty(self, recording: Recording, session: str | None = None) -> Self:
        """Return a copy of the model whose standard deviations are calibrated on `recording`.

        Args:
            recording: Data with behaviour for `behavior_std`. Its `valid` trials are used if it has some, and
                otherwise all but its test trials. Any part that the model was fitted on is left out.
            session: As for `infer`.
        """
        model = self.deserialize(self.serialize()).to(self.device)
        model.stored = dict(self.stored)
        calibration.calibrate_on_recording(model, recording, session)
        return model

    def stream(self, session: str | None = None, check_units: bool = True, adapt: bool = False) -> Stream:
        """Return a stateful filter: `step(one_bin)` gives what `infer(mode="filter")` gives for that bin.

        Args:
            session: As for `infer`.
            check_units: As for `infer`.
            adapt: Whether to follow drift without labels, by mapping each channel's running mean and scale to
                those of training. The outputs then differ from those of `infer`.
        """
        self.check_mode("filter")
        return Stream(self._copy_to_cpu(), session, check_units, adapt)

    def to_onnx(self, path: str | os.PathLike, session: str | None = None, adapt: bool = False) -> None:  # type: ignore[override]
        """Write one step of a stream as an ONNX file, as `lfads-suite export` does. It needs the `onnx` extra.

        Args:
            path: The file to write.
            session: As for `infer`.
            adapt: As for `stream`.
        """
        if not importlib.util.find_spec("onnx"):
            raise make_missing_extra_error("Writing ONNX", "onnx")
        from lfads_suite.inference.onnx_export import make_onnx_model

        exported = make_onnx_model(self._copy_to_cpu().select_session(session), session, adapt)
        path = Path(path).expanduser()
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(exported.SerializeToString())

    def _copy_to_cpu(self) -> Self:
        """Return this model if it is on the CPU, else a copy. A step's hundred tiny operations are faster there."""
        return self if self.device.type == "cpu" else self.deserialize(self.serialize())

    @float32_by_default()
    def refit_decoder(
        self,
        recording: Recording | Sequence[Recording],
        decoder: str = "auto",
        *,
        session: str | None = None,
        valid_fraction: float | None = None,
        seed: int | None = None,
        **settings: object,
    ) -> Self:
        """Return a copy of the model with a decoder fitted on `recording`. Its other weights are unchanged.

        Args:
            recording: Data with the model's channels and any behaviour, or a list with one for each of several
                sessions. Its test trials are not used.
            decoder: "auto", "linear" or "recurrent".
            session: The training session that `recording` belongs to, if the model has several.
            valid_fraction: The fraction of the data on which "auto" chooses, unless it has validation trials.
            seed: The seed of that split. Both default to those of training, which reproduce its split.
            **settings: `decoder_lags`, which is "auto" by default, and `decoder_features` and
                `decoder_reads_activity`, which default to the model's.
        """
        for name in settings.keys() - ModelSettings.model_fields:
            raise make_unknown_key_error(name, ModelSettings.model_fields)
        settings = {"decoder": decoder, "decoder_lags": "auto"} | settings
        return self.copy_with_decoder(
            DecoderRefit(list_recordings(recording), session, valid_fraction, seed, settings)
        )

    def copy_with_decoder(self, refit: DecoderRefit) -> Self:
        return refit.apply(self)

    def make_initial_state(self, session: int) -> FilterState:
        """Return the state of `step` before the first bin of the session with index `session`."""
        return make_initial_state(self, session)

    def step(
        self, state: FilterState, batch: Batch, horizon: int = 0
    ) -> tuple[FilterState, dict[str, Tensor]]:
        """Advance by the bins of `batch`. A pure function, from which streams and long recordings are computed.

        Args:
            state: From `make_initial_state`, or from the previous step.
            batch: One or more consecutive bins of one trial, in the data's units.
            horizon: The number of bins to look ahead. Consecutive batches must overlap by that many bins.

        Returns:
            The next state, whose shapes are those of `state`, and the named outputs [1, time, ...] of the bins
            that the previous batch did not include.
        """
        return run_step(self, state, batch, horizon)

    def check_mode(self, mode: str) -> None:
        if mode not in self.modes:
            raise UserError(f"{self.name} has no mode '{mode}'. It supports: {', '.join(self.modes)}.")

    def get_decoder_input(self, prediction: Prediction) -> Tensor:
        series = prediction.series()
        return series["behavior"] if self.predicts_behavior else decoding.select_features(self, series)

    def predict_step(self, batch: Recording, batch_index: int, dataloader_idx: int = 0) -> Inference:
        """`Trainer.predict` gives one `infer` output for each of the datamodule's recordings."""
        with torch.inference_mode(False):
            return self.infer(batch, self.modes[0])
