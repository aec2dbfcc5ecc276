"""From a batch to the centred values of the held-in channels, and from such values back to rates."""

from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.errors import UserError
from lfads_suite.nn.likelihoods import SILENT_FRACTION

RATE_FLOOR_FRACTION = 0.2  # of a channel's mean rate: a linear model's prediction may be negative
ROOTS = np.linspace(0, 10, 4096)  # mean square roots of counts; beyond these their variance is constant


@cache
def compute_root_variances() -> np.ndarray:
    """Return the variance of the square root of a Poisson count, where that root's mean is `ROOTS`."""
    rates = np.append(0, np.geomspace(1e-3, 101, 400))
    probability, roots = np.exp(-rates), np.zeros_like(rates)
    for count in range(1, 250):
        probability *= rates / count
        roots += probability * count**0.5
    return np.interp(ROOTS, roots, rates - roots**2)


class Channels(nn.Module):
    columns: Tensor  # [held-in channel]: positions among all channels
    mean: Tensor  # of the values, or of their square roots
    variance: Tensor  # likewise; a constant channel gets that of a typical one
    alive: Tensor  # bool: false for a channel that never varied in training, which is then ignored
    root_variance_table: Tensor  # [root, 2]: `compute_root_variances` and their increments
    flat_rate: Tensor  # the best constant prediction, in the data's units

    def __init__(self, layout: Layout, counts: bool, square_root: bool):
        super().__init__()
        columns = torch.tensor(layout.sessions[0].heldout).logical_not().nonzero()[:, 0]
        self.counts, self.square_root, self.count = counts, counts and square_root, len(columns)
        self.register_buffer("columns", columns, persistent=False)
        table = np.column_stack([compute_root_variances()[:-1], np.diff(compute_root_variances())])
        self.register_buffer(
            "root_variance_table", torch.tensor(table, dtype=torch.float32), persistent=False
        )
        self.register_buffer("alive", torch.ones(self.count, dtype=torch.bool))
        for name in ("mean", "variance", "flat_rate"):
            self.register_buffer(name, torch.zeros(self.count, dtype=torch.float64))

    def fit(self, batches: Iterable[Batch]) -> None:
        sums = self.mean.new_zeros(4, self.count)
        for batch in batches:
            values, shown = self(batch)
            raw = batch.neural.index_select(-1, self.columns) * shown
            terms = (shown.expand_as(values), values, values.square(), raw)
            sums += torch.stack([term.sum((0, 1), dtype=torch.float64) for term in terms])
        mean, square, rate = sums[1:] / sums[0].clamp(min=1)
        variance = square - mean.square()
        self.alive.copy_(variance > 1e-12 * square)
        if not self.alive.any():
            raise UserError("No held-in channel varies in the training trials. Check the data and its split.")
        self.mean.copy_(mean)
        self.variance.copy_(variance.where(self.alive, variance[self.alive].median()))
        self.flat_rate.copy_(rate.clamp(min=SILENT_FRACTION * rate.mean().item()) if self.counts else rate)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the values [trial, time, held-in channel], zero where not shown, and the bool mask of those shown.

        The mask's last axis has length one if every bin is shown whole or not at all, ignored channels aside.
        """
        values, shown = batch.neural, batch.shown
        if self.count < values.shape[-1]:
            values, shown = values.index_select(-1, self.columns), shown.index_select(-1, self.columns)
        if values.shape[:2] != (1, 1):  # a stream's step must not branch on the data
            minimum, maximum = shown.index_select(-1, self.alive.nonzero()[:, 0]).aminmax(
                dim=-1, keepdim=True
            )
            shown = (maximum if torch.equal(minimum, maximum) else shown).bool().expand(*values.shape[:2], -1)
        values, shown = values.to(torch.float64, copy=True), shown.bool()
        if self.square_root:
            values = values.clamp_(min=0).sqrt_()
        return values.sub_(self.mean).mul_(self.alive).mul_(shown), shown

    @property
    def lowest_rate(self) -> Tensor:
        return RATE_FLOOR_FRACTION * self.flat_rate if self.counts else torch.full_like(self.mean, -torch.inf)

    def compute_rates(self, expected: Tensor) -> Tensor:
        """Return the float32 rates for the `expected` centred values [..., held-in channel]."""
        rates = torch.add(expected, self.mean, out=torch.empty_like(expected, dtype=torch.float32))
        if self.square_root:  # a count's mean is its root's mean squared, plus that root's variance
            position = rates.clamp_(min=0).nan_to_num().div_(ROOTS[1]).clamp_(max=len(ROOTS) - 2)
            start, slope = torch.nn.functional.embedding(position.int(), self.root_variance_table).unbind(-1)
            rates = rates.square_().add_(start).addcmul_(slope, position.frac_())
        return rates.clamp_(min=self.lowest_rate.float())
