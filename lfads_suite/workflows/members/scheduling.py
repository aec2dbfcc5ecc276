"""Training the members on the pool's workers, and merging their rows into the run's logs."""

import logging
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

from lightning.pytorch.loggers import Logger

from lfads_suite.errors import DivergenceError, UserError
from lfads_suite.training.state import TrainingState
from lfads_suite.workflows.callbacks import EpochProgressBar, MetricsCsvWriter
from lfads_suite.workflows.members.fit import MemberFit
from lfads_suite.workflows.members.workers import MemberWorkers
from lfads_suite.workflows.pool.dispatch import MAX_RETRIES, Task, run_tasks

log = logging.getLogger(__name__)


class MemberScheduler:
    """Trains the `fits` that have not finished. `errors` then holds the message of each one that diverged."""

    def __init__(
        self, fits: Sequence[MemberFit], workers: MemberWorkers, run_directory: Path, logger: Logger | None
    ):
        self.fits, self._logger, self._metrics_path = fits, logger, run_directory / "metrics.csv"
        self._workers, self._started_count = workers, 0
        self.errors: dict[int, str] = {}
        self._queue = [index for index, fit in enumerate(fits) if fit.read_final_state() is None]
        states = [fit.read_last_state() for fit in fits]
        self._rows = {
            (row["epoch"], index, row["step"]): {"member": index} | row
            for index, state in enumerate(states)
            for row in state.history
        }
        self._writer, self._bar = MetricsCsvWriter(self._metrics_path), EpochProgressBar()
        self._running: set[int] = set()
        self._lost_worker_counts: Counter[int] = Counter()

    def run(self) -> list[TrainingState | None]:
        """Return each member's final state, or None if it diverged."""
        if self._queue:
            worker_count = min(self._workers.worker_count, len(self._queue))
            with self._bar:
                run_tasks(self, lambda: worker_count, self._workers.create_worker)
        states = [fit.read_final_state() for fit in self.fits]
        rows = [row for _, row in sorted(self._rows.items()) if states[int(row["member"])] is None]
        rows += [{"member": i} | row for i, state in enumerate(states) if state for row in state.history]
        if rows:
            MetricsCsvWriter(self._metrics_path).write_rows(
                sorted(rows, key=lambda r: (r["epoch"], r["member"]))
            )
        return states

    def has_work(self) -> bool:
        return bool(self._queue)

    def get_next_task(self) -> Task | None:
        is_first_wave = self._started_count < self._workers.worker_count
        if not self._queue or (len(self._running) >= self._workers.concurrency and not is_first_wave):
            return None
        index = self._queue.pop(0)
        self._running.add(index)
        self._started_count += 1
        fit = replace(self.fits[index].copy_untrained(), thread_count=self._workers.thread_count)
        return Task(fit, partial(self._record_result, index), partial(self._record_row, index))

    def _record_row(self, index: int, row: dict[str, float]) -> None:
        if (key := (row["epoch"], index, row["step"])) in self._rows:  # it is repeated after a lost worker
            return
        self._rows[key] = {"member": index} | row
        self._writer.write_rows(list(self._rows.values()))
        if self._logger is not None:
            values = {f"member_{index}/{name}": row[name] for name in row if name not in ("epoch", "step")}
            self._logger.log_metrics(values | {"epoch": row["epoch"]}, int(row["step"]))
            self._logger.save()
        finished_count = len(self.fits) - len(self._queue) - len(self._running)
        text = f"{finished_count} of {len(self.fits)} finished; member {index}: epoch {row['epoch']}"
        self._bar.update(text, row, finished_count, len(self.fits))

    def _record_result(self, index: int, future: Future[Exception | None]) -> None:
        self._running.remove(index)
        if isinstance(death := future.exception(), ChildProcessError):
            self._lost_worker_counts[index] += 1
            if self._lost_worker_counts[index] > MAX_RETRIES:
                raise UserError(
                    f"The worker process of member {index} died {MAX_RETRIES + 1} times, possibly for lack of memory. "
                    f"concurrent_members=1 trains in this process instead. Its last output:\n{death}"
                )
            log.warning("Member %d lost its worker, and resumes from its checkpoint.", index)
            self._queue.insert(0, index)
        elif isinstance(error := future.result(), DivergenceError):
            self.errors[index] = str(error)
            log.warning("Member %d is left out of the ensemble. %s", index, error)
        elif error is not None:
            raise error
