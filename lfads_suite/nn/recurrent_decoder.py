"""The recurrent behaviour decoder: the mean of small forward GRUs, on a model's features or on the activity."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lfads_suite.ops import gru
from lfads_suite.ops.gru.reference import gru_cell

MAX_Z_SCORE = 4.0


class RecurrentDecoder(NamedTuple):
    """Its inputs are the features, then the columns of `make_activity_input` if any member reads the activity."""

    input_mean: Tensor  # [feature + activity]; zero for the activity, so that zero means "not shown"
    input_inverse_scale: Tensor
    read_in: Tensor  # [member, feature + activity, rank]
    to_gates: Tensor  # [member, rank, 3 * width]
    gate_bias: Tensor  # [member, 1, 3 * width]
    recurrent: Tensor  # [member, width, 3 * width]
    read_out: Tensor  # [member, width, k]
    output_bias: Tensor  # [member, 1, k]; NaN for a column that had no values
    reads_activity: Tensor  # [member, 1, 1]: 1 for a member that reads the activity, and 0 for the features

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Decode whole trials: [trial, time, input] -> [trial, time, k]."""
        return self.decode(self.make_state(len(inputs)), torch.from_numpy(inputs).float())[1].numpy()

    def make_state(self, trial_count: int) -> Tensor:
        """Return the initial state [member, trial, width]."""
        return self.recurrent.new_zeros(self.recurrent.shape[0], trial_count, self.recurrent.shape[1])

    def decode(self, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next state and the behaviour. A bin without activity uses the members that read features."""
        (trial_count, bin_count, _), rows = inputs.shape, inputs.flatten(0, 1)
        width = min(rows.shape[1], self.input_mean.shape[0])
        scores = standardize_inputs(
            rows[:, :width], self.input_mean[:width], self.input_inverse_scale[:width]
        )
        drive = scores.expand(state.shape[0], -1, -1).bmm(self.read_in[:, :width]).bmm(self.to_gates)
        if bin_count == 1:  # plain operators, which can be traced
            states = state = gru_cell(state, drive + self.gate_bias, self.recurrent)
        else:
            drive = drive.unflatten(1, (trial_count, bin_count))
            members = zip(state, drive, self.recurrent, self.gate_bias[:, 0], strict=True)
            states = torch.stack([run_gru(*arguments) for arguments in members])
            state, states = states[:, :, -1], states.flatten(1, 2)
        has_activity = rows[:, -1:] if rows.shape[1] > width else 0
        weights = 1 - self.reads_activity * (1 - has_activity)
        behavior = ((states.bmm(self.read_out) + self.output_bias) * weights).sum(0) / weights.sum(0)
        return state, behavior.unflatten(0, (trial_count, bin_count))


def make_activity_input(activity: Tensor, shown: Tensor) -> Tensor:
    """Return [trial, time, width + 1]: `activity` followed by 1, or zeros for a bin with no entry in `shown`."""
    has_values = shown.amax(-1, keepdim=True).expand(*activity.shape[:2], 1)
    return torch.cat([activity * has_values, has_values], -1)


def standardize_inputs(inputs: Tensor, mean: Tensor, inverse_scale: Tensor) -> Tensor:
    return ((inputs - mean) * inverse_scale).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)


def run_gru(state: Tensor, drive: Tensor, recurrent: Tensor, bias: Tensor) -> Tensor:
    """Return the states [trial, time, width] of a forward GRU. One bin uses plain operators, which can be traced."""
    if drive.shape[1] == 1:
        return gru_cell(state[:, None], drive + bias, recurrent)
    no_factors = state.new_zeros(len(recurrent), 1)
    return gru.generate(state, recurrent, bias, no_factors, drive.shape[1], drive).states
