"""Data-parallel training: several processes, each taking a fraction of every batch."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy

from lfads_suite.config import Config
from lfads_suite.data.recording import Recording
from lfads_suite.data.writers import write_recording
from lfads_suite.process import restore_environment

TIMEOUT = timedelta(minutes=10)


class FlatGradientDDPStrategy(DDPStrategy):
    """Lightning's DDP without torch's wrapper: the step sums its flat gradient in one call, after its CUDA graph."""

    def configure_ddp(self) -> None:
        assert self.lightning_module is not None
        for tensor in self.lightning_module.state_dict().values():
            torch.distributed.broadcast(tensor, 0)


class LocalRank(LightningEnvironment):
    """One of the processes that `start_local_workers` has started."""

    def __init__(self, rank: int):
        super().__init__()
        self._rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._rank

    def node_rank(self) -> int:
        return 0


class SlurmTask(SLURMEnvironment):
    """A task of `srun`. Lightning's constructor is skipped, since it refuses `--ntasks`."""

    def __init__(self) -> None:
        self.auto_requeue, self.requeue_signal = False, signal.SIGUSR1


def detect_cluster() -> ClusterEnvironment | None:
    """Return the cluster's environment if torchrun or srun has already started one process a device."""
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if "SLURM_PROCID" in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return SlurmTask()
    return None


@contextmanager
def join_process_group(
    rendezvous_directory: Path, rank: int, process_count: int, on_gpu: bool
) -> Iterator[LocalRank]:
    """Rendezvous through a file and communicate over loopback, so that no port is open to the network."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    thread_count = torch.get_num_threads()
    store = torch.distributed.FileStore(str(rendezvous_directory / "store"), process_count)
    with restore_environment():
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        torch.distributed.init_process_group(
            "nccl" if on_gpu else "gloo", timeout=TIMEOUT, world_size=process_count, rank=rank, store=store
        )
        torch.set_num_threads(max(1, thread_count // process_count))
        try:
            yield LocalRank(rank)
        finally:
            torch.set_num_threads(thread_count)
            torch.distributed.destroy_process_group()


@contextmanager
def start_local_workers(
    config: Config, recordings: Sequence[Recording] | None, process_count: int, on_gpu: bool
) -> Iterator[LocalRank]:
    """Start the other processes on this machine, and make this one rank 0."""
    with tempfile.TemporaryDirectory() as directory:
        # A recording without a session name takes its file's, so each file has the default name.
        paths = [str(Path(directory, str(index), "session.h5")) for index in range(len(recordings or ()))]
        for path, recording in zip(paths, recordings or (), strict=True):
            write_recording(path, recording)
        job = json.dumps({"config": config, "recordings": paths})
        Path(directory, "job.json").write_text(job, encoding="utf-8")
        command = [sys.executable, "-m", "lfads_suite.workflows.worker", directory]
        workers = [subprocess.Popen([*command, str(rank)]) for rank in range(1, process_count)]
        try:
            with join_process_group(Path(directory), 0, process_count, on_gpu) as environment:
                yield environment
        finally:
            for worker in workers:  # they write no file
                worker.kill()
                worker.wait()
