"""Fine-tuning LFADS and DFINE from a checkpoint, on the source's channels and on others."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from support.helpers import assert_same_outputs, assert_same_weights, fit_with_uncertainty, toy_recording

import lfads_suite as ls
from lfads_suite import cli, metrics
from lfads_suite.data.writers import write_recording
from lfads_suite.models.ensemble import Ensemble
from lfads_suite.workflows import fitting
from lfads_suite.workflows.api import train_config

CHANNELS = 30
VARIANTS = {
    "lfads": ("lfads", {}),
    "causal": ("lfads", {"causal": True, "supervised": True}),
    "dfine": ("dfine", {}),
    "supervised dfine": ("dfine", {"supervised": True}),
}


def make_day(seed, trial_count=48, channel_count=CHANNELS, **fields):
    return toy_recording(trial_count, 14, channel_count, seed, **{"session": f"day{seed}"} | fields)


def make_drifted_day(seed):
    """A third of the channels carry other channels' activity."""
    recording = make_day(seed)
    return replace(recording, neural=recording.neural[..., np.r_[np.roll(np.arange(10), 3), 10:CHANNELS]])


def compute_r2(model, recording, **arguments):
    return metrics.r_squared(model.infer(recording, **arguments).behavior, recording.behavior)


def fine_tune(recording, source, **settings):
    name = ls.load(source).name
    defaults = {"max_epochs": 30, "batch_size": 16, "trainer": "cpu", "logger": "none"}
    defaults["check_val_every_n_epoch"] = 5  # a validation costs more than an epoch of three steps
    model, data = ls.build_modules(name, recording, source=source, batch_size=16, **settings)
    fitting.fit_model(train_config(name, **defaults), model, data, finalize=True)
    return model


@pytest.fixture(scope="module", params=VARIANTS)
def source(request, tmp_path_factory):
    name, settings = VARIANTS[request.param]
    model = fit_with_uncertainty(
        make_day(0, 96), name, max_epochs=20, batch_size=16, learning_rate=0.03, **settings
    )
    model.save_checkpoint(path := tmp_path_factory.mktemp("source") / "best.ckpt")
    return path


@pytest.mark.parametrize("labelled_count", [0, 8])
def test_fine_tuning_improves_on_the_source(source, labelled_count):
    before, recording, unseen = ls.load(source), make_drifted_day(1), make_drifted_day(2)
    recording.behavior[labelled_count:] = np.nan
    model = fine_tune(recording if labelled_count else replace(recording, behavior=None), source)
    assert model.name == before.name
    for mode in ("smooth", "filter"):
        assert (
            compute_r2(model, unseen, mode=mode)
            > compute_r2(before, unseen, mode=mode) + 0.01 * labelled_count / 8
        )
    bits = [metrics.bits_per_spike(each.infer(unseen).rates, unseen.neural) for each in (before, model)]
    assert bits[1] > bits[0] + 0.02
    torch.testing.assert_close(model.decoders, before.decoders, rtol=0, atol=0)
    assert_same_outputs(model.infer(make_day(0)), before.infer(make_day(0)))


def test_a_session_with_other_channels_leaves_the_earlier_outputs_unchanged(source, tmp_path):
    before, first = ls.load(source), make_day(0)
    fine_tune(make_day(1, channel_count=17), source).save_checkpoint(tmp_path / "new.ckpt")
    model = ls.load(tmp_path / "new.ckpt")
    assert compute_r2(model, make_day(2, channel_count=17)) > 0.7
    for arguments in ({}, {"session": "day0"}, {"mode": "filter", "uncertainty": True}):
        assert_same_outputs(model.infer(first.neural, **arguments), before.infer(first.neural, **arguments))
    outputs = model.stream(session="day0").step(first.neural[0, 0]), before.stream().step(first.neural[0, 0])
    np.testing.assert_array_equal(*(each.behavior for each in outputs))
    with pytest.raises(ls.UserError, match="one of: day1, day0"):
        model.infer(first, session="day9")


def test_other_channels_without_behaviour_get_no_decoder(source):
    recording = make_day(1, channel_count=17, behavior=None)
    output = fine_tune(recording, source).infer(recording)
    assert output.behavior is None and metrics.bits_per_spike(output.rates, recording.neural) > 0.05


@pytest.mark.parametrize("source", ["lfads"], indirect=True)
class TestLfads:
    def test_only_the_session_layers_change(self, source):
        assert_same_weights(fine_tune(make_day(1), source, steps=3).network, ls.load(source).network)

    def test_a_session_of_the_same_name_and_channels_is_replaced(self, source):
        assert fine_tune(make_day(1, session="day0"), source, steps=1).stored["earlier_models"] == []

    def test_a_setting_that_the_weights_depend_on_is_refused(self, source):
        with pytest.raises(ls.UserError, match="factor_dim=5 differs from the source's 3"):
            ls.build_modules("lfads", make_day(1), source=source, factor_dim=5)
        with pytest.raises(ls.UserError, match="holds a lfads model"):
            ls.build_modules("dfine", make_day(1), source=source)

    def test_an_ensemble_through_the_commands(self, source, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        ensemble = Ensemble.of([ls.load(source), ls.load(source)])
        ensemble.save_checkpoint("ensemble.ckpt")
        write_recording("day0.h5", make_day(0))
        write_recording("day1.h5", make_drifted_day(1))
        options = ["model.steps=6", "concurrent_members=1", "logger=none", "run_dir=run"]
        cli.main(["train", "model.source=ensemble.ckpt", "data.path=day1.h5", *options])
        cli.main(["infer", "checkpoint=run/best.ckpt", "data.path=day*.h5", "output=outputs/"])
        model = ls.load("run/best.ckpt")
        assert len(model.members) == 2
        for name, expected in (("day0", ensemble), ("day1", model)):
            with h5py.File(f"outputs/{name}.h5") as file:
                np.testing.assert_allclose(file["rates"], expected.infer(f"{name}.h5").rates, rtol=1e-5)
        assert not np.allclose(model.infer("day1.h5").rates, ensemble.infer("day1.h5").rates, rtol=0.01)
