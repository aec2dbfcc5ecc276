"""Evaluating a `Graph` in one call of a Numba kernel, which is compiled once for all graphs."""

import math

import numpy as np
import torch
from torch import Tensor

from lfads_suite.ops.graph.nodes import POINTWISE, Graph, is_float32_exact
from lfads_suite.ops.graph.tracing import TensorFunction, trace_function
from lfads_suite.ops.jit.cache import inner, jit

OPERATORS = (*POINTWISE, "gather", "sum", "amax", "matmul", "matmul_float32", "solve")
ABS, ERF, EXP, FLOOR, LOG, ROUND, SIGMOID, SQRT, TANH = range(9)
ADD, SUB, MUL, DIV, POW, MAXIMUM, MINIMUM, EQ, LE, LT, WHERE = range(9, 20)
GATHER, SUM, AMAX, MATMUL, MATMUL_FLOAT32, SOLVE = range(20, len(OPERATORS))
INSTRUCTION_WIDTH = 10  # the operator, the result's size and start, three argument starts, and the shape


class Interpreter:
    """Holds every value of `graph` in `memory`. `inputs` and `outputs` are their slices of it."""

    def __init__(self, graph: Graph):
        nodes, starts, instructions = graph.nodes, {}, []
        memory, indices, weights = _Pool(np.float64), _Pool(np.uint32), _Pool(np.float32)

        def locate(index: int) -> int:
            if index not in starts:  # a constant takes no memory until its first use
                node = nodes[index]
                starts[index] = memory.append(
                    node.data if node.operator == "constant" else np.zeros(node.size)
                )
            return starts[index]

        self.inputs = [slice(locate(index), locate(index) + nodes[index].size) for index in graph.inputs]
        for index, (operator, size, arguments, shape, data) in nodes.items():
            if operator in ("input", "constant"):
                continue
            last = nodes[arguments[-1]]
            if operator == "gather":
                sources = np.concatenate([locate(each) + np.arange(nodes[each].size) for each in arguments])[
                    data
                ]
                if len(arguments) == 1 and (np.diff(sources) == 1).all():
                    starts[index] = int(sources[0])
                    continue
                operands = [indices.append(sources)]
            elif operator == "matmul" and last.operator == "constant" and is_float32_exact(last.data):
                # Reading the weights takes most of a product's time.
                operator, operands = "matmul_float32", [locate(arguments[0]), weights.append(last.data)]
            else:
                operands = [locate(each) for each in arguments]
            if operator == "solve":
                shape = (*shape, memory.append(np.zeros(shape[0] * (1 + sum(shape)))))  # its workspace
            fields = [OPERATORS.index(operator), size, locate(index), *(*operands, 0, 0)[:3], *shape]
            instructions.append(fields + [0] * (INSTRUCTION_WIDTH - len(fields)))
        self.outputs = [slice(locate(index), locate(index) + nodes[index].size) for index in graph.outputs]
        self.memory = memory.concatenate()
        program = np.array(instructions, np.int64).reshape(-1, INSTRUCTION_WIDTH)
        self._constants = program, indices.concatenate(), weights.concatenate()

    def run(self) -> None:
        """Compute the outputs from the inputs. An output may share its memory with an input."""
        _run_program(self.memory, *self._constants)


class InterpretedFunction:
    """Replaces the pure `function`, which is traced at the first call. Later arguments must have the same shapes."""

    def __init__(self, function: TensorFunction):
        self._function = function
        self._interpreter: Interpreter | None = None
        self._templates: list[np.ndarray] = []

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        if self._interpreter is None:
            self._interpreter = Interpreter(trace_function(self._function, arguments))
            self._templates = [result.numpy() for result in self._function(*arguments)]
        memory = self._interpreter.memory
        for part, argument in zip(self._interpreter.inputs, arguments, strict=True):
            memory[part] = argument.numpy().ravel()
        self._interpreter.run()
        results = zip(self._interpreter.outputs, self._templates, strict=True)
        return [
            torch.from_numpy(memory[part].astype(like.dtype).reshape(like.shape)) for part, like in results
        ]


class _Pool:
    def __init__(self, dtype: type):
        self._parts: list[np.ndarray] = [np.empty(0, dtype)]
        self._size = 0

    def append(self, values: np.ndarray) -> int:
        """Return the start of `values` in the concatenation."""
        self._parts.append(values.astype(self._parts[0].dtype))
        self._size += len(values)
        return self._size - len(values)

    def concatenate(self) -> np.ndarray:
        return np.concatenate(self._parts)


