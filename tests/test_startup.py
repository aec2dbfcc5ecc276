"""The short cuts that the command's own process takes as it starts and ends."""

import gc
import subprocess
import sys

import pytest

from lfads_suite import startup

EXITING = """
import atexit, sys
from lfads_suite.startup import skip_interpreter_teardown
with skip_interpreter_teardown():
    atexit.register(print, "handled")
    print("buffered", end=" ")
    {ending}
"""


def python(code):
    return subprocess.run([sys.executable, "-E", "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize(
    "ending, status, message",
    [
        ("pass", 0, ""),
        ("sys.exit(143)", 143, ""),
        ("sys.exit('error')", 1, "error"),
        ("1 / 0", 1, "Traceback"),
    ],
)
def test_the_quick_exit_keeps_the_status_the_output_and_the_exit_handlers(ending, status, message):
    done = python(EXITING.format(ending=ending))
    assert (done.returncode, done.stdout) == (status, "buffered handled\n")
    assert done.stderr.startswith(message)


def test_the_collector_is_left_as_it_was():
    with startup.disable_gc():
        with startup.disable_gc():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()
