"""What every model in conf/model must do."""

import csv
import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from support.helpers import assert_same_outputs, assert_same_weights, fit, quick_fit, toy_recording
from torch.utils._pytree import tree_leaves

import lfads_suite as ls
from lfads_suite.config import compose, options
from lfads_suite.data.batch import Batch

TRIALS, BINS, CHANNELS = 24, 14, 10


@pytest.fixture(scope="module")
def recording():
    """Unequal trials, missing entries, a missing bin and two held-out channels."""
    recording = toy_recording(TRIALS, BINS, CHANNELS, heldout=np.arange(CHANNELS) % 5 == 3)
    neural = recording.neural.copy()
    neural[np.random.default_rng(0).random(neural.shape) < 0.02] = np.nan
    neural[1, 4] = np.nan
    return replace(recording, neural=neural, lengths=BINS - np.arange(TRIALS) % 3)


@pytest.fixture(scope="module", params=options("model"))
def choice(request, recording, tmp_path_factory):
    """A model's name, and the settings that it cannot do without."""
    if compose("train", [f"model={request.param}"])["model"].get("source") is None:
        return {"name": request.param}
    source = fit(tmp_path_factory.mktemp("source"), recording, max_epochs=6)
    return {"name": request.param, "source": source.run_dir / "best.ckpt"}


@pytest.fixture(scope="module")
def model(choice, recording, tmp_path_factory):
    return fit(tmp_path_factory.mktemp("run"), recording, **choice, max_epochs=6)


@pytest.fixture
def causal_model(model):
    if "filter" not in model.modes:
        with pytest.raises(ls.UserError, match="It supports: smooth"):
            model.stream()
        pytest.skip("the model has no causal mode")
    return model


def test_fitting_improves_the_score(model):
    with (model.run_dir / "metrics.csv").open() as file:
        scores = [float(row["valid/score"]) for row in csv.DictReader(file)]
    summary = json.loads((model.run_dir / "summary.json").read_text())
    assert summary["best_score"] == max(scores)
    if len(set(scores)) > 1 and not hasattr(model.settings, "source"):
        assert max(scores[1:]) > scores[0]
    else:  # fitted in closed form, or started from a trained model
        assert summary["scores"]["valid/behavior_r2"] > 0


def test_shapes_and_padding(model, recording):
    padding = np.arange(BINS) >= recording.lengths[:, None]
    for mode in model.modes:
        out = model.infer(recording, mode=mode)
        assert out.rates.shape == (TRIALS, BINS, CHANNELS)
        assert out.behavior.shape == (TRIALS, BINS, 2)
        for values in (out.rates, out.factors, out.behavior):
            assert np.isnan(values[padding]).all() and np.isfinite(values[~padding]).all()


def test_a_trial_does_not_depend_on_its_batch_or_padding(model, recording):
    for mode in model.modes:
        together, length = model.infer(recording, mode=mode), recording.lengths[2]
        alone = model.infer(recording.neural[2:3, :length], mode=mode)
        np.testing.assert_allclose(alone.rates[0], together.rates[2, :length], rtol=1e-4, atol=1e-4)


def test_continuous_input_gives_continuous_output(model, recording):
    for mode in model.modes:
        out = model.infer(recording.neural[:4].reshape(-1, CHANNELS), mode=mode)
        assert out.rates.shape == (4 * BINS, CHANNELS) and np.isfinite(out.rates).all()


def test_checkpoints_are_plain_and_infer_the_same(model, recording):
    for name in ("best.ckpt", "last.ckpt"):
        assert not torch.serialization.get_unsafe_globals_in_checkpoint(model.run_dir / name)
        assert torch.load(model.run_dir / name, weights_only=True)["format_version"] == 2
    out = ls.load(model.run_dir / "best.ckpt").infer(recording, mode=model.modes[0])
    assert_same_outputs(out, model.infer(recording, mode=model.modes[0]))
    with h5py.File(model.run_dir / "outputs.h5") as written:  # by the model that was trained, before saving
        for name in ("rates", "factors", "behavior"):
            np.testing.assert_allclose(written[name][:], getattr(out, name), rtol=1e-5, atol=1e-5)


