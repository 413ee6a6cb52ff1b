"""Layers that read one input, such as attention's Q, K and V, as one layer and slices of it."""

from collections.abc import Hashable

import numpy as np

from fusion_backend.graph import Array, Graph, Node, dtypes
from fusion_backend.graph.build import apply, constant
from fusion_backend.graph.node import Recipe
from fusion_backend.graph.weights import computed
from fusion_backend.ops import ATTENTIONS
from fusion_backend.runtime.groups import rewrite

_FLOATS = dtypes.LOW_FLOATS | {"float32"}


def merge_sibling_layers(graph: Graph) -> Graph:
    families: dict[Hashable, list[Node]] = {}
    for node in graph.nodes:
        if _can_merge(graph, node):
            families.setdefault(
                (node.inputs[0], *node.inputs[4:], *node.attrs.values()), []
            ).append(node)
    siblings = {node: family for family in families.values() if family[1:] for node in family}
    merged: dict[Node, Node] = {}

    def merge(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if (family := siblings.get(node)) is None:
            return None
        if node is family[0]:
            merged[node] = _one_layer(family, inputs[0])
        start = sum(map(_width, family[: family.index(node)]))
        axis, stop, whole = len(node.shape) - 1, start + _width(node), merged[family[0]]
        return apply("slice", whole, shape=node.shape, axis=axis, start=start, stop=stop, step=1)

    return rewrite(graph, merge) if siblings else graph


def is_plain_layer(node: Node) -> bool:
    """Whether `node` is an FC in float32 or less whose weights are known."""
    if node.op != "linear" or node.inputs[0].is_constant:
        return False
    return all(x.is_constant and x.dtype in _FLOATS for x in node.inputs[1:])


def _can_merge(graph: Graph, node: Node) -> bool:
    """Its readers must take a strided view for nothing, and it must have no post-op to lose."""
    readers = graph.readers(node)
    takes_views = all(x.kind == "view" or x.op in {*ATTENTIONS, "matmul"} for x in readers)
    is_layer = is_plain_layer(node) or node.op == "int8_linear"
    return is_layer and takes_views and not graph.is_output(node)


def _width(layer: Node) -> int:
    width = layer.inputs[1].shape[0]
    assert isinstance(width, int)
    return width


def _one_layer(family: list[Node], source: Node) -> Node:
    first, width = family[0], sum(map(_width, family))
    weights = tuple(x.input("weight") for x in family)
    recipe = Recipe(_stacked, weights, f"{len(family)} sibling layers merged")
    inputs = [
        source,
        weights[0].replace(shape=(width, *weights[0].shape[1:]), _data=None, _recipe=recipe),
    ]
    for name in ("weight_scales", "bias") if first.op == "int8_linear" else ("bias",):
        if any(parts := [x.optional_input(name) for x in family]):
            given = (
                part or constant(np.zeros(_width(x))) for x, part in zip(family, parts, strict=True)
            )
            inputs.append(computed(_stacked_floats, *given))
    return first.replace(inputs=(*inputs, *first.inputs[4:]), shape=(*first.shape[:-1], width))


def _stacked(*weights: Array) -> Array:
    return np.concatenate(weights)


def _stacked_floats(*vectors: Array) -> Array:
    return np.concatenate(vectors, dtype=np.float32, casting="unsafe")
