"""The latency and the memory of `stream.step` at the default sizes, and its agreement with filter mode.

    python benchmarks/stream.py [dfine lfads:causal=true,decoder=recurrent] [--channels 96] [--minutes 60] [--onnx]
        [--adapt]

Latency does not depend on the weights, so each model trains for one epoch. A twentieth of the bins are dropped,
and another twentieth lack four channels. `--onnx` also measures the exported step in ONNX Runtime, on one thread.
`--adapt` measures the adaptive stream, whose rates are meant to differ from filter mode.
"""

import argparse
import time
from functools import partial

import numpy as np
import psutil
import yaml

from lfads_suite.data.simulators.lorenz import simulate_lorenz
from lfads_suite.workflows import fitting
from lfads_suite.workflows.api import train_config

BIN_S = 0.02
WARM_UP_BINS = 200  # these are compared with filter mode, and are not timed
DEFAULT_MODELS = ["lfads:causal=true,decoder=recurrent", "dfine", "kalman", "meta_kf"]


def train_model(description, recording):
    """`description` is a model's name, optionally followed by `:setting=value,...`."""
    name, _, pairs = description.partition(":")
    settings = yaml.safe_load("{" + pairs.replace("=", ": ") + "}")
    config = train_config(name, max_epochs=1, trainer="cpu", logger="none", **settings)
    data = fitting.make_data(config, [recording])
    model = fitting.make_model(config, data)
    fitting.fit_model(config, model, data)
    model.finalize_model(data)
    return model


def make_stream_step(model, adapt):
    stream = model.stream(adapt=adapt)
    return lambda values: stream.step(values).rates


def make_onnx_step(model, adapt):
    import onnxruntime

    from lfads_suite.inference.onnx_export import make_onnx_model

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runtime = onnxruntime.InferenceSession(make_onnx_model(model, adapt=adapt).SerializeToString(), options)
    state = np.zeros(runtime.get_inputs()[1].shape, np.float32)

    def run_step(values):
        nonlocal state
        rates, state = runtime.run(["rates", "next_state"], {"neural": values, "state": state})
        return rates

    return run_step


def measure_steps(make_step, model, neural, bin_count):
    """Return a description of `bin_count` steps that cycle through `neural` [time, channel]."""
    start = time.perf_counter()
    run_step = make_step(model)
    start_s = time.perf_counter() - start
    rates = np.array([run_step(values) for values in neural[:WARM_UP_BINS]])
    difference = np.abs(rates / model.infer(neural[:WARM_UP_BINS], mode="filter").rates - 1).max()
    seconds, process = np.full((bin_count, 2), np.nan), psutil.Process()
    initial_bytes = process.memory_info().rss
    for index in range(bin_count):
        values, cpu_start, start = neural[index % len(neural)], time.thread_time(), time.perf_counter()
        run_step(values)
        seconds[index] = time.perf_counter() - start, time.thread_time() - cpu_start
    growth_mb = (process.memory_info().rss - initial_bytes) / 1e6
    (median, _), (tail, cpu_tail) = 1e3 * np.percentile(seconds, [50, 99.9], axis=0)
    return (
        f"median {median:.3f} ms, 99.9th percentile {tail:.3f} ms ({cpu_tail:.3f} ms of CPU time), "
        f"start {start_s:.2f} s, memory {growth_mb:+.1f} MB; "
        f"rates differ from filter mode by at most {difference:.1e} of their value"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=DEFAULT_MODELS)
    parser.add_argument("--channels", type=int, default=96)
    parser.add_argument("--minutes", type=float, default=60, help="of input, in 20 ms bins")
    parser.add_argument("--onnx", action="store_true")
    parser.add_argument("--adapt", action="store_true")
    args = parser.parse_args()

    recording = simulate_lorenz(n_trials=20, n_channels=args.channels, bin_s=BIN_S)
    neural = recording.neural.reshape(-1, args.channels).copy()
    draws = np.random.default_rng(0).random(len(neural))
    neural[draws < 0.05], neural[draws > 0.95, :4] = np.nan, np.nan
    runtimes = {"stream": make_stream_step} | ({"ONNX Runtime": make_onnx_step} if args.onnx else {})
    for description in args.models:
        model = train_model(description, recording)
        for runtime, make_step in runtimes.items():
            result = measure_steps(
                partial(make_step, adapt=args.adapt), model, neural, round(60 * args.minutes / BIN_S)
            )
            print(f"{description}, {runtime}: {result}", flush=True)


if __name__ == "__main__":
    main()