def test_resuming_gives_the_same_weights(choice, recording, tmp_path):
    whole = quick_fit(recording, **choice, max_epochs=4)
    quick_fit(recording, **choice, max_epochs=2, last=tmp_path / "last.ckpt")
    resumed = quick_fit(recording, **choice, max_epochs=4, last=tmp_path / "last.ckpt")
    assert_same_weights(whole, resumed)
    for row, expected in zip(resumed.training_state.history, whole.training_state.history, strict=True):
        assert row | {"elapsed_s": 0} == expected | {"elapsed_s": 0}


@pytest.mark.parametrize("filler", [0, 1e6, np.nan])
def test_hidden_values_change_nothing(model, recording, filler):
    neural = recording.neural.copy()
    neural[..., recording.heldout] = filler
    neural[np.arange(BINS) >= recording.lengths[:, None]] = filler
    for mode in model.modes:
        assert_same_outputs(
            model.infer(replace(recording, neural=neural), mode=mode), model.infer(recording, mode=mode)
        )


def test_heldout_columns_can_be_left_out(model, recording):
    held_in = ls.Recording(recording.neural[..., ~recording.heldout], bin_s=0.02, lengths=recording.lengths)
    assert_same_outputs(
        model.infer(held_in, mode=model.modes[0]), model.infer(recording, mode=model.modes[0])
    )


def test_the_future_does_not_change_the_past(causal_model, recording):
    changed = recording.neural.copy()
    changed[:, 8:] += 3
    for mode, unaffected in (("filter", 8), ("predict", 10)):
        if mode in causal_model.modes:
            before, after = (
                causal_model.infer(x, mode=mode, horizon=2 if mode == "predict" else 1).rates
                for x in (recording.neural, changed)
            )
            np.testing.assert_allclose(before[:, :unaffected], after[:, :unaffected], rtol=1e-5, atol=1e-6)
            assert not np.allclose(before[:, unaffected], after[:, unaffected])


def test_stream_equals_filter_mode(causal_model, recording):
    neural = recording.neural[1, : recording.lengths[1]]
    expected, stream = causal_model.infer(neural[None], mode="filter"), causal_model.stream()
    stream.step(neural[3])
    stream.reset()
    for time, values in enumerate(neural):
        with pytest.raises(ls.UserError, match="one value a channel"):
            stream.step(values[:3])
        out = stream.step(None if np.isnan(values).all() else values)
        for name in ("rates", "factors", "behavior"):
            np.testing.assert_allclose(
                getattr(out, name), getattr(expected, name)[0, time], rtol=2e-4, atol=2e-4
            )


@torch.no_grad()
def test_step_is_pure_and_keeps_the_shapes_of_its_state(causal_model, recording):
    def clone_tensors(tree):
        return [leaf.clone() for leaf in tree_leaves(tree) if leaf is not None]

    state, weights = causal_model.make_initial_state(0), clone_tensors(causal_model.state_dict())
    for values in torch.tensor(recording.neural[1, :8]):
        shown = (~values.isnan() & torch.tensor(~recording.heldout)).float()[None, None]
        batch = Batch.unscored(values.nan_to_num()[None, None], shown, torch.tensor([0]))
        arguments = clone_tensors([state, batch])
        first, second = (causal_model.step(state, batch) for _ in range(2))
        torch.testing.assert_close(clone_tensors(first), clone_tensors(second), rtol=0, atol=0)
        torch.testing.assert_close(clone_tensors([state, batch]), arguments, rtol=0, atol=0)
        before, after = ([(x.shape, x.dtype) for x in clone_tensors(tree)] for tree in (state, first[0]))
        assert before == after
        state = first[0]
    torch.testing.assert_close(clone_tensors(causal_model.state_dict()), weights, rtol=0, atol=0)


def test_a_stream_ignores_the_default_dtype(causal_model, recording):
    expected = causal_model.stream().step(recording.neural[0, 0])
    torch.set_default_dtype(torch.float64)
    try:
        actual = causal_model.stream().step(recording.neural[0, 0])
    finally:
        torch.set_default_dtype(torch.float32)
    assert actual.rates.dtype == np.float32
    assert_same_outputs(actual, expected)
