"""`lfads-suite compare`: the shared split, the scores against independent answers, and its failures."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ortho_group
from sklearn.metrics import r2_score
from support.helpers import build, quick_fit, toy_recording

import lfads_suite as ls
from lfads_suite.cli import main
from lfads_suite.config import compose
from lfads_suite.data.fingerprints import add_fingerprints
from lfads_suite.evaluation.comparison import ComparisonRow, make_difference_table, make_score_table
from lfads_suite.evaluation.resampling import make_estimate
from lfads_suite.metrics import bits_per_spike
from lfads_suite.workflows import fitting
from lfads_suite.workflows.compare import command
from lfads_suite.workflows.compare.runner import ComparisonRunner
from lfads_suite.workflows.compare.settings import CompareSettings

RECORDING = toy_recording(40, 12, 12, condition=np.arange(40) % 2)


def config_of(**changes):
    config = compose("compare", ["trainer=cpu", "trainer.max_epochs=2"])
    return config | {"neuron_groups": 2, "seeds": 2} | changes


def make_runner(*recordings, **changes):
    return ComparisonRunner(CompareSettings.of(config_of(**changes)), recordings, [])


@pytest.fixture
def table_of(tmp_path, monkeypatch):
    """Runs a comparison without its report, which takes most of a tiny one's time."""
    monkeypatch.setattr(command, "write_comparison_report", lambda *_: None)

    def run(*recordings, **changes):
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        command.compare_models(config_of(run_dir=str(directory), **changes), recordings)
        return pd.read_csv(directory / "comparison.csv", index_col="model")

    return run


def test_the_command_writes_every_score_and_survives_failures(tmp_path, capsys):
    fields = {name: getattr(RECORDING, name) for name in ("neural", "behavior", "condition", "bin_s")}
    np.savez(tmp_path / "day.npz", **fields)
    (tmp_path / "=<b>.ckpt").write_text("damaged")
    arguments = [
        "compare",
        f"models=[fa,lds,pca,kalman,meta_kf,nomad,{tmp_path}/=<b>.ckpt]",
        "settings.pca.factor_dim=10",
        "settings.meta_kf.episodes=1",
        *("data=file", f"data.path={tmp_path}/day.npz", f"run_dir={tmp_path}/run"),
        *("trainer=cpu", "trainer.max_epochs=2", "seeds=2", "neuron_groups=2"),
    ]
    main(arguments)
    table = pd.read_csv(tmp_path / "run" / "comparison.csv", index_col="model")
    assert table.supervised.tolist() == [False, False, False, True, True, False, False]
    assert table.seeds.tolist() == [1, 1, 0, 1, 2, 0, 0]
    assert "more latents than the 9 held-in channels" in table.error["pca"]
    assert "settings.nomad.source" in table.error["nomad"] and "damaged" in table.error.iloc[-1]
    for score in (
        "co_bps",
        "forward_bps",
        "behavior_r2",
        "causal_behavior_r2",
        "online_behavior_r2",
        "psth_r2",
        "leave_neuron_out_error",
    ):
        rows = table.loc[["lds", "kalman", "meta_kf"]]
        assert (rows[f"{score}_low"] < rows[score]).all() and (rows[score] < rows[f"{score}_high"]).all()
    assert (
        table.behavior_r2_sd["meta_kf"] > 0 and table.fit_s["lds"] > 0 and np.isnan(table.forward_bps["fa"])
    )
    differences = pd.read_csv(tmp_path / "run" / "differences.csv", index_col=["score", "model", "other"])
    expected = table.co_bps["kalman"] - table.co_bps["fa"]
    assert differences.difference["co_bps", "kalman", "fa"] == pytest.approx(expected, abs=1e-5)
    page = (tmp_path / "run" / "report.html").read_text()
    assert "kalman *" in page and "Paired differences" in page and "<b>" not in page
    assert "kalman *" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="never overwritten"):
        main(arguments)


def test_the_default_models_include_the_gru_only_with_behaviour(table_of, monkeypatch):
    monkeypatch.setattr(ComparisonRunner, "score_model", lambda self, entry, config: entry.fits.append({}))
    assert table_of(RECORDING).index.tolist() == ["smoothing", "fa", "gpfa", "lds", "gru"]
    assert table_of(replace(RECORDING, behavior=None)).index.tolist() == ["smoothing", "fa", "gpfa", "lds"]


@pytest.mark.parametrize("name", ["gru", "lds"])
def test_the_online_score_is_that_of_a_stream_over_the_test_block(name, monkeypatch):
    trial = toy_recording(1, 600, 12)
    continuous = ls.Recording(trial.neural[0], 0.05, behavior=trial.behavior[0])
    runner, models = make_runner(continuous, models=[name], seeds=1, neuron_groups=0), []
    (evaluator,) = runner.evaluators
    measure = evaluator.measure
    monkeypatch.setattr(evaluator, "measure", lambda model: models.append(model) or measure(model))
    runner.score_model(entry := ComparisonRow(name), runner.settings.train_config(name))
    block = slice(evaluator.test.trial_id.min(), evaluator.test.trial_id.max() + evaluator.test.n_bins)
    first_bin = max(block.start - evaluator.test.n_bins, 0)  # the stream starts one window earlier
    decoded = (
        models[0]
        .infer(continuous.neural[first_bin : block.stop], "filter")
        .behavior[block.start - first_bin :]
    )
    expected = r2_score(continuous.behavior[block], decoded)
    assert entry.get_estimate("online_behavior_r2").value == pytest.approx(expected, abs=1e-4)


