"""The callbacks that every model adds to its Trainer: selection, early stopping and finalisation."""

from typing import Any, cast

import torch
from lightning import Callback, Trainer

from lfads_suite.data.module import RecordingDataModule
from lfads_suite.inference.calibration import calibrate_on_validation
from lfads_suite.inference.protocol import InferenceModel
from lfads_suite.inference.seen_rows import record_seen_trials
from lfads_suite.ops.torch_state import RandomSequence
from lfads_suite.training.diagnostics import diagnose_fit
from lfads_suite.training.protocols import Trainable


class ModelSelection(Callback):
    """Keeps the weights with the best `valid/score`, stops a fit that no longer improves, and restores them."""

    def on_fit_start(self, trainer: Trainer, model: Trainable) -> None:  # type: ignore[override]
        trainer.should_stop |= model.should_stop_early  # a resumed fit may be complete

    def on_validation_end(self, trainer: Trainer, model: Trainable) -> None:  # type: ignore[override]
        if (
            trainer.state.fn == "fit"
            and not trainer.sanity_checking
            and model.training_state.update_best_score(model.keeps_last_epoch)
        ):
            model.best_state = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def on_train_epoch_end(self, trainer: Trainer, model: Trainable) -> None:  # type: ignore[override]
        trainer.should_stop |= model.should_stop_early

    def on_fit_end(self, trainer: Trainer, model: Trainable) -> None:  # type: ignore[override]
        if model.best_state:  # a fit without validation keeps its last weights
            model.load_state_dict(model.best_state)


class Finalization(Callback):
    """Runs `finalize_fit` on the selected weights, and on those that a later call restores with `ckpt_path`."""

    def _finalize_restored_weights(self, trainer: Trainer, model: Any) -> None:
        """A checkpoint from during a fit has no decoder. Only the data of that fit may supply one."""
        if trainer.state.fn == "fit" or not trainer.ckpt_path or model.decoders:
            return
        data = trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, RecordingDataModule) and data.checksum == model.restored_data_checksum:
            with torch.inference_mode(False):
                self.on_fit_end(trainer, model)

    on_validation_start = on_test_start = on_predict_start = _finalize_restored_weights  # type: ignore[assignment]

    def on_fit_end(self, trainer: Trainer, model: Any) -> None:
        device = model.device  # Lightning has moved the model to the CPU by now
        model.to(trainer.strategy.root_device).eval()
        with RandomSequence(0, model.device).activate():
            finalize_fit(model, model.data)
        model.to(device)


def finalize_fit(model: Trainable, data: RecordingDataModule) -> None:
    """Fit the decoder, diagnose the fit, calibrate the uncertainty, and record which trials the model has seen."""
    model.finalize_model(data)
    model.stored["diagnostics"] = diagnose_fit(model, data.store)
    if input_kl := model.training_state.get_best_kl("kl_input"):  # figures leave out collapsed inputs
        model.stored["input_kl"] = input_kl
    calibrate_on_validation(cast(InferenceModel, model), data.store, data.recordings)
    record_seen_trials(model.stored, data.store)
