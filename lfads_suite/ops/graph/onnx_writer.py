"""A `Graph` as ONNX nodes in float64, with standard operators only. It needs the `onnx` extra."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from lfads_suite.ops.graph.nodes import Graph, Node, is_float32_exact

OPSET = 18
COMPARISONS = {"eq": "Equal", "le": "LessOrEqual", "lt": "Less"}
ONNX_NAMES = {
    "maximum": "Max",
    "minimum": "Min",
    "sum": "ReduceSum",
    "amax": "ReduceMax",
}  # or else capitalised


class OnnxWriter:
    """Collects the nodes of one ONNX graph. A value is a name, which starts with `prefix` unless it is given."""

    def __init__(self, prefix: str = "value"):
        self._prefix = prefix
        self._nodes: list[onnx.NodeProto] = []

    def add(self, operator: str, *arguments: Any, output: str | None = None, **attributes: Any) -> str:
        """Add a node and return its result. An argument that is not a name becomes a constant."""
        names = [each if isinstance(each, str) else self.add_constant(each) for each in arguments]
        output = output or f"{self._prefix}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def add_constant(self, values: Any) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(values)))

    def add_graph(self, graph: Graph, inputs: Sequence[str]) -> list[str]:
        """Add the nodes of `graph` for its flat float64 `inputs`, and return its outputs."""
        names = dict(zip(graph.inputs, inputs, strict=True))
        for index, node in graph.nodes.items():
            if node.operator != "input":
                names[index] = self._add_node(node, [names[argument] for argument in node.arguments])
        return [names[index] for index in graph.outputs]

    def cast(self, value: str, to: int = TensorProto.DOUBLE) -> str:
        return self.add("Cast", value, to=to)

    def make_graph(
        self, name: str, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
    ) -> onnx.GraphProto:
        return helper.make_graph(self._nodes, name, inputs, outputs)

    def _add_node(self, node: Node, arguments: list[str]) -> str:
        operator, shape, add = node.operator, node.shape, self.add
        onnx_name = ONNX_NAMES.get(operator, operator.capitalize())
        match operator:
            case "constant" if is_float32_exact(node.data):
                return self.cast(self.add_constant(node.data.astype(np.float32)))
            case "constant":
                return self.add_constant(node.data)
            case "gather":
                source = add("Concat", *arguments, axis=0) if len(arguments) > 1 else arguments[0]
                return add("Gather", source, node.data.astype(np.int32))
            case "sum" | "amax":
                return add(onnx_name, add("Reshape", arguments[0], shape), [1], keepdims=0)
            case "matmul":
                batch, rows, depth, columns = shape
                left = add("Reshape", arguments[0], [batch, rows, depth])
                return add(
                    "Reshape",
                    add("MatMul", left, add("Reshape", arguments[1], [batch, depth, columns])),
                    [-1],
                )
            case "solve":
                return self._add_solve(arguments, *shape)
            case "eq" | "le" | "lt":
                return self.cast(add(COMPARISONS[operator], *arguments))
            case "where":
                return add("Where", self.cast(arguments[0], TensorProto.BOOL), *arguments[1:])
            case "erf":  # runtimes implement it for float32 only
                return self.cast(add("Erf", self.cast(arguments[0], TensorProto.FLOAT)))
        return add(onnx_name, *arguments)

    def _add_solve(self, arguments: list[str], size: int, column_count: int) -> str:
        """Add `solve_submatrix` as a loop of Gauss-Jordan elimination, with one iteration a selected row."""
        add, (matrix, right, mask) = self.add, arguments
        system = add("Concat", add("Reshape", matrix, [size, -1]), add("Reshape", right, [size, -1]), axis=1)
        mask = add("Reshape", mask, [size, 1])
        row_count = self.cast(add("ReduceSum", mask, keepdims=0), TensorProto.INT64)
        name = f"{self._prefix}_loop_{len(self._nodes)}"
        body = _make_elimination_step(name, size, size + column_count)
        results = [f"{name}_solved", f"{name}_unused"]
        self._nodes.append(helper.make_node("Loop", [row_count, "", system, mask], results, body=body))
        solution = add("Slice", results[0], [size], [size + column_count], [1])
        return add("Reshape", add("Where", self.cast(mask, TensorProto.BOOL), solution, 0.0), [-1])


def _make_elimination_step(prefix: str, size: int, width: int) -> onnx.GraphProto:
    """Return the body of a loop that eliminates the first `remaining` column of `system`, with partial pivoting."""
    writer = OnnxWriter(prefix)
    add, rows = writer.add, np.arange(size)[:, None]
    names = [f"{prefix}_{name}" for name in ("iteration", "condition", "system", "remaining")]
    _, condition, system, remaining = names
    target = add("Reshape", add("ArgMax", remaining), [1])
    magnitudes = add("Mul", add("Abs", add("Gather", system, target, axis=1)), remaining)
    source = add("Reshape", add("ArgMax", magnitudes), [1])
    pivot_row, is_target = add("Gather", system, source), add("Equal", rows, target)
    pivot_row = add("Div", pivot_row, add("Gather", pivot_row, target, axis=1))
    system = add("Where", add("Equal", rows, source), add("Gather", system, target), system)
    system = add("Sub", system, add("Mul", add("Gather", system, target, axis=1), pivot_row))
    results = [
        add("Identity", condition),
        add("Where", is_target, pivot_row, system),
        add("Where", is_target, 0.0, remaining),
    ]
    types = [TensorProto.INT64, TensorProto.BOOL, TensorProto.DOUBLE, TensorProto.DOUBLE]
    shapes = [[], [], [size, width], [size, 1]]
    inputs = list(map(helper.make_tensor_value_info, names, types, shapes))
    return writer.make_graph(
        prefix, inputs, list(map(helper.make_tensor_value_info, results, types[1:], shapes[1:]))
    )
