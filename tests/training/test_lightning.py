"""The models under a user's own `lightning.Trainer`."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from support.helpers import assert_same_outputs, assert_same_weights, fit, tiny_settings, toy_recording

import lfads_suite as ls
from lfads_suite.config import options

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
RECORDING = toy_recording(split=np.repeat(["train", "valid", "test"], [16, 4, 4]))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_modules(name="lfads", recording=RECORDING, **settings):
    settings = tiny_settings(name, **settings)
    return ls.build_modules(
        name, recording, **{k: v for k, v in settings.items() if k not in ("max_epochs", "trainer", "logger")}
    )


def make_trainer(**arguments):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 4,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**defaults | arguments)


@pytest.mark.parametrize("name", options("model"))
def test_a_plain_trainer_gives_the_model_of_fit(name, tmp_path):
    settings = {"source": fit(tmp_path / "source", RECORDING)} if name == "nomad" else {}
    model, data = build_modules(name, **settings)
    trainer = make_trainer(max_epochs=3)
    trainer.fit(model, datamodule=data)
    expected = fit(tmp_path / "run", RECORDING, name, max_epochs=3, **settings)
    model.save_checkpoint("saved/a.ckpt")
    loaded = ls.load("saved/a.ckpt")
    assert_same_weights(loaded, expected)
    (output,) = trainer.predict(model, datamodule=data)
    assert output.behavior is not None
    assert_same_outputs(output, expected.infer(RECORDING, mode=model.modes[0]), 1e-5)
    for module in (model, loaded):
        (scores,) = make_trainer().validate(module, datamodule=data, verbose=False)
        assert scores["valid/score"] == pytest.approx(model.training_state.best_score, abs=1e-4)
    (scores,) = trainer.test(model, datamodule=data, verbose=False)
    assert np.isfinite(scores["test/score"]) and scores["test/score"] != pytest.approx(
        model.training_state.best_score
    )


def test_loggers_get_every_epoch_and_validation_follows_its_interval():
    model, data = build_modules()
    logger = CSVLogger("logs")
    make_trainer(max_epochs=6, check_val_every_n_epoch=3, logger=logger).fit(model, data)
    metrics = pd.read_csv(f"{logger.log_dir}/metrics.csv")
    assert metrics.dropna(subset="train/elbo").epoch.tolist() == list(range(6))
    validated = metrics.dropna(subset="valid/score")
    assert validated.epoch.tolist() == [2, 5] and model.hparams.factor_dim == 3
    assert validated["valid/score"].max() == pytest.approx(model.training_state.best_score)


@pytest.mark.parametrize("save_weights_only", [False, True])
def test_model_checkpoint_saves_the_weights_that_were_scored(save_weights_only):
    model, data = build_modules()
    saver = ModelCheckpoint(monitor="valid/score", mode="max", save_weights_only=save_weights_only)
    make_trainer(max_epochs=8, callbacks=[saver]).fit(model, data)
    loaded = type(model).load_from_checkpoint(saver.best_model_path, posterior_samples=0)
    assert_same_weights(loaded, model)
    assert loaded.settings.posterior_samples == loaded.hparams.posterior_samples == 0
    for overrides, cause in (({"factor_dim": 5}, "shapes"), ({"factors_dim": 5}, "Did you mean")):
        with pytest.raises(ls.UserError, match=cause):
            type(model).load_from_checkpoint(saver.best_model_path, **overrides)


def test_a_model_checkpoint_resumes_to_the_weights_of_an_unbroken_fit():
    (whole, data), (first, _), (resumed, _) = (build_modules() for _ in range(3))
    make_trainer(max_epochs=5).fit(whole, data)
    (trainer := make_trainer(max_epochs=2)).fit(first, data)
    make_trainer(max_epochs=5).fit(resumed, data, ckpt_path=trainer.checkpoint_callback.best_model_path)
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize(
    ("arguments", "step_count"),
    [
        ({"callbacks": [EarlyStopping("valid/score", min_delta=1e9, patience=2, mode="max")]}, 6),
        ({"max_steps": 5}, 5),
        ({"fast_dev_run": True}, 1),
        ({"max_epochs": 2, "limit_val_batches": 0}, 4),
    ],
)
def test_the_trainer_decides_when_to_stop(arguments, step_count):
    model, data = build_modules()
    (trainer := make_trainer(**{"max_epochs": 50} | arguments)).fit(model, data)
    assert trainer.global_step == step_count and model.infer(RECORDING).behavior is not None


class RecordWeights(Callback):
    def __init__(self):
        self.weights = []

    def on_train_batch_end(self, trainer, model, *arguments):
        self.weights.append(model.read_out.bias.detach().clone())


@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.RMSprop])
def test_a_scheduler_sets_the_learning_rate(optimizer_class):
    model, data = build_modules(warmup_steps=0)

    def configure_optimizers():
        optimizer = optimizer_class(model.parameters(), 0.02)
        return [optimizer], [
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: [1, 0.5, 0, 0][epoch])
        ]

    model.configure_optimizers, recorder = configure_optimizers, RecordWeights()
    make_trainer(max_epochs=3, callbacks=[recorder]).fit(model, data)
    assert [row["learning_rate"] for row in model.training_state.history] == pytest.approx([0.02, 0.01, 0])
    assert not torch.equal(*recorder.weights[2:4]) and torch.equal(recorder.weights[3], recorder.weights[5])


@pytest.mark.parametrize(("monitor", "expected"), [(None, [1, 1, 1]), ("valid/score", [1, 1, 0.5])])
def test_a_plateau_scheduler_follows_its_monitor_or_else_the_score(monitor, expected):
    model, data = build_modules(warmup_steps=0)

    def configure_optimizers():
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, threshold=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": monitor}}

    model.configure_optimizers = configure_optimizers
    make_trainer(max_epochs=3).fit(model, data)
    history = pd.DataFrame(model.training_state.history)
    assert history["valid/score"][1] > history["valid/score"][0]
    assert (history.learning_rate / 0.01).tolist() == pytest.approx(expected)


def test_epochs_without_validation_are_not_a_plateau():
    model, data = build_modules(patience=3, plateau_steps=1)
    make_trainer(max_epochs=10, check_val_every_n_epoch=5).fit(model, data)
    history = model.training_state.history
    assert [row["epoch"] for row in history] == [5, 10]
    assert history[1]["learning_rate"] == pytest.approx(model.settings.learning_rate)


def test_weight_decay_spares_parameters_outside_the_optimizer():
    model, data = build_modules(weight_decay=1.0)
    model.configure_optimizers = lambda: torch.optim.Adam([model.read_out.bias], 0.01)
    expected = model.read_out.weight.detach().clone()
    make_trainer(max_epochs=1).fit(model, data)
    assert torch.equal(model.read_out.weight, expected)


def test_restoring_the_best_checkpoint_keeps_a_decoder_and_callbacks_get_the_loss():
    class RecordLoss(Callback):
        def on_train_batch_end(self, trainer, model, outputs, *arguments):
            self.loss = float(outputs["loss"])

    (model, data), recorder = build_modules(), RecordLoss()
    trainer = make_trainer(callbacks=[recorder, ModelCheckpoint(monitor="valid/score", mode="max")])
    trainer.fit(model, data)
    expected = model.infer(RECORDING)
    trainer.test(model, datamodule=data, ckpt_path="best", verbose=False)
    np.testing.assert_allclose(model.infer(RECORDING).behavior, expected.behavior, atol=1e-5)
    assert np.isfinite(recorder.loss)


def test_any_optimizer_and_a_plateau_scheduler_can_be_named_by_their_targets():
    scheduler = {
        "_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau",
        "monitor": "absent",
        "_partial_": True,
    }
    model, data = build_modules(optimizer={"_target_": "torch.optim.RMSprop", "scheduler": scheduler})
    with pytest.raises(ls.UserError, match="monitor='absent' is not one of.*valid/score"):
        (trainer := make_trainer()).fit(model, data)
    assert type(trainer.optimizers[0]) is torch.optim.RMSprop


def test_other_data_and_missing_test_trials_are_refused():
    model, data = build_modules(recording=toy_recording())
    with pytest.raises(ls.UserError, match="no test trials"):
        make_trainer().test(model, datamodule=data)
    with pytest.raises(ls.UserError, match="differ from the model's"):
        make_trainer().fit(model, build_modules(recording=toy_recording(channel_id=np.arange(10)[::-1]))[1])
    with pytest.raises(ls.UserError, match="does not use trainer.max_epochs"):
        ls.build_modules("pca", RECORDING, max_epochs=3)
