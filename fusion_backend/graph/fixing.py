"""A graph with numbers in place of some of its free dimensions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fusion_backend.graph.graph import Graph
from fusion_backend.graph.node import Node
from fusion_backend.ops.dims import Dim, evaluate, names_in


def with_sizes(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    def fixed(value: Any) -> Any:
        return evaluate(value, {name: sizes.get(name, Dim(name)) for name in names_in(value)})

    def fix(node: Node, inputs: tuple[Node, ...]) -> Node:
        if fusion := node._fusion:
            subgraph, body = (with_sizes(x, sizes) for x in (fusion.subgraph, fusion.body))
            fusion = replace(fusion, subgraph=subgraph, body=body)
        shape, attrs = fixed((node.shape, node.attrs))
        return node.replace(inputs=inputs, shape=shape, attrs=attrs, _fusion=fusion)

    inputs = [fix(node, ()) for node in graph.inputs]
    return Graph(inputs, graph.replay(inputs, fix))
