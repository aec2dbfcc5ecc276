"""DFINE's time and memory for one trial as it grows, at the default sizes with 30 channels.

    python benchmarks/dfine_scaling.py [--bins 1000 10000 100000] [--missing 0.3]

Memory is the rise of the peak for the whole process, so the sizes must increase.
"""

import argparse
import resource
import sys
import time

import numpy as np

import lfads_suite as ls
from lfads_suite.training.averaging import WeightAverage
from lfads_suite.training.step import GradientStep
from lfads_suite.workflows import fitting
from lfads_suite.workflows.api import train_config


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def fastest_ms(function, repeats=2):
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - started)
    return 1e3 * min(seconds)


def measure(bins, missing):
    rng = np.random.default_rng(0)
    neural = rng.standard_normal((2, bins, 30), np.float32)
    neural[rng.random((2, bins)) < missing] = np.nan
    config = train_config("dfine", trainer="cpu", logger="none")
    data = fitting.make_data(config, [ls.Recording(neural, bin_s=0.02)])
    model = fitting.make_model(config, data)
    average = WeightAverage(list(model.parameters()))
    step = GradientStep(model, model.configure_optimizers(), model.settings.learning_rate, average)
    model.training_state.step, batch = 1, data.store.batch(data.train_trials)
    return fastest_ms(lambda: step.run(batch)), fastest_ms(lambda: model.infer(neural[:1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--bins", type=int, nargs="+", default=[1000, 10_000, 100_000])
    parser.add_argument("--missing", type=float, default=0.0, help="share of bins")
    args = parser.parse_args()
    measure(20, args.missing)  # loads the kernels
    baseline = peak_mb()
    for bins in args.bins:
        step, smoothing = measure(bins, args.missing)
        print(
            f"{bins} bins: training step {step:.0f} ms, smoothing with covariances {smoothing:.0f} ms, "
            f"peak memory +{peak_mb() - baseline:.0f} MB"
        )


if __name__ == "__main__":
    main()
