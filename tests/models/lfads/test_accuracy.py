"""LFADS's default config on public recordings. Each case takes minutes."""

import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.slow
@pytest.mark.parametrize("task", ["lorenz", "maze", "bci", "pulse"])
def test_the_defaults_reach_their_targets(task, public_data, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    for _, score, values, _, target in importlib.import_module("accuracy").measure_tasks([task], public_data):
        assert target is None or np.mean(values) >= target, score
