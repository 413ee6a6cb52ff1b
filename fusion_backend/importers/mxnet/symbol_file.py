"""Reading a symbol's JSON, as MXNet 0.8 to 1.9 wrote it."""

import graphlib
import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fusion_backend._util.decline import Decline, require


class Entry(NamedTuple):
    """One output of a node."""

    node: int
    output: int = 0


@dataclass(frozen=True)
class SymbolNode:
    op: str
    name: str
    attrs: Mapping[str, str]
    inputs: tuple[Entry, ...]

    @property
    def is_variable(self) -> bool:
        return self.op == "null"


@dataclass(frozen=True)
class SymbolFile:
    nodes: Sequence[SymbolNode]
    heads: Sequence[Entry]
    order: Sequence[int]  # of the nodes, each after its inputs


def parse_symbol(text: bytes) -> SymbolFile:
    """Raises Decline, with the cause, for anything but a well-formed graph."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Decline(f"it is not JSON, or is cut short ({error})") from None
    is_symbol = isinstance(document, dict) and all(
        isinstance(document.get(key), list) and document[key] for key in ("nodes", "heads")
    )
    require(is_symbol, "it is JSON, but lacks the `nodes` and `heads` of an MXNet symbol")
    count = len(document["nodes"])
    nodes = [_node(index, record, count) for index, record in enumerate(document["nodes"])]
    heads = [_entry("a head", head, count) for head in document["heads"]]
    _add_moving_statistics(nodes)
    return SymbolFile(nodes, heads, _order(nodes))


def _node(index: int, record: Any, count: int) -> SymbolNode:
    fields = {"op": str, "name": str, "inputs": list}
    is_whole = isinstance(record, dict) and all(type(record.get(k)) is t for k, t in fields.items())
    require(is_whole, f"node {index} lacks its `op`, its `name` or its `inputs`")
    op, name = record["op"], record["name"]
    require(f"{op}{name}".isprintable(), f"the name of node {index} is not printable: {name!r}")
    # In 0.8 an operator's parameters are in `param`, and `attr` has only the user's own notes.
    keys = ("attrs", "attr") if op == "null" else ("attrs", "param", "attr")
    attrs: Any = next((record[key] for key in keys if key in record), {})
    are_texts = isinstance(attrs, dict) and all(isinstance(x, str) for x in attrs.values())
    require(are_texts, f"the attributes of node {name!r} are not all strings")
    inputs = tuple(_entry(f"an input of node {name!r}", x, count) for x in record["inputs"])
    return SymbolNode(op, name, attrs, inputs)


def _entry(what: str, numbers: Any, count: int) -> Entry:
    """A third number, where there is one, counts the writes to a variable in training."""
    is_entry = isinstance(numbers, list) and len(numbers) in (2, 3)
    is_entry = is_entry and all(type(n) is int and n >= 0 for n in numbers) and numbers[0] < count
    require(is_entry, f"{what} is {reprlib.repr(numbers)}, which names none of the {count} nodes")
    return Entry(*numbers[:2])


def _add_moving_statistics(nodes: list[SymbolNode]) -> None:
    """Before 0.9, auxiliary states were left out of the graph, and known by their names alone."""
    for index, node in enumerate(list(nodes)):
        if node.op.endswith(("BatchNorm", "BatchNorm_v1")) and len(node.inputs) == 3:
            added = Entry(len(nodes)), Entry(len(nodes) + 1)
            nodes[index] = replace(node, inputs=(*node.inputs, *added))
            nodes += [
                SymbolNode("null", f"{node.name}_moving_{x}", {}, ()) for x in ("mean", "var")
            ]


def _order(nodes: Sequence[SymbolNode]) -> Sequence[int]:
    """The file's own, where that is one to compute in: it keeps few values alive at a time."""
    sources = {index: [x.node for x in node.inputs] for index, node in enumerate(nodes)}
    if all(x < index or not sources[x] for index in sources for x in sources[index]):
        return sorted(sources, key=lambda index: bool(sources[index]))
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        names = [nodes[index].name for index in error.args[1]]
        raise Decline(f"its nodes form a cycle: {reprlib.repr(names)}") from None
