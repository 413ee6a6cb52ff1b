"""Writing the int8 ops into a graph.

A `quantize` stands in the graph itself, where its readers share it. A fused node has the rest in
its body, which then serves as its subgraph too, so that no float32 weight is kept.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from fusion_backend.graph import Graph, Node
from fusion_backend.graph.build import apply, placeholder
from fusion_backend.graph.graph import parts_of
from fusion_backend.graph.inline import with_bodies
from fusion_backend.ops import LOOKUPS, QUANTIZERS
from fusion_backend.quantization.params import QuantParams
from fusion_backend.quantization.region import Int8Region
from fusion_backend.quantization.sites import Site


@dataclass(frozen=True)
class Int8Layer:
    site: Site
    integers: Node
    scales: Node
    bias: Node | None


class Rewriter:
    def __init__(
        self,
        region: Int8Region,
        params_of: Mapping[Node, QuantParams],
        layers: Mapping[Node, Int8Layer],
        tables: Mapping[Node, Mapping[Node, tuple[Node, Node]]],
    ) -> None:
        """`tables[node]` has the int8 values and scales of the tables that a node reads."""
        self._region, self._params, self._layers, self._tables = (region, params_of, layers, tables)
        self._floats: dict[Node, Node] = {}  # by the old value
        self._bytes: dict[Node, Node] = {}
        self._dequantized: dict[Node, Node] = {}
        self._numbers = {op: itertools.count() for op in QUANTIZERS}

    def rewrite(self, graph: Graph) -> Graph:
        for node in graph.nodes:
            made = self._bytes if node in self._region.movers else self._floats
            made[node] = self._fused(node) if node._fusion else self._plain(node)
        return Graph(graph.inputs, map(self._as_floats, graph.outputs))

    def _named(self, node: Node, origin: Node) -> Node:
        name = f"{node.op}_{next(self._numbers[node.op])}"
        return node.replace(name=name, module_path=origin.module_path)

    def _as_bytes(self, value: Node) -> Node:
        if value not in self._bytes:
            quantized = self._params[value].quantize(self._floats.get(value, value))
            self._bytes[value] = self._named(quantized, value)
        return self._bytes[value]

    def _as_floats(self, value: Node, rounded: bool = False) -> Node:
        if not rounded and value not in self._region.movers:
            return self._floats.get(value, value)
        if value not in self._dequantized:
            dequantized = self._params[value].dequantize(self._as_bytes(value), undo_factors=True)
            self._dequantized[value] = self._named(dequantized, value)
        return self._dequantized[value]

    def _plain(self, node: Node) -> Node:
        if node in self._region.movers:
            return _moving(node, tuple(map(self._as_bytes, node.inputs)))
        reads_bytes = self._region.reads_bytes
        if node in self._layers:
            source = node.inputs[0]
            given = self._as_bytes(source) if reads_bytes(node, source) else self._as_floats(source)
            return self._layer(node, node, given)
        inputs = tuple(self._as_floats(x, reads_bytes(node, x)) for x in node.inputs)
        return self._lookup(node, node, inputs)

    def _fused(self, node: Node) -> Node:
        fusion, reads_bytes = node._fusion, self._region.reads_bytes
        assert fusion is not None
        inputs = tuple(
            self._as_bytes(x) if reads_bytes(node, x) else self._as_floats(x) for x in node.inputs
        )
        if not (node in self._region.cheap or node in self._layers or node in self._tables):
            return node.replace(inputs=inputs)

        site = self._layers[node].site if node in self._layers else None
        twice = site.source if site and self._region.needs_floats_too(node) else None
        inputs += (self._as_floats(twice),) if twice else ()
        stand_ins = [placeholder(x.name, x.dtype, x.shape) for x in inputs]
        floats = stand_ins[: len(node.inputs)]
        for index, old in enumerate(node.inputs):
            if old is twice:
                floats[index] = stand_ins[-1]
            elif reads_bytes(node, old) and node not in self._region.movers:
                dequantized = self._params[old].dequantize(stand_ins[index], undo_factors=True)
                floats[index] = self._named(dequantized, node)

        def convert(part: Node, sources: tuple[Node, ...]) -> Node:
            if node in self._region.movers:
                return _moving(part, sources)
            if site and part is site.layer:
                return self._layer(node, part, stand_ins[node.inputs.index(site.source)])
            return self._lookup(node, part, sources)

        is_flat = parts_of(node) == fusion.body.nodes  # as a layer's is, which is known by identity
        flat = fusion.body if is_flat else with_bodies(fusion.body)
        body = _named_like(Graph(stand_ins, flat.replay(floats, convert)), node)
        return node.replace(
            inputs=inputs,
            dtype=inputs[0].dtype if node in self._region.movers else node.dtype,
            attrs={**node.attrs, "quantized": True},
            _fusion=dataclasses.replace(fusion, subgraph=body, body=body),
        )

    def _layer(self, node: Node, layer: Node, source: Node) -> Node:
        found = self._layers[node]
        params = self._params[found.site.source]
        if params.scale:
            source = params.dequantize(source, undo_factors=False)
        else:
            source = params.quantize(source)
        weight = self._stored(found.integers, found.scales, node)
        inputs = (self._named(source, node), weight, *filter(None, [found.bias]))
        return layer.replace(inputs=inputs)

    def _lookup(self, node: Node, part: Node, inputs: tuple[Node, ...]) -> Node:
        if part.op in LOOKUPS and (stored := self._tables.get(node, {}).get(inputs[0])):
            inputs = (self._stored(*stored, part), *inputs[1:])
        return part.replace(inputs=inputs)

    def _stored(self, integers: Node, scales: Node, origin: Node) -> Node:
        return self._named(apply("dequantize_rows", integers, scales, dtype="float32"), origin)


def _moving(node: Node, inputs: tuple[Node, ...]) -> Node:
    return node.replace(inputs=inputs, dtype=inputs[0].dtype)


def _named_like(body: Graph, node: Node) -> Graph:
    """A body's nodes need no names, and a subgraph's do. Its results keep those that they had."""
    assert node.subgraph is not None
    origins = dict(zip(body.outputs, node.subgraph.outputs, strict=True))
    taken, numbers = {x.name for x in origins.values()}, itertools.count()

    def name(part: Node, inputs: tuple[Node, ...]) -> Node:
        if origin := origins.get(part):
            return part.replace(inputs=inputs, name=origin.name, module_path=origin.module_path)
        own = part.name if part.name not in ("", *taken) else f"{node.name}.{next(numbers)}"
        taken.add(own)
        return part.replace(inputs=inputs, name=own)

    return body.rewrite(name)
