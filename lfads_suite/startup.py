"""Starting and ending quickly. Done plainly, imports and teardown are most of a short command's time."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lfads_suite.process import share_between_threads

OPENMP_SPIN_COUNT = 10_000  # long enough to bridge the gaps between the operators of a step
# CUDA reads this as it starts. With the default of 8 hardware queues, further streams wait for each other.
CUDA_QUEUE_VARIABLES = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}


@share_between_threads
@contextmanager
def disable_gc() -> Iterator[None]:
    """For imports and figures, whose many small objects the collector would search again and again in vain."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@share_between_threads
@contextmanager
def limit_openmp_spinning() -> Iterator[None]:
    """Import torch in this block, so that its idle threads sleep soon. libgomp reads the variable as it loads.

    With the default, a thread spins for its whole time slice while the one that it waits for is descheduled.
    """
    if {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & set(os.environ):
        yield
        return
    os.environ["GOMP_SPINCOUNT"] = str(OPENMP_SPIN_COUNT)
    try:
        yield
    finally:
        os.environ.pop("GOMP_SPINCOUNT", None)


@contextmanager
def skip_interpreter_teardown() -> Iterator[None]:
    """For a whole program: after its exit handlers, end the process without freeing each module and object."""
    status = None

    @atexit.register  # before any library's, so it runs after them
    def exit_immediately() -> None:
        if status is not None:
            logging.shutdown()
            with suppress(OSError):
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(status)

    try:
        yield
        status = 0
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        raise
