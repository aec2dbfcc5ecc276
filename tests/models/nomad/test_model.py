"""Alignment to a later day: what it recovers, what it leaves alone, and what it refuses."""

import json
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from support.helpers import assert_same_outputs, assert_same_weights, build, fit, quick_fit, toy_recording

import lfads_suite as ls
from lfads_suite import cli, metrics
from lfads_suite.data.batch import Batch
from lfads_suite.data.writers import write_recording
from lfads_suite.models.ensemble import Ensemble
from lfads_suite.models.lfads import day_zero
from lfads_suite.models.nomad.layers import FLOOR, Divergence
from lfads_suite.nn import stabilizer
from lfads_suite.training.validation import MAX_ENTRY_LOSS

CHANNELS = 40
IDS = np.arange(CHANNELS) + 100


def day(seed, trials=48, **fields):
    return toy_recording(trials, 14, CHANNELS, seed, **{"channel_id": IDS} | fields)


def scrambled(recording, count=CHANNELS // 2):
    """The first `count` channels carry their neighbours' activity."""
    order = np.r_[np.roll(np.arange(count), 1), count:CHANNELS]
    return replace(recording, neural=recording.neural[..., order])


def saved(model, path):
    model.save_checkpoint(path)
    return path


def r2(model, recording):
    return metrics.r_squared(model.infer(recording).behavior, recording.behavior)


def align(recording, source, **settings):
    return quick_fit(recording, "nomad", source=source, **{"batch_size": 24} | settings)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = quick_fit(day(0, 96), max_epochs=20, batch_size=16, learning_rate=0.03)
    return saved(model, tmp_path_factory.mktemp("day0") / "best.ckpt")


@pytest.fixture(scope="module")
def later():
    return scrambled(day(1))


@pytest.fixture(scope="module")
def aligned(source, later):
    return align(later, source, weight_decay=5.0)


def test_it_restores_the_frozen_decoder(source, later, aligned):
    undrifted = r2(ls.load(source), day(1))
    assert undrifted > 0.85 and r2(ls.load(source), later) < undrifted - 0.1
    assert r2(aligned, later) > 0.97 * undrifted
    assert aligned.stored["verdict"]["trusted"]
    assert aligned.stored["source"]["candidate"] == "retuned"
    logged = {f"{split}/{term}" for split in ("train", "valid") for term in ("elbo", "kl_ic", "kl_input")}
    assert logged | {"train/distillation", "valid/kl_alignment"} <= set(aligned.training_state.history[-1])


def test_the_method_of_the_paper(source, later):
    model = align(later, source, method="paper")
    assert r2(model, later) > 0.97 * r2(ls.load(source), day(1))
    assert {"train/kl_alignment", "valid/behavior_r2"} <= set(model.training_state.history[-1])
    assert "train/distillation" not in model.training_state.history[-1]


def test_renormalisation_is_the_source_on_rescaled_counts(source):
    """The expected input is computed from the formula in the manual."""
    before, recording = ls.load(source), day(1, split=["train"] * 40 + ["valid"] * 8)
    recording.neural[..., ::2] += day(2).neural[..., ::2]
    model = align(recording, source, method="renormalisation")
    reference, mean = before.normalizer.mean[0].numpy(), recording.neural[:40].mean((0, 1))
    mapped = reference + ((reference + 0.02) / (mean + 0.02)) ** 0.75 * (recording.neural - mean)
    batch = Batch.unscored(
        torch.tensor(mapped), torch.ones(1, 1, CHANNELS), torch.zeros(48, dtype=torch.long)
    )
    with torch.no_grad():
        expected = before.predict(batch, "smooth", 1).factors
    np.testing.assert_allclose(model.infer(recording).factors, expected, atol=1e-3)


def test_an_ensemble_is_aligned_member_by_member(source, later, aligned, tmp_path):
    path = saved(Ensemble.of([ls.load(source), aligned]), tmp_path / "ensemble.ckpt")
    model = fit(tmp_path / "run", later, "nomad", source=path, concurrent_members=1, batch_size=24)
    assert [member.name for member in model.members] == ["nomad", "nomad"]
    assert r2(model, later) > 0.9 and model.infer(later).trusted
    anchoring = np.mean([member.stored["verdict"]["anchoring"] for member in model.members])
    summary = json.loads((model.run_dir / "summary.json").read_text())
    assert summary["verdict"]["anchoring"] == pytest.approx(anchoring)
    with pytest.raises(ls.UserError, match="is an ensemble"):
        build(later, "nomad", source=path)


def test_a_source_of_several_days(later, tmp_path):
    """Each day lacks other channels, so only their union covers the later day."""
    parts = slice(0, 30), slice(10, CHANNELS)
    days = [
        day(seed, 64, session=f"s{seed}", neural=day(seed, 64).neural[..., part], channel_id=IDS[part])
        for seed, part in zip((3, 4), parts, strict=True)
    ]
    path = saved(quick_fit(days, max_epochs=15, batch_size=16, learning_rate=0.03), tmp_path / "best.ckpt")
    model = align(day(1), path, method="renormalisation", max_epochs=1)
    assert model.read_in.start.any(1).all() and r2(model, day(1)) > 0.8


def test_aligning_day_zero_to_itself_costs_nothing(source):
    assert r2(align(day(0, 96), source), day(2)) > r2(ls.load(source), day(2)) - 0.01


def test_weight_decay_leaves_what_is_frozen_alone(source, aligned):
    before = ls.load(source)
    assert_same_weights(before.network, aligned.network)
    assert all(parameter.grad is None for parameter in aligned.network.parameters())
    assert aligned.read_in.residual.any()
    torch.testing.assert_close(aligned.decoders, before.decoders, rtol=0, atol=0)


def test_behaviour_shapes_nothing(source, later, aligned):
    for behavior in (None, later.behavior[::-1]):
        other = align(replace(later, behavior=behavior), source, weight_decay=5.0)
        assert_same_weights(other, aligned)
        assert_same_outputs(other.infer(later), aligned.infer(later))
        assert other.stored["verdict"] == aligned.stored["verdict"]


def test_channels_may_be_lost_gained_reordered_and_missing(source):
    recording, rng = day(1), np.random.default_rng(0)
    order = rng.permutation(CHANNELS)[:20]
    ids = IDS[order] + 1000 * (np.arange(20) < 5)
    neural = recording.neural[..., order].copy()
    neural[rng.random(neural.shape) < 0.05], neural[..., 7] = np.nan, 0
    changed = replace(recording, neural=neural, channel_id=ids, heldout=np.arange(20) == 9)
    model = align(changed, source)
    assert r2(model, changed) > 0.95 * r2(ls.load(source), recording)
    assert model.infer(changed).rates.shape == neural.shape


def test_array_wide_bursts_are_not_amplified(source, later):
    neural = later.neural.copy()
    neural[..., :4] = 0  # channels that fire only in the bursts
    neural[::16, 6] += 60
    model = align(replace(later, neural=neural), source)
    rates = model.infer(neural).rates
    assert rates.max() < 2 * neural.max()
    assert metrics.bits_per_spike(rates, neural) > 0
    assert r2(model, replace(later, neural=neural)) > 0.7


def test_the_checkpoint_stands_alone_and_is_a_source_in_turn(source, later, tmp_path):
    copy = shutil.copy(source, tmp_path / "day0.ckpt")
    model = align(later, copy)
    assert copy.read_bytes() == source.read_bytes()
    copy.unlink()
    path = saved(model, tmp_path / "day1.ckpt")
    assert_same_outputs(ls.load(path).infer(later), model.infer(later))
    # No channel is now where it was on day 0.
    last = scrambled(day(2))
    last = replace(last, neural=last.neural[..., np.r_[:20, 21:CHANNELS, 20]])
    assert r2(align(last, path), last) > 0.95 * r2(ls.load(source), day(2))


@pytest.mark.parametrize("kind", ["noise", "other neurons"])
def test_unrelated_data_fails_the_verdict(source, kind, tmp_path):
    noise = np.random.default_rng(0).poisson(1.5, (48, 14, CHANNELS))
    neural = noise if kind == "noise" else toy_recording(48, 14, CHANNELS + 1, 3).neural[..., 1:]
    model = align(day(1, neural=neural), source)
    verdict = model.stored["verdict"]
    assert not verdict["trusted"]
    assert ("held_out_gain" if kind == "noise" else "anchoring") in verdict["failed"]
    built_on = align(day(1, neural=neural), saved(model, tmp_path / "failed.ckpt"), max_epochs=1)
    assert "untrusted_sources" in built_on.stored["verdict"]["failed"]


def test_one_exploding_rate_does_not_decide_the_held_out_gain(source, later):
    _, model, data = build(later, "nomad", source=source)
    before = day_zero.compute_latent_statistics(model, data.store, data.train_trials)["gain"]
    model.read_out.bias.data[0, 0] = 20.0
    after = day_zero.compute_latent_statistics(model, data.store, data.train_trials)["gain"]
    assert before - 1.5 * MAX_ENTRY_LOSS / CHANNELS < after < before


def test_a_continuous_day(source, later):
    neural, behavior = (series.reshape(-1, series.shape[-1]) for series in (later.neural, later.behavior))
    recording = ls.Recording(neural, 0.02, behavior, channel_id=IDS)
    # With no overlap, windows of a trial's length are the trials.
    model = align(recording, source, window_s=0.28, overlap=0.0, valid_fraction=0.25)
    assert r2(model, later) > 0.9 and model.infer(recording).rates.shape == neural.shape


def test_a_continuous_day_is_cut_like_the_source(later, tmp_path):
    continuous = ls.Recording(later.neural.reshape(-1, CHANNELS), later.bin_s, channel_id=IDS)
    source = saved(quick_fit(continuous, window_s=0.28, max_epochs=1), tmp_path / "day0.ckpt")
    for settings, expected in (({}, 14), ({"window_s": 0.4}, 20)):
        assert build(continuous, "nomad", source=source, **settings)[1].layout.bins == expected


def test_the_run_directory_holds_the_verdict(source, later, tmp_path):
    directory = fit(tmp_path / "run", replace(later, behavior=None), "nomad", source=source).run_dir
    assert json.loads((directory / "summary.json").read_text())["verdict"]["trusted"]
    assert "The alignment can be trusted" in (directory / "report.html").read_text()
    with h5py.File(directory / "outputs.h5") as file:
        assert metrics.r_squared(file["behavior"][:], later.behavior) > 0.9


def test_other_kinds_of_source(tmp_path):
    """Several sessions, known inputs, a Gaussian likelihood and no decoder; generator states are aligned."""
    inputs = {"inputs": np.random.default_rng(0).normal(size=(24, 14, 1)), "input_names": ["cue"]}
    days = [toy_recording(channels=n, session=f"s{n}", behavior=None, **inputs) for n in (6, 9)]
    path = saved(quick_fit(days, likelihood="gaussian", max_epochs=1), tmp_path / "best.ckpt")
    with pytest.raises(ls.UserError, match="one of s6, s9"):
        align(days[0], path)
    with pytest.raises(ls.UserError, match="1 known inputs and this data has 0"):
        align(replace(days[0], inputs=None), path, source_session="s6")
    with pytest.raises(ls.UserError, match="has the known inputs"):
        align(replace(days[0], input_names=["reward"]), path, source_session="s6")
    out = align(days[0], path, source_session="s6", aligned="generator_states").infer(days[0])
    assert out.rates.shape == (24, 14, 6) and np.isfinite(out.rates).all() and out.behavior is None


def test_inputs_that_day_zero_lacked_are_ignored(source, later, aligned):
    assert_same_weights(align(replace(later, inputs=later.behavior), source, weight_decay=5.0), aligned)


def test_one_trial_a_batch_and_one_to_validate(source):
    model = align(day(1, trials=4), source, batch_size=1)
    assert np.isfinite(model.infer(day(1)).behavior).all()


@pytest.mark.parametrize(
    ("recording", "message"),
    [
        (day(1, bin_s=0.05), "0.02 s bins and this data has 0.05"),
        (day(1, trials=2), "14 training bins, too little for the covariance of 3 factors"),
        (day(1, behavior=np.zeros((48, 14, 3))), "decodes 2 behaviour columns"),
        (day(1, neural=np.sqrt(day(1).neural)), "poisson likelihood does not allow"),
        ([day(1, session="a"), day(2, session="b")], "one recording at a time"),
    ],
)
def test_days_that_cannot_be_aligned(source, recording, message):
    with pytest.raises(ls.UserError, match=message):
        build(recording, "nomad", source=source)


@pytest.mark.parametrize(("name", "message"), [("dfine", "holds a dfine model"), ("lfads", "unfinished run")])
def test_sources_that_cannot_be_aligned_to(name, message, tmp_path):
    with pytest.raises(ls.UserError, match=message):
        build(day(1), "nomad", source=saved(build(day(0), name)[1], tmp_path / "other.ckpt"))


@pytest.mark.parametrize("width", [5, 73])
def test_divergence_equals_torch_distributions(width):
    """With padding, one constant column and one duplicated."""
    generator = torch.Generator().manual_seed(0)
    first, second = (torch.randn(50, 20, width, generator=generator) @ torch.rand(width, width) for _ in "ab")
    for values in (first, second):
        values[..., 0], values[..., 1] = 3.0, values[..., 2]
    within = (torch.arange(20) < torch.randint(5, 21, (50, 1), generator=generator))[..., None]
    rows = first.flatten(0, 1).double(), second[within[..., 0]].double()
    covariances = [part.T.cov(correction=0) for part in rows]
    floor = FLOOR * torch.linalg.eigvalsh(covariances[0])[-1] * torch.eye(width)
    before, now = (
        torch.distributions.MultivariateNormal(part.mean(0), covariance + floor)
        for part, covariance in zip(rows, covariances, strict=True)
    )
    divergence = Divergence(width)
    divergence.fit(before.mean.float(), covariances[0].float())
    found = divergence(second.requires_grad_(), within.float())
    assert found.item() == pytest.approx(torch.distributions.kl_divergence(now, before).item(), rel=1e-3)
    (gradient,) = torch.autograd.grad(found, second)
    assert gradient.isfinite().all() and not gradient[~within[..., 0]].any()


def test_factor_analysis_equals_scikit_learn(monkeypatch):
    from sklearn.decomposition import FactorAnalysis

    monkeypatch.setattr(stabilizer, "FIT_SMOOTHING_S", 1e-4)
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2000, 3)) @ rng.normal(size=(3, 15)) + rng.normal(size=(2000, 15)) * np.linspace(
        1, 2, 15
    )
    ours = stabilizer.fit_factors(rows[None].astype(np.float32), np.ones((1, 2000, 1), np.float32), 1.0, 3)
    np.testing.assert_allclose(ours.noise, FactorAnalysis(3).fit(rows).noise_variance_, rtol=0.02)


