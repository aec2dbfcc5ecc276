"""Confidence intervals from the jackknife, which allow for autocorrelation.

A score is recomputed without each unit (a trial, or a stretch of time). The size of those changes gives its variance
if the units are independent, and their spectrum shows how far they are not.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import fft, special

from lfads_suite import metrics

CONFIDENCE = 0.95
MAX_UNITS = 128  # with more trials than this, neighbours form one unit
INDEPENDENT_PRIOR = 0.6  # the prior probability that the units are independent
TIME_CONSTANT_COUNT = 12  # spaced geometrically, from half a unit to the length of the series
CORRELATED_FRACTIONS = np.array([0.2, 0.6, 1.0])  # of the variance; the rest is white noise
MARGIN_GRID_SIZE = 40
BIAS_BLOCKS = 4
SEEDS = "seeds"


@dataclass(frozen=True)
class Estimate:
    """A score and its sampling error. Differences and means of estimates are paired by source of error."""

    value: float
    # By independent source of error (a session's units, or a model's seeds): the change that each unit causes.
    influences: dict[tuple[Hashable, ...], np.ndarray] = field(default_factory=dict)
    bias: float = 0.0  # the interval covers the value both with and without this correction
    maximum: float = math.inf

    def __sub__(self, other: "Estimate") -> "Estimate":
        return combine_estimates([self, other], [1, -1])

    def with_source(self, name: Hashable) -> "Estimate":
        """Return the estimate with its sources of error marked as independent of those with another `name`."""
        return replace(self, influences={(name, *key): values for key, values in self.influences.items()})

    def compute_interval(self) -> tuple[float, float, float]:
        """Return the value and the limits of its 95% interval, which are NaN with fewer than two units."""
        if not self.influences or not all(np.isfinite(values).all() for values in self.influences.values()):
            return self.value, math.nan, math.nan
        margins = (_compute_margin(values, SEEDS not in key) for key, values in self.influences.items())
        margin = math.hypot(*margins)
        low, high = sorted((self.value, self.value - self.bias))
        return self.value, low - margin, min(high + margin, self.maximum)


Estimates = dict[str, Estimate]  # by score name


def combine_estimates(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    """Return the sum of `estimates`, each multiplied by its entry of `weights`."""
    influences: dict[tuple[Hashable, ...], np.ndarray] = {}
    for estimate, weight in zip(estimates, weights, strict=True):
        for key, values in estimate.influences.items():
            influences[key] = influences.get(key, 0) + weight * values
    value, bias = np.dot(weights, [(estimate.value, estimate.bias) for estimate in estimates])
    return Estimate(float(value), influences, float(bias))


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Return the unweighted mean of `estimates`."""
    mean = combine_estimates(estimates, [1 / len(estimates)] * len(estimates))
    return replace(mean, maximum=estimates[0].maximum)


def average_over_seeds(estimates: Sequence[Estimate], model_label: str) -> Estimate:
    """Return the mean of one model's `estimates` on the same trials, with the seeds as another source of error."""
    mean, values = average_estimates(estimates), np.array([estimate.value for estimate in estimates])
    if len(values) == 1:
        return mean
    seeds = {(SEEDS, model_label): (values - mean.value) / (len(values) - 1)}
    return replace(mean, influences=mean.influences | seeds)


def jackknife(sums: np.ndarray, score: Callable[[np.ndarray], float]) -> Estimate:
    """Estimate `score`, a function of additive `sums` [unit, ...]. The units are in order of time."""
    total = sums.sum(axis=0)
    estimate = make_estimate(score(total), np.array([score(total - unit) for unit in sums]))
    if len(sums) < 2:
        return estimate
    # A baseline that is fitted to the scored data biases the score, the more so with autocorrelation.
    blocks = np.array_split(sums, min(len(sums), BIAS_BLOCKS))
    bias = (len(blocks) - 1) * (
        np.mean([score(total - block.sum(axis=0)) for block in blocks]) - estimate.value
    )
    return replace(estimate, bias=float(np.nan_to_num(bias)))


def make_estimate(value: float, without_each_unit: np.ndarray) -> Estimate:
    """Return the estimate of a score from its `value`, and its value when each unit is left out."""
    influence = value - without_each_unit
    if len(influence) < 2:
        return Estimate(float(value), {(1,): np.full(1, np.nan)})
    # Only estimates from the same number of units can be paired.
    return Estimate(float(value), {(len(influence),): influence})


def estimate_r_squared(sums: np.ndarray, pooled: bool = False) -> Estimate:
    """Estimate R² from `metrics.compute_error_sums` of each unit."""
    return replace(jackknife(sums, lambda total: metrics.reduce_error_sums(total, pooled)), maximum=1.0)


def estimate_bits_per_spike(sums: np.ndarray) -> Estimate:
    """Estimate bits per spike from `metrics.compute_poisson_sums` of each unit."""
    return jackknife(sums, metrics.reduce_poisson_sums)


def _compute_margin(influence: np.ndarray, is_serial: bool) -> float:
    """Return half the width of the interval that one source of error gives.

    Each candidate spectrum gives a t interval. They are mixed by their posterior probabilities, since a short series
    cannot establish its own autocorrelation, and the best-fitting spectrum alone would give too narrow an interval.
    """
    influence = influence[influence != 0] if is_serial else influence  # units without values
    if len(influence) < 2 or not np.ptp(influence):
        return 0.0
    power, freedom = fft.dct(influence, norm="ortho")[1:] ** 2, len(influence) - 1
    spectra, prior = (
        _make_spectra(len(influence)) if is_serial else (np.ones((1, len(influence))), np.ones(1))
    )
    scales = (power / spectra[:, 1:]).mean(axis=1)
    posterior = special.softmax(
        np.log(prior) - (np.log(spectra[:, 1:]).sum(axis=1) + freedom * np.log(scales)) / 2
    )
    errors = freedom * np.sqrt(scales * spectra[:, 0] / len(influence))
    probability = (1 + CONFIDENCE) / 2
    margins = special.stdtrit(freedom, probability) * errors
    grid = np.geomspace(margins.min(), margins.max(), MARGIN_GRID_SIZE)
    return float(np.interp(probability, special.stdtr(freedom, grid[:, None] / errors) @ posterior, grid))


def _make_spectra(unit_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return [candidate, frequency] for white noise and its mixtures with AR(1) processes, and their prior."""
    index = np.arange(unit_count)
    decay = np.exp(-1 / np.geomspace(0.5, unit_count, TIME_CONSTANT_COUNT))[:, None]
    spectra = (1 - decay**2) / (1 + decay**2 - 2 * decay * np.cos(np.pi * index / unit_count))
    spectra[:, 0] = 2 * decay**index @ (1 - index / unit_count) - 1  # exact for the mean of a finite series
    mixed = (1 + CORRELATED_FRACTIONS[:, None, None] * (spectra - 1)).reshape(-1, unit_count)
    prior = np.append(INDEPENDENT_PRIOR, np.full(len(mixed), (1 - INDEPENDENT_PRIOR) / len(mixed)))
    return np.vstack([np.ones(unit_count), mixed]), prior
