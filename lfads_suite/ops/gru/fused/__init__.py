"""Autograd around the fused time loops, shared by the CPU and GPU kernels."""

from lfads_suite.ops.gru.fused.encoder import encode, select_final_states
from lfads_suite.ops.gru.fused.generator import generate, generate_with_reference
from lfads_suite.ops.gru.fused.loops import Generator, GeneratorGradients, GeneratorTrace, Trace

__all__ = [
    "Generator",
    "GeneratorGradients",
    "GeneratorTrace",
    "Trace",
    "encode",
    "generate",
    "generate_with_reference",
    "select_final_states",
]
