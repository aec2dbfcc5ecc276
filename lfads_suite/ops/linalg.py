"""A linear solve with fixed shapes whose cost depends on a mask. It is one operator to torch, and so to a trace."""

import torch
from torch import Tensor

torch.library.define("lfads_suite::solve_submatrix", "(Tensor matrix, Tensor right, Tensor mask) -> Tensor")


@torch.library.impl("lfads_suite::solve_submatrix", "default")
def _solve_submatrix(matrix: Tensor, right: Tensor, mask: Tensor) -> Tensor:
    rows = mask.nonzero()[:, 0]
    solution = torch.linalg.solve_ex(matrix[rows[:, None], rows], right[rows]).result
    return right.new_zeros(right.shape).index_copy_(0, rows, solution)


def solve_submatrix(matrix: Tensor, right: Tensor, mask: Tensor) -> Tensor:
    """Solve the rows and columns of `matrix` [n, n] that the bool `mask` [n] selects. Not differentiable.

    Returns [n, k]: the solution for the selected rows of `right` [n, k], and zero in the other rows.
    """
    return torch.ops.lfads_suite.solve_submatrix(matrix, right, mask)
