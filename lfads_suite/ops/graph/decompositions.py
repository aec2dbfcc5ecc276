"""Torch's operators in terms of simpler ones, by their ATen names. The parameters follow the ATen schemas."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lfads_suite.ops.linalg import solve_submatrix


def _clamp(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    for limit, select in ((min, torch.maximum), (max, torch.minimum)):
        x = x if limit is None else select(x, torch.as_tensor(limit, dtype=torch.float64))
    return x


def _replace_nonfinite(
    x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    limits = torch.finfo(x.dtype)
    x = x.where(x != math.inf, limits.max if posinf is None else posinf)
    return x.where(x != -math.inf, limits.min if neginf is None else neginf).where(x == x, nan or 0.0)


def _compute_mean(x: Tensor, dim: list[int] | None = None, keepdim: bool = False) -> Tensor:
    total = x.sum(dim, keepdim)
    return total * (total.numel() / x.numel())


def _compute_norm(x: Tensor, ord: float = 2, dim: list[int] | None = None, keepdim: bool = False) -> Tensor:
    if not 0 < ord < math.inf:
        raise NotImplementedError(f"a norm with ord={ord}")
    return x.abs().pow(ord).sum(dim, keepdim).pow(1 / ord)


def _apply_softmax(x: Tensor, dim: int, _: Any = None) -> Tensor:
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


def _apply_gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return x / 2 * (1 + (x / math.sqrt(2)).erf())
    return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


def _apply_layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    axes = list(range(-len(shape), 0))
    x = x - x.mean(axes, keepdim=True)
    x = x / (x.square().mean(axes, keepdim=True) + eps).sqrt()
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _apply_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    return (scores if attn_mask is None else scores + attn_mask).softmax(-1) @ value


def _run_lstm_layer(series: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`series` is [time, trial, in]. Without biases, oneDNN receives placeholders for them."""
    *weights, hidden, cell, is_reversed = arguments[:7]
    if is_reversed or not arguments[11]:
        raise NotImplementedError("an LSTM that is bidirectional or has no bias")
    outputs, hidden, cell = [], hidden.flatten(0, -2), cell.flatten(0, -2)
    for x in series:
        hidden, cell = torch.lstm_cell(x, (hidden, cell), *weights)
        outputs.append(hidden)
    return torch.stack(outputs), hidden, cell


def _solve_systems(matrix: Tensor, right: Tensor, left: bool = True, check_errors: bool = False) -> Tensor:
    if not left:
        return _solve_systems(matrix.mT, right.mT).mT
    width = matrix.shape[-1]
    right = right[..., None] if right.ndim == 1 or right.shape == matrix.shape[:-1] else right
    batch_shape = torch.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    matrix, right = (x.expand(*batch_shape, -1, -1).reshape(-1, *x.shape[-2:]) for x in (matrix, right))
    mask = torch.ones(width, dtype=torch.bool)
    return torch.stack([solve_submatrix(*pair, mask) for pair in zip(matrix, right, strict=True)])


def _scale(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _add_product(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = _scale(left @ right, alpha)
    return product + _scale(bias, beta) if beta else product


# A result needs the elements of the operator's result in the same order, but neither its shape nor its dtype.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "neg": lambda x: x * -1,
    "rsub": lambda x, y, alpha=1: x * -alpha + y,
    "reciprocal": lambda x: torch.ones(()) / x,
    "rsqrt": lambda x: torch.ones(()) / x.sqrt(),
    "exp2": lambda x: (x * math.log(2)).exp(),
    "expm1": lambda x: x.exp() - 1,
    "log1p": lambda x: (x + 1).log(),
    "addcmul": lambda x, y, z, value=1: x + _scale(y * z, value),
    "addcdiv": lambda x, y, z, value=1: x + _scale(y / z, value),
    "lerp": lambda x, y, weight: x + (y - x) * weight,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "hardtanh": lambda x, min=-1, max=1: _clamp(x, min, max),
    "relu": lambda x: _clamp(x, 0),
    "leaky_relu": lambda x, slope=0.01: x.where(x > 0, x * slope),
    "silu": lambda x: x * x.sigmoid(),
    "gelu": _apply_gelu,
    "softplus": lambda x, beta=1, threshold=20: x.where(
        x * beta > threshold, (x * beta).exp().log1p() / beta
    ),
    "sign": lambda x: (x > 0).double() - (x < 0).double(),
    "gt": lambda x, y: torch.lt(torch.as_tensor(y, dtype=torch.float64), x),
    "ge": lambda x, y: torch.le(torch.as_tensor(y, dtype=torch.float64), x),
    "ne": lambda x, y: (x == y) == 0,
    "isnan": lambda x: x != x,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda x, y: x.bool() & y.bool(),
    "logical_or": lambda x, y: x.bool() | y.bool(),
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    "nan_to_num": _replace_nonfinite,
    "tril": lambda x, diagonal=0: x.where(torch.ones(x.shape[-2:], dtype=torch.bool).tril(diagonal), 0),
    "amin": lambda x, dim=(), keepdim=False: -(-x).amax(dim),
    "any": lambda x, dim=(), keepdim=False: x.bool().amax(dim),
    "all": lambda x, dim=(), keepdim=False: ~(x == 0).amax(dim),
    "mean": _compute_mean,
    "linalg_vector_norm": _compute_norm,
    "_softmax": _apply_softmax,
    "_safe_softmax": lambda x, dim: _apply_softmax(x, dim).nan_to_num(),
    "native_layer_norm": _apply_layer_norm,
    "_scaled_dot_product_flash_attention_for_cpu": _apply_attention,
    "mkldnn_rnn_layer": _run_lstm_layer,
    "mm": lambda x, y: x[None].bmm(y[None]),
    "mv": lambda x, y: x.mm(y[:, None]),
    "dot": lambda x, y: (x * y).sum(),
    "addmm": _add_product,
    "addmv": _add_product,
    "baddbmm": _add_product,
    "_linalg_solve_ex": _solve_systems,
    "linalg_inv_ex": lambda x, check_errors=False: _solve_systems(
        x, torch.eye(x.shape[-1], dtype=x.dtype).expand_as(x)
    ),
}
