"""`infer(uncertainty=True)`: posterior variances against independent answers, coverage, and missing input."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import torch
from support.helpers import assert_same_outputs, fit_with_uncertainty, toy_recording

import lfads_suite as ls
from lfads_suite.cli import main
from lfads_suite.data.batch import Batch
from lfads_suite.inference import chunks
from lfads_suite.inference.seen_rows import find_seen_rows
from lfads_suite.models.ensemble import Ensemble

VARIANTS = {
    **{name: {"name": name} for name in ("pca", "fa", "gpfa", "lds", "plds", "kalman", "dfine", "lfads")},
    "meta_kf": {"name": "meta_kf", "episodes": 2, "learner_dim": 8, "max_epochs": 1},
    "causal_lfads": {"name": "lfads", "causal": True, "supervised": True},
    "supervised_dfine": {"name": "dfine", "supervised": True},
}
LINEAR = {"decoder": "linear"}
NAMES = ("rates", "factors", "behavior")
TRAIN = toy_recording(300, channels=12, heldout=np.arange(12) < 2)
TEST = toy_recording(150, channels=12, seed=1)


@cache
def get_model(variant):
    settings = {"batch_size": 16, "valid_fraction": 0.7} | VARIANTS[variant]
    return fit_with_uncertainty(TRAIN, **settings | ({} if variant in ("kalman", "meta_kf") else LINEAR))


def compute_coverage(output, recording):
    return np.mean(np.abs(output.behavior - recording.behavior) <= 1.645 * output.behavior_std)


def make_batch(neural):
    neural = torch.tensor(neural, dtype=torch.float32)
    shown = (~neural.isnan() & torch.tensor(~TRAIN.heldout)).float()
    batch = Batch.unscored(neural.nan_to_num(), shown, torch.zeros(len(neural), dtype=torch.int64))
    return batch._replace(needs_variances=True)


@pytest.mark.parametrize("variant", VARIANTS)
def test_intervals_cover_new_trials_and_leave_the_means_unchanged(variant):
    model = get_model(variant)
    for mode in model.modes:
        plain, output = (model.infer(TEST, mode, uncertainty=flag) for flag in (False, True))
        assert_same_outputs(plain, output, 1e-5)
        assert plain.rates_std is None and plain.extras.keys() == output.extras.keys()
        for name in NAMES:
            std = getattr(output, f"{name}_std")
            assert std.shape == getattr(output, name).shape and (std > 0).all() and np.isfinite(std).all()
        assert 0.85 < compute_coverage(output, TEST) < (1 if mode == "predict" else 0.95), mode


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("missing", [np.s_[:, 3:11], np.s_[..., 4:]], ids=["bins", "channels"])
def test_missing_input_raises_the_std(variant, missing):
    model, neural = get_model(variant), TEST.neural[:40].copy()
    neural[missing] = np.nan
    for mode in set(model.modes) - {"predict"}:
        complete, partial = (model.infer(each, mode, uncertainty=True) for each in (TEST.neural[:40], neural))
        for name in NAMES:
            before, after = (getattr(each, f"{name}_std")[:, 5:9].mean() for each in (complete, partial))
            assert after > before, (mode, name)


@pytest.mark.parametrize("variant", ["lds", "plds", "kalman", "dfine", "lfads", "causal_lfads"])
def test_a_causal_std_does_not_depend_on_later_bins_or_other_trials(variant):
    model, neural = get_model(variant), TEST.neural[:3].copy()
    expected = model.infer(neural, "filter", uncertainty=True)
    neural[0, 8:10], neural[0, 10:] = np.nan, 1
    output = model.infer(neural[0], "filter", uncertainty=True)
    for name in NAMES:
        np.testing.assert_allclose(
            getattr(output, f"{name}_std")[:8], getattr(expected, f"{name}_std")[0, :8], 1e-3
        )


@pytest.mark.parametrize("variant", ["lds", "plds"])
@pytest.mark.parametrize("mode", ["smooth", "filter", "predict"])
def test_without_data_the_posterior_variance_is_that_of_the_prior(variant, mode):
    model = get_model(variant)
    with torch.no_grad():
        variances = model.predict(make_batch(np.full((1, 6, 12), np.nan)), mode, 2).extras["factors_variance"]
    covariance = model.initial_covariance
    for variance in variances[0]:
        torch.testing.assert_close(variance.double(), covariance.diagonal(), rtol=1e-3, atol=1e-6)
        covariance = model.transition @ covariance @ model.transition.T + model.covariance


def test_an_ensemble_adds_the_spread_of_its_members_and_keeps_its_calibration(tmp_path):
    members = [get_model("dfine"), fit_with_uncertainty(TRAIN, "dfine", seed=5, **LINEAR)]
    ensemble, batch = Ensemble.of(members), make_batch(TEST.neural[:3])
    with torch.no_grad():
        combined, *parts = (model.predict(batch, "filter", 1).series() for model in (ensemble, *members))
    spread = (parts[0]["rates"] - parts[1]["rates"]).square() / 4
    expected = (parts[0]["rates_variance"] + parts[1]["rates_variance"]) / 2 + spread
    torch.testing.assert_close(combined["rates_variance"], expected, rtol=1e-3, atol=1e-4)

    ensemble.calibrate_uncertainty(toy_recording(100, channels=12, seed=2)).save_checkpoint(
        tmp_path / "a.ckpt"
    )
    assert 0.85 < compute_coverage(ls.load(tmp_path / "a.ckpt").infer(TEST, uncertainty=True), TEST) < 0.95
    assert "uncertainty" not in ensemble.stored


@pytest.mark.parametrize("member_count", [1, 2])
def test_refit_decoder_recalibrates_the_behavior(member_count):
    model = get_model("lds") if member_count == 1 else Ensemble.of([get_model("lds")] * 2)
    train, test = (replace(each, behavior=100 * each.behavior[..., :1]) for each in (TRAIN, TEST))
    refitted = model.refit_decoder(train, "linear", valid_fraction=0.6)
    assert 0.85 < compute_coverage(refitted.infer(test, "filter", uncertainty=True), test) < 0.95


def test_heavy_tailed_errors_of_a_continuous_recording_are_covered(monkeypatch):
    recording = toy_recording(1, 9000, 12)
    behavior = recording.behavior[0] + 0.2 * np.random.default_rng(0).standard_t(2, (9000, 2))
    train, test = (
        ls.Recording(recording.neural[0, bins], 0.02, behavior[bins]) for bins in np.s_[:6000, 6000:]
    )
    model = fit_with_uncertainty(train, "lds", **LINEAR)
    for mode in ("smooth", "filter"):
        expected = model.infer(test, mode, uncertainty=True)
        assert 0.86 < compute_coverage(expected, test) < 0.94
    monkeypatch.setattr(chunks, "CAUSAL_CHUNK_BINS", 700)
    np.testing.assert_allclose(
        model.infer(test, "filter", uncertainty=True).rates_std, expected.rates_std, 1e-3
    )


def test_rates_std_follows_the_units_the_channel_order_and_the_padding_of_the_input():
    in_counts = replace(TRAIN, channel_id=np.arange(12) + 10)
    expected = fit_with_uncertainty(in_counts, "fa", **LINEAR).infer(TEST.neural, uncertainty=True)
    model = fit_with_uncertainty(replace(in_counts, neural=50 * TRAIN.neural), "fa", **LINEAR)
    lengths = np.r_[9, np.full(149, 14)]
    flipped = ls.Recording(
        50 * TEST.neural[..., ::-1], 0.02, channel_id=in_counts.channel_id[::-1], lengths=lengths
    )
    output = model.infer(flipped, uncertainty=True)
    np.testing.assert_allclose(output.rates_std[1:], 50 * expected.rates_std[1:, :, ::-1], rtol=1e-3)
    assert np.isnan(output.behavior_std[0, 9:]).all() and np.isfinite(output.behavior_std[0, :9]).all()


def test_nomad_without_behavior_inherits_the_calibration_of_its_source(tmp_path, caplog):
    get_model("lfads").save_checkpoint(tmp_path / "a.ckpt")
    model = fit_with_uncertainty(
        replace(TEST, behavior=None), "nomad", source=tmp_path / "a.ckpt", max_epochs=1
    )
    assert np.isfinite(model.infer(TEST, "filter", uncertainty=True).behavior_std).all()
    assert "another session's behaviour" in caplog.text


def test_a_model_without_a_posterior_or_a_calibration_raises():
    with pytest.raises(ls.UserError, match="smoothing has none"):
        fit_with_uncertainty(TRAIN, "smoothing", **LINEAR).infer(TEST, uncertainty=True)
    old = Path(__file__).parents[1] / "fixtures" / "format_1"
    recalibrated = get_model("kalman").calibrate(TRAIN.select(slice(8)))
    for model, recording in (
        (ls.load(old / "lds.ckpt"), ls.read(old / "recording.h5")),
        (recalibrated, TEST),
    ):
        with pytest.raises(ls.UserError, match="calibrate_uncertainty"):
            model.infer(recording, uncertainty=True)
        assert (
            model.calibrate_uncertainty(recording).infer(recording, uncertainty=True).behavior_std is not None
        )


@pytest.mark.parametrize("suffix", ["h5", "npz", "mat", "nwb"])
def test_the_infer_command_writes_the_stds(tmp_path, suffix):
    model, path = get_model("lds"), tmp_path / f"output.{suffix}"
    model.save_checkpoint(tmp_path / "a.ckpt")
    np.savez(tmp_path / "a.npz", neural=TEST.neural[:4], bin_s=0.02)
    main(
        [
            "infer",
            f"checkpoint={tmp_path}/a.ckpt",
            f"data.path={tmp_path}/a.npz",
            f"output={path}",
            "uncertainty=true",
        ]
    )
    expected = model.infer(TEST.neural[:4], uncertainty=True)
    for name in (f"{name}_std" for name in NAMES):
        if suffix in ("h5", "nwb"):
            with h5py.File(path) as file:
                values = file[name if suffix == "h5" else f"processing/lfads_suite/{name}/data"][:]
        else:
            values = (scipy.io.loadmat if suffix == "mat" else np.load)(path)[name]
        np.testing.assert_allclose(values.ravel(), getattr(expected, name).ravel(), rtol=1e-5)


@pytest.mark.parametrize("shape", [(40, 14), (1, 1500)])
def test_calibration_leaves_out_the_data_that_was_fitted(shape):
    recording = toy_recording(*shape)
    if shape[0] == 1:
        recording = ls.Recording(recording.neural[0], 0.02, behavior=recording.behavior[0])
    model = fit_with_uncertainty(recording, "pca", **LINEAR)
    is_fitted = find_seen_rows(model, recording)[0]
    shifted = recording.behavior.copy()
    shifted[is_fitted] += 100
    expected, actual = (
        model.calibrate_uncertainty(each).infer(recording, uncertainty=True).behavior_std
        for each in (recording, replace(recording, behavior=shifted))
    )
    np.testing.assert_array_equal(actual, expected)
    with pytest.raises(ls.UserError, match="fitted on all of this data"):
        model.calibrate_uncertainty(ls.Recording(recording.neural[is_fitted][:200], 0.02))
    with pytest.raises(ls.UserError, match="2 behaviour columns and this data has 1"):
        model.calibrate_uncertainty(replace(recording, behavior=shifted[..., :1]))
