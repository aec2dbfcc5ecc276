"""The numbers, labels and samples in the public figures, against values computed here."""

import subprocess
import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d
from sklearn.decomposition import PCA
from sklearn.metrics import r2_score

import lfads_suite as ls
from lfads_suite import figures
from lfads_suite.figures.selection import sample_trials
from lfads_suite.inference.results import Inference

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RNG = np.random.default_rng(0)
CONDITION = np.repeat(["135°", "45°"], 20)
RATES = np.ones((40, 30, 6), np.float32)
RATES[:20, 10:, 4] = 5  # only the channel with id 14 is modulated
RECORDING = ls.Recording(
    RNG.poisson(RATES),
    0.02,
    behavior=RNG.normal(size=(40, 30, 2)),
    behavior_names=["x", "y"],
    condition=CONDITION,
    split=["train", "train", "train", "valid"] * 10,
    channel_id=10 + np.arange(6),
    alignment_offset_s=-0.2,
)
OUTPUT = Inference(
    RATES,
    RNG.normal(size=(40, 30, 4)) * [1, 5, 3, 0.1],
    RECORDING.behavior + RNG.normal(size=(40, 30, 2)) * [0.1, 1],
    {"inferred_inputs": RNG.normal(size=(40, 30, 3)) * [1, 2, 0.01]},
    channel_id=RECORDING.channel_id,
    behavior_names=["x", "y"],
    input_kl=[0.05, 6.0, 3.0],
    input_prior_std=[1.0, 1.0, 1.0],
)


def get_lines(axes, index=-1):
    """Return [line, time, x or y] of one of the line collections in `axes`."""
    return np.array(axes.collections[index].get_segments())


def get_legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_a_sample_has_the_proportions_of_the_conditions_and_prefers_held_out_trials():
    assert sorted(CONDITION[sample_trials(RECORDING, np.arange(40), 6)]) == ["135°"] * 3 + ["45°"] * 3
    assert set(RECORDING.split[sample_trials(RECORDING, np.arange(40), 10)]) == {"valid"}
    uneven = ls.Recording(np.ones((101, 2, 1)), 0.02, condition=np.repeat([0, 1, 2], [75, 25, 1]))
    assert np.bincount(uneven.condition[sample_trials(uneven, np.arange(101), 21)]).tolist() == [15, 5, 1]


@pytest.mark.parametrize("scale", [1, 50], ids=["counts", "rates in Hz"])
def test_psths_are_in_spikes_a_second_by_condition(scale):
    recording, output = (
        replace(RECORDING, neural=scale * RECORDING.neural),
        replace(OUTPUT, rates=scale * RATES),
    )
    figure = figures.plot_psths(recording, output)
    top, bottom = figure.axes[0], figure.axes[3]
    assert top.get_title().startswith("Channel 14") and top.get_ylabel() == "spikes/s"
    assert get_legend(figure)[1:] == ["45°", "135°"] and bottom.get_xlabel() == "time from the event (s)"
    expected = gaussian_filter1d(RECORDING.neural[:20, :, 4].mean(0) / 0.02, 1)
    np.testing.assert_allclose(get_lines(top)[1, 4:-4, 1], expected[4:-4], rtol=1e-5)
    np.testing.assert_allclose(get_lines(bottom)[:, -1], [[0.39, 50], [0.39, 250]], rtol=1e-5)


def test_the_default_channels_separate_the_conditions_and_the_event_is_marked():
    rates = RATES.copy()
    rates[:, 10:, 2] = 20  # a larger response, which both conditions share
    top = figures.plot_psths(RECORDING, replace(OUTPUT, rates=rates)).axes[0]
    assert top.get_title().startswith("Channel 14") and list(top.lines[0].get_xdata()) == [0, 0]


def test_channels_are_matched_by_id_and_fill_several_rows():
    reordered = replace(RECORDING, neural=RECORDING.neural[..., ::-1], channel_id=RECORDING.channel_id[::-1])
    figure = figures.plot_psths(
        reordered, OUTPUT, channels=[10, 11, 12, 13, 14], conditions=["135°"], smoothing_s=0
    )
    assert len(figure.axes) == 10 and figure.axes[8].get_title().startswith("Channel 14")
    np.testing.assert_allclose(
        get_lines(figure.axes[8])[0, :, 1], RECORDING.neural[:20, :, 4].mean(0) * 50, rtol=1e-5
    )


def test_trajectories_are_principal_components():
    axes = figures.plot_trajectories(RECORDING, OUTPUT).axes[1]
    pca = PCA().fit(OUTPUT.factors.reshape(-1, 4))
    expected = pca.transform(OUTPUT.factors[20:].mean(0))[:, 0]
    np.testing.assert_allclose(np.abs(get_lines(axes)[0, :, 1]), np.abs(expected), atol=1e-4)
    assert axes.get_title().startswith(f"{pca.explained_variance_ratio_[0]:.0%}")


