"""LFADS's time loops on the best back end. `reference` documents the arguments."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from lfads_suite.ops.backends import Backend, runs_numba, select_backend
from lfads_suite.ops.gru import fused, reference
from lfads_suite.ops.gru.context import shift_directions
from lfads_suite.ops.gru.reference import Controller, DenseDrive, Generated, SparseDrive

__all__ = ["Controller", "DenseDrive", "Generated", "SparseDrive", "encode", "generate", "shift_directions"]


def _import_loops(backend: Backend) -> Any:
    return import_module(f"{__name__}.{'cpu' if backend == 'numba' else 'gpu'}")


def _cast_to_float32(*tensors: Tensor | None) -> list[Any]:
    """Rounding errors build up over time, so the loops stay in float32 under mixed precision."""
    halves = (torch.bfloat16, torch.float16)
    return [tensor.float() if tensor is not None and tensor.dtype in halves else tensor for tensor in tensors]


def encode(
    drive: Tensor | SparseDrive,
    recurrent: Tensor,
    initial: Tensor,
    lengths: Tensor,
    backend: Backend = "auto",
    final_only: bool = False,
) -> Tensor:
    """With `final_only`, returns just each direction's last state, [trial, 2, width], which costs less."""
    recurrent, initial = _cast_to_float32(recurrent, initial)
    width, device = initial.shape[-1], initial.device
    selected_backend = select_backend(
        backend,
        initial,
        f"an encoder of width {width}",
        lambda: _import_loops("triton").check_encode(width, device),
    )
    with torch.autocast(device.type, enabled=False):
        if isinstance(drive, SparseDrive):
            if selected_backend == "numba":
                return fused.encode(
                    _import_loops(selected_backend),
                    drive.table,
                    recurrent,
                    initial,
                    lengths,
                    final_only,
                    drive.x,
                )
            drive = drive.compute()
        if selected_backend == "reference":
            states = reference.encode(drive.to(initial.dtype), recurrent, initial, lengths)
            return fused.select_final_states(states) if final_only else states
        return fused.encode(_import_loops(selected_backend), drive, recurrent, initial, lengths, final_only)


def generate(
    initial: Tensor,
    recurrent: Tensor,
    bias: Tensor,
    to_factors: Tensor,
    bins: int,
    drive: Tensor | None = None,
    dropout: Tensor | None = None,
    controller: Controller | None = None,
    backend: Backend = "auto",
) -> Generated:
    generator = fused.Generator(*_cast_to_float32(initial, recurrent, bias, to_factors, drive, dropout))
    widths = [*to_factors.shape]
    if controller is not None:
        if isinstance(controller.drive, DenseDrive):
            if runs_numba(backend, generator.initial):
                generator = generator._replace(from_context=controller.drive.weight)
                controller = controller._replace(drive=controller.drive.context)
            else:
                controller = controller._replace(drive=controller.drive.compute())
        controller = Controller(*_cast_to_float32(*controller))
        widths += [len(controller.initial), len(controller.to_generator)]
    selected_backend = select_backend(
        backend,
        generator.initial,
        f"a generator of widths {widths}",
        lambda: _import_loops("triton").check_generate(generator, controller),
    )
    with torch.autocast(initial.device.type, enabled=False):
        if selected_backend == "reference":
            return fused.generate_with_reference(generator, controller, bins)
        return fused.generate(_import_loops(selected_backend), generator, controller, bins)
