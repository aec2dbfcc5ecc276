"""What the Numba kernels share: a disk cache, torch's threads, vectors and a matrix product."""

from lfads_suite.ops.jit.cache import jit
from lfads_suite.ops.jit.threads import run_parts

__all__ = ["jit", "run_parts"]
