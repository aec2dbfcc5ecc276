"""jPCA (Churchland et al. 2012): the planes in which population activity rotates."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from lfads_suite.analysis import _shared
from lfads_suite.analysis.plotting import GREY, ORANGE, add_lines, angle_colours, label, panels
from lfads_suite.analysis.surrogates import is_confounded_by_drift, iterate_surrogates
from lfads_suite.errors import UserError

MIN_CONDITIONS = 3
MAX_PATHS_DRAWN = 60
LABEL_TEST_COMPONENTS = 12
MIN_ROTATION_DEPTH = 0.05  # the rotating part of the activity over its mean, as root mean squares


@dataclass(frozen=True)
class Rotations:
    """Planes are ordered fastest first, and activity turns anticlockwise in each."""

    frequencies_hz: np.ndarray  # [plane]
    planes: np.ndarray  # [plane, channel, 2]: orthonormal, in the normalised channels
    variance_explained: np.ndarray  # [plane]: fraction of the variance between conditions
    projections: np.ndarray  # [plane, condition, time, 2]
    r2: float  # of the state's change, under rotation alone
    unconstrained_r2: float  # the same under any linear dynamics
    shuffled_r2: np.ndarray  # [shuffle]
    p_value: float  # the larger of those from shuffled components and from shuffled condition labels; NaN if untestable
    bins: np.ndarray  # [time]: the bins of the input that were analysed
    mean: np.ndarray  # [time, channel], across conditions
    scale: np.ndarray  # [channel]
    bin_s: float  # the bin width in seconds

    def project(self, rates: ArrayLike) -> np.ndarray:
        """Project `rates` [trial, time, channel], aligned like the fitted trials, to [plane, trial, time, 2]."""
        values = _shared.as_trials(rates, self.bin_s)
        if values.shape[1] <= self.bins[-1] or values.shape[2] != len(self.scale):
            raise UserError(
                f"The trials have shape {values.shape}. They need the {len(self.scale)} channels and at "
                f"least the {self.bins[-1] + 1} bins that jPCA was fitted on."
            )
        return (values[:, self.bins[0] : self.bins[-1] + 1] - self.mean) @ (
            self.planes / self.scale[:, None]
        )[:, None]

    def score(self, rates: ArrayLike) -> np.ndarray:
        """[plane]: the R² with which each fitted rotation predicts the change of `rates` from bin to bin."""
        paths = self.project(rates) @ [1, 1j]
        state, change = (paths[..., 1:] + paths[..., :-1]) / 2, np.diff(paths)
        turn = 2j * np.tan(np.pi * self.frequencies_hz * self.bin_s)[:, None, None]
        error = np.nansum(np.abs(change - turn * state) ** 2, axis=(1, 2))
        return 1 - error / np.nansum(np.abs(change) ** 2, axis=(1, 2))

    def plot(self, trials: ArrayLike | None = None) -> Figure:
        """Up to three planes and the control. Single `trials`, if given, replace the fitted trajectories."""
        paths = (self.projections if trials is None else self.project(trials))[:3, :MAX_PATHS_DRAWN]
        figure, axes = panels(len(paths) + 1, columns=4, height=2.8)
        for index, (plane, panel) in enumerate(zip(paths, axes, strict=False)):
            colours = angle_colours(np.nan_to_num(plane[:, 0]))
            add_lines(panel, plane[..., 0], plane[..., 1], colours, width=1.3 if len(plane) < 25 else 0.8)
            panel.scatter(plane[:, 0, 0], plane[:, 0, 1], color=colours, s=12, zorder=3)
            panel.set_aspect("equal", adjustable="datalim")
            title = f"{self.frequencies_hz[index]:.2f} Hz, {self.variance_explained[index]:.0%} of variance"
            label(panel, title, f"jPC {2 * index + 1}", f"jPC {2 * index + 2}")
        axes[-1].stairs(*np.histogram(self.shuffled_r2, bins=40, range=(0, 1)), fill=True, color=GREY)
        axes[-1].axvline(self.r2, color=ORANGE, lw=2)
        label(axes[-1], f"Data against shuffles, p = {self.p_value:.2g}", "R² of rotation", "shuffles")
        return figure


def jpca(
    rates: ArrayLike,
    bin_s: float,
    conditions: ArrayLike | None = None,
    components: int = 6,
    softening: float | None = None,
    shuffles: int = 199,
    seed: int = 0,
) -> Rotations:
    """Fit rotational dynamics to the leading principal components of the activity.

    Args:
        rates: [condition, time, channel], or [trial, time, channel] with `conditions`.
        bin_s: The bin width in seconds.
        conditions: The label of each trial. Trials with the same label are averaged.
        components: The number of principal components, two for each plane.
        softening: Each channel is divided by its range plus this, in the units of `rates`. The default, a fifth
            of the mean range, works in any units. `np.inf` keeps the channels' relative scales.
        shuffles: The number of surrogates in the significance test.
        seed: The seed of the surrogates.

    Returns:
        The planes, their frequencies, the projected activity, and the fit's R² and p-value.
    """
    _shared.require_positive(components=components, shuffles=shuffles)
    if softening is not None and not softening >= 0:
        raise UserError(f"softening is {softening}. It must be zero or more, in the units of the rates.")
    values = trials = _shared.as_trials(rates, bin_s)
    if conditions is not None:
        group = np.unique(
            _shared.as_trial_labels("conditions", conditions, len(values)), return_inverse=True
        )[1]
        values = _shared.compute_group_means(values, group)
    if len(values) < MIN_CONDITIONS:
        raise UserError(
            f"jPCA needs at least {MIN_CONDITIONS} conditions and got {len(values)}. Add conditions, or "
            "pass a model's single-trial rates without labels so that each trial counts as one."
        )
    bins, values = _shared.select_shared_bins(values, 3, "trials" if conditions is None else "conditions")

    highest, lowest = (extreme.astype(float) for extreme in (values.max(axis=0), values.min(axis=0)))
    ranges = highest.max(axis=0) - lowest.min(axis=0)
    scale = ranges + (ranges.mean() / 5 if softening is None else softening)
    scale = np.where(np.isfinite(scale) & (scale > 0), scale, 1.0)
    mean = values.mean(axis=0, dtype=float)
    centred = values - mean
    centred /= scale
    axes = _shared.compute_principal_axes(centred, components)
    planes = axes.shape[1] // 2
    if not planes or (highest - lowest).max() <= 1e-12 * np.abs(mean).max():
        raise UserError(
            "jPCA needs two or more components in which the conditions differ, and there are fewer."
        )
    states = centred @ axes[:, : 2 * planes]  # [condition, time, component]

    dynamics, r2 = _fit_rotation(states)
    # A faint extra rotation pairs up the directions that do not turn at all.
    faint = 1e-10 * (np.tri(2 * planes) - np.tri(2 * planes).T)
    speeds, vectors = (part[..., :planes] for part in np.linalg.eigh(1j * (dynamics + faint)))
    complex_axes = np.stack(
        [_orient_plane(axes[:, : 2 * planes] @ vector, centred[:, 0]) for vector in vectors.T]
    )
    bases = np.sqrt(2) * np.stack([complex_axes.real, complex_axes.imag], axis=-1)
    projections = centred @ bases[:, None]
    shuffled = _compute_shuffled_r2(states, shuffles, seed)
    p_value = float(_shared.compute_p_value(r2, shuffled))
    if conditions is not None and len(trials) > len(values):
        # A model's dynamics rotate even noise, so the conditions must also rotate more than arbitrary groups do.
        count = max(components, LABEL_TEST_COMPONENTS)
        p_value = max(p_value, _test_labels(trials[:, bins[0] : bins[-1] + 1], group, count, shuffles, seed))
    elif r2 * np.vdot(centred, centred) < MIN_ROTATION_DEPTH**2 * len(values) * np.sum((mean / scale) ** 2):
        p_value = np.nan  # without repeated trials, so faint a rotation cannot be told from a model's own
    state, change = _compute_steps(states)
    residual = change - state @ np.linalg.lstsq(state, change)[0]
    return Rotations(
        # Exact for a pure rotation, however wide the bins: its chords are 2 tan(θ / 2) times their midpoints.
        frequencies_hz=np.arctan(np.abs(speeds) / 2) / (np.pi * bin_s),
        planes=bases,
        variance_explained=(projections**2).sum(axis=(1, 2, 3)) / np.vdot(centred, centred),
        projections=projections,
        r2=r2,
        unconstrained_r2=_compute_r2(residual, change),
        shuffled_r2=shuffled,
        p_value=p_value,
        bins=bins,
        mean=mean,
        scale=scale,
        bin_s=bin_s,
    )


def _compute_steps(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the midpoint and the change of each step within a condition, both [step, component]."""
    before, after = (part.reshape(-1, states.shape[-1]) for part in (states[:, :-1], states[:, 1:]))
    return (before + after) / 2, after - before


