"""The few functions of the behaviour that the channels follow most, found once in the training trials."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lfads_suite.data.layout import Layout
from lfads_suite.models.classical.linear import append_ones
from lfads_suite.models.decoding.least_squares import Bins, standardize
from lfads_suite.models.decoding.trials import Trials

SHIFTS_S = (-0.1, 0.1, 0.2)  # activity leads behaviour
ONSETS = (0.1, 0.3)  # time constants, as fractions of a trial, with which tuning may set in
CURVES = 12  # random ridge functions, for tuning that is not linear
RIDGE = 1e-2


class TuningBasis(nn.Module):
    """A reduced-rank regression of the channels on many functions of the behaviour. Its outputs are white."""

    curves: Tensor
    projection: Tensor
    depth: Tensor  # [feature]: the mean square of a z-scored channel's loading

    def __init__(self, layout: Layout, size: int):
        super().__init__()
        width = layout.n_behavior
        self.shifts = [round(shift / layout.bin_s) for shift in SHIFTS_S]
        self.onsets = [] if layout.windowed else [fraction * layout.bins for fraction in ONSETS]
        count = (1 + len(SHIFTS_S)) * width + CURVES + len(self.onsets) * (width + 1)
        self.register_buffer("curves", torch.randn(width + 1, CURVES, dtype=torch.float64) / width**0.5)
        self.register_buffer("projection", torch.zeros(count + 1, size, dtype=torch.float64))
        self.register_buffer("depth", torch.ones(size, dtype=torch.float64))

    def compute_candidates(self, trials: Trials) -> Tensor:
        states, labelled = trials.states, trials.labelled
        times = torch.arange(states.shape[-2], device=states.device)
        parts = [states, (append_ones(states) @ self.curves).tanh()]
        for shift in self.shifts:
            shifted = (times + shift).clamp(0, len(times) - 1)
            inside = labelled[..., shifted] & (shifted == times + shift)
            parts.append(states[..., shifted, :].where(inside[..., None], states))
        parts += [append_ones(states) * torch.exp(-times / onset)[:, None] for onset in self.onsets]
        return torch.cat(parts, -1)

    def forward(self, trials: Trials) -> Bins:
        """The trials' bins, with the features in place of the states."""
        return trials._replace(states=append_ones(self.compute_candidates(trials)) @ self.projection).bins()

    def fit(self, sessions: Sequence[Trials], counts: bool) -> None:
        designs = [self.compute_candidates(trials) for trials in sessions]
        rows = torch.cat([design[trials.labelled] for design, trials in zip(designs, sessions, strict=True)])
        mean = rows.mean(0)
        covariance = (rows - mean).T @ (rows - mean) / len(rows)
        variances, axes = torch.linalg.eigh(covariance)
        whitening = axes * (variances.clamp(min=0) + RIDGE).rsqrt()
        loadings = []
        for design, trials in zip(designs, sessions, strict=True):
            bins, scale = standardize(trials._replace(states=(design - mean) @ whitening).bins(), counts)
            loadings.append((bins.cross[:, :-1] / bins.count[:, None])[scale.is_nonconstant])
        loading, size = torch.cat(loadings), len(self.depth)
        depth, directions = (part.flip(-1) for part in torch.linalg.eigh(loading.T @ loading / len(loading)))
        weights = whitening @ directions[:, :size]
        self.projection.copy_(torch.cat([weights, -mean[None] @ weights]))
        self.depth.copy_(depth[:size].clamp(min=1e-3 * depth[0].item() + 1e-9))
