"""Training a sweep's segments in child processes of the command."""

import torch

from lfads_suite.workflows.pool.dispatch import run_tasks
from lfads_suite.workflows.pool.processes import ProcessWorker, count_cores
from lfads_suite.workflows.pool.threads import MAX_THREADS
from lfads_suite.workflows.sweep.coordinator import Coordinator
from lfads_suite.workflows.sweep.pool import SegmentSource, run_worker_pool
from lfads_suite.workflows.terminal import messages


def run_locally(coordinator: Coordinator) -> None:
    """Train the segments of `coordinator` in one process for each GPU, or else in one for each running trial."""
    settings, trial_count = coordinator.settings, coordinator.scheduler.trial_count
    core_count = count_cores() if settings.cores == "auto" else settings.cores
    gpu_count = min(torch.cuda.device_count(), trial_count)
    if coordinator.config["trainer"]["accelerator"] == "cpu" or not gpu_count:
        run_worker_pool(
            coordinator, lambda: [{"CPU": core_count}], lambda _, resources: ProcessWorker(resources.threads)
        )
        return
    thread_count = 1 if settings.threads == "auto" else settings.threads
    capacity = min(settings.trials_per_gpu, MAX_THREADS)
    messages.print(f"Trials run up to {capacity} at a time on each of {gpu_count} GPU(s).")
    run_tasks(
        SegmentSource(coordinator, thread_count),
        lambda: gpu_count,
        lambda index: ProcessWorker(thread_count, index, capacity),
    )
