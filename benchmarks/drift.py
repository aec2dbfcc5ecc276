"""Causal behaviour R² on recorded later days, beside a small GRU that is renormalised by each day's statistics.

    python benchmarks/drift.py DAYS_DIRECTORY WORK_DIRECTORY --source jango-00 --targets jango-15

Each day is a continuous recording in DAYS_DIRECTORY/DAY.h5. Models are fitted, or adapted, on its first four fifths
and scored on the last fifth. With --validation, later days are adapted on the first three and scored on the fourth:
use that to choose settings. The source model is kept in WORK_DIRECTORY, and used again. --checkpoints replaces it
by an ensemble of trained models.

    gru         trained on the source days, with each day z-scored by its own statistics
    nomad       model=nomad with its defaults, which uses no labels
    frozen      stream(), which does not adapt
    cold        stream(adapt=True), from the start of the scored fifth
    online      stream(adapt=True), from the start of the day
    minute      source= fine-tuning on the day's activity, with the behaviour of its first minute
    retrained   the GRU trained on the later day's own behaviour
"""

import argparse
import logging
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from decoding import fit_gru, fit_standardized_gru, standardize_channels
from sklearn.metrics import r2_score

import lfads_suite as ls
from lfads_suite.models.ensemble import Ensemble

METHODS = ("gru", "nomad", "online", "minute", "retrained")  # the default ones
SETTINGS = "causal=true supervised=true ensemble_size=4"


def read_day(directory, name, fifths=4):
    """Return the day's first `fifths` as a recording, and the activity and behaviour of the next fifth."""
    day = ls.read(directory / f"{name}.h5")
    neural, behavior = (np.asarray(values, np.float32) for values in (day.neural, day.behavior))
    cut, stop = len(neural) * fifths // 5, len(neural) * (fifths + 1) // 5
    first = ls.Recording(neural[:cut], day.bin_s, behavior=behavior[:cut], session=name)
    return first, neural[cut:stop], behavior[cut:stop]


def fit_quietly(name, recording, **settings):
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
        return ls.fit(
            name, recording, **{"run_dir": directory, "logger": "none", "trainer": "cpu"} | settings
        )


def fit_pooled_gru(days, seed):
    """Return decode(neural, reference), which z-scores `neural` by `reference`."""
    neural = np.concatenate([standardize_channels(day.neural, day.neural) for day in days])
    decode = fit_standardized_gru(neural, np.concatenate([day.behavior for day in days]), seed)
    return lambda values, reference: decode(standardize_channels(values, reference))


def decode_day(method, day, neural, source, gru, seed):
    """Return the behaviour decoded from `neural`, which follows the recording `day`, and the verdict if any."""
    if method == "gru":
        return gru(neural, day.neural), None
    if method == "retrained":
        return fit_gru(day.neural, day.behavior, seed)(neural), None
    if method in ("frozen", "cold", "online"):
        model = ls.load(source)
        stream = model.stream(model.layout.sessions[-1].name, adapt=method != "frozen")
        rows = (*day.neural, *neural) if method == "online" else neural
        return np.array([stream.step(row).behavior for row in rows])[-len(neural) :], None
    behavior = None
    if method == "minute":
        behavior = np.where(np.arange(len(day.neural))[:, None] * day.bin_s < 60, day.behavior, np.nan)
    recording = ls.Recording(day.neural, day.bin_s, behavior=behavior, session=day.session)
    model = fit_quietly("lfads" if method == "minute" else "nomad", recording, source=source, seed=seed)
    return model.infer(neural, mode="filter").behavior, model.stored.get("verdict")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--source", nargs="+", required=True)
    parser.add_argument("--targets", nargs="+", required=True)
    parser.add_argument("--methods", nargs="+", choices=(*METHODS, "frozen", "cold"), default=METHODS)
    parser.add_argument("--settings", default=SETTINGS, help="of the source model")
    parser.add_argument("--checkpoints", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    seed, pairs = arguments.seed, arguments.settings.split()
    days = [read_day(arguments.directory, name)[0] for name in arguments.source]
    source = (
        arguments.work_directory
        / "_".join([*arguments.source, *pairs, str(seed)]).replace("=", "-")
        / "best.ckpt"
    )
    if arguments.checkpoints:
        source = arguments.work_directory / "ensemble.ckpt"
        Ensemble.of(list(map(ls.load, arguments.checkpoints))).save_checkpoint(source)
    elif not source.exists():
        settings = {key: yaml.safe_load(value) for key, value in (pair.split("=") for pair in pairs)}
        fit_quietly("lfads", days, seed=seed, run_dir=source.parent, **settings)
    gru, scores = fit_pooled_gru(days, seed) if "gru" in arguments.methods else None, {}
    for name in arguments.targets:
        day, neural, behavior = read_day(arguments.directory, name, 3 if arguments.validation else 4)
        for method in arguments.methods:
            start = time.perf_counter()
            decoded, verdict = decode_day(method, day, neural, source, gru, seed)
            scores.setdefault(name, {})[method] = score = r2_score(behavior, decoded)
            print(
                f"{name} | {method} | R² {score:.3f} | {time.perf_counter() - start:.0f} s | {verdict or ''}",
                flush=True,
            )
    table = pd.DataFrame(scores).T
    print(pd.concat([table, table.mean().to_frame("mean").T]).round(3))


if __name__ == "__main__":
    main()
