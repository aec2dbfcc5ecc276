"""The process that `lfads-suite` and `python -m lfads_suite` start."""

import gc
import importlib
import os
from functools import cache

from lfads_suite import cli, startup


def main() -> None:
    os.environ.update(startup.CUDA_QUEUE_VARIABLES | os.environ)
    with startup.skip_interpreter_teardown(), startup.limit_openmp_spinning():
        cli.main(prepare=_import_workflow)


@cache
def _import_workflow(command: str) -> None:
    with startup.disable_gc():
        importlib.import_module(f"lfads_suite.workflows.{command}")
        importlib.import_module("lfads_suite.ops.memory").enable_allocator_tuning()
        gc.freeze()  # modules last as long as the process, so no later collection need search them


if __name__ == "__main__":
    main()
