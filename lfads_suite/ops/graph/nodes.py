"""The graph. Every value is a flat float64 vector, in which a boolean is 0 or 1 and a matrix is row-major.

| Operator | Arguments | `shape` |
|---|---|---|
| input | None | |
| constant | None; `data` is its value | |
| gather | Any number; `data` indexes their concatenation | |
| An element of `POINTWISE` | One to three, of the result's size | |
| sum, amax | [row, column] | (row, column) |
| matmul | [batch, row, depth] and [batch, depth, column] | (batch, row, depth, column) |
| solve | The three of `ops.linalg.solve_submatrix` | (row, column) |
"""

from typing import NamedTuple

import numpy as np

UNARY = ("abs", "erf", "exp", "floor", "log", "round", "sigmoid", "sqrt", "tanh")
POINTWISE = (*UNARY, "add", "sub", "mul", "div", "pow", "maximum", "minimum", "eq", "le", "lt", "where")


class Node(NamedTuple):
    operator: str
    size: int
    arguments: tuple[int, ...] = ()  # indices of earlier nodes
    shape: tuple[int, ...] = ()
    data: np.ndarray = np.empty(0)


class Graph(NamedTuple):
    nodes: dict[int, Node]  # by index, in the order of evaluation; all but inputs contribute to an output
    inputs: list[int]
    outputs: list[int]


def is_float32_exact(values: np.ndarray) -> bool:
    """Return whether float32 represents all of `values` exactly."""
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(np.float32), values, equal_nan=True)
