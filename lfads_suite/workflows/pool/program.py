"""The program of a `ProcessWorker`: it reads pickled tasks from stdin, and writes their messages to stdout."""

import gc
import importlib
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue


def main(capacity: int, is_on_gpu: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and then kills this process
    results, lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)  # whatever a model or a library prints goes to stderr
    tasks: SimpleQueue[tuple[int, bytes]] = SimpleQueue()
    threading.Thread(target=_read_tasks, args=(tasks,), daemon=True).start()

    def write_message(task_id: int, is_result: bool, value: object) -> None:
        with lock:
            pickle.dump((task_id, is_result, value), results)
            results.flush()

    def run_task(task_id: int, payload: bytes, send: Callable[[object], None]) -> None:
        write_message(task_id, True, pickle.loads(payload)(send))

    gc.disable()  # imports create many objects and no garbage
    importlib.import_module("lfads_suite.workflows.fitting")  # what every task requires
    from lfads_suite.workflows.pool.threads import ThreadWorker

    gc.freeze()
    gc.enable()
    worker = ThreadWorker(capacity, 0 if is_on_gpu else None) if capacity > 1 else None
    while True:
        task_id, payload = tasks.get()
        function, send = partial(run_task, task_id, payload), partial(write_message, task_id, False)
        if worker is None:  # in the main thread, whose heap the allocator's settings apply to
            function(send)
        else:
            worker.submit(function, send).add_done_callback(_exit_if_failed)


def _exit_if_failed(future: Future) -> None:
    if future.exception() is not None:
        traceback.print_exception(future.exception())
        os._exit(1)


def _read_tasks(tasks: SimpleQueue[tuple[int, bytes]]) -> None:
    """Exit the process at the end of stdin, which closes when the parent ends or is killed."""
    with os.fdopen(os.dup(0), "rb") as stream, suppress(EOFError, pickle.UnpicklingError):
        while True:
            tasks.put(pickle.load(stream))
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] == "True")
