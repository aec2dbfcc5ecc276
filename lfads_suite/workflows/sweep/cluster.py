"""Workers that are actors of the Ray cluster at `sweep.address`. The sweep connects to Ray and never starts it."""

import logging
import os
import socket
from concurrent.futures import Future
from typing import Any

from lfads_suite.errors import UserError, make_missing_extra_error
from lfads_suite.workflows.pool.dispatch import Function, Send
from lfads_suite.workflows.sweep.coordinator import Coordinator
from lfads_suite.workflows.sweep.pool import TrialResources, run_worker_pool
from lfads_suite.workflows.sweep.state import SegmentResult

CONNECT_TIMEOUT_S = 10
# Ray reads this when it is imported. Under `uv run` it would otherwise upload the working directory.
UV_VARIABLE = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"

_was_set = UV_VARIABLE in os.environ
os.environ.setdefault(UV_VARIABLE, "0")
try:
    import ray
except ImportError as error:
    raise make_missing_extra_error("sweep.address", "sweep") from error
finally:
    if not _was_set:
        del os.environ[UV_VARIABLE]


def run_on_cluster(coordinator: Coordinator) -> None:
    """Train the segments of `coordinator` on the nodes of the cluster at `sweep.address`."""
    if ray.is_initialized():
        raise UserError("This process is already connected to Ray. Run the sweep in a separate process.")
    address = str(coordinator.settings.address)
    if address == "auto":  # Ray would resolve this itself, and start a cluster if the value were "local"
        address = os.environ.get("RAY_ADDRESS") or address
    try:
        _connect(address)
        run_worker_pool(
            coordinator, lambda: [node["Resources"] for node in ray.nodes() if node["Alive"]], RayWorker
        )
    finally:
        ray.shutdown()


def _connect(address: str) -> None:
    try:
        if address != "auto":  # Ray would retry for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_S).close()
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise UserError(
            f"Cannot join a Ray cluster at {address} ({error}). Set sweep.address to the head's host:port, "
            "and run the sweep on one of the cluster's nodes."
        ) from None


class _Actor:
    def start(self) -> None:
        """Return at once. The call completes only after Ray has placed and constructed the actor."""

    def run_job(self, job: Function) -> SegmentResult:
        result = job(lambda message: None)  # a segment sends no messages
        result.worker = f"{ray.get_runtime_context().get_node_id()[:8]}/{os.getpid()}"
        return result


class RayWorker:
    """An actor, which unlike a task keeps one GPU and one copy of the data for its lifetime."""

    capacity = 1

    def __init__(self, index: int, resources: TrialResources):
        actor_class: Any = ray.remote(_Actor)  # Ray's types do not describe the methods of a handle
        self._actor = actor_class.options(num_cpus=resources.threads, num_gpus=resources.gpus).remote()

    def start(self) -> Future[None]:
        return self._actor.start.remote().future()

    def submit(self, function: Function, send: Send) -> Future[SegmentResult]:
        return self._actor.run_job.remote(function).future()

    def kill(self) -> None:
        ray.kill(self._actor)
