"""`evaluate stability=true`: the split of each day, the methods, and where day 0's data comes from."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support.helpers import fit, toy_recording

import lfads_suite as ls
from lfads_suite import cli, metrics
from lfads_suite.data.simulators.drift import apply_drift
from lfads_suite.data.writers import write_recording
from lfads_suite.evaluation.stability import METHODS, fit_half_life, split_day
from lfads_suite.workflows import stability

CHANNELS = 40


def make_day(seed, trials=50, **fields):
    return toy_recording(trials, 14, CHANNELS, seed, channel_id=np.arange(CHANNELS) + 100, **fields)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("day0")
    write_recording(directory / "first.h5", make_day(0, 96))
    fit(directory / "run", ls.read(directory / "first.h5"), causal=True, max_epochs=20, learning_rate=0.03)
    return directory / "run/best.ckpt"


@pytest.fixture
def evaluate(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_config = stability.train_config
    monkeypatch.setattr(stability, "train_config", lambda *a, **k: train_config(*a, max_epochs=15, **k))

    def run_command(*arguments):
        cli.main(
            ["evaluate", f"checkpoint={source}", "stability=true", "run_dir=run", "nomad.steps=2", *arguments]
        )
        return json.loads((tmp_path / "run/summary.json").read_text())

    return run_command


def test_half_life():
    days = np.array([0, 2, 5, 11])
    assert fit_half_life(days, 0.9 * 2 ** (-days / 7)) == pytest.approx(7, rel=1e-4)
    assert fit_half_life(days, [0.8, 0.8, 0.81, 0.82]) == np.inf
    assert fit_half_life(days, [0.8, 0.1, -5, np.nan]) < 1
    assert np.isnan(fit_half_life([0, 0], [0.8, 0.7]))


def test_a_day_is_scored_on_its_test_trials_or_its_last_fifth():
    trials = make_day(0, 10)
    continuous = ls.Recording(trials.neural.reshape(-1, CHANNELS), 0.02)
    for recording, rows in (
        (trials, [8, 9]),
        (replace(trials, start_s=-np.arange(10.0)), [1, 0]),
        (replace(trials, split=["test"] + ["train"] * 9), [0]),
        (continuous, np.arange(112, 140)),
    ):
        fitted, scored = split_day(recording)
        np.testing.assert_array_equal(scored.neural[:], recording.neural[rows])
        assert len(fitted.neural) == len(recording.neural) - len(rows)


def test_causal_scores_across_days(source, evaluate, tmp_path):
    for name, days in (("a", 12), ("b", 4)):
        write_recording(f"{name}.h5", replace(apply_drift(make_day(days), days), session=f"=<b>{name}"))
    arguments = ["data.path=*.h5", "chain=true", f"day_zero={source.parents[1] / 'first.h5'}"]
    summary = evaluate(*arguments)
    assert [(row["day"], row["method"]) for row in summary["scores"]] == [
        (d, m) for d in (4, 12) for m in METHODS
    ]
    last, scored = (
        {row["method"]: row["r2"] for row in summary["scores"]},
        ls.read("a.h5").select(slice(40, None)),
    )
    assert min(last.values()) > 0.3 and summary["reference"] == "first"
    for method, path in (("no_adaptation", source), ("nomad", "run/nomad-2.ckpt")):
        decoded = ls.load(path).infer(scored, "filter").behavior
        assert last[method] == pytest.approx(metrics.r_squared(decoded, scored.behavior), abs=1e-4)
    assert set(summary["half_life_days"]) == set(METHODS)
    assert (tmp_path / "run/stability.csv").read_text().splitlines()[1].startswith("'=<b>b,4,no_adaptation,")
    page = (tmp_path / "run/report.html").read_text()
    assert "<img" in page and "Half-life" in page and "=<b>" not in page
    with pytest.raises(SystemExit, match="already holds a run"):
        evaluate(*arguments)


@pytest.mark.parametrize("mode", ["smooth", "filter"])
def test_rates_in_hz_held_out_channels_and_unequal_trials(evaluate, mode, caplog):
    fields = {"heldout": np.arange(CHANNELS) % 4 == 3, "forward_bins": 1, "lengths": 14 - np.arange(50) % 3}
    write_recording("later.h5", make_day(1, neural=50 * make_day(1).neural, **fields))
    summary = evaluate("data.path=later.h5", f"mode={mode}")
    assert len(summary["scores"]) == len(METHODS) - (mode == "smooth")
    assert min(row["r2"] for row in summary["scores"]) > 0.5
    assert summary["reference"] == "later" and "Set day_zero" in caplog.text


def test_a_day_without_behaviour_is_refused(evaluate):
    write_recording("unlabelled.h5", make_day(1, behavior=np.full((50, 14, 2), np.nan)))
    with pytest.raises(SystemExit, match="no behaviour to score"):
        evaluate("data.path=unlabelled.h5")
