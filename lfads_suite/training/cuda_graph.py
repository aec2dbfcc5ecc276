"""Running a step as a CUDA graph: one launch in place of hundreds."""

import gc
import logging
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.errors import UserError

log = logging.getLogger(__name__)

WARM_UP_CALLS = 2  # kernels compile, and optimisers allocate their state, outside a capture


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class CudaGraphRunner:
    """Calls `function`, through one graph for each shape of batch.

    The function must read nothing back to the host, and take whatever changes between calls from device
    tensors. `get_state` lists the tensors that it updates. Each new graph is checked against a plain call first.
    """

    def __init__(
        self, function: Callable[[Batch], Tensor], get_state: Callable[[], list[Tensor]], is_required: bool
    ):
        self.function, self.get_state, self.is_required = function, get_state, is_required
        self.graphs: dict[tuple, _Captured | None] = {}
        self._calls: Counter[tuple] = Counter()
        # Graphs that are captured on one stream share its cuBLAS workspace, and torch has only 32 streams. So a fit
        # that has its own stream captures on it.
        current = torch.cuda.current_stream()
        self._stream = torch.cuda.Stream() if current == torch.cuda.default_stream() else current

    def __call__(self, batch: Batch) -> Tensor:
        shapes = tuple(tensor.shape if isinstance(tensor, Tensor) else tensor for tensor in batch)
        self._calls[shapes] += 1
        if self._calls[shapes] <= WARM_UP_CALLS:
            return self._run_on_side_stream(batch)
        if shapes not in self.graphs:
            self.graphs[shapes] = self._try_capture(batch)
        if (captured := self.graphs[shapes]) is None:
            return self.function(batch)
        torch._foreach_copy_(captured.inputs, [tensor for tensor in batch if isinstance(tensor, Tensor)])
        captured.graph.replay()
        return captured.output.clone()

    def _run_on_side_stream(self, batch: Batch) -> Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self.function(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output.clone()

    def _try_capture(self, batch: Batch) -> _Captured | None:
        state, random_state = self.get_state(), torch.cuda.get_rng_state()
        saved = [tensor.detach().clone() for tensor in state]

        def restore_state() -> None:
            torch.cuda.set_rng_state(random_state)
            for tensor, value in zip(state, saved, strict=True):
                tensor.detach().copy_(value)

        try:
            # A failed capture is hard to recover from, so look for host reads with a plain call.
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                expected = self._run_on_side_stream(batch)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
            restore_state()
            static = Batch._make(tensor.clone() if isinstance(tensor, Tensor) else tensor for tensor in batch)
            graph = torch.cuda.CUDAGraph()
            gc.collect()  # an old graph that was freed during the capture would spoil it
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                output = self.function(static)
            restore_state()
            graph.replay()
            torch.testing.assert_close(output, expected, rtol=1e-2, atol=1e-3, equal_nan=True)
            return _Captured(graph, [tensor for tensor in static if isinstance(tensor, Tensor)], output)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError) as error:
            if self.is_required:
                raise UserError(
                    f"The step cannot run as a CUDA graph: {error}. Set trainer.cuda_graph=auto."
                ) from error
            log.warning("Running without a CUDA graph, which is slower: %s", error)
            return None
        finally:
            restore_state()
