"""An ensemble against the plain mean of its members' outputs."""

import numpy as np
import pytest
import torch
from support.helpers import build, quick_fit, toy_recording

import lfads_suite as ls
from lfads_suite.models.ensemble import Ensemble, compute_selection_score, select_ensemble

RECORDING = toy_recording(heldout=np.arange(10) % 5 == 3, lengths=14 - np.arange(24) % 3)


@pytest.fixture(scope="module")
def members():
    return [quick_fit(RECORDING), quick_fit(RECORDING, factor_dim=5, dropout=0.5, decoder_lags=[0, 2])]


@pytest.fixture(scope="module")
def loaded(members, tmp_path_factory):
    path = tmp_path_factory.mktemp("ensemble") / "ensemble.ckpt"
    Ensemble.of(members).save_checkpoint(path)
    assert not torch.serialization.get_unsafe_globals_in_checkpoint(path)
    return ls.load(path)


@pytest.mark.parametrize("mode", ["smooth", "filter", "predict"])
def test_rates_and_behaviour_are_averaged_and_factors_joined(members, loaded, mode):
    out, each = loaded.infer(RECORDING, mode=mode), [member.infer(RECORDING, mode=mode) for member in members]
    np.testing.assert_allclose(out.rates, np.mean([one.rates for one in each], axis=0), rtol=1e-5)
    np.testing.assert_allclose(out.behavior, np.mean([one.behavior for one in each], axis=0), atol=1e-5)
    np.testing.assert_array_equal(out.factors, np.concatenate([one.factors for one in each], axis=-1))


def test_stream_equals_filter_mode(loaded):
    neural, stream = RECORDING.neural[0], loaded.stream()
    expected = loaded.infer(neural[None], mode="filter")
    stream.step(neural[3])
    stream.reset()
    steps = [stream.step(values) for values in neural]
    for name in ("rates", "factors", "behavior"):
        streamed = [getattr(step, name) for step in steps]
        np.testing.assert_allclose(streamed, getattr(expected, name)[0], rtol=2e-4, atol=2e-4)


def test_the_selection_score_is_the_one_of_training_whatever_the_dropout(members):
    data, model = build(RECORDING)[2], members[1]
    scores = [compute_selection_score(Ensemble.of([model]), data)]
    model.settings.dropout = model.settings.coordinated_dropout = 0.0
    scores.append(compute_selection_score(Ensemble.of([model]), data))
    assert scores == pytest.approx([model.training_state.best_score] * 2)


def test_a_member_that_hurts_is_left_out(members):
    _, spoiled, data = build(RECORDING)
    spoiled.read_out.bias.data += 2
    finished = []
    ensemble, scores = select_ensemble([*members, spoiled.eval()], data, finished.append)
    assert list(ensemble.members) == finished == members and scores[2] < scores[1]
