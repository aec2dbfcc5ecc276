"""A linear-Gaussian observation model, and the evidence about the state in values with missing entries."""

from itertools import starmap
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lfads_suite.ops import kalman
from lfads_suite.ops.linalg import solve_submatrix

CHUNK_VALUES = 1 << 20  # in memory at once while missing channels are marginalised


class ObservationModel(NamedTuple):
    """values = loading @ state + offset + Gaussian noise."""

    loading: Tensor  # [..., channel, state]
    offset: Tensor  # [..., channel]
    precision: Tensor  # [..., channel, channel]: of the noise; zero for a channel that is ignored


class EvidenceMap(NamedTuple):
    """An `ObservationModel`, with the products that do not depend on the data."""

    model: ObservationModel
    is_used: Tensor  # [..., 1, channel] bool
    weights: Tensor  # [..., channel, state]: from centred values to information
    offset_information: Tensor  # [..., 1, state]
    precision: Tensor  # [..., 1, state, state]: of a complete bin


def make_evidence_map(model: ObservationModel) -> EvidenceMap:
    is_used = model.precision.diagonal(dim1=-2, dim2=-1)[..., None, :] > 0
    weights = model.precision @ model.loading
    precision = (model.loading.mT @ weights)[..., None, :, :]
    return EvidenceMap(model, is_used, weights, model.offset[..., None, :] @ weights, precision)


class StoredObservationModel(nn.Module):
    """An `ObservationModel` as buffers."""

    loading: Tensor
    offset: Tensor
    precision: Tensor

    def __init__(self, channel_count: int, state_count: int):
        super().__init__()
        shapes = (channel_count, state_count), (channel_count,), (channel_count, channel_count)
        for name, shape in zip(ObservationModel._fields, shapes, strict=True):
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def get(self) -> ObservationModel:
        return ObservationModel(self.loading, self.offset, self.precision)

    def set(self, model: ObservationModel) -> None:
        for buffer, value in zip(self.get(), model, strict=True):
            buffer.copy_(value)


def compute_evidence(evidence_map: EvidenceMap, values: Tensor, shown: Tensor) -> kalman.Evidence:
    """Return the evidence in `values` [..., bin, channel]. Entries where the bool `shown` is false are ignored.

    The precision is [..., 1, state, state] unless a bin lacks only some of its channels.
    """
    model, is_used, weights, offset_information, precision = evidence_map
    present_count = (shown & is_used).sum(-1, keepdim=True, dtype=torch.int32)
    observed, values = present_count.bool(), values.where(shown, 0.0).double()
    information = (values @ weights - offset_information) * observed
    if values.ndim == 2 and len(values) == 1:
        is_missing = (~shown & is_used & observed)[0]
        solved = solve_submatrix(model.precision, weights, is_missing).T  # as in `_solve_missing_block`
        information = information - (solved @ model.precision @ (values - model.offset).T).T
        precision = precision - solved @ weights
    elif (observed & (present_count < is_used.sum(-1, keepdim=True))).any():
        parts = (model.precision, weights, values - model.offset[..., None, :], ~shown & is_used & observed)
        fits = zip(*(part.reshape(-1, *part.shape[-2:]) for part in parts), strict=True)
        lost = [torch.stack(each) for each in zip(*starmap(_compute_lost_evidence, fits), strict=True)]
        information = information - lost[0].view_as(information)
        precision = precision - lost[1].view(*information.shape, -1)
    return kalman.Evidence(information, precision, observed.squeeze(-1))


def _solve_missing_block(
    noise_precision: Tensor, weights: Tensor, columns: Tensor, is_missing: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the missing channels' block of `noise_precision` solved for their `weights`, and the precision lost.

    This is a Schur complement. `columns` and `is_missing` are [pattern, width]; other columns are padding.
    """
    is_missing, rows = is_missing[..., None], weights[columns]
    block = noise_precision[columns[:, :, None], columns[:, None, :]]
    block = block.where(is_missing & is_missing.mT, torch.eye(block.shape[1]).to(block))
    solved = torch.linalg.solve_ex(block, rows * is_missing).result
    return solved, rows.mT @ solved


def _compute_lost_evidence(
    noise_precision: Tensor, weights: Tensor, centred: Tensor, is_missing: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the information and the precision that each bin loses with its missing channels."""
    state_count, missing_counts = weights.shape[1], is_missing.sum(-1)
    lost_information = weights.new_zeros(len(centred), state_count)
    lost_precision = weights.new_zeros(len(centred), state_count, state_count)
    # Bins are grouped by their number of missing channels, so that a few wide gaps do not set the cost of all.
    widths = (2 ** missing_counts.log2().ceil()).long()
    for width in widths[widths > 0].unique().tolist():
        chunk_bins = max(1, CHUNK_VALUES // max(width**2, len(weights)))
        for bins in (widths == width).nonzero()[:, 0].split(chunk_bins):
            patterns, pattern = _find_unique_rows(is_missing[bins])
            mask, columns = patterns.byte().topk(int(missing_counts[bins].max()))
            solved, precisions = _solve_missing_block(noise_precision, weights, columns, mask.bool())
            weighted = (centred[bins] @ noise_precision).gather(1, columns[pattern])
            lost_information[bins] = (weighted[:, None] @ solved[pattern])[:, 0]
            lost_precision[bins] = precisions[pattern]
    return lost_information, lost_precision


def _find_unique_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the same as `torch.unique(dim=0, return_inverse=True)`, which takes many times as long."""
    packed = np.packbits(mask.cpu().numpy(), axis=1)
    _, first, inverse = np.unique(
        packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True
    )
    return mask[first], torch.from_numpy(inverse).to(mask.device)


def compute_trial_evidence(evidence_map: EvidenceMap, values: Tensor, shown: Tensor) -> kalman.Evidence:
    """Return `compute_evidence` for [..., trial, time, channel], with all trials on the first axis."""
    information, precision, observed, _ = compute_evidence(
        evidence_map, values.flatten(-3, -2), shown.flatten(-3, -2)
    )
    assert observed is not None
    bin_count, width = values.shape[-2], information.shape[-1]
    if precision.numel() == width * width:
        precision = precision.reshape(width, width)
    else:
        precision = precision.expand(*information.shape, width).reshape(-1, bin_count, width, width)
    return kalman.Evidence(
        information.reshape(-1, bin_count, width), precision, observed.reshape(-1, bin_count)
    )
