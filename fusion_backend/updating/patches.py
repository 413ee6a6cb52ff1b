"""New rows, written in place into a table and into all that a binding made of it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from numpy.lib.array_utils import byte_bounds

from fusion_backend.calling.definition import Definition, live_definitions
from fusion_backend.graph import Array, Graph, Node
from fusion_backend.graph.node import Formula
from fusion_backend.graph.recipes import patch_of
from fusion_backend.graph.remaking import Remaker, identity
from fusion_backend.graph.weights import constants_of, with_ancestors
from fusion_backend.ops import ALL_OPS, LOOKUPS
from fusion_backend.runtime.context import Context

# The inputs that a kernel reads as they lie, or through `Context.packed`, and in no other way.
_READ_AT_EACH_CALL = dict.fromkeys(LOOKUPS, ("weight", "weight_scales")) | {
    "index": ("input",),
    "gather": ("input",),
    "linear": ("weight", "bias"),
    "linear_topk": ("operands",),
}


class Write(NamedTuple):
    array: Array
    index: Any
    values: Array


class _Memory(NamedTuple):
    start: int
    stop: int
    constant: Node


_memories: "WeakKeyDictionary[Graph, list[_Memory]]" = WeakKeyDictionary()


def writes_for(
    own_symbols: Sequence[Definition], context: Context, remaker: Remaker, has_torch_ops: bool
) -> dict[str, list[Write]]:
    """What puts each table's new rows in place. A table for which nothing can is left out.

    `own_symbols` are those that only the model has: that of `context`, and any that it replaces.
    No plan may be made, and no Symbol handed out, until the writes are done.
    """
    graphs = (own_symbols[0]._graph, *context.graphs)
    read = [x for graph in graphs for x in constants_of(graph)]
    constants = with_ancestors([*read, *context.packed_constants()])
    own = list(_memory_of(constants))
    others = [
        x for found in live_definitions() if found not in own_symbols for x in _held_by(found)
    ]

    refused = {x for graph in context.graphs for x in _built_into_plans(graph, remaker)}
    refused.update(*map(remaker.changes, context.inspected))
    if has_torch_ops:  # which keep their own copy of a constant that is computed on demand
        lowered = (x for graph in context.graphs for x in constants_of(graph))
        refused.update(*(remaker.changes(x) for x in lowered if x._data is None))
    writes: dict[str, list[Write]] = {}
    for start, stop, node in own:
        if not (names := remaker.changes(node)) or names <= refused:
            continue
        is_shared = any(x.start < stop and start < x.stop for x in others) or any(
            x.start < stop and start < x.stop and identity(x.constant) != identity(node)
            for x in own
        )
        array = None if is_shared else _writable(node.value)
        if array is None or not (write := _write(node, array, remaker)):
            refused |= names
        else:
            writes.setdefault(min(names), []).append(write)
    return {name: found for name, found in writes.items() if name not in refused}


def _write(node: Node, array: Array, remaker: Remaker) -> Write | None:
    if rows := remaker.rows(node):
        return Write(array, *rows)
    if (recipe := node._recipe) is None or isinstance(recipe.function, Formula):
        return None
    parts = [found for x in recipe.sources if remaker.changes(x) and (found := remaker.rows(x))]
    patch = patch_of(recipe.function)
    if not patch or len(parts) < len(recipe.sources) or len(remaker.changes(node)) > 1:
        return None
    place = patch(array, parts[0].ids, *(x.values for x in parts))
    return place and Write(*place)


def _writable(view: Array) -> Array | None:
    try:
        view.flags.writeable = True
    except ValueError:  # its memory is read-only, as that of an unpickled buffer may be
        return None
    return view


def _built_into_plans(graph: Graph, remaker: Remaker) -> Iterator[str]:
    """The updated weights of which a plan or a stage may hold something that has no recipe."""
    varying = set(graph.inputs)  # any other node is computed once, as a plan is made
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.add(node)
        for place, source in enumerate(node.inputs):
            if source.is_constant and not (node in varying and _is_read_at_each_call(node, place)):
                yield from remaker.changes(source)
    for node in filter(lambda x: x.is_constant, graph.outputs):
        yield from remaker.changes(node)


def _is_read_at_each_call(node: Node, place: int) -> bool:
    names = _READ_AT_EACH_CALL.get(node.op)
    return names is not None and ALL_OPS[node.op].input_at(place).name in names


def _held_by(symbol: Definition) -> list[_Memory]:
    if (graph := symbol._graph) not in _memories:
        _memories[graph] = list(_memory_of(with_ancestors(constants_of(graph))))
    return _memories[graph]


def _memory_of(constants: Iterable[Node]) -> Iterator[_Memory]:
    return (_Memory(*byte_bounds(x._data), x) for x in constants if x._data is not None)
