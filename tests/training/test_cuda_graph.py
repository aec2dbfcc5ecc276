"""Training on CUDA: graph replay, waiting for the device, and running out of memory."""

import gc
import logging
import weakref
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning import Callback
from support.fake_cuda import IN_CI, parametrize_cuda
from support.helpers import assert_same_outputs, build, build_gradient_step, fit, quick_fit, toy_recording
from torch.utils._python_dispatch import TorchDispatchMode

import lfads_suite as ls
from lfads_suite.data import store
from lfads_suite.models.checkpoint import get_model_class
from lfads_suite.models.lfads.model import Lfads
from lfads_suite.training.cuda_graph import CudaGraphRunner

gpu = pytest.mark.gpu


def ragged_recording():
    """23 training trials, so that batches of 8 end with a shorter one."""
    recording = toy_recording(29, heldout=np.arange(10) < 2, lengths=14 - np.arange(29) % 4, forward_bins=2)
    recording.neural[0, 3, 5] = np.nan
    return replace(recording, inputs=recording.behavior[..., :1])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        self.calls.append((str(function), [tuple(x.shape) if torch.is_tensor(x) else x for x in leaves]))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["lfads", "dfine"])
def test_the_step_reads_nothing_back_and_keeps_its_shapes(name, monkeypatch):
    """Meta tensors have no values, so any host read or shape that depends on the data raises."""
    assert get_model_class(name).static_step
    _, model, data = build(ragged_recording(), name)
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())  # it knows no meta device
    data.store.move_to(torch.device("meta"))
    monkeypatch.setattr(type(model), "uses_cuda_graphs", True)
    monkeypatch.setattr(model, "wrap_in_cuda_graph", lambda function, get_state: function)
    gradient_step = build_gradient_step(model.to("meta"))
    # The fused optimiser has no meta kernel; the GPU tests capture the real one.
    monkeypatch.setattr(gradient_step.optimizer, "step", lambda: None)
    traces = []
    for step, trials in ((1, np.arange(8)), (2, np.arange(8)), (500, np.arange(8, 16))):
        batch, model.training_state.step = data.store.batch(trials), step
        gradient_step.run(batch)
        with Operations() as operations:
            gradient_step.graph(batch)
        traces.append(operations.calls)
        model.settings.learning_rate /= 2
    # Equal arguments too: no Python number that a graph would freeze follows the step or the settings.
    assert len(traces[1]) > 100 and traces[1] == traces[2]


def test_asking_for_a_missing_gpu_is_one_plain_line(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ls.UserError, match=r"^trainer=gpu needs a CUDA GPU.*trainer=cpu\.$"):
        fit(tmp_path / "run", toy_recording(), trainer="gpu")
    assert not (tmp_path / "run").exists()


def test_running_out_of_gpu_memory_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    loss_terms = Lfads.loss_terms

    def exhausted(model, batch):
        if model.training_state.epoch == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return loss_terms(model, batch)

    monkeypatch.setattr(Lfads, "loss_terms", exhausted)
    with pytest.raises(ls.UserError, match=r"ran out of memory\. Lower data\.batch_size"):
        fit(tmp_path, toy_recording())
    assert ls.load(tmp_path / "last.ckpt").training_state.epoch == 1


class Mutate(Callback):
    def on_train_epoch_start(self, trainer, model):
        if model.training_state.epoch == 5:
            model.settings.learning_rate, model.settings.weight_decay = 0.02, 1.0
            model.settings.dropout, model.settings.coordinated_dropout, model.settings.kl_ic_weight = (
                0.4,
                0.6,
                2.0,
            )


def assert_same_history(first, second):
    for row, expected in zip(first.training_state.history, second.training_state.history, strict=True):
        assert row | {"elapsed_s": 0} == pytest.approx(expected | {"elapsed_s": 0}, rel=2e-3, abs=2e-3)


@parametrize_cuda(*IN_CI)
def test_replay_equals_plain_launches_through_ramps_mutations_and_a_short_batch(cuda):
    settings = {"trainer": "gpu", "max_epochs": 8, "ramp_steps": 20, "callbacks": [Mutate()]}
    settings["backend"] = "triton" if torch.cuda.is_available() else "auto"
    with cuda():
        plain, replayed = (quick_fit(ragged_recording(), cuda_graph=on, **settings) for on in (False, True))
        torch.testing.assert_close(replayed.state_dict(), plain.state_dict(), rtol=1e-2, atol=2e-3)
    assert_same_history(replayed, plain)


