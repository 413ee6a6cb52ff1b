"""Folding embedding tables through the layer that reads their rows.

    concat(T1[i1], T2[i2], x) @ W.T = (T1 @ W1.T)[i1] + (T2 @ W2.T)[i2] + x @ Wx.T

where W1, W2 and Wx are the columns of W that each part meets. A folded lookup adds one row of the
layer's width, where the layer multiplied as many such rows as the table is wide. The price is
memory, and that those rows come from further away.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusion_backend import native
from fusion_backend.graph import Array, Graph, Node, Shape, dtypes
from fusion_backend.graph.build import apply, constant, derived, reshape
from fusion_backend.graph.recipes import rowwise
from fusion_backend.graph.weights import computed
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.groups import adopted
from fusion_backend.runtime.rewrites.siblings import is_plain_layer
from fusion_backend.runtime.views import View

_MB = 1 << 20

# Costs, in multiply-adds of a layer on a large batch.
_PER_ID = 64  # to check an id and find its row
_NEAR = 4  # to add a number of a folded row, while all the folded tables fit in cache
_FAR = 16  # and once they do not
_CACHE = 16 * _MB
_LEAST_SHARE = 0.1  # of a layer's work; to save less is not worth a pass of its own


@dataclass(frozen=True, eq=False)
class _Part:
    """Columns of a layer's input: all of `node`, or one of the lookups that it makes for a row."""

    layer: Node
    node: Node
    start: int
    width: int
    lookup: int | None = None

    @property
    def folded_bytes(self) -> int:
        return 4 * _count(self.node.input("weight").shape[:1]) * _count(self.layer.shape[-1:])

    def gain(self, per_number: int) -> int:
        """What folding saves on each row of a batch."""
        return _count(self.layer.shape[-1:]) * (self.width - per_number) - _PER_ID


def fold_tables(graph: Graph, context: Context) -> Graph:
    # The costs are those of float32. A layer that really computes in less is too fast to gain.
    candidates = (x for x in graph.nodes if is_plain_layer(x) and x.dtype not in context.features)
    # Beside a batch, a layer of one row holds what is shared. It runs once, and has little to save.
    batched = any(x.shape[0] != 1 for x in graph.inputs if x.shape)
    parts = {x: list(_parts(x)) for x in candidates if x.shape[0] != 1 or not batched}
    lookups = [part for found in parts.values() for part in found if part.lookup is not None]
    chosen = _choose(lookups, context.options.fold_budget_mb * _MB)
    if lookups and context.options.fold_budget_mb:
        held = sum(part.folded_bytes for part in chosen)
        context.notes.append(
            f"{len(chosen)} of {len(lookups)} lookups that feed a layer are folded through it, "
            f"in {held:,} bytes; fold_budget_mb is {context.options.fold_budget_mb}"
        )
    layers = {part.layer for part in chosen}

    renewed: dict[Node, Node] = {}

    def fold(node: Node, inputs: tuple[Node, ...]) -> Node:
        new = node.replace(inputs=inputs)
        if node in layers:
            moved = [replace(part, node=renewed.get(part.node, part.node)) for part in parts[node]]
            new = _Folder(new, context).fold(moved, [part in chosen for part in parts[node]])
        renewed[node] = new
        return new

    return graph.rewrite(fold) if chosen else graph


def _choose(lookups: Sequence[_Part], budget: int) -> set[_Part]:
    """The lookups that save most for each byte, while they save anything and the bytes last."""
    chosen, held, saved = [], 0, Counter[Node]()
    for part in sorted(lookups, key=lambda part: -part.gain(_NEAR) / part.folded_bytes):
        total = held + part.folded_bytes
        if total <= budget and (gain := part.gain(_NEAR if total <= _CACHE else _FAR)) > 0:
            chosen.append(part)
            held = total
            saved[part.layer] += gain
    work = {layer: _count(layer.input("weight").shape) for layer in saved}
    return {part for part in chosen if saved[part.layer] >= _LEAST_SHARE * work[part.layer]}


def _count(shape: Shape) -> int:
    return math.prod(size for size in shape if isinstance(size, int))


