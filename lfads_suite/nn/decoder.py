"""The behaviour decoder: ridge regression, with its penalty chosen on held-out whole trials."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lfads_suite.estimators import ridge

FOLDS = 5
# Relative to the features' mean variance, so that rotating the features changes nothing.
PENALTIES = np.logspace(-7, 1, 17)
SINGLE_FOLD_PENALTY = 1e-2


def stack_lags(features: np.ndarray, lags: Sequence[int]) -> np.ndarray:
    """[trial, time, n] -> [trial, time, len(lags) * n]. Before a trial's start, its first bin stands in."""
    if list(lags) == [0]:
        return features
    bins = np.arange(features.shape[1])
    return np.concatenate([features[:, np.maximum(bins - lag, 0)] for lag in lags], axis=-1)


class Decoder(NamedTuple):
    weight: np.ndarray  # [len(lags) * n, k] float32
    bias: np.ndarray  # [k]
    lags: list[int]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """[trial, time, n] -> [trial, time, k]."""
        return stack_lags(features, self.lags) @ self.weight + self.bias


def assign_folds_by_content(*arrays: np.ndarray) -> np.ndarray:
    """A fold for each trial of [trial, ...] arrays that does not depend on the order of the trials."""
    contents = (
        b"".join(np.nan_to_num(part).tobytes().rstrip(b"\0") for part in trial)
        for trial in zip(*arrays, strict=True)
    )
    return np.array([zlib.crc32(content) % FOLDS for content in contents])


class RidgeFit:
    """Gathers second moments fold by fold, so that memory does not grow with the data."""

    def __init__(self, lags: Sequence[int] = (0,)):
        self.lags = list(lags)
        # Of the rows (1, features, targets), by fold: under None the bins with every target, and under a
        # target's column its other bins.
        self._moments: dict[int | None, dict[int, Any]] = defaultdict(dict)
        self._origin: np.ndarray | None = None  # moments about a typical row lose less to rounding
        self._n_features = 0

    def add(self, features: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> None:
        """features [trial, time, n], targets [trial, time, k], folds [trial]. NaN marks missing values."""
        features = stack_lags(features, self.lags)
        self._n_features = features.shape[-1]
        table = np.concatenate(
            [np.ones_like(features[..., :1]), features, targets], axis=-1, dtype=np.float64
        )
        present = ~np.isnan(targets) & ~np.isnan(features.sum(-1, keepdims=True))
        is_complete = present.all(-1)
        if self._origin is None and present.any():
            typical = np.ma.masked_invalid(table[present.any(-1)][:, 1:]).mean(0)
            self._origin = np.append(0, typical.filled(0))
        groups = {None: is_complete} | dict(enumerate(np.moveaxis(present & ~is_complete[..., None], -1, 0)))
        for column, usable in groups.items():
            for fold in np.unique(folds[usable.any(1)]):
                rows = table[usable & (folds == fold)[:, None]] - self._origin
                rows = rows if column is None else np.nan_to_num(rows)
                self._moments[column][fold] = self._moments[column].get(fold, 0) + rows.T @ rows

    def solve(self) -> Decoder | None:
        """Return the decoder, or None if no bin had features and a target. A target that was never seen gives NaN."""
        if self._origin is None:
            return None
        size = 1 + self._n_features
        coefficients = np.full((size, len(self._origin) - size), np.nan)
        if list(self._moments) == [None]:
            coefficients = _solve_best_penalty(np.array(list(self._moments[None].values())), size)
        else:
            for column in range(coefficients.shape[1]):
                selection = np.ix_(*[[*range(size), size + column]] * 2)
                shared, extra = self._moments[None], self._moments[column]
                if folds := [(shared.get(f, 0) + extra.get(f, 0))[selection] for f in shared | extra]:
                    coefficients[:, [column]] = _solve_best_penalty(np.array(folds), size)
        weight = coefficients[1:]
        bias = coefficients[0] + self._origin[size:] - self._origin[1:size] @ weight
        return Decoder(weight.astype(np.float32), bias.astype(np.float32), self.lags)


def _solve_best_penalty(moments: np.ndarray, size: int) -> np.ndarray:
    """Return [size, target] at the penalty with the least held-out error, with each target in units of its variance.

    `moments` is [fold, size + target, size + target].
    """
    total = moments.sum(axis=0)
    variances = ridge.compute_feature_variances(total)
    inverse_scale = np.full(size - 1, max(variances[: size - 1].mean(), 1e-20) ** -0.5)
    penalty = SINGLE_FOLD_PENALTY
    if len(moments) > 1:
        grams, products = moments[:, :size, :size], moments[:, :size, size:]
        errors = ridge.compute_validation_errors(
            grams, products, PENALTIES, inverse_scale, range(len(moments))
        )
        target_variances = variances[size - 1 :]
        penalty = PENALTIES[
            (errors / np.where(target_variances > 0, target_variances, np.inf)).sum(axis=1).argmin()
        ]
    return ridge.solve_ridge(total[:size, :size], total[:size, size:], penalty, inverse_scale)
