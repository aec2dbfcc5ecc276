"""Traced graphs equal torch on new arguments, in the interpreter and in ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from torch.nn import functional

from lfads_suite.ops.graph import TracingError, trace_function
from lfads_suite.ops.graph.interpreter import Interpreter
from lfads_suite.ops.graph.onnx_writer import OPSET, OnnxWriter
from lfads_suite.ops.linalg import solve_submatrix

WEIGHT = torch.randn(6, 6, generator=torch.Generator().manual_seed(0)).double()


def write_through_views(x):
    buffer, y = torch.ones(8, 6, dtype=x.dtype), x.clone()
    row = buffer[1]
    buffer[1:7] += x
    y[:, 0], y[2] = 0, y[3] * 2
    y[[4, 1]] = x[:2]
    y.T[1].mul_(3).clamp_(max=1)
    torch.add(y, 1, alpha=2, out=y)
    return [row, buffer, y]


def apply_activations(x):
    names = "relu", "gelu", "silu", "softplus", "leaky_relu", "hardtanh", "tanh", "sigmoid"
    return [
        *(getattr(functional, name)(10 * x) for name in names),
        functional.gelu(x, approximate="tanh"),
        functional.layer_norm(x, [6], WEIGHT[0], WEIGHT[1]),
        functional.scaled_dot_product_attention(*[x[None, None]] * 3, WEIGHT),
        x.softmax(0),
        torch.gru_cell(x[:1], x[1:2, :2], WEIGHT, WEIGHT[:, :2], WEIGHT[0], WEIGHT[1]),
    ]


FUNCTIONS = {
    "writes": write_through_views,
    "activations": apply_activations,
    "rearranging": lambda x: [
        torch.cat([x.T.flip(0), WEIGHT])[[7, 0, 0], ::2],
        functional.pad(x, (1, -2), value=0.1),
        *(x.roll(1, 0), x.repeat(2, 1), x[0].diag(), x.tril(-1), x.diagonal(), x),
    ],
    "pointwise": lambda x: [
        *(2 - x, -x, x**2, 2**x, x.abs() ** 1.5, x.abs().rsqrt(), x.exp2(), x.expm1(), x.abs().log1p()),
        *((3 * x).round(), (3 * x).long(), x.lerp(WEIGHT, 0.2), x.addcdiv(x.T, WEIGHT, value=2), x.sign()),
    ],
    "logic": lambda x: [
        *((x > 0) & ~(x.T >= 0.1) | (x <= -1), (x > 1).any(0), (x > -1).all(1), (x > 0) + (x > 1)),
        *(x.log().isnan(), x.log().nan_to_num(3), x.log().clamp(-1, 0), x.masked_fill(x < 0, 2)),
    ],
    "reductions": lambda x: [
        x.sum(),
        x.mean(0),
        x.amax(1),
        x.amin(),
        x.norm(dim=1),
        x.view(2, 3, 6).sum((0, 2)),
    ],
    "products": lambda x: [
        *(
            x @ WEIGHT,
            WEIGHT / 3 @ x[0],
            x[0] @ x[1],
            x.relu() @ (WEIGHT / 3),
            x.view(2, 3, 6) @ x.view(2, 6, 3),
        ),
        torch.addmm(x[0], x, x, beta=2, alpha=3),
    ],
    "solves": lambda x: [
        torch.linalg.solve(x * (1 - torch.eye(6)), WEIGHT),  # a zero diagonal requires pivoting
        torch.linalg.solve(x, x[:2] + 1, left=False),
        torch.linalg.inv(x.view(4, 3, 3)),
        *(solve_submatrix(x, WEIGHT[:, :2], x[0] > threshold) for threshold in (0, 9)),
    ],
}


def run_interpreter(graph, x):
    interpreter = Interpreter(graph)
    interpreter.memory[interpreter.inputs[0]] = x
    interpreter.run()
    return [interpreter.memory[part] for part in interpreter.outputs]


def run_onnx_runtime(graph, x):
    writer = OnnxWriter()
    names = ["x", *(writer.add("Identity", name) for name in writer.add_graph(graph, ["x"]))]
    values = [helper.make_tensor_value_info(name, TensorProto.DOUBLE, [None]) for name in names]
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model_gen_version(
        writer.make_graph("test", values[:1], values[1:]), opset_imports=opsets
    )
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})


@pytest.mark.parametrize("run", [run_interpreter, run_onnx_runtime])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_graph_equals_its_function(name, run):
    example, *arguments = torch.from_numpy(np.random.default_rng(0).normal(size=(4, 6, 6)))
    graph = trace_function(FUNCTIONS[name], [example])
    for x in arguments:
        for index, (actual, expected) in enumerate(
            zip(run(graph, x.numpy().ravel()), FUNCTIONS[name](x), strict=True)
        ):
            np.testing.assert_allclose(
                actual, expected.double().flatten(), 1e-6, 1e-6, err_msg=f"result {index}"
            )


def test_constants_are_folded_and_unused_nodes_are_removed():
    graph = trace_function(lambda x: [(x.exp(), x + WEIGHT.cholesky_inverse().sin())[1]], [WEIGHT])
    assert [node.operator for node in graph.nodes.values()] == ["input", "constant", "add"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "branch"),
        (lambda x: WEIGHT[x[0].abs().clamp(max=5).long()], "index"),
        (lambda x: torch.from_numpy(x.numpy() + 1), "outside torch"),
        (lambda x: torch.tensor(x.tolist()), "outside torch"),
        (lambda x: x.sort().values, "sort"),
        (lambda x: x.div(2, rounding_mode="floor"), "rounding_mode"),
        (lambda x: torch.linalg.inv_ex(x).info, "secondary"),
    ],
)
def test_what_a_graph_cannot_represent_is_an_error(function, message):
    with pytest.raises(TracingError, match=message):
        trace_function(lambda x: [function(x)], [WEIGHT])
