"""The self-check: the kernels against the float64 reference, on a small input of the real widths."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lfads_suite.ops.gru import fused, reference
from lfads_suite.ops.gru.fused import Generator
from lfads_suite.ops.gru.gpu import loops
from lfads_suite.ops.gru.gpu.plan import MAX_WIDTH
from lfads_suite.ops.gru.reference import Controller

TRIALS, BINS = 2, 3
TOLERANCE = 5e-3  # of a tensor's largest entry; the products around the loops may use TF32

log = logging.getLogger(__name__)

Loop = Callable[..., Sequence[Tensor]]


def _start_check(name: str, *widths: int) -> Callable[..., Tensor]:
    """Raise if a width exceeds `MAX_WIDTH`. Return a seeded generator of standard normal tensors."""
    if max(widths) > MAX_WIDTH:
        raise ValueError(f"the GPU kernels take widths up to {MAX_WIDTH}, not {max(widths)}")
    log.info("Compiling and checking the %s's GPU kernels for widths %s.", name, list(widths))
    source = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=source, dtype=torch.float32, device="cpu")


def _compute_results(
    loop: Loop, inputs: dict[str, Tensor], device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    leaves = {name: tensor.to(device, dtype, copy=True) for name, tensor in inputs.items()}
    results = {f"output {i} without gradients": output for i, output in enumerate(loop(**leaves))}
    learned = {
        name: leaf.requires_grad_() for name, leaf in leaves.items() if name not in ("dropout", "noise")
    }
    outputs = loop(**leaves)
    results |= {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    slopes = [
        torch.arange(output.numel(), device="cpu").cos().view(output.shape).to(output) for output in outputs
    ]
    gradients = torch.autograd.grad(outputs, list(learned.values()), slopes)
    return results | {f"the gradient of {name}": g for name, g in zip(learned, gradients, strict=True)}


def _compare(run_kernel: Loop, run_reference: Loop, inputs: dict[str, Tensor], device: torch.device) -> None:
    results = _compute_results(run_kernel, inputs, device, torch.float32)
    for name, expected in _compute_results(run_reference, inputs, torch.device("cpu"), torch.float64).items():
        error = (results[name].cpu() - expected).abs().max() / expected.abs().max().clamp(min=1e-3)
        if not error <= TOLERANCE:
            raise ArithmeticError(f"{name} differs from the reference by {error:.2g} of its scale")


def check_encode(width: int, device: torch.device) -> None:
    """Raises unless the encoder's kernels are right at this width on this device."""
    normal = _start_check("encoder", width)
    inputs = {
        "drive": normal(TRIALS, BINS, 2, 3 * width),
        "recurrent": normal(2, width, 3 * width) / width**0.5,
        "initial": normal(2, width),
    }
    lengths = BINS - torch.arange(TRIALS, device="cpu")
    _compare(
        lambda **named_tensors: [fused.encode(loops, **named_tensors, lengths=lengths.to(device))],
        lambda **named_tensors: [reference.encode(**named_tensors, lengths=lengths)],
        inputs,
        device,
    )


def check_generate(generator: Generator, controller: Controller | None) -> None:
    """Raises unless the generator's kernels are right at the widths and on the device of these tensors."""
    width, factors = generator.to_factors.shape
    control, inferred = (len(controller.initial), len(controller.to_generator)) if controller else (0, 0)
    normal = _start_check("generator", width, *((factors, control, inferred) if controller else ()))
    inputs = {
        "initial": normal(TRIALS, width),
        "recurrent": normal(width, 3 * width) / width**0.5,
        "bias": normal(3 * width),
        "to_factors": normal(width, factors) / width**0.5,
        "drive": normal(TRIALS, BINS, 3 * width),
        "dropout": normal(TRIALS, BINS, width).abs(),
    }
    if controller is not None:
        inputs |= {
            "controller_drive": normal(TRIALS, BINS, 3 * control),
            "controller_initial": normal(control),
            "controller_recurrent": normal(control, 3 * control) / control**0.5,
            "from_factors": normal(factors, 3 * control) / factors**0.5,
            "to_posterior": normal(control, 2 * inferred) / control**0.5,
            "posterior_bias": normal(2 * inferred),
            "to_generator": normal(inferred, 3 * width) / inferred**0.5,
            "noise": normal(TRIALS, BINS, inferred),
        }

    def arguments(named_tensors: dict[str, Tensor]) -> tuple[Generator, Controller | None]:
        tensors = list(named_tensors.values())
        return Generator(*tensors[:6]), controller and Controller(*tensors[6:])

    def run_kernel(**named_tensors: Tensor) -> Sequence[Tensor]:
        return fused.generate(loops, *arguments(named_tensors), BINS)[:3][: 3 if controller else 2]

    def run_reference(**named_tensors: Tensor) -> Sequence[Tensor]:
        return fused.generate_with_reference(*arguments(named_tensors), BINS)[:3][: 3 if controller else 2]

    _compare(run_kernel, run_reference, inputs, generator.initial.device)
