"""`evaluate`, `compare` and `export` on an ensemble and on data with every complication at once, against plain sums."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy.stats import poisson
from sklearn.metrics import r2_score
from support.helpers import build, quick_fit, toy_recording

import lfads_suite as ls
from lfads_suite.config import compose
from lfads_suite.data.fingerprints import add_fingerprints
from lfads_suite.evaluation import protocol
from lfads_suite.evaluation.leakage import check_no_leakage
from lfads_suite.evaluation.nlb import write_submission
from lfads_suite.models.ensemble import Ensemble
from lfads_suite.workflows import compare, evaluate
from lfads_suite.workflows.compare import command

FORWARD, HELDOUT = 2, np.arange(10) % 4 == 1
SPLIT = np.tile(["train", "test", "train", "valid"], 12)


def make_edge_case_recording():
    """Unequal trials with junk in their padding, gaps, forward bins and held-out channels."""
    toy, rng = toy_recording(48), np.random.default_rng(1)
    lengths = rng.integers(9, 15, 48)
    neural, behavior = toy.neural.copy(), toy.behavior.copy()
    neural[rng.random(neural.shape) < 0.05] = behavior[rng.random(behavior.shape) < 0.1] = np.nan
    for values in (neural, behavior):
        values[np.arange(14) >= lengths[:, None]] = 99
    fields = {
        "neural": neural,
        "behavior": behavior,
        "lengths": lengths,
        "bin_s": 0.02,
        "forward_bins": FORWARD,
    }
    return fields | {
        "heldout": HELDOUT,
        "split": SPLIT,
        "condition": np.arange(48) % 3,
        "channel_id": np.arange(10),
    }


def add_training_record(model, recording):
    (trials,) = build(recording, "fa")[2].store.recordings
    model.stored["seen"] = add_fingerprints({}, trials, trials.split)
    return model


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The ensemble, and its recording with the channels in reverse."""
    directory, fields = tmp_path_factory.mktemp("awkward"), make_edge_case_recording()
    recording = ls.Recording(**fields)
    members = [
        add_training_record(quick_fit(recording, "lds", factor_dim=size), recording) for size in (2, 3)
    ]
    Ensemble.of(members).save_checkpoint(directory / "ensemble.ckpt")
    flipped = {name: fields[name][..., ::-1] for name in ("neural", "heldout", "channel_id")}
    np.savez(directory / "day.npz", **fields | flipped)
    np.savez(directory / "unsplit.npz", **{name: fields[name] for name in fields.keys() - {"split"}})
    return directory


def expected_scores(directory, mode="smooth"):
    recording = ls.Recording(**make_edge_case_recording())
    out = ls.load(directory / "ensemble.ckpt").infer(recording, mode=mode)
    remaining = (recording.lengths[:, None] - np.arange(14)) * (SPLIT == "test")[:, None]
    shown, within = remaining > FORWARD, remaining > 0

    def bits(bins, channels):
        rates, counts = out.rates[bins][:, channels].clip(1e-9), recording.neural[bins][:, channels]
        gain = poisson.logpmf(counts, rates) - poisson.logpmf(counts, np.nanmean(counts, 0))
        return np.nansum(gain) / np.nansum(counts) / np.log(2)

    def r2(true, predicted):
        pairs = zip(true.T, predicted.T, ~np.isnan(true + predicted).T, strict=True)
        return np.mean([r2_score(one[known], other[known]) for one, other, known in pairs])

    def averages(values, tested):
        values = np.ma.masked_invalid(values)
        values[np.arange(14) >= recording.lengths[:, None] - FORWARD] = np.ma.masked
        groups = [(recording.condition == group) & ((SPLIT == "test") == tested) for group in range(3)]
        return np.concatenate([values[group].mean(0).filled(np.nan) for group in groups])

    return {
        "co_bps": bits(shown, HELDOUT),
        "forward_bps": bits(within & ~shown, slice(None)),
        "bits_per_spike": bits(within, slice(None)),
        "behavior_r2": r2(recording.behavior[within], out.behavior[within]),
        "psth_r2": r2(averages(recording.neural, False), averages(out.rates, True)),
    }


def evaluated(directory, file, output, *settings):
    given = [
        f"checkpoint={directory}/ensemble.ckpt",
        f"data.path={directory}/{file}",
        f"output={output}",
        "device=cpu",
    ]
    evaluate.run(compose("evaluate", [*given, *settings]))
    return json.loads(output.read_text())


