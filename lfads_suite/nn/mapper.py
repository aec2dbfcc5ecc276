"""The map from factors to behaviour that a supervised model learns along with its dynamics."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from lfads_suite.data.batch import Batch
from lfads_suite.errors import UserError
from lfads_suite.nn.mlp import Mlp


class Mapper(nn.Module):
    """Learns in z-scores, so that the behaviour's units do not set its weight."""

    mean: Tensor
    scale: Tensor

    def __init__(self, widths: Sequence[int]):
        super().__init__()
        if not widths[-1]:
            raise UserError(
                "model.supervised=true requires Recording.behavior, which is None. Set data.fields.behavior, "
                "or set model.supervised=false."
            )
        self.network = Mlp(widths, -1, 1, 0.1)
        self.register_buffer("mean", torch.zeros(widths[-1]))
        self.register_buffer("scale", torch.ones(widths[-1]))

    def fit(self, batches: Iterable[Batch]) -> None:
        series = (batch.behavior.double() for batch in batches if batch.behavior is not None)
        sums = [torch.stack([x.isfinite().double(), x, x * x]).nansum((1, 2)) for x in series]
        count, total, squares = torch.stack(sums).sum(0)
        if not count.any():
            raise UserError(
                "model.supervised=true needs behaviour, but it is all NaN in the training trials."
            )
        mean, square = total / count.clamp(min=1), squares / count.clamp(min=1)
        variance = square - mean.square()
        self.mean.copy_(mean.where(count > 0, torch.nan))  # a column never seen decodes as NaN
        self.scale.copy_(variance.where(variance > 1e-12 * square, 1.0).sqrt())

    def forward(self, manifold: Tensor, session: Tensor) -> Tensor:
        return self.mean + self.scale * self.network(manifold, session)

    def error(self, manifold: Tensor, batch: Batch) -> Tensor:
        """The mean squared error over the entries that were measured, in z-scores."""
        assert batch.behavior is not None
        targets = (batch.behavior - self.mean) / self.scale
        is_observed = ~targets.isnan()
        squares = (self.network(manifold, batch.session) - targets.nan_to_num()).square()
        return (squares * is_observed).sum() / is_observed.sum().clamp(min=1)
