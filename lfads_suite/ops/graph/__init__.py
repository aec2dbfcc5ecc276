"""A function of small tensors as a static graph: traced once, then interpreted without torch or exported."""

from lfads_suite.ops.graph.nodes import Graph, Node
from lfads_suite.ops.graph.tracing import TensorFunction, TracingError, trace_function

__all__ = ["Graph", "Node", "TensorFunction", "TracingError", "trace_function"]
