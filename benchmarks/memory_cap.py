"""Peak memory of `lfads-suite train` on a recording ten times `data.memory_gb`.

The recording's size is taken as float32. The temporary directory needs about 13 times the cap in free space.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

BLOCK_BINS, TRIAL_BINS = 5000, 50


def write_recording(path: Path, n_bins: int, n_channels: int, continuous: bool) -> None:
    """One block of counts driven by an oscillation, repeated."""
    rng = np.random.default_rng(0)
    phase = np.arange(BLOCK_BINS)[:, None] / 8 + rng.uniform(0, 2 * np.pi, n_channels)
    block = rng.poisson(0.1 * np.exp(np.sin(phase))).astype(np.uint8)
    with h5py.File(path, "w") as file:
        file["bin_s"] = 0.02
        for name, values in {"neural": block, "behavior": np.sin(phase[:, :2])}.items():
            rows = values if continuous else values.reshape(-1, TRIAL_BINS, values.shape[1])
            dataset = file.create_dataset(
                name, (n_bins // BLOCK_BINS * len(rows), *rows.shape[1:]), rows.dtype
            )
            for start in range(0, len(dataset), len(rows)):
                dataset[start : start + len(rows)] = rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap-gb", type=float, default=1.0)
    parser.add_argument("--times", type=float, default=10.0, help="the recording's size over the cap")
    parser.add_argument("--channels", type=int, default=1000)
    parser.add_argument("--continuous", action="store_true", help="instead of trials of 50 bins")
    parser.add_argument("--scratch", type=Path)
    parser.add_argument("overrides", nargs="*", help="further settings for `train`")
    options = parser.parse_args()

    n_bins = BLOCK_BINS * round(options.times * options.cap_gb * 1e9 / 4 / options.channels / BLOCK_BINS)
    with tempfile.TemporaryDirectory(dir=options.scratch) as directory:
        write_recording(Path(directory) / "long.h5", n_bins, options.channels, options.continuous)
        settings = ["data=file", f"data.path={directory}/long.h5", f"data.memory_gb={options.cap_gb}"]
        settings += [f"run_dir={directory}/run", "trainer.max_epochs=1", "logger=none", *options.overrides]
        subprocess.run([sys.executable, "-m", "lfads_suite", "train", *settings], check=True)
    peak_gb = (
        resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        * (1 if sys.platform == "darwin" else 1024)
        / 1e9
    )
    print(f"recording: {n_bins:,} bins x {options.channels} channels, {options.times * options.cap_gb:g} GB")
    print(f"peak resident memory, imports included: {peak_gb:.2f} GB against a cap of {options.cap_gb:g} GB")


if __name__ == "__main__":
    main()
