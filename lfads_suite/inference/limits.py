"""Limits on what inference passes to a model and returns from it, shared by `infer`, streams and ONNX."""

import numpy as np
import torch
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.cleaning import Cleaning
from lfads_suite.data.layout import Layout
from lfads_suite.data.units import infer_support
from lfads_suite.nn.likelihoods import Likelihood

BEHAVIOR_MARGIN = 0.499  # of the training range, on each side; rounding cannot take the total beyond twice it


def check_input_support(likelihood: Likelihood, values: np.ndarray, cleaning: Cleaning) -> None:
    """Raise a `UserError` if `values` are of another kind than `likelihood` describes.

    NaN and counts above `cleaning.max_count` are ignored. Zeros and integers pass for every likelihood, since a
    dead or saturated channel gives them.
    """
    if likelihood.name == "gaussian":
        return
    support = infer_support(values[values <= (cleaning.max_count or np.inf)])
    if support == "real" or likelihood.for_counts:
        likelihood.check(support)


def hide_excessive_counts(batch: Batch, cleaning: Cleaning) -> Batch:
    """Return `batch` with each count above `cleaning.max_count` as a missing value."""
    if cleaning.max_count is None:
        return batch
    is_valid = batch.neural <= cleaning.max_count
    observed, shown = batch.observed * is_valid, batch.shown * is_valid
    return batch._replace(neural=batch.neural.where(is_valid, 0), observed=observed, shown=shown)


def clip_behavior(behavior: Tensor, layout: Layout) -> Tensor:
    """Return `behavior` [..., column] limited to twice its training range, if `layout` has that range."""
    if layout.behavior_range is None:
        return behavior
    low, high = torch.tensor(layout.behavior_range, dtype=torch.float64)
    margin = BEHAVIOR_MARGIN * (high - low)
    return behavior.clamp((low - margin).to(behavior), (high + margin).to(behavior))
