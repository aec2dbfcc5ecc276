"""LFADS's limits on outlying input and on its rates."""

import numpy as np
import pytest
import torch
from support.helpers import build, toy_recording


@pytest.mark.parametrize("mode", ["smooth", "filter", "predict"])
def test_rates_stay_under_twice_the_largest_training_count(mode):
    recording = toy_recording()
    _, model, _ = build(recording)
    model.read_out.weight.data *= 300
    assert model.infer(recording, mode=mode).rates.max() < 2 * recording.neural.max()


def test_only_bins_beyond_the_training_range_are_clipped():
    _, model, data = build(toy_recording())
    batch = data.store.batch(data.train_trials)
    neural = batch.neural.clone()
    neural[2, 5] += 1000
    clipped = model.limits.clip_activity(batch._replace(neural=neural), model.normalizer)
    assert (clipped.neural != neural).any(-1).nonzero().tolist() == [[2, 5]]
    largest, actual = (model.normalizer.standardize(b).norm(dim=-1).max() for b in (batch, clipped))
    torch.testing.assert_close(actual, 1.5 * largest, rtol=1e-4, atol=0)


def test_gaussian_signals_have_no_limits():
    _, model, _ = build(toy_recording(), likelihood="gaussian")
    assert all(np.isinf(limit.numpy()).all() for limit in model.limits.buffers())
