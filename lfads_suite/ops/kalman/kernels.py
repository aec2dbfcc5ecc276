"""The time loops on the CPU. Each runs patterns or trials `start` to `stop`; `fused` owns the buffers.

Covariances depend on the gaps but not on the data, so they are computed once a pattern of gaps. Once they
have settled, later bins point to the last one computed: bin t's is `table[pattern, slots[pattern, t]]`.
In the comments A, Q and J are the transition, its covariance and the evidence's precision; P is the
filtered covariance, and F = I - P J is what the update keeps of the prediction.
"""

from typing import Any, NamedTuple

from lfads_suite.ops.jit import jit
from lfads_suite.ops.jit.cache import inner
from lfads_suite.ops.kalman.small import LANES, apply, blend, multiply, sweep, symmetrise

WORKSPACE_MATRICES = 6
_STRETCH = 128
_SHORT_RUN = 8  # runs of like bins shorter than this are not watched for a steady state


class Problem(NamedTuple):
    """Float64 NumPy arrays, padded as `small` says."""

    size: int
    varies: int  # 1 if each bin has its own precision, else 0
    transition: Any
    transposed: Any
    noise: Any
    initial: Any
    identity: Any
    zero: Any
    precision: Any  # [pattern, time, state, state], or [1, 1, state, state]
    observed: Any  # [pattern, time]
    pattern: Any  # [trial]
    table: Any  # [pattern, time, state, state]: filtered covariances
    slots: Any  # [pattern, time]


@inner
def _forgotten(memory: Any, covariance: Any, tolerance: float, size: int) -> bool:
    """Whether the squared norm of `memory`, in units of the standard deviations, is under the tolerance."""
    total = 0.0
    for i in range(size):
        for j in range(size):
            total += memory[i, j] ** 2 * covariance[j, j] / covariance[i, i]
    return total < tolerance


@jit(_nrt=False)
def filter_covariances(
    start: int, stop: int, workspace: Any, q: Problem, tolerance: float, log_shrinkage: Any
) -> None:
    """Fills the table, the slots and log_shrinkage [pattern]: the sum of log det(predicted / filtered).

    The steady state is reached when the product of the F A has died away. Unlike a small change in P, that
    also settles P's derivatives, so gradients stay exact.
    """
    n, zero, work, carried, memory = q.size, q.zero, workspace[0], workspace[1], workspace[2]
    for p in range(start, stop):
        slot, run, settled, shrinkage, total = 0, 0, False, 0.0, 0.0
        for t in range(q.observed.shape[1]):
            observed = q.observed[p, t]
            run = run + 1 if not q.varies and t > 0 and observed == q.observed[p, t - 1] else 0
            if not (settled and run > 0):
                covariance, precision = q.table[p, t], q.precision[p * q.varies, t * q.varies]
                if t == 0:
                    blend(covariance, zero, 1.0, q.initial)
                else:
                    multiply(work, zero, 1.0, q.table[p, slot], q.transposed, n)
                    multiply(covariance, q.noise, 1.0, q.transition, work, n)
                symmetrise(covariance, n)
                slot, shrinkage = t, 0.0
                if observed:
                    shrinkage = sweep(covariance, 1.0, work, n)
                    blend(covariance, covariance, -1.0, precision)
                    shrinkage += sweep(covariance, -1.0, work, n)
                settled = run > _SHORT_RUN and _forgotten(memory, covariance, tolerance, n)
                if run >= _SHORT_RUN:
                    multiply(carried, zero, 1.0, q.transition, q.identity if run == _SHORT_RUN else memory, n)
                    multiply(work, zero, 1.0, precision, carried, n)
                    multiply(memory, carried, -1.0 if observed else 0.0, covariance, work, n)
            q.slots[p, t] = slot
            total += shrinkage
        log_shrinkage[p] = total


class Forward(NamedTuple):
    """Series [trial, time, state], as all below are. The last three are written."""

    information: Any
    offsets: Any
    predicted: Any
    innovations: Any  # information - J @ predicted
    means: Any


