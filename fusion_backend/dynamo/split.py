"""Cutting a graph into a core that computes, and a tail that gives its results eager's layout.

A fused model returns new, contiguous tensors. The code after a graph break may rely on more: that
a result is a view of an input or of another result, or that it has certain strides. So the core
returns the tensors that own memory, in the order in which they lie, and the tail takes the views.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusion_backend._util.decline import require
from fusion_backend._util.torch_internals import expression_of, hint_of
from fusion_backend.dynamo.admission import AUTOGRAD_SWITCHES, fake_value
from fusion_backend.dynamo.inputs import Inputs
from fusion_backend.importers.torch.mutation import storages


@dataclass(frozen=True)
class Split:
    """Each is a bare `forward`: a GraphModule prints its code whenever a call of it fails."""

    core: Callable[..., Any]  # takes the tensors of `Inputs`, and then its floats
    tail: Callable[[Sequence[Any], Sequence[Any]], Any]  # dynamo's arguments, the core's results


def split(module: fx.GraphModule, inputs: Inputs) -> Split:
    tail = _Tail(module.graph)
    core = fx.Graph()
    values = inputs.declare(core)
    for node in module.graph.nodes:
        if node.op not in ("placeholder", "output") and node.target not in AUTOGRAD_SWITCHES:
            values[node] = core.node_copy(node, values.__getitem__)
    core.output(
        tuple(
            core.call_method("permute", (values[node], order)) if order else values[node]
            for node, order in tail.wanted
        )
    )
    return Split(fx.GraphModule(module, core).forward, fx.GraphModule({}, tail.graph).forward)


class _Tail:
    def __init__(self, source: fx.Graph) -> None:
        self.graph = graph = fx.Graph()
        self.wanted: list[tuple[fx.Node, list[int] | None]] = []  # of the core, with axis orders
        self._arguments, self._results = graph.placeholder("given"), graph.placeholder("results")
        self._positions = {x: i for i, x in enumerate(source.find_nodes(op="placeholder"))}
        self._values: dict[fx.Node, fx.Node] = {}
        graph.output(fx.map_arg(source.output_node().args[0], self._value))

    def _value(self, node: fx.Node) -> fx.Node:
        if node not in self._values:
            self._values[node] = self._make(node)
        return self._values[node]

    def _make(self, node: fx.Node) -> fx.Node:
        if node in self._positions:
            return self._item(self._arguments, self._positions[node])
        value = fake_value(node)
        shared = [x for x in node.all_input_nodes if storages(fake_value(x)) & storages(value)]
        if same := next((source for source in shared if fake_value(source) is value), None):
            return self._value(same)  # the op worked in place, or did nothing
        if shared:
            is_plain = node.op != "call_module" and all(
                source.op != "get_attr" for source in node.all_input_nodes
            )
            require(is_plain, f"{node.name} may return a view, and is not one itself")
            return self.graph.node_copy(node, self._value)

        order = _memory_order(value) if isinstance(value, torch.Tensor) else None
        self.wanted.append((node, order))
        result = self._item(self._results, len(self.wanted) - 1)
        if isinstance(value, torch.Tensor):
            result = self.graph.call_method("contiguous", (result,))
        if order:
            back = [order.index(axis) for axis in range(len(order))]
            result = self.graph.call_method("permute", (result, back))
        return result

    def _item(self, sequence: fx.Node, index: int) -> fx.Node:
        return self.graph.call_method("__getitem__", (sequence, index))


def _memory_order(tensor: torch.Tensor) -> list[int] | None:
    """The axes from the outermost in memory to the innermost. None if that is their own order."""
    strides = [_hint(stride) for stride in tensor.stride()]
    order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
    long_axes = [axis for axis in order if _hint(tensor.shape[axis]) != 1]
    return None if long_axes == sorted(long_axes) else order


def _hint(size: Any) -> int:
    """A typical value. Comparing the symbol itself would make dynamo guard on the outcome."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    expression, hint = expression_of(size), hint_of(size)
    unknown = dict.fromkeys(expression.free_symbols, 1000)
    return int(expression.xreplace(unknown) if hint is None else hint)
