"""The time loops as Triton kernels: `fused.Loops`, and the checks to pass before they are used."""

from lfads_suite.ops.gru.gpu.check import check_encode, check_generate
from lfads_suite.ops.gru.gpu.loops import encode_backward, encode_forward, generate_backward, generate_forward

__all__ = [
    "check_encode",
    "check_generate",
    "encode_backward",
    "encode_forward",
    "generate_backward",
    "generate_forward",
]
