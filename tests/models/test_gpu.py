"""Every model and command on a GPU gives what the CPU gives."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from support.fake_cuda import IN_CI, fake_cuda, parametrize_cuda
from support.helpers import assert_same_outputs, fit, quick_fit, toy_recording
from support.sweep_cases import get_worker_ids, read_trials, run_in_process, tiny_config, write_toy

import lfads_suite as ls
from lfads_suite import cli
from lfads_suite.analysis import generator_fixed_points
from lfads_suite.config import options
from lfads_suite.data.writers import write_recording
from lfads_suite.models.checkpoint import get_model_class
from lfads_suite.models.em import EmModel
from lfads_suite.workflows.pool.threads import ThreadWorker
from lfads_suite.workflows.sweep import local, training
from lfads_suite.workflows.sweep.command import run_sweep

TOLERANCE = 2e-3


def make_edge_case_recording(trials=20, channels=10, session="a"):
    """Unequal trials, held-out channels, forward bins, known inputs, and gaps in every series."""
    recording = toy_recording(
        trials,
        9,
        channels,
        heldout=np.arange(channels) < 2,
        lengths=9 - np.arange(trials) % 3,
        forward_bins=1,
    )
    recording.neural[0, 3, 5] = recording.neural[0, 1] = recording.behavior[3, 2] = np.nan
    return replace(recording, inputs=recording.behavior[..., :1], session=session)


def continuous():
    whole = toy_recording(1, 300)
    whole.neural[0, 40:43] = np.nan
    return ls.Recording(whole.neural[0], 0.02, behavior=whole.behavior[0])


def amplitudes():
    recording = toy_recording(20, 9)
    return replace(recording, neural=recording.neural * np.random.default_rng(0).gamma(2, 1, (20, 9, 10)))


def sessions():
    return [make_edge_case_recording(10), make_edge_case_recording(10, 8, "b")]


def saved(model, path):
    model.save_checkpoint(path)
    return path


def check_model(cuda, directory, name, data, **settings):
    """Fit on the GPU with a pause, then use the model there and on the CPU."""
    recording = data[0] if isinstance(data, list) else data
    if name == "nomad":
        settings["source"] = saved(quick_fit(data), directory / "source.ckpt")
    with cuda():
        for epochs in (1, 3):
            model = quick_fit(
                data,
                name,
                directory / "last.ckpt",
                trainer="auto",
                cuda_graph=True,
                max_epochs=epochs,
                **settings,
            )
        assert all(tensor.is_cuda for tensor in model.state_dict().values())
        path = saved(model, directory / "best.ckpt")
        on_gpu, on_cpu = ls.load(path, "cuda"), ls.load(path)
        for mode in model.modes:
            outputs = (
                each.infer(recording, mode=mode, horizon=2 if mode == "predict" else 1)
                for each in (on_gpu, on_cpu)
            )
            assert_same_outputs(*outputs, TOLERANCE)
        if "filter" in model.modes:
            streams = [each.stream(recording.session) for each in (on_gpu, on_cpu)]
            for values in recording.neural.reshape(-1, recording.n_channels)[:4]:
                assert_same_outputs(*(stream.step(values, [0.3]) for stream in streams), TOLERANCE)
        if hasattr(model, "calibrate"):
            outputs = (each.calibrate(recording).infer(recording) for each in (on_gpu, on_cpu))
            assert_same_outputs(*outputs, TOLERANCE)
    if issubclass(get_model_class(name), EmModel):  # these draw nothing at random, so the fits agree too
        expected = quick_fit(data, name, max_epochs=3, **settings)
        np.testing.assert_allclose(on_cpu.infer(data).rates, expected.infer(data).rates, 0.02, 0.02)


@parametrize_cuda()
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=IN_CI if name in ("nomad", "plds") else ()) for name in options("model")],
)
def test_every_model_fits_resumes_infers_and_streams(cuda, name, tmp_path):
    given = {"smoothing_s": 0.02} if name == "fa" else {}  # its search is slow on the stand-in; pca covers it
    check_model(cuda, tmp_path, name, make_edge_case_recording(), **given)


VARIANTS = [
    ("lfads", make_edge_case_recording, {"causal": True, "supervised": True}),
    ("lfads", sessions, {"likelihood": "negative_binomial", "precision": "bfloat16"}),
    ("lfads", amplitudes, {"likelihood": "zero_inflated_gamma", "inferred_input_dim": 0}),
    ("nomad", make_edge_case_recording, {"aligned": "generator_states", "precision": "bfloat16"}),
    ("dfine", sessions, {"supervised": True, "precision": "bfloat16"}),
    ("dfine", amplitudes, {}),
    ("dfine", continuous, {"decoder": "recurrent"}),
    ("meta_kf", sessions, {"learner": "transformer", "precision": "bfloat16"}),
    ("gpfa", continuous, {"segment_bins": 20}),
    ("lds", amplitudes, {}),
    ("plds", continuous, {}),
]


@parametrize_cuda(*IN_CI)
@pytest.mark.parametrize(("name", "data", "settings"), VARIANTS)
def test_other_data_and_settings(cuda, name, data, settings, tmp_path):
    check_model(cuda, tmp_path, name, data(), **settings)


@parametrize_cuda()
def test_the_kalman_filter_runs_as_a_scan(cuda):
    """`backend=triton` raises where `auto` would fall back, which the tests above would not notice."""
    with cuda():
        assert quick_fit(make_edge_case_recording(), "kalman", trainer="gpu", backend="triton").on_gpu


@parametrize_cuda(*IN_CI)
def test_a_run_moves_between_the_cpu_and_a_gpu(cuda, tmp_path):
    with cuda():
        for epochs, trainer in enumerate(["cpu", "gpu", "cpu"], 1):
            model = quick_fit(
                make_edge_case_recording(), last=tmp_path / "last.ckpt", trainer=trainer, max_epochs=epochs
            )
            assert model.on_gpu == (trainer == "gpu") and len(model.training_state.history) == epochs


@parametrize_cuda(*IN_CI)
def test_fixed_points_of_a_model_on_a_gpu(cuda):
    model = quick_fit(make_edge_case_recording())
    output = model.infer(make_edge_case_recording())
    expected = generator_fixed_points(model, output, [0.3], starts=4)
    with cuda():
        found = generator_fixed_points(model.cuda(), output, [0.3], starts=4)
    np.testing.assert_allclose(found.points, expected.points, atol=TOLERANCE)


@parametrize_cuda(*IN_CI)
def test_the_commands_that_take_a_checkpoint(cuda, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recording = replace(make_edge_case_recording(), inputs=None)
    write_recording("a.h5", recording)
    for name in ("lfads", "kalman"):
        saved(quick_fit(recording, name), tmp_path / f"{name}.ckpt")

    def run(command, model, *settings):
        cli.main([command, f"checkpoint={model}.ckpt", "data.path=a.h5", *settings])

    with cuda():
        for device in ("cpu", "auto"):
            run("evaluate", "lfads", f"device={device}", f"output={device}.json")
            run("calibrate", "kalman", f"device={device}", f"output={device}.ckpt", "trials=12")
        run("infer", "lfads", "output=out.npz")
        run("evaluate", "lfads", "stability=true", "nomad.steps=6", "run_dir=days")
    on_cpu, on_gpu = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("cpu", "auto"))
    assert on_gpu["scores"] == pytest.approx(on_cpu["scores"], abs=TOLERANCE)
    assert_same_outputs(*(ls.load(f"{name}.ckpt").infer(recording) for name in ("cpu", "auto")), TOLERANCE)
    expected = ls.load("lfads.ckpt").infer(recording).rates
    np.testing.assert_allclose(np.load("out.npz")["rates"], expected, TOLERANCE, TOLERANCE)
    assert np.isfinite(ls.load("days/nomad-1.ckpt").infer(recording).rates[0]).all()


@parametrize_cuda(*IN_CI)
def test_a_comparison(cuda, tmp_path):
    settings = ["models=[pca,lds,kalman,dfine]", "seeds=1", "neuron_groups=2", "trainer.max_epochs=2"]
    settings += ["data=file", f"data.path={write_toy(tmp_path)}", f"run_dir={tmp_path}/run"]
    with cuda():
        cli.main(["compare", "trainer=gpu", *settings])
    table = pd.read_csv(tmp_path / "run/comparison.csv")
    assert len(table) == 4 and table["behavior_r2"].notna().all()


@parametrize_cuda(*IN_CI)
def test_a_sweep_and_its_ensemble(cuda, tmp_path):
    settings = (
        "trainer=gpu",
        "sweep.trials=2",
        "sweep.ensemble=2",
        "sweep.folds=2",
        "trainer.max_epochs=2",
        "model.refit_steps=2",
    )
    config = tiny_config(write_toy(tmp_path), tmp_path / "run", *settings)
    with cuda():
        directory = run_sweep(config, run_in_process)
        neural = toy_recording().neural[:2]
        outputs = [ls.load(directory / "ensemble.ckpt", device).infer(neural) for device in ("cuda", "cpu")]
    assert_same_outputs(*outputs, TOLERANCE)
    assert "failed" not in set(read_trials(directory)["status"])


@parametrize_cuda(*IN_CI)
def test_concurrent_members_equal_the_same_models_trained_alone(cuda, tmp_path):
    """On a real card, a shared memory pool, workspace or generator state would change the weights."""
    recording = toy_recording(30)
    settings = {"trainer": "gpu", "cuda_graph": True, "max_epochs": 4, "decoder": "linear"}
    with cuda() as stand_in:
        ensemble = fit(tmp_path, recording, ensemble_size=3, **settings)
        if stand_in is not None:  # each member has one stream and one generator state, which no other has
            assert len(stand_in.captures) >= 6 and len(set(stand_in.captures)) == 3
            assert [len(set(column)) for column in zip(*stand_in.captures, strict=True)] == [3, 3, 3]
        for row in json.loads((tmp_path / "summary.json").read_text())["members"][::2]:
            alone = quick_fit(
                recording, seed=row["seed"], split_seed=0, valid_fold=row["valid_fold"], **settings
            )
            expected = {name: value.cpu() for name, value in alone.state_dict().items()}
            torch.testing.assert_close(
                ensemble.members[row["member"]].state_dict(), expected, rtol=0, atol=1e-4
            )


@parametrize_cuda(*IN_CI)
def test_a_population_shares_one_process(cuda, tmp_path, monkeypatch):
    settings = "sweep=pbt", "trainer=gpu", "sweep.ensemble=2", "trainer.max_epochs=3"
    config = tiny_config(write_toy(tmp_path), tmp_path / "run", *settings)
    if cuda is fake_cuda:  # the stand-in does not extend to a child process
        monkeypatch.setattr(local, "ProcessWorker", lambda _, index, capacity: ThreadWorker(capacity, index))
        monkeypatch.setattr(training, "configure_process", lambda thread_count: None)
    with cuda():
        directory = run_sweep(config)
    assert read_trials(directory).status.tolist() == ["finished"] * 3 and len(get_worker_ids(directory)) == 1


FAULTS = {
    "mixing": lambda x: x + torch.ones(3),
    "a total on the host": lambda x: torch.zeros(()).add_(x.sum()),
    "NumPy": lambda x: x.exp().numpy(),
    "an index on the device": lambda x: torch.ones(3)[x.long()],
    "the host's generator": lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    "a product of integers": lambda x: x.long()[None] @ x.long()[:, None],
}


@parametrize_cuda()
@pytest.mark.parametrize("fault", FAULTS)
def test_the_stand_in_refuses_what_cuda_refuses(cuda, fault):
    with cuda():
        x = torch.ones(3, device="cuda")
        assert (x * torch.tensor(2.0))[torch.tensor([0])].cpu().numpy() == [2]
        with pytest.raises((RuntimeError, TypeError)):
            FAULTS[fault](x)
