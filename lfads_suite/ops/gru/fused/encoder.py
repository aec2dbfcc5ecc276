"""The bidirectional encoder on a back end's loops, and its gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lfads_suite.ops.gru.fused.loops import (
    Loops,
    Trace,
    allocate_trace,
    check_tensors,
    compute_recurrent_gradient,
    is_extended,
    needs_gradients,
)


def select_final_states(states: Tensor) -> Tensor:
    """[trial, time, 2, width] -> [trial, 2, width]: where each direction ends."""
    return torch.stack([states[:, -1, 0], states[:, 0, 1]], dim=1)


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loops: Loops, with_gradients: bool, final_only: bool, *tensors: Any) -> Tensor:
        drive, recurrent, initial, lengths, x = tensors
        (trials, bins), width = (drive if x is None else x).shape[:2], initial.shape[-1]
        if final_only:
            states = drive.new_empty(2, trials, 1, width).movedim(0, 2).expand(-1, bins, -1, -1)
        else:
            states = drive.new_empty(trials, bins, 2, width)
        trace = allocate_trace(states, with_gradients, is_extended(loops))
        ctx.loops, ctx.drive_shape, ctx.sparse = loops, drive.shape, {} if x is None else {"x": x}
        loops.encode_forward(drive, recurrent, initial, lengths, trace, **ctx.sparse)
        ctx.save_for_backward(recurrent, lengths, *trace)
        return states[:, 0].clone(memory_format=torch.contiguous_format) if final_only else states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor | None, ...]:
        recurrent, lengths, states, gates, previous, reset_states = ctx.saved_tensors
        d_drive, d_initial = gates.new_empty(ctx.drive_shape), states.new_empty(states[:, 0].shape)
        trace = Trace(states, gates, previous, reset_states)
        for_recurrent, for_initial = ctx.needs_input_grad[4:6]
        options = {"summing": for_recurrent, **ctx.sparse} if is_extended(ctx.loops) else {}
        d_recurrent = ctx.loops.encode_backward(
            d_states.contiguous(), recurrent, lengths, trace, d_drive, d_initial, **options
        )
        if for_recurrent and d_recurrent is None:
            directions = zip(previous.unbind(2), reset_states.unbind(2), d_drive.unbind(2), strict=True)
            d_recurrent = torch.stack([compute_recurrent_gradient(*direction) for direction in directions])
        return None, None, None, d_drive, d_recurrent, d_initial.sum(0) if for_initial else None, None, None


def encode(
    loops: Loops,
    drive: Tensor,
    recurrent: Tensor,
    initial: Tensor,
    lengths: Tensor,
    final_only: bool = False,
    x: Tensor | None = None,
) -> Tensor:
    """With x, `drive` is the table of a `SparseDrive`."""
    (trials, bins, inputs), width = (drive if x is None else x).shape[:3], initial.shape[-1]
    rows = (trials, bins) if x is None else (inputs + bins,)
    shapes = [(*rows, 2, 3 * width), (2, width, 3 * width), (2, width), (trials,), (trials, bins, inputs)]
    tensors = check_tensors((drive, recurrent, initial, lengths, x), shapes)
    by_kernel = final_only and is_extended(loops)
    states = _Encode.apply(loops, needs_gradients(tensors), by_kernel, *tensors)
    return select_final_states(states) if final_only and not by_kernel else states
