"""Fitting a design matrix to every channel at once, each with its own ridge penalty.

One pass gathers each fold's cross-products. Everything after that is independent of the number of frames.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lfads_suite.encoding.frames import TRAINING_FOLDS, Frames
from lfads_suite.estimators import ridge

# For columns of unit variance, against the mean squared error.
PENALTIES = np.logspace(-4, 2, 13)
CHUNK_FRAMES = 4096

Design = Callable[[np.ndarray], np.ndarray]  # frame indices -> [frame, column]


class RidgeFit(NamedTuple):
    predicted: np.ndarray  # [held-out frame, channel]
    penalty: np.ndarray  # [channel]


def fit_ridge(
    design: Design, frames: Frames, tuning_folds: Sequence[int] = range(TRAINING_FOLDS)
) -> RidgeFit:
    """Choose penalties by leaving out each of `tuning_folds` in turn, then fit on all training folds."""
    columns, channels = design(np.arange(1)).shape[1], frames.activity.shape[1]
    weights, penalty = np.zeros((1 + columns, channels)), np.full(channels, np.nan)
    for members, (grams,), (products,) in _iterate_cross_products([design], frames):
        best_penalties = PENALTIES[_compute_errors(grams, products, tuning_folds).argmin(axis=0)]
        gram = grams.sum(axis=0)
        weights[:, members] = ridge.solve_ridge(
            gram, products.sum(axis=0), best_penalties, _compute_inverse_scale(gram)
        )
        penalty[members] = best_penalties
    predicted = [
        (design(part) @ weights[1:] + weights[0]).astype(np.float32)
        for part in _split_into_chunks(frames.held_out)
    ]
    return RidgeFit(np.concatenate(predicted), penalty)


def select_design(designs: Sequence[Design], frames: Frames) -> int:
    """Return the index of the design with the least cross-validation error. All must have one width."""
    errors = np.zeros(len(designs))
    for _, grams, products in _iterate_cross_products(designs, frames):
        for index, pair in enumerate(zip(grams, products, strict=True)):
            errors[index] += _compute_errors(*pair, range(TRAINING_FOLDS)).min(axis=0).sum()
    return int(errors.argmin())


def _split_into_chunks(indices: np.ndarray) -> list[np.ndarray]:
    return [indices[start : start + CHUNK_FRAMES] for start in range(0, len(indices), CHUNK_FRAMES)]


def _group_by_missing_frames(activity: np.ndarray) -> list[tuple[np.ndarray, list[int] | slice]]:
    """Return (frame mask, channels) for each group of channels that have the same frames."""
    is_observed = ~np.isnan(activity)
    if is_observed.all():
        return [(is_observed[:, 0], slice(None))]
    groups: dict[bytes, list[int]] = {}
    for channel, mask in enumerate(np.packbits(is_observed, axis=0).T):
        groups.setdefault(mask.tobytes(), []).append(channel)
    return [(is_observed[:, members[0]], members) for members in groups.values()]


def _iterate_cross_products(
    designs: Sequence[Design], frames: Frames
) -> Iterator[tuple[list[int] | slice, np.ndarray, np.ndarray]]:
    """For each group of channels: XᵀX [design, fold, size, size] and XᵀY [design, fold, size, channel].

    X is a column of ones and then the design. Channels without training frames are skipped.
    """
    groups = _group_by_missing_frames(frames.activity)
    complete = all(is_observed.all() for is_observed, _ in groups)
    activity = frames.activity if complete else np.nan_to_num(frames.activity)
    grams, products = _sum_cross_products(designs, frames.fold, activity)
    for is_observed, members in groups:
        if is_observed.all():
            group_grams = grams
        elif is_observed.mean() > 0.5:  # going through the missing frames alone keeps scattered gaps cheap
            group_grams = (
                grams
                - _sum_cross_products(designs, np.where(is_observed, -1, frames.fold), activity[:, :0])[0]
            )
        else:
            group_grams = _sum_cross_products(
                designs, np.where(is_observed, frames.fold, -1), activity[:, :0]
            )[0]
        if group_grams[..., 0, 0].any():
            yield members, group_grams, products[..., members]


def _sum_cross_products(
    designs: Sequence[Design], folds: np.ndarray, activity: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return XᵀX and XᵀY, summed over the frames of each training fold."""
    shape = (len(designs), TRAINING_FOLDS, 1 + designs[0](np.arange(1)).shape[1])
    grams, products = np.zeros((*shape, shape[-1])), np.zeros((*shape, activity.shape[1]))
    for fold in range(TRAINING_FOLDS):
        for part in _split_into_chunks(np.flatnonzero(folds == fold)):
            y = activity[part].astype(float)
            for index, design in enumerate(designs):
                x = np.column_stack([np.ones(len(part)), design(part)])
                grams[index, fold] += x.T @ x
                products[index, fold] += x.T @ y
    return grams, products


def _compute_errors(grams: np.ndarray, products: np.ndarray, tuning_folds: Sequence[int]) -> np.ndarray:
    inverse_scale = _compute_inverse_scale(grams.sum(axis=0))
    return ridge.compute_validation_errors(grams, products, PENALTIES, inverse_scale, tuning_folds)


def _compute_inverse_scale(gram: np.ndarray) -> np.ndarray:
    """Return one over each column's standard deviation, or zero for a constant column."""
    variance = ridge.compute_feature_variances(gram)
    return np.where(variance > 1e-10, 1 / np.sqrt(np.maximum(variance, 1e-10)), 0)
