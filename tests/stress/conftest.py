"""The inputs and the undisturbed run that each test is compared with."""

import pytest
from support.gru_cases import threads
from support.helpers import toy_recording
from support.stress_cases import SMALL, command

from lfads_suite.data.writers import write_recording


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    write_recording(directory / "day0.h5", toy_recording())
    write_recording(directory / "long.h5", toy_recording(trials=1000, seed=1))
    return directory


@pytest.fixture(scope="session")
def train(inputs):
    return ["train", *SMALL, f"data.path={inputs / 'day0.h5'}"]


@pytest.fixture(scope="session")
def whole(train, inputs):
    """The folder of a run that nothing disturbed."""
    with threads(1):
        assert command(*train, f"run_dir={inputs / 'whole'}") is None
    return inputs / "whole"


@pytest.fixture(scope="session")
def infer(whole, inputs):
    return ["infer", f"checkpoint={whole / 'best.ckpt'}", f"data.path={inputs / 'long.h5'}", "device=cpu"]


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with threads(1):
        yield
