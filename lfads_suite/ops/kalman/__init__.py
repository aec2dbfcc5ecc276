"""A batched, differentiable Kalman filter, smoother and predictor. `system` gives the model and the shapes.

    evidence = kalman.observe(emission, noise, observations, observed)
    smoothed = kalman.smooth(dynamics, evidence, drive=inputs @ input_weights.T)

The recursions run in float64, which keeps ill-conditioned covariances positive definite; results come back
in the dtype of `dynamics`. `drive` [trial, time, state] at bin t acts on bin t + 1. The functions that give
means alone skip the covariances and the likelihood, and are the ones to train through.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lfads_suite.ops.backends import Backend, select_backend
from lfads_suite.ops.kalman import reference, system
from lfads_suite.ops.kalman.inverse import invert
from lfads_suite.ops.kalman.scan import Scan
from lfads_suite.ops.kalman.system import Dynamics, Evidence, Filtered, Smoothed, observe

__all__ = [
    "Dynamics",
    "Evidence",
    "Filtered",
    "Smoothed",
    "both_means",
    "filter",
    "filter_chunk",
    "filter_means",
    "invert",
    "observe",
    "predict_covariances",
    "predict_means",
    "smooth",
    "smooth_means",
]

_COVARIANCE_CHUNK_BINS = 1024  # bins of covariances predicted at once, so that the temporaries stay small


def _run(
    name: str, dynamics: Dynamics, evidence: Evidence, drive: Tensor | None, backend: Backend, *args: slice
) -> Any:
    # The kernels take any float dtype. The scan checks its own Triton kernel, in `invert`.
    reference_tensor = evidence.information.new_empty(0, dtype=torch.float32)
    selected = select_backend(backend, reference_tensor, "kalman", lambda: None)
    loops: Any = reference if selected == "reference" else Scan(backend)
    if selected == "numba":
        loops = import_module(f"{__name__}.fused")
    evidence = evidence.double()
    offsets = system.make_offsets(dynamics, drive, evidence.information)
    return getattr(loops, name)(dynamics.double(), evidence, offsets, *args)


def filter(
    dynamics: Dynamics, evidence: Evidence, drive: Tensor | None = None, backend: Backend = "auto"
) -> Filtered:
    """Return each state given the bins up to its own."""
    result = _run("filter", dynamics, evidence, drive, backend)
    return Filtered._make([*(part.to(dynamics.transition) for part in result[:2]), *result[2:]])


def smooth(
    dynamics: Dynamics, evidence: Evidence, drive: Tensor | None = None, backend: Backend = "auto"
) -> Smoothed:
    """Return each state given the whole trial."""
    result = _run("smooth", dynamics, evidence, drive, backend)
    return Smoothed._make([*(part.to(dynamics.transition) for part in result[:3]), *result[3:]])


def filter_means(
    dynamics: Dynamics, evidence: Evidence, drive: Tensor | None = None, backend: Backend = "auto"
) -> Tensor:
    return _run("filter_means", dynamics, evidence, drive, backend).to(dynamics.transition)


def smooth_means(
    dynamics: Dynamics, evidence: Evidence, drive: Tensor | None = None, backend: Backend = "auto"
) -> Tensor:
    return both_means(dynamics, evidence, drive, backend)[1]


def both_means(
    dynamics: Dynamics, evidence: Evidence, drive: Tensor | None = None, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """Return the filtered and the smoothed means, from one pass over the covariances."""
    filtered, smoothed = _run("both_means", dynamics, evidence, drive, backend)
    return filtered.to(dynamics.transition), smoothed.to(dynamics.transition)


def filter_chunk(
    dynamics: Dynamics,
    evidence: Evidence,
    drive: Tensor,
    horizon: int = 0,
    backend: Backend = "auto",
    covariance_dtype: torch.dtype | None = None,
) -> tuple[Dynamics, Tensor, Tensor | None]:
    """Filter or forecast consecutive bins, and return the state from which to continue. Not differentiable.

    A single bin of a single trial takes a few plain operations, with no kernel and no host read.

    Args:
        dynamics: In float64. Its initial moments are the filter's state: the prior of the first bin.
        evidence: In float64. With `horizon`, it may end `horizon` bins before `drive` does.
        drive: [trial, time, state], in float64. It sets the length of the results.
        horizon: Bin t is estimated from the bins up to t - `horizon`.
        backend: The implementation of the time loop.
        covariance_dtype: The dtype of the returned covariances. With None, only the last is kept in memory.

    Returns:
        The dynamics for the bins that follow the first trial's `evidence`, the means [trial, time, state],
        and the covariances [trial, time, state, state] or None.
    """
    if drive.shape[:2] == (1, 1) and not horizon:
        width, (information, precision, observed, _) = drive.shape[2], evidence
        precision = precision if observed is None else precision * observed
        prior = dynamics.initial_mean.view(width, 1), dynamics.initial_covariance
        mean, covariance = reference.update_moments(
            *prior, information.view(-1, 1), precision.view(width, -1)
        )
        dynamics = system.restart_dynamics(dynamics, mean.view(width), covariance, drive.view(width))
        covariances = covariance.to(covariance_dtype)[None, None] if covariance_dtype else None
        return dynamics, mean.view(1, 1, width), covariances

    bin_count = evidence.information.shape[1]
    bins = slice(None) if covariance_dtype else slice(-1, None)
    past_drive = drive[:, :bin_count]
    means, covariances, pattern = _run("filter_moments", dynamics, evidence, past_drive, backend, bins)
    state = system.restart_dynamics(dynamics, means[0, -1], covariances[pattern[0], -1], past_drive[0, -1])
    padding = drive.shape[1] - bin_count
    if horizon:
        means = predict_means(dynamics, pad(means, (0, 0, 0, padding)), horizon, drive)
    if not covariance_dtype:
        return state, means, None
    covariances = covariances.to(covariance_dtype)
    if horizon:
        covariances = predict_covariances(dynamics, pad(covariances, (0, 0, 0, 0, 0, padding)), horizon)
    return state, means, covariances if len(covariances) == len(means) else covariances[pattern]


def _propagate_moments(values: Tensor, added: Tensor, transition: Tensor, horizon: int) -> Tensor:
    """Propagate means or covariances `horizon` bins on, adding `added` at each, by repeated squaring."""
    bins = values.shape[1]

    def carry(series: Tensor, matrix: Tensor, shift: int) -> Tensor:
        earlier = pad(series[:, : bins - shift], (0, 0) * (series.ndim - 2) + (shift, 0))
        return earlier @ matrix.T if series.ndim == 3 else matrix @ earlier @ matrix.T

    for power, bit in enumerate(reversed(f"{min(horizon, bins):b}")):
        if power:
            added, transition = carry(added, transition, 2 ** (power - 1)) + added, transition @ transition
        if bit == "1":
            values = carry(values, transition, 2**power) + added
    return values


def predict_means(dynamics: Dynamics, means: Tensor, horizon: int, drive: Tensor | None = None) -> Tensor:
    """From filtered means, bin t given the bins up to t - horizon; the first bins get the prior's mean."""
    return _propagate_moments(
        means, system.make_offsets(dynamics, drive, means), dynamics.transition, horizon
    )


def predict_covariances(dynamics: Dynamics, covariances: Tensor, horizon: int) -> Tensor:
    """The covariances that go with `predict_means`, from filtered ones."""
    transition, noise, _, initial = dynamics.double()
    predicted, chunk_bins = torch.empty_like(covariances), max(_COVARIANCE_CHUNK_BINS, horizon)
    for start in range(0, covariances.shape[1], chunk_bins):
        first = max(start - horizon, 0)
        filtered = covariances[:, first : start + chunk_bins].double()
        added = torch.cat([initial[None], noise.expand(filtered.shape[1] - 1, -1, -1)])[None]
        ahead = _propagate_moments(filtered, added, transition, horizon)[:, start - first :]
        predicted[:, start : start + chunk_bins] = system.symmetric(ahead)
    return predicted
