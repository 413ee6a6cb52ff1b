"""Concats whose parts repeat along different axes, and the layers and sums that read them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import numpy as np

from fusion_backend._util.decline import require
from fusion_backend.graph import Array, Node, Shape
from fusion_backend.graph.build import apply, constant, derived, reshape
from fusion_backend.runtime.groups import adopted
from fusion_backend.runtime.rewrites.siblings import is_plain_layer

# A layer is split if that spares it this share of its inputs, or so many products for each row.
_LEAST_SHARE, _LEAST_PRODUCTS = 1 / 8, 4096


class Piece(NamedTuple):
    """Neighbouring columns of a concat, which has been flattened behind the axes of its rows."""

    value: Node  # of size 1 along those axes of the rows where it repeats
    start: int
    sign: int = 1


@dataclass(frozen=True)
class Split:
    concat: Node
    rank: int  # of its rows
    pieces: tuple[Piece, ...]
    is_cast: bool = False  # whether mixed precision has rounded it since
    _joined: dict[tuple[Node, ...], Node] = field(default_factory=dict)

    def width(self, value: Node) -> int:
        return math.prod(cast(tuple[int, ...], value.shape[self.rank :]))

    def groups(self) -> list[list[Piece]]:
        """The pieces that repeat alike, from those with the most rows."""
        found: dict[Shape, list[Piece]] = {}
        for piece in self.pieces:
            found.setdefault(piece.value.shape[: self.rank], []).append(piece)
        return [found[rows] for rows in sorted(found, key=lambda rows: rows.count(1))]

    def joined(self, group: Sequence[Piece]) -> Node:
        """All readers get one node, which is in the group of the concat."""
        if (values := tuple(piece.value for piece in group)) not in self._joined:
            parts = values if self._lie_alike(values) else [*map(self.flat, values)]
            result = apply("concat", *parts, axis=self.rank) if parts[1:] else parts[0]
            self._joined[values] = adopted(result, self.concat)
        return self._joined[values]

    def flat(self, value: Node) -> Node:
        return reshape(value, (*value.shape[: self.rank], self.width(value)))

    def keeps_axes(self) -> bool:
        """Whether the pieces have the concat's own axes."""
        return self._lie_alike([self.concat, *(piece.value for piece in self.pieces)])

    def _lie_alike(self, values: Sequence[Node]) -> bool:
        forms = {(len(x.shape), x.shape[self.rank + 1 :]) for x in values}
        return len(forms) == 1 and len(values[0].shape) > self.rank


def split_layer(layer: Node, split: Split) -> Node:
    """The sum of a layer over each group. It has the concat's axes of rows."""
    require(layer.op == "linear", "it computes in int8")
    require(is_plain_layer(layer), "its weights are computed at run time")
    split = _without_differences(split) if layer.dtype == "float32" else split
    groups, (outputs, depth) = split.groups(), cast(tuple[int, int], layer.input("weight").shape)
    rows = split.concat.shape[: split.rank]
    spared = depth - sum(
        split.width(x.value) for x in split.pieces if x.value.shape[: split.rank] == rows
    )
    is_worth_it = spared >= _LEAST_SHARE * depth or spared * outputs >= _LEAST_PRODUCTS
    require(is_worth_it, f"only {spared} of its {depth} inputs are shared")

    terms = []
    for group in groups[::-1]:
        source = split.flat(split.joined(group))
        if source.dtype != (dtype := layer.input("input").dtype):
            source = apply("amp_cast", source, dtype=dtype)
        spans = [range(x.start, x.start + split.width(x.value)) for x in group]
        columns = constant(np.concatenate(spans))
        signs = constant(np.repeat([x.sign for x in group], [*map(len, spans)]), "int8")
        shape = (outputs, *columns.shape)
        weight = derived(_signed_columns, layer.input("weight"), columns, signs, shape=shape)
        bias = layer.optional_input("bias") if group is groups[-1] else None
        terms.append(apply("linear", source, weight, bias, dtype=layer.dtype))
    return functools.reduce(functools.partial(apply, "add"), terms[::-1])


def _signed_columns(weight: Array, columns: Array, signs: Array) -> Array:
    taken = weight[:, columns]
    return np.where(signs < 0, -taken, taken)


def _without_differences(split: Split) -> Split:
    """W (q - k) = W q - W k, where q and k repeat along different axes.

    The two products may cancel, so both q and k must be inputs of the layer already. Its rounding
    error then has their size as it is.
    """
    values, pieces = {piece.value for piece in split.pieces}, list[Piece]()
    for piece in split.pieces:
        value = piece.value
        terms = value.inputs if value.op in ("add", "sub") and value.dtype == "float32" else ()
        is_outer = all(x in values and x.shape != value.shape for x in terms)
        if terms and is_outer and all(split.width(x) == split.width(value) for x in terms):
            second = piece._replace(value=terms[1], sign=-1 if value.op == "sub" else 1)
            pieces += [piece._replace(value=terms[0]), second]
        else:
            pieces.append(piece)
    return replace(split, pieces=tuple(pieces))


def split_sum(node: Node, split: Split) -> Node | None:
    """A sum or a norm over the concat's axis, from that of each group."""
    if node.attrs["axes"][:1] != (split.rank,) or split.is_cast or not split.keeps_axes():
        return None
    if node.dtype != "float32" or node.inputs[0].shape != split.concat.shape:
        return None
    terms = [apply(node.op, split.joined(group), **node.attrs) for group in split.groups()]
    add = functools.partial(apply, "add")
    if node.attrs.get("order") == 2:
        return apply("sqrt", functools.reduce(add, [apply("square", x) for x in terms]))
    return functools.reduce(add, terms)