class Backward(NamedTuple):
    """The recursion backwards in time that the smoother and the filter's gradient have in common.

    Pulled by the loss's gradient in the filtered means, it gives the whole gradient in them (`totals`), the
    information's (`shifts`) and the offsets' (`costates`). Pulled by the innovations, `shifts` are smoothed -
    predicted means and `costates` are Q^-1 @ the smoothed process noise.
    """

    pulls: Any
    totals: Any
    shifts: Any
    costates: Any


@inner
def _filter(q: Problem, p: int, zero: Any, s: Forward, b: Any) -> None:
    """`b` is one trial, or a slice of LANES."""
    for t in range(s.means.shape[1]):
        predicted, innovation = s.predicted[b, t], s.innovations[b, t]
        apply(predicted, s.offsets[b, t], 1.0, s.means[b, t - 1] if t else zero, q.transposed, q.size)
        # Information counts even in gaps, where the smoother's gradient has some.
        precision = q.precision[p * q.varies, t * q.varies] if q.observed[p, t] else q.zero
        apply(innovation, s.information[b, t], -1.0, predicted, precision, q.size)
        apply(s.means[b, t], predicted, 1.0, innovation, q.table[p, q.slots[p, t]], q.size)


@inner
def _pull_back(q: Problem, p: int, zero: Any, s: Backward, b: Any) -> None:
    last = s.pulls.shape[1] - 1
    for t in range(last, -1, -1):
        total, shift = s.totals[b, t], s.shifts[b, t]
        apply(total, s.pulls[b, t], 1.0, s.costates[b, t + 1] if t < last else zero, q.transition, q.size)
        apply(shift, zero, 1.0, total, q.table[p, q.slots[p, t]], q.size)
        precision = q.precision[p * q.varies, t * q.varies] if q.observed[p, t] else q.zero
        apply(s.costates[b, t], total, -1.0, shift, precision, q.size)


@inner
def _in_blocks(recursion: Any, start: int, stop: int, q: Problem, series: Any) -> None:
    """LANES trials in a row that share a pattern run together, and hide each other's latency."""
    while start < stop:
        pattern, end = q.pattern[start], start
        while end < min(stop, start + LANES) and q.pattern[end] == pattern:
            end += 1
        if end == start + LANES:
            recursion(q, pattern, q.zero, series, slice(start, end))
            start = end
        else:
            recursion(q, pattern, q.zero[0], series, start)
            start += 1


@jit(_nrt=False)
def filter_means(start: int, stop: int, _: Any, q: Problem, series: Forward) -> None:
    _in_blocks(_filter, start, stop, q, series)


@jit(_nrt=False)
def pull_back(start: int, stop: int, _: Any, q: Problem, series: Backward) -> None:
    _in_blocks(_pull_back, start, stop, q, series)


@jit(_nrt=False)
def add_outer_products(
    start: int, stop: int, total: Any, left: Any, right: Any, first: int, lag: int
) -> None:
    """Adds left[b, t] outer right[b, t - lag] from bin `first` on, in stretches that stay in the cache."""
    bins = left.shape[1]
    for b in range(start, stop):
        for t in range(first, bins, _STRETCH):
            multiply(total, total, 1.0, left[b, t:].T, right[b, t - lag :], min(_STRETCH, bins - t))


class Gradients(NamedTuple):
    """The covariance recursion's share of each gradient, by pattern. All start as zeros."""

    transition: Any  # [pattern, state, state], as are the next two
    noise: Any
    initial: Any
    precision: Any  # [pattern, time or 1, state, state]


