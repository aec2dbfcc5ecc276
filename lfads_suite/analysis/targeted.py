"""Targeted dimensionality reduction (Mante et al. 2013): one population axis for each task variable."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy import special

from lfads_suite.analysis import _shared
from lfads_suite.analysis.plotting import add_lines, label, panels, shorten
from lfads_suite.analysis.surrogates import is_confounded_by_drift, iterate_surrogates
from lfads_suite.errors import UserError

MAX_VARIANCE_INFLATION = 100
LEVELS_DRAWN = 6
SURROGATE_COUNT = 999


@dataclass(frozen=True)
class TargetedAxes:
    """One population axis for each task variable."""

    names: tuple[str, ...]  # of the task variables
    variables: np.ndarray  # [trial, variable], as given
    axes: np.ndarray  # [channel, variable]: orthonormal, in the z-scored channels
    peak_s: np.ndarray  # [variable]: when the population encodes it most strongly
    projections: np.ndarray  # [trial, time, variable]
    heldout_r: np.ndarray  # [variable]: partial correlation with its axis, on trials that the axis never saw
    p_values: np.ndarray  # [variable]: of heldout_r, one-sided
    time_s: np.ndarray  # [time]

    def plot(self) -> Figure:
        """Each axis over time, averaged by the level of its variable from low (blue) to high (red)."""
        figure, axes_list = panels(len(self.names), columns=min(max(len(self.names), 2), 4), height=2.6)
        for index, axes in enumerate(axes_list):
            level = np.unique(self.variables[:, index], return_inverse=True)[1]
            if level.max() >= LEVELS_DRAWN:
                level = level * LEVELS_DRAWN // (level.max() + 1)
            means = _shared.compute_group_means(self.projections[..., index], level)
            add_lines(axes, self.time_s, means, colormaps["coolwarm"](np.linspace(0, 1, len(means))), 1.8)
            note = f"held-out r = {self.heldout_r[index]:.2f}, p = {self.p_values[index]:.1g}"
            label(axes, note, "time (s)", f"{shorten(self.names[index])} axis")
        return figure


def targeted_dimensionality_reduction(
    rates: ArrayLike, bin_s: float, variables: Mapping[str, ArrayLike], components: int = 12, seed: int = 0
) -> TargetedAxes:
    """Find one population axis for each task variable, and test it on half of the trials.

    Args:
        rates: The activity, [trial, time, channel].
        bin_s: The bin width in seconds.
        variables: The numeric values [trial] of each task variable, by name. Axes are orthogonalised in this
            order, so earlier variables keep the shared variance.
        components: The number of principal components that denoise the regression weights.
        seed: The seed of the split and of the surrogates.

    Returns:
        The axes, the projected activity, and each axis's held-out correlation and p-value.
    """
    _shared.require_positive(components=components, variables=len(variables))
    bins, values = _shared.select_shared_bins(_shared.as_trials(rates, bin_s), 1, "trials")
    names = tuple(variables)
    columns = [_shared.as_trial_labels(name, variables[name], len(values)) for name in names]
    for name, column in zip(names, columns, strict=True):
        if column.dtype.kind not in "biuf":
            raise UserError(
                f"The task variable {name} is not numeric. Code its levels as numbers, such as ±1."
            )
    raw_variables = np.stack(columns, axis=1).astype(float)
    if len(values) < (min_count := 2 * (len(names) + 3)):
        raise UserError(
            f"{len(names)} task variables need at least {min_count} trials, and there are {len(values)}."
        )
    _check_not_collinear(raw_variables, names)
    design = _standardize_columns(raw_variables)

    mean, scale, axes, peaks = _fit(values, design, components)
    rng, is_confounded = np.random.default_rng(seed), is_confounded_by_drift(design, values)
    # With drift, a random half would share the fitted half's chance correlations.
    order = (
        np.arange(len(values))
        if is_confounded
        else rng.permutation(_shared.get_canonical_order(values, *design.T))
    )
    fitted, heldout = np.array_split(order, 2)
    heldout_r, surrogate_p = _test_axes(
        values, design, components, fitted, heldout, rng if is_confounded else None
    )
    freedom = len(heldout) - len(names) - 1
    p_values = special.stdtr(freedom, -heldout_r * np.sqrt(freedom / np.maximum(1 - heldout_r**2, 1e-15)))
    return TargetedAxes(
        names=names,
        variables=raw_variables,
        axes=axes,
        peak_s=bins[peaks] * bin_s,
        projections=np.stack([(trial - mean) / scale @ axes for trial in values]),
        heldout_r=heldout_r,
        p_values=np.maximum(p_values, surrogate_p),
        time_s=bins * bin_s,
    )


def _check_not_collinear(variables: np.ndarray, names: tuple[str, ...]) -> None:
    for name, column in zip(names, variables.T, strict=True):
        if np.ptp(column) == 0:
            raise UserError(f"The task variable {name} is the same in every trial. Leave it out.")
    design = _standardize_columns(variables)
    collinear = [
        name
        for index, name in enumerate(names)
        if _shared.compute_residuals(design[:, index], np.delete(design, index, axis=1)).var()
        < 1 / MAX_VARIANCE_INFLATION
    ]
    if collinear:
        raise UserError(
            f"The task variables {', '.join(collinear)} are collinear, so their axes cannot be told apart. "
            "Leave one out, or add trials in which they differ."
        )


def _fit(values: np.ndarray, design: np.ndarray, components: int) -> tuple[np.ndarray, ...]:
    """The channels' means and scales, the axes [channel, variable], and each variable's strongest bin."""
    mean = values.mean(axis=(0, 1), dtype=float)
    with_constant = np.column_stack([np.ones(len(design)), design])
    regression = np.linalg.pinv(with_constant)
    weights, variance = np.empty((len(regression), *values.shape[1:])), 0.0  # [1 + variable, time, channel]
    for time in range(values.shape[1]):
        centred = values[:, time] - mean
        weights[:, time] = regression @ centred
        variance += np.einsum("nc,nc->c", centred, centred) / values[..., 0].size
    scale = np.where(np.ptp(values, axis=(0, 1)) > 0, np.sqrt(variance), 1)
    weights /= scale
    # These have the covariance of the fitted responses, which stand in for condition averages.
    responses = np.tensordot(np.linalg.qr(with_constant, mode="r"), weights, 1)
    basis = _shared.compute_principal_axes(responses, components)
    if basis.shape[1] < design.shape[1]:
        raise UserError(
            f"{design.shape[1]} task variables need as many dimensions of activity, and there are only "
            f"{basis.shape[1]}. Use fewer variables, or more channels and components."
        )
    denoised = weights[1:] @ basis
    peaks = np.linalg.norm(denoised, axis=-1).argmax(axis=1)
    axes, triangle = np.linalg.qr(denoised[np.arange(len(peaks)), peaks].T)
    return mean, scale, basis @ axes * np.where(np.diag(triangle) < 0, -1, 1), peaks


def _test_axes(
    values: np.ndarray,
    design: np.ndarray,
    components: int,
    fitted: np.ndarray,
    heldout: np.ndarray,
    rng: np.random.Generator | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each axis's partial correlation on the `heldout` trials and, given `rng`, its p among surrogates."""
    mean, scale, axes, peaks = _fit(values[fitted], design[fitted], components)
    correlations, p_values = np.full(len(peaks), np.nan), np.zeros(len(peaks))
    for index, peak in enumerate(peaks):
        pair = np.column_stack(
            [(values[heldout, peak] - mean) / scale @ axes[:, index], design[heldout, index]]
        )
        pair = _shared.compute_residuals(pair, np.delete(design[heldout], index, axis=1))
        if (pair.std(axis=0) > 1e-10).all():
            correlations[index] = np.corrcoef(pair.T)[0, 1]
            if rng is not None:
                surrogates = np.array(list(iterate_surrogates(pair[:, 1], True, SURROGATE_COUNT, rng)))
                p_values[index] = _shared.compute_p_value(pair[:, 1] @ pair[:, 0], surrogates @ pair[:, 0])
    return correlations, p_values


def _standardize_columns(variables: np.ndarray) -> np.ndarray:
    return (variables - variables.mean(axis=0)) / variables.std(axis=0)
