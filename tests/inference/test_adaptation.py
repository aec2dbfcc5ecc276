"""`stream(adapt=True)` follows drift, and keeps its estimates through rest, faults and resets."""

import json

import numpy as np
import onnxruntime
import pytest
from scipy.signal import lfilter
from sklearn.metrics import r2_score
from support.helpers import quick_fit
from support.streams import run_stream

import lfads_suite as ls
from lfads_suite.inference.onnx_export import make_onnx_model

CHANNELS, BIN_S, MINUTE = 40, 0.05, 1200
RNG = np.random.default_rng(0)
LOADINGS, BASELINES, OFFSETS = RNG.normal(size=(2, CHANNELS)), *RNG.uniform(0.5, 2, (2, CHANNELS))
DRIFT = {"gain": RNG.lognormal(0, 0.4, CHANNELS), "offset": OFFSETS * (LOADINGS[0] > 0) * 2}


def simulate(kind, seed, bin_count, gain=1.0, offset=0.0, depth=0.4):
    """Return the activity, the behaviour and the expected activity."""
    rng = np.random.default_rng(seed)
    latents = lfilter([0.37], [1, -0.93], rng.normal(size=(bin_count, 2)), axis=0)
    rates = gain * BASELINES * np.exp(depth * latents @ LOADINGS) + offset
    neural = rng.poisson(rates) if kind == "counts" else rates + gain * rng.normal(size=rates.shape)
    return neural.astype(np.float32), latents, rates


def fit_model(kind, name="kalman", **settings):
    neural, behavior, _ = simulate(kind, 0, 4 * MINUTE)
    return quick_fit(ls.Recording(neural, BIN_S, behavior=behavior), name, **settings).eval()


@pytest.fixture(scope="module", params=["counts", "traces"])
def case(request):
    return request.param, fit_model(request.param)


def score(model, neural, behavior, adapt=True):
    """Return R² on the last bins of `neural`, which `behavior` belongs to."""
    return r2_score(behavior, run_stream(model, neural, adapt=adapt).behavior[-len(behavior) :])


def test_drift_is_corrected_within_seconds(case):
    kind, model = case
    neural, behavior, rates = simulate(kind, 1, 2 * MINUTE, **DRIFT)
    streamed = run_stream(model, neural, adapt=True)
    assert (
        r2_score(behavior[100:], streamed.behavior[100:]) > 0.7 > 0.3 > score(model, neural, behavior, False)
    )
    np.testing.assert_allclose(streamed.rates[MINUTE:].mean(0), rates[MINUTE:].mean(0), rtol=0.25)
    assert np.quantile(streamed.signal_quality[40:], 0.02) > 0.85
    assert score(model, np.concatenate([simulate(kind, 2, MINUTE)[0], neural]), behavior[MINUTE:]) > 0.7


def test_without_drift_it_costs_little(case):
    kind, model = case
    neural, behavior, _ = simulate(kind, 1, 5 * MINUTE)
    assert score(model, neural, behavior) > score(model, neural, behavior, adapt=False) - 0.01


def test_a_lasting_fall_is_followed(case):
    kind, model = case
    neural, behavior, _ = simulate(kind, 1, 2 * MINUTE, gain=0.4)
    assert score(model, neural, behavior[MINUTE:]) > score(model, neural, behavior[MINUTE:], False) + 0.1


INTERRUPTIONS = {
    "rest": lambda kind, _: simulate(kind, 3, 3 * MINUTE, gain=0.25, depth=0)[0],
    "low and modulated": lambda kind, _: simulate(kind, 3, 3 * MINUTE, gain=0.25)[0],
    "dead array": lambda _, values: 0 * values,
    "dead channels": lambda _, values: values * (np.arange(CHANNELS) % 2),
    "dropped bins": lambda _, values: np.nan * values,
    "artefacts": lambda _, values: values + 40 * (np.arange(len(values)) % 10 == 0)[:, None],
    "saturation": lambda _, values: values + 60,
}


@pytest.mark.parametrize("name", INTERRUPTIONS)
def test_decoding_is_as_good_after_an_interruption(case, name):
    kind, model = case
    neural, behavior, _ = simulate(kind, 1, 3 * MINUTE, **DRIFT)
    before, after = np.split(neural, [2 * MINUTE])
    streamed = run_stream(
        model, np.concatenate([before, INTERRUPTIONS[name](kind, before), after]), adapt=True
    )
    scored = slice(40 - MINUTE, None)
    assert (
        r2_score(behavior[scored], streamed.behavior[scored]) > score(model, neural, behavior[scored]) - 0.03
    )
    if name in ("dead array", "dropped bins", "saturation"):
        assert streamed.signal_quality[2 * MINUTE + 20 : -MINUTE].max() < 0.2
    assert np.median(streamed.signal_quality[scored]) > 0.9


def test_reset_keeps_the_estimates_in_a_stream_and_in_onnx(case):
    kind, model = case
    neural, behavior, _ = simulate(kind, 1, MINUTE, **DRIFT)
    exported = make_onnx_model(model, adapt=True)
    size = json.loads({entry.key: entry.value for entry in exported.metadata_props}["trial_state_size"])
    runtime = onnxruntime.InferenceSession(exported.SerializeToString())
    stream, state, decoded = model.stream(adapt=True), np.zeros(runtime.get_inputs()[1].shape, np.float32), []
    for index, values in enumerate(neural):
        if index % 10 == 0:
            stream.reset()
            state[:size] = 0
        output, state = runtime.run(["behavior", "next_state"], {"neural": values, "state": state})
        decoded.append(stream.step(values).behavior)
        np.testing.assert_allclose(output, decoded[-1], atol=1e-3)
    assert r2_score(behavior[200:], decoded[200:]) > 0.6
    assert not np.allclose(decoded, run_stream(model, neural, adapt=True).behavior, atol=0.05)


def test_changed_rates_are_neither_refused_nor_masked_but_other_units_are():
    model = fit_model("counts")
    neural, behavior, _ = simulate("counts", 1, MINUTE, gain=12, offset=15)
    assert np.median(run_stream(model, neural).signal_quality) < 0.1
    streamed = run_stream(model, neural, adapt=True)
    assert (
        r2_score(behavior[200:], streamed.behavior[200:]) > 0.5
        and np.quantile(streamed.signal_quality, 0.05) > 0.8
    )
    with pytest.raises(ls.UserError, match="rates in Hz"):
        run_stream(model, simulate("counts", 1, 100)[0] / BIN_S, adapt=True)


def test_a_model_of_square_roots_is_not_biased():
    model = fit_model("counts", "pca", decoder="linear", decoder_lags=[0])
    neural, behavior, _ = simulate("counts", 1, 400)
    assert score(model, neural, behavior) > r2_score(behavior, model.infer(neural, "filter").behavior) - 0.01
