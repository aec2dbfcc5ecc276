"""A tanh MLP on the CPU as one Numba kernel, with its gradient and optionally its loss.

A block of rows goes through every layer and back while it is in the cache, so no activation reaches memory.
The parameters are one flat tensor: each layer's weight [in, out], followed by its bias.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lfads_suite.ops.jit.cache import inline, inner
from lfads_suite.ops.jit.prefetch import NO_FETCH
from lfads_suite.ops.jit.product import NOTHING, get_packing_order, padded, product
from lfads_suite.ops.jit.simd import LANES, at_time, exp, load, of_part, offset, scalars, store, tanh
from lfads_suite.ops.jit.threads import Kernel, View

BLOCK_ROWS = 48


class Architecture(NamedTuple):
    widths: tuple[int, ...]  # of the input, then of each layer's output
    tanh_count: int  # the number of leading layers that end in tanh


class Layers(NamedTuple):
    layer_count: int
    tanh_count: int
    table: Any  # [layer, field] int32: see `_get_layer`
    packed: Any  # flat: the parameters, in the order that `product` reads them
    activations: Any  # [part, BLOCK_ROWS, column]: workspace, with the layers' outputs side by side
    deltas: Any  # likewise, for their gradients
    gradients: Any  # out: [part, entry], or None for a forward pass alone


class MlpJob(NamedTuple):
    layers: Layers
    x: Any  # [row, in]
    d_x: Any  # out, or None
    result: Any  # [row, out]: written by a forward pass; for a backward pass, its gradient


class LossJob(NamedTuple):
    layers: Layers
    term_count: int
    forecast_count: int
    bin_count: int
    is_squared_error: int
    x: Any  # [trial * term, time, in]
    d_x: Any  # out, or None
    targets: Any  # this and the next two: [trial, time, channel]
    observed: Any
    hidden: Any
    bin_weights: Any  # [term, time]
    scales: Any  # [term]
    sums: Any  # out: [part, trial * term, channel], initially zero


@inline
def _get_layer(layers: Layers, index: int) -> tuple[Any, Any, Any, View, View, View, Any]:
    """Return the widths in and out, the workspace column, weight, transposed weight, bias and gradient offset."""
    row, start = scalars(offset(layers.table, index, 0), np.int32), layers.packed.address
    weight, transposed, bias = start + 4 * row[3], start + 4 * row[4], start + 4 * row[5]
    views = View(weight, 1, 1), View(transposed, 1, 1), View(bias, 0, 1)
    return (
        np.int64(row[0]),
        np.int64(row[1]),
        np.int64(row[2]),
        views[0],
        views[1],
        views[2],
        np.int64(row[6]),
    )


@inner
def _run_forward(layers: Layers, part: int, x: View, rows: int) -> tuple[View, View, int]:
    """Return the last layer's output, the workspace for its gradient, and their width."""
    width = column = 0
    for index in range(layers.layer_count):
        depth, width, column, weight, _, bias, _ = _get_layer(layers, index)
        out = offset(of_part(layers.activations, part), 0, column)
        product(out, bias, x, weight, rows, depth, padded(width), NO_FETCH)
        for i in range(rows if index < layers.tanh_count else 0):
            for j in range(0, width, LANES):
                store(out, i, j, j + LANES, tanh(load(out, i, j, j + LANES)))
        x = out
    return x, offset(of_part(layers.deltas, part), 0, column), width


@inner
def _run_backward(layers: Layers, part: int, x: View, d_x: View, rows: int) -> None:
    """Add the parameters' gradients and write `d_x`, from the gradient of the last layer's output."""
    activations, deltas = of_part(layers.activations, part), of_part(layers.deltas, part)
    for index in range(layers.layer_count - 1, -1, -1):
        depth, width, column, _, transposed, _, start = _get_layer(layers, index)
        out, delta = offset(activations, 0, column), offset(deltas, 0, column)
        total = View(offset(layers.gradients, part, start).address, padded(width), 1)
        for j in range(0, width, LANES):
            d_bias = load(total, depth, j, j + LANES)
            for i in range(rows):
                d_sum = load(delta, i, j, j + LANES)
                if index < layers.tanh_count:
                    value = load(out, i, j, j + LANES)
                    d_sum = d_sum * (1.0 - value * value)
                    store(delta, i, j, j + LANES, d_sum)
                d_bias = d_bias + d_sum
            store(total, depth, j, j + LANES, d_bias)
        inputs, d_inputs, columns = x, d_x, depth
        if index:
            column, columns = _get_layer(layers, index - 1)[2], padded(depth)
            inputs, d_inputs = offset(activations, 0, column), offset(deltas, 0, column)
        product(
            total, total, View(inputs.address, 1, inputs.row), delta, depth, rows, padded(width), NO_FETCH
        )
        if d_inputs.address:
            product(d_inputs, NOTHING, delta, transposed, rows, width, columns, NO_FETCH)


