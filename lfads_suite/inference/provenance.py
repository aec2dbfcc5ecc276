"""What accompanies a model's outputs: how they were computed, and whether an alignment is trusted."""

import logging
from typing import Any

from lfads_suite.inference.protocol import InferenceModel
from lfads_suite.inference.results import Mode

log = logging.getLogger(__name__)


def get_output_metadata(model: InferenceModel, mode: Mode, horizon: int = 1) -> dict[str, Any]:
    """Return the labels that an `Inference` and an output file hold beside the arrays. None means unknown."""
    verdicts = _get_verdicts(model)
    return {
        "mode": mode,
        "horizon": horizon if mode == "predict" else 0,
        "behavior_names": model.layout.behavior_names,
        "behavior_lag_s": model.layout.behavior_lag_s,
        "trusted": all(verdict["trusted"] for verdict in verdicts) if verdicts else None,
    }


def get_alignment_warning(model: InferenceModel) -> str | None:
    """Return a warning if `model`, or a member of it, is an alignment that failed its own checks."""
    failed = dict.fromkeys(name for verdict in _get_verdicts(model) for name in verdict["failed"])
    if not failed:
        return None
    return (
        f"Do not trust this model's outputs: its alignment failed the checks {', '.join(failed)}, which its run's "
        "report.html explains. Align it again with more data or through a day in between, or train a new model."
    )


def warn_if_untrusted(model: InferenceModel) -> None:
    """Log the result of `get_alignment_warning`, if there is one."""
    if warning := get_alignment_warning(model):
        log.warning(warning)


def _get_verdicts(model: InferenceModel) -> list[dict[str, Any]]:
    members = [model] if "verdict" in model.stored else model.get_members()
    return [member.stored["verdict"] for member in members if "verdict" in member.stored]