def _parts(layer: Node) -> Iterator[_Part]:
    rows, start, source = layer.shape[:-1], 0, layer.input("input")
    for node in _columns(source.inputs[0] if source.op == "amp_cast" else source, rows):
        width = _count(node.shape[len(rows) :])
        is_lookup = node.op == "embedding" and len(node.shape) > len(rows)
        if (
            is_lookup
            and node.input("weight").is_constant
            and all(node.inputs[0].shape)
            and layer.shape[-1]
        ):
            each = _count(node.shape[-1:])
            yield from (_Part(layer, node, start + n * each, each, n) for n in range(width // each))
        elif width:
            yield _Part(layer, node, start, width)
        start += width


def _columns(node: Node, rows: Shape) -> Iterator[Node]:
    """The values that, each flattened after the axes of the rows, lie side by side in `node`."""

    def has_rows(value: Node) -> bool:
        rest = value.shape[len(rows) :]
        return value.shape[: len(rows)] == rows and all(isinstance(size, int) for size in rest)

    pending = [node]
    while pending:
        node = pending.pop()
        axis = node.attrs.get("axis", -1)
        is_join = node.op in ("concat", "stack") and axis >= len(rows)
        opens = node.op == "reshape" or (is_join and _count(node.shape[len(rows) : axis]) == 1)
        if opens and all(map(has_rows, node.inputs)):
            pending += reversed(node.inputs)
        else:
            yield node


class _Folder:
    """Writes one layer anew. Its lookups and what feeds them become one pass of their own."""

    def __init__(self, layer: Node, context: Context) -> None:
        self._layer, self._context, self._rows = layer, context, layer.shape[:-1]
        weight = layer.input("weight")  # held, or each table would compute it again
        self._weight = weight.replace(_data=weight.value) if weight._data is None else weight
        self._origin = layer
        self._copies: dict[Node, Node] = {}

    def fold(self, parts: Sequence[_Part], is_folded: Sequence[bool]) -> Node:
        folded = [part for part, yes in zip(parts, is_folded, strict=True) if yes]
        rest = [part for part, yes in zip(parts, is_folded, strict=True) if not yes]
        layer, self._origin = self._layer, folded[0].node
        megabytes = sum(part.folded_bytes for part in folded) / _MB
        where = layer.module_path or layer.name
        note = f"{len(folded)} tables folded through {where}: {megabytes:.1f} MB"

        rows = [self._lookup(part, self._fold_table(part, note)) for part in folded]
        total = functools.reduce(lambda a, b: self._in_pass(apply("add", a, b)), rows)
        other = layer.optional_input("bias")
        if rest:
            columns = np.concatenate([np.arange(p.start, p.start + p.width) for p in rest])
            shape = (layer.shape[-1], len(columns))
            weight = derived(_take_columns, layer.input("weight"), constant(columns), shape=shape)
            source = self._typed(self._join(rest))
            other = layer.replace(inputs=(source, weight, *layer.inputs[2:]))
        if other is None and total.dtype == layer.dtype:
            return total
        other = other or constant(-0.0, "float32")  # a cast would round before the post-ops
        return self._in_layer(apply("add", other, total, dtype=layer.dtype))

    def _typed(self, node: Node) -> Node:
        """`node`, rounded as the layer's values are."""
        dtype = self._layer.dtype
        return node if node.dtype == dtype else self._in_layer(apply("amp_cast", node, dtype=dtype))

    def _in_layer(self, node: Node) -> Node:
        return adopted(node, self._layer)

    def _join(self, parts: Sequence[_Part]) -> Node:
        pieces = [
            self._shaped(self._copy(part.node), (*self._rows, part.width))
            if part.lookup is None
            else self._lookup(part, part.node.input("weight"))
            for part in parts
        ]
        shape = (*self._rows, sum(part.width for part in parts))
        if len(pieces) == 1:
            return pieces[0]
        return self._in_pass(apply("concat", *pieces, shape=shape, axis=len(self._rows)))

    def _lookup(self, part: _Part, table: Node) -> Node:
        ids = self._copy(part.node.input("indices"))
        ids = self._shaped(ids, (*self._rows, _count(ids.shape[len(self._rows) :])))
        column = apply("select", ids, shape=self._rows, axis=len(self._rows), index=part.lookup)
        shape = (*self._rows, table.shape[1])
        return self._in_pass(apply("embedding", table, self._in_pass(column), shape=shape))

    def _fold_table(self, part: _Part, note: str) -> Node:
        """It keeps the table's name and its rows, so a bad id gets the same error."""
        columns, threads = slice(part.start, part.start + part.width), self._context.threads
        fold = functools.partial(_folded, columns=columns, dtype=self._layer.dtype, threads=threads)
        return computed(fold, part.node.input("weight"), self._weight, note=note)

    def _copy(self, node: Node) -> Node:
        """Cuts and casts are free inside a pass, and not as its input: each pass has its own."""
        is_free = node.kind == "view" or node.op in ("cast", "embedding")
        is_offset = node.op == "add" and node.dtype == "int64"
        if (
            node not in self._copies
            and node._group == self._origin._group
            and (is_free or is_offset)
        ):
            self._copies[node] = node.replace(inputs=tuple(map(self._copy, node.inputs)))
        return self._copies.get(node, node)

    def _shaped(self, node: Node, shape: Shape) -> Node:
        return self._in_pass(reshape(node, shape))

    def _in_pass(self, node: Node) -> Node:
        return adopted(node, self._origin)


def _take_columns(weight: Array, columns: Array) -> Array:
    return weight[:, columns]


@rowwise(1)
def _folded(table: Array, weight: Array, columns: slice, dtype: str, threads: int) -> Array:
    """table @ weight[:, columns].T, on huge pages. NumPy would start a second pool of threads."""
    left = table.astype(dtypes.numbers(dtype), copy=False).astype(np.float32, copy=False)
    right = np.ascontiguousarray(weight[:, columns].T, np.float32)
    out = native.allocate(4 * len(left) * right.shape[1]).view(np.float32).reshape(len(left), -1)
    arrays = dict(enumerate((left, right, out)))
    a, b, c = (View(slot, 0, "float32", x.shape, (x.shape[1], 1)) for slot, x in arrays.items())
    native.Plan([native.matmul(a, b, 1.0, c, threads)], [], [], arrays, {}, native.Arenas()).run(
        [], False
    )
    return out
