"""Factor analysis aligned across days by Procrustes on its stable channels (Degenhart et al. 2020).

It is the linear control for NoMAD. Activity is z-scored [trial, time, channel], with zero where missing.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import orthogonal_procrustes

from lfads_suite.estimators.factor_analysis import compute_posterior, fit_factor_analysis_to_rows
from lfads_suite.estimators.smoothing import smooth_series

FACTORS = 10
EM_STEPS = 25
FIT_SMOOTHING_S = 0.05
DECODER_SMOOTHING_S = (0.025, 0.05, 0.1, 0.2)  # the decoder sees every width, and weighs them itself
STABLE_FRACTION = 0.6  # of the channels that both days have
PRUNING_ROUNDS = 20


class Factors(NamedTuple):
    loadings: np.ndarray  # [factor, channel]
    noise: np.ndarray  # [channel]: variances

    def get_posterior(self) -> tuple[np.ndarray, np.ndarray]:
        """The map [channel, factor] from activity to the factors' mean, and their covariance."""
        gain, covariance = compute_posterior(torch.tensor(self.loadings.T), torch.tensor(self.noise))
        return gain.numpy(), covariance.numpy()

    def compute_features(
        self, activity: np.ndarray, length_mask: np.ndarray, bin_s: float, causal: bool = False
    ) -> np.ndarray:
        """For the decoder: [trial, time, width * factor]. `length_mask` [trial, time, 1] is 0 in gaps and padding."""
        factors = activity @ self.get_posterior()[0]
        return np.concatenate(
            [_smooth_array(factors, length_mask, s / bin_s, causal) for s in DECODER_SMOOTHING_S], axis=-1
        )


def _smooth_array(
    values: np.ndarray, length_mask: np.ndarray, bins: float, causal: bool = False
) -> np.ndarray:
    return smooth_series(torch.from_numpy(values), torch.from_numpy(length_mask), bins, causal)[0].numpy()


def fit_factors(activity: np.ndarray, length_mask: np.ndarray, bin_s: float, count: int = FACTORS) -> Factors:
    """Return the factor analysis of the smoothed bins of `activity` for which `length_mask` is 1."""
    rows = torch.from_numpy(
        _smooth_array(activity, length_mask, FIT_SMOOTHING_S / bin_s)[length_mask[..., 0] > 0]
    )
    loading, noise = fit_factor_analysis_to_rows(rows, count, EM_STEPS)
    return Factors(loading.numpy().T, noise.numpy())


def align_factors(later: Factors, reference: np.ndarray) -> Factors:
    """Rotate `later` onto day 0's loadings, `reference` [factor, later's channel], which are 0 where unknown.

    The channels that fit worst are dropped, a few at a time, until the stable share is left.
    """
    stable = np.flatnonzero(reference.any(0) & later.loadings.any(0))
    rotation = np.eye(len(reference), dtype=np.float32)
    min_count = min(len(stable), max(len(reference), round(STABLE_FRACTION * len(stable))))
    for count in np.linspace(len(stable), min_count, PRUNING_ROUNDS if len(stable) else 0).astype(int):
        errors = np.square(rotation.T @ later.loadings[:, stable] - reference[:, stable]).sum(0)
        stable = stable[np.argsort(errors)[:count]]
        rotation = orthogonal_procrustes(later.loadings[:, stable].T, reference[:, stable].T)[0]
    return Factors(rotation.T @ later.loadings, later.noise)
