"""Commands and `infer` use the input specification of a checkpoint, and outputs record how they were computed."""

import json
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from support.helpers import quick_fit, toy_recording

import lfads_suite as ls
from lfads_suite import cli
from lfads_suite.inference.results import Inference
from lfads_suite.report.dynamics import make_dynamics_sections

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A file with two signals, and a model that was trained on one of them, rebinned and with a lag."""
    directory = tmp_path_factory.mktemp("specification")
    source = toy_recording(trials=1, bins=800)
    other = np.random.default_rng(0).poisson(1, (800, 10))
    np.savez(directory / "day.npz", area_b=source.neural[0], spikes=other)
    table = pd.DataFrame(source.behavior[0], columns=["vx", "vy"]).assign(time=0.01 + 0.02 * np.arange(800))
    table[["time", "vx", "vy"]].to_csv(directory / "a.csv", index=False)
    table[["time", "vy", "vx"]].to_csv(directory / "b.csv", index=False)
    quick_fit(read_like_training(directory), "lds").save_checkpoint(directory / "model.ckpt")
    return directory


def read_like_training(directory, field="area_b"):
    settings = {"bin_s": 0.02, "rebin_s": 0.04, "behavior_lag_s": 0.08, "fields": {"neural": field}}
    return ls.read(directory / "day.npz", behavior=directory / "a.csv", day=3, **settings)


def run_command(directory, command, *arguments):
    cli.main(
        [command, f"checkpoint={directory / 'model.ckpt'}", f"data.path={directory / 'day.npz'}", *arguments]
    )


@pytest.mark.parametrize("field", [None, "spikes"])
def test_infer_reads_like_training_unless_told_otherwise(directory, tmp_path, field):
    overrides = [f"data.fields.neural={field}"] if field else []
    run_command(directory, "infer", f"output={tmp_path / 'a.h5'}", "mode=predict", "horizon=3", *overrides)
    model = ls.load(directory / "model.ckpt")
    expected = model.infer(read_like_training(directory, field or "area_b"), "predict", 3)
    with h5py.File(tmp_path / "a.h5") as file:
        np.testing.assert_allclose(file["rates"], expected.rates, rtol=1e-5)
        assert [file[name][()] for name in ("mode", "horizon", "behavior_lag_s")] == [b"predict", 3, 0.08]
        assert file["behavior_names"].asstr()[()].tolist() == expected.behavior_names == ["vx", "vy"]
        assert "day" not in file and "trusted" not in file
    if not field:
        np.testing.assert_array_equal(model.infer(directory / "day.npz", "predict", 3).rates, expected.rates)


def test_evaluate_uses_the_lag_of_training_and_matches_behaviour_by_name(directory, tmp_path):
    def evaluate(name, *overrides):
        output = tmp_path / f"{name}{len(overrides)}.json"
        run_command(
            directory, "evaluate", f"data.behavior={directory / name}.csv", f"output={output}", *overrides
        )
        return json.loads(output.read_text())["scores"]["all/behavior_r2"]

    assert evaluate("a") == pytest.approx(evaluate("b"))
    assert evaluate("a", "data.behavior_lag_s=0") < 0.3 < 0.7 < evaluate("b", "mode=smooth")


@pytest.mark.parametrize("mode", ["smooth", "filter"])
def test_a_horizon_is_never_ignored(directory, tmp_path, mode):
    with pytest.raises(ls.UserError, match="mode=predict"):
        ls.load(directory / "model.ckpt").infer(directory / "day.npz", mode, horizon=5)
    with pytest.raises(SystemExit, match="mode=predict"):
        run_command(directory, "infer", f"output={tmp_path / 'a.h5'}", f"mode={mode}", "horizon=5")


@pytest.mark.parametrize("ids", [list("abcdefghij"), list(range(100, 110)), None])
def test_tables_and_series_are_matched_by_name(ids):
    inputs = np.random.default_rng(0).normal(size=(24, 14, 2))
    recording = toy_recording(channel_id=ids, inputs=inputs, input_names=["go", "stop"])
    model = quick_fit(recording, "lds")
    expected = model.infer(recording.neural[0], "filter", inputs=inputs[0]).behavior
    table = pd.DataFrame(recording.neural[0], columns=ids).iloc[:, ::-1]
    events = pd.DataFrame(inputs[0], columns=["go", "stop"]).iloc[:, ::-1]
    np.testing.assert_allclose(model.infer(table, "filter", inputs=events).behavior, expected, atol=1e-6)
    stream = model.stream()
    streamed = [stream.step(table.iloc[row], events.iloc[row]).behavior for row in range(14)]
    np.testing.assert_allclose(streamed, expected, atol=1e-4)


def test_a_stream_refuses_rates_in_hz(directory):
    stream, recording = ls.load(directory / "model.ckpt").stream(), read_like_training(directory)
    with pytest.raises(ls.UserError, match="rates in Hz"):
        for counts in recording.neural[:30]:
            stream.step(counts * 25)


def test_an_untrusted_alignment_says_so_wherever_it_is_used(tmp_path, caplog):
    model, data = ls.load(FIXTURES / "nomad.ckpt"), FIXTURES / "recording.h5"
    model.stored["verdict"] |= {"trusted": False, "failed": ["anchoring"]}
    model.save_checkpoint(tmp_path / "a.ckpt")
    arguments = [f"checkpoint={tmp_path / 'a.ckpt'}", f"data.path={data}"]
    for use in (
        lambda: model.infer(data),
        model.stream,
        lambda: cli.main(["infer", *arguments, f"output={tmp_path / 'a.npz'}"]),
        lambda: cli.main(["evaluate", *arguments]),
    ):
        caplog.clear()
        use()
        assert "Do not trust" in caplog.text and "anchoring" in caplog.text
    with np.load(tmp_path / "a.npz") as file:
        assert file["trusted"].item() is model.infer(data).trusted is False


def test_a_pause_is_not_interpolated_and_a_short_gap_is(directory):
    model, neural = ls.load(directory / "model.ckpt"), read_like_training(directory).neural
    gapped = np.concatenate([neural, np.full((3000, 10), np.nan), neural, np.full((100, 10), np.nan), neural])
    rates = model.infer(gapped).rates
    assert np.isfinite(rates[:400]).all() and np.isfinite(rates[3400:]).all()
    assert np.isnan(rates[400 + model.layout.bins : 3400 - model.layout.bins]).all()
    interior = slice(400 - 2 * model.layout.bins)
    np.testing.assert_allclose(rates[interior], model.infer(neural).rates[interior], rtol=1e-4)


def test_the_report_counts_time_from_the_alignment_event():
    recording = replace(toy_recording(condition=np.arange(24) % 2), alignment_offset_s=-0.1)
    factors = np.random.default_rng(0).normal(size=(24, 14, 2))
    factors[::2, 9] += 10
    assert "peaks at 0.08 s from the event" in make_dynamics_sections(recording, {"factors": factors})[0].text
    axes = ls.figures.plot_rates(recording, Inference(recording.neural, factors)).axes[0]
    np.testing.assert_allclose(axes.get_xlim(), (-0.1, 0.18))
