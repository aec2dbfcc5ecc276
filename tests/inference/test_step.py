"""`step` with known inputs and decoder lags: in chunks, in streams and ONNX files, and in ensembles."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.helpers import assert_same_outputs, quick_fit, toy_recording
from support.streams import run_onnx, run_stream

import lfads_suite as ls
from lfads_suite.inference import chunks
from lfads_suite.inference.onnx_export import make_onnx_model
from lfads_suite.models.base import LatentModel
from lfads_suite.models.ensemble import Ensemble

LAGS = {"decoder_lags": [0, 1, 4]}
VARIANTS = {
    "lfads": {"name": "lfads", "backend": "reference", "filter_bins": 4} | LAGS,
    "causal_lfads": {"name": "lfads", "causal": True, "supervised": True} | LAGS,
    "dfine": {"name": "dfine", "supervised": True} | LAGS,
    "recurrent_lfads": {"name": "lfads", "causal": True, "decoder": "recurrent"},
    "gru": {"name": "gru"},
    "lds": {"name": "lds"} | LAGS,
    "plds": {"name": "plds"} | LAGS,
    "fa": {"name": "fa", "smoothing_s": 0.03} | LAGS,
    "kalman": {"name": "kalman"},
    "lstm": {"name": "meta_kf", "learner": "lstm"},
    "transformer": {"name": "meta_kf", "learner": "transformer", "context_bins": 5},
    "ensemble": {"name": "dfine", "supervised": True} | LAGS,
}
RNG = np.random.default_rng(0)
TRAINING = toy_recording(inputs=RNG.normal(size=(24, 14, 2)), heldout=np.arange(10) == 3)
NEURAL, INPUTS = RNG.poisson(1.2, (40, 10)).astype(np.float32), RNG.normal(size=(40, 2)).astype(np.float32)
NEURAL[0], NEURAL[5:9], NEURAL[12, :6], NEURAL[20:30, 7] = np.nan, np.nan, np.nan, np.nan


@pytest.fixture(scope="module", params=VARIANTS)
def model(request):
    models = [quick_fit(TRAINING, max_epochs=1, **VARIANTS[request.param]).eval()]
    if request.param == "ensemble":
        return Ensemble.of([*models, quick_fit(TRAINING, max_epochs=1, seed=1, **VARIANTS["ensemble"])])
    return models[0]


@pytest.mark.parametrize(
    ("horizon", "chunk_bins"), [(0, 1), (0, 7), (1, 1), (3, 7), (9, 2), (39, 7), (50, 7)]
)
def test_chunks_equal_one_trial(model, horizon, chunk_bins, monkeypatch):
    arguments = ("predict", horizon) if horizon and "predict" in model.modes else ("filter",)
    expected = model.infer(NEURAL[None], *arguments, inputs=INPUTS[None])
    monkeypatch.setattr(chunks, "CAUSAL_CHUNK_BINS", chunk_bins)
    actual = model.infer(NEURAL, *arguments, inputs=INPUTS)
    for name in ("rates", "factors", "behavior"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name)[0], rtol=1e-4, atol=1e-4)
    assert actual.extras.keys() == expected.extras.keys()
    for name, values in actual.extras.items():
        np.testing.assert_allclose(values, expected.extras[name][0], rtol=1e-4, atol=1e-4)


def test_long_trials_are_filtered_in_chunks(model, monkeypatch):
    trials = replace(TRAINING.select(slice(3)), lengths=[14, 9, 12], forward_bins=2)
    expected, batch_lengths, step = model.infer(trials, "filter"), [], model.step

    def record_step(state, batch, horizon):
        batch_lengths.append(batch.neural.shape[1])
        return step(state, batch, horizon)

    monkeypatch.setattr(chunks, "CAUSAL_CHUNK_BINS", 4)
    monkeypatch.setattr(model, "step", record_step)
    assert_same_outputs(model.infer(trials, "filter"), expected, 1e-4)
    assert max(batch_lengths) == 4


def test_a_stream_and_an_onnx_file_equal_filter_mode(model):
    neural = NEURAL.copy()
    neural[32:34], neural[36:38, :2] = 10_000, 10_000
    expected, streamed = model.infer(neural, "filter", inputs=INPUTS), run_stream(model, neural, INPUTS)
    assert_same_outputs(streamed, expected, 1e-4)
    if model.name == "plds" or (model.name == "lfads" and not model.settings.causal):
        with pytest.raises(ls.UserError, match="cannot be exported to ONNX.*model.stream"):
            make_onnx_model(model)
        return
    exported = run_onnx(make_onnx_model(model).SerializeToString(), neural, INPUTS)
    assert_same_outputs(exported, expected, 1e-4)
    np.testing.assert_allclose(exported.signal_quality, streamed.signal_quality, atol=1e-5)


def test_an_adaptive_stream_is_finite_and_equals_its_onnx_file(model):
    neural = NEURAL * np.where(np.arange(10) % 2, 5, 1).astype(np.float32)
    streamed = run_stream(model, neural, INPUTS, adapt=True)
    assert np.isfinite(streamed.behavior).all() and (streamed.rates >= 0).all()
    assert not np.allclose(streamed.rates, run_stream(model, neural, INPUTS).rates, rtol=0.1)
    if model.name in ("gru", "kalman", "ensemble"):
        exported = run_onnx(make_onnx_model(model, adapt=True).SerializeToString(), neural, INPUTS)
        assert_same_outputs(exported, streamed, 1e-4)


def test_a_stream_opens_in_inference_mode(model):
    expected = run_stream(model, NEURAL[:4], INPUTS)
    with torch.inference_mode():
        assert_same_outputs(run_stream(model, NEURAL[:4], INPUTS), expected, 1e-6)


def test_a_causal_model_without_a_filter_state_names_the_missing_methods(monkeypatch):
    model = quick_fit(TRAINING, "kalman")
    monkeypatch.setattr(type(model), "make_filter_state", LatentModel.make_filter_state)
    with pytest.raises(ls.UserError, match="`make_filter_state` and `run_filter`"):
        model.stream()
