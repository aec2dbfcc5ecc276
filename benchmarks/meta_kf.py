"""Meta-KF against the Kalman decoder, both trained on one session and calibrated on a few trials of another.

    python benchmarks/meta_kf.py RECORDINGS [bci] [two_sessions] [--learner transformer]

Each calibration set is a random draw that both models share, and is scored on all the other trials.
"""

import argparse
import logging
import time
from pathlib import Path

import numpy as np

import lfads_suite as ls
from lfads_suite.metrics import r_squared
from lfads_suite.workflows import fitting
from lfads_suite.workflows.api import train_config

SIZES = (4, 8, 16)
MODES = ("filter", "smooth")


def sessions(directory: Path, name: str) -> tuple[ls.Recording, ls.Recording]:
    if name == "bci":
        return ls.read(directory / "bci_day0.h5"), ls.read(directory / "bci_dayk_severe.h5")
    # The trials were resampled to 14 steps, so this bin width is nominal.
    settings = {"bin_s": 0.05, "fields": {"behavior": "vel"}}
    first, second = (ls.read(directory / name / file, **settings) for file in ("source.npz", "target.npz"))
    return first, second


def train(name: str, recording: ls.Recording, **settings):
    config = train_config(name, trainer="cpu", **settings)
    data = fitting.make_data(config, [recording])
    model = fitting.make_model(config, data)
    fitting.fit_model(config, model, data)
    model.finalize_model(data)
    return model


def calibrated_scores(model, later: ls.Recording, size: int, draws: int) -> tuple[np.ndarray, float]:
    """R² [draw, mode], NaN where the set was refused, and the median time of a calibration."""
    scores, seconds = np.full((draws, len(MODES)), np.nan), []
    for draw in range(draws):
        support, query = np.split(np.random.default_rng([size, draw]).permutation(later.n_trials), [size])
        started = time.perf_counter()
        try:
            calibrated = model.calibrate(later.neural[support], later.behavior[support])
        except ls.UserError:
            continue
        seconds.append(time.perf_counter() - started)
        decoded = (calibrated.infer(later.neural[query], mode=mode).behavior for mode in MODES)
        scores[draw] = [r_squared(behavior, later.behavior[query]) for behavior in decoded]
    return scores, float(np.median(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("names", nargs="*", default=["bci", "two_sessions"])
    parser.add_argument("--learner", default="lstm")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("lfads_suite").setLevel(logging.ERROR)
    for name in arguments.names:
        first, later = sessions(arguments.recordings, name)
        plain = train("kalman", first, seed=arguments.seed)
        started = time.perf_counter()
        meta = train("meta_kf", first, learner=arguments.learner, seed=arguments.seed)
        training_s = time.perf_counter() - started
        print(
            f"{name}: meta_kf ({arguments.learner}) took {meta.training_state.step} steps and {training_s:.1f} s"
        )
        for size in SIZES:
            base, _ = calibrated_scores(plain, later, size, arguments.draws)
            own, seconds = calibrated_scores(meta, later, size, arguments.draws)
            print(
                f"{size:3d} trials: calibration {1e3 * seconds:.1f} ms ({training_s / seconds:.0f}x faster), "
                f"{np.isnan(own[:, 0]).sum()} sets refused"
            )
            for mode, theirs, ours in zip(MODES, base.T, own.T, strict=True):
                gain = ours - theirs
                print(
                    f"    {mode}: kalman {np.nanmean(theirs):.3f}, meta_kf {np.nanmean(ours):.3f}, gain "
                    f"{np.nanmean(gain):.3f} (least {np.nanmin(gain):.3f}; the target is 0.05)"
                )


if __name__ == "__main__":
    main()
