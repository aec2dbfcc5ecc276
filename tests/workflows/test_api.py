"""`evaluate_model`, `compare_models` and `run_sweep` give what their commands give."""

import json
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import r2_score
from support.helpers import toy_recording
from support.sweep_cases import read_trials, run_in_process

import lfads_suite as ls
from lfads_suite.cli import main
from lfads_suite.data.writers import write_recording
from lfads_suite.models.fa import MODEL as FactorAnalysis
from lfads_suite.workflows.compare import command as compare_command
from lfads_suite.workflows.sweep import command as sweep_command
from lfads_suite.workflows.sweep import results as sweep_results

RECORDING = toy_recording(40, 12, 12, session="day")
UNSEEN = toy_recording(20, 12, 12, seed=1, session="later")


@pytest.fixture(autouse=True)
def skip_reports(tmp_path, monkeypatch):
    """The reports take most of a tiny run's time, and the workers' imports most of a tiny sweep's."""
    monkeypatch.setattr(compare_command, "write_comparison_report", lambda *_: None)
    monkeypatch.setattr(sweep_results, "write_sweep_report", lambda *_: None)
    monkeypatch.setattr(
        "lfads_suite.workflows.sweep.run", partial(sweep_command.run_sweep, run_segments=run_in_process)
    )
    monkeypatch.chdir(tmp_path)
    write_recording("day.h5", RECORDING)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ls.fit("fa", RECORDING, run_dir=tmp_path_factory.mktemp("run"), logger="none", decoder="linear")


def test_evaluate_model_scores_unseen_data(model):
    scores = ls.evaluate_model(model.run_dir / "best.ckpt", UNSEEN)
    expected = r2_score(UNSEEN.behavior.reshape(-1, 2), model.infer(UNSEEN).behavior.reshape(-1, 2))
    low, high = scores.intervals["all/behavior_r2"]
    assert isinstance(scores, dict) and scores["all/behavior_r2"] == pytest.approx(expected, abs=1e-5)
    assert low < expected < high and not scores.caveats
    both = ls.evaluate_model(model, [UNSEEN, UNSEEN])
    assert both["all/behavior_r2/later"] == both["all/behavior_r2/later (1)"] == both["all/behavior_r2"]


def test_evaluate_model_separates_training_data_as_the_command_does(model, caplog):
    scores = ls.evaluate_model(model, RECORDING)
    assert "32 train, 8 valid, 0 test" in caplog.text and "test/behavior_r2" not in scores
    main(
        [
            "evaluate",
            f"checkpoint={model.run_dir}/best.ckpt",
            "data.path=day.h5",
            "output=a.json",
            "device=cpu",
        ]
    )
    summary = json.loads(Path("a.json").read_text())
    assert summary == {"scores": scores, "intervals": scores.intervals, "caveats": scores.caveats}


def test_behavior_with_another_lag_than_the_models_is_reported(model, caplog):
    lagged, message = replace(UNSEEN, read_settings={"behavior_lag_s": 0.1}), "'later' has behavior_lag_s=0.1"
    model.calibrate_uncertainty(lagged)
    assert message in caplog.text
    assert message in ls.evaluate_model(model, lagged).caveats[0]
    assert message in ls.compare_models([model], lagged, neuron_groups=0).note[0]
    assert not ls.evaluate_model(model, replace(lagged, behavior=None)).caveats


def test_build_modules_takes_the_length_of_a_cosine_schedule():
    model, _ = ls.build_modules("gru", RECORDING, scheduler="cosine", max_epochs=7)
    assert model.configure_optimizers()["lr_scheduler"]["scheduler"].T_max == 7


def test_compare_models_gives_the_commands_table():
    settings = {"small": {"factor_dim": 2}}
    models = {"pca": "pca", "small": FactorAnalysis}
    table = ls.compare_models(models, RECORDING, settings=settings, neuron_groups=2, trainer="cpu", seed=3)
    overrides = "models=[pca,small] settings.small.name=fa settings.small.factor_dim=2 neuron_groups=2 seed=3"
    main(["compare", *overrides.split(), "data.path=day.h5", "trainer=cpu", "run_dir=command"])
    expected = pd.read_csv("command/comparison.csv")
    assert table.model.tolist() == ["pca", "small"] and table.factor_dim[1] == 2
    for name in ("co_bps", "behavior_r2_low", "leave_neuron_out_error"):
        np.testing.assert_allclose(table[name], expected[name], rtol=1e-4)
    assert (table.attrs["run_dir"] / "differences.csv").exists()


