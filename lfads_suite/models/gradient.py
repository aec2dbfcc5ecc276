"""The contract of a model that is trained by gradient descent: loss terms for a batch."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning import Callback
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from lfads_suite.data.batch import Batch, to_device
from lfads_suite.data.module import TrainingBatch
from lfads_suite.inference.results import Prediction
from lfads_suite.models.base import LatentModel
from lfads_suite.models.serialization import ModelSettings
from lfads_suite.training.optimization import GradientOptimization

MIN_PLATEAU_EPOCHS = 3
EARLY_STOPPING_PLATEAUS = 3
AVERAGED_FRACTION = 0.1  # early in a fit, the weight average spans this fraction of the steps so far


type OptimizerFactory = Callable[[Iterable[nn.Parameter], float], OptimizerLRScheduler]


class GradientSettings(ModelSettings):
    """These defaults are for models from outside the package. Each shipped model has its own in conf/model/."""

    learning_rate: PositiveFloat = 0.01
    warmup_steps: NonNegativeInt = 10
    plateau_steps: PositiveInt = 200
    weight_decay: NonNegativeFloat = 0.0
    gradient_clip: PositiveFloat = 200.0
    average_steps: PositiveInt = 50


class GradientModel(LatentModel):
    """A subclass supplies `loss_terms` and `predict`, and extends `schedule` with its own scalars.

    Whatever changes during a fit reaches the step through `knobs`, which are on the device. A CUDA graph
    would freeze a Python number. No schedule depends on the length of the fit, so a fit can be extended.
    """

    matmul_precision = "high"
    knobs: dict[str, Tensor]
    optimizer_factory: OptimizerFactory | None = None  # from the `optimizer` group
    _knob_values: Tensor | None = None
    _optimization: GradientOptimization | None = None

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        """Return named scalars, as means over the trials. "loss" is minimised; list its parts before it."""
        raise NotImplementedError

    def schedule(self, step: int) -> dict[str, float]:
        """Return the values of `knobs` at `step`, which counts from one."""
        settings = self.settings
        warmup = min(1.0, step / max(settings.warmup_steps, 1))
        return {
            "learning_rate": settings.learning_rate * warmup * self.training_state.learning_rate_scale,
            "weight_decay": settings.weight_decay,
            "gradient_clip": settings.gradient_clip,
            "average_rate": 1 / min(settings.average_steps, 1 + AVERAGED_FRACTION * (step - 1)),
        }

    def decayed_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that get weight decay: matrices, but not biases, noise levels or priors."""
        exempt = ("bias", "likelihood.", "log_")
        return [p for name, p in self.named_parameters() if p.ndim > 1 and not any(s in name for s in exempt)]

    def get_trained_parameters(self) -> list[Any]:
        """Return the optimiser's parameters, or its parameter groups."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def update_derived_state(self) -> None:
        """Recompute any buffer that is a function of the weights. Called before they are scored or saved."""

    def compute_validation_outputs(self, batch: Batch) -> tuple[Prediction, dict[str, Tensor]]:
        return self.predict_for_validation(batch), self.loss_terms(batch)

    def get_default_early_stopping_epochs(self, steps_per_epoch: int) -> int:
        return EARLY_STOPPING_PLATEAUS * self._get_plateau_epochs(steps_per_epoch)

    def _get_plateau_epochs(self, steps_per_epoch: int) -> int:
        return max(MIN_PLATEAU_EPOCHS, -(-self.settings.plateau_steps // steps_per_epoch))

    def set_knobs(self, values: dict[str, float]) -> dict[str, Tensor]:
        """Copy `values` to `knobs` in one transfer, keeping the memory that a CUDA graph reads."""
        vector = to_device(torch.tensor(list(values.values())), self.device)
        if self._knob_values is None or list(self.knobs) != list(values):
            self._knob_values = torch.empty_like(vector)
            self.knobs = dict(zip(values, self._knob_values.unbind(), strict=True))
        self._knob_values.copy_(vector)
        return self.knobs

    # Lightning

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Override this for another optimiser or a scheduler. Warm-up, clipping and weight decay still apply."""
        parameters = self.get_trained_parameters()
        if self.optimizer_factory is not None:
            return self.optimizer_factory(parameters, self.settings.learning_rate)
        return torch.optim.Adam(parameters, self.settings.learning_rate, betas=(0.9, 0.99), fused=True)

    def configure_callbacks(self) -> list[Callback]:
        self._knob_values = self._optimization = None
        if self.trainer.state.fn != "fit":
            return super().configure_callbacks()
        plateau_epochs = self._get_plateau_epochs(self.data.steps_per_epoch)
        self._optimization = GradientOptimization(self.settings.learning_rate, plateau_epochs)
        return [self._optimization, *super().configure_callbacks()]

    def get_logged_weights(self) -> dict[str, float]:
        values = self.schedule(self.training_state.step)
        return {name: value for name, value in values.items() if name.startswith("kl_")}

    def run_training_step(self, item: TrainingBatch, batch_index: int) -> dict[str, Tensor]:
        assert self._optimization is not None
        return self._optimization.run_step(self.trainer, item, batch_index)

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        if self._knob_values is None:  # a loaded model is past its ramps
            self.set_knobs(self.schedule(self.training_state.step or 2**62))
        super().validation_step(batch, batch_index)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store the averaged weights, which are the scored ones, as the `state_dict`."""
        if self._optimization is not None:
            checkpoint.update(self._optimization.load_average(), state_dict=self.state_dict())
        super().on_save_checkpoint(checkpoint)