def test_a_component_with_99_percent_of_the_variance_decodes_at_chance(table_of):
    """Rates (20 + 10 W, 5 + S) for independent balanced signs, where S is what is to be decoded."""
    w, s = np.tile([[1, 1, -1, -1], [1, -1, 1, -1]], 100)[:, :, None] * np.ones(4)
    split = np.repeat(["train", "valid", "test"], [240, 80, 80])
    recording = ls.Recording(np.stack([20 + 10 * w, 5 + s], -1), 0.5, behavior=s, split=split)
    plain = {"name": "pca", "smoothing_s": 0, "square_root": False}
    settings = {"first": plain | {"factor_dim": 1}, "both": plain | {"factor_dim": 2}}
    table = table_of(recording, models=["first", "both"], settings=settings)
    assert table.variance_explained["first"] == pytest.approx(100 / 101, abs=1e-4)
    assert abs(table.behavior_r2["first"]) < 0.01 and table.behavior_r2_high["first"] < 0.02
    assert table.behavior_r2["both"] > 0.999


@pytest.fixture(scope="module")
def evaluated():
    (evaluator,) = make_runner(
        RECORDING, neuron_groups=100, psth_smoothing_s=0, decoder_lags=[0, 2]
    ).evaluators
    model = quick_fit(evaluator.trials, "lds", factor_dim=3)
    return evaluator, model, evaluator.measure(model)


def test_scores_equal_direct_calculations(evaluated):
    evaluator, model, estimates = evaluated
    test, others = (
        evaluator.trials.select((evaluator.trials.split == "test") == flag) for flag in (True, False)
    )
    rates, heldout, errors = model.infer(test).rates, test.heldout, []
    for channel in np.flatnonzero(~heldout):
        neural = test.neural.copy()
        neural[..., channel] = np.nan
        errors.append(model.infer(neural).rates[..., channel] - test.neural[..., channel])
    true, predicted = (
        np.concatenate([values[trials.condition == condition].mean(0) for condition in (0, 1)])
        for values, trials in ((others.neural, others), (rates, test))
    )
    expected = {
        "co_bps": bits_per_spike(rates[..., heldout], test.neural[..., heldout]),
        "forward_bps": bits_per_spike(model.infer(test, mode="predict").rates, test.neural),
        "leave_neuron_out_error": np.sqrt(np.mean(np.square(errors))),
        "psth_r2": r2_score(true, predicted),
    }
    assert {name: estimates[name].value for name in expected} == pytest.approx(expected, abs=1e-4)


def test_scores_do_not_change_when_factors_are_rotated(evaluated, monkeypatch):
    evaluator, model, estimates = evaluated
    rotation, predict = ortho_group.rvs(3, random_state=0), model.predict

    def rotated(*arguments):
        prediction = predict(*arguments)
        return replace(prediction, factors=prediction.factors @ prediction.factors.new_tensor(rotation))

    monkeypatch.setattr(model, "predict", rotated)
    measured = evaluator.measure(model)
    del measured["online_behavior_r2"]  # the model's own decoder was fitted before the rotation
    for name, values in measured.items():
        np.testing.assert_allclose(
            values.compute_interval(), estimates[name].compute_interval(), atol=1e-4, err_msg=name
        )


def test_pairing_resolves_a_difference_that_the_intervals_hide():
    trials = np.random.default_rng(0).normal(size=100)
    entries = [
        ComparisonRow(
            label,
            fits=[{"co_bps": make_estimate(trials.mean() + shift, (trials.sum() - trials) / 99 + shift)}],
        )
        for label, shift in (("a", 0.01), ("b", 0))
    ]
    table = make_score_table(entries)
    assert table.co_bps_high[0] - table.co_bps_low[0] == pytest.approx(2 * 1.96 * trials.std() / 10, rel=0.35)
    assert make_difference_table(entries).loc[0, ["low", "high"]].tolist() == pytest.approx([0.01, 0.01])


@pytest.mark.slow
@pytest.mark.ci
def test_the_dimension_is_chosen_without_the_test_trials():
    (evaluator,) = make_runner(RECORDING).evaluators
    scrambled = evaluator.trials.neural.copy()
    scrambled[evaluator.trials.split == "test"] = np.random.default_rng(0).poisson(
        3, evaluator.test.neural.shape
    )
    entries = []
    for recording in (evaluator.trials, replace(evaluator.trials, neural=scrambled)):
        runner = make_runner(recording, models=["fa"], factor_dims=[1, 2, 50], neuron_groups=0)
        runner.score_model(entry := ComparisonRow("fa"), runner.settings.train_config("fa"))
        entries.append(entry)
    assert entries[0].validation == entries[1].validation and list(entries[0].validation) == [1, 2]
    assert entries[0].factor_dim == 2 and "more latents" in entries[0].notes[0]


