"""The diagnostics of default runs, which should have none, and of runs that have a fault.

python benchmarks/diagnostics.py RECORDINGS [--seed 11] [--match 'sound|noise|fault']
"""

import argparse
import io
import json
import logging
import re
import tempfile
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import lfads_suite as ls

CLASSICAL = ("smoothing", "pca", "fa", "lds")
SUPERVISED = ("kalman", "gru")
REGULARIZERS = (
    "dropout",
    "coordinated_dropout",
    "channel_dropout",
    "weight_decay",
    "jitter_s",
    "kl_ic_weight",
)
LFADS_VARIANTS = {
    "default": {},
    "causal": {"causal": True},
    "supervised": {"supervised": True},
    "causal supervised": {"causal": True, "supervised": True},
}
NOISE_SEEDS = 10


def diagnose(name, recording, seed, **settings):
    if name not in SUPERVISED:  # choosing a decoder would take most of the time
        settings["decoder_lags"] = [0]
    with (
        tempfile.TemporaryDirectory() as directory,
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        patch("lfads_suite.workflows.artifacts.write_training_report"),
    ):
        ls.fit(name, recording, run_dir=directory, logger="none", seed=seed, **settings)
        return " ".join(json.loads(Path(directory, "summary.json").read_text())["diagnostics"]) or "none"


def make_noise(seed, is_counts=True, has_behavior=False):
    rng, shape = np.random.default_rng(seed), (60, 20, 30)
    neural = rng.poisson(0.4, shape) if is_counts else rng.normal(size=shape)
    return ls.Recording(neural, 0.02, behavior=rng.normal(size=(60, 20, 2)) if has_behavior else None)


def count_noise_diagnostics(name, seed):
    noise = (make_noise(seed + index, name != "lds", name == "kalman") for index in range(NOISE_SEEDS))
    return dict(Counter(diagnose(name, each, seed) for each in noise))


def iterate_cases(directory, seed):
    """Yield each case's label, and a function that runs it and returns its diagnostics."""
    cursor = ls.read(directory / "bci_dayk.h5")
    fields = {"neural": "binnedData.spikeratedata", "behavior": "binnedData.forcedatabin"}
    day = ls.read(directory / "wrist_day16.mat", bin_s=0.05, fields=fields)
    wrist = ls.Recording(day.neural[:2400], day.bin_s)
    labelled_wrist = replace(wrist, behavior=day.behavior[:2400])
    calcium = ls.read(directory / "ofc_calcium/traces.npy", bin_s=0.2, axes="channel,time")
    calcium = ls.Recording(calcium.neural[:3000], calcium.bin_s)
    maze = replace(ls.read(directory / "mc_maze_small.h5", bin_s=0.005), behavior=None)
    for label, recording, names in (
        ("cursor", cursor, (*CLASSICAL, "gpfa", "plds", "kalman", "gru", "dfine")),
        ("wrist", wrist, (*CLASSICAL, "dfine")),
        ("calcium", calcium, (*CLASSICAL, "dfine")),
        ("maze", maze, CLASSICAL[:3]),
    ):
        for name in names:
            yield f"sound {label} {name}", partial(diagnose, name, recording, seed)
    for label, recording in (("cursor", cursor), ("wrist", labelled_wrist)):
        for variant, settings in LFADS_VARIANTS.items():
            yield f"sound {label} lfads {variant}", partial(diagnose, "lfads", recording, seed, **settings)

    for name in ("fa", "lds", "kalman"):
        yield f"noise {name}", partial(count_noise_diagnostics, name, seed)
    for name in ("gru", "dfine"):
        yield f"noise {name}", partial(diagnose, name, make_noise(seed, has_behavior=name == "gru"), seed)
    for variant, settings in LFADS_VARIANTS.items():
        noise = make_noise(seed, has_behavior="supervised" in settings)
        yield f"noise lfads {variant}", partial(diagnose, "lfads", noise, seed, **settings)

    cursor = replace(cursor, behavior=None, split=None)
    few = cursor.select(slice(30))
    for label, name, recording, settings in (
        ("5 epochs", "lfads", cursor, {"max_epochs": 5}),
        ("3 epochs", "dfine", cursor, {"max_epochs": 3}),
        ("KL weights of 100", "lfads", few, {"kl_ic_weight": 100.0, "kl_input_weight": 100.0}),
        ("30 trials, no regularisation", "lfads", few, dict.fromkeys(REGULARIZERS, 0.0)),
        ("30 trials, defaults", "lfads", few, {}),
    ):
        yield f"fault {name}, {label}", partial(diagnose, name, recording, seed, **settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--match", default="", help="a regular expression that selects cases by their labels")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    for label, run_case in iterate_cases(args.recordings, args.seed):
        if re.search(args.match, label):
            print(f"{label:<44} {run_case()}", flush=True)


if __name__ == "__main__":
    main()
