"""A worker that interleaves several fits in this process, so that their kernels overlap on one GPU.

Each fit has a thread, a CUDA stream and a state of the CUDA generator. The threads run one at a time, in
round-robin order: a fit queues a few steps on its stream, and yields before it would wait for their results.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from queue import SimpleQueue

import torch
from lightning import Callback, Trainer

from lfads_suite.process import PROCESS_LOCK
from lfads_suite.workflows.pool.dispatch import Function, Send

MAX_THREADS = 32  # torch has this many distinct CUDA streams
STEPS_PER_TIME_SLICE = 8

_callbacks: ContextVar[tuple[Callback, ...]] = ContextVar("scheduling_callbacks", default=())


def get_scheduling_callbacks() -> tuple[Callback, ...]:
    """Return the callbacks through which a fit in a `ThreadWorker` yields to the others; none elsewhere."""
    return _callbacks.get()


class ThreadWorker:
    """Runs up to `capacity` tasks at once. `gpu_index` is their GPU, or None for the CPU."""

    def __init__(self, capacity: int, gpu_index: int | None = None):
        self.capacity, self._gpu_index = capacity, gpu_index
        self._executor, self._lock, self._is_killed = ThreadPoolExecutor(capacity), _FairLock(), False
        self._streams: SimpleQueue[torch.cuda.Stream | None] = SimpleQueue()
        if gpu_index is not None:
            torch.cuda.init()  # creates the default generators
        for _ in range(capacity):
            self._streams.put(None if gpu_index is None else torch.cuda.Stream(gpu_index))

    def start(self) -> Future[None]:
        return self._executor.submit(lambda: None)

    def submit(self, function: Function, send: Send) -> Future:
        return self._executor.submit(copy_context().run, self._run_task, function, send)

    def kill(self) -> None:
        """End each fit at the start of its next time slice."""
        self._is_killed = True
        self._executor.shutdown(cancel_futures=True)

    def _run_task(self, function: Function, send: Send) -> object:
        stream = self._streams.get()
        generator_state = None if stream is None else self._get_generator().clone_state()
        try:
            with nullcontext() if stream is None else torch.cuda.stream(stream), ExitStack() as time_slice:

                def start_time_slice() -> None:
                    time_slice.close()
                    time_slice.enter_context(self._hold_process(generator_state))

                _callbacks.set((_YieldBeforeWaiting(start_time_slice),))
                start_time_slice()
                return function(send)
        finally:
            self._streams.put(stream)

    def _get_generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self._gpu_index or 0]

    @contextmanager
    def _hold_process(self, generator_state: torch.Generator | None) -> Iterator[None]:
        """Exclude the other fits. A graph reads its seed from the generator state that it was captured with."""
        with self._lock, PROCESS_LOCK, ExitStack() as stack:
            if self._is_killed:
                raise CancelledError
            if generator_state is not None:
                generator = self._get_generator()
                stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
                generator.graphsafe_set_state(generator_state)
            yield


class _YieldBeforeWaiting(Callback):
    """A fit reads from the device after an epoch's last training batch, and after its last validation batch."""

    def __init__(self, start_time_slice: Callable[[], None]):
        self._start_time_slice = start_time_slice

    def on_train_batch_end(
        self, trainer: Trainer, model: object, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if trainer.is_last_batch or (batch_idx + 1) % STEPS_PER_TIME_SLICE == 0:
            self._start_time_slice()

    def on_validation_epoch_end(self, trainer: Trainer, model: object) -> None:
        self._start_time_slice()


class _FairLock:
    """A lock that threads acquire in the order in which they requested it."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._waiters: deque[threading.Event] = deque()

    def __enter__(self) -> None:
        with self._mutex:
            self._waiters.append(event := threading.Event())
            self._waiters[0].set()
        event.wait()

    def __exit__(self, *_: object) -> None:
        with self._mutex:
            self._waiters.popleft()
            if self._waiters:
                self._waiters[0].set()
