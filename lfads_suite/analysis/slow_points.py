"""Fixed and slow points of a recurrent map, with the eigenvalues of their Jacobians."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from lfads_suite.analysis import _shared
from lfads_suite.analysis.plotting import BLUE, GREY, ORANGE, add_legend, add_lines, label, panels
from lfads_suite.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from lfads_suite.inference.results import Inference

# Speeds, relative to the typical step at the starting points.
FIXED_SPEED, SLOW_SPEED = 1e-6, 0.05
# Distances, relative to the radius of the cloud of states.
JITTER, MERGE_DISTANCE, MAX_DISTANCE = 0.1, 0.02, 10.0
MAX_ITERATIONS = 300  # units with long time constants make narrow, curved valleys
MAX_HELDOUT_STATES = 2000
MAX_TRIALS_DRAWN = 30


@dataclass(frozen=True)
class FixedPoints:
    """Points are ordered slowest first."""

    points: np.ndarray  # [point, state]
    speed: np.ndarray  # [point]: the length of one step from it
    fixed: np.ndarray  # [point] bool; the others are only slow
    jacobians: np.ndarray  # [point, state, state]: d next[i] / d state[j]
    eigenvalues: np.ndarray  # [point, state], complex, largest modulus first
    heldout_r2: float  # of held-out trials' steps, predicted by the linearisation at the nearest point
    trajectories: np.ndarray  # [trial, time, state]: a few, for the figure

    @property
    def stable(self) -> np.ndarray:
        """For each point, whether all its eigenvalues lie inside the unit circle."""
        return (np.abs(self.eigenvalues) < 1).all(axis=1)

    def plot(self) -> Figure:
        """Return a figure of the points among the trajectories, and of their eigenvalues."""
        figure, (plane, spectrum) = panels(2, columns=2, height=4.0, legend=True)
        centre = np.nanmean(self.trajectories, axis=(0, 1))
        axes = _shared.compute_principal_axes(np.nan_to_num(self.trajectories - centre), 2)
        axes = np.pad(axes, ((0, 0), (0, 2 - axes.shape[1])))
        paths = (self.trajectories - centre) @ axes
        add_lines(plane, paths[..., 0], paths[..., 1], "#c3cad2", width=0.7)
        colours = np.where(self.fixed, np.where(self.stable, BLUE, ORANGE), GREY)
        x, y = ((self.points - centre) @ axes).T
        plane.scatter(x, y, color=colours, s=45, edgecolors="white", zorder=3)
        circle = np.exp(2j * np.pi * np.linspace(0, 1, 200))
        spectrum.plot(circle.real, circle.imag, color=GREY, lw=0.8)
        eigenvalues = self.eigenvalues.ravel()
        spectrum.scatter(eigenvalues.real, eigenvalues.imag, color=np.repeat(colours, len(centre)), s=10)
        spectrum.set_aspect("equal", adjustable="datalim")
        add_legend(figure, ["stable", "unstable", "slow"], [BLUE, ORANGE, GREY])
        label(plane, f"Points and trajectories, held-out R² = {self.heldout_r2:.2f}", "PC 1", "PC 2")
        label(spectrum, "Eigenvalues of the Jacobians", "real", "imaginary")
        return figure


def fixed_points(
    step: Callable[[Tensor], Tensor], states: ArrayLike, starts: int = 64, seed: int = 0
) -> FixedPoints:
    """Find the fixed and slow points of `step` near `states`.

    Args:
        step: Maps float64 states [..., state] to the next ones with torch operations.
        states: Trajectories [trial, time, state]. The search starts from every other trial, and the rest are
            held out to test the linearisations.
        starts: The number of initial guesses.
        seed: The seed of the initial guesses.

    Returns:
        The distinct fixed and slow points, slowest first, with their Jacobians and eigenvalues.
    """
    import torch

    _shared.require_positive(starts=starts)
    trials = _shared.as_trials(states, 1.0)
    searched, heldout = (part[~np.isnan(part[..., 0])].astype(float) for part in (trials[::2], trials[1::2]))
    if not len(searched) or (radius := np.sqrt(searched.var(axis=0).sum())) == 0:
        raise UserError(
            "`states` never vary, so they define no region to search. Give trajectories [trial, time, state]."
        )
    rng = np.random.default_rng(seed)
    width = trials.shape[-1]
    guesses = rng.choice(searched, starts)
    guesses += rng.normal(size=(starts, width)) * JITTER * radius / np.sqrt(width)

    def compute_velocity(state: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return step(torch.from_numpy(state)).numpy() - state

    def compute_jacobian(state: np.ndarray) -> np.ndarray:
        if not len(state):
            return np.empty((0, width, width))
        with torch.no_grad():
            return torch.func.vmap(torch.func.jacrev(step), chunk_size=16)(torch.from_numpy(state)).numpy()

    typical = np.sqrt((compute_velocity(guesses) ** 2).sum(axis=1).mean())
    points, has_converged = _minimize_speed(
        compute_velocity, compute_jacobian, guesses, 1e-3 * FIXED_SPEED * typical
    )
    speed = np.linalg.norm(compute_velocity(points), axis=1)
    near = np.linalg.norm(points - searched.mean(axis=0), axis=1) < MAX_DISTANCE * radius
    indices: list[int] = []
    for index in np.argsort(speed):
        distinct = (np.linalg.norm(points[indices] - points[index], axis=1) > MERGE_DISTANCE * radius).all()
        slow = speed[index] <= (SLOW_SPEED if has_converged[index] else FIXED_SPEED) * typical
        if near[index] and slow and distinct:
            indices.append(index)
    points, speed = points[indices], speed[indices]
    jacobians = compute_jacobian(points)
    eigenvalues = np.linalg.eigvals(jacobians).astype(complex)
    return FixedPoints(
        points=points,
        speed=speed,
        fixed=speed <= FIXED_SPEED * typical,
        jacobians=jacobians,
        eigenvalues=np.take_along_axis(eigenvalues, np.argsort(-np.abs(eigenvalues), axis=1), axis=1),
        heldout_r2=_compute_linearised_r2(
            compute_velocity, points, jacobians, rng.permutation(heldout)[:MAX_HELDOUT_STATES]
        ),
        trajectories=trials[:MAX_TRIALS_DRAWN].astype(float),
    )


def generator_fixed_points(
    model: Any, output: Inference, inputs: ArrayLike | None = None, starts: int = 64, seed: int = 0
) -> FixedPoints:
    """Find the fixed and slow points of an LFADS generator.

    Args:
        model: A trained LFADS model.
        output: The result of `model.infer(data)`. The search starts near its generator states, and inferred
            inputs are held at their mean in it.
        inputs: The constant value of each external input. The default is their training mean.
        starts: The number of initial guesses.
        seed: The seed of the initial guesses.

    Returns:
        The distinct fixed and slow points, slowest first, with their Jacobians and eigenvalues.
    """
    import torch

    from lfads_suite.ops.gru.reference import gru_cell

    if "generator_states" not in output.extras or not hasattr(model, "network"):
        raise UserError(
            "This model has no generator. Give an LFADS model, or your own map to `fixed_points`."
        )
    network = model.network
    with torch.no_grad():
        drive = network.bias.clone()
        if network.controller is not None:
            inferred = output.extras["inferred_inputs"]
            mean = np.nanmean(inferred.reshape(-1, inferred.shape[-1]), axis=0)
            drive += drive.new_tensor(mean) @ network.controller.to_generator
        if inputs is not None:
            if np.shape(inputs) != (model.layout.n_inputs,) or not model.layout.n_inputs:
                raise UserError(
                    f"Give one value for each of the model's {model.layout.n_inputs} known inputs."
                )
            drive += model.input_scaler(drive.new_tensor(inputs)) @ network.from_known_inputs
    recurrent, drive = (values.detach().cpu().double() for values in (network.recurrent, drive))
    states = output.extras["generator_states"]
    if states.ndim == 2:  # a continuous recording: its halves stand in for two trials
        states = states[: len(states) // 2 * 2].reshape(2, -1, states.shape[-1])
    fraction = 1 / network.step_bins  # of a step, so that the map advances by one bin
    return fixed_points(
        lambda state: state.lerp(gru_cell(state, drive, recurrent), fraction), states, starts, seed
    )


def _minimize_speed(
    compute_velocity: Callable[[np.ndarray], np.ndarray],
    compute_jacobian: Callable[[np.ndarray], np.ndarray],
    guesses: np.ndarray,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Run Levenberg-Marquardt from all `guesses` at once. Return the points, and whether each has converged."""
    points, residual = guesses.copy(), compute_velocity(guesses)
    identity = np.eye(points.shape[1])
    damping = np.full(len(points), 0.1)
    active = np.arange(len(points))
    for _ in range(MAX_ITERATIONS):
        slope = compute_jacobian(points[active]) - identity
        curvature = slope.mT @ slope
        size = np.trace(curvature, axis1=1, axis2=2) / len(identity) + 1e-30
        curvature += (damping[active] * size)[:, None, None] * identity
        candidates = points[active] - np.linalg.solve(curvature, slope.mT @ residual[active, :, None])[..., 0]
        candidate_residual = compute_velocity(candidates)
        before, after = np.linalg.norm(residual[active], axis=1), np.linalg.norm(candidate_residual, axis=1)
        better = after < before
        points[active[better]], residual[active[better]] = candidates[better], candidate_residual[better]
        damping[active] = np.maximum(damping[active] * np.where(better, 0.25, 5.0), 1e-12)
        stalled = np.where(better, after > (1 - 1e-5) * before, damping[active] > 1e4)
        active = active[~stalled & (np.fmin(before, after) > tolerance)]
        if not len(active):
            break
    return points, ~np.isin(np.arange(len(points)), active)


def _compute_linearised_r2(
    compute_velocity: Callable[[np.ndarray], np.ndarray],
    points: np.ndarray,
    jacobians: np.ndarray,
    states: np.ndarray,
) -> float:
    if not len(points) or not len(states):
        return np.nan
    nearest = ((points**2).sum(axis=1) - 2 * states @ points.T).argmin(axis=1)
    true, predicted = compute_velocity(states), compute_velocity(points)[nearest]
    for index, (point, matrix) in enumerate(zip(points, jacobians, strict=True)):
        offset = states[nearest == index] - point
        predicted[nearest == index] += offset @ matrix.T - offset
    return float(1 - ((true - predicted) ** 2).sum() / max((true**2).sum(), np.finfo(float).tiny))