@pytest.mark.parametrize("mode", ["smooth", "predict"])
def test_evaluate(directory, tmp_path, mode):
    found, expected = (
        evaluated(directory, "day.npz", tmp_path / "a.json", f"mode={mode}"),
        expected_scores(directory, mode),
    )
    del expected["psth_r2"]
    assert {name: found["scores"][f"test/{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert found["caveats"] == []


def test_evaluate_recovers_the_split_of_unlabelled_training_data(directory, tmp_path):
    summary = evaluated(directory, "unsplit.npz", tmp_path / "a.json")
    assert "24 train, 12 valid, 12 test" in summary["caveats"][0] and "all/co_bps" in summary["scores"]
    assert summary["scores"]["test/co_bps"] == pytest.approx(expected_scores(directory)["co_bps"], abs=1e-4)


def test_compare(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "write_comparison_report", lambda *_: None)
    config = compose(
        "compare", ["trainer=cpu", "data=file", f"data.path={directory}/day.npz", f"run_dir={tmp_path}"]
    )
    compare.run(
        config | {"models": [f"{directory}/ensemble.ckpt"], "psth_smoothing_s": 0, "neuron_groups": 2}
    )
    row, expected = pd.read_csv(tmp_path / "comparison.csv").iloc[0], expected_scores(directory)
    assert pd.isna(row.error) and pd.isna(row.note) and row.factor_dim == 5
    for name in ("co_bps", "forward_bps", "psth_r2"):
        assert row[name] == pytest.approx(expected[name], abs=1e-4)
    assert row.behavior_r2 == pytest.approx(expected["behavior_r2"], abs=0.05)  # it has a decoder of its own


def test_export_uses_no_value_that_it_is_scored_on(directory, tmp_path):
    model, recording = (
        ls.load(directory / "ensemble.ckpt"),
        ls.Recording(**make_edge_case_recording() | {"lengths": np.full(48, 9)}),
    )
    expected, neural = model.infer(recording).rates[SPLIT == "test"].clip(1e-9), recording.neural.copy()
    neural[..., HELDOUT] = neural[:, 9 - FORWARD :] = 50
    write_submission(tmp_path / "a.h5", model, [replace(recording, neural=neural)], "mc_rtt")
    with h5py.File(tmp_path / "a.h5") as file:
        rates = [file[f"mc_rtt_20/eval_rates_heldout{span}"] for span in ("", "_forward")]
        np.testing.assert_allclose(np.concatenate(rates, 1), expected[:, :9, HELDOUT], rtol=1e-5)


def test_a_continuous_recording_is_recognised_under_another_name_and_as_trials():
    recording = ls.Recording(toy_recording(400).neural.reshape(-1, 10), 0.02, session="day")
    model = add_training_record(build(recording, "fa")[1], recording)

    def check(recording, seed):
        trials = protocol.assign_test_trials(recording, 0.2, 0.2, None, 0.5, seed)
        return check_no_leakage(model, trials, trials.split == "test")

    renamed, other = replace(recording, session="copy"), ls.Recording(recording.neural[::-1], 0.02)
    assert "selected on the test trials" in check(renamed, 0) and check(other, 0) is None
    for leaking in (renamed, replace(recording, neural=recording.neural.reshape(400, 14, 10))):
        with pytest.raises(ls.UserError, match="fitted to some of the test trials"):
            check(leaking, 1)


def test_a_supervised_model_is_not_scored_on_behaviour_that_it_was_fitted_to():
    recording = toy_recording(48, split=SPLIT)
    supervised, plain = (
        add_training_record(build(recording, name)[1], recording) for name in ("kalman", "fa")
    )
    assert check_no_leakage(plain, recording, SPLIT == "train") is None
    assert check_no_leakage(supervised, recording, SPLIT == "valid") is None
    with pytest.raises(ls.UserError, match="fitted to some"):
        check_no_leakage(supervised, recording, SPLIT == "train")


def test_pooled_sessions_keep_their_behaviour_and_their_inputs_names():
    inputs = {"inputs": np.ones((24, 14, 2)), "input_names": ["cue", "reward"]}
    a, b, c = (toy_recording(session=name, **inputs) for name in "abc")

    def pooled(*sessions):
        return protocol.pool_sessions(sessions, ["c"], 0.2, None, 0.5, 0)

    trials = pooled(a, replace(b, behavior=None), c)
    np.testing.assert_array_equal(
        trials.behavior[:], np.concatenate([a.behavior, a.behavior * np.nan, c.behavior])
    )
    assert trials.input_names.tolist() == ["cue", "reward"]
    with pytest.raises(ls.UserError, match="known inputs"):
        pooled(a, replace(c, input_names=["reward", "speed"]))
