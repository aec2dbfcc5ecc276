"""Bump drift (Wimmer et al. 2014): whether a remembered angle drifts towards the error that follows."""

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy import linalg

from lfads_suite.analysis import _shared
from lfads_suite.analysis.plotting import BLUE, FONT_SIZE, GREY, ORANGE, add_lines, label, panels
from lfads_suite.analysis.surrogates import is_confounded_by_drift, iterate_surrogates
from lfads_suite.errors import UserError

FOLDS = 5
MIN_TRIALS = 20
HARMONICS = 4


@dataclass(frozen=True)
class BumpDrift:
    """Angles are in radians. `drift` and `error` are free of the bias that a target's trials share."""

    time_s: np.ndarray  # [time]
    angle: np.ndarray  # [trial, time]: of the population vector
    drift: np.ndarray  # [trial, time]: from the target
    error: np.ndarray  # [trial]: of the report, from the target
    correlation: np.ndarray  # [time]: between drift and error
    diffusion: float  # growth of the drift's variance, in rad² per second
    threshold: float  # the correlation that 5% of shuffles pass at any time
    p_value: float  # of the largest correlation

    def plot(self) -> Figure:
        """Return a figure of the drift, and of its correlation with the error."""
        figure, (paths, ends, correlation) = panels(3, columns=3, height=2.7)
        for trial_mask, colour, name in (
            (self.error > 0, ORANGE, "error > 0"),
            (self.error <= 0, BLUE, "error ≤ 0"),
        ):
            add_lines(paths, self.time_s, self.drift[trial_mask][:20], colour, width=0.6, alpha=0.25)
            paths.plot(self.time_s, self.drift[trial_mask].mean(axis=0), color=colour, lw=2.2, label=name)
        ends.plot(self.drift[:, -1], self.error, ".", color=BLUE, ms=4, alpha=0.5, mew=0)
        correlation.plot(self.time_s, self.correlation, color=ORANGE)
        correlation.axhline(self.threshold, color=GREY, linestyle=":", label="shuffled errors, p = 0.05")
        for axes in (paths, correlation):
            axes.legend(frameon=False, fontsize=FONT_SIZE)
        label(paths, "Drift of the population vector", "time (s)", "radians")
        label(ends, "End of the delay", "drift (radians)", "error (radians)")
        label(correlation, f"Correlation with the error, p = {self.p_value:.2g}", "time (s)", "r")
        return figure


def bump_drift(
    rates: ArrayLike, bin_s: float, target: ArrayLike, reported: ArrayLike, shuffles: int = 999, seed: int = 0
) -> BumpDrift:
    """Correlate the drift of the population vector during a delay with the error of the report.

    Args:
        rates: The activity during the delay, [trial, time, channel].
        bin_s: The bin width in seconds.
        target: The target angle in radians, [trial].
        reported: The reported angle in radians, [trial].
        shuffles: The number of surrogates in the significance test.
        seed: The seed of the surrogates.

    Returns:
        The decoded angles, their correlation with the error in each bin, and its p-value.
    """
    _shared.require_positive(shuffles=shuffles)
    bins, values = _shared.select_shared_bins(_shared.as_trials(rates, bin_s), 2, "trials")
    targets = _shared.as_trial_labels("target", target, len(values)).astype(float)
    reports = _shared.as_trial_labels("reported", reported, len(values)).astype(float)
    # A report may overshoot a turn by its error, but not by another turn.
    for name, angles, turns in (("target", targets, 1), ("reported", reports, 2)):
        if np.abs(angles).max() > 2 * np.pi * turns + 1e-3:
            raise UserError(
                f"The {name} angles go beyond 2π. Give angles in radians, for example with np.deg2rad."
            )
    distinct = len(np.unique(np.exp(1j * targets).round(5)))
    if distinct < 3 or len(values) < MIN_TRIALS:
        raise UserError(
            f"Bump drift needs at least 3 target angles (conditions) and {MIN_TRIALS} trials to estimate "
            f"the neurons' tuning, and got {distinct} and {len(values)}."
        )

    order = _shared.get_canonical_order(values, targets)  # which also spreads each target over the folds
    angle = _decode_angle(values, targets, fold=np.argsort(order) % FOLDS)
    # Biases tied to the target, in the read-out and in behaviour, would correlate without any drift.
    waves = np.exp(1j * targets[:, None] * np.arange(HARMONICS + 1))
    biases = linalg.orth(np.hstack([waves.real, waves.imag]), rcond=1e-5)
    offsets = np.angle(np.exp(1j * (np.column_stack([angle, reports]) - targets[:, None])))
    offsets -= biases @ (biases.T @ offsets)
    drift, error = offsets[:, :-1], offsets[:, -1]
    if error.std() < 1e-6:
        raise UserError(
            "`reported` never varies for a given `target`, so there is no error to correlate with the drift."
        )

    if is_confounded := is_confounded_by_drift(error[:, None], drift[..., None]):
        order = np.arange(len(order))
    unit = offsets[order] / np.maximum(np.linalg.norm(offsets, axis=0), 1e-9)
    correlation = unit[:, -1] @ unit[:, :-1]
    rng = np.random.default_rng(seed)
    shuffled = np.empty(shuffles)
    for index, errors in enumerate(iterate_surrogates(unit[:, -1], is_confounded, shuffles, rng)):
        errors -= biases[order] @ (errors @ biases[order])
        shuffled[index] = (errors @ unit[:, :-1]).max() / np.linalg.norm(errors)
    return BumpDrift(
        time_s=bins * bin_s,
        angle=angle,
        drift=drift,
        error=error,
        correlation=correlation,
        diffusion=float(np.polyfit(bins * bin_s, drift.var(axis=0, ddof=biases.shape[1]), 1)[0]),
        threshold=float(np.quantile(shuffled, 0.95)),
        p_value=float(_shared.compute_p_value(correlation.max(), shuffled)),
    )


def _decode_angle(values: np.ndarray, targets: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """[trial, time], each trial read out with cosine tuning fitted on the other folds."""
    design = np.column_stack([np.ones(len(targets)), np.cos(targets), np.sin(targets)])
    delay_means = values.mean(axis=1, dtype=float)
    angle = np.empty(values.shape[:2])
    for index in range(FOLDS):
        is_heldout = fold == index
        weights = np.linalg.lstsq(design[~is_heldout], delay_means[~is_heldout])[0]  # [3, channel]
        # The pseudo-inverse corrects for preferred angles that cover the circle unevenly.
        vector = (values[is_heldout] - weights[0]) @ np.linalg.pinv(weights[1:])
        angle[is_heldout] = np.arctan2(vector[..., 1], vector[..., 0])
    return angle
