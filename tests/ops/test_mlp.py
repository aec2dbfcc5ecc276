from itertools import pairwise

import pytest
import torch
from support.gru_cases import poisoned_memory, threads

from lfads_suite.ops import dense, losses, mlp

WIDTHS = [(1, 1), (5, 3), (16, 32, 32, 30), (7, 33, 9, 137)]


def draw_layers(widths):
    torch.manual_seed(0)
    return [
        (
            torch.randn(1, depth, width).div_(depth**0.5).requires_grad_(),
            torch.randn(1, width, requires_grad=True),
        )
        for depth, width in pairwise(widths)
    ]


def apply_in_float64(x, layers, tanh_count):
    for index, (weight, bias) in enumerate(layers):
        x = x.double() @ weight[0].double() + bias[0]
        x = x.tanh() if index < tanh_count else x
    return x


def assert_same_values_and_gradients(actual, expected, x, layers):
    leaves, upstream = [x, *(tensor for layer in layers for tensor in layer)], torch.randn(actual.shape)
    results = [(out, *torch.autograd.grad((out * upstream).sum(), leaves)) for out in (actual, expected)]
    for first, second in zip(*results, strict=True):
        assert (first - second).abs().max() <= 1e-5 * second.abs().max().clamp(min=1)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("ends_in_tanh", [False, True])
@pytest.mark.parametrize("shape", [(1, 2), (3, 71)])
@pytest.mark.parametrize("widths", WIDTHS)
def test_the_kernel_matches_float64(widths, shape, ends_in_tanh, thread_count, monkeypatch):
    monkeypatch.setattr(dense, "SMALLEST", 1)
    layers, tanh_count = draw_layers(widths), len(widths) - 2 + ends_in_tanh
    x = torch.randn(*shape, widths[0], requires_grad=True)
    assert dense.suits_mlp_kernel(x, layers)
    with threads(thread_count), poisoned_memory():
        actual = dense.apply_layers(x, layers, tanh_count)
        assert_same_values_and_gradients(actual, apply_in_float64(x, layers, tanh_count), x, layers)


@pytest.mark.parametrize("is_squared_error", [False, True])
@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize("bin_count", [2, 61])
@pytest.mark.parametrize("widths", WIDTHS)
def test_the_fused_loss_matches_float64(widths, bin_count, has_gaps, is_squared_error):
    layers, shape = draw_layers(widths), (2, bin_count, widths[-1])
    x = torch.randn(2, 3 + has_gaps, bin_count, widths[0], requires_grad=True)
    targets, scales = torch.poisson(torch.ones(shape)), torch.rand(x.shape[1])
    observed, hidden = torch.rand(2, *shape) if has_gaps else (torch.ones(1, 1, 1), None)
    weights = losses.Weights(observed, torch.ones(3, min(3, bin_count)).triu()[..., None], hidden)
    with threads(3), poisoned_memory():
        network = dense.flatten_layers(layers, len(layers) - 1)
        total, sums = mlp.FusedMlpLoss.apply(x, *network, targets, weights, scales, is_squared_error)
    signal, targets = apply_in_float64(x, layers, len(layers) - 1), targets[:, None]
    entries = (signal - targets).square() / 2 if is_squared_error else signal.exp() - targets * signal
    expected = (entries * weights.apply_(torch.ones(entries.shape))).sum(2)
    torch.testing.assert_close(sums.double(), expected, rtol=1e-4, atol=1e-4)
    assert_same_values_and_gradients(total, expected.sum((0, 2)) @ scales.double(), x, layers)


def test_a_wrong_width_never_reaches_the_kernel():
    with pytest.raises(ValueError, match="An MLP of widths"):
        mlp.FusedMlp.apply(torch.ones(4, 6), *dense.flatten_layers(draw_layers((5, 3)), 0))
