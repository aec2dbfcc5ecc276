"""A stand-in for a CUDA device, so that the GPU branches of the code run without one.

Tensors stay on the CPU and hold real values. Those whose storage is marked report `cuda:0` and keep CUDA's
rules, which are not checked inside a backward pass. No Triton kernel runs: the GRUs fall back to their
reference, and the Kalman scan inverts by Cholesky.
"""

import sys
import threading
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from lfads_suite.ops import backends
from lfads_suite.ops.kalman import inverse
from lfads_suite.workflows.pool.threads import ThreadWorker

CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")
PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
# CUDA's least squares takes the full rank for granted.
CPU_ONLY = {"numpy", "__array__", "pin_memory", "_linear_pointwise", "linalg_lstsq"}
EITHER_DEVICE = {"copy_", "expand_as", "view_as", "__set__", "_has_compatible_shallow_copy_type"}
FLOATS_ONLY = {"matmul", "mm", "bmm", "dot", "einsum", "tensordot", "linear"}
WAITING = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "unique", "equal"}
WAITING |= {f"linalg_{name}" for name in ("cholesky", "inv", "solve", "eigh", "eigvalsh", "svd")}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [t for item in value for t in tensors_in(item)] if isinstance(value, list | tuple) else []


def marked(tensor, label="on_device"):
    return torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), label)


def mark(value, label="on_device"):
    for tensor in tensors_in(value):
        setattr(tensor.untyped_storage(), label, True)
    return value


def is_cuda(device):
    return torch.device(device).type == "cuda"


def mixed(name):
    return RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")


class Generator(torch.Generator):
    def __new__(cls, device=CPU):
        return super().__new__(cls)

    def __init__(self, device=CPU):
        self.on_device = is_cuda(device)


class DefaultGenerator:
    """Only the identity of its state is modelled."""

    state = "default"

    def clone_state(self):
        return object()

    def graphsafe_get_state(self):
        return self.state

    def graphsafe_set_state(self, state):
        self.state = state


class Device(TorchFunctionMode):
    sync_debug_mode, capturing = "default", False

    def __init__(self):
        super().__init__()
        self.captures = []  # the thread, stream and generator state of each graph

    def wait(self, cause):
        if self.capturing or self.sync_debug_mode == "error":
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__" and function.__self__.__name__ in PROPERTIES:
            return PROPERTIES[function.__self__.__name__] if marked(args[0]) else function(*args)
        if name == "pin_memory" and not marked(args[0]):
            return mark(args[0].clone(), "pinned")
        if name in ("cpu", "cuda"):
            return self.move(args[0], name)
        if name == "to":
            return self.move(*args, **kwargs)
        if name in ("tensor", "as_tensor") and kwargs.get("device") is not None:
            device = kwargs.pop("device")
            return self.move(self.__torch_function__(function, types, args, kwargs), device)

        tensors = tensors_in([args, *kwargs.values()])
        if kwargs.get("device") is not None and name != "_parse_to":
            on_device, kwargs["device"] = is_cuda(kwargs["device"]), CPU
        elif name in ("__getitem__", "__setitem__"):
            on_device = marked(args[0])
            self.check_indexing(*args)
        elif on_device := any(map(marked, tensors)):
            self.check(name, tensors)
        if (source := kwargs.get("generator")) and getattr(source, "on_device", False) != on_device:
            raise RuntimeError(f"The generator of {name} is on another device")
        result = function(*args, **kwargs)
        return mark(result) if on_device and name != "copy_" else result

    def move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        on_device = (
            marked(tensor) if device is None else is_cuda(device) or any(map(marked, tensors_in(args)))
        )
        moves = on_device != marked(tensor)
        if moves and not (non_blocking and marked(tensor, "pinned")):
            self.wait("a copy between devices")
        result = tensor.to(dtype or tensor.dtype, copy=moves or copy)
        return mark(result) if on_device else result

    def check_indexing(self, tensor, index, value=None):
        indices = tensors_in(index)
        listed = any(isinstance(i, list | np.ndarray) for i in (index if type(index) is tuple else [index]))
        if not marked(tensor) and any(marked(part) and part.ndim for part in indices):
            raise mixed("an index")
        if (listed or indices) and any(v.ndim and marked(v) != marked(tensor) for v in tensors_in(value)):
            raise mixed("an indexed assignment")
        read = any(not marked(part) or not part.ndim or part.dtype == torch.bool for part in indices)
        if marked(tensor) and (listed or read):
            self.wait("an index that is a mask, a scalar or on the host")

    def check(self, name, tensors):
        if name in CPU_ONLY or (name in FLOATS_ONLY and not tensors[0].is_floating_point()):
            raise TypeError(f"{name} cannot take a {tensors[0].dtype} tensor on cuda:0")
        on_host = [tensor for tensor in tensors if not marked(tensor)]
        if name in WAITING or name == "new_tensor" or (name == "copy_" and on_host):
            self.wait(name)
        # A scalar on the host may be an operand, but neither the target nor one of a list.
        in_place = name.endswith("_") and not name.endswith("__")
        scalars_allowed = name not in ("stack", "cat") and (marked(tensors[0]) or not in_place)
        if name not in EITHER_DEVICE and any(tensor.ndim or not scalars_allowed for tensor in on_host):
            raise mixed(name)


