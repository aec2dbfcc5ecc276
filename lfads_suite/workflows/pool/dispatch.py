"""Keeping workers busy with tasks, whether the workers are threads, processes or Ray actors."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

MAX_RETRIES = 2  # of a task whose worker died; a task that kills more is probably the cause
POLL_INTERVAL_S = 5  # at which a change in the number of workers is noticed

type Send = Callable[[Any], None]
type Function = Callable[[Send], Any]


class Task(NamedTuple):
    """`function` runs in a worker. It must return its errors, since an exception means that the worker died.

    The handlers run in the thread of `run_tasks`. `on_message` receives whatever `function` sends.
    """

    function: Function
    on_done: Callable[[Future], None]
    on_message: Send = lambda message: None


class TaskSource(Protocol):
    def has_work(self) -> bool:
        """Return whether a task could start now."""

    def get_next_task(self) -> Task | None:
        """Return a task to start, or None if there is none until a running one ends."""


class Worker(Protocol):
    capacity: int  # the number of tasks that it runs concurrently

    def start(self) -> Future[None]:
        """Return a future that completes when the worker can accept a task."""

    def submit(self, function: Function, send: Send) -> Future:
        """Return the future result of `function(send)`. It raises an exception if the worker dies."""

    def kill(self) -> None:
        """End the worker and release its resources."""


def run_tasks(
    source: TaskSource, count_workers: Callable[[], int], create_worker: Callable[[int], Worker]
) -> None:
    """Run the tasks of `source` until none remains, then kill the workers.

    `count_workers` returns how many can exist now. `create_worker` takes an index, which the replacement of a dead
    worker reuses.
    """
    workers: dict[int, Worker] = {}
    # Of the workers that have started, and of dead ones with unhandled tasks.
    task_counts: dict[Worker, int] = {}
    events: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def defer(handler: Callable[..., None], *arguments: object) -> Callable[[Any], None]:
        """Return a function with which another thread makes this one call `handler`."""
        return lambda value: events.put(partial(handler, *arguments, value))

    def mark_started(worker: Worker, _: Future) -> None:
        task_counts[worker] = 0  # one that failed to start fails its first task, which the source counts

    def finish_task(worker: Worker, task: Task, future: Future) -> None:
        task_counts[worker] -= 1
        if future.exception() is not None:
            # Idle workers may have died with it, and each would cost the task one retry.
            for index in [
                i for i, other in workers.items() if other is worker or task_counts.get(other) == 0
            ]:
                workers.pop(index).kill()
        task.on_done(future)

    def get_least_busy_worker() -> Worker | None:
        available = (
            each for each in workers.values() if task_counts.get(each, each.capacity) < each.capacity
        )
        return min(available, key=task_counts.__getitem__, default=None)

    try:
        while any(task_counts.values()) or source.has_work():
            for index in sorted(set(range(count_workers())) - set(workers)):
                workers[index] = create_worker(index)
                workers[index].start().add_done_callback(defer(mark_started, workers[index]))
            while (worker := get_least_busy_worker()) and (task := source.get_next_task()):
                task_counts[worker] += 1
                future = worker.submit(task.function, defer(task.on_message))
                future.add_done_callback(defer(finish_task, worker, task))
            with suppress(Empty):
                events.get(timeout=POLL_INTERVAL_S)()
    finally:
        for worker in workers.values():
            worker.kill()
