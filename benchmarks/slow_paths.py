"""Time and peak memory of the slowest paths other than a training step. Linux only.

    python benchmarks/slow_paths.py finish RECORDING     what follows LFADS's last epoch
    python benchmarks/slow_paths.py channels [MODEL ...] a classical fit at 1,000 and at 4,000 channels
    python benchmarks/slow_paths.py filter               LFADS's `infer` and `evaluate` in filter mode

Each figure is from a command in a new process, without the imports. With `--before DIRECTORY`, the version of the
package in that directory is timed beside this one. Memory is the rise in the peak.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
from scaling import megabytes

BIN_S = 0.02


def write_recording(path, shape, with_behavior=False):
    """Write Poisson counts [..., time, channel] from 8 slow oscillations."""
    rng, bin_count = np.random.default_rng(0), int(np.prod(shape[:-1]))
    latents = np.sin(np.arange(bin_count)[:, None] / rng.uniform(4, 30, 8)).astype(np.float32)
    loading = rng.normal(0, 0.25, (8, shape[-1])).astype(np.float32)
    with h5py.File(path, "w") as file:
        file["neural"] = rng.poisson(0.3 * np.exp(latents @ loading)).astype(np.uint8).reshape(shape)
        file["bin_s"] = BIN_S
        if with_behavior:
            file["behavior"] = latents[:, :2].reshape(*shape[:-1], 2)


def run_commands(source, warmups, commands, is_cpu_time):
    """Run `warmups`, then return the seconds, the seconds after training and the megabytes of each of `commands`."""
    sys.path.insert(0, str(source))
    from lfads_suite import cli
    from lfads_suite.__main__ import _import_workflow
    from lfads_suite.training.module import TrainingModule

    clock, marks, results = time.process_time if is_cpu_time else time.perf_counter, [], []
    TrainingModule.on_train_end = lambda _: marks.append(clock())
    for command in [*warmups, *commands]:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        start_mb, marks[:] = megabytes("VmRSS"), [clock()]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
            try:
                cli.main(command, prepare=_import_workflow)
            except SystemExit:
                raise RuntimeError(errors.getvalue()) from None
        results.append((clock() - marks[0], clock() - marks[-1], megabytes("VmHWM") - start_mb))
    return results[len(warmups) :]


def measure(args, source, warmups, commands):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(run_commands, (source, warmups, commands, args.cpu_time))


def make_train_command(path, epoch_count, *settings):
    common = ["trainer=cpu", "logger=none", f"run_dir={tempfile.mkdtemp(dir='.')}"]
    return ["train", *common, f"data.path={path}", f"trainer.max_epochs={epoch_count}", *settings]


def time_finish(args, name, source):
    write_recording("tiny.h5", (8, 10, 8), with_behavior=True)
    command = make_train_command(args.recording, args.epochs)
    ((total_s, finish_s, _),) = measure(args, source, [make_train_command("tiny.h5", 1)], [command])
    print(
        f"{name:<7} {args.epochs} epochs {total_s - finish_s:.1f} s  after training {finish_s:.1f} s",
        flush=True,
    )


def time_channels(args, name, source):
    write_recording("tiny.h5", (8, 10, 8))
    for model in args.models:
        results = []
        for channel_count in args.counts:
            write_recording("data.h5", (args.trials, 45, channel_count))
            warmup, command = (
                make_train_command(path, 3, f"model={model}") for path in ("tiny.h5", "data.h5")
            )
            ((seconds, _, peak_mb),) = measure(args, source, [warmup], [command])
            scores = json.loads(Path(command[3].partition("=")[2], "summary.json").read_text())
            results.append((seconds, peak_mb))
            cells = f"{seconds:6.1f} s {peak_mb:5.0f} MB  score {scores['best_score']:.5f}"
            print(f"{name:<7} {model:<5} {channel_count:>5} channels {cells}", flush=True)
        time_ratio, memory_ratio = np.divide(results[-1], results[0])
        print(f"{name:<7} {model:<5} growth: time {time_ratio:.1f}, memory {memory_ratio:.1f}", flush=True)


def time_filter(args, name, source):
    for minutes in (0.5, *args.minutes):
        write_recording(f"{minutes}.h5", (round(minutes * 60 / BIN_S), 96), with_behavior=True)
    for encoder in args.encoders:
        train = make_train_command(
            "0.5.h5", 1, f"model.causal={encoder == 'causal'}", "model.decoder=recurrent"
        )
        directory, commands = train[3].partition("=")[2], {}
        for minutes in (0.5, *args.minutes):
            common = [f"checkpoint={directory}/best.ckpt", f"data.path={minutes}.h5", "mode=filter"]
            commands[minutes, "infer"] = ["infer", *common, f"output={directory}/{minutes}.h5"]
            commands[minutes, "evaluate"] = ["evaluate", *common]
        results = measure(args, source, [train], list(commands.values()))
        for (minutes, command), (seconds, _, peak_mb) in list(zip(commands, results, strict=True))[2:]:
            cells = f"{minutes:>4g} minutes {seconds:6.1f} s {peak_mb:5.0f} MB"
            print(f"{name:<7} {encoder:<13} {command:<8} {cells}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    subparsers = parser.add_subparsers(required=True)
    finish, channels, filtering = map(subparsers.add_parser, ("finish", "channels", "filter"))
    for subparser, function in ((finish, time_finish), (channels, time_channels), (filtering, time_filter)):
        subparser.set_defaults(function=function)
        subparser.add_argument("--before", type=lambda path: Path(path).resolve())
        subparser.add_argument("--cpu-time", action="store_true", help="process time, not wall time")
    finish.add_argument("recording", type=lambda path: Path(path).resolve())
    finish.add_argument("--epochs", type=int, default=3)
    channels.add_argument("models", nargs="*", default=["fa", "gpfa", "lds"])
    channels.add_argument("--counts", type=int, nargs="+", default=[1000, 4000])
    channels.add_argument("--trials", type=int, default=60, help="of 45 bins")
    filtering.add_argument("--minutes", type=float, nargs="+", default=[20, 200])
    filtering.add_argument("--encoders", nargs="+", default=["bidirectional", "causal"])
    args = parser.parse_args()
    sources = {"ours": Path(__file__).resolve().parents[1], "before": args.before}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name, source in sources.items():
            if source:
                args.function(args, name, source)


if __name__ == "__main__":
    main()