def test_continuous_data_is_tested_on_blocks_apart_from_the_rest():
    continuous = ls.Recording(RECORDING.neural.reshape(-1, 12), 0.05)
    trials = make_runner(continuous).evaluators[0].trials
    test = trials.split == "test"
    assert np.abs(trials.trial_id[test, None] - trials.trial_id[~test]).min() >= 2 * trials.n_bins


@pytest.mark.slow
@pytest.mark.ci
def test_whole_sessions_are_held_out(table_of):
    named = [
        toy_recording(20, 12 - i, 12, i, session=name, channel_id=np.arange(12))
        for i, name in enumerate("abc")
    ]
    named[2] = replace(named[2], neural=named[2].neural[..., ::-1], channel_id=np.arange(12)[::-1])
    (evaluator,) = make_runner(*named, heldout_sessions=["c"]).evaluators
    np.testing.assert_array_equal(evaluator.test.neural[:][:, :10], named[2].neural[..., ::-1])
    assert (
        evaluator.trials.n_trials == 60
        and table_of(*named, models=["fa"], heldout_sessions="c").behavior_r2["fa"] > 0.7
    )
    with pytest.raises(ls.UserError, match="The data has: a, b, c"):
        make_runner(*named, heldout_sessions=["d"])
    with pytest.raises(ls.UserError, match="differ in their channels"):
        make_runner(named[0], toy_recording(session="d"), heldout_sessions=["d"])


@pytest.mark.slow
@pytest.mark.ci
def test_sessions_with_different_channels_are_scored_together(table_of):
    table = table_of(RECORDING, toy_recording(channels=15, session="b"), models=["fa", "kalman"])
    assert (table.behavior_r2 > 0.7).all()


@pytest.mark.slow
@pytest.mark.ci
def test_a_checkpoint_is_never_scored_on_its_training_trials(table_of, tmp_path):
    recording, path = replace(RECORDING, heldout=np.arange(12) < 3), str(tmp_path / "fa.ckpt")
    model = quick_fit(recording, "fa")
    (trials,) = build(recording, "fa")[2].store.recordings
    model.stored["seen"] = add_fingerprints({}, trials, trials.split)
    model.save_checkpoint(tmp_path / "fa.ckpt")
    row = table_of(RECORDING, models=[path]).loc[path]
    assert row.co_bps > 0 and row.note == "Its epoch was selected on the test trials."
    assert "fitted to some of the test trials" in table_of(RECORDING, models=[path, "fa"], seed=1).error[path]
    aligned = table_of(RECORDING, models=["nomad", "fa"], settings={"nomad": {"source": path}}, seed=1)
    assert aligned.error["nomad"].startswith("Its source: It was fitted to some of the test trials")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models": ["gpfaa"]}, "neither a model nor a checkpoint"),
        ({"models": ["fa", "fa"]}, "lists one twice"),
        ({"settings": {"fa": {"factor_dims": 3}}}, "Did you mean settings.fa.factor_dim"),
        ({"settings": {"dfine": {"factor_dim": 3}}}, "not listed"),
        ({"models": ["nomad"]}, "No model could be scored"),
    ],
)
def test_mistakes_get_a_message(table_of, changes, message):
    with pytest.raises(ls.UserError, match=message):
        table_of(RECORDING, **{"models": ["fa"]} | changes)


@pytest.mark.gpu
def test_a_comparison_on_a_gpu(table_of):
    trainer = config_of()["trainer"] | {"accelerator": "gpu"}
    table = table_of(RECORDING, models=["fa", "kalman", "meta_kf"], trainer=trainer)
    assert table.error.isna().all() and (table.behavior_r2 > 0.7).all()


@pytest.mark.parametrize("heldout_sessions", [[], ["b"]])
def test_a_causal_model_trains_on_the_windows_that_train_gives_it(heldout_sessions, monkeypatch):
    rng = np.random.default_rng(0)
    recordings = [ls.Recording(rng.poisson(1.0, (6000, 6)), 0.05, session=name) for name in "ab"]
    runner = make_runner(*recordings, heldout_sessions=heldout_sessions)
    monkeypatch.setattr(fitting, "fit_model", lambda *_: None)
    config = runner.settings.train_config("lfads")
    (short,), (long,) = (
        runner._fit(config | {"model": config["model"] | {"causal": causal}}, 0).data
        for causal in (False, True)
    )
    expected = build(recordings[0], causal=True, batch_size=32)[2]
    assert short.layout.bins == runner.together.layout.bins == 30
    assert (long.layout.bins, long.batch_size) == (expected.layout.bins, expected.batch_size) == (120, 8)
    for before, after in zip(short.recordings, long.recordings, strict=True):
        np.testing.assert_array_equal(after.heldout, before.heldout)
        for split in () if heldout_sessions else ("train", "valid"):
            allowed, used = (
                {
                    start + offset
                    for start in each.trial_id[each.split == split]
                    for offset in range(each.n_bins)
                }
                for each in (before, after)
            )
            assert used <= allowed and len(used) > 0.9 * len(allowed)
