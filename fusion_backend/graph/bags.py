"""Inputs that hold ragged bags: flat ids, and the offsets at which each row's bag starts."""

from dataclasses import dataclass

from fusion_backend.graph.build import placeholder
from fusion_backend.graph.graph import Graph
from fusion_backend.graph.inline import unfused
from fusion_backend.graph.node import Node
from fusion_backend.ops.dims import Dim, evaluate, names_in


@dataclass(frozen=True)
class Bags:
    """By their positions among the inputs."""

    offsets: int
    values: tuple[int, ...]  # the ids, and any weights that go with them
    closed: bool  # whether a last offset ends the last bag


def without_bags(graph: Graph) -> tuple[Graph, tuple[Bags, ...]]:
    """The graph with an input in place of each pooled bag, and the inputs that it no longer needs.

    Whether that graph's rows are independent then says the same of this one. The graph comes back
    as it is unless the bags are inputs, of which nothing else reads the values or the length.
    """
    plain = unfused(graph)
    pooled = [node for node in plain.nodes if node.op == "ragged_embedding_bag"]
    values: dict[Node, set[Node]] = {}
    closed: dict[Node, bool] = {}
    for node in pooled:
        ids, offsets, *scales = map(_uncast, node.inputs[1:])
        values.setdefault(offsets, set()).update([ids, *scales])
        is_same_form = closed.setdefault(offsets, node.attrs["closed"]) == node.attrs["closed"]
        if not (is_same_form and _is_fixed(node.inputs[0])):
            return graph, ()
    flat = [node for group in values.values() for node in group]
    ragged = {*values, *flat}
    if not pooled or len(ragged) < len(values) + len(flat) or not ragged <= set(plain.inputs):
        return graph, ()

    # Where only closed offsets give the number of rows, their size is renamed so that it is that.
    sizes = {name: Dim(name) for x in (*plain.inputs, *plain.nodes) for name in names_in(x.shape)}
    for offsets, is_closed in closed.items():
        if is_closed and isinstance(size := offsets.shape[0], Dim) and size.is_name:
            sizes[size.text] = size + 1
    new = {
        node: placeholder(node.name, node.dtype, evaluate(node.shape, sizes))
        for node in (*plain.inputs, *pooled)
        if node not in ragged
    }
    inputs = list(new.values())
    for node in plain.nodes:
        if node not in new:
            sources = tuple(new.get(source, source) for source in node.inputs)
            new[node] = node.replace(inputs=sources, shape=evaluate(node.shape, sizes))
    try:
        rest = Graph(inputs, [new.get(node, node) for node in plain.outputs])
    except ValueError:  # it reads the ids or the offsets in another way too
        return graph, ()
    lengths = [node.shape[0] for node in flat]
    used = names_in([(node.shape, node.attrs) for node in (*rest.inputs, *rest.nodes)])
    if not all(isinstance(x, Dim) and x.is_name and x.text not in used for x in lengths):
        return graph, ()
    place = plain.inputs.index
    return rest, tuple(
        Bags(place(offsets), tuple(sorted(map(place, group))), closed[offsets])
        for offsets, group in values.items()
    )


def _uncast(node: Node) -> Node:
    is_exact = node.op == "cast" and node.dtype == "int64" and node.inputs[0].dtype == "int32"
    return node.inputs[0] if is_exact else node


def _is_fixed(node: Node) -> bool:
    """Whether a table is the same in every call."""
    return node.op != "input" and not names_in(node.shape) and all(map(_is_fixed, node.inputs))
