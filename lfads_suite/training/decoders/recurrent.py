"""Training of the recurrent decoder, by truncated backpropagation through time on the CPU."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from lfads_suite.inference.protocol import AnyDecoder
from lfads_suite.nn.recurrent_decoder import RecurrentDecoder, standardize_inputs
from lfads_suite.ops import gru
from lfads_suite.training.decoders.samples import Sample

WIDTH, RANK = 64, 48  # of the GRU's state, and of the read-in before it
BATCH_SIZE, WINDOW_BINS = 32, 32
PASSES, MIN_STEPS, MAX_STEPS = 60, 60, 600  # the passes over the labelled bins set the number of steps
LEARNING_RATE = 8e-3
ADAMW_OPTIONS: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.99,
    "eps": 1e-8,
    "weight_decay": 0.05,
    "amsgrad": False,
    "maximize": False,
    "fused": True,
}
WARMUP_FRACTION, DECAY_FRACTION = 0.05, 0.7  # of the steps
CHANNEL_DROPOUT = 0.25  # of the activity's columns, each for a whole window
# The noise on the z-scored features is this gain times the RMS error of the rows of a batch that get no noise, so
# that an exact map stays exact.
NOISE_GAIN, MAX_NOISE, NOISELESS_ROWS = 2.0, 0.5, 4
ERROR_AVERAGE_RATE = 0.1
RESTART_PROBABILITY = 0.25  # after each window of a continuous recording
SESSION_GAIN = 0.5  # a session's own weights learn this much more slowly than the shared ones
MIN_VARIANCE_FRACTION = 0.01  # of the mean variance; z-scores must not amplify a nearly constant feature


class Windows(NamedTuple):
    """One batch, as indices of bins."""

    bins: Tensor  # [row, time]; it repeats the last bin of a sequence that ends within the window
    is_inside: Tensor  # [row, time, 1]: false for those repeats
    is_continued: Tensor  # [row, 1]: whether the row follows on from the previous batch


class TrainableGru(nn.Module):
    """One GRU during training, in z-scores. Each session adds its own weights to the read-in and the output bias."""

    def __init__(self, input_count: int, column_count: int, session_count: int, generator: torch.Generator):
        super().__init__()

        def draw_matrix(rows: int, columns: int, gain: float) -> nn.Parameter:
            return nn.Parameter(torch.randn(rows, columns, generator=generator) * gain / rows**0.5)

        self.read_in = draw_matrix(input_count, RANK, 0.5)
        self.to_gates = draw_matrix(RANK, 3 * WIDTH, 0.7)
        update_bias = torch.linspace(-1, 2, WIDTH)  # a range of time constants
        self.gate_bias = nn.Parameter(torch.cat([update_bias, torch.zeros(2 * WIDTH)]))
        self.recurrent = draw_matrix(WIDTH, 3 * WIDTH, 0.5)
        self.read_out = draw_matrix(WIDTH, column_count, 0.3)
        self.output_bias = nn.Parameter(torch.zeros(column_count))
        self.session_read_in = nn.Parameter(torch.zeros(session_count, input_count, RANK))
        self.session_bias = nn.Parameter(torch.zeros(session_count, column_count))

    def forward(self, state: Tensor, inputs: Tensor, session: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last state, detached, and the outputs [row, time, k]."""
        bias: Tensor = self.output_bias
        if len(self.session_bias) > 1:
            read_in = self.read_in.add(self.session_read_in, alpha=SESSION_GAIN).index_select(0, session)
            drive = inputs @ read_in @ self.to_gates
            bias = bias + self.session_bias.index_select(0, session)[:, None]
        else:  # with few inputs it is cheaper to multiply the two matrices first
            drive = torch.linalg.multi_dot([inputs.flatten(0, 1), self.read_in, self.to_gates])
            drive = drive.unflatten(0, inputs.shape[:2])
        generated = gru.generate(state, self.recurrent, self.gate_bias, self.read_out, drive.shape[1], drive)
        return generated.states[:, -1].detach(), generated.factors + bias


