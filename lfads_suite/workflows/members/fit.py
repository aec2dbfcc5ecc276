"""One member's fit, which runs in a worker and leaves its results in the member's directory."""

import json
import traceback
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from lightning import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger

from lfads_suite.config import Config
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.errors import UserError
from lfads_suite.files import write_text
from lfads_suite.models.base import LatentModel
from lfads_suite.models.checkpoint import supply_model_class
from lfads_suite.models.checkpoint_file import read_checkpoint
from lfads_suite.ops.memory import limit_malloc_caching
from lfads_suite.training.state import TrainingState
from lfads_suite.workflows import fitting
from lfads_suite.workflows.callbacks import MetricsCsvWriter
from lfads_suite.workflows.pool.dispatch import Send
from lfads_suite.workflows.pool.processes import configure_process
from lfads_suite.workflows.run_directory import to_yaml, write_json
from lfads_suite.workflows.terminal import show_logs

RESULT_FILE = "training.json"  # written last, so it marks a finished member
STOPPING_KEYS = ("trainer", "patience", "callbacks")  # if one changes on resume, a finished member continues


@dataclass
class MemberFit:
    """`config` is that of `train` for the member alone, with the member's directory as `run_dir`."""

    config: Config
    model: LatentModel
    data: RecordingDataModule
    callbacks: list[Callback]
    thread_count: int | None = None  # of its worker process; None in the caller's process

    @property
    def directory(self) -> Path:
        return Path(self.config["run_dir"])

    def copy_untrained(self) -> Self:
        """Return a fit with its own model and callbacks, so that its graphs are freed when it ends."""
        try:
            callbacks = deepcopy(self.callbacks)
        except TypeError as error:
            raise UserError(
                f"Each member of an ensemble requires its own copy of `callbacks`, and deepcopy failed: {error}. "
                "Open files and locks in a callback's `setup`, not in its constructor."
            ) from None
        model = deepcopy(self.model, {id(self.data.store): self.data.store})
        return replace(self, model=model, data=self.data.copy_with_seed(self.data.seed), callbacks=callbacks)

    def read_final_state(self) -> TrainingState | None:
        """Return the state in which the member finished, or None if it has training left."""
        if not ((path := self.directory / RESULT_FILE).exists() and (self.directory / "best.ckpt").exists()):
            return None
        try:
            result = json.loads(path.read_bytes())
        except ValueError:  # it is damaged, and last.ckpt holds the same state
            return None
        is_current = all(result[key] == json.loads(json.dumps(self.config[key])) for key in STOPPING_KEYS)
        return TrainingState(**result["progress"]) if is_current else None

    def read_last_state(self) -> TrainingState:
        """Return the state from which the member resumes. Raise a `UserError` if its data has changed."""
        if not (path := self.directory / "last.ckpt").exists():
            return TrainingState()
        self.data.check_unchanged(checkpoint := read_checkpoint(path))
        return TrainingState(**checkpoint["progress"])

    def __call__(self, send: Send) -> Exception | None:
        """Train, and `send` each row of metrics.csv. Return the error that ended the fit, if any."""
        if self.thread_count is not None:
            configure_process(self.thread_count)
        try:
            with supply_model_class(type(self.model)), show_logs(), fitting.explain_gpu_memory_errors():
                self._fit(send)
        except (UserError, OSError, MemoryError) as error:
            return error.with_traceback(None)  # the traceback would keep the fit's graphs alive
        except Exception as error:
            if self.thread_count is None:
                return error
            return RuntimeError(f"A member failed in its worker process:\n{traceback.format_exc()}")
        return None

    def _fit(self, send: Send) -> None:
        config, directory = self.config, self.directory
        directory.mkdir(parents=True, exist_ok=True)
        (directory / RESULT_FILE).unlink(missing_ok=True)
        write_text(directory / "config.yaml", to_yaml(config))
        has_logger = (self.callbacks or config["callbacks"]) and config["logger"].get("mode") != "disabled"
        logger = CSVLogger(directory, "csv") if has_logger else None  # for what the user's callbacks log
        callbacks = [MetricsCsvWriter(directory / "metrics.csv"), _SendRows(send), *self.callbacks]
        with limit_malloc_caching(bool(config["data"].get("memory_gb"))):
            last = directory / "last.ckpt"
            fitting.fit_model(config, self.model, self.data, last, callbacks, finalize=True, logger=logger)
        self.model.save_checkpoint(directory / "best.ckpt")
        result = {key: config[key] for key in STOPPING_KEYS} | {"progress": vars(self.model.training_state)}
        write_json(directory / RESULT_FILE, result)


class _SendRows(Callback):
    def __init__(self, send: Send):
        self._send = send

    def on_validation_end(self, trainer: Trainer, model: LatentModel) -> None:  # type: ignore[override]
        if not trainer.sanity_checking and model.training_state.history:
            self._send(model.training_state.history[-1])
