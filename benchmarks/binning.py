"""Binning an hour of 500 units, beside pynapple's `count`. docs/data.md has the result."""

import argparse
import time
from collections.abc import Callable

import numpy as np
import pynapple as nap

from lfads_suite.data.readers import read

CLOCK_HZ = 30_000


def seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, default=500)
    parser.add_argument("--duration-s", type=int, default=3600)
    parser.add_argument("--rate-hz", type=float, default=10.0)
    parser.add_argument("--bin-ms", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    rng, bin_s = np.random.default_rng(0), options.bin_ms / 1000
    sizes = rng.poisson(rng.gamma(2, options.rate_hz / 2, options.units) * options.duration_s)
    ticks = [np.sort(rng.integers(0, options.duration_s * CLOCK_HZ, size)) for size in sizes]
    support = nap.IntervalSet(0, options.duration_s)
    trains = {unit: nap.Ts(own / CLOCK_HZ, time_support=support) for unit, own in enumerate(ticks)}
    group = nap.TsGroup(trains, time_support=support, bypass_check=True)

    # Both start from the same TsGroup. The first calls compile, and are checked against integer arithmetic.
    methods = {
        "lfads_suite.read": lambda: read(group, bin_s=bin_s).neural,
        "pynapple count": lambda: group.count(bin_s).values,
        "pynapple count, float32": lambda: group.count(bin_s, dtype=np.float32).values,
    }
    for name, method in methods.items():
        counts, moved = method(), 0
        for unit in range(0, options.units, 25):
            exact = np.bincount(ticks[unit] // (options.bin_ms * CLOCK_HZ // 1000), minlength=len(counts))
            moved += np.count_nonzero(counts[:, unit] != exact)
        print(f"{name}: {counts.shape}, {moved} wrong bins in every 25th unit")
        del counts

    runs = np.array([[seconds(method) for method in methods.values()] for _ in range(options.repeats)])
    print(f"{sizes.sum():,} spikes; median of {options.repeats} interleaved runs")
    for name, median in zip(methods, np.median(runs, axis=0), strict=True):
        print(f"{name:<26}{median:.3f} s  {median / np.median(runs[:, 0]):.1f}x")


if __name__ == "__main__":
    main()
