"""Selection between a time loop's reference implementation and its kernels."""

import logging
from collections.abc import Callable, Hashable
from typing import Literal

import torch
from torch import Tensor

from lfads_suite.errors import UserError

Backend = Literal["auto", "reference", "numba", "triton"]

log = logging.getLogger(__name__)
_failures: dict[Hashable, str | None] = {}


def select_backend(
    backend: Backend, reference_tensor: Tensor, variant: Hashable, check_triton: Callable[[], None]
) -> Backend:
    """Return the back end for the dtype and device of `reference_tensor`. It is never "auto".

    `check_triton` compares the GPU kernel with the reference and raises if they differ. It runs once for
    each `variant`, which must hold whatever decides the compiled code, such as the widths.
    """
    if backend == "reference":
        return backend
    native = _get_native_backend(reference_tensor)
    if backend == "numba" and native != "numba":
        raise UserError(
            f"backend=numba runs float32 on the CPU, not on {reference_tensor.device}. Use backend=auto."
        )
    if backend == "triton" and native == "reference":
        raise UserError(
            f"backend=triton cannot run {reference_tensor.dtype} on {reference_tensor.device}. Use backend=auto."
        )
    if backend != "triton" and native != "triton":
        return native
    key = (variant, reference_tensor.device)
    if key not in _failures:
        if reference_tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("Run one step before capturing a CUDA graph: the self-check reads the device.")
        _failures[key] = _run_self_check(check_triton, reference_tensor.device)
        if _failures[key] and backend == "auto":
            log.warning("Using the slower reference loop for %s: %s", variant, _failures[key])
    if _failures[key] and backend == "triton":
        raise UserError(
            f"backend=triton cannot run {variant} on {reference_tensor.device}: {_failures[key]}. Use backend=auto."
        )
    return "reference" if _failures[key] else "triton"


def runs_numba(backend: Backend, reference_tensor: Tensor) -> bool:
    return backend in ("auto", "numba") and _get_native_backend(reference_tensor) == "numba"


def _get_native_backend(reference_tensor: Tensor) -> Backend:
    if reference_tensor.dtype != torch.float32 or reference_tensor.device.type not in ("cpu", "cuda"):
        return "reference"
    return "triton" if reference_tensor.is_cuda else "numba"


def _run_self_check(check: Callable[[], None], device: torch.device) -> str | None:
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
        ):
            check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing compiler, an old card, a wrong answer: all mean "do not use it"
        return f"{type(error).__name__}: {error}".strip()
    return None
