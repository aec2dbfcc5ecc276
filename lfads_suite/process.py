"""Changing process-wide state for the length of a call, safely beside other threads."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import cast

# Held while a call uses state that threads cannot share, such as torch's generator or Hydra's singleton.
PROCESS_LOCK = threading.RLock()


def share_between_threads[F: Callable[[], AbstractContextManager[None]]](factory: F) -> F:
    """Decorate a context manager so that the first of overlapping calls enters it and the last one exits it."""
    lock, stack, call_count = threading.RLock(), ExitStack(), 0

    @wraps(factory)
    @contextmanager
    def enter_shared() -> Iterator[None]:
        nonlocal call_count
        with lock:
            if not call_count:
                stack.enter_context(factory())
            call_count += 1
        try:
            yield
        finally:
            with lock:
                call_count -= 1
                if not call_count:
                    stack.close()

    return cast(F, enter_shared)


@share_between_threads
@contextmanager
def restore_environment() -> Iterator[None]:
    """Undo the block's changes to `os.environ`. Lightning, torch and wandb all write to it."""
    original = dict(os.environ)
    try:
        yield
    finally:
        for name in set(os.environ) - set(original):
            del os.environ[name]
        os.environ.update(original)


@contextmanager
def set_log_level(name: str, level: int) -> Iterator[None]:
    """Give the logger `name` the threshold `level` within the block."""
    logger = logging.getLogger(name)
    caller_level = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(caller_level)