class Graph(TorchDispatchMode):
    """Records operators and runs them again on the same memory, so it freezes what a real graph would."""

    def __init__(self, device):
        super().__init__()
        self.device, self.calls = device, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and function.namespace == "aten":
            self.calls.append((function, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs, result))))
        return result

    @contextmanager
    def capture(self, stream=None, **options):
        self.device.captures.append((threading.get_ident(), stream, torch.cuda.default_generators[0].state))
        self.device.capturing = True
        try:
            with self:
                yield
        finally:
            self.device.capturing = False

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for function, args, kwargs, kept in self.calls:
                fresh = function(*args, **(kwargs or {}))
                for target, source in zip(tensors_in(kept), tensors_in(fresh), strict=True):
                    target.copy_(source)


@staticmethod
def grouped_by_device(lists, with_indices=False):
    """The optimisers sort their tensors in C++, which sees the real device."""
    groups = _group_tensors_by_device_and_dtype(lists, with_indices)
    return {(lists[0][0].device, dtype): group for (_, dtype), group in groups.items()}


@contextmanager
def fake_cuda():
    """Within this, torch reports one GPU. Its random draws come from the CPU's generator."""
    device, autocast = Device(), torch.autocast
    default_stream, run_task = Mock(), ThreadWorker._run_task
    current_stream = ContextVar("current_stream", default=default_stream)

    @contextmanager
    def use_stream(stream):
        token = current_stream.set(stream)
        try:
            yield
        finally:
            current_stream.reset(token)

    def run_task_on_device(*arguments):
        with device:  # a mode applies to one thread
            return run_task(*arguments)

    functions = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "mem_get_info": lambda device=None: (2**33, 2**33),
        "get_device_capability": lambda device=None: (7, 5),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "get_sync_debug_mode": lambda: device.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(device, "sync_debug_mode", mode),
        "is_current_stream_capturing": lambda: device.capturing,
        "CUDAGraph": lambda: Graph(device),
        "graph": Graph.capture,
        "Stream": lambda device=None: Mock(),
        "stream": use_stream,
        "current_stream": current_stream.get,
        "default_stream": lambda: default_stream,
        "default_generators": [DefaultGenerator()],
        "device": nullcontext,
    } | {name: Mock() for name in ("init", "set_device", "manual_seed", "empty_cache")}
    with pytest.MonkeyPatch.context() as patch, device:
        for name, function in functions.items():
            patch.setattr(torch.cuda, name, function)
        stream = Mock(is_capturing=lambda: device.capturing)
        patch.setattr(torch.accelerator, "current_stream", lambda index=None: stream)
        patch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(torch, "autocast", lambda kind, *args, **kwargs: autocast("cpu", *args, **kwargs))
        patch.setattr(torch.optim.Optimizer, "_group_tensors_by_device_and_dtype", grouped_by_device)
        patch.setattr(backends, "_failures", {})
        patch.setattr(ThreadWorker, "_run_task", run_task_on_device)
        patch.setattr(inverse, "_by_triton", inverse._by_cholesky)
        patch.setitem(sys.modules, "lfads_suite.ops.gru.gpu", None)
        yield device


def parametrize_cuda(*marks):
    """Runs a test with `cuda()` as the stand-in, under `marks`, and again as a real GPU."""
    both = pytest.param(fake_cuda, marks=marks), pytest.param(nullcontext, marks=pytest.mark.gpu)
    return pytest.mark.parametrize("cuda", both, ids=["stand-in", "real"])


IN_CI = pytest.mark.slow, pytest.mark.ci
