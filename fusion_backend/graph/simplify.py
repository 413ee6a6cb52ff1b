"""Passes that every captured graph gets. Dead nodes need none: a Graph never holds them."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import numpy as np

from fusion_backend.graph import weights
from fusion_backend.graph.build import (
    constant,
    derived,
    is_literal,
    placeholder,
    reshape,
    transpose,
)
from fusion_backend.graph.graph import Graph
from fusion_backend.graph.node import Array, Formula, Node, Recipe
from fusion_backend.ops import dtypes
from fusion_backend.ops.dims import dims_in

# The value of a node whose inputs are constants: a sequence for a tuple, None if it has none.
Evaluator: TypeAlias = Callable[[Node], Array | Sequence[Array] | None]

_MAX_FOLD_GROWTH = 1 << 22  # elements; what grows by more stays a node, and is not stored


def simplify(graph: Graph, evaluator: Evaluator, *, merge_common: bool) -> Graph:
    if merge_common:
        graph = merge_common_nodes(graph)
    graph = fold_constants(squeeze_columns(find_layers(graph)), evaluator)
    return number_nodes(unflatten_layers(graph))


def merge_common_nodes(graph: Graph) -> Graph:
    """Keep one of the nodes that compute the same from the same values and parameters."""
    seen: dict[Hashable, Node] = {}

    def merge(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.attrs.get("impure"):
            return None
        # repr tells 1 from 1.0 and 0.0 from -0.0, which == does not.
        meaning = node.op, repr(node.attrs), node.dtype, node.shape, node._autocast_off
        key = (*meaning, *map(_identity, inputs))
        if key not in seen:
            seen[key] = node.replace(inputs=inputs)
        return seen[key]

    return graph.rewrite(merge)


def _identity(node: Node) -> Hashable:
    """Literals are told apart by value. Two parameters differ even where their values agree."""
    return (node.dtype, node.value.tobytes()) if is_literal(node) else node


def find_layers(graph: Graph) -> Graph:
    """x @ w + b and w @ x[..., None] are a `linear`, where w and b are or will fold to constants.

    This runs before folding, so that x @ w.T reads w itself and not a copy of it.
    """
    known: set[Node] = set()
    for node in graph.nodes:
        if all(x.is_constant or x in known for x in node.inputs) and _can_fold(node):
            known.add(node)

    def is_known(node: Node, rank: int) -> bool:
        return len(node.shape) == rank and (node.is_constant or node in known)

    def rewrite(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.op == "matmul" and is_known(node.input("other"), 2):
            return node.replace(op="linear", inputs=(inputs[0], transpose(inputs[1])))
        if node.op == "matmul" and is_known(node.input("input"), 2) and node.shape[-1] == 1:
            operands = _squeezed(inputs[1]), inputs[0]
            return reshape(
                node.replace(op="linear", inputs=operands, shape=node.shape[:-1]), node.shape
            )
        for side in (0, 1) if node.op == "add" else ():
            product, bias, layer = node.inputs[side], node.inputs[1 - side], inputs[side]
            is_bare = (product.op, layer.op) == ("matmul", "linear") and graph.is_private(product)
            if is_bare and is_known(bias, 1) and bias.shape == layer.shape[-1:]:
                return layer.replace(inputs=(*layer.inputs, inputs[1 - side]))
        return None

    return graph.rewrite(rewrite)


def _squeezed(column: Node) -> Node:
    return reshape(column, column.shape[:-1])


def squeeze_columns(graph: Graph) -> Graph:
    """Elementwise ops on a layer's result as a column [..., n, 1] go next to the layer instead."""
    columns: set[Node] = set()

    def squeeze(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.op == "reshape" and (*inputs[0].shape, 1) == node.shape:
            if inputs[0].op == "linear" and graph.is_private(node.inputs[0]):
                columns.add(node)
        elif node.kind == "elementwise" and any(
            x in columns and x.shape == node.shape for x in node.inputs
        ):
            columns.add(node)
            rows = node.replace(inputs=tuple(map(_squeezed, inputs)), shape=node.shape[:-1])
            return reshape(rows, node.shape)
        return None

    return graph.rewrite(squeeze)


def fold_constants(graph: Graph, evaluator: Evaluator) -> Graph:
    """What follows from constants alone becomes one, with those nodes as its recipe."""
    values: dict[Node, Node] = {}
    tuples: dict[Node, Sequence[Array]] = {}
    for node in graph.nodes:
        if (value := _folded(node, values, tuples, evaluator)) is not None:
            values[node] = value

    @functools.cache
    def with_recipe(node: Node) -> Node:
        return _with_recipe(node, values[node]) if node in values else node

    def fold(node: Node, inputs: tuple[Node, ...]) -> Node:
        pairs = zip(node.inputs, inputs, strict=True)
        is_read = node not in values
        return node.replace(
            inputs=tuple(with_recipe(x) if is_read and x in values else y for x, y in pairs)
        )

    outputs = zip(graph.outputs, graph.replay(graph.inputs, fold), strict=True)
    return Graph(graph.inputs, [with_recipe(old) if old in values else new for old, new in outputs])


def _folded(
    node: Node, values: dict[Node, Node], tuples: dict[Node, Sequence[Array]], evaluator: Evaluator
) -> Node | None:
    if node.op == "getitem" and node.inputs[0] in tuples and _is_static_tensor(node):
        return constant(tuples[node.inputs[0]][node.attrs["index"]], node.dtype)
    inputs = tuple(values.get(source, source) for source in node.inputs)
    is_ready = all(source.is_constant for source in inputs) and _can_fold(node)
    if not is_ready or (value := evaluator(node.replace(inputs=inputs))) is None:
        return None
    if isinstance(value, Sequence):
        tuples[node] = value
        return None
    # A view of a parameter goes on under its name, which errors and reports then show.
    return constant(value, node.dtype, inputs[0].name if node.kind == "view" else "")


def _with_recipe(node: Node, value: Node) -> Node:
    sources = weights.constants_of(Graph((), [node]))
    if not (named := weights.origins(sources)):
        return value
    stand_ins = [placeholder(x.name, x.dtype, x.shape) for x in sources]
    formula = Graph(stand_ins, Graph(sources, [node]).replay(stand_ins, lambda *_: None))
    folded = value.replace(_recipe=Recipe(Formula(formula), tuple(sources)))
    # A lone weight need not be held beside what it became: new values for it are all it takes.
    return weights.without_sources(folded) if len(named) == 1 else folded


def _is_static_tensor(node: Node) -> bool:
    return node.dtype != dtypes.SCALAR and not any(dims_in(node.shape))


def _can_fold(node: Node) -> bool:
    """Whether the node is a constant if its inputs are."""
    if node.op == "dequantize_rows":  # it is there to keep the constant small
        return False
    if node.attrs.get("impure") or not _is_static_tensor(node) or any(dims_in(node.attrs)):
        return False
    return _elements(node) - sum(map(_elements, node.inputs)) <= _MAX_FOLD_GROWTH


def _elements(node: Node) -> int:
    return math.prod(size for size in node.shape if isinstance(size, int))


def unflatten_layers(graph: Graph) -> Graph:
    """reshape(linear(reshape(x))) needs no reshape after it, where that only splits rows.

    That puts the layer next to what follows it, and spares a copy where x is permuted.
    """

    def unflatten(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.op != "reshape" or (layer := inputs[0]).op != "linear":
            return None
        rows = layer.input("input")
        if rows.op != "reshape" or not graph.is_private(node.inputs[0]):
            return None
        if len(rows.shape) != 2 or len(node.shape) < 3 or node.shape[-1] != layer.shape[-1]:
            return None
        source = reshape(rows, (*node.shape[:-1], rows.shape[-1]))
        return layer.replace(inputs=(source, *layer.inputs[1:]), shape=node.shape)

    return graph.rewrite(unflatten)


def number_nodes(graph: Graph) -> Graph:
    """Name each node by its op, and its index among the nodes of that op."""
    counts: Counter[str] = Counter()
    taken = {node.name for node in graph.inputs}

    def number(node: Node, inputs: tuple[Node, ...]) -> Node:
        stem = node.op.split(".")[1] if "." in node.op else node.op
        while (name := f"{stem}_{counts[stem]}") in taken:
            counts[stem] += 1
        taken.add(name)
        return node.replace(inputs=inputs, name=name)

    return graph.rewrite(number)


def fold_amp_casts(graph: Graph) -> Graph:
    """A cast parameter is a constant, to patterns and to kernels. It takes no memory until used."""
    folded: dict[tuple[Node, str], Node] = {}

    def fold(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.op != "amp_cast" or not (source := inputs[0]).is_constant:
            return None
        cast = derived(np.asarray, source, shape=node.shape, dtype=node.dtype)
        return folded.setdefault((source, node.dtype), cast)

    return graph.rewrite(fold) if any(node.op == "amp_cast" for node in graph.nodes) else graph
