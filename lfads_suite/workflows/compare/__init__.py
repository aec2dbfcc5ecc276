"""`lfads-suite compare`: several models on one split, with intervals and paired differences."""

from lfads_suite.workflows.compare.command import run

__all__ = ["run"]
