import pytest
import torch
from support.gru_cases import poisoned_memory, threads

from lfads_suite.ops.masks import dropout_mask, keep_mask


@pytest.mark.parametrize("rate", [0.001, 0.05, 0.3, 0.9])
def test_drops_independently_at_the_rate(rate):
    torch.manual_seed(0)
    first, second = (keep_mask((1001, 999), torch.tensor(rate)).flatten().double() for _ in range(2))
    noise = first.numel() ** -0.5
    assert set(first.unique().tolist()) == {0.0, 1.0}
    assert abs(1 - first.mean() - rate) < 5 * noise * (rate * (1 - rate)) ** 0.5
    others = [second, *(first.roll(lag) for lag in (1, 2, 3, 4, 16, 999))]
    assert torch.corrcoef(torch.stack([first, *others]))[0, 1:].abs().max() < 5 * noise


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (3, 5, 7), (3, 5, 701)])
def test_extreme_rates_are_exact(shape):
    with poisoned_memory():
        assert torch.equal(keep_mask(shape, torch.tensor(0.0)), torch.ones(shape))
        assert torch.equal(keep_mask(shape, torch.tensor(1.0)), torch.zeros(shape))


def test_follows_the_seed_on_any_number_of_threads():
    def draw(seed, count):
        torch.manual_seed(seed)
        with threads(count):
            return keep_mask((301, 499), torch.tensor(0.25))

    assert torch.equal(draw(1, 1), draw(1, 3))
    assert not torch.equal(draw(1, 1), draw(2, 1))


def test_dropout_has_a_mean_of_one_and_is_independent_within_a_trial_and_within_an_entry():
    torch.manual_seed(0)
    masks = torch.stack([dropout_mask((4, 3, 20), torch.tensor(0.2)).flatten(1) for _ in range(2500)])
    assert set(masks.unique().tolist()) == {0, 1.25}
    assert (masks.mean(0) - 1).abs().max() < 0.05
    for draws in (masks[:, 1], masks[:, :, 37]):
        assert (torch.corrcoef(draws.T) - torch.eye(draws.shape[1])).abs().max() < 0.1
