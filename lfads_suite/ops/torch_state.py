"""Setting torch's process-wide state for a block, and restoring the caller's afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from lfads_suite.process import PROCESS_LOCK, share_between_threads

CPU = torch.device("cpu")


@share_between_threads
@contextmanager
def float32_by_default() -> Iterator[None]:
    """Make float32 the default dtype, whatever the caller has set."""
    caller_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(caller_dtype)


class RandomSequence:
    """A private state of torch's default generators, which continues from one `activate` block to the next."""

    def __init__(self, seed: int, device: torch.device = CPU):
        self._seed, self._device = seed, device
        self._states: list[torch.Tensor] = []

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Draw from this sequence on the CPU and the device. Other calls of this package wait meanwhile."""
        with PROCESS_LOCK, float32_by_default():
            caller_states = self._get_states()
            try:
                if self._states:
                    self._set_states(self._states)
                else:
                    torch.default_generator.manual_seed(self._seed)
                    if self._device.type == "cuda":
                        with torch.cuda.device(self._device):
                            torch.cuda.manual_seed(self._seed)
                yield
                self._states = self._get_states()
            finally:
                self._set_states(caller_states)

    @contextmanager
    def isolate_steps(self, matmul_precision: str) -> Iterator[None]:
        """`activate` this sequence without the caller's autocast, and with `matmul_precision` on a GPU."""
        with (
            self.activate(),
            set_matmul_precision(matmul_precision) if self._device.type == "cuda" else nullcontext(),
            torch.autocast(self._device.type, enabled=False),
        ):
            yield

    def _get_states(self) -> list[torch.Tensor]:
        on_gpu = self._device.type == "cuda"
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state(self._device)] if on_gpu else [])]

    def _set_states(self, states: list[torch.Tensor]) -> None:
        torch.set_rng_state(states[0])
        if self._device.type == "cuda":
            torch.cuda.set_rng_state(states[1], self._device)


@contextmanager
def set_matmul_precision(precision: str) -> Iterator[None]:
    """Apply `torch.set_float32_matmul_precision(precision)`, then restore both of torch's interfaces to it."""
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    caller_values = [backend.fp32_precision for backend in backends]
    try:
        caller_precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # the caller has used only the per-backend interface
        caller_precision = "highest"
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(caller_precision)
        for backend, value in zip(backends, caller_values, strict=True):
            backend.fp32_precision = value
