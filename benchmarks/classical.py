"""The classical models beside Elephant and dynamax in CPU time, and their scores. docs/classical.md has the results."""

import argparse
import contextlib
import io
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from lightning import Callback

import lfads_suite as ls
from lfads_suite import metrics
from lfads_suite.evaluation.scores import score
from lfads_suite.models.classical.regression import Regression
from lfads_suite.ops.memory import maximize_malloc_caching
from lfads_suite.workflows import fitting
from lfads_suite.workflows.api import train_config

MODELS = ["smoothing", "pca", "fa", "gpfa", "lds", "plds"]
LATENTS, BIN_S = 18, 0.005


def read_maze(directory: Path) -> tuple[ls.Recording, ls.Recording]:
    """The 75 training and the 25 evaluation trials."""
    maze = ls.read(directory / "mc_maze_small.h5", bin_s=BIN_S)
    train, test = (maze.select(np.flatnonzero(maze.split == name)) for name in ("train", "test"))
    return replace(train, split=None), test


def all_for_training(recording: ls.Recording) -> ls.Recording:
    """A run needs validation trials, so copies of a few stand in. They select nothing here."""
    count = recording.n_trials
    copied = replace(recording, trial_id=None).select(np.append(np.arange(count), np.arange(count // 5)))
    return replace(copied, split=["train"] * count + ["valid"] * (count // 5), trial_id=None)


def shown_roots(recording: ls.Recording) -> np.ndarray:
    return np.sqrt(
        recording.neural[:, : recording.n_bins - recording.forward_bins, ~recording.heldout].astype(float)
    )


def build(name: str, recording: ls.Recording, **settings):
    config = train_config(name, trainer="cpu", logger="none", **settings)
    data = fitting.make_data(config, [recording])
    return config, fitting.make_model(config, data), data


def timed_fit(name: str, recording: ls.Recording, callbacks=(), **settings):
    """The whole of training, with validation in every epoch."""
    started = time.process_time()
    config, model, data = build(name, recording, **settings)
    fitting.fit_model(config, model, data, callbacks=callbacks)
    return model, time.process_time() - started


def warm_up(name: str) -> None:
    counts = np.random.default_rng(0).poisson(1, (10, 10, 6))
    timed_fit(name, ls.Recording(counts, bin_s=0.02), max_epochs=2)


def seconds_per_call(function, repeats: int = 9) -> float:
    times = []
    with maximize_malloc_caching():
        for _ in range(repeats + 1):
            started = time.process_time()
            function()
            times.append(time.process_time() - started)
    return float(np.median(times[1:]))


class StopAt(Callback):
    """Ends training at a log-likelihood, and keeps that epoch's parameters."""

    def __init__(self, log_likelihood: float):
        self.log_likelihood = log_likelihood

    def on_train_epoch_end(self, trainer, model) -> None:
        model.best_state = {name: value.clone() for name, value in model.state_dict().items()}
        trainer.should_stop = model.training_state.history[-1]["train/log_likelihood"] >= self.log_likelihood


def gpfa(directory: Path) -> None:
    """Elephant has its defaults and is handed binned data. It scores both models' parameters."""
    from elephant.gpfa import gpfa_core

    def sequences(recording: ls.Recording) -> np.ndarray:
        return np.array(
            [(len(trial), trial.T) for trial in shown_roots(recording)], [("T", int), ("y", object)]
        )

    train, test = read_maze(directory)
    started = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        theirs, info = gpfa_core.fit(sequences(train), x_dim=LATENTS, bin_width=1000 * BIN_S)
    peer_s = time.process_time() - started
    inferred, peer_likelihood = gpfa_core.exact_inference_with_ll(sequences(train), theirs)
    peer_likelihood /= train.n_trials

    def factors(trials: np.ndarray) -> torch.Tensor:
        latents = np.concatenate([trial.T for trial in trials["latent_variable"]])
        return torch.tensor(latents @ np.linalg.qr(theirs["C"]).R.T)

    def heldout(recording: ls.Recording) -> torch.Tensor:
        return torch.tensor(recording.neural[:, : -recording.forward_bins, recording.heldout]).flatten(0, 1)

    targets = heldout(train)
    regression = Regression(LATENTS, targets.shape[1], counts=True)
    regression.fit(factors(inferred), targets, torch.ones_like(targets), targets.mean(0) + 1e-9)
    rates = regression(factors(gpfa_core.exact_inference_with_ll(sequences(test), theirs, get_ll=False)[0]))
    print(
        f"Elephant: {peer_s:.1f} s for {len(info['iteration_time'])} iterations, log-likelihood "
        f"{peer_likelihood:.2f} a trial, co-bps {metrics.bits_per_spike(rates.numpy(), heldout(test).numpy()):.3f}"
    )

    warm_up("gpfa")
    settings = {"factor_dim": LATENTS, "patience": None, "max_epochs": 100}
    model, seconds = timed_fit("gpfa", all_for_training(train), [StopAt(peer_likelihood)], **settings)
    ours = theirs | {
        "C": model.loading.numpy(),
        "d": (model.channels.mean + model.offset).numpy(),
        "R": np.diag(model.noise),
        "gamma": model.timescales.numpy() ** -2,
    }
    checked = gpfa_core.exact_inference_with_ll(sequences(train), ours)[1] / train.n_trials
    print(
        f"all 75 trials, to Elephant's likelihood: {seconds:.2f} s for {model.training_state.epoch} epochs, "
        f"{peer_s / seconds:.1f}x, log-likelihood {model.training_state.history[-1]['train/log_likelihood']:.4f} "  # noqa: E501
        f"({checked:.4f} by Elephant), co-bps {score(model, test).values('test')['co_bps']:.3f}"
    )
    model, seconds = timed_fit("gpfa", train, factor_dim=LATENTS)
    print(
        f"60 trials, stopped on the other 15: {seconds:.2f} s for {model.training_state.epoch} epochs, "
        f"{peer_s / seconds:.1f}x, co-bps {score(model, test).values('test')['co_bps']:.3f}"
    )
    refit(train, test, model.training_state.best_epoch)


def refit(train: ls.Recording, test: ls.Recording, epochs: int) -> None:
    settings = {"factor_dim": LATENTS, "patience": None, "max_epochs": epochs}
    model, seconds = timed_fit("gpfa", all_for_training(train), [StopAt(np.inf)], **settings)
    likelihoods = [row["train/log_likelihood"] for row in model.training_state.history]
    print(
        f"all 75 trials, for the {epochs} epochs that were best there: {seconds:.2f} s, log-likelihood "
        f"{likelihoods[-1]:.2f} (smallest rise {np.diff(likelihoods).min():.2g}), "
        f"co-bps {score(model, test).values('test')['co_bps']:.3f}"
    )


def scaling(directory: Path) -> None:
    """GPFA's first EM updates, as the same trials are repeated, joined, cut short or given gaps."""
    roots, rng = shown_roots(read_maze(directory)[0]), np.random.default_rng(0)
    trials, bins, _ = roots.shape
    cases = {
        "equal trials": {"neural": roots},
        "16 times as many": {"neural": np.tile(roots, (16, 1, 1))},
        "16 times as long": {"neural": np.tile(roots, (1, 16, 1))},
        "half to full length": {"neural": roots, "lengths": rng.integers(bins // 2, bins + 1, trials)},
        "1% of the entries missing": {"neural": np.where(rng.random(roots.shape) < 0.01, np.nan, roots)},
    }
    for name, fields in cases.items():
        _, model, data = build("gpfa", ls.Recording(**fields, bin_s=BIN_S), factor_dim=LATENTS)
        print(f"{name}: {1000 * seconds_per_call(partial(model.update, data), 3):.0f} ms an update")


def lds(directory: Path) -> None:
    """dynamax is timed in float32, after compilation, from the same parameters; it scores them in float64."""
    import jax
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    train = read_maze(directory)[0]
    warm_up("lds")
    for channels, states in ((20, 4), (107, LATENTS)):
        values = shown_roots(train)[..., :channels]
        recording = all_for_training(ls.Recording(values, bin_s=BIN_S))
        _, model, data = build("lds", recording, factor_dim=states)
        ours = seconds_per_call(partial(model.update, data))
        likelihood = model.update(data)["log_likelihood"].item()

        peer = LinearGaussianSSM(states, channels)
        weights = {
            "initial_mean": model.initial_mean,
            "initial_covariance": model.initial_covariance,
            "dynamics_weights": model.transition,
            "dynamics_bias": model.input_weights[:, -1],
            "dynamics_covariance": model.covariance,
            "emission_weights": model.loading,
            "emission_bias": model.channels.mean + model.offset,
            "emission_covariance": model.noise.diag(),
        }

        def parameters(peer=peer, weights=weights):
            return peer.initialize(
                jax.random.key(0), **{name: jax.numpy.asarray(w.numpy()) for name, w in weights.items()}
            )

        start, properties = parameters()

        @jax.jit
        def iteration(start, values, peer=peer, properties=properties):
            statistics, _ = jax.vmap(lambda trial: peer.e_step(start, trial))(values)
            return peer.m_step(start, properties, statistics, None)[0]

        theirs = seconds_per_call(lambda s=start, v=values, step=iteration: jax.block_until_ready(step(s, v)))
        with jax.enable_x64():
            exact = parameters()[0]
            checked = (
                jax.vmap(lambda trial, p=peer, e=exact: p.marginal_log_prob(e, trial))(values).mean().item()
            )
        print(
            f"{channels} channels, {states} states: {1000 * ours:.0f} ms an iteration "
            f"against {1000 * theirs:.0f} ms, {theirs / ours:.1f}x; log-likelihood a trial "
            f"{likelihood:.4f} against {checked:.4f}"
        )


def scores(directory: Path, names: list[str]) -> None:
    """Each model's defaults. The evaluation trials are only scored."""
    train, test = read_maze(directory)
    for name in names:
        warm_up(name)
        model, seconds = timed_fit(name, train)
        co_bps = score(model, test).values("test")["co_bps"]
        print(f"{name}: co-bps {co_bps:.3f}, {seconds:.1f} s for {model.training_state.epoch} epochs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="the directory that holds mc_maze_small.h5")
    parser.add_argument("part", choices=["gpfa", "scaling", "lds", "scores"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="for scores")
    arguments = parser.parse_args()
    parts = {
        "gpfa": gpfa,
        "scaling": scaling,
        "lds": lds,
        "scores": lambda directory: scores(directory, arguments.models),
    }
    parts[arguments.part](arguments.recordings)
