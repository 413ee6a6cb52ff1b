"""Where constants come from.

A named weight is a constant with a name and no recipe. Every constant that is made from one, by
folding, merging, packing or quantizing, has a `Recipe`, so it can be made again from other values.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import numpy as np

from fusion_backend.graph.graph import Graph
from fusion_backend.graph.node import Array, Node, Recipe, noting_reads
from fusion_backend.ops import dtypes
from fusion_backend.ops.dims import Shape


@dataclasses.dataclass(frozen=True)
class Weight:
    """An entry of the model's `state_dict`, which the graph may or may not read."""

    dtype: str
    shape: Shape
    tied_to: str = ""  # the name under which the graph knows it, if that is another
    why_frozen: str = ""  # why the graph is right for one value alone
    digest: str = ""  # of that value, where it is known


Weights: TypeAlias = Mapping[str, Weight]


def freezing(weights: Weights, constants: Iterable[Node], reason: str) -> Weights:
    """`weights`, with those behind `constants` frozen at their present values."""
    frozen = {
        name: Weight(x.dtype, x.shape, "", reason, "" if x._data is None else digest(x.value))
        for name, x in origins(constants).items()
        if name not in weights or not weights[name].why_frozen
    }
    return {**weights, **frozen} if frozen else weights


def digest(array: Array) -> str:
    return hashlib.sha256(raw_bytes(array)).hexdigest()


def raw_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def computed(
    function: Callable[..., Array],
    *sources: Node,
    dtype: str | None = None,
    name: str | None = None,
    note: str = "",
    value: Array | None = None,
) -> Node:
    """Like `derived`, but computed now and held. `value` is the result, if that is at hand."""
    if value is None:
        with np.errstate(all="ignore"), noting_reads():  # the recipe accounts for these
            value = function(*(source.value for source in sources))
    array = dtypes.encoded(value, dtype or value.dtype.name)
    name, recipe = sources[0].name if name is None else name, Recipe(function, sources, note)
    return Node(
        "constant", (), {}, array.dtype.name, array.shape, name, _data=array, _recipe=recipe
    )


def is_vector(node: Node) -> bool:
    return sum(size != 1 for size in node.shape) <= 1


def without_sources(node: Node, released: dict[Node, Node] | None = None) -> Node:
    """The same constant, whose recipe names the matrices that it came from, and holds only vectors.

    To make it again then takes new values for all of those. Constants that are given one dict as
    `released` share the sources that they have in common.
    """
    known = {} if released is None else released

    def release(source: Node) -> Node:
        if source not in known and origins([source]):  # no update could supply any other
            bare = source if is_vector(source) else source.replace(_data=None)
            known[source] = without_sources(bare, known)
        return known.get(source, source)

    return with_sources(node, release)


def with_sources(node: Node, change: Callable[[Node], Node]) -> Node:
    if (recipe := node._recipe) is None:
        return node
    sources = tuple(map(change, recipe.sources))
    return node.replace(_recipe=dataclasses.replace(recipe, sources=sources))


def with_ancestors(constants: Iterable[Node]) -> list[Node]:
    """These constants, and all those that they were made from."""
    found: dict[Node, None] = {}
    pending = list(constants)[::-1]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += node._recipe.sources[::-1] if node._recipe else ()
    return list(found)


def origins(constants: Iterable[Node]) -> dict[str, Node]:
    """The named weights that these constants are, or were made from: held, where any is."""
    found: dict[str, Node] = {}
    for node in with_ancestors(constants):
        if node.name and not node._recipe and found.setdefault(node.name, node)._data is None:
            found[node.name] = node
    return found


def constants_of(graph: Graph) -> list[Node]:
    """The graph's constants, including those in the subgraphs and bodies of its fused nodes."""
    found = [x for node in graph.nodes for x in node.inputs if x.is_constant]
    for fusion in (node._fusion for node in graph.nodes if node._fusion):
        found += [*constants_of(fusion.subgraph), *constants_of(fusion.body)]
    return list(dict.fromkeys([*found, *(x for x in graph.outputs if x.is_constant)]))
