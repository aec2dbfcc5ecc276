"""What a back end's time loops are given, and what they must do.

A kernel runs only what is sequential; weights' gradients are large products after the loop, unless it is extended.
All buffers are float32, checked and allocated by the caller; a kernel writes every entry of its outputs.
`gates` holds the activated update gate, reset gate and candidate; `reset_states` is reset * previous state.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lfads_suite.ops.dense import weight_gradient
from lfads_suite.ops.gru.reference import Controller


class Trace(NamedTuple):
    """One GRU's history: written by the forward loop, read by the backward loop."""

    states: Tensor  # [trial, time, (2,) width]
    gates: Tensor | None  # [trial, time, (2,) 3 * width]; this and the next two are None without gradients
    previous: Tensor | None  # [trial, time, (2,) width]: the state that each step started from
    reset_states: Tensor | None  # [trial, time, (2,) width]


class Generator(NamedTuple):
    """The arguments of `reference.generate`."""

    initial: Tensor
    recurrent: Tensor
    bias: Tensor
    to_factors: Tensor
    drive: Tensor | None
    dropout: Tensor | None
    from_context: Tensor | None = None  # a `DenseDrive`'s weight; the controller's drive is then its context


class GeneratorTrace(NamedTuple):
    generator: Trace
    first_factors: Tensor  # [trial, factor]: initial @ to_factors, computed before the loop
    factors: Tensor  # [trial, time, factor]; without a controller it is computed after the loop instead
    controller: Trace | None
    posterior: Tensor  # [trial, time, 2 * input]


class GeneratorGradients(NamedTuple):
    """Without a controller, a kernel touches only `states`, `drive` and `initial`."""

    states: Tensor | None  # in: [trial, time, generator]; None means zero
    factors: Tensor  # [trial, time, factor]; in: from the loss; out: with the controller's feedback added
    posterior: (
        Tensor  # [trial, time, 2 * input]; in: from the loss; out: with the sample's contribution added
    )
    drive: Tensor  # out: [trial, time, 3 * generator], with respect to the gates before activation
    initial: Tensor  # out: [trial, generator], leaving out the path through `first_factors`
    controller_drive: Tensor | None  # out: [trial, time, 3 * controller]
    controller_initial: Tensor | None  # out: [trial, controller]


class Loops(Protocol):
    """What a back end supplies. A module with these four functions will do.

    Buffers are contiguous, unless it also has `EXTENDED = True`. Such a back end takes any strides, and:
    - sums the gradients of the weights that drive each GRU, if its backward functions get `summing=True`, and
      returns them. So it gets no `reset_states`, and fills the generator's d.drive only for known inputs.
    - under `final_only`, keeps one bin of states and gets d_states as [trial, 2, width].
    - takes `Generator.from_context`, and a `SparseDrive`'s x as a keyword, with its table as the drive.
    """

    def encode_forward(
        self, drive: Tensor, recurrent: Tensor, initial: Tensor, lengths: Tensor, trace: Trace
    ) -> None:
        """Past a trial's length, `gates` and `reset_states` may hold any finite values."""

    def encode_backward(
        self,
        d_states: Tensor,
        recurrent: Tensor,
        lengths: Tensor,
        trace: Trace,
        d_drive: Tensor,
        d_initial: Tensor,
    ) -> Tensor | None:
        """Fills d_drive [trial, time, 2, 3 * width] (zero in padding) and d_initial [trial, 2, width]."""

    def generate_forward(
        self, generator: Generator, controller: Controller | None, trace: GeneratorTrace
    ) -> None: ...

    def generate_backward(
        self,
        generator: Generator,
        controller: Controller | None,
        trace: GeneratorTrace,
        gradients: GeneratorGradients,
    ) -> dict[str, Tensor] | None:
        """An extended back end returns its sums by argument name, and the gradient of the controller's
        drive in the first bin as "first_drive"."""


def allocate_trace(states: Tensor, with_gradients: bool, extended: bool) -> Trace:
    if not with_gradients:
        return Trace(states, None, None, None)

    def new(width: int) -> Tensor:
        if extended and states.ndim == 4:  # the directions run at different times, so keep them apart
            return states.new_empty((2, *states.shape[:2], width)).movedim(0, 2)
        return states.new_empty((*states.shape[:-1], width))

    width = states.shape[-1]
    return Trace(states, new(3 * width), new(width), None if extended else new(width))


def compute_recurrent_gradient(previous: Any, reset_states: Any, d_drive: Tensor) -> Tensor:
    split = 2 * previous.shape[-1]
    gates = weight_gradient(previous, d_drive[..., :split])
    return torch.cat([gates, weight_gradient(reset_states, d_drive[..., split:])], dim=-1)


def check_tensors(tensors: tuple[Tensor | None, ...], shapes: list[tuple[int, ...]]) -> list[Any]:
    """Contiguous float32. Kernels check no bounds, so a wrong shape must stop here."""
    device = next(tensor.device for tensor in tensors if tensor is not None)
    for tensor, shape in zip(tensors, shapes, strict=True):
        if tensor is not None and (tensor.shape != shape or tensor.device != device):
            found = f"{tuple(tensor.shape)} on {tensor.device}"
            raise ValueError(f"A GRU loop needs a tensor of shape {shape} on {device}, not {found}.")
    return [None if t is None else (t.float() if t.is_floating_point() else t).contiguous() for t in tensors]


def needs_gradients(tensors: list[Any]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def is_extended(loops: Loops) -> bool:
    return getattr(loops, "EXTENDED", False)
