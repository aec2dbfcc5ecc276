"""The functions of `reference` on the CPU kernels, with hand-written gradients.

A kernel runs only what is sequential; sums over trials and bins are large products afterwards.
Gradients of covariances and precisions are symmetric.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lfads_suite.ops.jit import run_parts
from lfads_suite.ops.kalman import kernels, system
from lfads_suite.ops.kalman.kernels import Backward, Forward
from lfads_suite.ops.kalman.scan import Scan
from lfads_suite.ops.kalman.small import LANES
from lfads_suite.ops.kalman.system import Dynamics, Evidence, Filtered, Smoothed, symmetric

_STEADY = 1e-12  # the relative error at which a covariance counts as settled
_MIN_THREADED_WORK = 4_000_000  # entries of matrices times bins; with fewer, threads cost more than they save
_COVARIANCE_COST = 16  # of a bin's covariance, in bins of means


def _run_in_parts(part: Callable[[int, int], None], items: int, work: int) -> None:
    if work < _MIN_THREADED_WORK:
        part(0, items)
    else:
        run_parts(part, items)


def _patterns(evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of `observed`, and which of them each trial has."""
    trials, bins, _ = evidence.information.shape
    by_trial = evidence.precision.ndim > 2 and len(evidence.precision) > 1
    if evidence.observed is None and not by_trial:
        return np.ones((1, bins), bool), np.zeros(trials, np.int64)
    observed = np.ones((), bool) if evidence.observed is None else evidence.observed.numpy()
    observed = np.broadcast_to(observed, (trials, bins))
    if by_trial:
        return observed.copy(), np.arange(trials)
    numbers: dict[bytes, int] = {}
    pattern = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in observed])
    return np.ascontiguousarray(observed[np.unique(pattern, return_index=True)[1]]), pattern


