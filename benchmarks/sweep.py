"""A sweep against the default settings, for one model and for an ensemble, on trials that neither has seen.

python benchmarks/sweep.py RECORDINGS/bci_day0.h5 runs/benchmark [--seed 0] [--trials 24] [--cores 2]

The file's training trials are divided at random into `--train-count` trials to fit and the rest to score. Trials
that the file labels `valid` or `test` are not used. If the file holds out no channel, a quarter are held out. Each
difference has a 95% interval from resampling the scored trials in pairs, which leaves out the variation over seeds.
Running the command again resumes its runs.
"""

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import xlogy

import lfads_suite as ls
from lfads_suite.data.splits import hold_out_channels

RESAMPLE_COUNT = 2000


def split_recording(recording, train_count, seed):
    """Return the trials to fit and the trials to score, both from the training trials of `recording`."""
    if not recording.heldout.any():
        recording = hold_out_channels(recording, 0.25, seed)
    trials = np.arange(recording.n_trials)
    trials = np.random.default_rng(seed).permutation(
        trials if recording.split is None else trials[recording.split == "train"]
    )
    return [replace(recording.select(np.sort(part)), split=None) for part in np.split(trials, [train_count])]


def compute_trial_sums(model, test):
    """Return [2, trial]: the held-out channels' gain in bits over their mean rates, and their spike count."""
    bins = slice(test.n_bins - test.forward_bins)
    counts, rates = (array[:, bins][..., test.heldout] for array in (test.neural, model.infer(test).rates))
    mean = np.nanmean(counts, (0, 1))
    gain = xlogy(counts, rates) - rates - xlogy(counts, mean) + mean
    return np.stack([np.nansum(gain, (1, 2)) / np.log(2), np.nansum(counts, (1, 2))])


def get_cpu_minutes():
    return sum(os.times()[:4]) / 60


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recording", type=Path, help="a file of spike counts in trials")
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--bin-s", type=float, help="if the file does not state it")
    parser.add_argument("--train-count", type=int, default=75)
    parser.add_argument("--trials", type=int, default=24, help="of the sweep")
    parser.add_argument("--members", type=int, default=8)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    train, test = split_recording(ls.read(args.recording, bin_s=args.bin_s), args.train_count, args.seed)
    train = replace(train, behavior=None)  # no decoder is scored
    shared = {"seed": args.seed, "trainer": "cpu", "logger": "none"}
    ensemble = {"ensemble_size": args.members, "concurrent_members": args.cores}
    sweep = {"trials": args.trials, "ensemble": args.members, "cores": args.cores}
    models = {}
    for name, fit, model, settings in (
        ("smoothing", ls.fit, "smoothing", {}),
        ("defaults", ls.fit, "lfads", {}),
        ("defaults-ensemble", ls.fit, "lfads", ensemble),
        ("sweep", ls.run_sweep, "lfads", sweep),
    ):
        directory, start = args.run_dir / name, get_cpu_minutes()
        models[name] = fit(model, train, run_dir=directory, resume=directory.exists(), **shared, **settings)
        print(f"{name}: {get_cpu_minutes() - start:.1f} CPU-minutes", flush=True)
    models["sweep-ensemble"] = ls.load(args.run_dir / "sweep" / "ensemble.ckpt")
    summary = json.loads((args.run_dir / "sweep" / "summary.json").read_text(encoding="utf-8"))
    print(f"The sweep chose trial {summary['best_trial']}: {summary['best_values']}")

    sums = {name: compute_trial_sums(model, test) for name, model in models.items()}
    print(f"co-bps on {test.n_trials} trials, after fitting {train.n_trials}:")
    for name, (bits, spikes) in sums.items():
        print(f"  {name:<18} {bits.sum() / spikes.sum():.4f}")
    resamples = np.random.default_rng(0).integers(test.n_trials, size=(RESAMPLE_COUNT, test.n_trials))
    for suffix in ("", "-ensemble"):
        (bits, spikes), (default_bits, _) = sums[f"sweep{suffix}"], sums[f"defaults{suffix}"]
        gain = bits - default_bits
        low, high = np.quantile(gain[resamples].sum(1) / spikes[resamples].sum(1), [0.025, 0.975])
        print(
            f"sweep{suffix} - defaults{suffix}: {gain.sum() / spikes.sum():+.4f} ({low:+.4f} to {high:+.4f})"
        )


if __name__ == "__main__":
    main()
