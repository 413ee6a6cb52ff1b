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
    addends: frozenset[Node] = frozenset()  # those that the rest of the body only adds
    rereads_source: bool = False  # whether the rest of the body reads the source too

    @property
    def axis(self) -> int:
        """That of the source's channels."""
        return 1 if self.layer.op == "conv" else len(self.source.shape) - 1

    @property
    def weight(self) -> Node:
        return self.layer.input("weight")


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
        return Site(node, layer, source)

    body = fusion.body
    is_first = not others and parts_of(node) == body.nodes and source in body.inputs
    require(is_first, f"its layers are part of {fusion.pattern}")
    outer = dict(zip(body.inputs, node.inputs, strict=True))
    later = {x: [part for part in body.readers(x) if part is not layer] for x in body.inputs}
    addends = frozenset(outer[x] for x in body.inputs if _is_only_added(x, later[x]))
    return Site(node, layer, outer[source], addends, bool(later[source]))


def _is_only_added(value: Node, readers: Collection[Node]) -> bool:
    is_added = all(x.op == "add" and x.shape == value.shape for x in readers)
    return bool(readers) and is_added and value.dtype == "float32"


def is_mover(node: Node) -> bool:
    return all(x.op in _MOVERS or x.kind == "view" for x in parts_of(node))


def _is_cheap(node: Node) -> bool:
    if node.dtype != "float32" or (node._fusion and node._fusion.kernel):
        return False
    if not node.inputs or any(x.is_constant or x.dtype != "float32" for x in node.inputs):
        return False
    if is_mover(node):
        return not any(x.is_constant for part in parts_of(node) for x in part.inputs)
    return _is_sum(node) or (node.op in POOLS and not any(dims_in(node.attrs)))


def _is_sum(node: Node) -> bool:
    """Whether it adds its inputs, and then at most applies functions to that."""
    first, *rest = parts = parts_of(node)
    return (
        first.op == "add"
        and all(x.shape == first.shape and not x.is_constant for x in first.inputs)
        and all(part.kind == "elementwise" for part in rest)
        and all(x.is_constant or x in parts for part in rest for x in part.inputs)
    )


class Extent:
    """`sites` have calibrated scales. `kept` names the nodes that stay float32."""

    def __init__(
        self, graph: Graph, sites: Collection[Site], kept: Collection[str], *, is_full: bool
    ) -> None:
        self._graph, self._sites = graph, {site.node: site for site in sites}
        cheap = {x for x in graph.nodes if x.name not in kept and _is_cheap(x)}

        fed = set(self._sites)  # the values that come from int8 layers alone
        for node in graph.nodes:
            if node in cheap and fed.issuperset(node.inputs):
                fed.add(node)
        # What else is added may be a mask, and a view of floats costs nothing as it is.
        cheap = {x for x in cheap if x in fed or not (_is_sum(x) or x.kind == "view")}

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
        if not (site := self._sites.get(reader)):
            return False
        return value in site.addends or (value is site.source and not site.rereads_source)

    def reads_bytes(self, reader: Node, value: Node) -> bool:
        return self._multiplies(reader, value) or self.passes_on_bytes(reader, value)

    def passes_on_bytes(self, reader: Node, value: Node) -> bool:
        """Whether it moves, pools or adds the value's bytes, so that every channel counts."""
        is_addend = reader in self._sites and value in self._sites[reader].addends
        return reader in self.cheap or (is_addend and value in self._addends)

    def needs_floats_too(self, node: Node) -> bool:
        """Whether a layer's source, as in `x * layer(x)`, is also read as it was."""
        site = self._sites.get(node)
        return bool(site and site.rereads_source and not self.passes_on_bytes(node, site.source))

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

    def is_read_as_floats(self, value: Node) -> bool:
        return self._graph.is_output(value) or not all(
            self.passes_on_bytes(x, value)
            or (self._multiplies(x, value) and not self.needs_floats_too(x))
            for x in self._graph.readers(value)
        )

    def is_only_moved(self, value: Node) -> bool:
        """Then its range need not be kept: clipping it clips what it becomes, and no more."""
        if value in self.movers and self.is_read_as_floats(value):
            return False
        readers = self._graph.readers(value)
        return all(x in self.movers for x in readers if self.reads_bytes(x, value))