@Kernel
def _run_mlp(part: int, first: int, stop: int, jobs: Sequence[MlpJob]) -> None:
    layers, x, d_x, result = jobs[0]
    x, result, rows = offset(x, first, 0), offset(result, first, 0), stop - first
    out, delta, width = _run_forward(layers, part, x, rows)
    source, target = (result, delta) if layers.gradients.address else (out, result)
    for i in range(rows):
        for j in range(0, width, LANES):
            store(target, i, j, width, load(source, i, j, width))
    if layers.gradients.address:
        _run_backward(layers, part, x, offset(d_x, first, 0), rows)


@Kernel
def _run_loss(part: int, first: int, stop: int, jobs: Sequence[LossJob]) -> None:
    """Each item is one bin of one term of one trial."""
    job = jobs[0]
    while first < stop:
        series, t = divmod(first, job.bin_count)
        (trial, term), rows = divmod(series, job.term_count), min(stop - first, job.bin_count - t)
        x, targets = _select_bins(job.x, series, t), _select_bins(job.targets, trial, t)
        weights = _select_bins(job.observed if term < job.forecast_count else job.hidden, trial, t)
        bin_weights = scalars(offset(job.bin_weights, term, t), np.float32)
        scale, sums = scalars(job.scales, np.float32)[term], of_part(job.sums, part)
        signal, delta, width = _run_forward(job.layers, part, x, rows)
        for j in range(0, width, LANES):
            total = load(sums, series, j, width)
            for i in range(rows):
                value, target = load(signal, i, j, width), load(targets, i, j, width)
                weight = load(weights, i, j, width) * bin_weights[i]
                if job.is_squared_error:
                    slope = value - target
                    loss = 0.5 * slope * slope
                else:
                    rate = exp(value)
                    slope, loss = rate - target, rate - target * value
                total = total + weight * loss
                store(delta, i, j, j + LANES, weight * slope * scale)
            store(sums, series, j, width, total)
        if job.layers.gradients.address:
            _run_backward(job.layers, part, x, _select_bins(job.d_x, series, t), rows)
        first += rows


@inline
def _select_bins(view: View, index: int, t: int) -> View:
    """Return view[index, t:] of [index, time, column]."""
    return View(at_time(view, index, t).address, view.step, 1)


