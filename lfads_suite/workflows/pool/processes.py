"""A worker that is a child process. It communicates through pipes and opens no socket."""

import functools
import itertools
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import joblib
import torch
from threadpoolctl import threadpool_limits

from lfads_suite.ops.memory import enable_allocator_tuning
from lfads_suite.startup import CUDA_QUEUE_VARIABLES
from lfads_suite.workflows.pool.dispatch import Function, Send
from lfads_suite.workflows.pool.forking import ForkedProcess
from lfads_suite.workflows.terminal import messages

ERROR_LINE_COUNT = 30  # of a dead worker's output, in its error message


def count_cores() -> int:
    """Return the number of cores that one fit in this process would use."""
    return min(torch.get_num_threads(), joblib.cpu_count())


@functools.lru_cache(maxsize=1)
def configure_process(thread_count: int) -> None:
    """Set the allocator and the thread pools of a worker process."""
    enable_allocator_tuning()
    torch.set_num_threads(thread_count)
    threadpool_limits(thread_count)


def pickle_function(function: Function) -> bytes:
    """Return `function` for a worker, including any class that was defined in a script or a notebook."""
    import cloudpickle  # only worker processes require it

    return cloudpickle.dumps(function)


def _spawn_program(thread_count: int, gpu_index: int | None, capacity: int) -> subprocess.Popen[bytes]:
    environment = CUDA_QUEUE_VARIABLES | os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(thread_count))
    if gpu_index is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu_index] if visible else str(gpu_index)
    command = [sys.executable, "-Pum", f"{__package__}.program", str(capacity), str(gpu_index is not None)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment)


class ProcessWorker:
    """Runs program.py. Unlike `multiprocessing`, it never imports the caller's script.

    Args:
        thread_count: The size of its thread pools.
        gpu_index: The only GPU that it sees, or None to train on the CPU.
        capacity: The number of tasks that it interleaves.
        is_verbose: Whether to print its output.
        is_forked: Whether it starts as a copy of this process. That requires `is_fork_safe` and one thread.
    """

    def __init__(
        self,
        thread_count: int,
        gpu_index: int | None = None,
        capacity: int = 1,
        is_verbose: bool = False,
        is_forked: bool = False,
    ):
        self.capacity, self._is_verbose = capacity, is_verbose
        self._process = ForkedProcess() if is_forked else _spawn_program(thread_count, gpu_index, capacity)
        self._tasks: dict[int, tuple[Future, Send]] = {}
        self._task_ids, self._last_lines = itertools.count(), deque[str](maxlen=ERROR_LINE_COUNT)
        self._writer = ThreadPoolExecutor(1)
        self._readers = [
            threading.Thread(target=read, daemon=True) for read in (self._read_output, self._read_results)
        ]
        self._exit_error: Future[ChildProcessError] = Future()

    def start(self) -> Future[None]:
        """The threads start only here, so that several workers can be forked first."""
        for reader in self._readers:
            reader.start()
        return self._writer.submit(lambda: None)  # a task can wait in the pipe during the imports

    def submit(self, function: Function, send: Send) -> Future:
        task_id, future = next(self._task_ids), Future[object]()
        self._tasks[task_id] = future, send
        self._writer.submit(self._write_task, task_id, pickle_function(function))
        self._exit_error.add_done_callback(lambda error: self._fail_task(task_id, error.result()))
        return future

    def kill(self) -> None:
        self._process.kill()
        self._writer.shutdown()
        if self._readers[1].is_alive():
            self._readers[1].join()
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout, self._process.stderr)):
            with suppress(BrokenPipeError):
                pipe.close()

    def _write_task(self, task_id: int, payload: bytes) -> None:
        """An OSError from a dead process is left in the writer's future, since `_read_results` reports the exit."""
        assert self._process.stdin
        pickle.dump((task_id, payload), self._process.stdin)
        self._process.stdin.flush()

    def _fail_task(self, task_id: int, error: Exception) -> None:
        if task_id in self._tasks:
            self._tasks.pop(task_id)[0].set_exception(error)

    def _read_output(self) -> None:
        assert self._process.stderr
        for line in self._process.stderr:
            self._last_lines.append(line.decode(errors="replace"))
            if self._is_verbose:
                messages.print(self._last_lines[-1], end="")

    def _read_results(self) -> None:
        assert self._process.stdout
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                task_id, is_result, value = pickle.load(self._process.stdout)
                if is_result:
                    self._tasks.pop(task_id)[0].set_result(value)
                else:
                    self._tasks[task_id][1](value)
        exit_code = self._process.wait()
        self._readers[0].join()
        self._exit_error.set_result(ChildProcessError(f"{''.join(self._last_lines)}\nExit code {exit_code}."))
