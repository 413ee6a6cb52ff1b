"""Values that repeat along some axes, and the ops that keep that up."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusion_backend.graph import Dim, Node, Shape, dtypes
from fusion_backend.graph.build import expand, reshape, results_of
from fusion_backend.ops import ALL_OPS
from fusion_backend.ops.dims import product, quotient


class Repeat(NamedTuple):
    """An axis as [outer, copies, inner], flattened. Attention, for one, merges batch and heads."""

    copies: Any
    outer: Any = 1
    inner: Any = 1

    @property
    def is_whole(self) -> bool:
        return bool(self.outer == self.inner == 1)


@dataclass(frozen=True)
class Shared:
    """`value` holds one copy along each axis of `repeats`."""

    value: Node
    repeats: Mapping[int, Repeat] = field(default_factory=dict)

    @classmethod
    def broadcast(cls, value: Node, shape: Shape) -> "Shared":
        value = reshape(value, (*[1] * (len(shape) - len(value.shape)), *value.shape))
        pairs = enumerate(zip(value.shape, shape, strict=True))
        return cls(value, {axis: Repeat(n) for axis, (own, n) in pairs if own == 1 and n != 1})

    @property
    def whole_axes(self) -> list[int]:
        return [axis for axis, repeat in self.repeats.items() if repeat.is_whole]

    def repeated(self, except_along: Collection[int] = ()) -> Node:
        """The value with its copies."""
        once: list[Any] = []
        copies: list[Any] = []
        shape = []
        for axis, size in enumerate(self.value.shape):
            if axis in except_along or (repeat := self.repeats.get(axis)) is None:
                once, copies = [*once, size], [*copies, size]
                shape.append(size)
                continue
            outer, inner = ([n] if n != 1 else [] for n in repeat[1:])
            once += [*outer, 1, *inner]
            copies += [*outer, repeat.copies, *inner]
            shape.append(repeat.copies if repeat.is_whole else product(repeat))
        if once == copies:
            return self.value
        return reshape(expand(reshape(self.value, once), copies), shape)


def carried(node: Node, operands: Sequence[Shared]) -> Shared | None:
    """The node on one copy, along each axis where its op keeps slices apart and all are alike."""
    if node.op == "reshape":
        return _reshaped(node, operands[0])
    entry, is_tuple = ALL_OPS[node.op], node.dtype == dtypes.TUPLE
    first = node.replace(shape=results_of(node)[0].shape) if is_tuple else node
    places: list[dict[int, int | None]] = [
        {axis: entry.axis(first, position, axis) for axis, size in enumerate(x.shape) if size != 1}
        for position, x in enumerate(node.inputs)
    ]
    found: dict[int | None, set[Repeat | None]] = {}
    for operand, own in zip(operands, places, strict=True):
        for axis, place in own.items():
            found.setdefault(place, set()).add(operand.repeats.get(axis))
    repeats = {
        place: repeat
        for place, (repeat, *others) in found.items()
        if place is not None and repeat and not others
    }
    if not repeats:
        return None

    inputs = [
        operand.repeated([axis for axis, place in own.items() if place in repeats])
        for operand, own in zip(operands, places, strict=True)
    ]
    shape = _one_copy(first.shape, repeats)
    try:  # an operand may have the axis too, though its rule does not carry it
        entry.shape(shape, *(x.shape for x in inputs), **node.attrs)
    except ValueError:
        return None
    value = node.replace(inputs=tuple(inputs), shape=() if is_tuple else shape, _group=None)
    return Shared(value, repeats)


def _reshaped(node: Node, source: Shared) -> Shared | None:
    """Copies stay copies if they lie within one axis, with as many elements outside as before."""
    repeats: dict[int, Repeat] = {}
    kept = []
    for axis, repeat in source.repeats.items():
        outside = product((*node.inputs[0].shape[:axis], repeat.outer))
        for place, size in enumerate(node.shape):
            outer = quotient(outside, product(node.shape[:place]))
            inner = outer and quotient(size, product((outer, repeat.copies)))
            if inner and place not in repeats:
                moved = Repeat(repeat.copies, outer, inner)
                # Fixed repeats within an axis are upsampling or grouped heads, which gain nothing.
                if moved.is_whole or isinstance(repeat.copies, Dim):
                    repeats[place] = moved
                    kept.append(axis)
                break
    if not repeats:
        return None
    return Shared(reshape(source.repeated(kept), _one_copy(node.shape, repeats)), repeats)


def _one_copy(shape: Shape, repeats: Mapping[int, Repeat]) -> Shape:
    return tuple(product(repeats[a][1:]) if a in repeats else n for a, n in enumerate(shape))