def test_only_informative_inputs_are_drawn_unless_others_are_named():
    means, heatmap, bar = figures.plot_inferred_inputs(RECORDING, OUTPUT).axes
    inputs = OUTPUT.extras["inferred_inputs"]
    assert heatmap.images[0].colorbar.extend == "both"
    assert means.get_title() == "Input 1: KL 6 nats per trial" and bar.get_ylabel() == "inferred input (a.u.)"
    np.testing.assert_allclose(get_lines(means)[0, :, 1], inputs[20:, :, 1].mean(0), atol=1e-5)
    assert [text.get_text() for text in heatmap.get_yticklabels()] == ["45°", "135°"]
    np.testing.assert_allclose(
        heatmap.images[0].get_array()[:20].mean(0), inputs[20:, :, 1].mean(0), atol=1e-5
    )

    means, heatmap, _ = figures.plot_inferred_inputs(RECORDING, OUTPUT, dimensions=[2]).axes
    assert means.get_title().endswith("collapsed") and heatmap.images[0].get_clim() == (-1, 1)
    assert heatmap.images[0].colorbar.extend == "neither"
    collapsed = figures.plot_inferred_inputs(RECORDING, replace(OUTPUT, input_kl=[0.0, 0.3, 0.0]))
    assert not collapsed.axes and "0.3 nats a trial" in collapsed.texts[0].get_text()


def test_behavior_is_matched_by_name_and_scored_on_held_out_trials():
    swapped = replace(RECORDING, behavior=RECORDING.behavior[..., ::-1], behavior_names=["y", "x"])
    trace, scatter = figures.plot_behavior(swapped, OUTPUT, columns=["y"], units="cm/s").axes
    true, decoded = RECORDING.behavior[3::4, :, 1], OUTPUT.behavior[3::4, :, 1]
    assert scatter.get_title() == f"R² = {r2_score(true.ravel(), decoded.ravel()):.2f}"
    assert (
        trace.get_ylabel() == "y\n(cm/s)"
        and [t.get_text() for t in trace.texts] == ["45°"] * 4 + ["135°"] * 4
    )
    (row,) = np.flatnonzero((true == trace.lines[0].get_ydata()[:30]).all(1))
    np.testing.assert_allclose(trace.lines[1].get_ydata()[:30], decoded[row], atol=1e-6)


def test_a_continuous_recording_is_drawn_over_a_range_of_its_clock():
    recording = ls.Recording(
        RECORDING.neural.reshape(-1, 6), 0.02, RECORDING.behavior.reshape(-1, 2), start_s=100.0
    )
    arrays = {"rates": RATES, "factors": OUTPUT.factors, "behavior": OUTPUT.behavior} | OUTPUT.extras
    output = Inference.of({name: values.reshape(1200, -1) for name, values in arrays.items()})
    image = figures.plot_rates(recording, output, time_range_s=(101, 103)).axes[0].images[0]
    np.testing.assert_allclose(image.get_extent()[:2], (101, 103))
    np.testing.assert_allclose(image.get_array().T, recording.neural[50:150], rtol=1e-6)
    for plot in (figures.plot_behavior, figures.plot_inferred_inputs):
        np.testing.assert_allclose(plot(recording, output).axes[0].dataLim.intervalx, (100, 110), atol=0.03)
    with pytest.raises(ls.UserError, match="needs trials"):
        figures.plot_psths(recording, output)


@pytest.mark.parametrize("name", figures.__all__)
def test_figures_save_as_vectors_and_change_no_setting(name, tmp_path):
    settings = dict(matplotlib.rcParams.copy())
    figure = getattr(figures, name)(replace(RECORDING, lengths=30 - np.arange(40) % 7), OUTPUT)
    figure.savefig(tmp_path / "a.svg")
    assert figure.canvas.manager is None and dict(matplotlib.rcParams.copy()) == settings
    assert "time" in (tmp_path / "a.svg").read_text(encoding="utf-8")


def test_figures_import_neither_pyplot_nor_torch():
    code = (
        "import sys, lfads_suite as ls; ls.figures; print({'torch', 'matplotlib.pyplot'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("plot_rates", {"recording": RECORDING.select([0, 1])}, "Give the output of model.infer"),
        ("plot_rates", {"output": RATES}, "takes a Recording"),
        ("plot_rates", {"time_range_s": (5, 6)}, "overlaps -0.2 to 0.38 s"),
        ("plot_rates", {"trial_count": 0}, "trial_count=0"),
        ("plot_psths", {"channels": [0]}, r"channels=\[0\] must be among \[10"),
        ("plot_psths", {"smoothing_s": -1}, "smoothing_s=-1"),
        ("plot_trajectories", {"conditions": ["up"]}, "must be among"),
        ("plot_inferred_inputs", {"output": replace(OUTPUT, extras={})}, "no inferred inputs"),
        ("plot_behavior", {"output": replace(OUTPUT, behavior=None)}, "trained with behaviour"),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(ls.UserError, match=message):
        getattr(figures, name)(**{"recording": RECORDING, "output": OUTPUT} | arguments)
