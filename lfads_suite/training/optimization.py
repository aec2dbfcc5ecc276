"""The callback that drives gradient descent through a fit: the step, learning rate schedules and averaging."""

from functools import partial
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lfads_suite.data.module import TrainingBatch
from lfads_suite.errors import UserError
from lfads_suite.training.averaging import WeightAverage
from lfads_suite.training.protocols import Differentiable
from lfads_suite.training.step import GradientStep

MIN_LEARNING_RATE_SCALE = 1 / 64


def _find_monitor(node: object) -> str | None:
    """Return the first "monitor" entry in any form of the result of `configure_optimizers`."""
    if isinstance(node, dict):
        return node.get("monitor") or _find_monitor(list(node.values()))
    return next(filter(None, map(_find_monitor, node)), None) if isinstance(node, list | tuple) else None


class GradientOptimization(Callback):
    """Lightning leaves schedulers to a module that optimises manually, so they are stepped here.

    Args:
        learning_rate: The model's setting at the start of the fit.
        plateau_epochs: Without a scheduler, the learning rate halves after this many epochs without a gain.
    """

    step: GradientStep

    def __init__(self, learning_rate: float, plateau_epochs: int):
        self._reference_rate, self._plateau_epochs = learning_rate, plateau_epochs
        self._monitor: str | None = None
        self._stored_weights: tuple[Tensor | None, ...] = ()

    def on_load_checkpoint(self, trainer: Trainer, model: object, checkpoint: dict[str, Any]) -> None:
        self._stored_weights = checkpoint.get("average_weights"), checkpoint.get("training_weights")
        self._reference_rate = checkpoint.get("reference_learning_rate", self._reference_rate)

    def on_train_start(self, trainer: Trainer, model: Differentiable) -> None:  # type: ignore[override]
        if len(trainer.optimizers) != 1:
            raise UserError(
                f"configure_optimizers returned {len(trainer.optimizers)} optimisers, expected 1."
            )
        if any(isinstance(config.scheduler, ReduceLROnPlateau) for config in trainer.lr_scheduler_configs):
            # Under manual optimisation Lightning discards "monitor", so it is read from a second call.
            self._monitor = _find_monitor(trainer.lightning_module.configure_optimizers())
        average = WeightAverage([p for p in model.parameters() if p.requires_grad], *self._stored_weights)
        all_reduce = partial(trainer.strategy.reduce, reduce_op="sum") if trainer.world_size > 1 else None
        counted_step = trainer.lightning_module.optimizers().step  # type: ignore[union-attr]
        self.step = GradientStep(
            model, trainer.optimizers[0], self._reference_rate, average, all_reduce, counted_step
        )

    def run_step(self, trainer: Trainer, item: TrainingBatch, batch_index: int) -> dict[str, Tensor]:
        is_update_due = (
            batch_index + 1
        ) % self.step.model.accumulate_grad_batches == 0 or trainer.is_last_batch
        terms = self.step.run(*item, is_update_due)
        if is_update_due:
            self._step_schedulers(trainer, "step", trainer.global_step, is_validated=False)
        return terms

    @torch.no_grad()
    def load_average(self) -> dict[str, object]:
        """Put the averaged weights in the model until its next step. Return what a checkpoint needs to undo it."""
        entries: dict[str, object] = {
            "average_weights": None,
            "training_weights": None,
            "reference_learning_rate": self._reference_rate,
        }
        if not hasattr(self, "step"):  # before or after training, the model's weights are both
            return entries
        average = self.step.average
        if average.load_mean():
            self.step.model.update_derived_state()
        return entries | {"average_weights": average.mean, "training_weights": average.training_weights}

    def on_validation_start(self, trainer: Trainer, model: object) -> None:
        self.load_average()

    def on_train_epoch_end(self, trainer: Trainer, model: Differentiable) -> None:  # type: ignore[override]
        state = model.training_state
        is_validated = bool(state.history) and state.history[-1]["epoch"] == state.epoch
        self._step_schedulers(trainer, "epoch", state.epoch, is_validated)
        plateau_count, excess_epochs = divmod(state.epochs_without_gain, self._plateau_epochs)
        is_new_plateau = plateau_count and excess_epochs < (trainer.check_val_every_n_epoch or 1)
        if is_validated and is_new_plateau and not trainer.lr_scheduler_configs:
            state.learning_rate_scale = max(MIN_LEARNING_RATE_SCALE, state.learning_rate_scale / 2)

    def _step_schedulers(self, trainer: Trainer, interval: str, count: int, is_validated: bool) -> None:
        for config in trainer.lr_scheduler_configs:
            scheduler, is_due = config.scheduler, count % config.frequency == 0
            if isinstance(scheduler, ReduceLROnPlateau):  # only validation gives it a value
                if is_due and is_validated:
                    trainer.lightning_module.lr_scheduler_step(
                        scheduler, self._get_metric(trainer, scheduler)
                    )
            elif is_due and config.interval == interval:
                trainer.lightning_module.lr_scheduler_step(scheduler, None)

    def _get_metric(self, trainer: Trainer, scheduler: ReduceLROnPlateau) -> Tensor:
        """Return the monitored value. The default is `valid/score`, with the sign that the mode expects."""
        metrics = trainer.callback_metrics
        if self._monitor is None:
            return metrics["valid/score"] * (1 if scheduler.mode == "max" else -1)
        if self._monitor not in metrics:
            raise UserError(f"The scheduler's monitor={self._monitor!r} is not one of: {', '.join(metrics)}.")
        return metrics[self._monitor]

    def on_train_end(self, trainer: Trainer, model: object) -> None:
        self.load_average()
        # The collector could free a graph during a later capture, which CUDA forbids.
        del self.step.graph, self.step
