"""Where an ensemble's members train, and how many at once."""

import logging
from collections.abc import Sequence

import psutil

from lfads_suite.workflows.fitting import TrainSettings
from lfads_suite.workflows.members.fit import MemberFit
from lfads_suite.workflows.pool.dispatch import Worker
from lfads_suite.workflows.pool.forking import is_fork_safe
from lfads_suite.workflows.pool.processes import ProcessWorker, count_cores, pickle_function
from lfads_suite.workflows.pool.threads import MAX_THREADS, ThreadWorker

log = logging.getLogger(__name__)

WORKER_BYTES = 2**30  # a worker's libraries and its model's buffers, without the data
DATA_COPIES = 3  # in a worker: the pickle, the arrays and the passes over them


class MemberWorkers:
    """A process for each core on the CPU. On a GPU or a single core, threads of this process.

    Create it before the run's lock and logger, which a forked process must not inherit.
    """

    def __init__(self, fits: Sequence[MemberFit]):
        run = TrainSettings.parse(fits[0].config)
        limit = (
            1 if run.concurrent_members == "auto" and run.data.get("memory_gb") else run.concurrent_members
        )
        process_count = count_cores() if limit == "auto" else limit
        self.device, self.worker_count = run.trainer.device, 1
        self.concurrency = min(len(fits), MAX_THREADS, MAX_THREADS if limit == "auto" else limit)
        self.thread_count: int | None = None  # of each process, if there are any
        if (
            process_count > 1
            and not run.trainer.on_gpu
            and (max_count := _count_affordable_workers(fits[0])) > 1
        ):
            self.concurrency = min(process_count, len(fits), max_count)
            # A remainder joins the first wave and shares its cores, so that no core is idle during a last wave.
            remainder = len(fits) % self.concurrency if limit == "auto" else 0
            self.worker_count = min(self.concurrency + remainder, max_count)
            # This does not depend on the free memory, so that every run rounds alike.
            self.thread_count = max(1, count_cores() // min(process_count, len(fits)))
        fork_count = self.worker_count if self.thread_count == 1 and is_fork_safe() else 0
        self._forked = [ProcessWorker(1, is_verbose=True, is_forked=True) for _ in range(fork_count)]

    def create_worker(self, index: int) -> Worker:
        if self.thread_count is None:
            return ThreadWorker(self.concurrency, self.device.index)
        return self._forked.pop() if self._forked else ProcessWorker(self.thread_count, is_verbose=True)

    def close(self) -> None:
        """Kill the processes that `create_worker` has not handed out."""
        while self._forked:
            self._forked.pop().kill()


def _count_affordable_workers(fit: MemberFit) -> int:
    """Return how many worker processes fit in memory, or 0 if `fit` cannot be sent to one."""
    try:
        payload_bytes = len(pickle_function(fit))
    except Exception as error:  # an object raises any type when it refuses to be pickled
        log.warning(
            "The members train in this process, which is slower, since they cannot be pickled: %s", error
        )
        return 0
    return psutil.virtual_memory().available // (WORKER_BYTES + DATA_COPIES * payload_bytes)
