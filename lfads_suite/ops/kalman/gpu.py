"""A Triton kernel that inverts one small matrix a program: a single launch, which a CUDA graph can hold."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _sweep(matrices, inverses, log_dets, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    number = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    rows, columns = lanes[:, None], lanes[None, :]
    inside = (rows < WIDTH) & (columns < WIDTH)
    where = number * WIDTH * WIDTH + rows * WIDTH + columns
    matrix = tl.load(matrices + where, mask=inside, other=0.0)
    pivots = tl.full((BLOCK,), 1.0, matrix.dtype)
    # Sweeping every pivot of a symmetric matrix leaves minus its inverse.
    for k in range(WIDTH):
        row = tl.sum(tl.where(rows == k, matrix, 0.0), 0)
        pivot = tl.sum(tl.where(lanes == k, row, 0.0), 0)
        pivots = tl.where(lanes == k, pivot, pivots)
        row = tl.where(lanes == k, -1.0, row)
        submatrix = tl.where((rows == k) | (columns == k), 0.0, matrix)
        matrix = submatrix - row[:, None] * row[None, :] * (1.0 / pivot)
    tl.store(inverses + where, -matrix, mask=inside)
    tl.store(log_dets + number, tl.sum(tl.log(pivots), 0))


def invert(matrices: Tensor) -> tuple[Tensor, Tensor]:
    matrices = matrices.contiguous()
    inverses, log_dets = torch.empty_like(matrices), matrices.new_empty(matrices.shape[:-2])
    width = matrices.shape[-1]
    block = max(2, triton.next_power_of_2(width))
    if log_dets.numel():
        with torch.cuda.device_of(matrices):
            _sweep[(log_dets.numel(),)](
                matrices, inverses, log_dets, width, block, num_warps=1 if block <= 32 else 8
            )
    return inverses, log_dets
