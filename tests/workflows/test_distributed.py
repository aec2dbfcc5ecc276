"""Two CPU processes, in a network namespace with loopback alone."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import h5py
import psutil
import pytest
import torch
from support.helpers import TINY
from support.network import LOOPBACK_PREFIX, requires_loopback_namespace

pytestmark = [requires_loopback_namespace, pytest.mark.usefixtures("working_directory")]
TESTS_DIRECTORY = Path(__file__).parents[1]
TRAIN = [
    *LOOPBACK_PREFIX,
    sys.executable,
    "-m",
    "lfads_suite",
    "train",
    "trainer=ddp",
    "trainer.accelerator=cpu",
    "run_dir=run",
]
SMALL = ["data.path=a.h5", *(f"model.{key}={value}" for key, value in TINY.items() if key.endswith("_dim"))]

# Dropout and posterior samples differ between processes, so both runs do without them.
NOISELESS_STEPS = """
import sys, torch
from pathlib import Path
from support.helpers import build, get_gradient_step, toy_recording
from lfads_suite.workflows import distributed, fitting
from lightning import Callback

class Keep(Callback):
    gradients = []
    def on_train_batch_end(self, trainer, model, *args):
        self.gradients.append(get_gradient_step(trainer).gradient.clone())

def gradients(trials, batch_size, environment):
    rates = dict.fromkeys(["dropout", "coordinated_dropout", "channel_dropout", "jitter_s"], 0.0)
    config, model, data = build(toy_recording(trials), batch_size=batch_size, devices=2 if environment else 1, **rates)
    randn, torch.randn, torch.randn_like, Keep.gradients = torch.randn, torch.zeros, torch.zeros_like, []
    fitting.fit_model(config, model, data, callbacks=[Keep()], environment=environment)
    torch.randn = randn
    return torch.stack(Keep.gradients)

directory, rank = Path(sys.argv[1]), int(sys.argv[2])
cases = [(24, 7), (4, 2)]  # unequal shares, and a step that leaves one process without a trial
alone = [gradients(*case, None) for case in cases]
with distributed.join_process_group(directory, rank, 2, on_gpu=False) as environment:
    torch.save((alone, [gradients(*case, environment) for case in cases]), directory / f"{rank}.pt")
"""


def test_two_ranks_give_the_gradients_of_one(tmp_path):
    both_ranks = '"$@" 1 & worker=$!; "$@" 0 && wait $worker'
    command = [
        *LOOPBACK_PREFIX,
        "sh",
        "-c",
        both_ranks,
        "sh",
        sys.executable,
        "-c",
        NOISELESS_STEPS,
        tmp_path,
    ]
    subprocess.run(command, cwd=TESTS_DIRECTORY, check=True, timeout=600)
    for rank in range(2):
        alone, together = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(together, alone, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.ci
def test_a_multirun_on_two_ranks_writes_one_directory_a_job(tmp_path):
    (temporary_directory := tmp_path / "with space").mkdir()
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    subprocess.run(
        [*TRAIN, *SMALL, "-m", "seed=0,1", "trainer.max_epochs=2"], env=environment, check=True, timeout=600
    )
    assert sorted(map(str, Path().rglob("outputs*"))) == ["run/0/outputs.h5", "run/1/outputs.h5"]
    assert len(list(Path().rglob("offline-run-*"))) == 2
    with h5py.File("run/1/outputs.h5") as outputs:
        assert outputs["trial_id"][:].tolist() == list(range(24))


@pytest.mark.slow
@pytest.mark.ci
def test_sigterm_to_one_rank_ends_both_with_143():
    command = [*TRAIN, *SMALL, "logger=none", "patience=null", "trainer.max_epochs=100000"]
    with subprocess.Popen(command) as process:
        while not Path("run/last.ckpt").exists() and process.poll() is None:
            time.sleep(0.1)
        (worker,) = psutil.Process(process.pid).children()
        worker.terminate()
        try:
            assert process.wait(120) == 143 and not worker.is_running()
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.ci
def test_srun_with_ntasks_trains_one_run():
    variables = {
        "NTASKS": "2",
        "STEP_NUM_TASKS": "2",
        "JOB_ID": "4711",
        "NODELIST": "127.0.0.1",
        "NODEID": "0",
    }
    environment = os.environ | {f"SLURM_{name}": value for name, value in variables.items()}
    both_tasks = (
        'SLURM_PROCID=1 SLURM_LOCALID=1 "$@" & task=$!; SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $task'
    )
    command = [*LOOPBACK_PREFIX, "sh", "-c", both_tasks, "sh", *TRAIN[len(LOOPBACK_PREFIX) :], *SMALL]
    subprocess.run(
        [*command, "logger=none", "trainer.max_epochs=2"], env=environment, check=True, timeout=600
    )
    assert json.loads(Path("run/summary.json").read_text())["epochs"] == 2


@pytest.mark.slow
@pytest.mark.ci
def test_two_ranks_decode_a_real_recording(public_data):
    subprocess.run([*TRAIN, f"data.path={public_data / 'bci_day0.h5'}"], check=True, timeout=1800)
    assert json.loads(Path("run/summary.json").read_text())["scores"]["valid/behavior_r2"] >= 0.85
