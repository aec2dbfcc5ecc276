"""Artefacts, zero padding and scaled counts are corrected, and similar real activity is not."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from support.helpers import build, quick_fit

from lfads_suite import Recording, UserError, metrics
from lfads_suite.data.checks import find_problems
from lfads_suite.data.cleaning import Cleaning, find_count_unit
from lfads_suite.data.padding import find_zero_padding
from lfads_suite.data.windows import as_trials
from lfads_suite.evaluation.scores import score

SHAPE = (200, 40, 30)
TIME = np.arange(SHAPE[1])[:, None]
seeds = pytest.mark.parametrize("seed", range(3))
baselines = pytest.mark.parametrize("baseline", [np.full(30, 0.1), np.geomspace(0.02, 0.6, 30)])


def find_artifacts(neural, bin_s=0.02):
    recording = Recording(neural, bin_s)
    return Cleaning.fit(recording).find_artifacts(recording)


def draw_events(rng, probability, duration=1):
    return lfilter(np.ones(duration), 1, rng.random((*SHAPE[:2], 1)) < probability, axis=1) > 0


@seeds
@baselines
@pytest.mark.parametrize("kind", ["constant", "poisson", "long"])
def test_artifacts_are_found(kind, baseline, seed):
    rng = np.random.default_rng(seed)
    events = draw_events(rng, 0.01, 3 if kind == "long" else 1)
    added = rng.poisson(3, SHAPE) if kind == "poisson" else 3 * (rng.random(SHAPE) < 0.9)
    found = find_artifacts(rng.poisson(baseline, SHAPE) + events * added)
    assert found[events[..., 0]].mean() > 0.97 and not found[~events[..., 0]].any()


@seeds
@baselines
@pytest.mark.parametrize("kind", ["onset", "burst", "additive burst", "up state", "none"])
def test_population_responses_are_kept(kind, baseline, seed):
    rng = np.random.default_rng(seed)
    bursts = lfilter([1], [1, -0.6], draw_events(rng, 0.01), axis=1)
    rates = {
        "onset": baseline + rng.uniform(1, 4, 30) * (TIME == 10),
        "burst": baseline * (1 + 20 * bursts),
        "additive burst": baseline + rng.uniform(0.5, 3, 30) * bursts,
        "up state": baseline * (0.1 + 15 * draw_events(rng, 0.01, 10)),
        "none": baseline,
    }[kind]
    assert not find_artifacts(rng.poisson(rates, SHAPE)).any()


@seeds
def test_responses_to_a_known_input_are_kept(seed):
    rng = np.random.default_rng(seed)
    onsets = rng.integers(5, 30, (200, 1, 1))
    neural = rng.poisson(0.1 + rng.uniform(1, 4, 30) * (onsets + 2 == TIME))
    for inputs, is_response in ((onsets <= TIME, True), (rng.permutation(onsets) <= TIME, False)):
        recording = Recording(neural, 0.02, inputs=inputs)
        assert Cleaning.fit(recording).find_artifacts(recording).any() != is_response


def test_synchronous_deconvolved_events_are_kept():
    rng = np.random.default_rng(0)
    events = draw_events(rng, 0.005) | (rng.random(SHAPE) < 0.01)
    assert not find_artifacts(events * rng.gamma(4, 2, SHAPE), 0.1).any()


@seeds
def test_a_more_active_day_is_not_masked(seed):
    rng = np.random.default_rng(seed)
    neural = rng.poisson(0.5, SHAPE) + draw_events(rng, 0.01) * rng.poisson(4, SHAPE)
    layout = build(Recording(neural, 0.02), "fa")[2].layout
    later = Recording(rng.poisson(np.where(np.arange(30) < 16, 3.5, 0.3), SHAPE), 0.02)
    assert np.isnan(layout.match(later).in_model_order.neural[:]).mean() < 0.002
    with pytest.raises(UserError, match="too often for artefacts"):
        layout.match(Recording(rng.poisson(4, SHAPE), 0.02))


def test_a_negative_fill_value_is_padding():
    rng = np.random.default_rng(0)
    lengths, counts = rng.integers(12, 41, 200), rng.poisson(0.02, SHAPE)
    data = build(Recording(np.where(lengths[:, None, None] > TIME, counts, -1), 0.02), "fa")[2]
    np.testing.assert_array_equal(data.store.lengths, lengths)
    assert data.layout.support == "counts"
    assert not find_zero_padding(Recording(counts - 0.02, 0.02)).any()


@seeds
def test_artifacts_in_a_continuous_signal_are_found(seed):
    rng = np.random.default_rng(seed)
    latents = lfilter([0.44], [1, -0.9], rng.normal(size=(*SHAPE[:2], 2)), axis=1)
    signal = latents @ rng.normal(size=(2, 30)) + 0.5 * rng.normal(size=SHAPE)
    events = draw_events(rng, 0.01)
    assert not find_artifacts(signal).any()
    np.testing.assert_array_equal(find_artifacts(signal - 20 * events), events[..., 0])


@pytest.mark.parametrize("scale", [1, 50])
def test_artifacts_are_missing_values_in_scores_inference_and_streams(scale):
    rng = np.random.default_rng(0)
    events = draw_events(rng, 0.03)
    neural = scale * (rng.poisson(0.1, SHAPE) + 2 * events * (rng.random(SHAPE) < 0.9))
    recording = Recording(neural, 0.02, heldout=np.arange(30) >= 24)
    model = quick_fit(recording, "fa", smoothing_s=0.04, factor_dim=2)
    assert [finding.kind for finding in find_problems(recording)][0] == "artifact"
    assert model.infer(recording).rates[events[..., 0]].mean() == pytest.approx(0.1 * scale, rel=0.1)
    assert abs(model.training_state.history[-1]["valid/co_bps"]) < 0.03
    (co_bps,) = (value for name, value in score(model, recording).scores().values.items() if "co_bps" in name)
    assert abs(co_bps) < 0.03
    bins, stream = neural[:5].reshape(-1, 30), model.stream()
    assert events[:5].any()
    cleaning = model.layout.sessions[0].cleaning
    expected = cleaning.clean_bins(bins.astype(np.float32))
    np.testing.assert_array_equal(cleaning.clean_bins(torch.tensor(bins, dtype=torch.float32)), expected)
    streamed = [stream.step(values).rates for values in bins]
    np.testing.assert_allclose(streamed, model.infer(bins, mode="filter").rates, rtol=1e-4)


@seeds
@pytest.mark.parametrize("side", ["end", "start", "one trial"])
def test_zero_padding_is_found(side, seed):
    rng = np.random.default_rng(seed)
    padding = (rng.integers(12, 41, (200, 1, 1)) <= TIME)[..., 0]
    if side == "one trial":
        padding = (np.arange(200)[:, None] == 7) & (TIME.T >= 20)
    padding = padding[:, ::-1] if side == "start" else padding
    for neural in (rng.poisson(0.5, SHAPE), rng.normal(size=SHAPE)):
        np.testing.assert_array_equal(
            find_zero_padding(Recording(neural * ~padding[..., None], 0.02)), padding
        )


@seeds
def test_padded_behavior_gives_the_exact_lengths_of_sparse_trials(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(12, 41, 200)
    within = lengths[:, None, None] > TIME
    recording = Recording(rng.poisson(0.01, SHAPE) * within, 0.02, rng.normal(size=(200, 40, 2)) * within)
    np.testing.assert_array_equal(build(recording, "fa")[2].store.lengths, lengths)
    np.testing.assert_array_equal(build(recording, "fa", clean=False)[2].store.lengths, 40)


@seeds
@pytest.mark.parametrize("kind", ["sparse", "trial gain", "decay", "step", "evoked", "down states"])
def test_real_silence_is_not_padding(kind, seed):
    rng = np.random.default_rng(seed)
    rates = {
        "sparse": 0.002,
        "trial gain": 0.02 * rng.lognormal(0, 1.5, (200, 1, 1)),
        "decay": 0.5 * np.exp(-TIME / 3),
        "step": 0.3 * (TIME < 25),
        "evoked": 0.5 * np.exp(-((TIME - rng.uniform(10, 30, (200, 1, 1))) ** 2) / 18),
        "down states": 0.3 * draw_events(rng, 0.05, 8),
    }[kind]
    behavior = (
        rng.normal(size=(200, 40, 2)) * (rng.integers(20, 41, (200, 1, 1)) > TIME)
        if kind == "sparse"
        else None
    )
    assert not find_zero_padding(Recording(rng.poisson(rates, SHAPE), 0.02, behavior)).any()


def test_the_count_unit():
    rng = np.random.default_rng(0)
    counts = rng.poisson(0.7, SHAPE).astype(np.float32)
    for unit in (1, 2, 20, 1 / 0.045, 0.37):
        assert find_count_unit(counts * unit) == pytest.approx(unit)
    assert find_count_unit(np.round(counts / 0.045)) == pytest.approx(1 / 0.045, rel=0.01)
    quantized = np.round(rng.gamma(5, 1, SHAPE), 2)
    for values in (quantized, np.sqrt(counts), counts - 0.5, counts + 0.5, rng.poisson(200, SHAPE)):
        assert find_count_unit(values.astype(np.float32)) == 1


@pytest.mark.parametrize(("name", "unit"), [("plds", 20), ("smoothing", 1 / 0.045)])
def test_rates_in_hz_give_the_result_of_counts_in_hz(name, unit):
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(np.sin(rng.uniform(0, 7, (24, 1, 1)) + 0.3 * TIME + np.arange(12))))
    expected, actual = (
        quick_fit(Recording(counts * gain, 0.05), name).infer(counts * gain) for gain in (1, unit)
    )
    np.testing.assert_allclose(actual.rates, unit * expected.rates, rtol=1e-4)


def test_the_window_follows_the_timescale():
    def simulate(period_bins):
        rng = np.random.default_rng(0)
        rates = 0.1 * (1 + 0.3 * np.sin(2 * np.pi * np.arange(20_000)[:, None] / period_bins + np.arange(20)))
        return Recording(rng.poisson(rates), 0.02), rates

    slow, rates = simulate(3000)
    assert metrics.r_squared(quick_fit(slow, "smoothing").infer(slow).rates, rates) > 0.3
    assert metrics.r_squared(quick_fit(slow, "smoothing", window_s=None).infer(slow).rates, rates) < 0
    data = build(slow, "fa", batch_size=32)[2]
    assert data.layout.bins > 200 and data.batch_size * data.layout.bins <= 32 * 200
    noise, _ = simulate(np.inf)
    assert as_trials(noise, "auto", 0.5, 0.2, 0).n_bins == 50


def test_a_later_day_takes_the_window_of_its_source():
    recording = Recording(np.random.default_rng(0).poisson(0.5, (2000, 12)), 0.02)
    source, later = build(recording, "fa", window_s=3.0)[2], build(recording, "fa")[2]
    assert later.layout.bins == 50
    later.match_window(source.layout)
    assert later.layout.bins == later.store.n_bins == 150


def test_integers_of_a_continuous_signal_get_the_gaussian_likelihood():
    rng = np.random.default_rng(0)
    wave = np.sin(rng.uniform(0, 7, (200, 1, 30)) + 0.2 * TIME)
    for neural, expected in [
        (np.rint(1000 + 100 * rng.normal(wave)), "gaussian"),
        (np.rint(40 + 20 * wave), "gaussian"),
        (rng.poisson(200 * np.exp(wave)), "poisson"),
    ]:
        assert build(Recording(neural, 0.02), "fa")[1].likelihood.name == expected
