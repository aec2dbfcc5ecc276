"""Step timings, a kernel profile and the GPU tests, within five minutes.

    python benchmarks/gpu.py [OUTPUT_DIRECTORY] [--timeout 280] [--jobs JOB ...] [--device cpu]

All jobs import and compile concurrently. Each is then timed with the GPU to itself, the most valuable first,
and the tests get the remaining time. Results are printed and appended to results.jsonl as they come; the
other output of the jobs goes to jobs.log and tests.log. `--device cpu` rehearses the timings without a GPU.
"""

import argparse
import gc
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import baselines
from train_step import TRAIN_FRACTION, WARMUP_EPOCHS
from workloads import SIZES, make_workload

STEPS_PER_EPOCH, TIMED_EPOCHS, PROFILED_KERNELS = 16, 12, 12
JOB_TIMEOUT_S = {"cuda": 30, "cpu": 300}  # once the job has the device
JOBS = [  # engine:model:sizes, then optionally :ensemble_size
    "ours:lfads:maze",
    "xla:lfads:maze,small",
    "eager:lfads:maze,small,maze_5ms,wide",
    "ours:lfads:maze:8",
    "ours:lfads:maze:32",
    "ours:lfads:small",
    "ours:lfads:maze_5ms",
    "ours:lfads:wide",
    "xla:lfads:maze_5ms,wide",
    "ours:dfine:trials",
    "ours:dfine:long",
    "ours:dfine:gaps",
    "xla:dfine:trials,long,gaps",
    "eager:dfine:trials,gaps,long",
]


def summarize_profile(profile, step_count):
    """Return the device time and kernel count of a step, and its costliest kernels as (name, calls, µs)."""
    kernels = [event for event in profile.key_averages() if event.device_type.name == "CUDA"]
    kernels.sort(key=lambda event: -event.device_time_total)
    return {
        "device_ms": round(sum(event.device_time_total for event in kernels) / step_count / 1e3, 3),
        "kernel_count": round(sum(event.count for event in kernels) / step_count),
        "kernels": [
            (event.key[:60], round(event.count / step_count, 1), round(event.device_time_total / step_count))
            for event in kernels[:PROFILED_KERNELS]
        ],
    }


def time_package(model_name, size_name, member_count, device, wait_for_turn, report):
    """Time whole epochs of `fit`, with validation, wandb and checkpoints. Then profile one more of a single model.

    For an ensemble, `step_ms` is the time in which every member takes one step.
    """
    import lightning
    import torch

    import lfads_suite as ls

    def read_clock():
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    # The members have copies of the callback, and run one at a time in this process.
    state = SimpleNamespace(warm_count=0, epoch_count=0, start_time=None, profile=None)

    class Timer(lightning.Callback):
        def on_train_epoch_start(self, trainer, model):
            if state.warm_count < member_count:
                state.warm_count += trainer.current_epoch == WARMUP_EPOCHS[device]
                if state.warm_count == member_count:
                    wait_for_turn()
                    state.start_time = read_clock()
                return
            state.epoch_count += 1
            if state.epoch_count == TIMED_EPOCHS * member_count:
                step_ms = (
                    1e3 * (read_clock() - state.start_time) / (TIMED_EPOCHS * trainer.num_training_batches)
                )
                report(size_name, members=member_count, step_ms=round(step_ms, 3))
                if member_count > 1:
                    os._exit(0)
                state.profile = torch.profiler.profile()
                state.profile.start()
            elif state.profile is not None:
                state.profile.stop()
                report(size_name, **summarize_profile(state.profile, STEPS_PER_EPOCH))
                os._exit(0)  # the outputs and the report would only delay the next job

    size = SIZES[model_name][size_name]
    neural, settings = make_workload(size, round(STEPS_PER_EPOCH * size.batch / TRAIN_FRACTION))
    settings |= {"batch_size": size.batch, "patience": None, "trainer": "gpu" if device == "cuda" else "cpu"}
    gc.freeze()  # as the command does; each graph capture runs the collector
    ls.fit(
        model_name,
        ls.Recording(neural, bin_s=0.02),
        callbacks=[Timer()],
        ensemble_size=member_count,
        **settings,
    )


