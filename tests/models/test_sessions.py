"""Several sessions in one model."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from support.helpers import assert_same_weights, build, fit, toy_recording

import lfads_suite as ls
from lfads_suite.data.simulators.sessions import simulate_sessions

NAMES = ("left/M1", "données")


@pytest.fixture(scope="module")
def sessions():
    return [
        toy_recording(24, 14, 20, session=NAMES[0], condition=np.arange(24) % 2),
        toy_recording(
            17, 11, 31, session=NAMES[1], condition=np.arange(17) % 3, trial_id=np.arange(17)[::-1]
        ),
    ]


@pytest.fixture(scope="module", params=["lfads", "dfine"])
def model(request, sessions, tmp_path_factory):
    return fit(tmp_path_factory.mktemp("run"), sessions, request.param)


def test_one_output_file_has_a_group_and_scores_for_each_session(model, sessions):
    scores = json.loads((model.run_dir / "summary.json").read_text(encoding="utf-8"))["scores"]
    assert [path.name for path in model.run_dir.glob("*.h5")] == ["outputs.h5"]
    with h5py.File(model.run_dir / "outputs.h5") as file:
        assert list(file) == ["left%2FM1", "données"]
        for group, recording in zip(file.values(), sessions, strict=True):
            out = model.infer(recording.neural, session=recording.session)
            assert out.rates.shape == recording.neural.shape
            assert group["session"].asstr()[()] == recording.session
            np.testing.assert_array_equal(group["trial_id"], recording.trial_id)
            for name in ("rates", "factors", "behavior"):
                np.testing.assert_allclose(group[name], getattr(out, name), rtol=1e-4, atol=1e-4)
    each = [scores[f"valid/behavior_r2/{name}"] for name in NAMES]
    assert scores["valid/behavior_r2"] == pytest.approx(np.mean(each))
    assert NAMES[1] in (model.run_dir / "report.html").read_text(encoding="utf-8")


def test_a_stream_belongs_to_a_session(model, sessions):
    neural, stream = sessions[0].neural[0], model.stream(NAMES[0])
    expected = model.infer(neural, mode="filter", session=NAMES[0])
    np.testing.assert_allclose([stream.step(values).rates for values in neural], expected.rates, rtol=1e-3)


def test_an_unknown_session_gets_the_known_ones(model, sessions):
    for session in (None, "right"):
        with pytest.raises(ls.UserError, match=", ".join(NAMES)):
            model.infer(sessions[0].neural, session=session)
    with pytest.raises(ls.UserError, match="31 channels and this data has 20"):
        model.infer(sessions[0].neural, session=NAMES[1])


def test_a_mixed_batch_gives_what_each_session_gives_alone(sessions):
    _, model, data = build(sessions)
    with torch.no_grad():
        mixed = model.predict(data.store.batch(np.array([30, 3])), "smooth", 1).rates
    np.testing.assert_allclose(mixed[0, :11], model.infer(sessions[1]).rates[6], rtol=1e-4)
    np.testing.assert_allclose(mixed[1, :, :20], model.infer(sessions[0]).rates[3], rtol=1e-4)


def agreement(recordings):
    """Between two untrained read-ins: the correlation of their first outputs on the same noiseless trials."""
    _, model, _ = build(recordings)
    outputs = []
    for session, recording in enumerate(recordings):
        rates, width = torch.tensor(recording.true_rates[:8, :30]), recording.n_channels
        scaled = (rates - model.normalizer.mean[session, :width]) * model.normalizer.inverse_scale[
            session, :width
        ]
        outputs.append(scaled.flatten(0, 1) @ model.read_in.weight[session, :width, :3].detach())
    return np.corrcoef(outputs[0].flatten(), outputs[1].flatten())[0, 1]


def test_conditions_or_behaviour_start_the_sessions_in_one_space(caplog):
    first, second = simulate_sessions(2, n_trials=80, rate_hz=30)
    assert agreement([first, replace(second, condition=second.condition.astype(float))]) > 0.85
    assert agreement([first, replace(second, condition=None)]) > 0.8  # by behaviour
    assert "connect" not in caplog.text
    assert abs(agreement([first, replace(second, condition=None, behavior=None)])) < 0.6
    assert "connect session2" in caplog.text


def test_the_start_reads_only_shown_channels_and_training_trials():
    split = np.where(np.arange(40) < 24, "train", "valid")
    first, second = simulate_sessions(2)
    first = replace(first, split=split, heldout=np.arange(24) == 5)
    changed = replace(first, neural=first.neural * np.where(split == "train", 1, 3)[:, None, None])
    assert_same_weights(build([first, second])[1], build([changed, second])[1])
    model = build([first, second])[1]
    assert model.read_in.weight[0, 5].abs().max() < 0.1 < model.read_in.weight[0].abs().max()
