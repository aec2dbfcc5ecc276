"""Laying out the kernels' jobs: packed weights and workspace memory."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lfads_suite.ops.gru.cpu.cell import Cell, CellGradients
from lfads_suite.ops.gru.cpu.kernels import Backward, Coupling, Forward
from lfads_suite.ops.gru.cpu.sparse import Lookup, count_workspace_entries, in_panels
from lfads_suite.ops.gru.cpu.sums import STACK_ROWS, Sums, first_input
from lfads_suite.ops.gru.fused import Generator, GeneratorTrace, Trace
from lfads_suite.ops.gru.reference import Controller
from lfads_suite.ops.jit.product import pack, padded
from lfads_suite.ops.jit.simd import LANES

NO_LOOKUP = Lookup(0, None, None, None, None)
NO_SUMS = Sums(0, None, None)


def _allocate_workspace(reference_tensor: Tensor, width: int) -> Tensor:
    """[trial, width], with each row starting a vector."""
    return reference_tensor.new_empty_strided((reference_tensor.shape[0], width), (padded(width), 1))


def allocate_single_bin(reference_tensor: Tensor, width: int) -> Tensor:
    """A workspace [trial, time, width] that is the same memory at every time. Its rows have room for panels."""
    room = in_panels(width)
    return reference_tensor.new_zeros(reference_tensor.shape[0], room).as_strided(
        (*reference_tensor.shape[:2], width), (room, 0, 1)
    )


def _make_cell(recurrent: Tensor, trace: Trace, lengths: Tensor | None, backward: bool) -> Cell:
    _, bins, width = trace.states.shape
    history: Any = trace.gates, trace.previous
    if trace.gates is None:
        history = allocate_single_bin(trace.states, 3 * width), allocate_single_bin(trace.states, width)
    packed = pack(recurrent, backward, stop=2 * width), pack(recurrent, backward, start=2 * width)
    return Cell._make(
        (bins, width, *packed, lengths, trace.states, *history, _allocate_workspace(trace.states, width))
    )


def make_lookup(x: Tensor, parts: int, table: Tensor | None = None) -> Lookup:
    # The spare vectors keep the parts off each other's cache lines, and spread the rows over the cache.
    counts = x.new_zeros(parts, max(x.shape[-1], STACK_ROWS) + 2 * LANES, dtype=torch.int32)
    lists = x.new_empty(parts, count_workspace_entries(x.shape[-1], STACK_ROWS))
    if table is not None:
        table = pad(table, (0, in_panels(table.shape[1]) + 16 - table.shape[1]))
    return Lookup(x.shape[-1], x, table, counts, lists)


def allocate_sums(reference_tensor: Tensor, parts: int, width: int, inputs: int, bins: int = 0) -> Sums:
    """With `bins`, there is room for a lookup's biases. Otherwise the last input is one, for a plain bias."""
    line_count = -(-(first_input(width) + (0 if bins else inputs)) // 16) | 1  # odd, to use all cache sets
    stack = reference_tensor.new_zeros(parts, STACK_ROWS, 16 * line_count)
    if inputs and not bins:
        stack[..., first_input(width) + inputs - 1] = 1
    return Sums(inputs, reference_tensor.new_zeros(parts, width + inputs + bins, in_panels(3 * width)), stack)


def reduce_sums(job: Backward) -> Tensor:
    """[width + input (+ time), 3 * width]: the gradients of the recurrent weights, then of the inputs'."""
    parts = job.sums.total[..., : 3 * job.cell.width]
    return parts[0] if len(parts) == 1 else parts.sum(0)


def make_forward_job(
    recurrent: Tensor,
    initial: Tensor,
    drive: Tensor,
    trace: Trace,
    lengths: Tensor | None = None,
    reverse: int = 0,
    lookup: Lookup = NO_LOOKUP,
) -> Forward:
    trials, bins, width = trace.states.shape
    initial, drive = initial.expand(trials, width), drive.expand(trials, bins, 3 * width)
    return Forward(
        bins, reverse, _make_cell(recurrent, trace, lengths, backward=False), initial, drive, lookup
    )


def make_backward_job(
    recurrent: Tensor,
    d_states: Tensor | None,
    d_drive: Tensor | None,
    trace: Trace,
    sums: Sums,
    lengths: Tensor | None = None,
    reverse: int = 0,
    lookup: Lookup = NO_LOOKUP,
) -> Backward:
    """Without `d_drive`, each step's is dropped once it is used."""
    states, (_, bins, width) = trace.states, trace.states.shape
    d_drive = allocate_single_bin(states, 3 * width) if d_drive is None else d_drive
    d = CellGradients(
        d_states, d_drive, _allocate_workspace(states, width).zero_(), _allocate_workspace(states, width)
    )
    return Backward(bins, reverse, _make_cell(recurrent, trace, lengths, backward=True), d, sums, lookup)


def make_coupling(
    generator: Generator, controller: Controller, trace: GeneratorTrace, backward: bool
) -> Coupling:
    (width, factors), inputs = generator.to_factors.shape, len(controller.to_generator)
    weights = generator.to_factors, controller.from_factors, controller.to_posterior, controller.to_generator
    series = controller.noise, generator.dropout, trace.first_factors, trace.factors, trace.posterior
    workspace = _allocate_workspace(trace.factors, inputs), _allocate_workspace(trace.factors, width)
    context: Any = 0, None, None
    if generator.from_context is not None:
        context = controller.drive.shape[-1], controller.drive, pack(generator.from_context[:-1], backward)
    return Coupling._make(
        (factors, inputs, *(pack(w, backward) for w in weights), *series, *workspace, *context)
    )
