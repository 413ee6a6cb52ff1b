"""The int8 region around the layers: which cheap nodes join it, and which values are quantized.

There are two kinds of cheap node. *Movers* (views, concats and max pools) only move data, and so
keep their input's scale. Sums and average pools read quantized values and compute floats.
"""

from collections.abc import Collection, Iterator, Set

from fusion_backend.graph import Graph, Node
from fusion_backend.graph.graph import parts_of
from fusion_backend.ops import POOLS
from fusion_backend.ops.dims import dims_in
from fusion_backend.quantization.sites import Site

_MOVERS = ("max_pool", "adaptive_max_pool", "concat", "stack")


def _is_mover(node: Node) -> bool:
    return all(x.op in _MOVERS or x.kind == "view" for x in parts_of(node))


def _is_cheap(node: Node) -> bool:
    if node.dtype != "float32" or (node._fusion and node._fusion.kernel):
        return False
    if not node.inputs or any(x.is_constant or x.dtype != "float32" for x in node.inputs):
        return False
    if _is_mover(node):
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


class Int8Region:
    """`sites` have calibrated scales. `kept` names the nodes that stay float32.

    A `mismatched` value is quantized only for the layers that multiply it.
    """

    def __init__(
        self,
        graph: Graph,
        sites: Collection[Site],
        kept: Collection[str],
        mismatched: Set[Node],
        *,
        is_full: bool,
    ) -> None:
        self._graph, self._sites = graph, {site.node: site for site in sites}
        cheap = {x for x in graph.nodes if x.name not in kept and _is_cheap(x)}
        cheap = {x for x in cheap if mismatched.isdisjoint(x.inputs)}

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
        self.movers = dict.fromkeys(filter(_is_mover, self.cheap))
        # The concats that are int8 though not only layers read them, as `full` allows.
        joins = (x for x in self.movers if len(x.inputs) > 1)
        self.boundary_concats = [x for x in joins if x not in taken or x not in leading]
        read = [*(site.source for site in sites), *(x for node in self.cheap for x in node.inputs)]
        self.quantized = dict.fromkeys([*read, *self.movers])
        # An addend is read as bytes where that spares its producer from writing floats too.
        self._addends = (fed if is_full else fed & taken & self.quantized.keys()) - mismatched
        self.quantized |= {x: None for site in sites for x in site.addends if x in self._addends}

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
        """The quantized values, grouped by the movers that make them share one scale."""
        seen: set[Node] = set()
        for start in self.quantized:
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
        """Whether only movers read its bytes. Its range then matters only through theirs."""
        if value in self.movers and self.is_read_as_floats(value):
            return False
        readers = self._graph.readers(value)
        return all(x in self.movers for x in readers if self.reads_bytes(x, value))
