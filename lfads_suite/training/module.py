"""Lightning's hooks, shared by every model."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import lightning
import numpy as np
import torch
from lightning import Callback
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.data.module import RecordingDataModule, TrainingBatch
from lfads_suite.errors import UserError
from lfads_suite.ops.torch_state import RandomSequence
from lfads_suite.training.callbacks import Finalization, ModelSelection
from lfads_suite.training.cuda_graph import CudaGraphRunner
from lfads_suite.training.protocols import BatchFunction, CudaGraphMode
from lfads_suite.training.state import TrainingState
from lfads_suite.training.validation import ValidationScorer

UNPREFIXED_TERMS = ("learning_rate", "gradient_norm")


def _get_signature(layout: Layout) -> tuple[object, ...]:
    return round(layout.bin_s, 6), [(session.channel_id, session.heldout) for session in layout.sessions]


class TrainingModule(lightning.LightningModule):
    """Runs a model under any `lightning.Trainer`, with a `RecordingDataModule`.

    Optimisation is manual, because a step may be a CUDA graph or an EM update. Terms stay on the device and
    are logged once an epoch. Each epoch draws from its own seed, so a checkpoint holds no random state and the
    caller's generators are not advanced.
    """

    static_step: ClassVar[bool] = False  # steps read nothing back and keep their shapes, so graphs can replay
    matmul_precision: ClassVar[str] = "highest"  # on a GPU
    layout: Layout

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.training_state = TrainingState()
        self.best_state: dict[str, Tensor] = {}
        self.patience: int | None = None  # epochs without a gain before the fit stops
        self.cuda_graph: CudaGraphMode = "auto"
        self.mixed_precision = False
        self.accumulate_grad_batches = 1
        self.is_finalized_after_fit = True
        self.first_logged_epoch = 0  # Lightning counts from 0, and the files of a run directory from 1
        self.restored_data_checksum: int | None = None  # of the last training checkpoint that was loaded
        self._step_terms: list[dict[str, Tensor]] = []
        self._scorer: ValidationScorer | None = None
        self._random: RandomSequence | None = None

    def run_training_step(self, item: TrainingBatch, batch_index: int) -> dict[str, Tensor]:
        """Train on one batch. Return named scalars to log, as means over the trials."""
        raise NotImplementedError

    def get_logged_weights(self) -> dict[str, float]:
        """Return the present weights of the loss's KL terms."""
        return {}

    @property
    def data(self) -> RecordingDataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, RecordingDataModule):
            raise UserError(
                "The Trainer requires datamodule=, from lfads_suite.build_modules, not dataloaders."
            )
        return data

    @property
    def should_stop_early(self) -> bool:
        return self.patience is not None and self.training_state.epochs_without_gain >= self.patience

    @property
    def keeps_last_epoch(self) -> bool:
        """Whether the fit ends with its last weights, and not with those of the best `valid/score`."""
        return False

    @property
    def uses_cuda_graphs(self) -> bool:
        return self.device.type == "cuda" and self.static_step and bool(self.cuda_graph)

    def wrap_in_cuda_graph(
        self, function: BatchFunction, get_state: Callable[[], list[Tensor]] = list
    ) -> BatchFunction:
        if self.uses_cuda_graphs:
            return CudaGraphRunner(function, get_state, is_required=self.cuda_graph is True)
        return function

    def _isolate_step(self) -> AbstractContextManager[None]:
        if self._random is None:
            entropy = np.random.SeedSequence([self.data.seed, self.current_epoch, self.global_rank])
            self._random = RandomSequence(int(entropy.generate_state(1)[0]), self.device)
        return self._random.isolate_steps(self.matmul_precision)

    def configure_callbacks(self) -> list[Callback]:
        return [ModelSelection(), *([Finalization()] if self.is_finalized_after_fit else [])]

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if trainer.precision not in ("32-true", "bf16-mixed"):
            raise UserError(
                f"Trainer(precision={trainer.precision!r}) is not supported. Use 32 or 'bf16-mixed'."
            )
        self.mixed_precision |= trainer.precision == "bf16-mixed"
        if stage == "predict":
            return
        if _get_signature(self.layout) != _get_signature(self.data.layout):
            raise UserError(
                "The datamodule's sessions, channels or bin_s differ from the model's. Use the one that "
                "build_modules returned with the model, or call model.infer on the new recording."
            )
        self._step_terms, self._scorer, self._random = [], None, None
        if stage == "fit" and not trainer.current_epoch:  # a checkpoint to resume from is loaded after this
            self.training_state, self.best_state = TrainingState(), {}

    def on_train_start(self) -> None:
        self.train()
        self._start_time = time.perf_counter() - self.training_state.elapsed_s

    def on_train_epoch_start(self) -> None:
        self._random = None

    def training_step(self, item: TrainingBatch, batch_index: int) -> dict[str, Tensor]:
        self.training_state.step += 1
        with self._isolate_step():
            self._step_terms.append(self.run_training_step(item, batch_index))
        self.training_state.epoch = self.current_epoch + self.trainer.is_last_batch
        return self._step_terms[-1]  # the `outputs` that callbacks receive

    def _summarize_steps(self) -> dict[str, float]:
        """Return the mean terms of the steps since the last call, after one read from the device."""
        steps, self._step_terms = self._step_terms, []
        if not steps:
            return {}
        columns = {name: [terms[name] for terms in steps if name in terms] for name in steps[-1]}
        values = torch.stack([value for column in columns.values() for value in column]).cpu().numpy()
        ends = np.cumsum([len(column) for column in columns.values()])
        terms = dict(zip(columns, np.split(values, ends[:-1]), strict=True))
        self.training_state.check_divergence({name: v for name, v in terms.items() if len(v) == len(steps)})
        return {
            name if name in UNPREFIXED_TERMS else f"train/{name}": float(v.mean())
            for name, v in terms.items()
        }

    def _log_row(self, row: dict[str, float]) -> None:
        trainer = self.trainer
        tensors = dict(zip(row, torch.tensor(list(row.values()), dtype=torch.float64).unbind(), strict=True))
        if trainer.state.fn != "fit":
            self.log_dict(tensors)
        elif row:  # what `log_dict` does, without its cost for each value, which would rival a step on a GPU
            trainer.callback_metrics.update(tensors)
            trainer.progress_bar_metrics.update({name: row[name] for name in row.keys() & {"valid/score"}})
            for logger in trainer.loggers if trainer.is_global_zero else ():
                logger.log_metrics(
                    row | {"epoch": self.current_epoch + self.first_logged_epoch}, trainer.global_step
                )
                logger.save()

    def on_train_epoch_end(self) -> None:
        self._log_row(self._summarize_steps())  # of an epoch that was not validated

    def on_validation_model_zero_grad(self) -> None:
        """Each step overwrites the gradients."""

    def on_validation_start(self) -> None:
        self._training_row = self._summarize_steps() | self.get_logged_weights()

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        if self.trainer.sanity_checking:  # an EM model has no parameters to score yet
            return
        with self._isolate_step(), torch.inference_mode(False), torch.no_grad():
            self._scorer = self._scorer or ValidationScorer(self, self.data.store)  # type: ignore[arg-type]
            self._scorer.add_batch(batch)

    def _compute_scores(self, prefix: str) -> dict[str, float]:
        assert self._scorer is not None
        with self._isolate_step(), torch.inference_mode(False), torch.no_grad():
            scores = self._scorer.compute_scores()
        # Every rank takes the first one's scores, so that all make the same decisions.
        scores = self.trainer.strategy.broadcast(scores)
        return {name if "/" in name else f"{prefix}/{name}": value for name, value in scores.items()}

    def on_validation_epoch_end(self) -> None:
        if self.trainer.sanity_checking:
            return
        row, state = self._compute_scores("valid") | self._training_row, self.training_state
        self._log_row(row)
        if self.trainer.state.fn == "fit":
            state.check_divergence({"the validation score": np.array([row["valid/score"]])})
            state.epoch, state.elapsed_s = self.current_epoch + 1, time.perf_counter() - self._start_time
            state.history.append(
                {"epoch": state.epoch, "step": state.step, "elapsed_s": state.elapsed_s} | row
            )

    def test_step(self, batch: Batch, batch_index: int) -> None:
        self.validation_step(batch, batch_index)

    def on_test_epoch_end(self) -> None:
        self._log_row(self._compute_scores("test"))

    def teardown(self, stage: str) -> None:
        if self._scorer is not None:
            self._scorer.close()
            self._scorer = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(progress=vars(self.training_state), best_state=self.best_state)
        checkpoint.update(data_checksum=self.data.checksum, field_checksums=self.data.field_checksums)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.restored_data_checksum = checkpoint.get("data_checksum")
        if "progress" in checkpoint:
            self.training_state = TrainingState(**checkpoint["progress"])
            self.best_state = checkpoint["best_state"]
