# mypy: disable-error-code="no-untyped-def"
"""The time loops. A program runs all the bins of one trial, so programs never wait for each other.

Only widths are compiled in. Bin counts and the `has_*` and `record` flags are run-time values, so the
code that passed the self-check is the code that trains. `fused` documents the buffers.
"""

import triton
import triton.language as tl

from lfads_suite.ops.gru.gpu.cell import (
    hold,
    load_trace,
    product,
    product_pair,
    read,
    read_gates,
    step,
    step_back,
    write,
)
from lfads_suite.ops.gru.gpu.plan import WORKSPACE_FLOATS

WORKSPACE = tl.constexpr(WORKSPACE_FLOATS)


@triton.jit(do_not_specialize=["bins", "record"])
def encode_forward(
    workspace,
    drive,
    recurrent,
    initial,
    lengths,
    trace,
    bins,
    record,
    GATES: tl.constexpr,
    CANDIDATE: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    trial, direction = program // 2, program % 2
    workspace += program * WORKSPACE
    recurrent += direction * 3 * GATES.columns * GATES.columns
    weights = hold(recurrent, GATES), hold(recurrent + 2 * GATES.columns, CANDIDATE)
    length = tl.load(lengths + trial)
    state = read(initial + direction * GATES.columns, GATES)
    for i in range(bins):
        t = tl.where(direction == 0, i, bins - 1 - i)
        row = (trial * bins + t) * 2 + direction
        driven = read_gates(drive + 3 * row * GATES.columns, GATES, t < length)
        stepped = step(state, driven, weights, workspace, trace, row, record != 0, GATES, CANDIDATE)
        state = tl.where(t < length, stepped, state)
        write(trace.states + row * GATES.columns, state, GATES)


@triton.jit(do_not_specialize=["bins"])
def encode_backward(
    workspace,
    d_states,
    transposed,
    lengths,
    trace,
    d_drive,
    d_initial,
    bins,
    GATES: tl.constexpr,
    CANDIDATE: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    trial, direction = program // 2, program % 2
    workspace += program * WORKSPACE
    transposed += direction * 3 * GATES.columns * GATES.columns
    weights = hold(transposed, GATES), hold(transposed + 2 * GATES.columns * GATES.columns, CANDIDATE)
    length = tl.load(lengths + trial)
    d_state = tl.full((GATES.block,), 0.0, tl.float32)
    for i in range(bins):
        t = tl.where(direction == 0, bins - 1 - i, i)
        row = (trial * bins + t) * 2 + direction
        saved = load_trace(trace, row, GATES, t < length)
        d_state += read(d_states + row * GATES.columns, GATES)
        d_stepped = tl.where(t < length, d_state, 0.0)
        d_row = d_drive + 3 * row * GATES.columns
        d_previous = step_back(d_stepped, saved, weights, workspace, d_row, GATES, CANDIDATE)
        d_state = tl.where(t < length, d_previous, d_state)
    write(d_initial + program * GATES.columns, d_state, GATES)


@triton.jit(do_not_specialize=["bins", "record", "has_drive", "has_dropout"])
def generate_forward(
    workspace,
    generator,
    controller,
    trace,
    bins,
    record,
    has_drive,
    has_dropout,
    GATES: tl.constexpr,
    CANDIDATE: tl.constexpr,
    CONTROL_GATES: tl.constexpr = None,
    CONTROL_CANDIDATE: tl.constexpr = None,
    POSTERIOR: tl.constexpr = None,
    FACTORS: tl.constexpr = None,
):
    """With a controller, each `recurrent` has its cell's input weights stacked under it."""
    trial = tl.program_id(0).to(tl.int64)
    workspace += trial * WORKSPACE
    weights = hold(generator.recurrent, GATES), hold(generator.recurrent + 2 * GATES.columns, CANDIDATE)
    state = read(generator.initial + trial * GATES.columns, GATES)
    if FACTORS is not None:
        control_weights = (
            hold(controller.recurrent, CONTROL_GATES),
            hold(controller.recurrent + 2 * CONTROL_GATES.columns, CONTROL_CANDIDATE),
        )
        to_posterior, to_factors = (
            hold(controller.to_posterior, POSTERIOR),
            hold(generator.to_factors, FACTORS),
        )
        control = read(controller.initial, CONTROL_GATES)
        factors = read(trace.first_factors + trial * FACTORS.columns, FACTORS)
    for t in range(bins):
        row = trial * bins + t
        if FACTORS is not None:
            context = read_gates(controller.drive + 3 * row * CONTROL_GATES.columns, CONTROL_GATES)
            noise = read(controller.noise + row * POSTERIOR.columns, POSTERIOR)
            write(workspace + CONTROL_GATES.columns, factors, FACTORS)
            control = step(
                control,
                context,
                control_weights,
                workspace,
                trace.controller,
                row,
                record != 0,
                CONTROL_GATES,
                CONTROL_CANDIDATE,
            )
            write(workspace, control, CONTROL_GATES)
            write(trace.controller.states + row * CONTROL_GATES.columns, control, CONTROL_GATES)
            mean, log_variance = product_pair(workspace, to_posterior, POSTERIOR)
            mean += read(controller.posterior_bias, POSTERIOR)
            log_variance += read(controller.posterior_bias + POSTERIOR.columns, POSTERIOR)
            write(workspace + GATES.columns, mean + tl.exp(log_variance / 2) * noise, POSTERIOR)
            write(trace.posterior + 2 * row * POSTERIOR.columns, mean, POSTERIOR)
            write(trace.posterior + (2 * row + 1) * POSTERIOR.columns, log_variance, POSTERIOR)
            dropout = read(generator.dropout + row * GATES.columns, GATES, has_dropout != 0)
        bias = read_gates(generator.bias, GATES)
        external_drive = read_gates(generator.drive + 3 * row * GATES.columns, GATES, has_drive != 0)
        driven = bias[0] + external_drive[0], bias[1] + external_drive[1], bias[2] + external_drive[2]
        state = step(state, driven, weights, workspace, trace.generator, row, record != 0, GATES, CANDIDATE)
        write(trace.generator.states + row * GATES.columns, state, GATES)
        if FACTORS is not None:
            write(workspace, tl.where(has_dropout != 0, state * dropout, state), GATES)
            factors = product(workspace, to_factors, FACTORS)
            write(trace.factors + row * FACTORS.columns, factors, FACTORS)


@triton.jit(do_not_specialize=["bins", "has_d_states", "has_dropout"])
def generate_backward(
    workspace,
    generator,
    controller,
    trace,
    d,
    bins,
    has_d_states,
    has_dropout,
    GATES: tl.constexpr,
    CANDIDATE: tl.constexpr,
    CONTROL_GATES: tl.constexpr = None,
    CONTROL_CANDIDATE: tl.constexpr = None,
    POSTERIOR: tl.constexpr = None,
    FACTORS: tl.constexpr = None,
    INPUT: tl.constexpr = None,
    FEEDBACK: tl.constexpr = None,
):
    """Every weight matrix arrives transposed."""
    trial = tl.program_id(0).to(tl.int64)
    workspace += trial * WORKSPACE
    weights = (
        hold(generator.recurrent, GATES),
        hold(generator.recurrent + 2 * GATES.columns * GATES.columns, CANDIDATE),
    )
    d_state = tl.full((GATES.block,), 0.0, tl.float32)
    if FACTORS is not None:
        control_weights = (
            hold(controller.recurrent, CONTROL_GATES),
            hold(controller.recurrent + 2 * CONTROL_GATES.columns * CONTROL_GATES.columns, CONTROL_CANDIDATE),
        )
        to_posterior, to_factors = (
            hold(controller.to_posterior, POSTERIOR),
            hold(generator.to_factors, FACTORS),
        )
        to_generator, from_factors = (
            hold(controller.to_generator, INPUT),
            hold(controller.from_factors, FEEDBACK),
        )
        d_control = tl.full((CONTROL_GATES.block,), 0.0, tl.float32)
        d_factors = read(d.factors + (trial * bins + bins - 1) * FEEDBACK.columns, FEEDBACK, bins > 0)
    for i in range(bins):
        t = bins - 1 - i
        row = trial * bins + t
        saved = load_trace(trace.generator, row, GATES)
        d_state += read(d.states + row * GATES.columns, GATES, has_d_states != 0)
        if FACTORS is not None:
            dropout = read(generator.dropout + row * GATES.columns, GATES, has_dropout != 0)
            write(workspace, d_factors, FEEDBACK)
            d_dropped = product(workspace, to_factors, FACTORS)
            d_state += tl.where(has_dropout != 0, d_dropped * dropout, d_dropped)
        d_row = d.drive + 3 * row * GATES.columns
        d_state = step_back(d_state, saved, weights, workspace, d_row, GATES, CANDIDATE)
        if FACTORS is not None:
            # Gradients that are updated in place are read before a product, whose barriers order the write.
            saved = load_trace(trace.controller, row, CONTROL_GATES)
            d_posterior = d.posterior + 2 * row * INPUT.columns
            d_mean, d_log_variance = read(d_posterior, INPUT), read(d_posterior + INPUT.columns, INPUT)
            log_variance = read(trace.posterior + (2 * row + 1) * INPUT.columns, INPUT)
            noise = read(controller.noise + row * INPUT.columns, INPUT)
            d_input = product(workspace, to_generator, INPUT)
            d_mean += d_input
            d_log_variance += d_input * noise * tl.exp(log_variance / 2) / 2
            write(workspace, d_mean, INPUT)
            write(workspace + INPUT.columns, d_log_variance, INPUT)
            write(d_posterior, d_mean, INPUT)
            write(d_posterior + INPUT.columns, d_log_variance, INPUT)
            d_control += product(workspace, to_posterior, POSTERIOR)
            d_row = d.controller_drive + 3 * row * CONTROL_GATES.columns
            d_control = step_back(
                d_control, saved, control_weights, workspace, d_row, CONTROL_GATES, CONTROL_CANDIDATE
            )
            d_factors = read(d.factors + (row - 1) * FEEDBACK.columns, FEEDBACK, t > 0)
            d_factors += product(workspace, from_factors, FEEDBACK)
            write(d.factors + (row - 1) * FEEDBACK.columns, d_factors, FEEDBACK, t > 0)
    write(d.initial + trial * GATES.columns, d_state, GATES)
    if FACTORS is not None:
        write(d.controller_initial + trial * CONTROL_GATES.columns, d_control, CONTROL_GATES)
