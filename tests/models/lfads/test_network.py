"""The shortcuts in LFADS's network against the plain forms that they stand for."""

import numpy as np
import pytest
import torch
from support.helpers import build

import lfads_suite as ls
from lfads_suite.models.lfads import causal
from lfads_suite.nn.augmentations import coordinated_dropout
from lfads_suite.ops.sparse import make_sparse_input


def sparse_counts(channels=70):
    rates = np.where(np.arange(channels) < 5, 3.0, 0.1)
    return np.random.default_rng(0).poisson(rates, (12, 9, channels)).astype(np.float32)


def get_sparse_input(model, batch, visible):
    return make_sparse_input(batch, visible, model.normalizer.mean, model.normalizer.compute_gains)


def first_batch(neural, **fields):
    _, model, data = build(ls.Recording(neural=neural, bin_s=0.02, **fields))
    return model, data.store.batch(data.train_trials)


FIELDS = {
    "plain": {},
    "inputs": {"inputs": np.random.default_rng(1).normal(size=(12, 9, 2))},
    "ragged": {"lengths": 4 + np.arange(12) % 6, "forward_bins": 2, "heldout": np.arange(70) % 7 == 0},
}


@pytest.mark.parametrize("rate", [0.0, 0.4])
@pytest.mark.parametrize("name", FIELDS)
def test_skipping_zero_counts_gives_the_same_encoding(name, rate):
    model, batch = first_batch(sparse_counts(), **FIELDS[name])
    visible, _ = coordinated_dropout(batch, torch.tensor(rate), torch.tensor(rate / 2), alike=True)
    assert get_sparse_input(model, batch, visible) is not None
    weights = [*model.network.ic_encoder.parameters(), *model.network.controller.encoder.parameters()]
    plain = model.network.encode(*model.prepare_encoder_inputs(batch, visible), batch.shown_lengths)
    results = []
    for mean, log_variance, drive, *_ in (model.encode(batch, visible), plain):
        parts = mean, log_variance, drive.compute()
        results.append((parts, torch.autograd.grad(sum(part.square().mean() for part in parts), weights)))
    torch.testing.assert_close(*results)


def test_gaps_and_dense_data_take_the_plain_product():
    with_gap = sparse_counts()
    with_gap[::2, 4, 7] = np.nan
    for neural in (with_gap, sparse_counts() + 1):
        model, batch = first_batch(neural)
        assert get_sparse_input(model, batch, batch.shown) is None


@pytest.mark.parametrize("horizon", [0, 2, 40])
def test_causal_estimates_do_not_depend_on_how_the_windows_are_grouped(horizon, monkeypatch):
    inputs = np.random.default_rng(1).normal(size=(12, 27, 2))
    model, batch = first_batch(np.tile(sparse_counts(), (1, 3, 1)), inputs=inputs)
    monkeypatch.setattr(type(model), "window_bins", 4)
    mode = "predict" if horizon else "filter"
    with torch.no_grad():
        whole = model.predict(batch, mode, horizon).series()
        monkeypatch.setattr(causal, "CHUNK_BINS", 50)
        torch.testing.assert_close(model.predict(batch, mode, horizon).series(), whole)


@pytest.mark.parametrize("lag", [0, 1, 3, 9, 20])
def test_lagged_context(lag):
    controller = first_batch(sparse_counts())[0].network.controller.double()
    states = torch.randn(2, 9, 2, len(controller.from_context) // 2, dtype=torch.float64, requires_grad=True)
    earlier = torch.diag(torch.ones(40), -lag)[:9, :9].double()
    context = torch.cat([earlier @ states[:, :, 0], earlier.T @ states[:, :, 1]], dim=-1)
    drives = (
        controller.drive(states, lag, None).compute(),
        context @ controller.from_context + controller.bias,
    )
    torch.testing.assert_close(*drives)
    torch.testing.assert_close(*(torch.autograd.grad(drive.square().sum(), states) for drive in drives))
