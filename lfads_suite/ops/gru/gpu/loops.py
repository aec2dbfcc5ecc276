"""`fused.Loops` on a GPU: lays out the weights and launches one kernel for each loop."""

from typing import Any

import torch
from torch import Tensor

from lfads_suite.ops.gru.fused import Generator, GeneratorGradients, GeneratorTrace, Trace
from lfads_suite.ops.gru.gpu import kernels, plan
from lfads_suite.ops.gru.reference import Controller


def _normalize_argument(argument: Any, placeholder: Tensor) -> Any:
    """Triton would compile again for a missing or misaligned tensor, and that code was never checked."""
    if isinstance(argument, tuple):
        return type(argument)(*(_normalize_argument(member, placeholder) for member in argument))
    if isinstance(argument, Tensor) and argument.data_ptr() % 16:
        return argument.clone()  # only inputs can be misaligned
    return placeholder if argument is None else argument


def _launch(kernel: Any, programs: int, reference_tensor: Tensor, *arguments: Any) -> None:
    workspace = reference_tensor.new_empty((programs, plan.WORKSPACE_FLOATS))
    with torch.cuda.device_of(reference_tensor):
        uniform = (_normalize_argument(argument, workspace) for argument in arguments)
        kernel[(programs,)](workspace, *uniform, num_warps=plan.WARPS, num_stages=1)


def _make_presence_flags(*tensors: Tensor | None) -> list[int]:
    return [int(tensor is not None) for tensor in tensors]


def encode_forward(drive: Tensor, recurrent: Tensor, initial: Tensor, lengths: Tensor, trace: Trace) -> None:
    trials, bins, _, width = trace.states.shape
    matrices = plan.place(plan.forward_cell(width), plan.HELD_FLOATS)
    arguments = drive, recurrent, initial, lengths.long(), trace, bins, *_make_presence_flags(trace.gates)
    _launch(kernels.encode_forward, 2 * trials, drive, *arguments, *matrices)


def encode_backward(
    d_states: Tensor, recurrent: Tensor, lengths: Tensor, trace: Trace, d_drive: Tensor, d_initial: Tensor
) -> None:
    trials, bins, _, width = trace.states.shape
    matrices = plan.place(plan.backward_cell(width), plan.HELD_FLOATS)
    arguments = d_states, recurrent.mT.contiguous(), lengths.long(), trace, d_drive, d_initial, bins
    _launch(kernels.encode_backward, 2 * trials, d_states, *arguments, *matrices)


def generate_forward(generator: Generator, controller: Controller | None, trace: GeneratorTrace) -> None:
    trials, bins, width = trace.generator.states.shape
    matrices = plan.place(plan.forward_cell(width), plan.HELD_FLOATS)
    if controller is not None:
        (factors, _), (inputs, _) = controller.from_factors.shape, controller.to_generator.shape
        control = len(controller.initial)
        cells = plan.forward_cell(width, inputs) + plan.forward_cell(control, factors)
        read_outs = [plan.matrix(control, inputs, groups=2), plan.matrix(width, factors)]
        matrices = plan.place(cells + read_outs, plan.HELD_FLOATS_WITH_CONTROLLER)
        generator = generator._replace(recurrent=torch.cat([generator.recurrent, controller.to_generator]))
        controller = controller._replace(recurrent=torch.cat([controller.recurrent, controller.from_factors]))
    flags = _make_presence_flags(trace.generator.gates, generator.drive, generator.dropout)
    arguments = generator, controller, trace, bins, *flags
    _launch(kernels.generate_forward, trials, generator.initial, *arguments, *matrices)


def _transposed(group: Any, *names: str) -> Any:
    return group._replace(**{name: getattr(group, name).T.contiguous() for name in names})


def generate_backward(
    generator: Generator, controller: Controller | None, trace: GeneratorTrace, gradients: GeneratorGradients
) -> None:
    trials, bins, width = trace.generator.states.shape
    matrices = plan.place(plan.backward_cell(width), plan.HELD_FLOATS)
    generator = _transposed(generator, "recurrent")
    if controller is not None:
        (factors, _), (inputs, _) = controller.from_factors.shape, controller.to_generator.shape
        control = len(controller.initial)
        cells = plan.backward_cell(width) + plan.backward_cell(control)
        shapes = (2 * inputs, control), (factors, width), (3 * width, inputs), (3 * control, factors)
        matrices = plan.place(
            cells + [plan.matrix(*shape) for shape in shapes], plan.HELD_FLOATS_WITH_CONTROLLER
        )
        generator = _transposed(generator, "to_factors")
        controller = _transposed(controller, "recurrent", "to_posterior", "to_generator", "from_factors")
    arguments = (
        generator,
        controller,
        trace,
        gradients,
        bins,
        *_make_presence_flags(gradients.states, generator.dropout),
    )
    _launch(kernels.generate_backward, trials, generator.initial, *arguments, *matrices)