def test_compare_models_refuses_a_model_that_was_fitted_to_the_test_trials(model):
    table = ls.compare_models(["pca", model, model.run_dir / "best.ckpt"], RECORDING, seed=5, neuron_groups=0)
    assert table.model[1] == "trained fa" and table.error[0] == ""
    assert all("fitted to some of the test trials" in error for error in table.error[1:])
    assert ls.compare_models([model], UNSEEN, neuron_groups=0).behavior_r2[0] > 0.5


def test_run_sweep_equals_the_command_and_resumes(tmp_path):
    recording = replace(RECORDING, read_settings={"bin_s": 0.02})
    settings = {
        "space": {"factor_dim": [1, 2, 4]},
        "smoothing_s": 0.02,
        "logger": "none",
        "decoder": "linear",
    }
    best = ls.run_sweep("fa", recording, trials=2, run_dir="python", **settings)
    overrides = "model=fa +sweep.space.model.factor_dim=[1,2,4] model.smoothing_s=0.02 model.decoder=linear"
    main(
        ["sweep", *overrides.split(), "sweep.trials=2", "logger=none", "data.path=day.h5", "run_dir=command"]
    )
    trials, expected = read_trials(best.run_dir), read_trials(tmp_path / "command")
    pd.testing.assert_frame_equal(trials.drop(columns="train_s"), expected.drop(columns="train_s"))
    assert "model.smoothing_s" not in trials and best.settings.factor_dim == trials["model.factor_dim"][0]
    assert best.layout.get_read_settings()["bin_s"] == 0.02

    ls.run_sweep("fa", recording, trials=3, run_dir="python", resume=True, **settings)
    assert len(read_trials(best.run_dir)) == 3 and not list(tmp_path.glob(".recordings*"))
    with pytest.raises(SystemExit, match="came from Python"):
        main(["sweep", "run_dir=python", "resume=true"])
    main(["train", "--config-dir", "python", "experiment=best", "data.path=day.h5", "run_dir=again"])
    stored = yaml.safe_load((tmp_path / "again/config.yaml").read_text())
    assert stored["model"]["factor_dim"] == read_trials(best.run_dir)["model.factor_dim"][0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ls.evaluate_model(3, RECORDING), "trained model or the path"),
        (lambda: ls.evaluate_model("a.ckpt", RECORDING.neural), "needs a Recording"),
        (lambda: ls.compare_models(["fa", "fa"], RECORDING), "fa twice"),
        (lambda: ls.compare_models(["fa", 3], RECORDING), "models holds 3"),
        (lambda: ls.compare_models(["fa"], RECORDING, factor_dim=2), "setting of one model"),
        (lambda: ls.compare_models(["fa"], RECORDING, sedes=2), "Did you mean seeds"),
        (lambda: ls.compare_models(["fa"], RECORDING, logger="none"), "no setting 'logger'"),
        (lambda: ls.compare_models(["fa"], RECORDING, settings={"fa": {"factr_dim": 2}}), "factor_dim"),
        (lambda: ls.run_sweep("fa", RECORDING, space={"factr_dim": [1, 2]}), "factor_dim"),
        (lambda: ls.run_sweep("fa", RECORDING, space=[1, 2]), "must be a dict"),
        (lambda: ls.run_sweep("fa", RECORDING, sweep="grid"), "no sweep 'grid'"),
        (lambda: ls.fit("fa", RECORDING, trials=2), "trials"),
        (lambda: ls.fit(None, RECORDING), "must be a name"),
        (lambda: ls.fit("fa", RECORDING, max_time=timedelta(minutes=1)), "max_time=.* cannot be stored"),
        (lambda: ls.build_modules("gru", RECORDING, scheduler="cosine"), "requires max_epochs"),
        (lambda: ls.build_modules("gru", RECORDING, max_epochs=3), "does not use trainer.max_epochs"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ls.UserError, match=message):
        call()
