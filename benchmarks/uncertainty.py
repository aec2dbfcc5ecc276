"""The coverage of the 90% intervals of behaviour, on data that no model was fitted or calibrated on.

    python benchmarks/uncertainty.py RECORDING... [--models kalman lds lfads] [--seed 0] [--set max_epochs=20]

A RECORDING is a file, or the name of a simulation. The test data is the last fifth of a continuous recording,
or a random quarter of the trials. The baseline is a constant interval of 1.645 times the validation RMS error.
"""

import argparse
import logging
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml

import lfads_suite as ls
from lfads_suite.config import compose
from lfads_suite.inference.calibration import NORMAL_QUANTILE, calibrate_on_validation
from lfads_suite.workflows import fitting
from lfads_suite.workflows.api import train_config
from lfads_suite.workflows.loading import load_data


def split_recording(name: str, seed: int) -> tuple[ls.Recording, ls.Recording]:
    recording = (
        ls.read(name) if Path(name).exists() else load_data(compose("train", [f"data={name}"])["data"])[0]
    )
    if recording.continuous:
        cut = recording.n_bins * 4 // 5
        parts = (
            ls.Recording(recording.neural[bins], recording.bin_s, recording.behavior[bins])
            for bins in np.s_[:cut, cut:]
        )
        return tuple(parts)
    is_test = np.random.default_rng(seed).permutation(recording.n_trials) < recording.n_trials // 4
    return replace(recording, split=None).select(~is_test), recording.select(is_test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="+")
    parser.add_argument("--models", nargs="+", default=["kalman", "lds", "dfine", "lfads"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", nargs="*", default=[], help="settings of every model, as name=value")
    arguments = parser.parse_args()
    settings = {name: yaml.safe_load(value) for name, value in (each.split("=") for each in arguments.set)}
    logging.getLogger("lfads_suite").setLevel(logging.ERROR)
    for recording_name in arguments.recordings:
        train, test = split_recording(recording_name, arguments.seed)
        halved = np.where(np.arange(test.n_channels) % 2, test.neural, np.nan)
        for name in arguments.models:
            config = train_config(name, trainer="cpu", logger="none", seed=arguments.seed, **settings)
            data = fitting.make_data(config, [train])
            model, start_s = fitting.make_model(config, data), time.process_time()
            fitting.fit_model(config, model, data)
            model.finalize_model(data)
            fitted_s = time.process_time()
            calibrate_on_validation(model, data.store, data.recordings)
            line = f"{Path(recording_name).stem} {name}: fit {fitted_s - start_s:.1f} s, "
            line += f"calibration {time.process_time() - fitted_s:.1f} s"
            valid = data.store.recordings[0].select(data.store.split == "valid")
            for mode in sorted(set(model.modes) - {"predict"}):
                rms = np.sqrt(np.nanmean((model.infer(valid, mode).behavior - valid.behavior) ** 2, (0, 1)))
                whole, half = (
                    model.infer(each, mode, uncertainty=True) for each in (test, replace(test, neural=halved))
                )
                own, constant, own_half, constant_half = (
                    np.mean(np.abs(output.behavior - test.behavior) <= NORMAL_QUANTILE * std)
                    for output in (whole, half)
                    for std in (output.behavior_std, rms)
                )
                line += f"; {mode} {own:.3f} (constant {constant:.3f}), "
                line += f"half the channels {own_half:.3f} ({constant_half:.3f})"
                if test.true_rates is not None:
                    is_covered = np.abs(whole.rates - test.true_rates) <= NORMAL_QUANTILE * whole.rates_std
                    line += f", rates {is_covered.mean():.3f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
