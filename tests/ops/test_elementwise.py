import pytest
import torch
from support.gru_cases import threads

from lfads_suite.ops import gru, losses


@pytest.mark.parametrize("shape", [(2, 3, 5), (7, 101, 53)])
def test_poisson_kernel_matches_the_distribution(shape):
    torch.manual_seed(0)
    signal, weights = (3 * torch.randn(shape)).requires_grad_(), torch.randn(shape)
    counts = torch.poisson(torch.ones(shape))
    with threads(3):
        actual = losses.PoissonKernel.apply(signal, counts)
    expected = torch.distributions.Poisson(signal.double().exp()).log_prob(counts) + (counts + 1).lgamma()
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=1e-5)
    gradients = [torch.autograd.grad((each * weights).sum(), signal) for each in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("lag", [0, 1, 3, 5, 9])
def test_masked_shift_matches_autograd(lag):
    torch.manual_seed(0)
    states, mask, weights = torch.randn(3, 5, 2, 4, requires_grad=True), *torch.randn(2, 3, 5, 8)
    results = gru.shift_directions(states, lag, mask), gru.shift_directions(states, lag, None) * mask
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each, states, weights) for each in results))
