"""`fused.Loops` on the CPU: partitions the trials among the kernels' threads and collects the results."""

import math
from typing import Any

import torch
from torch import Tensor

from lfads_suite.ops.gru.cpu import jobs, kernels
from lfads_suite.ops.gru.fused import Generator, GeneratorGradients, GeneratorTrace, Trace
from lfads_suite.ops.gru.reference import Controller

EXTENDED = True
MAX_GROUP_TRIALS = (
    24  # the most trials in one call: enough to reuse the weights, few enough to stay in the cache
)


def _count_parts(trials: int, directions: int = 1) -> int:
    """The fewest that keep all threads equally busy, since each has its own sums of the weights' gradients."""
    return min(trials, torch.get_num_threads() // math.gcd(directions, torch.get_num_threads()))


def _select_direction(trace: Any, index: int) -> Trace:
    return trace._make(None if buffer is None else buffer.select(2, index) for buffer in trace)


def encode_forward(
    drive: Tensor, recurrent: Tensor, initial: Tensor, lengths: Tensor, trace: Trace, x: Tensor | None = None
) -> None:
    trials, lengths = len(lengths), lengths.int()
    parts, direction_jobs = _count_parts(trials, 2), []
    for i, direction_drive in enumerate(drive.unbind(-2)):
        lookup = jobs.NO_LOOKUP
        if x is not None:
            lookup, direction_drive = (
                jobs.make_lookup(x, parts, table=direction_drive),
                jobs.allocate_single_bin(x, direction_drive.shape[-1]),
            )
        direction_jobs.append(
            jobs.make_forward_job(
                recurrent[i], initial[i], direction_drive, _select_direction(trace, i), lengths, i, lookup
            )
        )
    kernels.forward(trials, parts, MAX_GROUP_TRIALS, *direction_jobs)


def encode_backward(
    d_states: Tensor,
    recurrent: Tensor,
    lengths: Tensor,
    trace: Trace,
    d_drive: Tensor,
    d_initial: Tensor,
    summing: bool,
    x: Tensor | None = None,
) -> Tensor | None:
    (trials, _, width), final_only, lengths = d_initial.shape, d_states.ndim == 3, lengths.int()
    parts, direction_jobs = _count_parts(trials, 2), []
    for i in range(2):
        if x is None:
            d_direction_drive, lookup = d_drive.select(2, i), jobs.NO_LOOKUP
            sums = jobs.allocate_sums(recurrent, parts, width, 0) if summing else jobs.NO_SUMS
        else:
            d_direction_drive, lookup = None, jobs.make_lookup(x, parts)
            sums = jobs.allocate_sums(recurrent, parts, width, x.shape[2], bins=x.shape[1])
        d_direction_states = None if final_only else d_states.select(2, i)
        direction_jobs.append(
            jobs.make_backward_job(
                recurrent[i],
                d_direction_states,
                d_direction_drive,
                _select_direction(trace, i),
                sums,
                lengths,
                i,
                lookup,
            )
        )
        if final_only:
            direction_jobs[i].d.carried.copy_(d_states[:, i])
    kernels.backward(trials, parts, MAX_GROUP_TRIALS, *direction_jobs)
    torch.stack([job.d.carried for job in direction_jobs], dim=1, out=d_initial)
    if x is None and not summing:
        return None
    totals = [jobs.reduce_sums(job) for job in direction_jobs]
    if x is not None:
        torch.stack([total[width:] for total in totals], dim=1, out=d_drive)
    return torch.stack([total[:width] for total in totals])


def generate_forward(generator: Generator, controller: Controller | None, trace: GeneratorTrace) -> None:
    trials = len(generator.initial)
    drive = generator.bias if generator.drive is None else generator.drive + generator.bias
    generator_job = jobs.make_forward_job(generator.recurrent, generator.initial, drive, trace.generator)
    if controller is None or trace.controller is None:
        kernels.forward(trials, _count_parts(trials), MAX_GROUP_TRIALS, generator_job)
        return
    drive = controller.drive if generator.from_context is None else generator.from_context[-1]
    control = jobs.make_forward_job(controller.recurrent, controller.initial, drive, trace.controller)
    coupling = jobs.make_coupling(generator, controller, trace, backward=False)
    job = kernels.ControlledForward(
        generator_job, control, coupling, controller.posterior_bias.expand(trials, -1)
    )
    kernels.controlled_forward(trials, _count_parts(trials), MAX_GROUP_TRIALS, job)


def generate_backward(
    generator: Generator,
    controller: Controller | None,
    trace: GeneratorTrace,
    d: GeneratorGradients,
    summing: bool,
) -> dict[str, Tensor]:
    (trials, width), summed = generator.initial.shape, {}
    parts = _count_parts(trials)

    def sums(width: int, inputs: int) -> Any:
        return jobs.allocate_sums(d.initial, parts, width, inputs + 1) if summing else jobs.NO_SUMS

    inputs = 0 if controller is None else len(controller.to_generator)
    d_drive = None if generator.drive is None else d.drive
    generator_job = jobs.make_backward_job(
        generator.recurrent, d.states, d_drive, trace.generator, sums(width, inputs)
    )
    if controller is None or trace.controller is None or d.controller_initial is None:
        kernels.backward(trials, parts, MAX_GROUP_TRIALS, generator_job)
    else:
        link, control_width = (
            jobs.make_coupling(generator, controller, trace, backward=True),
            len(controller.initial),
        )
        d_drive, d_context = (None, d.controller_drive) if link.context_dim else (d.controller_drive, None)
        control_sums = sums(control_width, link.factor_dim + link.context_dim)
        control = jobs.make_backward_job(controller.recurrent, None, d_drive, trace.controller, control_sums)
        job = kernels.ControlledBackward(generator_job, control, link, d.factors, d.posterior, d_context)
        kernels.controlled_backward(trials, parts, MAX_GROUP_TRIALS, job)
        d.controller_initial.copy_(control.d.carried)
        summed["first_drive"] = control.d.drive[:, 0]  # workspace holds it too: the loop ends there
        if summing:
            gradients = jobs.reduce_sums(control).split(
                [control_width, link.factor_dim, link.context_dim + 1]
            )
            summed |= zip(
                ("controller.recurrent", "controller.from_factors", "from_context"), gradients, strict=True
            )
    d.initial.copy_(generator_job.d.carried)
    if summing:
        recurrent, to_generator, bias = jobs.reduce_sums(generator_job).split([width, inputs, 1])
        summed |= {"recurrent": recurrent, "controller.to_generator": to_generator, "bias": bias[0]}
    return summed