def run_job(job, device, output_directory, working_directory, connection):
    """The entry point of a job's process. It sends one message when it is ready, then its results."""
    os.setsid()
    os.chdir(working_directory)
    with (output_directory / "jobs.log").open("a") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    engine, model_name, size_names, member_count = f"{job}:1".split(":")[:4]

    def wait_for_turn():
        connection.send(None)
        connection.recv()

    def report(size_name, **fields):
        connection.send({"engine": engine, "model": model_name, "size": size_name} | fields)

    if engine == "ours":
        time_package(model_name, size_names, int(member_count), device, wait_for_turn, report)
    steps = {
        name: baselines.make_step(engine, SIZES[model_name][name], device) for name in size_names.split(",")
    }
    wait_for_turn()
    for name, step in steps.items():
        report(name, step_ms=round(baselines.time_step(step, duration_s=0.5), 2))
    os._exit(0)


def collect_results(job, process, connection, deadline):
    """Give a job its turn and yield its results. The last says so if the job failed or timed out."""
    with suppress(EOFError, OSError):
        connection.send(None)
        while connection.poll(max(0, deadline - time.monotonic())):
            if result := connection.recv():
                yield result
    process.join(1)
    if process.exitcode != 0:
        yield {"job": job, "error": "timeout" if process.is_alive() else "failed; see jobs.log"}
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run_tests(output_directory, deadline):
    root = Path(__file__).parents[1]
    # Collecting only these files avoids the optional packages that the others import.
    pattern = re.compile(r"mark\.gpu|parametrize_cuda")
    files = [path for path in root.glob("tests/**/test_*.py") if pattern.search(path.read_text())]
    command = [sys.executable, "-m", "pytest", "-v", "-m", "gpu", "--tb=short", "-nlogical", *files]
    with (log_path := output_directory / "tests.log").open("w") as log:
        process = subprocess.Popen(command, cwd=root, stdout=log, stderr=log, start_new_session=True)
    try:
        process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
    outcomes = re.findall(r"\] (PASSED|FAILED|ERROR) ", log_path.read_text())
    result = {"job": "tests"} | {outcome.lower(): outcomes.count(outcome) for outcome in set(outcomes)}
    if process.returncode != 0:
        result["error"] = "timeout" if process.returncode is None else "failed; see tests.log"
    return result


def run_all(args, working_directory):
    """Yield every result as it is measured."""
    start, context, jobs = time.monotonic(), multiprocessing.get_context("spawn"), []
    for job in args.jobs:
        connection, child_connection = context.Pipe()
        arguments = job, args.device, args.output_directory, working_directory, child_connection
        process = context.Process(target=run_job, args=arguments, daemon=True)
        process.start()
        child_connection.close()
        jobs.append((job, process, connection))
    for _, _, connection in jobs:
        connection.poll(max(0, start + args.timeout / 2 - time.monotonic()))
    for job, process, connection in sorted(jobs, key=lambda job: not job[2].poll()):
        deadline = min(start + args.timeout, time.monotonic() + JOB_TIMEOUT_S[args.device])
        yield from collect_results(job, process, connection, deadline)
    if args.device == "cuda":
        yield run_tests(args.output_directory, start + args.timeout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output_directory", nargs="?", default="runs/gpu", type=lambda p: Path(p).absolute())
    parser.add_argument("--timeout", type=float, default=280, help="in seconds")
    parser.add_argument("--jobs", nargs="*", default=JOBS)
    parser.add_argument("--device", default="cuda", choices=WARMUP_EPOCHS)
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    os.environ.update(
        OMP_NUM_THREADS="1", XLA_PYTHON_CLIENT_PREALLOCATE="false", CUDA_DEVICE_MAX_CONNECTIONS="32"
    )
    start, has_failed = time.monotonic(), False
    with (
        tempfile.TemporaryDirectory() as directory,
        (args.output_directory / "results.jsonl").open("a") as file,
    ):
        for result in run_all(args, directory):
            has_failed |= "error" in result
            print(json.dumps(result), file=file, flush=True)
            result.pop("kernels", None)
            print(f"{time.monotonic() - start:3.0f} s", *(f"{k}={v}" for k, v in result.items()), flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
