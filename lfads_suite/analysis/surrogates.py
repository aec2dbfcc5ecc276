"""Surrogate task variables for significance tests, which allow for drift across trials.

Permuting trials is exact when they are exchangeable. They are not if both the task variable and the activity change
slowly, as in a block design with drift. Random signs on the variable's cosine coefficients then keep its spectrum,
and so its chance correlations, while they remove any real relation.
"""

from collections.abc import Iterator

import numpy as np
from scipy import fft

from lfads_suite.analysis import _shared

MIN_Z_SCORE = 1.64  # of the summed autocorrelations: one-sided at 5%
LAG_COUNT = 4  # several lags, so that conditions which cycle are not taken for drift
TESTED_COMPONENTS = 3


def is_confounded_by_drift(design: np.ndarray, activity: np.ndarray) -> bool:
    """Return whether both `design` [trial, column] and what it leaves of `activity` are serially correlated.

    `activity` is [trial, time, channel] with NaN for missing bins, and the trials are in order of time.
    """
    if not _is_serially_correlated(design):
        return False
    means = np.stack(
        [np.nansum(trial, 0, float) / max(1, np.isfinite(trial[:, 0]).sum()) for trial in activity]
    )
    return _is_serially_correlated(_shared.compute_residuals(means, design))


def iterate_surrogates(
    design: np.ndarray, is_confounded: bool, count: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield `count` versions of `design` [trial, ...] that are unrelated to the activity and keep its means."""
    coefficients = fft.dct(design, axis=0, norm="ortho") if is_confounded else design
    for _ in range(count):
        if is_confounded:
            signs = np.append(1, rng.choice([-1, 1], len(design) - 1))
            yield fft.idct((coefficients.T * signs).T, axis=0, norm="ortho")
        else:
            yield rng.permutation(design)


def _is_serially_correlated(values: np.ndarray) -> bool:
    """Test the leading principal components of `values` [trial, column]."""
    centred = values - values.mean(axis=0)
    scores = centred @ _shared.compute_principal_axes(centred, TESTED_COMPONENTS)
    products = sum((scores[lag:] * scores[:-lag]).sum(axis=0) for lag in range(1, LAG_COUNT + 1))
    return bool((products / (scores**2).sum(axis=0) > MIN_Z_SCORE * np.sqrt(LAG_COUNT / len(values))).any())
