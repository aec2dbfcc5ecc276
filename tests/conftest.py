import os
from pathlib import Path

import pytest

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"


@pytest.fixture(scope="session")
def public_data():
    """The folder of public recordings; tests that need it skip without it."""
    directory = os.environ.get("LFADS_SUITE_TEST_DATA")
    if not directory:
        pytest.skip("LFADS_SUITE_TEST_DATA is not set")
    return Path(directory)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
