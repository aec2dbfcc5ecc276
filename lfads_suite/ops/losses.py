"""Losses with fused gradients, and their sum over several forecasts in chunks that fit a CPU's cache."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lfads_suite.ops.backends import runs_numba

CHUNK_FLOATS = 2**22  # of intermediate results in one chunk
MIN_KERNEL_ENTRIES = 2**15  # from which a Numba kernel repays its launch
ALL = slice(None)

SumChunk = Callable[[Tensor, slice, slice], Tensor]


def fast_exp(x: Tensor) -> Tensor:
    """Return exp(x). torch's own goes through MKL, which takes twice as long on AMD processors."""
    return (x * math.log2(math.e)).exp2_()


class PoissonKernel(torch.autograd.Function):
    """values * signal - exp(signal). Autograd's gradient would take five passes over the entries, not two."""

    @staticmethod
    def forward(ctx: Any, signal: Tensor, values: Tensor) -> Tensor:
        is_large = signal.numel() >= MIN_KERNEL_ENTRIES and signal.shape == values.shape
        if is_large and runs_numba("auto", signal) and runs_numba("auto", values):
            from lfads_suite.ops.elementwise import compute_poisson_terms

            log_kernel, slopes = compute_poisson_terms(signal, values, ctx.needs_input_grad[0])
        else:
            rates = fast_exp(signal)
            log_kernel, slopes = (
                (values * signal).sub_(rates),
                values - rates if ctx.needs_input_grad[0] else None,
            )
        ctx.save_for_backward(slopes)
        return log_kernel

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * gradient, None


class Weights(NamedTuple):
    """The weight of each entry of the data in each term of the loss."""

    observed: Tensor  # for the forecasts; broadcasts to [trial, time, channel]
    start_mask: Tensor  # [forecast, first bins, 1]: 0 where a forecast would start before its trial
    hidden: Tensor | None  # [trial, time, channel], for the smoother

    def select_chunk(self, trials: slice, bins: slice) -> "Weights":
        observed = self.observed[trials if len(self.observed) > 1 else ALL]
        return Weights(
            observed[:, bins if observed.shape[1] > 1 else ALL],
            self.start_mask[:, bins],
            None if self.hidden is None else self.hidden[trials, bins],
        )

    def multiply(self, factor: Tensor) -> "Weights":
        return Weights(
            self.observed * factor, self.start_mask, None if self.hidden is None else self.hidden * factor
        )

    def apply_(self, values: Tensor) -> Tensor:
        """Multiply [trial, term, time, channel] in place."""
        forecasts, first_bins, _ = self.start_mask.shape
        values[:, :forecasts].mul_(self.observed[:, None])
        values[:, :forecasts, :first_bins].mul_(self.start_mask)
        if self.hidden is not None:
            values[:, forecasts].mul_(self.hidden)
        return values

    def sum_over_time(self, trial_count: int, bin_count: int, channel_count: int) -> Tensor:
        """Return the sums of the weights, [trial, term, channel]."""
        observed, first_bins = self.observed.expand(-1, bin_count, -1), self.start_mask.shape[1]
        sums = observed.sum(1, keepdim=True) - (1 - self.start_mask[..., 0]) @ observed[:, :first_bins]
        sums = sums.expand(trial_count, -1, channel_count)
        return sums if self.hidden is None else torch.cat([sums, self.hidden.sum(1, keepdim=True)], 1)


def sum_in_chunks(
    sum_chunk: SumChunk,
    inputs: Tensor,
    scales: Tensor,
    parameters: Sequence[Tensor],
    channel_count: int,
    estimate_floats_per_bin: int,
) -> tuple[Tensor, Tensor]:
    """Return the scaled total of the losses, and their detached sums over time [trial, term, channel].

    Args:
        sum_chunk: Maps `inputs[trials, :, bins]`, `trials` and `bins` to that chunk's sums over time.
        inputs: [trial, term, time, width].
        scales: [term], the factor of each term in the total.
        parameters: Every other tensor that `sum_chunk` uses and that requires a gradient.
        channel_count: The length of the last axis of the sums.
        estimate_floats_per_bin: The size of the intermediate results of `sum_chunk`. With 0 there is one chunk.
    """
    trial_count, _, bin_count, _ = inputs.shape
    if not inputs.is_cpu or trial_count * bin_count * estimate_floats_per_bin <= CHUNK_FLOATS:
        sums = sum_chunk(inputs, ALL, ALL)
        return scales.dot(sums.sum((0, 2))), sums.detach()
    max_bins = max(1, CHUNK_FLOATS // estimate_floats_per_bin)
    chunks = list(
        product(_split_range(trial_count, max(1, max_bins // bin_count)), _split_range(bin_count, max_bins))
    )
    parameters = parameters if torch.is_grad_enabled() else []
    return _ChunkedLoss.apply(sum_chunk, chunks, channel_count, scales, inputs, *parameters)


def _split_range(count: int, max_length: int) -> list[slice]:
    part_count = math.ceil(count / max_length)
    return [slice(*ends) for ends in pairwise(count * part // part_count for part in range(part_count + 1))]


class FusedLosses(torch.autograd.Function):
    """Half the squared errors, or Poisson's negative log-kernels, weighted and summed over time.

    It overwrites the signal.
    """

    @staticmethod
    def forward(
        ctx: Any, signal: Tensor, targets: Tensor, weights: Weights, is_squared_error: bool
    ) -> Tensor:
        signal = signal.detach()
        if is_squared_error:
            slopes = signal.sub_(targets)
            losses = slopes.square()
        else:
            rates = fast_exp(signal)
            losses = torch.addcmul(rates, targets, signal, value=-1, out=signal)
            slopes = rates.sub_(targets)
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(weights.apply_(slopes))
        return weights.apply_(losses).sum(2) / (2 if is_squared_error else 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0].mul_(gradient[:, :, None]), None, None, None


class _ChunkedLoss(torch.autograd.Function):
    """Runs the forward and the backward pass of each chunk before the next chunk."""

    @staticmethod
    def forward(
        ctx: Any,
        sum_chunk: SumChunk,
        chunks: list[tuple[slice, slice]],
        channel_count: int,
        scales: Tensor,
        inputs: Tensor,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Without `parameters`, nothing is differentiated."""
        sums, d_inputs = inputs.new_zeros(*inputs.shape[:2], channel_count), torch.empty_like(inputs)
        d_parameters = [torch.zeros_like(parameter) for parameter in parameters]
        for trials, bins in chunks:
            chunk = inputs.detach()[trials, :, bins].contiguous().requires_grad_()
            with torch.set_grad_enabled(bool(parameters)):
                chunk_sums = sum_chunk(chunk, trials, bins)
            sums[trials] += chunk_sums
            if parameters:
                d_inputs[trials, :, bins], *gradients = torch.autograd.grad(
                    chunk_sums,
                    [chunk, *parameters],
                    scales[:, None].expand_as(chunk_sums),
                    materialize_grads=True,
                )
                torch._foreach_add_(d_parameters, gradients)
        ctx.mark_non_differentiable(sums)
        ctx.save_for_backward(d_inputs, *d_parameters)
        return scales.dot(sums.sum((0, 2))), sums

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *(gradient * part for part in ctx.saved_tensors)
