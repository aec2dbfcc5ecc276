"""What the commands add to a Trainer: metrics.csv, the progress bar, last.ckpt and stopping on SIGTERM."""

import csv
import io
import logging
import signal
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from lfads_suite.files import write_text
from lfads_suite.models.checkpoint_file import read_checkpoint, write_checkpoint
from lfads_suite.workflows.terminal import messages

log = logging.getLogger(__name__)

SAVE_INTERVAL_S = 5.0
LINE_INTERVAL_S = 15.0  # where there is no terminal to draw a bar on
DISPLAYED_SCORES = ("valid/score", "valid/co_bps", "valid/behavior_r2")


def _format_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


class MetricsCsvWriter(Callback):
    """Keeps metrics.csv equal to the model's history, so a resumed run drops the rows that last.ckpt lacks."""

    def __init__(self, path: Path):
        self.path = path
        self._columns: list[str] = []

    def on_validation_end(self, trainer: Trainer, model: Any) -> None:
        if not trainer.sanity_checking and model.training_state.history:
            self.write_rows(model.training_state.history)

    def write_rows(self, history: list[dict[str, float]]) -> None:
        if history[-1].keys() <= set(self._columns):
            with self.path.open("a", encoding="utf-8") as file:
                file.write(_format_csv([map(history[-1].get, self._columns)]))
        else:
            self._columns = list(dict.fromkeys(name for row in history for name in row))
            write_text(
                self.path, _format_csv([self._columns, *(map(row.get, self._columns) for row in history)])
            )


class EpochProgressBar(Callback):
    """Lightning's bars redraw after each step, which costs as much as a step on a GPU."""

    def __init__(self) -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn(16), TimeElapsedColumn()
        self._bar = Progress(
            *columns, console=messages, refresh_per_second=4, disable=not messages.is_terminal
        )
        self._task = self._bar.add_task("starting")
        self._last_line = -LINE_INTERVAL_S

    def __enter__(self) -> Self:
        if messages.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if messages.is_terminal:
            self._bar.stop()

    def update(self, text: str, row: dict[str, float], completed: int, total: int) -> None:
        """Show `text`, the main scores in `row`, and a bar that is filled to `completed` of `total`."""
        scores = (
            f"{name.removeprefix('valid/')} {row[name]:.4f}" for name in DISPLAYED_SCORES if name in row
        )
        text = "  ".join([text, *scores])
        self._bar.update(self._task, description=text, completed=completed, total=total)
        if not messages.is_terminal and time.monotonic() - self._last_line > LINE_INTERVAL_S:
            messages.print(text)
            self._last_line = time.monotonic()

    def on_train_start(self, trainer: Trainer, model: object) -> None:
        self.__enter__()

    def on_train_epoch_end(self, trainer: Trainer, model: Any) -> None:
        progress, row = model.training_state, (model.training_state.history or [{}])[-1]
        # The bar runs to the epoch where the run ends unless the score improves.
        end = min(trainer.max_epochs or 0, progress.last_gain_epoch + (model.patience or 10**9))
        self.update(f"epoch {progress.epoch} (best {progress.best_epoch})", row, progress.epoch, end)

    def on_train_end(self, trainer: Trainer, model: object) -> None:
        self.__exit__()

    def on_exception(self, trainer: Trainer, model: object, exception: BaseException) -> None:
        self.on_train_end(trainer, model)


class LastCheckpoint(Checkpoint):
    """Saves after the first epoch, the final one, and every few seconds between."""

    def __init__(self, path: Path):
        self.path = path
        self._due = -1.0

    def on_train_epoch_end(self, trainer: Trainer, model: Any) -> None:
        final = trainer.should_stop or model.training_state.epoch == trainer.max_epochs
        final |= trainer.global_step == trainer.max_steps
        if trainer.strategy.broadcast(final or time.monotonic() > self._due):
            trainer.save_checkpoint(self.path, weights_only=False)  # with the optimiser; still plain tensors
            self._due = time.monotonic() + SAVE_INTERVAL_S


class SafeCheckpointIO(TorchCheckpointIO):
    """Lightning's checkpoints, written by rename and opened without unpickling."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: object = None
    ) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: str | Path, *args: object, **kwargs: object) -> dict[str, Any]:
        return read_checkpoint(path)


class StopOnSigterm(Callback):
    """Exits with code 143 after the step in which any process received SIGTERM.

    It replaces Lightning's handler, which exits with 0 and starts a broadcast that deadlocks DDP. A handler
    that the caller installed is kept instead: submitit ignores SIGTERM so that it can requeue the job.
    Lightning restores the caller's handlers when the fit ends.
    """

    def __init__(self) -> None:
        self._caller_handler = signal.getsignal(signal.SIGTERM)
        self._is_terminated = False

    def on_train_start(self, trainer: Trainer, model: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._caller_handler or self._record_signal)

    def _record_signal(self, *_: object) -> None:
        self._is_terminated = True

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        if trainer.strategy.reduce_boolean_decision(self._is_terminated, all=False):
            if trainer.is_global_zero:
                log.warning("Training was stopped by SIGTERM. resume=true continues from last.ckpt.")
            raise SystemExit(128 + signal.SIGTERM)
