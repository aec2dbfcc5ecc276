"""Unusual sources, settings and recordings. The models are barely trained, since no test measures accuracy."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.helpers import assert_same_outputs, fit_with_uncertainty, toy_recording
from support.sweep_cases import run_in_process

import lfads_suite as ls
from lfads_suite.config import compose
from lfads_suite.data.writers import write_recording
from lfads_suite.models.adaptation.model import AdaptableModel
from lfads_suite.models.ensemble import Ensemble
from lfads_suite.models.nomad.model import Nomad
from lfads_suite.workflows import fitting
from lfads_suite.workflows.api import train_config
from lfads_suite.workflows.members.plan import plan_members
from lfads_suite.workflows.sweep.command import run_sweep


def make_day(seed, **fields):
    return toy_recording(seed=seed, **{"session": f"day{seed}", "channel_id": np.arange(100, 110)} | fields)


def save_model(model, directory, name="source"):
    model.save_checkpoint(path := directory / f"{name}.ckpt")
    return path


def adapt(name, recording, source, finalize=True, **settings):
    config = train_config(name, source=source, max_epochs=1, trainer="cpu", logger="none", **settings)
    data = fitting.make_data(config, [recording])
    fitting.fit_model(config, model := fitting.make_model(config, data), data, finalize=finalize)
    return model


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    return {
        name: save_model(fit_with_uncertainty(make_day(0), name), directory, name)
        for name in ("lfads", "dfine")
    }


@pytest.mark.parametrize("name", ["lfads", "dfine"])
def test_known_inputs_that_the_source_lacks_are_ignored(name, sources):
    recording = make_day(1)
    models = (
        adapt(name, replace(recording, inputs=inputs), sources[name]) for inputs in (None, recording.behavior)
    )
    assert_same_outputs(*(model.infer(recording) for model in models))


def test_a_constant_behaviour_column_counts_as_unlabelled(sources):
    outputs = []
    for value in (0.7, np.nan):  # the float32 mean of 0.7 is not exact
        recording = make_day(1, split=np.repeat(["train", "valid"], [19, 5]))
        recording.behavior[..., 1] = value
        outputs.append(adapt("lfads", recording, sources["lfads"]).infer(recording))
    assert_same_outputs(*outputs)


def test_supervised_has_no_effect_on_a_fine_tuning(sources):
    recording = make_day(1, behavior=None)
    models = (adapt("lfads", recording, sources["lfads"], supervised=flag) for flag in (False, True))
    assert_same_outputs(*(model.infer(recording) for model in models))


def test_the_settings_of_a_kept_decoder_cannot_change(sources):
    with pytest.raises(ls.UserError, match="decoder_features=generator_states differs.*refit_decoder"):
        adapt("lfads", make_day(1), sources["lfads"], decoder_features="generator_states")


def test_a_new_decoder_is_fitted_to_the_final_factors(tmp_path, monkeypatch):
    source = save_model(fit_with_uncertainty(make_day(0, behavior=None)), tmp_path)
    monkeypatch.setattr(
        "lfads_suite.models.adaptation.loss.Teacher.compute_gain", lambda *_: torch.tensor(2.0)
    )
    model = adapt("lfads", recording := make_day(1), source)
    assert_same_outputs(model.infer(recording), model.refit_decoder(recording).infer(recording), 1e-4)


def test_labels_that_cannot_be_used_as_given_are_reported(sources, tmp_path, caplog):
    source, recording = ls.load(sources["lfads"]), make_day(1, split=np.repeat(["train", "valid"], [19, 5]))
    source.layout.behavior_lag_s, recording.behavior[:19] = 0.1, np.nan
    ls.build_modules("lfads", recording, source=save_model(source, tmp_path))
    assert "Only validation trials have behaviour" in caplog.text and "behavior_lag_s=0.1" in caplog.text


def test_an_unfinished_adaptation_is_not_a_source(sources, tmp_path):
    source = save_model(adapt("lfads", make_day(1), sources["lfads"], finalize=False), tmp_path)
    with pytest.raises(ls.UserError, match="unfinished run"):
        adapt("nomad", make_day(2), source)


def test_a_recording_goes_to_the_session_that_has_exactly_its_channels(sources):
    wider = toy_recording(channels=12, channel_id=np.arange(100, 112), session="day1")
    model, source, recording = adapt("lfads", wider, sources["lfads"]), ls.load(sources["lfads"]), make_day(2)
    for data in (recording, [recording.neural[0], recording.neural[1, :5]]):
        assert_same_outputs(model.infer(data), source.infer(data))


def test_a_chain_follows_the_verdict_of_an_ensemble_and_not_of_its_members(sources, tmp_path):
    path = save_model(adapt("nomad", make_day(1), sources["lfads"]), tmp_path)
    ensemble = Ensemble.of([ls.load(path), ls.load(path)])
    for member, anchoring in zip(ensemble.members, (3.0, 9.0), strict=True):
        member.stored["verdict"] |= {"held_out_gain": 1.0, "divergence": 0.0, "anchoring": anchoring}
        member.stored["verdict"]["trusted"] = anchoring > 4
    Nomad.finalize_assembly(ensemble, {})
    config = train_config("nomad", source=save_model(ensemble, tmp_path), trainer="cpu")
    members = fitting.make_members(config, [fitting.make_data(config, [make_day(2)])] * 2)
    assert [member.stored["source"]["untrusted"] for member in members] == [0, 0]


@pytest.mark.parametrize("name", ["lfads", "dfine"])
def test_the_step_reads_nothing_back(name, sources, monkeypatch):
    """Meta tensors have no values, so a host read raises, and so does a tensor that was left on the CPU."""
    model, data = ls.build_modules(name, make_day(1), source=sources[name])
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
    data.store.move_to(torch.device("meta"))
    model.to("meta").set_knobs(model.schedule(1))
    terms = model.loss_terms(data.store.batch(np.arange(8)))
    terms["loss"].backward()
    assert terms["distillation"].is_meta and terms["behavior"].is_meta


@pytest.fixture
def finalized_models(monkeypatch):
    """Whether each model that is finalised has a teacher, and its number of steps in an epoch."""
    calls = []
    monkeypatch.setattr(
        AdaptableModel,
        "restore_factor_scale",
        lambda model, data: calls.append((model.teacher is not None, data.steps_per_epoch)),
    )
    return calls


@pytest.mark.ci
def test_a_sweep_finalises_as_train_does(sources, finalized_models, tmp_path):
    write_recording(tmp_path / "day1.h5", make_day(1))
    overrides = [
        "data=file",
        f"model.source={sources['lfads']}",
        f"data.path={tmp_path / 'day1.h5'}",
        "logger=none",
    ]
    overrides += [f"run_dir={tmp_path / 'sweep'}", "sweep.trials=2", "trainer.max_epochs=1", "trainer=cpu"]
    with pytest.raises(ls.UserError, match="nothing to search"):
        run_sweep(compose("sweep", overrides), run_in_process)
    run_sweep(compose("sweep", [*overrides, "+sweep.space.model.steps=[1,2]"]), run_in_process)
    assert finalized_models == [(True, 1)] * 2
    outputs = (
        ls.load(path).infer(make_day(0)) for path in (tmp_path / "sweep/ensemble.ckpt", sources["lfads"])
    )
    assert_same_outputs(*outputs)


@pytest.mark.ci
def test_compare_finalises_each_adaptation_on_its_own_epochs(sources, finalized_models, tmp_path):
    recording = make_day(1, split=np.repeat(["train", "valid", "test"], [16, 4, 4]))
    recording.behavior[2:16] = np.nan
    settings = {name: {"source": str(sources["lfads"])} for name in ("lfads", "nomad")}
    options = {"seeds": 1, "max_epochs": 1, "batch_size": 4, "trainer": "cpu", "run_dir": tmp_path / "run"}
    ls.compare_models(list(settings), recording, settings=settings, **options)
    assert [step_count for _, step_count in finalized_models] == [
        7,
        4,
    ]  # only the first repeats labelled trials


def test_members_share_one_cut_into_the_windows_of_the_source(tmp_path, caplog):
    rng = np.random.default_rng(0)
    day0, later = (ls.Recording(rng.poisson(0.5, (1500, 10)) * 50.0, bin_s=0.02) for _ in range(2))
    source = ls.fit(
        "lfads", day0, window_s=0.5, max_epochs=1, posterior_samples=0, logger="none", run_dir=tmp_path / "a"
    )
    config = train_config("nomad", source=source, trainer="cpu")
    caplog.clear()
    with caplog.at_level("INFO", "lfads_suite"):
        first, second = plan_members(config, fitting.make_data(config, [later]), 2, [])
    assert first.data.store is second.data.store and first.data.layout.bins == 25
    assert caplog.text.count("multiple of 50") == 1
