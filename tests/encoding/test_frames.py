from dataclasses import replace

import numpy as np
import pytest
import torch

from lfads_suite.data.recording import Recording
from lfads_suite.encoding.cnn import WindowNetwork, predict_cnn
from lfads_suite.encoding.frames import HELD_OUT, Window, make_frames
from lfads_suite.encoding.regressions import make_decay_design, make_polynomial_design, select_decay
from lfads_suite.encoding.ridge import fit_ridge
from lfads_suite.errors import UserError

WINDOW = Window(past=29, future=10)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def clocked(kind, rng):
    """A recording whose one feature is the frame's place on the clock."""
    if kind == "continuous":
        clock = np.arange(rng.integers(800, 8000))
        return Recording(noise(len(clock), 1), 0.1, inputs=clock[:, None])
    trials, bins, stride = {"long trials": (3, 600, 600), "overlapping trials": (60, 30, 20)}[kind]
    starts = rng.permutation(trials) * stride
    return Recording(
        noise(trials, bins, 1),
        0.1,
        inputs=(starts[:, None] + np.arange(bins))[..., None],
        lengths=rng.integers(bins - 5, bins + 1, trials),
        start_s=0.1 * starts,
        split=rng.choice(["train", "train", "valid"], trials) if trials > 3 and rng.random() < 0.5 else None,
    )


@pytest.mark.parametrize("kind", ["continuous", "long trials", "overlapping trials"])
def test_no_frame_is_in_windows_of_two_folds(kind):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        window = Window(*rng.integers(0, 25, size=2)) if seed else WINDOW
        frames, _ = make_frames([clocked(kind, rng)], window)
        windows = frames.timeline[frames.row[:, None] + np.arange(-window.past, window.future + 1), 0]
        seen = [set(windows[frames.fold == fold].ravel()) - {0.0} for fold in range(HELD_OUT + 1)]
        assert min(map(len, seen)) >= 20
        assert sum(map(len, seen)) == len(set.union(*seen))


def test_gaps_are_no_wider_than_they_must_be():
    frames, _ = make_frames([Recording(noise(5000, 1), 0.1, inputs=noise(5000, 1))], WINDOW)
    assert set(np.diff(frames.row)) == {1, 40}
    assert len(frames.held_out) == pytest.approx(1000, abs=3)


@pytest.mark.parametrize("window", [WINDOW, Window(7, 0), Window(0, 0), Window(1, 8)])
def test_the_network_and_the_decay_read_only_their_window(window):
    torch.manual_seed(0)
    features = torch.randn(1, window.length + 9, 2, dtype=torch.float64, requires_grad=True)
    network = WindowNetwork(2, 1, window, width=8).double()
    torch.nn.init.normal_(network.long)
    network(features)[0, 4].sum().backward()
    assert torch.where(features.grad[0].abs().sum(dim=1) > 1e-12)[0].tolist() == list(
        range(4, 4 + window.length)
    )

    frames, _ = make_frames([Recording(noise(900, 1), 0.1, inputs=noise(900, 1))], window)
    weights = np.exp(-np.arange(window.past + 1) / 3)
    expected = np.convolve(frames.timeline[:, 0], weights / weights.sum())[frames.row]
    np.testing.assert_allclose(make_decay_design(frames, 3)(slice(None))[:, 0], expected, atol=1e-5)


def test_held_out_activity_and_the_gaps_change_no_prediction():
    def predictions(neural):
        frames, _ = make_frames([Recording(neural, 0.1, inputs=noise(900, 2, seed=1))], WINDOW)
        polynomial = fit_ridge(make_polynomial_design(frames, select_decay(frames)), frames).predicted
        return frames, np.stack([polynomial, predict_cnn(frames, 4, 5, seed=0)])

    neural = noise(900, 3)
    frames, expected = predictions(neural)
    untrained = np.setdiff1d(np.arange(900), frames.row[frames.fold != HELD_OUT] - frames.row[0])
    neural[untrained] = 1e3 * noise(len(untrained), 3, seed=2)
    np.testing.assert_array_equal(predictions(neural)[1], expected)


def test_a_files_test_trials_and_the_last_session_are_held_out():
    split = np.array(["train"] * 14 + ["valid", "test"] * 3)
    neural = noise(20, 12, 2) + 100 * (split == "test")[:, None, None] * [1, 0]
    first = Recording(neural, 0.1, inputs=noise(20, 12, 1), split=split, channel_id=["a", "b"])
    frames, words = make_frames([first], WINDOW)
    assert "test" in words
    np.testing.assert_array_equal(frames.activity[:, 0] > 50, frames.fold == HELD_OUT)

    second = Recording(
        noise(50, 2) + [0, 1e4], 0.1, inputs=noise(50, 1), channel_id=["b", "a"], session="two"
    )
    frames, words = make_frames([first, second], WINDOW)
    assert words == "session two" and len(frames.held_out) == 50
    np.testing.assert_array_equal(frames.activity[:, 0] > 50, frames.fold == HELD_OUT)
    with pytest.raises(UserError, match="different features"):
        make_frames([first, replace(second, input_names=["tone"])], WINDOW)
    with pytest.raises(UserError, match="differ in their channels"):
        make_frames([first, Recording(noise(50, 2), 0.1, inputs=noise(50, 1))], WINDOW)


@pytest.mark.parametrize("bins", [1, 39, 200])
def test_a_short_recording_is_explained(bins):
    with pytest.raises(UserError, match="too short for windows of 40 frames and the gaps"):
        make_frames([Recording(noise(bins, 2), 0.1, inputs=noise(bins, 1))], WINDOW)
