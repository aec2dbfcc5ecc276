"""A filter state that holds more than the present behaviour: its lead, its derivatives and its integral."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lfads_suite.models.classical.linear import append_ones
from lfads_suite.models.decoding.trials import Trials

DIFFERENCE_STEP_S = 0.05  # of the finite differences, and at least one bin
RIDGE = 1e-4  # as a fraction of the behaviour's variance; it bounds the gain of a redundant feature


class StateDesign(NamedTuple):
    """The default is the behaviour alone."""

    lead_s: float = 0.0
    derivatives: int = 0
    integral_s: float = 0.0

    def compute_offsets(self, bin_s: float) -> list[int]:
        """Return the nonzero offsets, in bins, of the behaviour in the state.

        The first `derivatives` backward differences at the lead span the same space as these offsets.
        """
        lead, step = round(self.lead_s / bin_s), max(1, round(DIFFERENCE_STEP_S / bin_s))
        return [offset for order in range(self.derivatives + 1) if (offset := lead - order * step)]

    def count_blocks(self, bin_s: float) -> int:
        """Return the number of states for each column of behaviour."""
        return 1 + len(self.compute_offsets(bin_s)) + bool(self.integral_s)


class StateExpansion(nn.Module):
    """Appends features to z-scored behaviour. In training they are white, and uncorrelated with it."""

    projection: Tensor  # [state + 1, appended state]

    def __init__(self, design: StateDesign, bin_s: float, behavior_count: int):
        super().__init__()
        self.offsets = design.compute_offsets(bin_s)
        self.decay = math.exp(-bin_s / design.integral_s) if design.integral_s else None
        state_count = design.count_blocks(bin_s) * behavior_count
        projection = torch.zeros(state_count + 1, state_count - behavior_count, dtype=torch.float64)
        self.register_buffer("projection", projection, persistent=state_count > behavior_count)

    def _compute_features(self, trials: Trials) -> Tensor:
        """Return [trial, time, state + 1]. An offset stops at the ends of its run of labelled bins."""
        states, labelled = trials.states, trials.labelled
        times = torch.arange(labelled.shape[1], device=labelled.device)
        first = times.where(~labelled, -1).cummax(1).values + 1
        last = times.where(~labelled, len(times)).flip(1).cummin(1).values.flip(1) - 1
        indices = [(times + offset).clamp(first, last).where(labelled, times) for offset in self.offsets]
        parts = [states, *(states.take_along_dim(index[..., None], 1) for index in indices)]
        if self.decay is not None:
            from scipy.signal import lfilter

            integral = lfilter([1 - self.decay], [1, -self.decay], states.cpu().numpy(), axis=1)
            parts.append(torch.from_numpy(integral).to(states))
        return append_ones(torch.cat(parts, -1))

    def fit(self, sessions: list[Trials]) -> None:
        """Set `projection` by Gram-Schmidt orthogonalisation over the labelled bins of `sessions`."""
        rows = torch.cat([self._compute_features(trials)[trials.labelled][:, :-1] for trials in sessions])
        mean, identity = rows.mean(0), torch.eye(rows.shape[1]).to(rows)
        root = torch.linalg.cholesky((rows - mean).T @ (rows - mean) / len(rows) + RIDGE * identity)
        weights = torch.linalg.inv(root).T[:, sessions[0].states.shape[-1] :]
        self.projection = torch.cat([weights, -mean[None] @ weights])

    def forward(self, trials: Trials) -> Trials:
        if not self.projection.numel():
            return trials
        appended = self._compute_features(trials) @ self.projection * trials.labelled[..., None]
        return trials._replace(states=torch.cat([trials.states, appended], -1))
