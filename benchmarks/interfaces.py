"""Time and peak memory of each command and Python call, on a small input and at ten times its trials, bins or channels.

python benchmarks/interfaces.py [--models none lfads fa] [--sizes trials bins channels] [--calls REGEX] [--cpu-time]

Linux only. Libraries and kernels are loaded first; a last column times each command as a new process instead.
"""

import argparse
import contextlib
import ctypes
import gc
import io
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from scaling import megabytes

import lfads_suite as ls
from lfads_suite import cli
from lfads_suite.config import compose, options
from lfads_suite.data.simulators.calcium import simulate_calcium
from lfads_suite.data.simulators.lorenz import simulate_lorenz
from lfads_suite.data.writers import write_recording
from lfads_suite.models.decoding.base import BehaviorFilter

SMALL_SHAPE = {"trials": 80, "bins": 35, "channels": 70}
BIN_S, FEATURE_COUNT, CNN_STEPS, STREAMED_BINS, SWEEP_TRIALS = 0.02, 4, 50, 1000, 2
output_numbers = count()  # commands do not overwrite their outputs


def write_inputs(trial_count, bin_count, channel_count):
    recording = simulate_lorenz(trial_count, bin_count, channel_count, n_conditions=5, bin_s=BIN_S, seed=11)
    split = np.random.default_rng(0).permutation(np.resize(["train"] * 3 + ["valid", "test"], trial_count))
    write_recording("data.h5", replace(recording, split=split, heldout=np.arange(channel_count) % 4 == 3))
    write_recording("calcium.h5", simulate_calcium(trial_count * bin_count, channel_count, FEATURE_COUNT))


def make_command(name, settings):
    """Return a label and a call. The call takes the function that runs a list of arguments."""

    def run_command(run=cli.main):
        run(f"{name} {settings}".replace("{}", str(next(output_numbers))).split())

    return f"lfads-suite {name}", run_command


def iterate_data_calls():
    yield make_command("inspect", "data.path=data.h5 output={}.html")
    yield make_command("encode", f"data.path=calcium.h5 seeds=1 ablation=false cnn_steps={CNN_STEPS}")
    yield "ls.read", lambda: ls.read("data.h5")
    yield "ls.encode", partial(ls.encode, ls.read("calcium.h5"), seeds=1, ablation=False, cnn_steps=CNN_STEPS)
    recording = ls.read("data.h5")
    rates, labels = recording.neural, recording.condition
    for function, arguments in {
        ls.analysis.jpca: [labels],
        ls.analysis.discriminability: [labels],
        ls.analysis.targeted_dimensionality_reduction: [{"label": labels, "trial": recording.trial_id}],
        ls.analysis.bump_drift: [labels * 0.4 * np.pi, labels * 0.4 * np.pi + np.sin(recording.trial_id)],
    }.items():
        yield f"ls.analysis.{function.__name__}", partial(function, rates, BIN_S, *arguments)


def iterate_model_calls(name, epoch_count):
    recording, source = ls.read("data.h5"), {}
    settings = {"max_epochs": epoch_count, "patience": None, "trainer": "cpu", "logger": "none"}
    if compose("train", [f"model={name}"])["model"].get("source"):
        source = {"source": ls.fit("lfads", recording, **settings).run_dir / "best.ckpt"}
    fitted = []
    yield "ls.fit", lambda: fitted.append(ls.fit(name, recording, **settings | source))
    model = fitted[0] if fitted else ls.fit(name, recording, **settings | source)
    checkpoint, mode = model.run_dir / "best.ckpt", model.modes[0]
    yield "ls.load", lambda: ls.load(checkpoint)
    yield "ls.build_modules", lambda: ls.build_modules(name, recording, **source)
    yield "ls.evaluate_model", lambda: ls.evaluate_model(model, recording, mode=mode)
    yield "ls.compare_models", lambda: ls.compare_models([model], recording, trainer="cpu")
    yield "ls.run_sweep", lambda: ls.run_sweep(name, recording, trials=SWEEP_TRIALS, **settings | source)
    for each_mode in model.modes:
        yield f"model.infer(mode={each_mode!r})", partial(model.infer, recording, each_mode)
    yield "model.infer(uncertainty=True)", lambda: model.infer(recording, mode, uncertainty=True)
    yield "model.calibrate_uncertainty", lambda: model.calibrate_uncertainty(recording)
    yield "model.save_checkpoint", lambda: model.save_checkpoint(f"{next(output_numbers)}.ckpt")
    if "filter" in model.modes:
        yield (
            "model.stream",
            lambda: list(map(model.stream().step, np.concatenate(recording.neural)[:STREAMED_BINS])),
        )
    if not isinstance(model, BehaviorFilter):
        yield "model.refit_decoder", lambda: model.refit_decoder(recording)

    output = model.infer(recording, mode)
    yield "output.to_xarray", output.to_xarray
    yield "output.to_pynapple", output.to_pynapple
    if name == "lfads":
        yield "ls.analysis.generator_fixed_points", lambda: ls.analysis.generator_fixed_points(model, output)
        for function in (getattr(ls.figures, each) for each in ls.figures.__all__):
            yield (
                f"ls.figures.{function.__name__}",
                lambda f=function: f(recording, output).savefig("figure.pdf"),
            )

    training = f"data.path=data.h5 trainer=cpu trainer.max_epochs={epoch_count} patience=null"
    fitting = " ".join(
        [training, f"model={name} logger=none", *(f"model.source={path}" for path in source.values())]
    )
    applying = f"checkpoint={checkpoint} data.path=data.h5 device=cpu"
    yield make_command("train", fitting)
    yield make_command("sweep", f"{fitting} sweep.trials={SWEEP_TRIALS}")
    yield make_command("infer", f"{applying} mode={mode} output={{}}.h5")
    yield make_command("evaluate", f"{applying} mode={mode}")
    yield make_command("compare", f"models=[{checkpoint}] {training}")
    yield make_command("export dataset=mc_maze", f"{applying} output={{}}.h5")
    if name == "lfads":
        yield make_command("evaluate stability=true", applying)
    elif name != "nomad" and "filter" in model.modes:
        yield "model.to_onnx", lambda: model.to_onnx("decoder.onnx")
        yield make_command("export", f"checkpoint={checkpoint} output={{}}.onnx")
    if isinstance(model, BehaviorFilter):
        yield make_command("calibrate", f"{applying} output={{}}.ckpt")


