"""Atomic file writes, which leave no partial file after a kill or a full disk."""

import os
import re
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from lfads_suite.errors import UserError

STALE_AGE_S = 7 * 24 * 3600  # without a write, after which another host's temporary file is removed


def check_path_absent(path: Path) -> None:
    if path.exists():
        raise UserError(f"{path} already exists and is never overwritten. Choose another name or remove it.")


def check_path_writable(path: Path) -> None:
    """Raise a `UserError` if `path` exists, or if its nearest existing parent is not a writable directory."""
    check_path_absent(path)
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise UserError(f"Cannot write {path}: {directory} is not a writable directory. Choose another path.")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which becomes `path` if the block succeeds. Create its parents."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_files(path.parent)
    temporary_path = path.with_name(f".partial-{_compute_host_id()}-{os.getpid()}-{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except (OSError, RuntimeError) as error:
        if match := re.search(r"errno = (\d+)", str(error)):  # HDF5 embeds errno in a multi-line message
            raise OSError(int(match[1]), os.strerror(int(match[1])), str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def _compute_host_id() -> str:
    """Return a hash of the host name, user and PID namespace: the scope within which a process id is valid."""
    namespace, user = Path("/proc/self/ns/pid"), os.getuid() if hasattr(os, "getuid") else ""
    name = f"{socket.gethostname()} {user} {namespace.readlink() if namespace.exists() else ''}"
    return f"{zlib.crc32(name.encode()):08x}"


def _remove_stale_files(directory: Path) -> None:
    """Remove the temporary files of writers that have exited, and any that are older than `STALE_AGE_S`."""
    for path in directory.glob(".partial-*"):
        if match := re.match(r"\.partial-([0-9a-f]{8})-(\d{1,9})-", path.name):
            with suppress(OSError):  # it is another user's, or was just finished
                has_exited = match[1] == _compute_host_id() and not psutil.pid_exists(int(match[2]))
                if has_exited or time.time() - path.stat().st_mtime > STALE_AGE_S:
                    path.unlink()
