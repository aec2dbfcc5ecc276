"""The controller's context, from the states of a bidirectional encoder."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def shift_directions(states: Tensor, lag: int, mask: Tensor | None) -> Tensor:
    """Delay the forward states by `lag` bins, advance the backward ones, and multiply both by `mask`.

    states [trial, time, 2, width] -> [trial, time, 2 * width], the shape of `mask`. Vacated bins are zero.
    """
    lag = min(lag, states.shape[1])
    if mask is not None:
        return _MaskedShift.apply(states, lag, mask.unflatten(-1, (2, -1))).flatten(2)
    forward, backward = states.unbind(2)
    delayed = pad(forward[:, : states.shape[1] - lag], (0, 0, lag, 0))
    return torch.cat([delayed, pad(backward[:, lag:], (0, 0, 0, lag))], -1)


def _multiply_shifted(values: Tensor, lag: int, mask: Tensor, is_adjoint: bool) -> Tensor:
    result, kept_count = values.new_empty(values.shape), values.shape[1] - lag
    for direction, context_start in enumerate((lag, 0)):
        factor = mask.select(2, direction).narrow(1, context_start, kept_count)
        start = lag - context_start if is_adjoint else context_start
        source, target = values.select(2, direction), result.select(2, direction)
        torch.mul(source.narrow(1, lag - start, kept_count), factor, out=target.narrow(1, start, kept_count))
        target.narrow(1, 0 if start else kept_count, lag).zero_()
    return result


class _MaskedShift(torch.autograd.Function):
    """One pass in each direction, where autograd would take three forward and four backward."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, lag: int, mask: Tensor) -> Tensor:
        ctx.lag, ctx.mask = lag, mask
        return _multiply_shifted(states, lag, mask, is_adjoint=False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _multiply_shifted(gradient, ctx.lag, ctx.mask, is_adjoint=True), None, None
