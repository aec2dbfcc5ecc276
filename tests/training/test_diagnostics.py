"""Each diagnostic appears in a run that has its fault, and none in runs that are sound."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.helpers import build, fit, toy_recording

import lfads_suite as ls
from lfads_suite.evaluation.scores import score
from lfads_suite.training.diagnostics import collect_diagnostics, diagnose_fit, measure_correlation
from lfads_suite.workflows import fitting

RECORDING = toy_recording(60, 12, 16)
NOISE = replace(RECORDING, neural=np.random.default_rng(1).poisson(1.0, (60, 12, 16)))
QUICK = {"batch_size": 48, "learning_rate": 0.03, "plateau_steps": 10, "max_epochs": 200}
UNREGULARIZED = dict.fromkeys(
    ["dropout", "weight_decay", "jitter_s", "kl_ic_weight", "kl_input_weight", "read_out_precision"], 0.0
) | {"coordinated_dropout": 0.0, "channel_dropout": 0.0}


def diagnose(recording, name, **settings):
    config, model, data = build(recording, name, **settings)
    if "decoder" in config["model"]:
        model.settings.decoder, model.settings.decoder_lags = "linear", [0]
    fitting.fit_model(config, model, data, finalize=True)
    return collect_diagnostics(model, *score(model, data.store.recordings[0]).scores())


@pytest.fixture(scope="module")
def short_fit():
    config, model, data = build(replace(RECORDING, behavior=None), **QUICK | {"max_epochs": 30})
    fitting.fit_model(config, model, data)
    model.settings.kl_ic_weight = 2.0
    return model, data


def get_names(diagnostics):
    return {diagnostic.name for diagnostic in diagnostics}


@pytest.mark.parametrize(
    ("name", "settings"),
    [("smoothing", {}), ("fa", {}), ("lds", {"max_epochs": 100}), ("kalman", {}), ("lfads", QUICK)],
)
def test_noise_is_at_chance_and_a_signal_has_no_fault(name, settings):
    assert diagnose(RECORDING, name, **settings) == []
    noise = NOISE if name == "kalman" else replace(NOISE, behavior=None)
    assert "chance_level" in get_names(diagnose(noise, name, **settings))


def test_behavior_that_is_unrelated_to_the_activity_is_at_chance():
    (diagnostic,) = diagnose(replace(RECORDING, behavior=toy_recording(60, 12, seed=1).behavior), "fa")
    assert diagnostic.name == "chance_level" and "data.behavior_lag_s" in diagnostic.hint


def test_the_correlation_of_the_true_rates_has_its_expected_value():
    """For rates of 1 or 3 with equal chance, the counts' variance is 3 and the rates' is 1."""
    rng = np.random.default_rng(0)
    rates = rng.choice([1.0, 3.0], (200, 20, 10))
    _, model, data = build(ls.Recording(rng.poisson(rates), 0.02, behavior=rates), "fa")
    model.predict_for_validation = lambda batch: SimpleNamespace(rates=batch.behavior)
    assert measure_correlation(model, data.store, "train").value == pytest.approx(3**-0.5, abs=0.03)


def test_a_large_model_without_regularization_overfits_few_trials():
    sizes = {
        "generator_dim": 48,
        "ic_encoder_dim": 32,
        "ic_dim": 16,
        "factor_dim": 16,
        "inferred_input_dim": 0,
    }
    settings = QUICK | UNREGULARIZED | sizes | {"patience": None, "plateau_steps": 1000, "max_epochs": 150}
    found = diagnose(toy_recording(10, 12, 24, behavior=None), "lfads", **settings, valid_fraction=0.5)
    assert get_names(found) == {"overfitting"} and "model.dropout (now 0.0)" in found[0].hint


def test_more_factors_than_the_trials_support_overfit():
    rng = np.random.default_rng(0)
    rates = np.exp(0.2 * rng.normal(size=(15, 8, 1)) * rng.normal(size=300))
    found = diagnose(ls.Recording(rng.poisson(rates), 0.02), "pca", factor_dim=60, smoothing_s=0.0)
    assert any(each.name == "overfitting" and "model.factor_dim (now 60)" in each.hint for each in found)


def test_a_heavy_kl_weight_collapses_the_posterior():
    settings = QUICK | {"patience": None, "max_epochs": 60, "plateau_steps": 1000, "inferred_input_dim": 0}
    *_, diagnostic = diagnose(replace(RECORDING, behavior=None), "lfads", **settings, kl_ic_weight=100.0)
    assert (diagnostic.name, diagnostic.hint) == (
        "posterior_collapse",
        "Lower model.kl_ic_weight (now 100.0).",
    )


@pytest.mark.parametrize(
    ("reconstruction_change", "final_kl", "expected"),
    [(50, 9.0, ["overfitting"]), (-50, 9.0, []), (50, 0.2, ["posterior_collapse"])],
)
def test_a_fall_after_the_best_epoch_is_named_by_its_cause(
    short_fit, reconstruction_change, final_kl, expected
):
    model, data = short_fit
    best = model.training_state.history[model.training_state.best_epoch - 1]
    later = best | {"valid/score": best["valid/score"] - 1, "valid/kl_ic": final_kl}
    later["train/reconstruction"] += reconstruction_change
    model.training_state.history[30:] = [later] * 30
    assert [each["name"] for each in diagnose_fit(model, data.store)] == expected


def test_an_unused_controller_is_never_drawn_and_is_a_fault_only_above_the_elbos_weight():
    settings = QUICK | {"patience": None, "max_epochs": 60, "decoder": "linear"}
    config, model, data = build(RECORDING, **settings, kl_input_weight=300.0)
    fitting.fit_model(config, model, data, finalize=True)
    assert not ls.figures.plot_inferred_inputs(RECORDING, model.infer(RECORDING)).axes
    assert model.stored["diagnostics"][-1]["hint"] == "Lower model.kl_input_weight (now 300.0)."
    model.settings.kl_input_weight = 1.0
    assert "posterior_collapse" not in {each["name"] for each in diagnose_fit(model, data.store)}


def test_an_ensemble_has_the_faults_of_half_its_members():
    def make_member(*names):
        faults = [{"name": name, "evidence": "Evidence.", "hint": "Hint."} for name in names]
        return SimpleNamespace(stored={"diagnostics": faults}, supervised=False)

    members = [
        make_member(),
        make_member("overfitting"),
        make_member("not_converged", "overfitting"),
        make_member(),
    ]
    assert collect_diagnostics(SimpleNamespace(members=members), {}, {}) == [
        ("overfitting", "This affects 2 of 4 members, such as member 1. Evidence.", "Hint.")
    ]


@pytest.mark.parametrize("source", [None, "day0.ckpt"])
def test_an_adapted_model_at_chance_is_told_to_check_the_column_order(source):
    model = SimpleNamespace(stored={}, supervised=False, settings=SimpleNamespace(source=source))
    (diagnostic,) = collect_diagnostics(model, {"valid/behavior_r2": -1.0}, {})
    assert ("column order" in diagnostic.hint) == bool(source)


def test_a_short_run_is_not_converged_in_the_summary_the_terminal_and_the_report(tmp_path, capsys):
    fit(tmp_path, replace(RECORDING, behavior=None), **QUICK | {"max_epochs": 12})
    summary = json.loads((tmp_path / "summary.json").read_text())
    details, page = summary["diagnostic_details"][-1], (tmp_path / "report.html").read_text(encoding="utf-8")
    assert summary["diagnostics"][-1] == "not_converged" and "trainer.max_epochs" in details["hint"]
    assert details["evidence"] in capsys.readouterr().err
    assert page.index(details["evidence"]) < page.index("<h2>Scores")
