"""Models fitted in closed form or by expectation-maximisation: one update from all the data an epoch."""

from typing import ClassVar

import torch
from torch import Tensor

from lfads_suite.data.module import RecordingDataModule, TrainingBatch
from lfads_suite.errors import UserError
from lfads_suite.models.base import LatentModel


class EmModel(LatentModel):
    """A subclass sets `likelihood` and supplies `update` and `predict`.

    Whatever is fitted must be a buffer of fixed shape, so that checkpoints hold it and runs resume.
    """

    closed_form: ClassVar[bool] = False  # the first update is also the last

    def update(self, data: RecordingDataModule) -> dict[str, Tensor]:
        """One pass over `data.store.batches("train")`. Returns at least one named scalar to log."""
        raise NotImplementedError

    def check_single_session(self) -> None:
        if len(self.layout.sessions) > 1:
            raise UserError(
                f"{self.name} fits one session, and the data has {len(self.layout.sessions)}. "
                "Train it on each session in turn, or use model=lfads."
            )

    @property
    def should_stop_early(self) -> bool:
        return self.training_state.epoch > 0 if self.closed_form else super().should_stop_early

    def configure_optimizers(self) -> None:
        return None

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.trainer.limit_train_batches = 1  # the one step reads all the trials by itself

    @torch.no_grad()
    def run_training_step(self, item: TrainingBatch, batch_index: int) -> dict[str, Tensor]:
        self.optimizers().step()  # type: ignore[union-attr]  # Lightning's placeholder; this only counts the step
        return {name: value.double().cpu() for name, value in self.update(self.data).items()}
