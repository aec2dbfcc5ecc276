"""The request that `launcher=slurm` hands to sbatch, which is replaced by a script that records it."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("submitit")
pytestmark = [pytest.mark.slow, pytest.mark.ci]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("trainer=cpu", {"--ntasks-per-node=1"}),
        ("trainer=ddp trainer.devices=4", {"--ntasks-per-node=4", "--gpus-per-node=4"}),
        ("trainer=ddp", None),
    ],
)
def test_the_request_follows_the_trainer(settings, expected, tmp_path):
    for name, body in {"sbatch": f'cp "$1" {tmp_path}/script; exit 1', "srun": ""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    command = [sys.executable, "-m", "lfads_suite", "train", "-m", "launcher=slurm", *settings.split()]
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    if expected is None:
        assert result.stderr.startswith("error:") and "trainer.devices=4" in result.stderr
    else:
        words = (tmp_path / "script").read_text().split()
        assert {word for word in words if word.startswith(("--gpus", "--ntasks"))} == expected
