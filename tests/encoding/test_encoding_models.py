from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.stats import pearsonr
from sklearn.linear_model import Ridge
from sklearn.preprocessing import PolynomialFeatures

from lfads_suite.data.recording import Recording
from lfads_suite.data.simulators.calcium import simulate_calcium
from lfads_suite.encoding.frames import HELD_OUT, Window, make_frames
from lfads_suite.encoding.regressions import make_decay_design, make_polynomial_design
from lfads_suite.encoding.ridge import PENALTIES, fit_ridge
from lfads_suite.encoding.scores import CorrelationScorer
from lfads_suite.errors import UserError
from lfads_suite.workflows.encode import encode

REGRESSIONS = ["linear", "decay", "polynomial"]


def test_ridge_equals_a_scikit_learn_search_for_each_channel():
    recording = simulate_calcium(n_bins=900, n_channels=3, n_features=3, noise=2)
    recording.neural[np.random.default_rng(0).random((900, 3)) < [0, 0.3, 0.6]] = np.nan
    frames, _ = make_frames([recording], Window(9, 0))
    fit = fit_ridge(make_polynomial_design(frames, 4), frames)
    design = PolynomialFeatures(include_bias=False).fit_transform(
        make_decay_design(frames, 4)(slice(None)).astype(float)
    )

    def fitted(x, y, rows, penalty):
        return Ridge(alpha=penalty * rows.sum()).fit(x[rows], y[rows]).predict(x)

    for channel, y in enumerate(frames.activity.T):
        training = ~np.isnan(y) & (frames.fold != HELD_OUT)
        x = design / design[training].std(axis=0)
        folds = [training & (frames.fold == fold) for fold in range(HELD_OUT)]
        errors = [
            sum(((fitted(x, y, training & ~own, penalty) - y)[own] ** 2).sum() for own in folds)
            for penalty in PENALTIES
        ]
        assert fit.penalty[channel] == PENALTIES[np.argmin(errors)]
        expected = fitted(x, y, training, fit.penalty[channel])[frames.held_out]
        np.testing.assert_allclose(fit.predicted[:, channel], expected, atol=1e-4)


def test_scores_equal_their_definitions():
    predicted, recorded = np.random.default_rng(0).normal(size=(2, 50, 3))
    recorded[:7, 1], recorded[:, 2] = np.nan, 0.1
    expected = [
        pearsonr(predicted[:, 0], recorded[:, 0])[0],
        pearsonr(predicted[7:, 1], recorded[7:, 1])[0],
        np.nan,
    ]
    np.testing.assert_allclose(
        CorrelationScorer(recorded).compute_correlation(predicted), expected, atol=1e-6
    )
    shifted = np.array([pearsonr(np.roll(predicted[:, 0], shift), recorded[:, 0])[0] for shift in range(50)])
    assert CorrelationScorer(recorded).compute_p_values(predicted)[0] == (shifted >= shifted[0]).mean()


def test_the_cnn_beats_the_regressions_and_ablation_finds_the_true_features():
    groups = {"speed": ["speed_1"], "rest": list(range(4, 8))}
    result = encode(
        simulate_calcium(n_channels=30, n_features=8), seeds=1, cnn_steps=300, cnn_width=32, groups=groups
    )
    median = result.summary().set_index("model").median_r
    assert median["cnn"] > 0.8
    assert median["cnn"] > median["polynomial"] > median["decay"] > median["linear"]
    drop = result.ablation.groupby(["model", "group"])["drop"].mean()
    assert drop["cnn", "speed"] > 0.2 and abs(drop["cnn", "rest"]) < 0.03
    assert result.decay_s == 0.75


@pytest.mark.slow
def test_default_ablation_ranks_the_four_true_features_first():
    result = encode(simulate_calcium(), models=["cnn"], seeds=1)
    drop = result.ablation.groupby("group", sort=False)["drop"].mean()
    assert drop.iloc[:4].min() > 5 * drop.iloc[4:].abs().max()


def test_about_five_percent_of_unrelated_slow_neurons_pass():
    neural = lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=(3000, 600)), axis=0)
    recording = Recording(neural, 0.1, inputs=simulate_calcium(3000, 1, 6).inputs)
    result = encode(recording, ablation=False, seeds=2, cnn_steps=25, cnn_width=8)
    summary = result.summary().set_index("model")
    assert (summary.significant / 600).between(0.01, 0.075).all()
    assert summary.r_sd["cnn"] > 0 and summary.r_sd[REGRESSIONS].isna().all()


def test_only_a_window_that_looks_ahead_predicts_anticipatory_spikes():
    rng = np.random.default_rng(0)
    cue = rng.random((60, 30)) < 0.1
    spikes = rng.poisson(0.2 + 6 * np.pad(cue[:, 2:], ((0, 0), (0, 2))))
    recording = Recording(spikes[..., None], 0.02, inputs=cue[..., None])
    settings = {
        "models": ["cnn"],
        "window": 12,
        "seeds": 1,
        "cnn_steps": 100,
        "cnn_width": 8,
        "ablation": False,
    }
    assert encode(recording, **settings).scores.r[0] > 0.8
    assert encode(recording, causal=True, **settings).scores.r[0] < 0.2


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_constant_and_empty_channels_get_a_missing_score():
    recording = simulate_calcium(n_bins=1500, n_channels=4, n_features=1)
    recording.neural[:, 0], recording.neural[:, 1], recording.neural[::7, 2] = 0.1, np.nan, np.nan
    recording.inputs[100:120] = np.nan
    before = recording.neural.copy()
    result = encode(recording, seeds=1, cnn_steps=5, cnn_width=4)
    for column in ("r", "p", "q"):
        assert result.scores[column].isna().tolist() == [True, True, False, False] * 4
    np.testing.assert_array_equal(recording.neural, before)


def test_features_that_cannot_be_used_are_explained(caplog):
    recording = simulate_calcium(n_bins=900, n_channels=2, n_features=4)
    recording.inputs[:, 2], recording.inputs[:, 3] = 5, 2 * recording.inputs[:, 0]
    encode(recording, models=["linear"])
    assert "context_1 never vary" in caplog.text
    for changes, settings, message in [
        ({"inputs": None}, {}, "no task features"),
        ({"inputs": np.ones((900, 4))}, {}, "No task feature varies"),
        ({"inputs": np.ones((900, 81)), "input_names": None}, {}, "at most 80"),
        ({}, {"groups": {"a": ["sped_1"]}}, "'sped_1', which is not a feature"),
        ({}, {"target_frame": 41}, "does not fit"),
        ({}, {"widow": 3}, "Did you mean window"),
    ]:
        with pytest.raises(UserError, match=message):
            encode(replace(recording, **changes), **settings)
