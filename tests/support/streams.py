"""Whole recordings through a stream and through ONNX Runtime, as [time, ...] arrays by name."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime

NAMES = ("rates", "factors", "behavior", "signal_quality")


def run_stream(model, neural, inputs=None, session=None, adapt=False):
    stream = model.stream(session, adapt=adapt)
    steps = [stream.step(values, None if inputs is None else inputs[t]) for t, values in enumerate(neural)]
    return SimpleNamespace(**{name: np.array([getattr(step, name) for step in steps]) for name in NAMES})


def run_onnx(file, neural, inputs=None):
    """`file` is a path or the file's bytes."""
    onnx.checker.check_model(file, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runtime = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in runtime.get_outputs()]
    state, steps = np.zeros(runtime.get_inputs()[1].shape, np.float32), []
    for t, values in enumerate(np.float32(neural)):
        feed = {"neural": values, "state": state} | ({} if inputs is None else {"inputs": inputs[t]})
        steps.append(dict(zip(names, runtime.run(None, feed), strict=True)))
        state = steps[-1]["next_state"]
    return SimpleNamespace(**{name: np.array([step[name] for step in steps]) for name in names})
