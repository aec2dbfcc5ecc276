"""The posterior variances that a model adds to its prediction when `Batch.needs_variances` is set."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from lfads_suite.inference.results import Prediction

UNCERTAIN_OUTPUTS = ("rates", "factors", "behavior")
JITTER = 1e-6  # as a fraction of each variance; float32 covariances can be slightly indefinite


def add_sample_variances(prediction: Prediction, samples: Iterable[Prediction]) -> Prediction:
    """Return `prediction` with the extras `rates_variance` and so on: the mean squared deviations of `samples`."""
    means = {name: values for name, values in prediction.series().items() if name in UNCERTAIN_OUTPUTS}
    totals, count = {name: torch.zeros_like(values) for name, values in means.items()}, 0
    for sample in samples:
        count += 1
        for name, total in totals.items():
            total += (getattr(sample, name) - means[name]).square_()
    prediction.extras |= {f"{name}_variance": total / count for name, total in totals.items()}
    return prediction


def add_gaussian_variances(
    prediction: Prediction,
    read_out: Callable[[Tensor], Prediction],
    means: Tensor,
    covariances: Tensor | None,
) -> Prediction:
    """Return `prediction` with the variances of `read_out(states)` for Gaussian states.

    They come from central differences over one standard deviation, which is exact for a linear `read_out`.

    Args:
        prediction: `read_out(means)`.
        read_out: Maps the states [trial, time, state] of each bin to its outputs.
        means: [trial, time, state].
        covariances: [trial, time, state, state], or a shape that broadcasts to it. None adds nothing.
    """
    if covariances is None:
        return prediction
    covariances = covariances.double()
    diagonal = covariances.diagonal(dim1=-2, dim2=-1)
    root = torch.linalg.cholesky_ex(covariances + torch.diag_embed(JITTER * diagonal + 1e-30)).L.to(means)
    names = [name for name in UNCERTAIN_OUTPUTS if getattr(prediction, name) is not None]
    totals = {name: torch.zeros_like(getattr(prediction, name)) for name in names}
    for direction in root.unbind(-1):
        upper, lower = read_out(means + direction), read_out(means - direction)
        for name, total in totals.items():
            total += (getattr(upper, name) - getattr(lower, name)).square_()
    prediction.extras |= {f"{name}_variance": total / 4 for name, total in totals.items()}
    return prediction
