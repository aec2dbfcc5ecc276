"""Sessions that record the same channels share their weights, and unrelated sessions do not."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from support.helpers import build, quick_fit

import lfads_suite as ls
from lfads_suite import metrics
from lfads_suite.nn.channel_groups import find_channel_groups
from lfads_suite.nn.sessions import SESSION_GRADIENT_FRACTION, ChannelSharing


def simulate_session(seed, channels, array_seed=0, bin_count=1200):
    """Return continuous counts of the `channels` of the array `array_seed`, with two of three latents as behaviour."""
    rng = np.random.default_rng(seed)
    latents = lfilter([0.37], [1, -0.93], rng.normal(size=(bin_count, 3)), axis=0)
    tuning = 0.4 * np.random.default_rng([99, array_seed]).normal(size=(3, 60))
    counts = rng.poisson(np.exp(latents @ tuning[:, channels] - 0.7))
    return ls.Recording(counts, 0.05, latents[:, :2], session=f"day{seed}", channel_id=channels + 1)


@pytest.mark.parametrize("name", ["lfads", "dfine"])
def test_channels_are_shared_by_id_in_any_order(name):
    first, second = np.arange(40), np.random.default_rng(0).permutation(np.arange(15, 50))
    _, model, _ = build([simulate_session(0, first), simulate_session(1, second)], name)
    read_in = model.read_in if name == "lfads" else model.encoder.layers[0]
    equal = (read_in.weight[0, :40, None] == read_in.weight[1, :35]).all(-1)
    np.testing.assert_array_equal(equal, first[:, None] == second)


@pytest.mark.parametrize("seed", range(5))
def test_equal_ids_of_unrelated_neurons_are_not_shared(seed):
    arrays = [seed, seed + 10, seed, seed + 20]
    _, model, data = build([simulate_session(i, np.arange(30), array) for i, array in enumerate(arrays)])
    assert find_channel_groups(data, model.normalizer)[1].tolist() == [0, 1, 0, 2]


def test_a_shared_channel_receives_mostly_its_groups_gradient():
    weight = torch.randn(2, 2, 1, requires_grad=True)
    shared = ChannelSharing(torch.tensor([[0, 1], [2, 0]]), channel_axis=1)(weight)
    assert torch.equal(shared, weight)
    shared.backward(torch.tensor([[[4.0], [5.0]], [[6.0], [0.0]]]))
    offset = 2 * SESSION_GRADIENT_FRACTION
    torch.testing.assert_close(weight.grad[..., 0], torch.tensor([[2 + offset, 5], [6, 2 - offset]]))


def test_a_session_without_behaviour_decodes_through_shared_channels():
    labelled, other = simulate_session(0, np.arange(40)), simulate_session(1, np.arange(50)[:9:-1])
    model = quick_fit([labelled, replace(other, behavior=None)], "dfine", max_epochs=12)
    decoded = model.infer(other).behavior  # each session is centred, so its mean behaviour cannot be decoded
    assert metrics.r_squared(decoded - decoded.mean(0), other.behavior - other.behavior.mean(0)) > 0.75


def test_each_session_has_its_own_decoder():
    first, second = simulate_session(0, np.arange(40)), simulate_session(1, np.arange(40))
    second = replace(second, behavior=5 - 2 * second.behavior)
    model = quick_fit([first, second], "dfine", max_epochs=12)
    for recording in (first, second):
        assert metrics.r_squared(model.infer(recording).behavior, recording.behavior) > 0.7
    stream = model.stream(second.session)
    streamed = [stream.step(counts).behavior for counts in second.neural[:10]]
    np.testing.assert_allclose(streamed, model.infer(second, mode="filter").behavior[:10], atol=1e-3)


def test_an_unconnected_session_without_behaviour_decodes_as_nan():
    labelled, other = simulate_session(0, np.arange(40)), simulate_session(1, np.arange(40), array_seed=1)
    model = quick_fit([labelled, replace(other, behavior=None)], "dfine", max_epochs=1)
    assert np.isnan(model.infer(other).behavior).all()
    assert np.isfinite(model.infer(labelled).behavior).all()
