"""`lfads-suite sweep`: train many trials of one model, and keep the best."""

from pathlib import Path

from lfads_suite.config import Config


def run(config: Config) -> Path:
    """Run the sweep that `config` describes, and return its run directory."""
    from lfads_suite.workflows.sweep.command import run_sweep  # workers import this package, but not these

    return run_sweep(config)