@jit(_nrt=False)
def _run_program(memory: np.ndarray, program: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> None:
    for row in range(len(program)):
        instruction = program[row]
        operator, size, shape = instruction[0], instruction[1], instruction[6:]
        out = memory[instruction[2] : instruction[2] + size]
        x, y, z = memory[instruction[3] :], memory[instruction[4] :], memory[instruction[5] :]
        if operator <= TANH:
            _apply_unary(operator, out, x)
        elif operator <= WHERE:
            _apply_binary(operator, out, x, y, z)
        elif operator == GATHER:
            sources = indices[instruction[3] :]
            for i in range(size):
                out[i] = memory[sources[i]]
        elif operator <= AMAX:
            for i in range(size):
                values = x[i * shape[1] :]
                total = values[0]
                for j in range(1, shape[1]):
                    total = total + values[j] if operator == SUM else np.maximum(total, values[j])
                out[i] = total
        elif operator == MATMUL:
            _multiply_matrices(out, x, y, shape)
        elif operator == MATMUL_FLOAT32:
            _multiply_matrices(out, x, weights[instruction[4] :], shape)
        else:
            _solve_submatrix(out, x, y, z, shape[0], shape[1], memory[shape[2] :])


@inner
def _apply_unary(operator: int, out: np.ndarray, x: np.ndarray) -> None:
    for i in range(len(out)):
        value = x[i]
        if operator == TANH:  # the C library's tanh takes several times as long as its exp
            out[i] = 1 - 2 / (1 + math.exp(2 * value)) if abs(value) > 1e-5 else value
        elif operator == SIGMOID:
            out[i] = 1 / (1 + math.exp(-value))
        elif operator == ABS:
            out[i] = abs(value)
        elif operator == SQRT:
            out[i] = np.sqrt(value)
        elif operator == EXP:
            out[i] = math.exp(value)
        elif operator == LOG:
            out[i] = np.log(value)
        elif operator == ERF:
            out[i] = math.erf(value)
        else:
            out[i] = np.floor(value) if operator == FLOOR else np.rint(value)


@inner
def _apply_binary(operator: int, out: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> None:
    """Each operator has its own loop, so that the compiler vectorises it."""
    elements = range(len(out))
    if operator == ADD:
        for i in elements:
            out[i] = x[i] + y[i]
    elif operator == SUB:
        for i in elements:
            out[i] = x[i] - y[i]
    elif operator == MUL:
        for i in elements:
            out[i] = x[i] * y[i]
    elif operator == DIV:
        for i in elements:
            out[i] = x[i] / y[i]
    elif operator == WHERE:
        for i in elements:
            out[i] = y[i] if x[i] else z[i]
    elif operator == POW:
        for i in elements:
            out[i] = x[i] ** y[i]
    elif operator <= MINIMUM:
        for i in elements:
            out[i] = np.maximum(x[i], y[i]) if operator == MAXIMUM else np.minimum(x[i], y[i])
    else:
        for i in elements:
            out[i] = ((operator != LT) & (x[i] == y[i])) | ((operator != EQ) & (x[i] < y[i]))


@inner
def _multiply_matrices(out: np.ndarray, left: np.ndarray, right: np.ndarray, shape: np.ndarray) -> None:
    """Four rows of `right` are added at a time. They are skipped if their factors in `left` are zero."""
    row_count, depth, width = shape[1], shape[2], shape[3]
    for row in range(shape[0] * row_count):
        total, factors, matrix = (
            out[row * width :],
            left[row * depth :],
            right[row // row_count * depth * width :],
        )
        if width == 1:
            product = 0.0
            for k in range(depth):
                product += factors[k] * matrix[k]
            total[0] = product
            continue
        for j in range(width):
            total[j] = 0
        for k in range(0, depth - 3, 4):
            a, b, c, d = factors[k], factors[k + 1], factors[k + 2], factors[k + 3]
            if a != 0 or b != 0 or c != 0 or d != 0:
                first = matrix[k * width :]
                second, third, fourth = first[width:], first[2 * width :], first[3 * width :]
                for j in range(width):
                    total[j] += (a * first[j] + b * second[j]) + (c * third[j] + d * fourth[j])
        for k in range(depth - depth % 4, depth):
            _add_scaled(total, matrix[k * width :], factors[k], width)


@inner
def _add_scaled(total: np.ndarray, values: np.ndarray, factor: float, size: int) -> None:
    for j in range(size):
        total[j] += factor * values[j]


@inner
def _solve_submatrix(
    out: np.ndarray,
    matrix: np.ndarray,
    right: np.ndarray,
    mask: np.ndarray,
    row_count: int,
    column_count: int,
    workspace: np.ndarray,
) -> None:
    """Gaussian elimination with partial pivoting, on a copy of the selected rows and columns."""
    selected, system, size = workspace, workspace[row_count:], 0
    for i in range(row_count):
        if mask[i]:
            selected[size] = i
            size += 1
    width = size + column_count
    for i in range(size):
        for j in range(size):
            system[i * width + j] = matrix[int(selected[i] * row_count + selected[j])]
        for j in range(column_count):
            system[i * width + size + j] = right[int(selected[i]) * column_count + j]
    for k in range(size):
        best = k
        for i in range(k + 1, size):
            best = i if abs(system[i * width + k]) > abs(system[best * width + k]) else best
        pivot_row, best_row = system[k * width + k :], system[best * width + k :]
        scale = 1 / best_row[0]
        for j in range(width - k):
            best_row[j], pivot_row[j] = pivot_row[j], best_row[j] * scale
        for i in range(k + 1, size):
            _add_scaled(system[i * width + k :], pivot_row, -system[i * width + k], width - k)
    for j in range(len(out)):
        out[j] = 0
    for k in range(size - 1, -1, -1):
        solution = system[k * width + size :]
        _add_scaled(out[int(selected[k]) * column_count :], solution, 1.0, column_count)
        for i in range(k):
            _add_scaled(system[i * width + size :], solution, -system[i * width + k], column_count)
