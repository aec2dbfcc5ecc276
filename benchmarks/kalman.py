"""What the Kalman decoder's state and the clipping of outliers gain, as causal R².

    python benchmarks/kalman.py RECORDING...
    python benchmarks/kalman.py RECORDING --later RECORDING...

The first form compares the default state with the behaviour alone, on the test data of `uncertainty.py`.
The second calibrates on the last minute before the test data of each later continuous recording.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
from meta_kf import train
from uncertainty import split_recording

import lfads_suite as ls
from lfads_suite.metrics import r_squared

PLAIN_STATE = {"lead_s": 0, "derivatives": 0, "integral_s": 0}


def score_model(model, test: ls.Recording) -> float:
    return r_squared(model.infer(test, mode="filter").behavior, test.behavior)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="+")
    parser.add_argument("--later", nargs="*", default=[])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("lfads_suite").setLevel(logging.ERROR)
    for name in arguments.recordings:
        first, test = split_recording(name, arguments.seed)
        plain, default = (train("kalman", first, seed=arguments.seed, **each) for each in (PLAIN_STATE, {}))
        if not arguments.later:
            scores = f"{score_model(plain, test):.3f} -> {score_model(default, test):.3f}"
            print(f"{Path(name).stem}: {scores} with {default.get_state_design()}", flush=True)
            continue
        meta = train("meta_kf", first, seed=arguments.seed)
        days = [split_recording(each, arguments.seed) for each in arguments.later]
        for label, model in (("kalman, plain state", plain), ("kalman", default), ("meta_kf", meta)):
            scores = np.zeros((2, len(days)))
            for index, (earlier, test) in enumerate(days):
                minute = slice(-round(60 / earlier.bin_s), None)
                calibrated = model.calibrate(earlier.neural[minute], earlier.behavior[minute])
                scores[1, index] = score_model(calibrated, test)
                calibrated.value_bounds[:, 0], calibrated.value_bounds[:, 1] = -np.inf, np.inf
                scores[0, index] = score_model(calibrated, test)
            for row, clipping in zip(scores, ("unclipped", "clipped"), strict=True):
                print(
                    f"{label}, {clipping}: mean {row.mean():.3f}, least {row.min():.3f}, {row.round(2)}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
