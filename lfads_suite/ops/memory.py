"""Steering glibc's allocator, for speed in training and for flat memory in long passes.

With another C library, or before `enable_allocator_tuning`, these functions do nothing.
"""

import ctypes
import platform
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import psutil

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_OPTIONS = (-1, -3, -4)  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_MMAP_MAX in malloc.h
_DEFAULT = (2**26, 2**25, 2**16)  # where glibc's own adjustment ends up
_KEEP_ALL = (2**31 - 1, 2**25, 0)
_KEEP_SMALL = (2**26, 2**20, 2**16)
_TOLERATED_GROWTH = 2**25  # bytes


_is_enabled = False


def enable_allocator_tuning() -> None:
    """For a process of this package's own. `mallopt` ends glibc's adaptive thresholds, which cannot be restored."""
    global _is_enabled
    _is_enabled = True


def _set(values: tuple[int, int, int]) -> None:
    if _LIBC is not None and _is_enabled:
        for option, value in zip(_OPTIONS, values, strict=True):
            _LIBC.mallopt(option, value)


_in_force = [_DEFAULT]


@contextmanager
def _allocator(values: tuple[int, int, int]) -> Iterator[None]:
    _in_force.append(values if _is_enabled else _DEFAULT)
    _set(values)
    try:
        yield
    finally:
        _in_force.pop()
        _set(_in_force[-1])
        release_freed_memory()


def limit_malloc_caching(enabled: bool = True) -> AbstractContextManager[None]:
    """Hand large blocks back to the system at once, as a memory cap needs."""
    return _allocator(_KEEP_SMALL) if enabled else nullcontext()


def maximize_malloc_caching() -> AbstractContextManager[None]:
    """Reuse large blocks, which glibc would hand back at a page fault for each 4 KB a step. A cap comes first."""
    return _allocator(_KEEP_SMALL if _KEEP_SMALL in _in_force else _KEEP_ALL)


def release_freed_memory() -> None:
    """Aligned blocks leave holes that glibc does not refill, so a long pass would grow without this."""
    if _LIBC is not None and _in_force[-1] != _KEEP_ALL:
        _LIBC.malloc_trim(0)


def iterate_releasing_memory[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Releases between items when the process has grown. Otherwise the next would fault the same pages in again."""
    process = psutil.Process()
    held = process.memory_info().rss
    for item in items:
        yield item
        if process.memory_info().rss > held + _TOLERATED_GROWTH:
            release_freed_memory()
            held = process.memory_info().rss
