"""Recording a function of tensors as a `Graph`, with everything that does not depend on its arguments folded.

The function runs once on real tensors. Each tensor that depends on the arguments has an int64 tensor of addresses
with the same strides: an address is a node's index in the high bits and an element's offset in the low bits.
Views then need no rule, and an operator that only rearranges elements is applied to the addresses.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from lfads_suite.ops.graph.decompositions import DECOMPOSITIONS
from lfads_suite.ops.graph.nodes import POINTWISE, Graph, Node

OFFSET_BITS = 32
UNDEFINED = -1  # the address of an element that the graph does not compute
# By operator: the positions of the arguments whose elements it rearranges. Its other arguments must be constants.
REARRANGING = dict.fromkeys(("cat", "stack", "clone", "flip", "roll", "repeat"), [0])
REARRANGING |= {"index": [0], "index_select": [0], "gather": [0], "index_put": [0, 2], "index_copy": [0, 3]}
FACTORIES = {"empty_like", "zeros_like", "ones_like", "full_like"}
FACTORIES |= {"new_empty", "new_zeros", "new_ones", "new_full"}
BOOLEAN_OPERATORS = {"bitwise_and": "mul", "bitwise_or": "maximum", "add": "maximum", "bitwise_not": "eq"}
HOST_READS = {"numpy", "tolist", "data_ptr", "__array__", "__dlpack__"}

TensorFunction = Callable[..., Sequence[Tensor]]


class TracingError(NotImplementedError):
    """The function uses what a static graph cannot represent. The message is a noun phrase that names it."""


def trace_function(function: TensorFunction, examples: Sequence[Tensor]) -> Graph:
    """Return the graph of the pure `function`, for CPU tensors with the shapes and dtypes of `examples`.

    The graph computes in float64, whatever the dtypes. Raises a `TracingError` if `function` branches on or
    indexes with a value that depends on its arguments, or applies an unsupported operator to one.
    """
    tracer, arguments = _Tracer(), [example.clone() for example in examples]
    for argument in arguments:
        tracer.nodes.append(Node("input", argument.numel()))
        tracer.bind(argument, tracer.get_node_addresses(len(tracer.nodes) - 1))
    with torch.no_grad(), _HostReadGuard(tracer), tracer:
        results = function(*arguments)
    inputs = list(range(len(arguments)))
    outputs = [tracer.add_operand(tracer.get_addresses(result)) for result in results]
    live = {*inputs, *outputs}
    for index in reversed(range(len(tracer.nodes))):
        live.update(tracer.nodes[index].arguments if index in live else ())
    return Graph({index: tracer.nodes[index] for index in sorted(live)}, inputs, outputs)


def _get_storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _list_tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._indices: dict[tuple, int] = {}  # so that equal nodes are added once
        # By storage key. The reference to the tensor prevents the reuse of its key.
        self._addresses: dict[int, tuple[Tensor, Tensor]] = {}

    def is_variable(self, tensor: Tensor) -> bool:
        return tensor.numel() > 0 and _get_storage_key(tensor) in self._addresses

    def get_node_addresses(self, index: int) -> Tensor:
        return torch.arange(self.nodes[index].size) + (index << OFFSET_BITS)

    def get_addresses(self, tensor: Tensor) -> Tensor:
        if not self.is_variable(tensor):
            return self.get_node_addresses(self._add_constant(tensor)).view(tensor.shape)
        owner, addresses = self._addresses[_get_storage_key(tensor)]
        if owner.dtype != tensor.dtype:
            raise TracingError("a view with another dtype")
        return addresses.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def bind(self, tensor: Tensor, addresses: Tensor) -> None:
        """Record that the elements of `tensor` are at `addresses`. The rest of its storage keeps its values."""
        if not tensor.numel():
            return
        if not self.is_variable(tensor):
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            rest = torch.full([size], UNDEFINED)
            if size > tensor.numel():
                rest = self.get_addresses(tensor.as_strided([size], [1], 0))
            self._addresses[_get_storage_key(tensor)] = tensor, rest
        self.get_addresses(tensor).copy_(addresses.reshape(tensor.shape).clone())

    def add_operand(self, addresses: Tensor) -> int:
        """Return the index of a node whose value is the elements at `addresses`."""
        flat = addresses.numpy().ravel()
        if not len(flat):
            return self._add_constant(torch.empty(0))
        if flat.min() == UNDEFINED:
            raise TracingError("a secondary result of an operator")
        sources, source = np.unique(flat >> OFFSET_BITS, return_inverse=True)
        starts = np.cumsum([0, *(self.nodes[index].size for index in sources)])
        indices = starts[source] + flat % (1 << OFFSET_BITS)
        if len(sources) == 1 and np.array_equal(indices, np.arange(starts[1])):
            return int(sources[0])
        return self._add_node(Node("gather", len(flat), tuple(sources.tolist()), data=indices))

    def _add_node(self, node: Node) -> int:
        index = self._indices.setdefault((*node[:-1], node.data.tobytes()), len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def _add_constant(self, tensor: Tensor) -> int:
        data = tensor.detach().numpy().astype(np.float64, order="C").ravel()
        return self._add_node(Node("constant", len(data), data=data))

    def _add_operation(
        self, operator: str, size: int, operands: Sequence[Tensor], shape: Sequence[int] = ()
    ) -> Tensor:
        arguments = tuple(
            self.add_operand(self.get_addresses(x)) if self.is_variable(x) else self._add_constant(x)
            for x in operands
        )
        return self.get_node_addresses(self._add_node(Node(operator, size, arguments, tuple(shape))))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        variables = [x for x in _list_tensors([args, kwargs]) if self.is_variable(x)]
        if not variables or name in FACTORIES or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        with self:
            result = function.decompose(*args, **kwargs) if name not in DECOMPOSITIONS else NotImplemented
        if result is not NotImplemented:
            return result
        if name.endswith("_"):
            return self._trace_write(args[0], name[:-1], args, kwargs)
        if "out" in kwargs:
            return self._trace_write(
                kwargs["out"], name, args, {k: v for k, v in kwargs.items() if k != "out"}
            )
        result = function(*args, **kwargs)
        tensors, keys = [x for x in _list_tensors(result) if x.numel()], set(map(_get_storage_key, variables))
        if _list_tensors(result) and all(_get_storage_key(x) in keys for x in tensors):
            return result  # views
        if name == "_linalg_check_errors":
            return result
        if not tensors:
            raise TracingError("a Python value or a branch that depends on the data")
        try:
            addresses = self._lower_operator(name, function, tensors[0], args, kwargs)
        except (TypeError, RuntimeError) as error:  # a TypeError is an argument that no rule takes
            raise error if isinstance(error, TracingError) else TracingError(f"{name} ({error})") from None
        for index, tensor in enumerate(tensors):
            self.bind(
                tensor, addresses[index] if index < len(addresses) else torch.full(tensor.shape, UNDEFINED)
            )
        return result

    def _trace_write(self, target: Tensor, name: str, args: Any, kwargs: Any) -> Tensor:
        """Trace an operator that works in place or has `out`, as the operator `name` and a copy to `target`."""
        with self:
            if name in ("copy", "fill", "zero"):
                source = torch.as_tensor((*args, 0)[1], dtype=target.dtype).expand(target.shape)
            elif hasattr(torch.ops.aten, name):
                source = getattr(torch.ops.aten, name)(*args, **kwargs).to(target.dtype)
            else:
                raise TracingError(f"the operator {name}_")
        self.bind(target.resize_(source.shape) if not target.numel() else target, self.get_addresses(source))
        return target.copy_(source.clone())

    def _lower_operator(
        self, name: str, function: Any, result: Tensor, args: Any, kwargs: Any
    ) -> list[Tensor]:
        """Return the addresses of the first results of `function`, which is `result` for `args` and `kwargs`."""
        x, size = args[0], result.numel()
        if name in DECOMPOSITIONS:
            with self:
                parts = DECOMPOSITIONS[name](*args, **kwargs)
            return [self.get_addresses(part) for part in _list_tensors(parts)]
        if name in REARRANGING and not (name == "index_put" and any(args[3:])):  # unless it accumulates
            arguments = list(args)
            for index in REARRANGING[name]:
                arguments[index] = tree_map(self.get_addresses, args[index])
            if any(map(self.is_variable, _list_tensors(arguments))):
                raise TracingError("an index that depends on the data")
            return [function(*arguments, **kwargs)]
        if name in ("constant_pad_nd", "diag_embed"):
            value = args[2] if name == "constant_pad_nd" and len(args) > 2 else 0
            filler = self.get_addresses(torch.tensor(value, dtype=torch.float64))
            arguments = args[1:2] if name == "constant_pad_nd" else args[1:]
            return [function(self.get_addresses(x) - filler, *arguments) + filler]
        if name == "_to_copy":
            with self:
                if result.dtype == torch.bool:
                    x = x != 0
                elif x.is_floating_point() and not result.is_floating_point():
                    x = x.abs().floor() * x.sign()
            return [self.get_addresses(x)]
        if name in ("sum", "amax"):
            axes = [axis % x.ndim for axis in (args[1] if len(args) > 1 else None) or range(x.ndim) if x.ndim]
            rows = x.movedim(axes, list(range(-len(axes), 0)))
            return [self._add_operation(name, size, [rows], (size, x.numel() // size))]
        if name == "bmm":
            return [self._add_operation("matmul", size, args, (*x.shape, result.shape[2]))]
        if name == "solve_submatrix":
            return [self._add_operation("solve", size, args, result.shape)]
        return [self._lower_pointwise(name, result, *args, **kwargs)]

    def _lower_pointwise(self, name: str, result: Tensor, *operands: Any, alpha: float = 1) -> Tensor:
        if result.dtype == torch.bool and name in BOOLEAN_OPERATORS:
            name, operands = BOOLEAN_OPERATORS[name], (*operands, 0)[:2]
        if name not in POINTWISE:
            raise TracingError(f"the operator {name}")
        if name == "pow" and not isinstance(operands[1], Tensor) and operands[1] in (0.5, 2):
            name, operands = ("mul", operands[:1] * 2) if operands[1] == 2 else ("sqrt", operands[:1])
        if alpha != 1:
            with self:
                operands = operands[0], operands[1] * alpha
        tensors = [x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64) for x in operands]
        return self._add_operation(name, result.numel(), [x.expand(result.shape) for x in tensors])


class _HostReadGuard(TorchFunctionMode):
    """Rejects the reads of a tensor's memory that bypass torch's dispatcher, and that would pass for constants."""

    def __init__(self, tracer: _Tracer):
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in HOST_READS and self._tracer.is_variable(args[0]):
            raise TracingError("a computation outside torch")
        return function(*args, **(kwargs or {}))
