"""Each condition's mean rates over the test trials, against the PSTH of its other trials."""

from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter1d

from lfads_suite import metrics
from lfads_suite.data.lazy import iterate_row_blocks
from lfads_suite.data.recording import Recording
from lfads_suite.evaluation.resampling import MAX_UNITS, Estimate, make_estimate

Psths = dict[object, np.ndarray]  # by condition; each [time, channel], NaN where no trial has a value


def compute_recorded_psths(trials: Recording, smoothing_s: float) -> Psths:
    """Return the PSTH of each tested condition without its test trials, so that copying the input gains nothing."""
    psths, test = {}, trials.split == "test"
    for condition in () if trials.condition is None else np.unique(trials.condition[test]):
        rows = np.flatnonzero((trials.condition == condition) & ~test)
        if len(rows) < 2:
            continue
        sums = np.zeros((2, trials.n_bins, trials.n_channels))
        for block in iterate_row_blocks(trials.neural, len(rows)):
            values = _mask_hidden_bins(trials.neural[rows[block]], trials, rows[block])
            sums += np.nansum(values, 0), (~np.isnan(values)).sum(0)
        width = max(smoothing_s / trials.bin_s, 1e-3)
        total, count = gaussian_filter1d(sums, width, axis=1, mode="constant")
        psths[condition] = np.divide(total, count, out=np.full_like(total, np.nan), where=sums[1] > 0)
    return psths


def estimate_psth_r2(psths: Psths, rates: np.ndarray, test: Recording, rows: np.ndarray) -> Estimate:
    """Estimate the R² of `rates`, which belong to those `rows` of the `test` trials."""
    unit_count = min(len(rows), MAX_UNITS)
    unit = np.arange(len(rows)) * unit_count // len(rows)
    weights = (unit != np.arange(-1, unit_count)[:, None]).astype(float)  # all units, then without each one
    sums = np.zeros((len(weights), 4, rates.shape[-1]))
    for condition, psth in psths.items():
        if (members := test.condition[rows] == condition).any():
            # Few trials make few distinct resamples, and each is scored once.
            distinct, which = np.unique(weights[:, members], axis=0, return_inverse=True)
            sums += _sum_errors(_mask_hidden_bins(rates[members], test, rows[members]), psth, distinct)[
                which.ravel()
            ]
    scores = np.array([metrics.reduce_error_sums(each) for each in sums])
    return replace(make_estimate(scores[0], scores[1:]), maximum=1.0)


def _sum_errors(rates: np.ndarray, psth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `metrics.compute_error_sums` [draw, 4, channel] of each weighted mean of the trials."""
    counts = weights @ ~np.isnan(rates[..., 0])  # [draw, time]
    squared_error = np.zeros((len(weights), psth.shape[1]))
    errors = np.nan_to_num(rates - psth, copy=False)
    for time, count in enumerate(counts.T):
        squared_error += np.square(weights / np.maximum(count, 1)[:, None] @ errors[:, time])
    reached, true = (counts > 0).astype(float), np.nan_to_num(psth)
    return np.stack([reached @ ~np.isnan(psth), reached @ true, reached @ true**2, squared_error], axis=1)


def _mask_hidden_bins(values: np.ndarray, trials: Recording, rows: np.ndarray) -> np.ndarray:
    """Return `values`, of the `rows` of `trials`, with NaN in the padding and the forward bins."""
    shown = np.arange(trials.n_bins) < trials.lengths[rows, None] - trials.forward_bins
    return np.where(shown[..., None], values, np.nan)
