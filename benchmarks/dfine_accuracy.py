"""DFINE's accuracy with the default config, on trials that it was not fitted to.

    python benchmarks/dfine_accuracy.py RECORDINGS [bci lorenz ring torus swiss_roll] [--seeds 0 1 2]

RECORDINGS is the directory with bci_day0.h5 and lorenz.h5.
"""

import argparse
import importlib
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

import lfads_suite as ls
from lfads_suite.data.simulators.manifolds import loadings
from lfads_suite.data.splits import assign_split
from lfads_suite.workflows import fitting
from lfads_suite.workflows.api import train_config

MANIFOLDS = ("ring", "torus", "swiss_roll")
NOISE = 0.5


def train(recording, seed, settings):
    config = train_config("dfine", seed=seed, logger="none", **{"decoder_lags": [0]} | settings)
    data = fitting.make_data(config, [recording])
    model = fitting.make_model(config, data)
    fitting.fit_model(config, model, data)
    model.finalize_model(data)
    return model


def rows(series):
    return series.reshape(-1, series.shape[-1])


def bci(directory, seed, settings):
    """A fifth of the trials is kept out of both fitting and early stopping."""
    recording = replace(ls.read(directory / "bci_day0.h5"), split=None)
    held = assign_split(recording, 0.2, seed).split == "valid"
    model, test = (
        train(recording.select(np.flatnonzero(~held)), seed, settings),
        recording.select(np.flatnonzero(held)),
    )
    gappy = test.neural.copy()
    gappy[np.random.default_rng(seed).random(gappy.shape[:2]) < 0.3] = np.nan
    cases = {"smoothed": (test, "smooth"), "filtered": (test, "filter")}
    cases["30% missing"] = replace(test, neural=gappy), "smooth"
    scores = {
        name: r2_score(rows(test.behavior), rows(model.infer(data, mode=mode).behavior))
        for name, (data, mode) in cases.items()
    }
    return scores | {"share kept": scores["30% missing"] / scores["smoothed"]}


def lorenz(directory, seed, settings):
    """The file's validation trials are kept out of both fitting and early stopping."""
    recording = ls.read(directory / "lorenz.h5", bin_s=0.01)
    fitted, test = (recording.select(np.flatnonzero(recording.split == name)) for name in ("train", "valid"))
    model = train(fitted, seed, settings)
    line = LinearRegression().fit(rows(model.infer(fitted).factors), rows(fitted.true_latents))
    scores = r2_score(
        rows(test.true_latents), line.predict(rows(model.infer(test).factors)), multioutput="raw_values"
    )
    return {f"latent {i}": score for i, score in enumerate(scores)} | {"mean": scores.mean()}


def unscented_predictions(manifold, weights, observations, first_states):
    """Each bin's channels as predicted from the bins before, by an unscented filter with the true parameters."""
    size = len(manifold.decay)
    shares = np.array([1 - size / 3, *[1 / 6] * (2 * size)])  # sigma points at sqrt(3) standard deviations
    units = np.sqrt(3) * np.concatenate([np.zeros((1, size)), np.eye(size), -np.eye(size)])
    process, decay = np.diag(np.square(manifold.step)), np.diag(manifold.decay)
    mean, covariance = first_states, np.tile(process, (len(observations), 1, 1))
    predictions = np.empty(observations.shape)
    for t in range(observations.shape[1]):
        spread = units @ np.linalg.cholesky(covariance).mT
        channels = manifold.embed(mean[:, None] + spread) @ weights
        predictions[:, t] = shares @ channels
        deviations = channels - predictions[:, t, None]
        total = deviations.mT * shares @ deviations + NOISE**2 * np.eye(weights.shape[1])
        gain = np.linalg.solve(total, deviations.mT * shares @ spread).mT
        mean = mean + (gain @ (observations[:, t] - predictions[:, t])[..., None])[..., 0]
        mean = mean @ decay + manifold.drift
        covariance = decay @ (covariance - gain @ total @ gain.mT) @ decay + process
    return predictions


def nearest_states(manifold, points):
    """The states of noiseless points, by search: a Gaussian filter cannot start from an unknown angle."""
    candidates = (
        np.random.default_rng(0).uniform(-1, 1, (50_000, len(manifold.decay)))
        * 4
        * np.array(manifold.initial_std)
    )
    embedded = manifold.embed(candidates)
    return np.array([candidates[np.square(embedded - point).sum(1).argmin()] for point in points])


def on_manifold(name, seed, settings):
    module = importlib.import_module(f"lfads_suite.data.simulators.{name}")
    recording = getattr(module, f"simulate_{name}")(n_trials=350, noise=NOISE, seed=seed)
    model, test = (
        train(recording.select(np.arange(250)), seed, settings),
        recording.select(np.arange(250, 350)),
    )
    first_states = nearest_states(module.MANIFOLD, test.true_latents[:, 0])
    predictions = {
        "dfine": model.infer(test, mode="predict").rates,
        "ukf": unscented_predictions(
            module.MANIFOLD, loadings(test.n_channels, seed), test.neural, first_states
        ),
        "last bin": np.roll(test.neural, 1, axis=1),
    }
    scores = {}
    for target, values in (("observed", test.neural), ("noiseless", test.true_rates)):
        errors = {key: np.sqrt(np.square(p - values)[:, 1:].mean()) for key, p in predictions.items()}
        scores |= {f"{key} rmse, {target}": error for key, error in errors.items()}
        scores[f"ratio, {target}"] = errors["dfine"] / errors["ukf"]
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("names", nargs="*", default=["bci", "lorenz", *MANIFOLDS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--set", type=json.loads, default={}, help='settings as JSON: {"supervised": true}')
    args = parser.parse_args()
    for name in args.names:
        for seed in args.seeds:
            started = time.perf_counter()
            if name in MANIFOLDS:
                scores = on_manifold(name, seed, args.set)
            else:
                scores = {"bci": bci, "lorenz": lorenz}[name](args.recordings, seed, args.set)
            text = "; ".join(f"{key} {value:.3f}" for key, value in scores.items())
            print(f"{name} seed {seed}: {text} ({time.perf_counter() - started:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
