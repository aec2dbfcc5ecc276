"""The generator and controller on a back end's loops, and their gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lfads_suite.ops.dense import linear, weight_gradient
from lfads_suite.ops.gru import reference
from lfads_suite.ops.gru.fused.loops import (
    Generator,
    GeneratorGradients,
    GeneratorTrace,
    Loops,
    Trace,
    allocate_trace,
    check_tensors,
    compute_recurrent_gradient,
    is_extended,
    needs_gradients,
)
from lfads_suite.ops.gru.reference import Controller, Generated

_INPUTS = (*Generator._fields, *(f"controller.{name}" for name in Controller._fields))
_DRIVE_WEIGHTS = (
    "recurrent",
    "bias",
    "from_context",
    "controller.recurrent",
    "controller.from_factors",
    "controller.to_generator",
)


def _split(tensors: Any) -> tuple[Generator, Controller | None]:
    count = len(Generator._fields)
    return Generator(*tensors[:count]), Controller(*tensors[count:]) if tensors[count:] else None


def _apply_dropout(states: Tensor, dropout: Tensor | None) -> Tensor:
    return states if dropout is None else states * dropout


class _Generate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loops: Loops, with_gradients: bool, bins: int, *tensors: Any) -> tuple[Tensor, ...]:
        generator, controller = _split(tensors)
        reference_tensor, shape = generator.initial, (len(generator.initial), bins)
        extended = is_extended(loops)
        trace = GeneratorTrace(
            allocate_trace(
                reference_tensor.new_empty((*shape, reference_tensor.shape[1])), with_gradients, extended
            ),
            linear(reference_tensor, generator.to_factors),
            reference_tensor.new_empty((*shape, generator.to_factors.shape[1])),
            controller
            and allocate_trace(
                reference_tensor.new_empty((*shape, len(controller.initial))), with_gradients, extended
            ),
            reference_tensor.new_empty((*shape, len(controller.posterior_bias) if controller else 0)),
        )
        loops.generate_forward(generator, controller, trace)
        states = trace.generator.states
        if controller is None:
            trace = trace._replace(
                factors=linear(_apply_dropout(states, generator.dropout), generator.to_factors)
            )
        ctx.loops, ctx.inputs = loops, len(tensors)
        ctx.set_materialize_grads(False)
        history = (*trace.generator, trace.first_factors, trace.factors, trace.posterior)
        ctx.save_for_backward(*tensors, *history, *(trace.controller or ()))
        control = trace.controller.states if trace.controller else reference_tensor.new_empty((*shape, 0))
        ctx.mark_non_differentiable(control)
        return states, trace.factors, trace.posterior, control

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, d_states: Any, d_factors: Any, d_posterior: Any, _: Any
    ) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        generator, controller = _split(saved[: ctx.inputs])
        generator_trace, (first_factors, factors, posterior) = (
            Trace(*saved[ctx.inputs :][:4]),
            saved[ctx.inputs :][4:7],
        )
        control = controller and Trace(*saved[-4:])
        trace = GeneratorTrace(generator_trace, first_factors, factors, control, posterior)

        def copy_gradient(gradient: Tensor | None, reference_tensor: Tensor) -> Tensor:
            return (
                torch.zeros_like(reference_tensor)
                if gradient is None
                else torch.empty_like(reference_tensor).copy_(gradient)
            )

        d_factors, d_posterior = copy_gradient(d_factors, factors), copy_gradient(d_posterior, posterior)
        if controller is None:
            from_factors = _apply_dropout(linear(d_factors, generator.to_factors.T), generator.dropout)
            d_states = from_factors if d_states is None else from_factors + d_states
        d: Any = GeneratorGradients(
            None if d_states is None else d_states.contiguous(),
            d_factors,
            d_posterior,
            factors.new_empty((*factors.shape[:2], len(generator.bias))),
            torch.empty_like(generator.initial),
            controller and torch.empty_like(controller.drive),
            control and factors.new_empty(control.states[:, 0].shape),
        )
        requires_grad = dict(zip(_INPUTS, ctx.needs_input_grad[3:], strict=False))
        options = (
            {"summing": any(requires_grad.get(name) for name in _DRIVE_WEIGHTS)}
            if is_extended(ctx.loops)
            else {}
        )
        summed = ctx.loops.generate_backward(generator, controller, trace, d, **options) or {}
        formulas = _make_gradient_functions(generator, controller, trace, d, summed.get("first_drive"))
        gradients = (
            None if not needed else summed[name] if name in summed else formulas[name]()
            for name, needed in requires_grad.items()
        )
        return None, None, None, *gradients


def _make_gradient_functions(
    generator: Generator, controller: Any, trace: Any, d: Any, d_first_drive: Tensor | None
) -> dict[str, Callable[[], Tensor | None]]:
    """Return, for each input, a function that computes its gradient from `trace`.

    The caller evaluates only those of inputs that require a gradient.
    """
    generator_trace, control, d_first = trace.generator, trace.controller, None
    if controller is not None:
        d_first_drive = d.controller_drive[:, 0] if d_first_drive is None else d_first_drive
        d_first = linear(d_first_drive, controller.from_factors.T)

    def to_factors() -> Tensor:
        gradient = weight_gradient(_apply_dropout(generator_trace.states, generator.dropout), d.factors)
        return gradient if d_first is None else gradient.addmm_(generator.initial.T, d_first)

    def to_generator() -> Tensor:
        mean, log_variance = trace.posterior.chunk(2, dim=-1)
        return weight_gradient(mean.addcmul(torch.exp(log_variance / 2), controller.noise), d.drive)

    def from_factors() -> Tensor:
        earlier = torch.cat([trace.first_factors[:, None], trace.factors[:, :-1]], dim=1)
        return weight_gradient(earlier, d.controller_drive)

    return {
        "initial": lambda: (
            d.initial if d_first is None else d.initial.addmm_(d_first, generator.to_factors.T)
        ),
        "recurrent": lambda: compute_recurrent_gradient(
            generator_trace.previous, generator_trace.reset_states, d.drive
        ),
        "bias": lambda: d.drive.sum((0, 1)),
        "to_factors": to_factors,
        "drive": lambda: d.drive,
        "dropout": lambda: None,
        "controller.drive": lambda: d.controller_drive,
        "controller.initial": lambda: d.controller_initial.sum(0),
        "controller.recurrent": lambda: compute_recurrent_gradient(
            control.previous, control.reset_states, d.controller_drive
        ),
        "controller.from_factors": from_factors,
        "controller.to_posterior": lambda: weight_gradient(control.states, d.posterior),
        "controller.posterior_bias": lambda: d.posterior.sum((0, 1)),
        "controller.to_generator": to_generator,
        "controller.noise": lambda: None,
    }


def generate(loops: Loops, generator: Generator, controller: Controller | None, bins: int) -> Generated:
    trials, (width, factors) = len(generator.initial), generator.to_factors.shape
    shapes = [(trials, width), (width, 3 * width), (3 * width,), (width, factors)]
    shapes += [(trials, bins, 3 * width), (trials, bins, width)]
    if controller is None:
        shapes += [()]
    else:
        control, inputs = len(controller.initial), len(controller.to_generator)
        driving = 3 * control if generator.from_context is None else controller.drive.shape[-1]
        shapes += [(driving + 1, 3 * control), (trials, bins, driving)]
        shapes += [(control,), (control, 3 * control), (factors, 3 * control)]
        shapes += [(control, 2 * inputs), (2 * inputs,), (inputs, 3 * width), (trials, bins, inputs)]
    tensors = check_tensors((*generator, *(controller or ())), shapes)
    return Generated(*_Generate.apply(loops, needs_gradients(tensors), bins, *tensors))


def generate_with_reference(generator: Generator, controller: Controller | None, bins: int) -> Generated:
    initial, recurrent, bias, to_factors, drive, dropout, _ = generator
    return reference.generate(initial, recurrent, bias, to_factors, bins, drive, dropout, controller)
