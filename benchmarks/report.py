"""CPU seconds to draw a training report, with and without conditions. PYTHONPATH selects the version to time.

python benchmarks/report.py
"""

import tempfile
import time
from dataclasses import replace
from unittest.mock import patch

import lfads_suite as ls
from lfads_suite.data.simulators.lorenz import simulate_lorenz
from lfads_suite.workflows import artifacts

REPEATS = 5


def time_report(recording):
    write, durations_s = artifacts.write_training_report, []

    def write_repeatedly(*arguments):
        for _ in range(REPEATS):
            start = time.process_time()
            write(*arguments)
            durations_s.append(time.process_time() - start)

    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(artifacts, "write_training_report", write_repeatedly),
    ):
        ls.fit(
            "lfads",
            recording,
            run_dir=directory,
            logger="none",
            max_epochs=3,
            posterior_samples=0,
            decoder="linear",
        )
    return min(durations_s)


if __name__ == "__main__":
    recording = simulate_lorenz(n_trials=160, n_bins=50, n_conditions=8)
    durations_s = time_report(recording), time_report(replace(recording, condition=None))
    print("report: {:.2f} s with conditions, {:.2f} s without".format(*durations_s))
