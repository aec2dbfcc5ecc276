"""Small recordings and quick fits for the tests."""

import numpy as np
import torch

import lfads_suite as ls
from lfads_suite import cli
from lfads_suite.config import compose
from lfads_suite.training.averaging import WeightAverage
from lfads_suite.training.optimization import GradientOptimization
from lfads_suite.training.step import GradientStep
from lfads_suite.workflows import fitting
from lfads_suite.workflows.api import train_config

TINY = {
    "factor_dim": 3,
    "ic_encoder_dim": 8,
    "ci_encoder_dim": 7,
    "controller_dim": 6,
    "inferred_input_dim": 2,
    "ic_dim": 4,
    "generator_dim": 9,
    "posterior_samples": 4,
    "filter_bins": 6,
    "warmup_steps": 2,
    "ramp_steps": 10,
    "max_decay_scale": 1.0,  # a model this small underfits
    "batch_size": 8,
    "max_epochs": 2,
    "trainer": "cpu",
    "logger": "none",
}


def toy_recording(trials=24, bins=14, channels=10, seed=0, **fields):
    """Poisson counts from a rotation with a random phase; behaviour is the rotating state."""
    rng = np.random.default_rng(seed)
    angle = rng.uniform(0, 2 * np.pi, (trials, 1)) + 0.3 * np.arange(bins)
    latents = np.stack([np.cos(angle), np.sin(angle)], axis=-1)
    rates = np.exp(0.8 * latents @ np.random.default_rng(channels).normal(size=(2, channels)))
    return ls.Recording(**{"neural": rng.poisson(rates), "bin_s": 0.02, "behavior": latents} | fields)


def tiny_settings(name, **settings):
    """`settings` over the smallest sizes, of those that the model has."""
    own = set(compose("train", [f"model={name}"])["model"]) | {
        "batch_size",
        "max_epochs",
        "trainer",
        "logger",
    }
    return {key: value for key, value in TINY.items() if key in own} | settings


def fit(directory, recording, name="lfads", **settings):
    """Through the public call, with a run directory."""
    return ls.fit(name, recording, run_dir=directory, **tiny_settings(name, **settings))


def build(recording, name="lfads", **settings):
    """An untrained model with its config and data module."""
    config = train_config(name, **tiny_settings(name, **settings))
    data = fitting.make_data(config, recording if isinstance(recording, list) else [recording])
    return config, fitting.make_model(config, data), data


def quick_fit(recording, name="lfads", last=None, callbacks=(), **settings):
    """A finished model without the run directory and report, which take most of a tiny run's time."""
    config, model, data = build(recording, name, **settings)
    fitting.fit_model(config, model, data, last, callbacks)
    model.finalize_model(data)
    return model


def fit_with_uncertainty(recording, name="lfads", **settings):
    """`quick_fit`, followed by the calibration of `infer(uncertainty=True)`."""
    config, model, data = build(recording, name, **settings)
    fitting.fit_model(config, model, data, finalize=True)
    return model


def build_gradient_step(model, step=1):
    """The step that a fit would run at `step`, without a Trainer. Only this helper knows how it is put together."""
    optimizer, model.training_state.step = model.configure_optimizers(), step
    average = WeightAverage(optimizer.param_groups[0]["params"])
    model.set_knobs(model.schedule(step))
    return GradientStep(model, optimizer, model.settings.learning_rate, average)


def get_gradient_step(trainer):
    """The step of a running fit."""
    return next(callback.step for callback in trainer.callbacks if isinstance(callback, GradientOptimization))


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def assert_same_outputs(first, second, tolerance=0.0):
    for name in ("rates", "factors", "behavior"):
        if getattr(first, name) is not None:
            np.testing.assert_allclose(
                getattr(first, name), getattr(second, name), rtol=tolerance, atol=tolerance
            )


def run_tiny_training(*arguments):
    """`lfads-suite train` on a.h5, with the smallest LFADS and no logger unless `arguments` say otherwise."""
    keys = {argument.partition("=")[0] for argument in arguments}
    defaults = {
        "data.path": "a.h5",
        "data.batch_size": 8,
        "trainer.max_epochs": 2,
        "logger": "none",
        "run_dir": "run",
    }
    if "model" not in keys:
        defaults |= {
            f"model.{key}": value
            for key, value in TINY.items()
            if key.endswith(("_dim", "_samples", "_steps"))
        }
    cli.main(["train", *(f"{key}={value}" for key, value in defaults.items() if key not in keys), *arguments])