class _Solver:
    """Holds the filtered covariances, which serve any means. Arrays are padded; tensors are not."""

    def __init__(self, dynamics: Dynamics, evidence: Evidence) -> None:
        _, bins, self.size = evidence.information.shape
        self.width = -(-self.size // LANES) * LANES
        self.work, square = bins * self.width**2, (self.size, self.size)
        self.shared, self.precision_shape = evidence.precision.ndim == 2, evidence.precision.shape
        observed, pattern = _patterns(evidence)
        shape = (1, 1, *square) if self.shared else (*observed.shape, *square)
        # The kernels check no bounds: `expand` and `stack` refuse shapes that disagree.
        self.precision = symmetric(evidence.precision.detach()).expand(shape)
        identity = torch.eye(self.size, dtype=torch.float64)
        squares = dynamics.transition, dynamics.transition.T, dynamics.covariance, dynamics.initial_covariance
        self.pattern, self.observed = torch.from_numpy(pattern), evidence.observed
        self.problem = kernels.Problem._make(
            [
                self.size,
                int(not self.shared),
                *self._pad(torch.stack([*squares, identity, 0 * identity]), 2),
                self._pad(self.precision, 2),
                observed,
                pattern,
                self._new(*observed.shape, self.width),
                np.empty(observed.shape, np.int64),
            ]
        )
        self.log_shrinkage = np.empty(len(observed))
        self._run(kernels.filter_covariances, _STEADY, self.log_shrinkage, by_pattern=True)

    def _new(self, *shape: int) -> np.ndarray:
        return torch.empty(*shape, self.width, dtype=torch.float64).numpy()  # torch aligns to a cache line

    def _pad(self, values: Tensor, axes: int = 1) -> np.ndarray:
        if self.width > self.size:
            values = torch.nn.functional.pad(values, (0, self.width - self.size) * axes)
        return values.detach().contiguous().numpy()

    def crop(self, values: np.ndarray, axes: int = 1) -> Tensor:
        size = self.size
        return torch.from_numpy(values[..., :size] if axes == 1 else values[..., :size, :size])

    def _run(self, kernel: Any, *args: Any, by_pattern: bool = False) -> None:
        def part(start: int, stop: int) -> None:
            kernel(start, stop, self._new(kernels.WORKSPACE_MATRICES, self.width), self.problem, *args)

        # All kernels use threads or none does, so that a thread finds the covariances in its own cache.
        patterns, trials = len(self.problem.observed), len(self.pattern)
        _run_in_parts(
            part, patterns if by_pattern else trials, (_COVARIANCE_COST * patterns + trials) * self.work
        )

    def filter(self, information: Tensor, offsets: Tensor | None) -> Forward:
        padded_information = self._pad(information)
        padded_offsets = (
            np.zeros_like(padded_information)
            if offsets is None
            else self._pad(offsets.expand_as(information))
        )
        series = Forward(padded_information, padded_offsets, *self._new(3, *information.shape[:2]))
        self._run(kernels.filter_means, series)
        return series

    def smooth(self, filtered: Forward) -> tuple[np.ndarray, np.ndarray]:
        """The smoothed means and the costates."""
        means, costates = self._new(2, *filtered.means.shape[:2])
        self._run(kernels.pull_back, Backward(filtered.innovations, costates, means, costates))
        means += filtered.predicted  # in NumPy, since torch's threads would pull it from this core's cache
        return means, costates

    def covariances(self, bins: slice = slice(None)) -> Tensor:
        table, slots = self.problem.table, self.problem.slots[:, bins]
        return self.crop(table[np.arange(len(table))[:, None], slots], 2)

    def smoothed_covariances(self) -> tuple[Tensor, Tensor]:
        patterns, bins = self.problem.slots.shape
        smoothed, lags = self._new(patterns, bins, self.width), self._new(patterns, bins - 1, self.width)
        self._run(kernels.smooth_covariances, smoothed, lags, by_pattern=True)
        return self.crop(smoothed, 2), self.crop(lags, 2)

    def _outer_sums(self, *jobs: tuple[np.ndarray, np.ndarray, int, int]) -> Tensor:
        """[job, state, state]: see `kernels.add_outer_products`."""
        sums: dict[int, np.ndarray] = {}

        def part(start: int, stop: int) -> None:
            sums[start] = np.zeros((len(jobs), self.width, self.width))
            for total, job in zip(sums[start], jobs, strict=True):
                kernels.add_outer_products(start, stop, total, *job)

        _run_in_parts(part, len(self.pattern), len(self.pattern) * self.work)
        return self.crop(np.sum([sums[start] for start in sorted(sums)], axis=0), 2)

    def _precision_gradient(self, d_information: np.ndarray, means: np.ndarray) -> Tensor:
        if self.observed is not None:
            d_information = d_information * self.observed.numpy()[..., None]
        if self.shared:
            return -self._outer_sums((d_information, means, 0, 0))[0]
        outer = -self.crop(d_information)[..., None] * self.crop(means)[..., None, :]
        return outer.sum_to_size(self.precision_shape)

    def filter_gradients(
        self, filtered: Forward, d_means: Tensor, d_table: Tensor | None, d_log_shrinkage: Tensor | None
    ) -> list[Tensor]:
        """In the order of `_arguments`."""
        pulled = Backward(self._pad(d_means), *self._new(3, *d_means.shape[:2]))
        self._run(kernels.pull_back, pulled)
        patterns, square = len(self.log_shrinkage), (self.width, self.width)
        sums = np.zeros((3, patterns, *square))
        d_precision = np.zeros((patterns, self.precision.shape[1], *square))
        self._run(
            kernels.filter_covariances_backward,
            np.argsort(self.problem.pattern, kind="stable"),
            np.concatenate([[0], np.bincount(self.problem.pattern).cumsum()]),
            pulled.totals,
            filtered.innovations,
            self._new(0, 0, self.width) if d_table is None else self._pad(d_table, 2),
            np.zeros(patterns) if d_log_shrinkage is None else d_log_shrinkage.contiguous().numpy(),
            kernels.Gradients(sums[0], sums[1], sums[2], d_precision),
            by_pattern=True,
        )
        d_transition, d_noise, d_initial = self.crop(sums.sum(1), 2)
        return [
            self.crop(pulled.shifts),
            self.crop(pulled.costates),
            d_transition + self._outer_sums((pulled.costates, filtered.means, 1, 1))[0],
            d_noise,
            d_initial,
            self.crop(d_precision, 2).sum_to_size(self.precision_shape)
            + self._precision_gradient(pulled.shifts, filtered.predicted),
        ]

    def smoother_gradients(self, means: np.ndarray, costates: np.ndarray, d_means: Tensor) -> list[Tensor]:
        """The smoothed means solve a symmetric linear system, so their gradient is a second smoothing."""
        adjoint, d_offsets = self.smooth(self.filter(d_means, None))
        jobs = (d_offsets, means, 1, 1), (costates, adjoint, 1, 1), (d_offsets, costates, 1, 0)
        by_means, by_adjoint, d_noise = self._outer_sums(*jobs)
        return [
            self.crop(adjoint),
            self.crop(d_offsets),
            by_means + by_adjoint,
            d_noise,
            self.crop(d_offsets[:, 0].T @ costates[:, 0], 2),
            self._precision_gradient(adjoint, means),
        ]


class _Solve(torch.autograd.Function):
    """Gives the filtered means, the smoothed means, the filtered covariances and the log-shrinkage."""

    @staticmethod
    def forward(
        ctx: Any,
        solver: _Solver,
        smooth: bool,
        with_table: bool,
        information: Tensor,
        offsets: Tensor,
        *_: Tensor,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
        ctx.solver, ctx.filtered = solver, solver.filter(information, offsets)
        ctx.smoothed = solver.smooth(ctx.filtered) if smooth else None
        means = solver.crop(ctx.filtered.means), solver.crop(ctx.smoothed[0]) if ctx.smoothed else None
        ctx.save_for_backward(*means)  # so that autograd notices changes in place
        ctx.set_materialize_grads(False)
        return *means, solver.covariances() if with_table else None, torch.tensor(solver.log_shrinkage)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, d_means: Tensor | None, d_smoothed: Tensor | None, *d_rest: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        means, _ = ctx.saved_tensors
        d_means = torch.zeros_like(means) if d_means is None else d_means
        gradients = ctx.solver.filter_gradients(ctx.filtered, d_means, *d_rest)
        if d_smoothed is not None:
            more = ctx.solver.smoother_gradients(*ctx.smoothed, d_smoothed)
            for total, part in zip(gradients, more, strict=True):
                np.add(total.numpy(), part.numpy(), out=total.numpy())
        return None, None, None, *gradients[:3], *map(symmetric, gradients[3:])


def _arguments(dynamics: Dynamics, evidence: Evidence, offsets: Tensor) -> tuple[Tensor, ...]:
    squares = dynamics.transition, dynamics.covariance, dynamics.initial_covariance, evidence.precision
    return evidence.information, offsets, *squares


def filter_means(dynamics: Dynamics, evidence: Evidence, offsets: Tensor) -> Tensor:
    solver = _Solver(dynamics, evidence)
    return _Solve.apply(solver, False, False, *_arguments(dynamics, evidence, offsets))[0]


@torch.no_grad()
def filter_moments(
    dynamics: Dynamics, evidence: Evidence, offsets: Tensor, bins: slice
) -> tuple[Tensor, Tensor, Tensor]:
    solver = _Solver(dynamics, evidence)
    means = solver.crop(solver.filter(evidence.information, offsets).means)
    return means, solver.covariances(bins), solver.pattern


def both_means(dynamics: Dynamics, evidence: Evidence, offsets: Tensor) -> tuple[Tensor, Tensor]:
    solver = _Solver(dynamics, evidence)
    return _Solve.apply(solver, True, False, *_arguments(dynamics, evidence, offsets))[:2]


def filter(dynamics: Dynamics, evidence: Evidence, offsets: Tensor) -> Filtered:
    solver = _Solver(dynamics, evidence)
    means, _, table, shrinkage = _Solve.apply(solver, False, True, *_arguments(dynamics, evidence, offsets))
    total = system.log_likelihood(dynamics, evidence, offsets, means, shrinkage[solver.pattern])
    return Filtered(means, table, solver.pattern, total)


def smooth(dynamics: Dynamics, evidence: Evidence, offsets: Tensor) -> Smoothed:
    arguments = _arguments(dynamics, evidence, offsets)
    if torch.is_grad_enabled() and any(part.requires_grad for part in arguments):
        return Scan().smooth(dynamics, evidence, offsets)  # the smoothed covariances' kernel has no backward
    solver = _Solver(dynamics, evidence)
    means, smoothed, _, shrinkage = _Solve.apply(solver, True, False, *arguments)
    total = system.log_likelihood(dynamics, evidence, offsets, means, shrinkage[solver.pattern])
    return Smoothed(smoothed, *solver.smoothed_covariances(), solver.pattern, total)
