"""Normalised counts with their zeros preserved, which the CPU's GRU kernels skip."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from lfads_suite.data.batch import Batch

MAX_DENSITY = 0.25  # the fraction of non-zero entries up to which skipping the zeros is faster


class SparseInput(NamedTuple):
    """Represents values - offset."""

    values: Tensor  # [trial, time, channel]
    offset: Tensor  # [time or 1, channel]


def make_sparse_input(
    batch: Batch, visible: Tensor, mean: Tensor, compute_gains: Callable[[Batch, Tensor], Tensor]
) -> SparseInput | None:
    """Return `(batch.neural - mean) * compute_gains(batch, visible)`, exact within each trial's shown bins.

    Return None unless the batch is on the CPU, is mostly zeros, and has one offset for all trials: `mean`
    [session, channel] has one session, and `visible` is the same for every trial.
    """
    if not batch.neural.is_cpu or len(mean) > 1:
        return None
    common = visible.amax(0, keepdim=True)
    gains = compute_gains(batch, common)
    sample = batch.neural[:: 1 + len(batch.neural) // 2] * gains
    if sample.count_nonzero() > MAX_DENSITY * sample.numel():
        return None
    if len(visible) > 1:
        missing_counts = common.sum(-1, keepdim=True) - visible.sum(-1, keepdim=True)
        if (missing_counts * batch.make_length_mask(batch.shown_lengths)).any():
            return None
    return SparseInput(batch.neural * gains, (mean * gains)[0])