def test_procrustes_ignores_unstable_channels():
    rng = np.random.default_rng(0)
    reference = rng.normal(size=(4, 40))
    truth = np.where(np.arange(40) < 10, rng.normal(size=(4, 40)), reference)
    rotated = np.linalg.qr(rng.normal(size=(4, 4))).Q @ truth
    found = stabilizer.align_factors(stabilizer.Factors(rotated, np.ones(40)), reference)
    np.testing.assert_allclose(found.loadings, truth, atol=1e-8)


@pytest.mark.gpu
def test_alignment_replays_as_a_cuda_graph(source, later, tmp_path):
    settings = {"trainer": "gpu", "cuda_graph": True, "max_epochs": 6, "logger": "none"}
    model = ls.fit("nomad", later, source=source, run_dir=tmp_path / "run", **settings)
    assert_same_weights(ls.load(source).network, model.network)
    assert r2(model, later) > 0.95 * r2(ls.load(source), day(1))
    assert model.stored["verdict"]["trusted"]
    write_recording(tmp_path / "later.h5", later)
    paths = [f"data.path={tmp_path / 'later.h5'}", f"run_dir={tmp_path / 'days'}"]
    cli.main(["evaluate", f"checkpoint={source}", "stability=true", "device=cuda", "nomad.steps=8", *paths])
    assert json.loads((tmp_path / "days/summary.json").read_text())["scores"][-1]["r2"] > 0.8
