"""The time loops. Each call takes a group of trials from the first bin to the last, so no step waits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lfads_suite.ops.gru.cpu.cell import Cell, CellGradients, step_backward, step_forward
from lfads_suite.ops.gru.cpu.sparse import Lookup, look_up
from lfads_suite.ops.gru.cpu.sums import Sums, add_step, stack_inputs
from lfads_suite.ops.jit.cache import inline
from lfads_suite.ops.jit.prefetch import NO_FETCH, NOWHERE, region
from lfads_suite.ops.jit.product import NOTHING, product
from lfads_suite.ops.jit.simd import LANES, at_time, exp, load, offset, store
from lfads_suite.ops.jit.threads import Kernel


class Forward(NamedTuple):
    """One GRU on its own: a direction of an encoder, or the generator without a controller."""

    bins: int
    reverse: int
    cell: Cell
    initial: Any  # [trial, width]
    drive: Any  # [trial, time, 3 * width]; with a lookup it is workspace, the same at every time
    lookup: Lookup


class Backward(NamedTuple):
    bins: int
    reverse: int
    cell: Cell
    d: CellGradients
    sums: Sums
    lookup: Lookup


class Coupling(NamedTuple):
    """What lies between the controller and the generator. Weights are packed, as in `Cell`."""

    factor_dim: int
    input_dim: int
    to_factors: Any
    from_factors: Any
    to_posterior: Any
    to_generator: Any
    noise: Any  # [trial, time, input]
    dropout: Any  # [trial, time, generator] or None
    first_factors: Any  # [trial, factor]
    factors: Any  # [trial, time, factor]
    posterior: Any  # [trial, time, 2 * input]
    input_workspace: Any  # [trial, input]
    state_workspace: Any  # [trial, generator]
    context_dim: int  # zero if the controller's drive is given; otherwise that is only the bias
    context: Any  # [trial, time, context]
    from_context: Any


class ControlledForward(NamedTuple):
    generator: Forward
    controller: Forward
    coupling: Coupling
    posterior_bias: Any  # [trial, 2 * input]


class ControlledBackward(NamedTuple):
    generator: Backward
    controller: Backward
    coupling: Coupling
    d_factors: Any
    d_posterior: Any
    d_context: Any


@inline
def _get_bin_indices(step: int, bins: int, descending: bool) -> tuple[int, int]:
    """This step's bin and the next one's."""
    return (bins - 1 - step, bins - 2 - step) if descending else (step, step + 1)


@Kernel
def forward(part: int, first: int, stop: int, jobs: Sequence[Forward]) -> None:
    job = jobs[0]
    state = offset(job.initial, first, 0)
    for step in range(job.bins):
        t, next_t = _get_bin_indices(step, job.bins, job.reverse != 0)
        drive, columns = at_time(job.drive, first, t), 3 * job.cell.width
        next_drive = region(job.drive, first, stop - first, next_t, columns)
        if job.lookup.x.address:
            look_up(job.lookup, part, drive, first, stop - first, t, columns)
            next_drive = region(job.lookup.x, first, stop - first, next_t, job.lookup.inputs)
        state = step_forward(job.cell, state, drive, next_drive, first, stop - first, t, next_t)


@Kernel
def backward(part: int, first: int, stop: int, jobs: Sequence[Backward]) -> None:
    job = jobs[0]
    for step in range(job.bins):
        t, next_t = _get_bin_indices(step, job.bins, job.reverse == 0)
        x = region(job.lookup.x, first, stop - first, t, job.lookup.inputs)
        d_drive = step_backward(job.cell, job.d, x, first, stop - first, t, next_t)
        add_step(job.cell, job.sums, job.lookup, d_drive, part, first, stop - first, t, job.bins - 1 - step)


@Kernel
def controlled_forward(part: int, first: int, stop: int, jobs: Sequence[ControlledForward]) -> None:
    generator, controller, link, posterior_bias = jobs[0]
    rows, inputs = stop - first, link.input_dim
    width, control_width = generator.cell.width, controller.cell.width
    state, control = offset(generator.initial, first, 0), offset(controller.initial, first, 0)
    sample, dropped = offset(link.input_workspace, first, 0), offset(link.state_workspace, first, 0)
    factors = offset(link.first_factors, first, 0)
    for t in range(generator.bins):
        drive, context_drive = at_time(controller.cell.gates, first, t), at_time(controller.drive, first, t)
        product(
            drive,
            context_drive,
            factors,
            link.from_factors,
            rows,
            link.factor_dim,
            3 * control_width,
            NO_FETCH,
        )
        if link.context_dim:
            context = at_time(link.context, first, t)
            upcoming = (
                region(link.context, first, rows, t + 1, link.context_dim),
                region(controller.cell.gates, first, rows, t + 1, 3 * control_width),
                NOWHERE,
            )
            product(
                drive, drive, context, link.from_context, rows, link.context_dim, 3 * control_width, upcoming
            )
        next_drive = region(controller.drive, first, rows, t + 1, 3 * control_width)
        control = step_forward(controller.cell, control, drive, next_drive, first, rows, t, t + 1)

        means, noise = at_time(link.posterior, first, t), at_time(link.noise, first, t)
        product(means, posterior_bias, control, link.to_posterior, rows, control_width, 2 * inputs, NO_FETCH)
        log_variances = offset(means, 0, inputs)
        for i in range(rows):
            for j in range(0, inputs, LANES):
                scaled_noise = exp(0.5 * load(log_variances, i, j, inputs)) * load(noise, i, j, inputs)
                store(sample, i, j, inputs, load(means, i, j, inputs) + scaled_noise)

        drive, external_drive = at_time(generator.cell.gates, first, t), at_time(generator.drive, first, t)
        product(drive, external_drive, sample, link.to_generator, rows, inputs, 3 * width, NO_FETCH)
        next_drive = region(generator.drive, first, rows, t + 1, 3 * width)
        state = step_forward(generator.cell, state, drive, next_drive, first, rows, t, t + 1)

        factors, dropout = at_time(link.factors, first, t), at_time(link.dropout, first, t)
        if dropout.address:
            for i in range(rows):
                for j in range(0, width, LANES):
                    store(dropped, i, j, width, load(state, i, j, width) * load(dropout, i, j, width))
        readout_input = dropped if dropout.address else state
        next_factors = region(link.factors, first, rows, t + 1, link.factor_dim)
        upcoming = next_factors, region(link.dropout, first, rows, t + 1, width), NOWHERE
        product(factors, NOTHING, readout_input, link.to_factors, rows, width, link.factor_dim, upcoming)


@Kernel
def controlled_backward(part: int, first: int, stop: int, jobs: Sequence[ControlledBackward]) -> None:
    generator, controller, link, all_d_factors, all_d_posterior, d_context = jobs[0]
    rows, inputs = stop - first, link.input_dim
    width, control_width = generator.cell.width, controller.cell.width
    d_state, d_control = offset(generator.d.carried, first, 0), offset(controller.d.carried, first, 0)
    d_sample, d_dropped = offset(link.input_workspace, first, 0), offset(link.state_workspace, first, 0)
    for t in range(generator.bins - 1, -1, -1):
        d_factors, dropout = at_time(all_d_factors, first, t), at_time(link.dropout, first, t)
        next_factors = region(all_d_factors, first, rows, t - 1, link.factor_dim)
        upcoming = next_factors, region(link.dropout, first, rows, t - 1, width), NOWHERE
        product(d_dropped, NOTHING, d_factors, link.to_factors, rows, link.factor_dim, width, upcoming)
        for i in range(rows):
            for j in range(0, width, LANES):
                term = load(d_dropped, i, j, width)
                if dropout.address:
                    term = term * load(dropout, i, j, width)
                store(d_state, i, j, width, load(d_state, i, j, width) + term)
        d_drive = step_backward(generator.cell, generator.d, NOWHERE, first, rows, t, t - 1)

        product(d_sample, NOTHING, d_drive, link.to_generator, rows, 3 * width, inputs, NO_FETCH)
        d_means, noise = at_time(all_d_posterior, first, t), at_time(link.noise, first, t)
        d_log_variances = offset(d_means, 0, inputs)
        means, sample = at_time(link.posterior, first, t), d_sample  # the sample replaces its gradient
        log_variances = offset(means, 0, inputs)
        for i in range(rows):
            for j in range(0, inputs, LANES):
                term = load(d_sample, i, j, inputs)
                scaled_noise = exp(0.5 * load(log_variances, i, j, inputs)) * load(noise, i, j, inputs)
                d_log_variance = load(d_log_variances, i, j, inputs) + 0.5 * term * scaled_noise
                store(d_means, i, j, inputs, load(d_means, i, j, inputs) + term)
                store(d_log_variances, i, j, inputs, d_log_variance)
                store(sample, i, j, inputs, load(means, i, j, inputs) + scaled_noise)
        stack_inputs(generator.cell, generator.sums, part, rows, t, sample, 0, inputs)
        add_step(generator.cell, generator.sums, generator.lookup, d_drive, part, first, rows, t, t)

        product(d_control, d_control, d_means, link.to_posterior, rows, 2 * inputs, control_width, NO_FETCH)
        cell, sums, columns = controller.cell, controller.sums, 3 * control_width
        needed = region(link.context, first, rows, t, link.context_dim)
        d_drive = step_backward(cell, controller.d, needed, first, rows, t, t - 1)
        earlier = at_time(link.factors, first, t - 1) if t else offset(link.first_factors, first, 0)
        stack_inputs(cell, sums, part, rows, t, earlier, 0, link.factor_dim)
        if link.context_dim:
            context, d_now = at_time(link.context, first, t), at_time(d_context, first, t)
            stack_inputs(cell, sums, part, rows, t, context, link.factor_dim, link.context_dim)
            upcoming = region(d_context, first, rows, t - 1, link.context_dim), NOWHERE, NOWHERE
            product(d_now, NOTHING, d_drive, link.from_context, rows, columns, link.context_dim, upcoming)
        add_step(cell, sums, controller.lookup, d_drive, part, first, rows, t, t)
        if t:
            d_earlier = at_time(all_d_factors, first, t - 1)
            product(
                d_earlier, d_earlier, d_drive, link.from_factors, rows, columns, link.factor_dim, NO_FETCH
            )
