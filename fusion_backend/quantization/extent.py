"""Which nodes compute in int8, and which values are held in it.

Layers are the heavy nodes. The cheap ones are *movers*, which hand bytes on under the scale that
they came with, and sums and average pools, which read bytes and compute floats.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from fusion_backend.decline import Decline, require
from fusion_backend.graph import Graph, Node, int8
from fusion_backend.graph.dims import dims_in
from fusion_backend.graph.ops import POOLS

_WEIGHTED = ("linear", "conv", "conv_transpose")
_MOVERS = ("max_pool", "adaptive_max_pool", "concat", "stack")


@dataclass(frozen=True, eq=False)
class Site:
    """A node of the graph that is a layer, or a fused node around one."""

    node: Node
    layer: Node  # in its body
    source: Node  # the value of the graph that the layer reads
    addends: frozenset[Node]  # and those that are only added to its result

    @property
    def axis(self) -> int:
        """That of the source's channels."""
        return 1 if self.layer.op == "conv" else len(self.source.shape) - 1


def parts_of(node: Node) -> tuple[Node, ...]:
    """What a node computes: the nodes of its body, or itself."""
    if node._fusion is None:
        return (node,)
    return tuple(part for inner in node._fusion.body.nodes for part in parts_of(inner))


def has_layer(node: Node) -> bool:
    return any(part.op in _WEIGHTED for part in parts_of(node))


def site_of(node: Node, *, is_dynamic: bool) -> Site:
    """For a node that has a layer. It declines one that cannot be quantized."""
    fusion = node._fusion
    require(not (fusion and fusion.kernel), "it runs in a Python kernel")
    layer, *others = (part for part in parts_of(node) if part.op in _WEIGHTED)
    require(layer.dtype == "float32", f"it is {layer.dtype}, not float32")
    require(layer.op != "conv_transpose", "a transposed convolution has no int8 kernel")
    source, *weights = layer.inputs
    require(all(x.is_constant for x in weights), "its weights are computed at run time")
    if reason := int8.why_no_kernel(layer):
        raise Decline(reason)
    require(layer.op == "linear" or not is_dynamic, "a convolution needs calibrated scales")
    require(not source.is_constant, "its input is a constant")
    require(all(np.isfinite(x.value).all() for x in weights), "its weights hold NaN or inf")
    if fusion is None:
        return Site(node, layer, source, frozenset())

    body = fusion.body
    is_first = not others and parts_of(node) == body.nodes and source in body.inputs
    require(is_first, f"its layers are part of {fusion.pattern}")
    outer = dict(zip(body.inputs, node.inputs, strict=True))
    addends = (x for x in body.inputs if _is_only_added(body, x))
    return Site(node, layer, outer[source], frozenset(outer[x] for x in addends))


def _is_only_added(graph: Graph, value: Node) -> bool:
    is_added = all(x.op == "add" and x.shape == value.shape for x in graph.readers(value))
    return is_added and value.dtype == "float32"


def is_mover(node: Node) -> bool:
    return all(x.op in _MOVERS or x.kind == "view" for x in parts_of(node))


def _is_cheap(node: Node) -> bool:
    if node.dtype != "float32" or (node._fusion and node._fusion.kernel):
        return False
    if not node.inputs or any(x.is_constant or x.dtype != "float32" for x in node.inputs):
        return False
    parts = parts_of(node)
    if is_mover(node):
        return not any(x.is_constant for part in parts for x in part.inputs)
    first = parts[0]
    is_sum = first.op == "add" and all(x.shape == first.shape for x in first.inputs)
    if is_sum and not any(x.is_constant for x in first.inputs):
        return all(x.kind == "elementwise" for x in parts)
    return node.op in POOLS and not any(dims_in(node.attrs))


class Extent:
    """`sites` have calibrated scales. `kept` names the nodes that stay float32."""

    def __init__(
        self, graph: Graph, sites: Collection[Site], kept: Collection[str], *, is_full: bool
    ) -> None:
        self._graph, self._sites = graph, {site.node: site for site in sites}
        cheap = {x for x in graph.nodes if x.name not in kept and _is_cheap(x)}

        fed = set(self._sites)  # the values that come from int8 layers alone
        fed.update(x for x in graph.nodes if x in cheap and fed.issuperset(x.inputs))
        taken, leading = set[Node](), set[Node]()  # all their readers take bytes; one needs them
        for value in reversed((*graph.inputs, *graph.nodes)):
            readers = graph.readers(value)
            if not graph.is_output(value) and all(
                self._can_take(x, value) or (x in cheap and x in taken) for x in readers
            ):
                taken.add(value)
            if any(self._multiplies(x, value) or (x in cheap and x in leading) for x in readers):
                leading.add(value)

        def is_int8(node: Node) -> bool:
            is_between = (node in fed, node in taken and node in leading)
            return any(is_between) if is_full and node.kind != "view" else all(is_between)

        self.cheap = {node: None for node in graph.nodes if node in cheap and is_int8(node)}
        self.movers = dict.fromkeys(filter(is_mover, self.cheap))
        coded = [*(site.source for site in sites), *(x for node in self.cheap for x in node.inputs)]
        self.coded = dict.fromkeys([*coded, *self.movers])
        # An addend is read as bytes where that spares its producer from writing floats too.
        self._addends = fed if is_full else fed & taken & self.coded.keys()
        self.coded.update({x: None for site in sites for x in site.addends if x in self._addends})

    def _multiplies(self, reader: Node, value: Node) -> bool:
        return reader in self._sites and self._sites[reader].source is value

    def _can_take(self, reader: Node, value: Node) -> bool:
        is_addend = reader in self._sites and value in self._sites[reader].addends
        return is_addend or self._multiplies(reader, value)

    def reads_bytes(self, reader: Node, value: Node) -> bool:
        if reader in self.cheap or self._multiplies(reader, value):
            return True
        return self._can_take(reader, value) and value in self._addends

    def groups(self) -> Iterator[list[Node]]:
        """The coded values, grouped by the movers that make them share one scale."""
        seen: set[Node] = set()
        for start in self.coded:
            group, pending = [], [start]
            while pending:
                if (value := pending.pop()) not in seen:
                    seen.add(value)
                    group.append(value)
                    pending += value.inputs if value in self.movers else ()
                    pending += (x for x in self._graph.readers(value) if x in self.movers)
            if group:
                yield group

    def is_only_moved(self, value: Node) -> bool:
        """Then its range need not be kept: clipping it clips what it becomes, and no more."""
        readers = [x for x in self._graph.readers(value) if self.reads_bytes(x, value)]
        is_read_as_floats = value in self.movers and (
            self._graph.is_output(value) or len(readers) < len(self._graph.readers(value))
        )
        return not is_read_as_floats and all(x in self.movers for x in readers)
