"""Large matrix products, by the fastest route that this machine's torch has.

For float32 on the CPU that is oneDNN, which is twice as fast as torch's default (MKL) on AMD processors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lfads_suite.ops.backends import runs_numba

Layer = tuple[Tensor, Tensor]  # a weight [session, in, out] and a bias [session, out]

SMALLEST = 1 << 20  # multiply-adds below which a call to oneDNN costs more than it saves
PRODUCT_ALONE = 8  # times that, for a product with no activation to fuse
_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# Only then does oneDNN's product repay the copy by which it transposes its left side.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None, margin: int = 1) -> bool:
    return (
        _ONEDNN
        and x.numel() * weight.shape[-1] >= margin * SMALLEST
        and x.ndim > 1
        and all(t is None or (t.is_cpu and t.dtype == torch.float32) for t in (x, weight, bias))
    )


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        flipped = weight.T if weight.T.is_contiguous() else weight.contiguous().T
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, flipped, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            linear(gradient, weight.T) if for_x else None,
            weight_gradient(x, gradient) if for_weight else None,
            _rows(gradient).sum(0) if for_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [..., in] @ weight [in, out] + bias [out]. Differentiable; float32 out under autocast too."""
    fits = (
        weight.ndim == 2
        and x.shape[-1] == weight.shape[0]
        and (bias is None or bias.shape == weight.shape[1:])
    )
    if fits and suits_onednn(x, weight, bias, PRODUCT_ALONE):
        return _Dense.apply(x, weight, bias)
    product = (x @ weight).to(weight.dtype)
    return product if bias is None else product + bias


def weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    """The sum over leading axes of x [..., in] outer gradient [..., out] -> [in, out]."""
    x, gradient = _rows(x), _rows(gradient)
    if x.shape[1] > gradient.shape[1]:  # both libraries are faster with the narrower side on the left
        return weight_gradient(gradient, x).T
    if _HAS_AVX512 and len(x) == len(gradient) and suits_onednn(x, gradient, margin=PRODUCT_ALONE):
        return _Dense.apply(x.T, gradient, None)
    return x.T @ gradient


def suits_mlp_kernel(x: Tensor, layers: Sequence[Layer]) -> bool:
    """Return whether `ops.mlp` can run `layers` on `x`, and whether there is enough work to repay its launch."""
    multiply_add_count = x.shape[:-1].numel() * sum(weight.numel() for weight, _ in layers)
    return (
        multiply_add_count >= SMALLEST
        and all(len(weight) == 1 and runs_numba("auto", weight) for weight, _ in layers)
        and runs_numba("auto", x)
    )


def flatten_layers(layers: Sequence[Layer], tanh_count: int) -> tuple[Tensor, Any]:
    """Return the parameters and the architecture that the functions of `ops.mlp` take."""
    from lfads_suite.ops.mlp import Architecture

    parameters = torch.cat([tensor.flatten() for layer in layers for tensor in layer])
    widths = layers[0][0].shape[1], *(weight.shape[2] for weight, _ in layers)
    return parameters, Architecture(widths, tanh_count)


def apply_layers(x: Tensor, layers: Sequence[Layer], tanh_count: int) -> Tensor:
    """Return x [trial, time, in] after `layers`, of which the first `tanh_count` end in tanh."""
    is_one_bin = x.shape[:2] == (1, 1)  # a stream's step, where the number of operations sets the time
    if not is_one_bin and suits_mlp_kernel(x, layers):
        from lfads_suite.ops.mlp import FusedMlp

        rows = FusedMlp.apply(x.flatten(0, 1).contiguous(), *flatten_layers(layers, tanh_count))
        return rows.unflatten(0, x.shape[:2])
    for index, (weight, bias) in enumerate(layers):
        x = (
            torch.baddbmm(bias, x, weight).float()
            if is_one_bin
            else linear(x, weight.squeeze(0), bias.squeeze(0))
        )
        x = x.tanh() if index < tanh_count else x
    return x
