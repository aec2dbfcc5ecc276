import pytest
import torch
from support.gru_cases import poisoned_memory, threads

from lfads_suite.ops import dense
from lfads_suite.ops.dense import linear, weight_gradient

SIZES = [(1, 1, 1), (7, 3, 17), (50, 145, 33), (401, 137, 130), (263, 300, 81)]


@pytest.fixture(autouse=True)
def onednn_at_every_size(monkeypatch):
    monkeypatch.setattr(dense, "SMALLEST", 1 / dense.PRODUCT_ALONE)


def sparse(*shape, density):
    return torch.randn(shape) * (torch.rand(shape) < density)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= 3e-6 * expected.abs().max().clamp(min=1)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("density", [0, 0.1, 1])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SIZES)
def test_linear_and_its_gradients(rows, inputs, outputs, density, count):
    torch.manual_seed(0)
    x, weight, bias = (
        sparse(2, rows, inputs, density=density),
        torch.randn(inputs, outputs),
        torch.randn(outputs),
    )
    x[0, 0] = 1
    upstream = torch.randn(2, rows, outputs)

    def results(function, dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (x, weight, bias)]
        out = function(*leaves)
        return out, *torch.autograd.grad(out, leaves, upstream.to(dtype))

    with threads(count), poisoned_memory():
        actual = results(linear, torch.float32)
    for pair in zip(actual, results(lambda x, w, b: x @ w + b, torch.float64), strict=True):
        assert_close(*pair)


def test_any_strides():
    torch.manual_seed(0)
    x, weight = sparse(90, 2, 60, density=0.2)[:, 1, ::2], torch.randn(45, 30).T
    bias, gradient = torch.randn(90)[::2], torch.randn(45, 90).T
    assert_close(linear(x, weight, bias), x.double() @ weight.double() + bias)
    assert_close(linear(gradient, weight.T), gradient.double() @ weight.T.double())
    assert_close(weight_gradient(x, gradient), x.T.double() @ gradient.double())
    assert_close(weight_gradient(x, torch.ones(()).expand(90, 40)), x.sum(0)[:, None].expand(-1, 40))


@pytest.mark.parametrize("trained", range(3))
def test_frozen_arguments(trained):
    torch.manual_seed(0)
    arguments = torch.randn(5, 4), torch.randn(4, 3), torch.randn(3)
    x, weight, bias = arguments
    leaf = arguments[trained].requires_grad_()
    outputs = linear(*arguments), x @ weight + bias
    assert_close(*(torch.autograd.grad(out.square().sum(), leaf)[0] for out in outputs))


def test_second_derivatives():
    torch.manual_seed(0)
    x, weight = torch.randn(5, 4, requires_grad=True), torch.randn(4, 3, requires_grad=True)

    def curvature(function):
        first = torch.autograd.grad(function(x, weight).tanh().sum(), (x, weight), create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), weight)[0]

    assert_close(curvature(linear), curvature(torch.matmul))


def test_float32_comes_out_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert linear(torch.ones(5, 3), torch.ones(3, 4), torch.ones(4)).dtype == torch.float32


def test_what_onednn_cannot_take():
    assert linear(torch.ones(2, 3).double(), torch.ones(3, 4).double()).dtype == torch.float64
    assert torch.equal(linear(torch.ones(2, 0), torch.ones(0, 4), torch.ones(4)), torch.ones(2, 4))
    assert torch.equal(weight_gradient(torch.ones(2, 5, 0), torch.ones(2, 5, 4)), torch.ones(0, 4))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear(torch.ones(2, 3), torch.ones(4, 4))