def get_cpu_time():
    """Return the CPU seconds of this process and of its children that have ended."""
    return time.process_time() + os.times().children_user + os.times().children_system


def measure_call(call, clock):
    """Return the seconds, and the peak in MB beyond what the process held before."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse an earlier one's memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start_mb, start_s = megabytes("VmRSS"), clock()
    call()
    return clock() - start_s, max(0.0, megabytes("VmHWM") - start_mb)


def run_process(arguments):
    subprocess.run([sys.executable, "-m", "lfads_suite", *arguments], check=True, capture_output=True)


def measure_model(name, args):
    """Return the table's cells, by call and column."""
    cells, clock = defaultdict(dict), get_cpu_time if args.cpu_time else time.perf_counter
    for size in ["warm-up", "small", *args.sizes]:
        with (
            tempfile.TemporaryDirectory() as directory,
            contextlib.chdir(directory),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            shape = [length * (10 if axis == size else 1) for axis, length in SMALL_SHAPE.items()]
            write_inputs(*((70, 14, 20) if size == "warm-up" else shape))
            for label, call in (
                iterate_data_calls() if name == "none" else iterate_model_calls(name, args.epochs)
            ):
                if not re.search(args.calls, label) or (size == "warm-up" and "sweep" in label):
                    continue
                seconds, peak_mb = measure_call(call, clock)
                cells[label][size] = f"{seconds:.2f} s, {peak_mb:.0f} MB"
                print(name, size, label, cells[label][size], file=sys.__stderr__)
                if size == "small" and args.processes and label.startswith("lfads-suite"):
                    cells[label]["process"] = f"{measure_call(partial(call, run_process), clock)[0]:.1f} s"
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=["none", *options("model")], default=["none", "lfads"],
                        help="none: the calls without a model")  # fmt: skip
    parser.add_argument(
        "--sizes", nargs="*", choices=SMALL_SHAPE, default=["trials"], help="the axes to enlarge"
    )
    parser.add_argument("--calls", default="", help="a regular expression that selects calls")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="process time, not wall time")
    parser.add_argument("--no-processes", dest="processes", action="store_false")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print(
        f"Small is {SMALL_SHAPE}. Models have their default sizes and train for {args.epochs} epochs, a sweep has "
        f"{SWEEP_TRIALS} trials, a stream has {STREAMED_BINS} bins, and a comparison scores the trained model. "
        "Memory is the peak beyond what the process already held, without a sweep's workers."
    )
    columns = (
        {"small": "Small"}
        | {size: f"10 × {size}" for size in args.sizes}
        | {"process": "Small, as a process"}
    )
    for name in args.models:
        print(f"\n| {name} |", " | ".join(columns.values()), "|\n|---|" + "---|" * len(columns))
        for label, cells in measure_model(name, args).items():
            print(f"| `{label}` |", " | ".join(cells.get(column, "") for column in columns), "|", flush=True)


if __name__ == "__main__":
    main()
