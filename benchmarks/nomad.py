"""NoMAD with its default settings: decoding after drift, time, data needed, and half-life.

    python benchmarks/nomad.py RECORDINGS [bci] [amount] [drift] [unrelated] [--seed 0] [--work FOLDER]

RECORDINGS is the folder with bci_day0.h5, bci_dayk.h5 and bci_dayk_severe.h5. Day 0's models are kept in
FOLDER, if one is given, and used again.
"""

import argparse
import json
import logging
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import lfads_suite as ls
from lfads_suite import cli, metrics
from lfads_suite.data.simulators.drift import simulate_drift
from lfads_suite.data.simulators.lorenz import simulate_lorenz
from lfads_suite.data.writers import write_recording
from lfads_suite.workflows import fitting
from lfads_suite.workflows.api import train_config

LATER = ("bci_dayk", "bci_dayk_severe")


def train(name, recording, **settings):
    """The model, its data, and the seconds from building it to the finished model."""
    config = train_config(name, **settings)
    data, started = fitting.make_data(config, [recording]), time.perf_counter()
    model = fitting.make_model(config, data)
    fitting.fit_model(config, model, data)
    model.finalize_model(data)
    return model, data, time.perf_counter() - started


def day_zero(recording, args):
    path = args.work / f"{recording.session}-{args.seed}.ckpt"
    if not path.exists():
        train("lfads", recording, max_epochs=1)  # loads the kernels
        model, _, seconds = train("lfads", recording, seed=args.seed)
        path.parent.mkdir(parents=True, exist_ok=True)
        model.save_checkpoint(path)
        print(f"{recording.session}: {model.training_state.step} steps, {seconds:.1f} s")
    return str(path)


def r2(model, recording, mode="smooth"):
    return metrics.r_squared(model.infer(recording, mode=mode).behavior, recording.behavior)


def across_days(source, first, recordings, seed):
    """Print the smoothed scores of `evaluate stability=true`, with `first` as day 0."""
    with tempfile.TemporaryDirectory() as directory:
        for index, recording in enumerate([first, *recordings]):
            write_recording(f"{directory}/{'later' if index else 'first'}-{index}.h5", recording)
        paths = f"checkpoint={source} data.path={directory}/later-*.h5 day_zero={directory}/first-0.h5"
        cli.main(f"evaluate stability=true mode=smooth {paths} run_dir={directory}/run seed={seed}".split())


def bci(args):
    first = ls.read(args.recordings / "bci_day0.h5")
    source = day_zero(first, args)
    across_days(source, first, [ls.read(args.recordings / f"{name}.h5") for name in LATER], args.seed)
    itself, data, _ = train("nomad", first, source=source, seed=args.seed)
    valid = first.select(data.store.trials("valid"))
    print(
        f"day 0 aligned to itself, validation R²: {r2(ls.load(source), valid):.3f} -> {r2(itself, valid):.3f}"
    )


def amount(args):
    """Align on the first trials of a day, and score its last 195."""
    source = day_zero(ls.read(args.recordings / "bci_day0.h5"), args)
    for name in LATER:
        later = ls.read(args.recordings / f"{name}.h5")
        for trials in (20, 40, 80, 160):
            given = replace(later.select(slice(trials)), behavior=None)
            model, *_ = train("nomad", given, source=source, seed=args.seed)
            score, trusted = r2(model, later.select(slice(160, None))), model.stored["verdict"]["trusted"]
            print(f"{name}, {trials} trials: R² {score:.3f}, trusted {trusted}")


def drift(args):
    first, *later = simulate_drift([0, 2, 5, 10, 15, 20], seed=args.seed)
    across_days(day_zero(first, args), first, later, args.seed)


def unrelated(args):
    """Data that must fail the verdict, in the shape of a real later day."""
    source = day_zero(ls.read(args.recordings / "bci_day0.h5"), args)
    later, rng = ls.read(args.recordings / "bci_dayk.h5"), np.random.default_rng(args.seed)
    shape, mean = later.neural.shape, later.neural.mean((0, 1))
    kinds = {
        "Poisson noise": rng.poisson(mean, shape),
        "bins shuffled": rng.permutation(later.neural.reshape(-1, shape[-1])).reshape(shape),
        "a Lorenz system": simulate_lorenz(*shape, shape[0], later.bin_s, mean.mean() / later.bin_s).neural,
        "every channel moved": np.roll(later.neural, shape[-1] // 2, axis=-1),
    }
    for kind, neural in kinds.items():
        model, *_ = train("nomad", replace(later, neural=neural), source=source, seed=args.seed)
        print(f"{kind}: {json.dumps(model.stored['verdict'])}")


def main():
    parts = {part.__name__: part for part in (bci, amount, drift, unrelated)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        args.work = args.work or Path(scratch)
        for name in args.parts:
            parts[name](args)


if __name__ == "__main__":
    main()
