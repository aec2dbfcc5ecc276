"""Callbacks, optimisers and Trainer arguments from the config."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightning import Callback
from support.helpers import quick_fit, run_tiny_training, toy_recording

from lfads_suite import cli
from lfads_suite.models.lfads.model import Lfads

pytestmark = pytest.mark.usefixtures("working_directory")
CALLBACK_SOURCE = """
from pathlib import Path
from lightning import Callback

class Mine(Callback):
    def __init__(self, path):
        self.path = Path(path)

    def on_fit_end(self, trainer, model):
        self.path.write_text(f"{type(trainer.optimizers[0]).__name__} {trainer.global_step}")
"""


def test_a_labs_callback_an_optimizer_and_a_scheduler_are_used(monkeypatch):
    Path("mylab_callbacks.py").write_text(CALLBACK_SOURCE)
    monkeypatch.syspath_prepend(".")
    settings = [
        "+callbacks.mine._target_=mylab_callbacks.Mine",
        "+callbacks.mine.path=seen",
        "callbacks=model_checkpoint",
    ]
    settings += [
        "optimizer=sgd",
        "scheduler=exponential",
        "optimizer.scheduler.gamma=0.5",
        "model.warmup_steps=0",
    ]
    run_tiny_training(*settings, "trainer.max_epochs=3")
    assert Path("seen").read_text() == "SGD 9" and len(list(Path("run/checkpoints").glob("*.ckpt"))) == 3
    cli.main(["train", "run_dir=run", "resume=true", "trainer.max_epochs=4"])
    metrics = pd.read_csv("run/metrics.csv")
    assert metrics.learning_rate.tolist() == pytest.approx(0.0008 * 0.5 ** np.arange(4))
    with pytest.raises(SystemExit, match="optimizer._target_ was"):
        cli.main(["train", "run_dir=run", "resume=true", "optimizer=adamw"])


@pytest.mark.parametrize(
    ("settings", "step_count", "validated_epochs"),
    [
        ("trainer.fast_dev_run=true", 1, [1]),
        ("+trainer.max_steps=2", 2, [0]),
        ("trainer.check_val_every_n_epoch=2 trainer.max_epochs=4", 12, [2, 4]),
        ("trainer.limit_train_batches=1", 2, [1, 2]),
    ],
)
def test_trainer_arguments_pass_through(settings, step_count, validated_epochs):
    run_tiny_training(*settings.split())
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["steps"] == step_count and np.isfinite(summary["best_score"])
    assert pd.read_csv("run/metrics.csv").epoch.tolist() == validated_epochs


def test_accumulation_updates_with_the_mean_gradient(monkeypatch):
    class RecordGradients(Callback):
        gradients = []

        def on_before_optimizer_step(self, trainer, model, optimizer):
            self.gradients.append(model.read_out.bias.grad[0, 0].item())

    factors = iter([1.0, 2.0, 7.0] * 2)

    def compute_linear_loss(model, batch):
        return {"loss": model.read_out.bias[0, 0] * next(factors) + 10}

    monkeypatch.setattr(Lfads, "loss_terms", compute_linear_loss)
    quick_fit(toy_recording(), callbacks=[RecordGradients()], accumulate_grad_batches=2)
    assert RecordGradients.gradients == [1.5, 7.0, 1.5, 7.0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("trainer.fast_dev_rum=true", "Did you mean trainer.fast_dev_run"),
        ("trainer.limit_train_batches=-3", "Trainer refuses"),
        ("optimizer.lr=0.1", "Set model.learning_rate"),
        ("optimizer.beta=0.1", "beta"),
        ("optimizer=sgd model=pca", "not trained by gradient"),
        ("+callbacks.mine._target_=absent.Mine", "callbacks.mine.*absent"),
        ("+callbacks.mine.path=3", "no _target_"),
        ("hydra.run.dir=elsewhere", "Both run_dir and hydra.run.dir"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(settings, cause):
    with pytest.raises(SystemExit, match=cause):
        run_tiny_training(*settings.split())
    assert not Path("run").exists()
