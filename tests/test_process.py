"""A library call leaves its caller's process as it found it."""

import gc
import logging
import os
import random
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import psutil
import torch
from support.helpers import assert_same_weights, fit, toy_recording


def get_process_state():
    return {
        "environment": dict(os.environ),
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),  # noqa: NPY002
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        "signals": [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)],
        "logging": [
            (log.level, log.handlers[:])
            for log in map(logging.getLogger, ("lfads_suite", "lightning.pytorch"))
        ],
        "warnings": warnings.filters[:],
        "matplotlib": repr(matplotlib.rcParams),
        "collector": gc.isenabled(),
        "children": [child.pid for child in psutil.Process().children()],
    }


def test_fits_in_threads_equal_fits_in_turn_and_change_nothing(tmp_path):
    def fit_seed(seed, name):
        return fit(tmp_path / f"{name}{seed}", toy_recording(), seed=seed, max_epochs=5, logger="wandb")

    expected = [fit_seed(0, "serial")]  # the imports happen here
    state = get_process_state()
    expected.append(fit_seed(1, "serial"))
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(fit_seed, [0, 1], ["threaded"] * 2))
    assert get_process_state() == state
    for model, expected_model in zip(models, expected, strict=True):
        assert_same_weights(model, expected_model)
