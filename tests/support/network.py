"""A network namespace with only a loopback interface, for tests that start Ray or DDP."""

import subprocess

import pytest


def _find_namespace_prefix() -> list[str]:
    for flags in ("-n", "-rn"):  # as root, or as a user who is mapped to root
        prefix = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        try:
            subprocess.run([*prefix, "true"], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        return prefix
    return []


# Put this before a command to run it in a new namespace. It is empty where none can be created.
LOOPBACK_PREFIX = _find_namespace_prefix()
requires_loopback_namespace = pytest.mark.skipif(
    not LOOPBACK_PREFIX, reason="a network namespace cannot be created here"
)
