"""Input checks and statistics that several analyses need."""

import numpy as np
from numpy.typing import ArrayLike

from lfads_suite.errors import UserError


def as_trials(rates: ArrayLike, bin_s: float) -> np.ndarray:
    """Return `rates` as [trial, time, channel] floats, in which a bin with any channel missing is all NaN.

    It may be the caller's own float32 array, so analyses never write to it, and widen it in chunks.
    """
    values = np.asarray(rates)
    if values.dtype not in (np.float32, np.float64):
        values = values.astype(np.float32 if values.dtype.kind in "biu" else float)
    if values.ndim != 3 or 0 in values.shape:
        raise UserError(f"The activity has shape {values.shape}. Give it as [trial, time, channel].")
    if not 0 < bin_s < np.inf:
        raise UserError(f"bin_s is {bin_s}. Give the bin width in seconds, above zero.")
    missing = ~np.isfinite(values).all(axis=-1)
    if missing.all():
        raise UserError(
            "No bin has a value for every channel. Drop the empty channels, or use a model's rates."
        )
    return values if np.isnan(values[missing]).all() else np.where(missing[..., None], np.nan, values)


def as_trial_labels(name: str, values: ArrayLike, trials: int) -> np.ndarray:
    array = np.asarray(values)
    if array.shape != (trials,):
        raise UserError(f"{name} has shape {array.shape}. Give one value for each of the {trials} trials.")
    if array.dtype == object:  # as a pandas column of text is
        import pandas as pd

        array = np.full(trials, np.nan) if pd.isna(array).any() else np.array(array.tolist())
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise UserError(f"{name} is missing for some trials. Leave those trials out.")
    return array


def select_shared_bins(values: np.ndarray, min_count: int, rows: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the first consecutive bins that every row of `values` [row, time, channel] has, and their values."""
    complete = ~np.isnan(values[..., 0]).any(axis=0)
    start = complete.argmax()
    count = np.cumprod(complete[start:]).sum()
    if count < min_count:
        raise UserError(
            f"Only {count} consecutive bins are present in all {rows}, and the analysis needs {min_count}. "
            f"Leave out the shortest {rows}, or use narrower bins."
        )
    return np.arange(start, start + count), values[:, start : start + count]


def get_canonical_order(values: np.ndarray, *labels: np.ndarray) -> np.ndarray:
    """Return the trial indices sorted by `labels`, then by content, so that no draw depends on the input order."""
    rng = np.random.default_rng(0)
    by_time, by_channel = rng.random(values.shape[1:2]), rng.random(values.shape[2:]).astype(values.dtype)
    return np.lexsort((np.nansum(values @ by_channel * by_time, axis=1), *labels))


def compute_group_means(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Return the float64 means [group, ...] of `values` [trial, ...] by the indices `group` [trial], without NaN."""
    means = np.empty((group.max() + 1, *values.shape[1:]))
    for index in range(len(means)):
        members = values[group == index]
        missing = np.isnan(members)
        np.putmask(members, missing, 0)
        with np.errstate(invalid="ignore"):
            means[index] = members.sum(axis=0, dtype=float) / (len(members) - missing.sum(axis=0))
    return means


def compute_principal_axes(points: np.ndarray, max_count: int) -> np.ndarray:
    """Return the axes [channel, component] of centred `points` [..., channel], up to their numerical rank."""
    flat = points.reshape(-1, points.shape[-1])
    if len(flat) < flat.shape[1]:
        _, singular, right = np.linalg.svd(flat, full_matrices=False)
        variances, axes = singular**2, right.T
    else:
        variances, axes = (part[..., ::-1] for part in np.linalg.eigh(flat.T @ flat))
    return axes[:, : min(max_count, (variances > 1e-10 * variances[0]).sum())]


def compute_residuals(values: np.ndarray, regressors: np.ndarray) -> np.ndarray:
    """Return what a linear fit on `regressors` [row, column] and a constant leaves of `values` [row, ...]."""
    design = np.column_stack([np.ones(len(regressors)), regressors])
    return values - design @ np.linalg.lstsq(design, values)[0]


def compute_p_value(observed: float | np.ndarray, shuffled: np.ndarray) -> np.ndarray:
    """Return the fraction of `shuffled` that is at least `observed`, which counts as one. NaN stays NaN."""
    observed = np.asarray(observed)
    as_large = shuffled >= observed[..., None] - 1e-12
    return np.where(np.isnan(observed), np.nan, (1 + as_large.sum(axis=-1)) / (1 + len(shuffled)))


def require_positive(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise UserError(f"{name} is {count!r}. It must be a whole number above zero.")
