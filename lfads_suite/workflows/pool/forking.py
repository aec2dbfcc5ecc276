"""Starting a one-thread worker as a copy of this process, which saves it the seconds of importing torch."""

import os
import sys
import threading
import traceback
import warnings
from contextlib import suppress

import psutil
import torch

from lfads_suite.workflows.pool import program


def is_fork_safe() -> bool:
    """Return whether no other thread could hold a lock at a fork. With a GPU, autograd has threads of its own."""
    return sys.platform == "linux" and threading.active_count() == 1 and not torch.cuda.is_available()


class ForkedProcess:
    """Runs program.py, and has the part of `subprocess.Popen`'s interface that `ProcessWorker` uses."""

    def __init__(self) -> None:
        sys.stdout.flush()
        reads, writes = zip(*(os.pipe() for _ in range(3)), strict=True)
        child_ends = reads[0], *writes[1:]
        # Python would warn about OpenMP's idle threads.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            process_id = os.fork()
        if not process_id:
            try:
                torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
                for target, descriptor in enumerate(child_ends):
                    os.dup2(descriptor, target)
                for descriptor in (*reads, *writes):
                    os.close(descriptor)
                sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, encoding="utf-8", closefd=False)
                program.main(capacity=1, is_on_gpu=False)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        for descriptor in child_ends:
            os.close(descriptor)
        self.stdin = os.fdopen(writes[0], "wb")
        self.stdout, self.stderr = (os.fdopen(descriptor, "rb") for descriptor in reads[1:])
        self._process = psutil.Process(process_id)

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()

    def wait(self) -> int | None:
        return self._process.wait()