@lru_cache(maxsize=16)
def _lay_out(widths: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor, int, int]:
    """Return `Layers.table`, the indices that pack the parameters, those that unpack their gradients, the size of
    `Layers.gradients`, and the width of the workspaces."""
    table, unpacking, source, column, gradient_size = [], [], 0, 0, 0
    packing: list[np.ndarray] = []
    for depth, width in pairwise(widths):
        orders = [
            get_packing_order((depth, width), 0, None, is_transposed).numpy()
            for is_transposed in (False, True)
        ]
        orders.append(depth * width + np.arange(padded(width)).clip(max=width - 1))
        starts = sum(map(len, packing)) + np.cumsum([0, *map(len, orders[:2])])
        table.append([depth, width, column, *starts, gradient_size])
        packing += [source + order for order in orders]
        unpacking.append(
            (gradient_size + np.arange(depth + 1)[:, None] * padded(width) + np.arange(width)).ravel()
        )
        source, column = source + (depth + 1) * width, column + padded(width)
        gradient_size += (depth + 1) * padded(width)
    arrays = np.array(table), np.concatenate(packing), np.concatenate(unpacking)
    table_tensor, packing_tensor, unpacking_tensor = (
        torch.from_numpy(array.astype(np.int32)) for array in arrays
    )
    return table_tensor, packing_tensor, unpacking_tensor, gradient_size, 16 * (-(-column // 16) | 1)


def _make_layers(architecture: Architecture, parameters: Tensor, x: Tensor, with_gradients: bool) -> Layers:
    widths, part_count = architecture.widths, torch.get_num_threads()
    if x.shape[-1] != widths[0] or len(parameters) != sum((a + 1) * b for a, b in pairwise(widths)):
        raise ValueError(
            f"An MLP of widths {widths} got {len(parameters)} parameters and an input of {x.shape}."
        )
    table, packing, _, gradient_size, column_count = _lay_out(widths)
    workspaces = parameters.new_zeros(2, part_count, BLOCK_ROWS, column_count).unbind()
    gradients = parameters.new_zeros(part_count, gradient_size) if with_gradients else None
    packed = parameters.index_select(0, packing)
    return Layers(
        len(widths) - 1, architecture.tanh_count, table, packed, workspaces[0], workspaces[1], gradients
    )


def _sum_gradients(architecture: Architecture, layers: Layers) -> Tensor:
    return layers.gradients.sum(0).index_select(0, _lay_out(architecture.widths)[2])


class FusedMlp(torch.autograd.Function):
    """Maps contiguous rows [row, in] to [row, out]. The backward pass recomputes the activations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, parameters: Tensor, architecture: Architecture) -> Tensor:
        ctx.architecture, result = architecture, x.new_empty(len(x), architecture.widths[-1])
        ctx.save_for_backward(x, parameters)
        job = MlpJob(_make_layers(architecture, parameters, x, False), x, None, result)
        _run_mlp(len(x), torch.get_num_threads(), BLOCK_ROWS, job)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, parameters = ctx.saved_tensors
        d_x = torch.empty_like(x) if ctx.needs_input_grad[0] else None
        job = MlpJob(_make_layers(ctx.architecture, parameters, x, True), x, d_x, gradient.contiguous())
        _run_mlp(len(x), torch.get_num_threads(), BLOCK_ROWS, job)
        return d_x, _sum_gradients(ctx.architecture, job.layers), None


class FusedMlpLoss(torch.autograd.Function):
    """What `losses.sum_in_chunks` returns for `losses.FusedLosses` of an MLP's output. x is [trial, term, time, in]."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        parameters: Tensor,
        architecture: Architecture,
        targets: Tensor,
        weights: Any,
        scales: Tensor,
        is_squared_error: bool,
    ) -> tuple[Tensor, Tensor]:
        (trial_count, term_count, bin_count, _), with_gradients = x.shape, any(ctx.needs_input_grad)
        shape, x = (trial_count, bin_count, architecture.widths[-1]), x.contiguous()
        # `expand` refuses shapes that disagree, which the kernel would not notice.
        series = [
            each if each is None else each.expand(-1, -1, shape[2]).contiguous().expand(shape)
            for each in (targets, weights.observed, weights.hidden)
        ]
        (forecast_count, first_bins, _), bin_weights = (
            weights.start_mask.shape,
            x.new_ones(term_count, bin_count),
        )
        bin_weights[: term_count - (weights.hidden is not None), :first_bins] = weights.start_mask[..., 0]
        layers, d_x = _make_layers(architecture, parameters, x, with_gradients), torch.empty_like(x)
        sums = x.new_zeros(torch.get_num_threads(), trial_count * term_count, shape[2])
        counts = term_count, forecast_count, bin_count, int(is_squared_error)
        tensors = x.flatten(0, 1), d_x.flatten(0, 1), *series, bin_weights, scales.contiguous(), sums
        _run_loss(x.shape[:3].numel(), len(sums), BLOCK_ROWS, LossJob._make((layers, *counts, *tensors)))
        if with_gradients:
            ctx.save_for_backward(d_x, _sum_gradients(architecture, layers))
        sums = sums.sum(0).unflatten(0, x.shape[:2])
        ctx.mark_non_differentiable(sums)
        return scales.dot(sums.sum((0, 2))), sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * part for part in ctx.saved_tensors), *[None] * 5
