"""Latent dynamics models for neural population recordings."""

import importlib
from typing import TYPE_CHECKING, Any

from lfads_suite.metadata import __version__ as __version__
from lfads_suite.startup import disable_gc, limit_openmp_spinning

if TYPE_CHECKING:
    from lfads_suite.data.readers import read
    from lfads_suite.data.recording import Recording
    from lfads_suite.errors import UserError
    from lfads_suite.models.checkpoint import load
    from lfads_suite.workflows.api import build_modules, compare_models, evaluate_model, fit, run_sweep
    from lfads_suite.workflows.encode import encode

__all__ = [
    "Recording",
    "UserError",
    "build_modules",
    "compare_models",
    "encode",
    "evaluate_model",
    "fit",
    "load",
    "read",
    "run_sweep",
]

# Imported on first use: torch and Lightning take seconds, and reading a file needs neither.
_EXPORT_MODULES = {
    "Recording": "data.recording",
    "UserError": "errors",
    "build_modules": "workflows.api",
    "compare_models": "workflows.api",
    "encode": "workflows.encode",
    "evaluate_model": "workflows.api",
    "fit": "workflows.api",
    "load": "models.checkpoint",
    "read": "data.readers",
    "run_sweep": "workflows.api",
}
_SUBPACKAGES = ("analysis", "figures")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    with disable_gc(), limit_openmp_spinning():
        return getattr(importlib.import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