def prepare_on_gpu(model, data):
    data.store.move_to(torch.device("cuda"))
    return build_gradient_step(model.cuda())


@parametrize_cuda(*IN_CI)
def test_each_replay_draws_fresh_masks(cuda):
    _, model, data = build(toy_recording(), learning_rate=1e-12, ramp_steps=0)
    with cuda():
        step = prepare_on_gpu(model, data)
        losses = [step.run(data.store.batch(np.arange(8)), 1.0)["loss"].item() for _ in range(8)]
    assert all(step.graph.graphs.values()) and len(set(losses)) == 8


@parametrize_cuda(*IN_CI)
@pytest.mark.parametrize("share", [0.4, 0.0], ids=["resident", "streamed"])
def test_a_step_never_waits_for_the_device(cuda, share, monkeypatch):
    monkeypatch.setattr(store, "DEVICE_MEMORY_FRACTION", share)
    _, model, data = build(ragged_recording())
    expected = data.store.batch(np.arange(8))
    with cuda():
        step = prepare_on_gpu(model, data)
        batch = data.store.batch(np.arange(8))
        torch.testing.assert_close(batch, expected, check_device=False, equal_nan=True)
        try:
            for epoch in range(5):
                torch.cuda.set_sync_debug_mode("error" if epoch == 4 else "default")
                losses = [step.run(*item)["loss"] for item in data.iterate_epoch_batches(epoch)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.stack(losses).isfinite().all()


@parametrize_cuda()
@pytest.mark.parametrize("fault", ["reads the device", "freezes a number"])
def test_a_step_that_cannot_replay_falls_back_unless_a_graph_was_demanded(cuda, fault, caplog):
    _, _, data = build(toy_recording())
    calls = []

    def step(batch):
        calls.append(None)
        return batch.neural.sum() * (batch.neural.max().item() if fault == "reads the device" else len(calls))

    with cuda():
        data.store.move_to(torch.device("cuda"))
        batch, replay = data.store.batch(np.arange(8)), CudaGraphRunner(step, list, is_required=False)
        with caplog.at_level(logging.WARNING):
            results = [replay(batch) for _ in range(4)]
        assert "without a CUDA graph" in caplog.text and results[-1] > 0
        replay = CudaGraphRunner(step, list, is_required=True)
        with pytest.raises(ls.UserError, match="cannot run as a CUDA graph"):
            [replay(batch) for _ in range(4)]


@parametrize_cuda(*IN_CI)
def test_training_frees_its_graphs_without_the_garbage_collector(cuda):
    """The collector could free them during a later capture, which CUDA forbids."""
    graphs = []
    with cuda(), pytest.MonkeyPatch.context() as patch:
        make = torch.cuda.CUDAGraph
        patch.setattr(torch.cuda, "CUDAGraph", lambda: graphs.append(weakref.ref(new := make())) or new)
        gc.disable()
        try:
            quick_fit(toy_recording(bins=6), trainer="gpu", max_epochs=3)
            assert graphs and not any(graph() for graph in graphs)
        finally:
            gc.enable()


@gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_gpu_run_learns_and_its_checkpoint_infers_alike_on_the_cpu(precision, tmp_path):
    recording = ragged_recording()
    settings = {"trainer": "auto", "precision": precision, "cuda_graph": True, "learning_rate": 0.02}
    fit(tmp_path, recording, max_epochs=20, **settings)
    model = fit(tmp_path, recording, max_epochs=40, resume=True, **settings)
    history = ls.load(tmp_path / "last.ckpt").training_state.history
    assert len(history) == 40 and history[-1]["valid/score"] > history[0]["valid/score"] + 0.05
    on_gpu = ls.load(tmp_path / "best.ckpt", "cuda")
    for mode in model.modes:
        assert_same_outputs(on_gpu.infer(recording, mode=mode), model.infer(recording, mode=mode), 1e-3)


@gpu
def test_real_exhaustion_of_gpu_memory_is_explained(tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2e8 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(ls.UserError, match="ran out of memory"):
            fit(tmp_path, toy_recording(400, 2000), trainer="gpu", batch_size=320)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
