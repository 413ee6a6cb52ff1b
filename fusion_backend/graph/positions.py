"""Which integers follow from positions alone, as `start + step * index` along one axis.

Models reach such values by long ways. To find where one packed text ends and the next begins, they
take the differences of arange(length) and add up the places where those are not 1, which gives 0.
"""

import operator
from typing import Any, NamedTuple

from fusion_backend.graph.graph import Graph
from fusion_backend.graph.node import Node
from fusion_backend.ops import OPS

POSITION_DTYPES = ("int32", "int64")  # no position overflows these


class Progression(NamedTuple):
    start: Any  # a size
    step: int = 0
    axis: int | None = None  # None where the step is 0


def progressions(graph: Graph) -> dict[Node, Progression]:
    found: dict[Node, Progression] = {}
    for node in graph.nodes:
        for x in node.inputs:
            if x.is_constant and x.shape == () and x.dtype in POSITION_DTYPES:
                found[x] = Progression(int(x.value))
        is_known = node.dtype in (*POSITION_DTYPES, "bool") and all(x in found for x in node.inputs)
        if is_known and (result := _progression(node, [found[x] for x in node.inputs])):
            varies = result.step and result.axis is not None and node.shape[result.axis] != 1
            found[node] = result if varies else Progression(result.start)
    return found


def _progression(node: Node, operands: list[Progression]) -> Progression | None:
    attrs = node.attrs
    if node.op == "arange":
        is_whole = type(attrs["step"]) is int and not isinstance(attrs["start"], float)
        return Progression(attrs["start"], attrs["step"], 0) if is_whole else None
    if node.op == "full" and type(attrs["value"]) is int and node.dtype != "bool":
        return Progression(attrs["value"])
    if node.op not in OPS or not operands:
        return None
    first = operands[0]
    if node.op == "concat":
        return _joined(node, operands)
    if node.op == "index":
        return _indexed(node, operands)
    if node.op == "cumsum":
        return first if first == Progression(0) else None
    if node.op == "slice" and first.axis == attrs["axis"]:
        if not all(type(attrs[name]) is int and attrs[name] >= 0 for name in ("start", "step")):
            return None
        start = first.start + first.step * attrs["start"]
        return Progression(start, first.step * attrs["step"], first.axis)

    axes = {
        OPS[node.op].axis(node, i, x.axis) for i, x in enumerate(operands) if x.axis is not None
    }
    if None in axes or len(axes) > 1:
        return None
    axis = next(iter(axes), None)
    if node.op in ("eq", "ne"):
        starts = [x.start for x in operands if not x.step and type(x.start) is int]
        return Progression(int(getattr(operator, node.op)(*starts))) if starts[1:] else None
    if node.kind == "view" or (node.op == "cast" and node.dtype != "bool"):
        return first._replace(axis=axis)
    if node.op in ("add", "sub") and node.dtype != "bool":
        combine, second = getattr(operator, node.op), operands[1]
        return Progression(
            combine(first.start, second.start), combine(first.step, second.step), axis
        )
    return None


def _joined(node: Node, parts: list[Progression]) -> Progression | None:
    """Each part must go on where the last one ended."""
    axis, start, step = node.attrs["axis"], parts[0].start, parts[-1].step
    for part, source in zip(parts, node.inputs, strict=True):
        size = source.shape[axis]
        if part != (Progression(start) if size == 1 else (start, step, axis)):
            return None
        start = start + step * size
    return Progression(parts[0].start, step, axis)


def _indexed(node: Node, operands: list[Progression]) -> Progression | None:
    """Each index must count through its whole axis, so that none is out of range."""
    (source, *indices), axes = operands, node.attrs["axes"]
    for index, given, axis in zip(indices, node.inputs[1:], axes, strict=True):
        count = 1 if index.axis is None else given.shape[index.axis]
        if index[:2] != (0, int(count != 1)) or count != node.inputs[0].shape[axis]:
            return None
    if source.axis is None:
        return source
    position, own = 0, source.axis
    if source.axis in axes:
        position = 1 + axes.index(source.axis)
        own = operands[position].axis or 0
    return source._replace(axis=OPS["index"].axis(node, position, own))
