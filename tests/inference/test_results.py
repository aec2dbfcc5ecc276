"""The labels and times of `to_xarray` and `to_pynapple`, and the summaries that `repr` gives."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from support.helpers import quick_fit, toy_recording

import lfads_suite as ls
from lfads_suite.inference.results import Inference
from lfads_suite.models.ensemble import Ensemble

RECORDING = toy_recording(
    lengths=14 - np.arange(24) % 3,
    trial_id=100 + np.arange(24),
    condition=["left", "right"] * 12,
    channel_id=[f"unit{index}" for index in range(10)],
    behavior_names=["x", "y"],
    start_s=50.0 - np.arange(24),  # the last trial is the earliest
    alignment_offset_s=-0.1,
    session="monday",
)
TOUCHING_STARTS_S = 0.02 * np.r_[0, np.cumsum(RECORDING.lengths[:-1])]
pytestmark = pytest.mark.filterwarnings("error::UserWarning:pynapple")


@pytest.fixture(scope="module")
def model():
    return quick_fit(RECORDING, decoder="linear")


def test_a_dataset_is_indexed_by_ids_conditions_and_time_from_the_event(model):
    output = model.infer(RECORDING)
    dataset = output.to_xarray()
    assert dataset.rates.dims == ("trial", "time", "channel")
    assert dataset.rates.sel(trial=103, time=0.06, channel="unit7") == output.rates[3, 8, 7]
    assert dataset.behavior.sel(trial=100, time=-0.1, behavior_column="y") == output.behavior[0, 0, 1]
    right = dataset.factors.groupby("condition").mean().sel(condition="right")
    np.testing.assert_allclose(right, np.nanmean(output.factors[1::2], 0), atol=1e-6)
    assert dataset.initial_condition.dims[0] == "trial" and "time" not in dataset.initial_condition.dims
    assert dataset.inferred_inputs.dims[:2] == ("trial", "time")
    assert (dataset.attrs["session"], dataset.attrs["inference_mode"]) == ("monday", "smooth")
    xarray = pytest.importorskip("xarray")
    stored = xarray.load_dataset(dataset.to_netcdf(engine="scipy"), engine="scipy")
    np.testing.assert_array_equal(stored.rates, output.rates)


def test_pynapple_objects_are_on_the_sessions_clock(model):
    output = model.infer(RECORDING)
    objects = output.to_pynapple()
    trials, rates = objects["trials"], objects["rates"]
    assert list(trials.trial_id) == list(range(123, 99, -1)) and len(rates) == RECORDING.lengths.sum()
    trial = trials[trials.trial_id == 104]
    assert (trial.start[0], list(trial.condition), list(trial.event_s)) == (46.0, ["left"], [46.1])
    np.testing.assert_array_equal(rates.restrict(trial)["unit2"].values, output.rates[4, :13, 2])
    np.testing.assert_allclose(objects["trial_time_s"].restrict(trial).values, -0.1 + 0.02 * np.arange(13))
    assert list(objects["behavior"].columns) == ["x", "y"]


@pytest.mark.parametrize(
    ("start_s", "second_start_s"),
    [
        (None, 0.3),
        (0.1 * np.arange(24), 0.3),
        (TOUCHING_STARTS_S, 0.28),
        (np.float32(100 + TOUCHING_STARTS_S), 100.28),
    ],
    ids=["unknown", "overlapping", "touching", "touching after rounding"],
)
def test_pynapple_merges_no_trials(model, start_s, second_start_s):
    objects = replace(model.infer(RECORDING), start_s=start_s).to_pynapple()
    assert objects["trials"].start[1] == pytest.approx(second_start_s)
    assert objects["factors"].count(ep=objects["trials"]).values.tolist() == RECORDING.lengths.tolist()


def test_continuous_outputs_keep_their_clock_and_conditions(model):
    condition = ["rest"] * 10 + ["task"] * 20
    output = model.infer(
        ls.Recording(np.ones((30, 10)), 0.02, start_s=7.0, condition=condition), check_units=False
    )
    dataset, objects = output.to_xarray(), output.to_pynapple()
    assert dataset.rates.dims == ("time", "channel") and dataset.condition.sel(time=7.2) == "task"
    np.testing.assert_allclose(objects["rates"].t, 7 + 0.02 * np.arange(30))
    assert list(objects["epochs"].condition) == ["rest", "task"]
    np.testing.assert_array_equal(objects["rates"].restrict(objects["epochs"][1]).values, output.rates[10:])


def test_consecutive_bins_without_a_condition_are_one_epoch():
    condition = np.array([np.nan, np.nan, 1, 1, np.nan])
    output = Inference(np.ones((5, 2)), np.ones((5, 1)), condition=condition, bin_s=0.5)
    assert output.to_pynapple()["epochs"].start.tolist() == [0, 1, 2]


@pytest.mark.parametrize("extra", ["xarray", "pynapple"])
def test_a_missing_extra_and_a_streams_step_are_explained(model, monkeypatch, extra):
    with pytest.raises(ls.UserError, match="no time axis"):
        getattr(Inference(np.ones(3), np.ones(2)), f"to_{extra}")()
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ls.UserError, match=rf"pip install 'lfads-suite\[{extra}\]'"):
        getattr(model.infer(RECORDING), f"to_{extra}")()


def test_repr_summarises_a_model_and_its_outputs(model):
    text = repr(model.infer(RECORDING))
    assert "rates: [24, 14, 10]" in text and "mode='smooth'" in text and len(text) < 300
    assert repr(model) == (
        "Lfads(factor_dim=3, session='monday', 10 channels, bin_s=0.02, modes=smooth/filter/predict, "
        "likelihood=poisson, behavior=['x', 'y'])"
    )
    assert repr(Ensemble.of([model, model])).startswith("Ensemble(2 lfads members, session='monday'")