class RecurrentTrainer:
    """Trains GRUs on `samples` with fixed seeds and a fixed schedule. It never sees validation data.

    Each row of a batch advances through one sequence a window at a time, and keeps its state between steps. A trial
    is read from its first bin, and a causal run of a continuous recording from a random one.
    """

    def __init__(self, samples: Sequence[Sample], is_continuous: bool):
        is_kept = [np.arange(sample.inputs.shape[1]) < sample.lengths[:, None] for sample in samples]
        inputs = torch.cat([torch.from_numpy(s.inputs[k]) for s, k in zip(samples, is_kept, strict=True)])
        behavior = torch.cat([torch.from_numpy(s.behavior[k]) for s, k in zip(samples, is_kept, strict=True)])
        lengths = torch.from_numpy(np.concatenate([sample.lengths for sample in samples]))
        sessions = np.concatenate([np.full(sample.lengths.sum(), sample.session) for sample in samples])
        self.sessions, session_index = np.unique(sessions, return_inverse=True)
        self.session_index = torch.from_numpy(session_index)  # [bin], like the next three
        self.stop = lengths.cumsum(0).repeat_interleave(lengths)
        self.is_continuous = is_continuous
        first = self.stop - lengths.repeat_interleave(lengths)
        is_labelled = ~behavior.isnan().all(1)
        self.starts = is_labelled.nonzero()[:, 0] if self.is_continuous else first[is_labelled]
        self.window_bins = min(WINDOW_BINS, int(lengths.max()))
        step_count = PASSES * int(is_labelled.sum()) // (BATCH_SIZE * self.window_bins)
        self.step_count = int(np.clip(step_count, MIN_STEPS, MAX_STEPS))

        self.feature_count = samples[0].feature_count
        self.has_activity = inputs.shape[1] > self.feature_count
        inputs = inputs[:, :-1] if self.has_activity else inputs
        self.input_mean, self.input_inverse_scale = _compute_input_scaling(inputs, self.feature_count)
        self.inputs = standardize_inputs(inputs, self.input_mean, self.input_inverse_scale)
        self.behavior_mean = behavior.double().nanmean(0).float()
        self.behavior_std = (behavior - self.behavior_mean).square().nanmean(0).sqrt().nan_to_num()
        self.targets = (behavior - self.behavior_mean) / self.behavior_std  # NaN for a constant column too

    def average_members(self, members: Sequence[RecurrentDecoder]) -> dict[int | None, AnyDecoder]:
        """Return the mean of results of `train_member`: under None, and under each session if there are several."""
        joined = RecurrentDecoder(
            *members[0][:2], *(torch.stack(p) for p in list(zip(*members, strict=True))[2:])
        )
        sessions = [None, *self.sessions.tolist()] if len(self.sessions) > 1 else [None]
        return {
            session: joined._replace(
                read_in=joined.read_in[:, index].clone(),
                output_bias=joined.output_bias[:, index, None].clone(),
            )
            for index, session in enumerate(sessions)
        }

    @torch.inference_mode(False)
    @torch.enable_grad()
    @torch.autocast("cpu", enabled=False)
    def train_member(self, seed: int, reads_activity: bool) -> RecurrentDecoder:
        """Train one GRU, on the features or on the activity, for `average_members`.

        The result has no member axis. Its `read_in` and `output_bias` hold the shared value, then each session's.
        """
        columns = slice(self.feature_count, None) if reads_activity else slice(self.feature_count)
        generator, all_inputs = torch.Generator().manual_seed(seed), self.inputs[:, columns].contiguous()
        network = TrainableGru(all_inputs.shape[1], self.targets.shape[1], len(self.sessions), generator)
        # The functional form of AdamW: the class's bookkeeping would be a sixth of a step.
        parameters: list[Tensor] = list(network.parameters())
        moments = [[torch.zeros_like(parameter) for parameter in parameters] for _ in range(2)]
        step_counts = [torch.zeros(()) for _ in parameters]
        state, mean_error = torch.zeros(BATCH_SIZE, WIDTH), 1.0
        for step, (index, is_inside, is_continued) in enumerate(self._iterate_windows(generator)):
            ramps = (step + 1) / WARMUP_FRACTION, (self.step_count - step) / DECAY_FRACTION
            learning_rate = LEARNING_RATE * min(1, min(ramps) / self.step_count)
            inputs, targets = (nn.functional.embedding(index, table) for table in (all_inputs, self.targets))
            if reads_activity:
                is_kept = torch.rand(inputs[:, :1].shape, generator=generator) >= CHANNEL_DROPOUT
                inputs *= is_kept / (1 - CHANNEL_DROPOUT)
            else:
                noise = torch.randn(inputs[NOISELESS_ROWS:].shape, generator=generator)
                inputs[NOISELESS_ROWS:].add_(noise, alpha=min(MAX_NOISE, NOISE_GAIN * mean_error**0.5))
            state, outputs = network(state * is_continued, inputs, self.session_index[index[:, 0]])
            is_scored = is_inside & ~targets.isnan()
            errors = ((outputs - targets.nan_to_num()) * is_scored).square()
            noiseless_error = errors[:NOISELESS_ROWS].sum() / is_scored[:NOISELESS_ROWS].sum().clamp(min=1)
            mean_error += ERROR_AVERAGE_RATE * (noiseless_error.item() - mean_error)
            gradients = [
                each.contiguous()
                for each in torch.autograd.grad(errors.mean(), parameters, materialize_grads=True)
            ]
            with torch.no_grad():
                adamw(
                    parameters,
                    gradients,
                    moments[0],
                    moments[1],
                    [],
                    step_counts,
                    lr=learning_rate,
                    **ADAMW_OPTIONS,
                )
        return self._convert_member(network.requires_grad_(False), columns, reads_activity)

    def _iterate_windows(self, generator: torch.Generator) -> Iterator[Windows]:
        position = torch.zeros(BATCH_SIZE, dtype=torch.int64)
        is_continued = torch.zeros(BATCH_SIZE, dtype=torch.bool)
        for _ in range(self.step_count):
            starts = self.starts[torch.randint(len(self.starts), (BATCH_SIZE,), generator=generator)]
            position = position.where(is_continued, starts)
            stop, index = self.stop[position, None], position[:, None] + torch.arange(self.window_bins)
            yield Windows(index.minimum(stop - 1), (index < stop)[..., None], is_continued[:, None])
            position = position + self.window_bins
            is_continued = position < stop[:, 0]
            if self.is_continuous:
                is_continued &= torch.rand(BATCH_SIZE, generator=generator) >= RESTART_PROBABILITY

    def _convert_member(
        self, network: TrainableGru, columns: slice, reads_activity: bool
    ) -> RecurrentDecoder:
        """Return `network`, which reads `columns` of the inputs, in the units of the behaviour."""
        read_in = torch.zeros(1 + len(self.sessions), self.inputs.shape[1], RANK)
        read_in[:, columns] = network.read_in
        read_in[1:, columns] += SESSION_GAIN * network.session_read_in
        output_bias = network.output_bias + nn.functional.pad(network.session_bias, (0, 0, 1, 0))
        return RecurrentDecoder(
            self.input_mean,
            self.input_inverse_scale,
            read_in,
            network.to_gates,
            network.gate_bias[None],
            network.recurrent,
            network.read_out * self.behavior_std,
            output_bias * self.behavior_std + self.behavior_mean,
            torch.full((1, 1), float(reads_activity)),
        )


def _compute_input_scaling(inputs: Tensor, feature_count: int) -> tuple[Tensor, Tensor]:
    """Return the mean and the inverse scale of `inputs` [bin, input]. The model has centred the activity already."""
    mean, inverse_scale = torch.zeros(2, inputs.shape[1]).unbind()
    variance, mean[:feature_count] = torch.var_mean(inputs[:, :feature_count], 0, correction=0)
    inverse_scale[:feature_count] = (variance + MIN_VARIANCE_FRACTION * variance.mean()).rsqrt()
    inverse_scale[feature_count:] = inputs[:, feature_count:].square().mean().rsqrt()
    return mean, inverse_scale.nan_to_num(posinf=0.0)
