"""Dividing cores and GPUs among a sweep's workers, and giving them segments. Local and Ray workers share this."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from lfads_suite.errors import UserError
from lfads_suite.workflows.pool.dispatch import Task, Worker, run_tasks
from lfads_suite.workflows.sweep.coordinator import Coordinator
from lfads_suite.workflows.sweep.settings import MAX_TRIALS, SweepSettings
from lfads_suite.workflows.sweep.state import SegmentResult, TrialSegment
from lfads_suite.workflows.terminal import messages

Nodes = list[dict[str, float]]  # the "CPU" and "GPU" counts of each machine


class TrialResources(NamedTuple):
    """The threads and the fraction of a GPU that one trial uses."""

    threads: int
    gpus: float

    def count_slots(self, nodes: Nodes) -> int:
        """Return how many trials `nodes` can run concurrently."""
        counts = [node.get("CPU", 0) // self.threads for node in nodes]
        if self.gpus:
            per_gpu = round(1 / self.gpus)
            counts = [min(n, node.get("GPU", 0) * per_gpu) for n, node in zip(counts, nodes, strict=True)]
        return int(sum(counts))


def allocate_trial_resources(nodes: Nodes, settings: SweepSettings, accelerator: str) -> TrialResources:
    """Return each trial's resources. `threads=auto` is the most at which all trials still run concurrently."""
    on_gpu = accelerator != "cpu" and any(node.get("GPU") for node in nodes)
    if accelerator == "gpu" and not on_gpu:
        raise UserError(
            "trainer=gpu requires a GPU, and no node has one. Set trainer=auto, or add a GPU node."
        )
    gpus = 10_000 // settings.trials_per_gpu / 10_000 if on_gpu else 0.0  # Ray's resolution is 0.0001
    threads = 1 if settings.threads == "auto" else settings.threads
    if not TrialResources(threads, gpus).count_slots(nodes):
        raise UserError(f"No node has the {threads} cores that a trial requires. Lower sweep.threads.")
    if settings.threads == "auto" and not on_gpu:
        while TrialResources(threads + 1, gpus).count_slots(nodes) >= (settings.trials or MAX_TRIALS):
            threads += 1
    return TrialResources(threads, gpus)


def run_worker_pool(
    coordinator: Coordinator,
    get_nodes: Callable[[], Nodes],
    create_worker: Callable[[int, TrialResources], Worker],
) -> None:
    """Train the segments of `coordinator` in one worker each, until none remains.

    `get_nodes` returns the machines that are available now. `create_worker` takes an index and the resources.
    """
    accelerator = coordinator.config["trainer"]["accelerator"]
    resources = allocate_trial_resources(get_nodes(), coordinator.settings, accelerator)
    messages.print(
        f"Trials run {resources.count_slots(get_nodes())} at a time, each with {resources.threads} "
        f"thread{'s' * (resources.threads > 1)}{f' and {resources.gpus:.2g} GPU' if resources.gpus else ''}."
    )
    run_tasks(
        SegmentSource(coordinator, resources.threads),
        lambda: min(resources.count_slots(get_nodes()), coordinator.scheduler.trial_count),
        lambda index: create_worker(index, resources),
    )


class SegmentSource:
    """The segments of `coordinator` as tasks of the pool, each with `thread_count` threads."""

    def __init__(self, coordinator: Coordinator, thread_count: int):
        self._coordinator, self._thread_count = coordinator, thread_count

    def has_work(self) -> bool:
        return self._coordinator.has_work()

    def get_next_task(self) -> Task | None:
        if (segment := self._coordinator.get_next_segment()) is None:
            return None
        return Task(self._coordinator.create_job(segment, self._thread_count), partial(self._record, segment))

    def _record(self, segment: TrialSegment, future: Future[SegmentResult]) -> None:
        if (error := future.exception()) is None:
            self._coordinator.record_result(segment, future.result())
        else:
            message = f"Its worker process died, possibly for lack of memory.\n{error}"
            self._coordinator.record_result(segment, SegmentResult(status="killed", error=message))
