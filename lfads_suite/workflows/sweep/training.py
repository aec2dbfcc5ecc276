"""Training one segment, and every other use that a sweep makes of a model's training state."""

import functools
import json
import math
import os
import shutil
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch
from lightning import Callback, LightningModule, Trainer
from pydantic import BaseModel

from lfads_suite.config import Config
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.errors import DivergenceError, UserError
from lfads_suite.files import write_atomically
from lfads_suite.models.base import LatentModel
from lfads_suite.models.checkpoint import deserialize_model
from lfads_suite.models.checkpoint_file import read_checkpoint
from lfads_suite.models.gradient import EARLY_STOPPING_PLATEAUS, GradientModel
from lfads_suite.workflows import fitting
from lfads_suite.workflows.callbacks import MetricsCsvWriter
from lfads_suite.workflows.pool.dispatch import Send
from lfads_suite.workflows.pool.processes import configure_process
from lfads_suite.workflows.sweep.state import SegmentResult, TrainedRun


class Job(BaseModel):
    """What a worker requires to train one segment."""

    config: Config  # of `train`; trainer.max_epochs is the segment's last epoch
    split_seed: int  # the sweep's seed, so that a trial with another seed has the same validation trials
    start_epoch: int  # epochs completed in `parent_checkpoint`
    parent_checkpoint: Path | None
    checkpoint: Path
    deadline: float | None  # Unix time
    threads: int

    def __call__(self, send: Send) -> SegmentResult:
        """Train in a worker process."""
        configure_process(self.threads)
        result = train_segment(self)
        result.worker = f"local/{os.getpid()}"
        return result


class _StopAtDeadline(Callback):
    def __init__(self, deadline: float):
        self.deadline = deadline

    def on_train_epoch_end(self, trainer: Trainer, model: LightningModule) -> None:
        trainer.should_stop |= time.time() > self.deadline


def train_segment(job: Job) -> SegmentResult:
    """Train `job`, from its own checkpoint if an earlier attempt left one. An exception becomes the result."""
    try:
        with fitting.explain_gpu_memory_errors():
            return _fit_segment(job)
    except DivergenceError as error:
        return SegmentResult(status="diverged", error=str(error))
    except (UserError, OSError) as error:
        return SegmentResult(status="failed", error=str(error))
    except Exception as error:
        message = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
        return SegmentResult(status="failed", error=message)


def _fit_segment(job: Job) -> SegmentResult:
    config = job.config
    model_settings = {key: config["model"].get(key) for key in fitting.DATA_MODEL_KEYS}
    split = {"seed": job.split_seed, "valid_fold": config.get("valid_fold", 0)}
    data = _load_data(json.dumps({"data": config["data"], "model": model_settings} | split))
    data = data.copy_with_seed(config["seed"])
    model = fitting.make_model(config, data)
    if job.parent_checkpoint is not None and not job.checkpoint.exists():
        with write_atomically(job.checkpoint) as temporary_path:
            shutil.copyfile(job.parent_checkpoint, temporary_path)
    callbacks: list[Callback] = [MetricsCsvWriter(job.checkpoint.with_name("metrics.csv"))]
    callbacks += [] if job.deadline is None else [_StopAtDeadline(job.deadline)]
    fitting.fit_model(config, model, data, job.checkpoint, callbacks)
    progress = model.training_state
    start_s = max(
        (row["elapsed_s"] for row in progress.history if row["epoch"] <= job.start_epoch), default=0
    )
    # A Trainer argument or a callback that ended this segment early would also end the next.
    is_out_of_time = job.deadline is not None and time.time() > job.deadline
    is_ended_by_trainer = progress.epoch < config["trainer"]["max_epochs"] and not is_out_of_time
    return SegmentResult(
        status="finished" if model.should_stop_early or is_ended_by_trainer else "paused",
        rows=[row for row in progress.history if row["epoch"] > job.start_epoch],
        epoch=progress.epoch,
        best_score=progress.best_score,
        best_epoch=progress.best_epoch,
        last_gain_epoch=progress.last_gain_epoch,
        train_s=progress.elapsed_s - start_s,
        threads=torch.get_num_threads(),
    )


@functools.lru_cache(maxsize=1)
def _load_data(config_json: str) -> RecordingDataModule:
    return fitting.make_data(json.loads(config_json))


def load_best_model(run: TrainedRun, config: Config, data: RecordingDataModule) -> LatentModel:
    """Return the model that `config` trained on `data`, with its best weights and the state in which `run` ended."""
    checkpoint = read_checkpoint(run.checkpoint)
    model = deserialize_model(checkpoint)
    if config["model"].get("source"):  # finalisation needs the teacher, which no checkpoint holds
        model = fitting.make_model(config, data).eval()
        model.on_load_checkpoint(checkpoint)
    model.load_state_dict(model.best_state)
    state = model.training_state
    state.history = [row for segment in reversed(run.lineage) for row in segment.rows]
    state.epoch, state.step = run.last_segment.epoch, int(state.history[-1]["step"])
    return model


def get_default_round_epochs(model: LatentModel, data: RecordingDataModule) -> int:
    """Return the epochs of a round for `sweep.round_epochs=auto`."""
    return math.ceil(model.get_default_early_stopping_epochs(data.steps_per_epoch) / EARLY_STOPPING_PLATEAUS)


def get_early_stopping_epochs(model: LatentModel) -> int | None:
    """Return the `patience` setting, with `auto` resolved."""
    return model.patience


def is_mutable_setting(model: LatentModel, name: str, values: Sequence[object]) -> bool:
    """Return whether the model setting `name` can change during training: its `values` alter `schedule`."""
    if not isinstance(model, GradientModel):
        return False
    original, schedules = model.settings, []
    for value in values:
        model.settings = original.model_copy(update={name: value})
        schedules.append(model.schedule(1))
    model.settings = original
    return any(schedule != schedules[0] for schedule in schedules)
