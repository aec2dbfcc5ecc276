from dataclasses import replace

import numpy as np
import pytest
import torch
from support.helpers import assert_same_outputs, assert_same_weights, build, fit, quick_fit, toy_recording

import lfads_suite as ls
from lfads_suite.errors import DivergenceError
from lfads_suite.models.checkpoint import deserialize_model
from lfads_suite.nn.mlp import Mlp
from lfads_suite.ops import dense, kalman, losses


def driven_recording(trials=24, bins=14, channels=10, **fields):
    recording = toy_recording(trials, bins, channels, **fields)
    return replace(recording, inputs=np.random.default_rng(1).normal(3, 2, (trials, bins, 2)))


def shaken(recording, **settings):
    """An untrained model whose parameters are all away from their special starting values."""
    _, model, data = build(recording, "dfine", **settings)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    model.set_knobs(model.schedule(1))
    return model, data


def terms_and_gradients(model, data):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        terms = model.loss_terms(data.store.batch(data.train_trials[:5]))
    return terms, torch.autograd.grad(0.5 * terms["loss"], list(model.parameters()), materialize_grads=True)


def assert_equals_the_reference(model, data):
    fast = terms_and_gradients(model, data)
    with torch.no_grad():
        validated = model.compute_validation_outputs(data.store.batch(data.train_trials))[1]
    model.settings.backend = "reference"
    plain = terms_and_gradients(model, data)
    torch.testing.assert_close(fast[0], plain[0], rtol=1e-4, atol=1e-5)
    for ours, expected in zip(fast[1], plain[1], strict=True):
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4 * expected.abs().max() + 1e-6)
    expected = model.compute_validation_outputs(data.store.batch(data.train_trials))[1]
    torch.testing.assert_close(validated, expected, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def model():
    return quick_fit(driven_recording(), "dfine", max_epochs=4)


@pytest.mark.parametrize(
    ("bins", "gaps", "settings"),
    [
        (30, False, {"likelihood": "gaussian", "hidden_dims": [7, 5], "manifold_dim": 2}),
        (9, True, {"likelihood": "poisson", "hidden_dims": [32], "supervised": True}),
        (9, True, {"likelihood": "gaussian", "hidden_dims": [], "smoothing_weight": 0}),
        (3, False, {"likelihood": "poisson", "steps_ahead": 5}),
        (9, True, {"likelihood": "negative_binomial"}),
    ],
)
@pytest.mark.parametrize("chunk_floats", [2**22, 8000, 900])  # whole, by trials, and by bins
def test_kernels_give_the_reference_losses_and_gradients(bins, gaps, settings, chunk_floats, monkeypatch):
    monkeypatch.setattr(losses, "CHUNK_FLOATS", chunk_floats)
    if chunk_floats == 2**22:
        monkeypatch.setattr(dense, "SMALLEST", 1)  # the fused network and loss
    recording = driven_recording(8, bins, 19, heldout=np.arange(19) == 2)
    if gaps:
        recording.neural[::2, 3] = recording.neural[1::2, 4, 5] = recording.behavior[:, 2, 0] = np.nan
    assert_equals_the_reference(*shaken(recording, **settings))


@pytest.mark.parametrize("likelihood", ["gaussian", "poisson"])
def test_chunks_may_mix_sessions(likelihood, monkeypatch):
    monkeypatch.setattr(losses, "CHUNK_FLOATS", 12_000)
    sessions = [toy_recording(4, channels=n, session=str(n)) for n in (6, 9)]
    assert_equals_the_reference(*shaken(sessions, likelihood=likelihood))


@pytest.mark.parametrize("widths", [[5, 3], [30, 41, 33, 29]])
def test_the_networks_are_tanh_mlps(widths):
    torch.manual_seed(0)
    network, x = Mlp(widths, 0, 1, 1.0), torch.randn(2, 1000, widths[0], requires_grad=True)
    expected = x
    for i, layer in enumerate(network.layers):
        layer.bias.data.normal_()
        expected = (expected.tanh() if i else expected) @ layer.weight[0] + layer.bias[0]
    results = [
        (out, torch.autograd.grad(out.sin().sum(), [x, *network.parameters()]))
        for out in (network(x, torch.zeros(2, dtype=torch.int64)), expected)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


def test_each_logged_loss_is_that_of_predict_mode():
    recording = driven_recording()
    recording.neural[::2, 1] = recording.neural[:, 5, 3] = np.nan
    model, data = shaken(recording, coordinated_dropout=0, channel_dropout=0)
    terms, trials = terms_and_gradients(model, data)[0], data.train_trials[:5]
    for k in range(1, 5):
        rates = model.infer(recording, mode="predict", horizon=k).rates
        expected = np.nanmean((rates - recording.neural * np.log(rates))[trials, k - 1 :])
        assert terms[f"predict_{k}"].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("mode", ["smooth", "filter", "predict"])
def test_a_trial_with_no_observed_bin_gives_the_prior(model, mode):
    recording = driven_recording(2)
    recording.neural[0] = np.nan
    out = model.infer(recording.neural, mode=mode, inputs=recording.inputs)
    with torch.no_grad():
        transition, noise, mean, covariance = model.system.dynamics()
        drive = model.compute_drive(torch.tensor(recording.inputs))[0]
    for t in range(14):
        np.testing.assert_allclose(out.factors[0, t], mean, atol=1e-5)
        np.testing.assert_allclose(
            out.extras["covariances"][0, t], covariance * model.covariance_scale, atol=1e-4
        )
        mean, covariance = transition @ mean + drive[t], transition @ covariance @ transition.T + noise
    assert np.isfinite(out.rates).all()


def test_more_evidence_leaves_less_uncertainty(model):
    recording = driven_recording(2)
    smooth, filtered, predicted = (
        model.infer(recording, mode=mode).extras["covariances"] for mode in model.modes
    )
    for smaller, larger in ((0 * smooth, smooth), (smooth, filtered), (filtered, predicted)):
        assert np.linalg.eigvalsh((larger - smaller)[:, :-1]).min() > 0


def test_the_covariance_scale_whitens_a_matched_system():
    system = shaken(toy_recording())[0].system.requires_grad_(False)
    transition, noise, mean, covariance = (part.numpy() for part in system.dynamics())
    rng = np.random.default_rng(0)
    states = [rng.multivariate_normal(mean, 4 * covariance, 200)]
    for _ in range(9):
        states.append(states[-1] @ transition.T + rng.multivariate_normal(0 * mean, 4 * noise, 200))
    encoded = np.stack(states, 1) @ system.emission.numpy().T
    encoded += 2 * system.noise().sqrt().numpy() * rng.normal(size=encoded.shape)
    squares, count = system.compute_innovation_sums(
        torch.tensor(encoded), torch.tensor(rng.random((200, 10)) > 0.3), None
    )
    assert squares / count == pytest.approx(4, rel=0.05)


def test_an_input_changes_only_its_own_trial_and_only_later_bins(model):
    recording = driven_recording(3)
    inputs = recording.inputs.copy()
    inputs[1, 6] += 5
    before, after = (
        model.infer(recording, mode="filter", inputs=x).factors for x in (recording.inputs, inputs)
    )
    changed = (before != after).any(-1)
    assert changed[1, 7] and not changed[1, :7].any() and not changed[[0, 2]].any()


def assert_stream_equals_filter_mode(model, recording, session=None):
    recording.neural[0, 2:5] = recording.neural[0, 7, 1:] = recording.neural[0, 9, 3] = np.nan
    expected, stream = model.infer(recording, mode="filter", session=session), model.stream(session)
    for t, values in enumerate(recording.neural[0]):
        out = stream.step(values, None if recording.inputs is None else recording.inputs[0, t])
        for name in ("rates", "factors", "behavior"):
            np.testing.assert_allclose(
                getattr(out, name), getattr(expected, name)[0, t], rtol=1e-4, atol=1e-4
            )
        for name, values in expected.extras.items():
            np.testing.assert_allclose(out.extras[name], values[0, t], rtol=1e-4, atol=1e-4)


def test_the_stream_takes_inputs_dropped_bins_and_missing_channels(model):
    assert_stream_equals_filter_mode(model, driven_recording(1))


def test_any_parameters_give_a_stable_system():
    system = shaken(toy_recording(), factor_dim=8)[0].system.requires_grad_(False)
    system.rotation *= 100
    system.log_scales *= 3
    dynamics = system.dynamics()
    assert torch.linalg.matrix_norm(dynamics.transition, 2) < 1
    nothing = system.observe(torch.zeros(1, 5000, 16), torch.zeros(1, 5000, dtype=torch.bool))
    assert torch.linalg.eigvalsh(kalman.filter(dynamics, nothing).covariances[0, -1]).min() > 0


def test_sessions_share_the_dynamics_and_keep_their_channels():
    sessions = [toy_recording(channels=20, session="a"), toy_recording(channels=31, session="b")]
    model = quick_fit(sessions, "dfine", likelihood="gaussian")
    for recording in sessions:
        assert model.infer(recording).rates.shape == recording.neural.shape
        assert_stream_equals_filter_mode(model, recording, recording.session)
    with pytest.raises(ls.UserError, match="a.*b"):
        model.infer(toy_recording(channels=7, session="c"))


@pytest.mark.parametrize("likelihood", ["negative_binomial", "gaussian", "gamma", "zero_inflated_gamma"])
def test_every_likelihood_learns(likelihood):
    recording = toy_recording(channels=7)
    recording = replace(recording, neural=recording.neural + (0.5 if likelihood == "gamma" else 0))
    model = quick_fit(recording, "dfine", likelihood=likelihood, max_epochs=3)
    scores = [row["valid/score"] for row in model.training_state.history]
    assert scores[-1] > scores[0] and model.infer(recording).rates.shape == (24, 14, 7)


def test_awkward_channels_keep_covariances_positive_definite():
    recording = toy_recording(3, 1000, 73)
    recording.neural[..., 0], recording.neural[..., 1] = 0, 5
    recording.neural[..., 2] = recording.neural[..., 3]
    recording.neural[..., 4] += 200
    model = quick_fit(recording, "dfine", factor_dim=16, batch_size=1)
    for mode in model.modes:
        out = model.infer(recording.neural[:1], mode=mode)
        assert np.isfinite(out.rates).all() and np.linalg.eigvalsh(out.extras["covariances"]).min() > 0


def test_behaviour_shapes_only_the_supervised_variant():
    recording = toy_recording()
    other = replace(recording, behavior=recording.behavior[::-1])
    assert_same_weights(*(quick_fit(r, "dfine") for r in (recording, other)))
    first, second = (quick_fit(r, "dfine", supervised=True) for r in (recording, other))
    assert not torch.equal(first.system.emission, second.system.emission)
    with pytest.raises(ls.UserError, match="requires Recording.behavior"):
        build(replace(recording, behavior=None), "dfine", supervised=True)


def test_the_supervised_variant_decodes_in_every_mode():
    recording = toy_recording()
    recording = replace(recording, behavior=500 + 100 * recording.behavior)
    model = quick_fit(recording, "dfine", supervised=True, max_epochs=12)
    loaded = deserialize_model(model.serialize())
    for mode in model.modes:
        out = loaded.infer(recording, mode=mode)
        assert_same_outputs(out, model.infer(recording, mode=mode))
        assert np.mean((out.behavior - recording.behavior) ** 2) < 0.5 * recording.behavior.var()
    assert_stream_equals_filter_mode(loaded, recording)


def test_supervision_by_a_few_trials_with_one_column_never_measured(monkeypatch):
    monkeypatch.setattr("lfads_suite.models.dfine.model.CALIBRATION_BINS", 14)
    recording = toy_recording(split=["train"] * 22 + ["valid"] * 2)
    recording.behavior[2:22] = recording.behavior[:22, :, 1] = np.nan
    model = quick_fit(recording, "dfine", supervised=True, max_epochs=1)
    for mode in model.modes:
        behavior = deserialize_model(model.serialize()).infer(recording, mode=mode).behavior
        assert np.isfinite(behavior[..., 0]).all() and np.isnan(behavior[..., 1]).all()


def test_a_huge_learning_rate_stops_the_run():
    with pytest.raises(DivergenceError, match="step"):
        quick_fit(toy_recording(), "dfine", learning_rate=10, max_epochs=10)


def test_an_unknown_mode_names_the_supported_ones(model):
    with pytest.raises(ls.UserError, match="smooth, filter, predict"):
        model.infer(driven_recording(1), mode="sample")


@pytest.mark.gpu
@pytest.mark.parametrize("gaps", [False, True])
def test_cuda_losses_and_gradients_match_the_cpu(gaps):
    recording = driven_recording(bins=37)
    recording.neural[::2, 3] = np.nan if gaps else 0
    model, data = shaken(recording, coordinated_dropout=0, channel_dropout=0, supervised=True)
    expected = terms_and_gradients(model, data)
    data.store.move_to(torch.device("cuda"))
    model.cuda().knobs = {name: value.cuda() for name, value in model.knobs.items()}
    torch.testing.assert_close(
        terms_and_gradients(model, data), expected, rtol=2e-3, atol=2e-3, check_device=False
    )


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_run_replays_as_a_cuda_graph_and_infers_alike_on_the_cpu(precision, tmp_path):
    recording = driven_recording(29, lengths=14 - np.arange(29) % 4)
    settings = {"trainer": "gpu", "cuda_graph": True, "backend": "triton", "precision": precision}
    model = fit(tmp_path, recording, "dfine", max_epochs=10, **settings)
    history = ls.load(tmp_path / "last.ckpt").training_state.history
    assert history[-1]["valid/score"] > history[0]["valid/score"] + 0.05
    on_gpu = ls.load(tmp_path / "best.ckpt", "cuda")
    model.settings.backend = "auto"
    for mode in model.modes:
        assert_same_outputs(on_gpu.infer(recording, mode=mode), model.infer(recording, mode=mode), 1e-3)
    assert_stream_equals_filter_mode(on_gpu, recording)