@jit(_nrt=False)
def filter_covariances_backward(
    start: int,
    stop: int,
    workspace: Any,
    q: Problem,
    members: Any,
    bounds: Any,
    totals: Any,
    innovations: Any,
    d_table: Any,
    d_log_shrinkage: Any,
    out: Gradients,
) -> None:
    """The means reach each filtered covariance through total outer innovation, summed over the pattern's
    trials, which are members[bounds[p] : bounds[p + 1]]. `d_table` is empty if nothing used the table."""
    n, zero = q.size, q.zero
    d_filtered, d_predicted, retention, work = workspace[0], workspace[1], workspace[2], workspace[3]
    lefts, rights = workspace[4], workspace[5]
    for p in range(start, stop):
        blend(d_filtered, zero, 0.0, zero)
        weight, held = 0.0, 0
        for t in range(q.observed.shape[1] - 1, -1, -1):
            computed, observed = q.slots[p, t] == t, q.observed[p, t]
            if len(d_table):
                blend(d_filtered, d_filtered, 1.0, d_table[p, t])
            if observed:
                weight += d_log_shrinkage[p]
                for i in range(bounds[p], bounds[p + 1]):
                    for j in range(len(zero)):
                        lefts[held, j] = totals[members[i], t, j]
                        rights[held, j] = innovations[members[i], t, j]
                    held += 1
                    if held == len(zero) or (computed and i == bounds[p + 1] - 1):
                        multiply(d_filtered, d_filtered, 1.0, lefts.T, rights, held)
                        held = 0
            if not computed:
                continue
            if observed:
                covariance, precision = q.table[p, t], q.precision[p * q.varies, t * q.varies]
                d_precision = out.precision[p, t * q.varies]
                multiply(work, zero, 1.0, d_filtered, covariance, n)
                multiply(d_precision, d_precision, -1.0, covariance, work, n)
                multiply(retention, q.identity, -1.0, covariance, precision, n)
                multiply(work, zero, 1.0, d_filtered, retention, n)
                multiply(d_predicted, zero, 1.0, retention.T, work, n)
                if weight != 0:
                    blend(d_precision, d_precision, weight, covariance)
                    multiply(d_predicted, d_predicted, weight, precision, retention, n)
            else:
                blend(d_predicted, zero, 1.0, d_filtered)
            symmetrise(d_predicted, n)
            source = out.noise[p] if t > 0 else out.initial[p]
            blend(source, source, 1.0, d_predicted)
            if t > 0:
                multiply(work, zero, 1.0, d_predicted, q.transition, n)
                multiply(out.transition[p], out.transition[p], 2.0, work, q.table[p, q.slots[p, t - 1]], n)
                multiply(d_filtered, zero, 1.0, q.transposed, work, n)
            weight = 0.0


@jit(_nrt=False)
def smooth_covariances(start: int, stop: int, workspace: Any, q: Problem, smoothed: Any, lags: Any) -> None:
    """The Bryson-Frazier form of the smoother, which inverts nothing. smoothed and lags are as in `Smoothed`.

    `later` is how much the bins from t + 1 on shrink its predicted covariance: smoothed = V - V later V.
    """
    n, zero, bins = q.size, q.zero, q.observed.shape[1]
    later, cross, pulled, work, retention = (
        workspace[0],
        workspace[1],
        workspace[2],
        workspace[3],
        workspace[4],
    )
    behind = workspace[5]
    for p in range(start, stop):
        blend(later, zero, 0.0, zero)
        for t in range(bins - 1, -1, -1):
            covariance, precision = q.table[p, q.slots[p, t]], q.precision[p * q.varies, t * q.varies]
            multiply(cross, zero, 1.0, q.transition, covariance, n)
            multiply(pulled, zero, 1.0, later, cross, n)
            multiply(smoothed[p, t], covariance, -1.0, cross.T, pulled, n)
            symmetrise(smoothed[p, t], n)
            if t < bins - 1:
                multiply(work, cross, -1.0, q.noise, pulled, n)
                multiply(retention, zero, 1.0, q.transposed, pulled, n)
                multiply(lags[p, t], work, -1.0, cross, retention, n)
            multiply(work, zero, 1.0, later, q.transition, n)
            multiply(behind if q.observed[p, t] else later, zero, 1.0, q.transposed, work, n)
            if q.observed[p, t]:
                multiply(retention, q.identity, -1.0, covariance, precision, n)
                multiply(work, precision, 1.0, retention.T, behind, n)
                multiply(later, zero, 1.0, work, retention, n)
            symmetrise(later, n)
