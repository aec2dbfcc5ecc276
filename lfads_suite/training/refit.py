"""Continuing a finished fit on more trials, with no validation. It is deterministic, so a resume can repeat it."""

import itertools
from dataclasses import replace

import torch
from torch.optim import Optimizer

from lfads_suite.data.module import RecordingDataModule
from lfads_suite.ops.memory import maximize_malloc_caching
from lfads_suite.ops.torch_state import RandomSequence
from lfads_suite.training.averaging import WeightAverage
from lfads_suite.training.protocols import Differentiable
from lfads_suite.training.step import GradientStep

WARMUP_STEPS = 30  # the optimiser starts without moments


def continue_training(
    model: Differentiable, optimizer: Optimizer, data: RecordingDataModule, step_count: int
) -> None:
    """Train on `data.train_trials` for `step_count` steps, and leave the averaged weights in `model`.

    The schedule continues from the best step. The learning rate returns to its value before any plateau,
    so that the added trials can move the weights as far as the others did.
    `model.training_state` still describes the validated fit afterwards.

    Raises:
        DivergenceError: If a loss term or a weight is not finite. The weights are then unusable.
    """
    validated_state = model.training_state
    model.training_state = state = replace(validated_state, step=validated_state.best_step)
    average = WeightAverage([parameter for parameter in model.parameters() if parameter.requires_grad])
    step = GradientStep(model, optimizer, model.settings.learning_rate, average)
    batches = itertools.chain.from_iterable(map(data.iterate_epoch_batches, itertools.count(state.epoch)))
    losses = []
    try:
        with (
            RandomSequence(data.seed, model.device).isolate_steps(model.matmul_precision),
            torch.enable_grad(),
            maximize_malloc_caching(),
        ):
            for count, item in enumerate(itertools.islice(batches, step_count), 1):
                state.step, state.learning_rate_scale = state.step + 1, min(1.0, count / WARMUP_STEPS)
                losses.append(step.run(*item, count % model.accumulate_grad_batches == 0)["loss"])
        state.check_divergence({"loss": torch.stack(losses).cpu().numpy()})
        state.check_divergence({"the weights' norm": average.mean.norm()[None].cpu().numpy()})
        average.load_mean()
    finally:
        model.training_state = validated_state
        del step.graph  # the collector could free it during a later capture, which CUDA forbids
