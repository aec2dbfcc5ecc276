"""Numba kernels that make one pass over the entries where torch would make several."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lfads_suite.ops.jit.simd import LANES, exp, load, store
from lfads_suite.ops.jit.threads import Kernel


class PoissonJob(NamedTuple):
    """Every tensor is flat."""

    signal: Any
    values: Any
    log_kernel: Any  # out
    slopes: Any  # out, or None


@Kernel
def _run_poisson(part: int, first: int, stop: int, jobs: Sequence[PoissonJob]) -> None:
    job = jobs[0]
    for j in range(first, stop, LANES):
        signal, values = load(job.signal, 0, j, stop), load(job.values, 0, j, stop)
        rates = exp(signal)
        store(job.log_kernel, 0, j, stop, values * signal - rates)
        if job.slopes.address:
            store(job.slopes, 0, j, stop, values - rates)


def compute_poisson_terms(signal: Tensor, values: Tensor, with_slopes: bool) -> tuple[Tensor, Tensor | None]:
    """Return values * signal - exp(signal) and its derivative, for float32 CPU tensors of one shape."""
    signal, values = signal.contiguous(), values.contiguous()
    job = PoissonJob(
        signal, values, torch.empty_like(signal), torch.empty_like(signal) if with_slopes else None
    )
    _run_poisson(signal.numel(), torch.get_num_threads(), signal.numel(), job)
    return job.log_kernel, job.slopes
