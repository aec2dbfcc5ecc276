"""Running kernels on torch's own OpenMP threads, so that no second pool spins against them."""

import ctypes
import platform
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from typing import Any, NamedTuple, get_type_hints

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lfads_suite.ops.jit.cache import compile_callback, intrinsic

_FLUSH_DENORMALS = 0x8040  # x86's flush-to-zero and denormals-are-zero bits
_Task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


class View(NamedTuple):
    """A tensor of 4-byte numbers as kernels see it: its address (0 for None) and its first two strides."""

    address: int
    row: int
    step: int


@intrinsic
def _claim(typing: Any, flags: Any, index: Any) -> Any:
    """Sets flags[index]; true for the one thread that finds it unset."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        was = builder.atomic_rmw("xchg", builder.gep(args[0], [args[1]]), cgutils.intp_t(1), "monotonic")
        return builder.icmp_signed("==", was, cgutils.intp_t(0))

    return types.boolean(flags, types.int64), emit


@intrinsic
def _call_for_int(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(cgutils.int32_t, []).as_pointer()), [])

    return types.int32(types.int64), emit


@intrinsic
def _run_task(typing: Any, address: Any, part: Any, first: Any, stop: Any, job: Any) -> Any:
    """Calls a kernel. Gradients that fade over time become denormal, which x86 is slow at: flush them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def control(name: str, slot: Any) -> None:
            if platform.machine().lower() in ("x86_64", "amd64"):
                value_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
                function = cgutils.get_or_insert_function(builder.module, value_type, f"llvm.x86.sse.{name}")
                builder.call(function, [builder.bitcast(slot, cgutils.voidptr_t)])

        saved, flushing = (cgutils.alloca_once_value(builder, cgutils.int32_t(0)) for _ in range(2))
        control("stmxcsr", saved)
        builder.store(builder.or_(builder.load(saved), cgutils.int32_t(_FLUSH_DENORMALS)), flushing)
        control("ldmxcsr", flushing)
        value_type = ir.FunctionType(ir.VoidType(), [*[cgutils.intp_t] * 3, cgutils.voidptr_t])
        job = builder.inttoptr(args[4], cgutils.voidptr_t)
        builder.call(builder.inttoptr(args[0], value_type.as_pointer()), [*args[1:4], job])
        control("ldmxcsr", saved)

    return types.void(*[types.int64] * 5), emit


def _process_queue(queue: Any) -> None:
    """Each thread runs this; `_launch` lays out the queue.

    A thread starts on the rows that torch gives it too, which are in its cache, and then helps the others.
    """
    kernel, threads, thread_number = queue[0], queue[1], queue[2]
    items, parts, groups, jobs = queue[3], queue[4], queue[5], queue[6]
    tasks = parts * jobs
    first_task = _call_for_int(thread_number) * tasks // threads if thread_number else 0
    for step in range(tasks):
        task = (first_task + step) % tasks
        if _claim(queue, 7 + jobs + task):
            part = task // jobs
            for group in range(part * groups, (part + 1) * groups):
                first, stop = items * group // (parts * groups), items * (group + 1) // (parts * groups)
                _run_task(kernel, part, first, stop, queue[7 + task % jobs])


@cache
def _compile_worker() -> tuple[Any, Callable[[int], None]]:
    """`_process_queue` compiled, and a way to call it that releases the GIL."""
    compiled = compile_callback(_process_queue, types.CPointer(types.int64))
    return compiled, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)


@cache
def _load_openmp() -> tuple[Any, int]:
    """From torch's OpenMP library, if it has them: the way to start a team, and omp_get_thread_num."""
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel"):
        return None, 0
    value_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    return value_type(("GOMP_parallel", library)), _get_address(library.omp_get_thread_num)


def _get_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _launch(kernel: int, items: int, parts: int, groups: int, jobs: Sequence[int]) -> None:
    """For each job, partitions the items among the parts. A part processes its items in `groups` calls."""
    (compiled, work), (start_team, thread_number) = _compile_worker(), _load_openmp()
    threads, unclaimed = torch.get_num_threads(), [0] * (parts * len(jobs))
    queue = array("q", (kernel, threads, thread_number, items, parts, groups, len(jobs), *jobs, *unclaimed))
    address = queue.buffer_info()[0]
    if min(threads, len(unclaimed)) <= 1:
        work(address)
    elif start_team:
        start_team(compiled.address, address, threads, 0)  # always the whole team: resizing it is slow
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, [address] * threads))


def run_parts(function: Callable[..., Any], items: int, *args: Any) -> None:
    """Calls `function(start, stop, *args)` on each thread's part of range(items). Use `jit` functions."""
    parts = min(items, torch.get_num_threads())
    if parts <= 1:
        function(0, items, *args)
        return
    errors: list[BaseException] = []

    def task(part: int, first: int, stop: int, job: Any) -> None:
        try:
            function(first, stop, *args)
        except BaseException as error:  # ctypes would print and drop it
            errors.append(error)

    callback = _Task(task)
    _launch(_get_address(callback), items, parts, 1, [0])
    if errors:
        raise errors[0]


def _flatten(job: tuple[Any, ...], words: list[int]) -> list[int]:
    for value in job:
        if isinstance(value, int):
            words.append(value)
        elif value is None:
            words += (0, 0, 0)
        elif isinstance(value, tuple):
            _flatten(value, words)
        else:
            words += (value.data_ptr(), *value.stride(), 1, 1)[:3]
    return words


def _get_numba_type(value_type: Any) -> Any:
    if value_type is int:
        return types.int64
    if not (isinstance(value_type, type) and issubclass(value_type, tuple)):
        value_type = View
    return types.BaseTuple.from_types(
        [_get_numba_type(field) for field in get_type_hints(value_type).values()], value_type
    )


class Kernel:
    """Decorates `function(part, first, stop, jobs)`, in which `jobs[0]` is the job. It compiles at first use.

    A job is a NamedTuple of ints, such NamedTuples, and CPU tensors or None, which arrive as `View`s.
    Nothing checks bounds: the caller must validate the shapes.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    @cached_property
    def _compiled(self) -> Any:
        job = _get_numba_type(get_type_hints(self._function)["jobs"].__args__[0])
        return compile_callback(self._function, *[types.int64] * 3, types.CPointer(job))

    def __call__(self, items: int, parts: int, max_items: int, *jobs: tuple[Any, ...]) -> None:
        """Runs the parts of every job in parallel, without the GIL. Each call gets up to `max_items` items."""
        blocks = [array("q", _flatten(job, [])) for job in jobs]
        groups = -(-items // (max_items * max(parts, 1)))
        _launch(self._compiled.address, items, parts, groups, [block.buffer_info()[0] for block in blocks])
