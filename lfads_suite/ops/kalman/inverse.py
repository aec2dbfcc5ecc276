"""Batched inverses of small positive definite matrices that never wait for the device."""

from typing import Any

import torch
from torch import Tensor

from lfads_suite.ops.backends import Backend, select_backend


def invert(matrices: Tensor, backend: Backend = "auto") -> tuple[Tensor, Tensor]:
    """For symmetric positive definite matrices [..., n, n], their inverses and their log-determinants."""
    width = matrices.shape[-1]
    reference_tensor = matrices.new_empty(0, dtype=torch.float32)
    selected_backend = select_backend(
        backend, reference_tensor, ("inverse", width), lambda: _check_triton(width, reference_tensor.device)
    )
    return _Invert.apply(matrices, selected_backend == "triton")


def _by_cholesky(matrices: Tensor) -> tuple[Tensor, Tensor]:
    root = torch.linalg.cholesky_ex(matrices).L
    identity = torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)
    half = torch.linalg.solve_triangular(root, identity.expand_as(root), upper=False)
    return half.mT @ half, 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def _by_triton(matrices: Tensor) -> tuple[Tensor, Tensor]:
    from lfads_suite.ops.kalman import gpu

    return gpu.invert(matrices)


def _check_triton(width: int, device: torch.device) -> None:
    roots = torch.randn(3, width, 2 * width, dtype=torch.float64, device=device)
    torch.testing.assert_close(_by_triton(roots @ roots.mT), _by_cholesky(roots @ roots.mT))


class _Invert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrices: Tensor, with_triton: bool) -> tuple[Tensor, Tensor]:
        inverses, log_dets = (_by_triton if with_triton else _by_cholesky)(matrices)
        ctx.save_for_backward(inverses)
        ctx.set_materialize_grads(False)
        return inverses, log_dets

    @staticmethod
    def backward(ctx: Any, d_inverses: Tensor | None, d_log_dets: Tensor | None) -> tuple[Any, None]:
        (inverses,) = ctx.saved_tensors
        gradient = None if d_inverses is None else -(inverses @ d_inverses @ inverses)
        if d_log_dets is not None:
            log_det_gradient = d_log_dets[..., None, None] * inverses
            gradient = log_det_gradient if gradient is None else gradient + log_det_gradient
        return gradient, None