def _compute_r2(residual: np.ndarray, change: np.ndarray) -> float:
    total = np.vdot(change, change)
    return float(1 - np.vdot(residual, residual) / total) if total > 0 else 0.0


def _fit_rotation(states: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the skew-symmetric M that best fits change = state @ M, and its R².

    It solves SM + MS = C - Cᵀ with S = stateᵀ state and C = stateᵀ change, a division in the eigenbasis of S.
    """
    state, change = _compute_steps(states)
    variances, basis = np.linalg.eigh(state.T @ state)
    cross = basis.T @ (state.T @ change) @ basis
    sums = np.maximum(variances[:, None] + variances, 1e-12 * variances[-1] + np.finfo(float).tiny)
    dynamics = basis @ ((cross - cross.T) / sums) @ basis.T
    return dynamics, _compute_r2(change - state @ dynamics, change)


def _orient_plane(axis: np.ndarray, first_states: np.ndarray) -> np.ndarray:
    """Turn a plane, held as one complex vector, so that the first states spread most along its first axis."""
    axis = axis * np.exp(-0.5j * np.angle(np.sum((first_states @ axis) ** 2)))
    return axis * np.sign(axis.real[np.abs(axis.real).argmax()])


def _compute_shuffled_r2(states: np.ndarray, shuffles: int, seed: int) -> np.ndarray:
    """Return the R² of each surrogate, in which each component's time courses are permuted across conditions."""
    rng = np.random.default_rng(seed)
    # A canonical order makes the draws independent of the order in which the conditions came.
    courses = states[np.argsort((states**2).sum(axis=(1, 2)))].transpose(2, 0, 1)
    surrogates = (np.stack([rng.permutation(course) for course in courses], axis=-1) for _ in range(shuffles))
    return np.array([_fit_rotation(shuffle)[1] for shuffle in surrogates])


def _test_labels(trials: np.ndarray, group: np.ndarray, components: int, shuffles: int, seed: int) -> float:
    """Return the p-value of the change that rotation explains in the means of `group`, among arbitrary groups.

    The channels' scales and the principal components are computed without the labels, so the test is exact.
    """
    mean = _shared.compute_group_means(trials, np.zeros(len(trials), int))[0]

    def iterate_centred() -> Iterator[np.ndarray]:
        return (np.nan_to_num(trial - mean) for trial in trials)

    covariance = sum(centred.T @ centred for centred in iterate_centred())
    deviations = np.sqrt(np.diag(covariance))
    scale = deviations + deviations.mean() / 5
    axes = np.linalg.eigh(covariance / np.outer(scale, scale))[1][:, -components:] / scale[:, None]
    scores = np.stack([centred @ axes for centred in iterate_centred()])
    weights = (np.eye(group.max() + 1) / np.bincount(group))[group]
    is_confounded = is_confounded_by_drift(weights, scores)
    order = np.arange(len(scores)) if is_confounded else np.argsort((scores**2).sum(axis=(1, 2)))
    scores, weights = scores[order], weights[order]

    def compute_rotation(weights: np.ndarray) -> float:
        states = np.tensordot(weights.T, scores, 1)
        return _fit_rotation(states)[1] * np.square(np.diff(states, axis=1)).sum()

    surrogates = iterate_surrogates(weights, is_confounded, shuffles, np.random.default_rng(seed))
    observed = compute_rotation(weights)
    return float(
        _shared.compute_p_value(1.0, np.array([*map(compute_rotation, surrogates)]) / max(observed, 1e-300))
    )
