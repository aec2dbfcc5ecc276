"""Speed and accuracy of the encoding models. docs/encoding.md has the results."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from sklearn.linear_model import Ridge

from lfads_suite.data.readers import read
from lfads_suite.data.simulators.calcium import simulate_calcium
from lfads_suite.encoding.frames import HELD_OUT, Window, make_frames
from lfads_suite.encoding.regressions import (
    make_decay_design,
    make_linear_design,
    make_polynomial_design,
    select_decay,
)
from lfads_suite.encoding.ridge import fit_ridge
from lfads_suite.workflows.encode import encode


def speed() -> None:
    """The loop is handed the standardised design and each neuron's penalty; our time includes both."""
    frames, _ = make_frames([simulate_calcium(n_channels=940)], Window(29, 10))
    training = frames.fold != HELD_OUT
    activity = np.ascontiguousarray(frames.activity[training].T)
    designs = {
        "linear": lambda: make_linear_design(frames),
        "decay": lambda: make_decay_design(frames, select_decay(frames)),
        "polynomial": lambda: make_polynomial_design(frames, select_decay(frames)),
    }
    for name, make_design in designs.items():
        ours = np.inf
        for _ in range(3):
            started = time.process_time()
            design = make_design()
            fit = fit_ridge(design, frames)
            ours = min(ours, time.process_time() - started)
        x = design(np.arange(len(training)))
        x = x / x[training].std(axis=0)
        fitted_on, held_out = x[training], x[~training]
        started = time.process_time()
        predicted = [
            Ridge(alpha=penalty * len(y)).fit(fitted_on, y).predict(held_out)
            for y, penalty in zip(activity, fit.penalty, strict=True)
        ]
        loop = time.process_time() - started
        difference = np.abs(np.transpose(predicted) - fit.predicted).max()
        print(
            f"{name}: {1000 * ours:.0f} ms against {loop:.2f} s, {loop / ours:.1f}x; "
            f"largest difference {difference:.1e}"
        )


def accuracy() -> None:
    result = encode(simulate_calcium())
    print(result.summary().round(3).to_string(index=False))
    print(result.ablation.pivot_table("drop", "group", "model", sort=False).round(3))


def unrelated() -> None:
    """The share of neurons at p < 0.05 over 20 recordings, when independent and when they share a drive."""
    rows = []
    for seed in range(20):
        shared = simulate_calcium(related=False, seed=seed)
        own = lfilter([1], [1, -0.9], np.random.default_rng(seed).normal(size=shared.neural.shape), axis=0)
        for kind, recording in (("independent", replace(shared, neural=own)), ("shared drive", shared)):
            summary = encode(recording, ablation=False, seeds=1).summary()
            rows.append(summary.assign(kind=kind, share=summary.significant / summary.channels))
    print(pd.concat(rows).groupby(["kind", "model"], sort=False).share.agg(["mean", "sem", "max"]).round(3))


def ofc(recordings: Path) -> None:
    directory = recordings / "ofc_calcium"
    result = encode(
        read(directory / "traces.npy", bin_s=0.2, axes="channel,time", events=directory / "events.csv")
    )
    print(result.summary().round(3).to_string(index=False), f"\ndecay: {result.decay_s:.2f} s")
    print(result.ablation.pivot_table("drop", "group", "model", sort=False).round(3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "accuracy", "unrelated", "ofc"])
    parser.add_argument(
        "--recordings", type=Path, default=Path(), help="the directory that holds ofc_calcium/"
    )
    arguments = parser.parse_args()
    parts = {
        "speed": speed,
        "accuracy": accuracy,
        "unrelated": unrelated,
        "ofc": lambda: ofc(arguments.recordings),
    }
    parts[arguments.part]()
