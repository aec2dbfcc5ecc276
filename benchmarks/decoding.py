"""Causal behaviour R² and fit time of our models, beside a Wiener filter and a small GRU.

    python benchmarks/decoding.py DAYS_DIRECTORY --days jango-00 --seeds 1 2 3 \\
        --models baseline_wiener baseline_gru lfads 'lfads causal=true supervised=true'

Each day is a continuous recording in DAYS_DIRECTORY/DAY.h5. Models are fitted on its first four fifths and scored
on the last fifth. With --validation they are fitted on the first three and scored on the fourth: use that to choose
settings. The two baselines use only scikit-learn and torch, so that they are independent of the package.
"""

import argparse
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
import yaml
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

import lfads_suite as ls

WIENER_LAGS, WIENER_PENALTIES = 10, (1e1, 1e2, 1e3, 1e4)
GRU_WIDTH, GRU_STEPS, GRU_BATCH_SIZE, GRU_WINDOW_BINS, GRU_WARMUP_BINS = 64, 600, 32, 40, 5

type Decode = Callable[[np.ndarray], np.ndarray]  # neural [time, channel] -> behaviour [time, k]


def standardize_channels(neural: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return ((neural - reference.mean(0)) / (reference.std(0) + 0.3)).astype(np.float32)


def fit_wiener_filter(neural: np.ndarray, behavior: np.ndarray, seed: int) -> Decode:
    def stack_lags(values: np.ndarray) -> np.ndarray:
        padded = np.pad(standardize_channels(values, neural), ((WIENER_LAGS - 1, 0), (0, 0)))
        return np.lib.stride_tricks.sliding_window_view(padded, WIENER_LAGS, 0).reshape(len(values), -1)

    x, cut = stack_lags(neural), int(0.8 * len(neural))
    penalty = max(
        WIENER_PENALTIES, key=lambda a: Ridge(a).fit(x[:cut], behavior[:cut]).score(x[cut:], behavior[cut:])
    )
    ridge = Ridge(penalty).fit(x, behavior)
    return lambda values: ridge.predict(stack_lags(values))


def fit_gru(neural: np.ndarray, behavior: np.ndarray, seed: int) -> Decode:
    decode = fit_standardized_gru(standardize_channels(neural, neural), behavior, seed)
    return lambda values: decode(standardize_channels(values, neural))


def fit_standardized_gru(neural: np.ndarray, behavior: np.ndarray, seed: int) -> Decode:
    torch.manual_seed(seed)
    mean, std = behavior.mean(0), behavior.std(0)
    x, y = torch.tensor(neural), torch.tensor((behavior - mean) / std)
    gru, head = torch.nn.GRU(x.shape[1], GRU_WIDTH, batch_first=True), torch.nn.Linear(GRU_WIDTH, y.shape[1])
    optimizer = torch.optim.AdamW([*gru.parameters(), *head.parameters()], 3e-3, weight_decay=0.05)
    for _ in range(GRU_STEPS):
        bins = torch.randint(len(x) - GRU_WINDOW_BINS + 1, (GRU_BATCH_SIZE, 1)) + torch.arange(
            GRU_WINDOW_BINS
        )
        decoded = head(gru(torch.nn.functional.dropout(x[bins], 0.3))[0])
        optimizer.zero_grad()
        (decoded - y[bins])[:, GRU_WARMUP_BINS:].square().mean().backward()
        optimizer.step()

    @torch.no_grad()
    def decode(values: np.ndarray) -> np.ndarray:
        return head(gru(torch.tensor(values))[0]).numpy() * std + mean

    return decode


BASELINES = {"baseline_wiener": fit_wiener_filter, "baseline_gru": fit_gru}


def fit_model(description: str, neural: np.ndarray, behavior: np.ndarray, bin_s: float, seed: int) -> Decode:
    """`description` is a baseline, or a model's name followed by `key=value` settings."""
    if description in BASELINES:
        return BASELINES[description](neural, behavior, seed)
    name, *pairs = description.split()
    settings = {key: yaml.safe_load(value) for key, value in (pair.split("=", 1) for pair in pairs)}
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
        defaults = {"seed": seed, "run_dir": directory, "logger": "none", "trainer": "cpu"}
        model = ls.fit(name, ls.Recording(neural, bin_s, behavior=behavior), **defaults | settings)
    return lambda values: model.infer(values, mode="filter").behavior


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--days", nargs="+", default=["jango-00", "spike-08-20"])
    parser.add_argument("--models", nargs="+", default=[*BASELINES, "lfads"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--validation", action="store_true", help="score the fourth fifth")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    for day in arguments.days:
        recording = ls.read(arguments.directory / f"{day}.h5")
        neural, behavior = (
            np.asarray(values, np.float32) for values in (recording.neural, recording.behavior)
        )
        cut, stop = (len(neural) * fifths // 5 for fifths in ((3, 4) if arguments.validation else (4, 5)))
        for description in arguments.models:
            scores = []
            for seed in arguments.seeds[:1] if description == "baseline_wiener" else arguments.seeds:
                wall_start, cpu_start = time.perf_counter(), time.process_time()
                decode = fit_model(description, neural[:cut], behavior[:cut], recording.bin_s, seed)
                wall_s, cpu_s = time.perf_counter() - wall_start, time.process_time() - cpu_start
                scores.append(r2_score(behavior[cut:stop], decode(neural[cut:stop])))
                print(
                    f"{day} | {description} | seed {seed} | R² {scores[-1]:.4f} | "
                    f"fit {wall_s:.0f} s, CPU {cpu_s:.0f} s",
                    flush=True,
                )
            if len(scores) > 1:
                print(f"{day} | {description} | mean of {len(scores)} | R² {np.mean(scores):.4f}", flush=True)


if __name__ == "__main__":
    main()
