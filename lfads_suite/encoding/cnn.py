"""A convolutional network from a window of features to every channel's activity at one frame of it.

It slides along chunks of frames, so overlapping windows share their work.
"""

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lfads_suite.encoding.frames import TRAINING_FOLDS, Frames, Window
from lfads_suite.encoding.ridge import fit_ridge

KERNEL = 5
CHUNK_FRAMES = 32  # frames that are predicted together
CHUNKS_PER_BATCH = 8
CHUNKS_PER_EVALUATION = 256  # without gradients
LEARNING_RATE, WEIGHT_DECAY, SPARSITY = 1e-2, 0.05, 1e-3
VALIDATION_INTERVAL, EARLY_STOPPING_VALIDATIONS = 25, 8  # steps, validations
MAX_VALIDATION_FRAMES = 8192  # bounds the cost of a validation in a long recording


class WindowNetwork(nn.Module):
    """Short filters across features, a ReLU, a long filter on each result, and a hidden layer."""

    def __init__(self, features: int, channels: int, window: Window, width: int) -> None:
        super().__init__()
        self.kernel = min(KERNEL, window.length)
        self.short = nn.Linear(features * self.kernel, width)
        # The long filters start as decays of many lengths, from the frame that is predicted.
        lag = max(window.past - self.kernel // 2, 0) - torch.arange(window.length - self.kernel + 1)
        lag -= lag.min().clamp(min=0)
        decays = torch.logspace(-1.5, -0.3, width)[:, None] * (window.past + 1)
        taps = torch.exp(-lag.clamp(min=0) / decays) * (lag >= 0)
        self.long = nn.Parameter(taps / taps.norm(dim=1, keepdim=True))
        self.hidden = nn.Linear(width, width)
        self.readout = nn.Linear(2 * width, channels)
        nn.init.zeros_(self.readout.weight)
        nn.init.zeros_(self.readout.bias)

    def forward(self, features: Tensor) -> Tensor:
        """[chunk, frames + window - 1, feature] -> what the read-out sees, [chunk, frames, 2 * width]"""
        responses = self.short(features.unfold(1, self.kernel, 1).flatten(2)).relu()
        length, taps = responses.shape[1], self.long.shape[1]
        spectrum = torch.fft.rfft(responses, dim=1) * torch.fft.rfft(self.long.T, length, dim=0).conj()
        traces = torch.fft.irfft(spectrum, length, dim=1)[:, : length - taps + 1] / math.sqrt(taps)
        return torch.cat([traces, self.hidden(traces).relu()], dim=-1)


def predict_cnn(frames: Frames, width: int, max_steps: int, seed: int) -> np.ndarray:
    """[held-out frame, channel]. One training fold decides the stop and the read-out's penalties."""
    tuning_fold = seed % TRAINING_FOLDS
    chunks = _Chunks(frames)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        network = WindowNetwork(frames.timeline.shape[1], frames.activity.shape[1], frames.window, width)
        _train(network, chunks, tuning_fold, max_steps)
    with torch.no_grad():
        parts = torch.arange(len(chunks.fold)).split(CHUNKS_PER_EVALUATION)
        features = torch.cat([chunks.compute_features(network, part)[0] for part in parts]).numpy()
    return fit_ridge(features.__getitem__, frames, [tuning_fold]).predicted


class _Chunks:
    """Every frame, in runs of up to `CHUNK_FRAMES` consecutive frames of one fold."""

    def __init__(self, frames: Frames) -> None:
        index = np.arange(len(frames.row))
        begins_run = (np.diff(frames.row, prepend=-2) != 1) | (np.diff(frames.fold, prepend=-1) != 0)
        first = np.flatnonzero((index - np.maximum.accumulate(index * begins_run)) % CHUNK_FRAMES == 0)
        sizes = np.diff(first, append=len(index))
        offsets = np.arange(sizes.max())
        rows = (
            frames.row[first, None] - frames.window.past + np.arange(sizes.max() + frames.window.length - 1)
        )
        self.rows = torch.from_numpy(np.minimum(rows, len(frames.timeline) - 1))
        self.frames = torch.from_numpy(first[:, None] + offsets)
        self.is_valid = torch.from_numpy(offsets < sizes[:, None])
        self.fold = torch.from_numpy(frames.fold[first])
        self.timeline, self.activity = torch.from_numpy(frames.timeline), torch.from_numpy(frames.activity)
        self.has_gaps = bool(self.activity.isnan().any())

    def compute_features(self, network: WindowNetwork, chunk_indices: Tensor) -> tuple[Tensor, Tensor]:
        """[frame, 2 * width], and the frames' indices."""
        is_valid = self.is_valid[chunk_indices]
        return network(self.timeline[self.rows[chunk_indices]])[is_valid], self.frames[chunk_indices][
            is_valid
        ]

    def compute_squared_error(self, network: WindowNetwork, chunk_indices: Tensor) -> Tensor:
        features, indices = self.compute_features(network, chunk_indices)
        predicted, activity = network.readout(features), self.activity.index_select(0, indices)
        if self.has_gaps:
            activity = torch.where(activity.isnan(), predicted.detach(), activity)
        return functional.mse_loss(predicted, activity, reduction="sum") / activity.shape[1]


def _train(network: WindowNetwork, chunks: _Chunks, tuning_fold: int, max_steps: int) -> None:
    tuning = torch.where(chunks.fold == tuning_fold)[0]
    tuning = tuning[:: math.ceil(chunks.is_valid[tuning].sum() / MAX_VALIDATION_FRAMES)]
    training = torch.where((chunks.fold != tuning_fold) & (chunks.fold < TRAINING_FOLDS))[0]
    frames_per_batch = CHUNKS_PER_BATCH * CHUNK_FRAMES
    batch = math.ceil(frames_per_batch / chunks.is_valid[training].sum(dim=1).float().mean())
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    best_error, best_step, best_state = math.inf, 0, copy.deepcopy(network.state_dict())
    for step in range(1, max_steps + 1):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / 20, 2 * (1 - (step - 1) / max_steps), 1)
        chunk_indices = training[torch.randint(len(training), (batch,))]
        # A penalty on each feature's whole set of weights lets the network drop those it does not need.
        group_lasso = network.short.weight.unflatten(1, (-1, network.kernel)).norm(dim=(0, 2)).sum()
        optimizer.zero_grad()
        (
            chunks.compute_squared_error(network, chunk_indices) / frames_per_batch + SPARSITY * group_lasso
        ).backward()
        optimizer.step()
        if step % VALIDATION_INTERVAL == 0 or step == max_steps:
            with torch.no_grad():
                error = sum(
                    float(chunks.compute_squared_error(network, part))
                    for part in tuning.split(CHUNKS_PER_EVALUATION)
                )
            if error < best_error:
                best_error, best_step, best_state = error, step, copy.deepcopy(network.state_dict())
            elif step - best_step >= EARLY_STOPPING_VALIDATIONS * VALIDATION_INTERVAL:
                break
    network.load_state_dict(best_state)
