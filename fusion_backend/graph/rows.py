"""Whether the rows of a batch are computed apart, so that requests can be stacked into one call.

Every input is taken to have the same number of rows, on axis 0. A value is then either the same
for any batch, or has one axis along which each place belongs to one row. An op keeps that up if it
carries the axis through untouched. What cannot be shown to do so is refused.
"""

import ast
import functools
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fusion_backend.decline import Decline, require
from fusion_backend.graph.dims import Dim, Size, dims_in
from fusion_backend.graph.graph import Graph
from fusion_backend.graph.inline import inline
from fusion_backend.graph.node import Node
from fusion_backend.graph.ops import OPS

_BATCH = "<batch>"


def why_rows_interact(graph: Graph) -> str | None:
    """None if row i of each output depends on row i of the inputs alone. Else why it may not."""
    try:
        _Analysis(inline(graph, lambda node: node.subgraph, rename=False)).run()
    except Decline as reason:
        return str(reason)
    return None


@dataclass(frozen=True)
class _Product:
    """A size as a number times factors that are not looked into."""

    number: int = 1
    factors: tuple[str, ...] = ()

    def __mul__(self, other: "_Product") -> "_Product":
        return _Product(self.number * other.number, tuple(sorted(self.factors + other.factors)))

    def over(self, other: "_Product") -> "_Product | None":
        ours, theirs = Counter(self.factors), Counter(other.factors)
        if not other.number or self.number % other.number or theirs - ours:
            return None
        return _Product(self.number // other.number, tuple(sorted((ours - theirs).elements())))


_ONE, _ROWS = _Product(), _Product(1, (_BATCH,))


@dataclass(frozen=True)
class _Rows:
    """Where a value has its rows. The axis is [outer, batch, any inner size], flattened."""

    axis: int
    outer: _Product = _ONE
    is_numbering: bool = False  # it holds each row's own number, as arange(batch) does


class _Analysis:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._batch: set[str] = set()
        for node in graph.inputs:
            size = node.shape[0] if node.shape else None
            if not (isinstance(size, Dim) and size.is_name):
                raise Decline(f"input {node.name!r} has no free number of rows")
            self._batch.add(size.text)
        self._rows = dict.fromkeys(graph.inputs, _Rows(0))

    def run(self) -> None:
        require(self._graph.inputs, "the model has no input")
        for node in self._graph.inputs:
            require(self._batch_axes(node) == [0], f"input {node.name!r} has rows on two axes")
        for node in self._graph.nodes:
            try:
                if rows := self._follow(node):
                    self._rows[node] = rows
            except Decline as reason:
                where = f" in {node.module_path}" if node.module_path else ""
                raise Decline(f"{node.name}{where} {reason}") from None
        for node in self._graph.outputs:
            rows, what = self._rows.get(node), f"the output {node.name or 'that is constant'}"
            require(not (rows and rows.is_numbering), f"{what} is a row's position in the batch")
            is_by_row = rows == _Rows(0) and self._product(node.shape[:1]) == _ROWS
            require(is_by_row, f"{what} does not have one row for each row of the inputs")

    def _follow(self, node: Node) -> _Rows | None:
        """Where the node's rows are. None if it is the same for any batch."""
        require(not node.attrs.get("impure"), "has an effect, or draws random numbers")
        require(not self._mentions_batch(dict(node.attrs)), "depends on the size of the batch")
        carriers = [(i, self._rows[x]) for i, x in enumerate(node.inputs) if x in self._rows]
        axes = self._batch_axes(node)
        if not (carriers or axes):
            return None
        require(node.op in OPS and node.op != "getitem", "runs in torch, and may mix rows")
        require(axes, "combines the rows, or picks among them")
        require(len(axes) == 1, "pairs each row with the others")
        size = self._product([node.shape[axes[0]]])
        require(_BATCH in size.factors, "gives a size that is no multiple of the batch")

        if not carriers:
            if node.op == "arange" and (node.attrs["start"], node.attrs["step"]) == (0, 1):
                require(size == _ROWS, "counts positions in the batch")
                return _Rows(0, is_numbering=True)
            require(node.op in ("full", "expand"), "counts positions in the batch")
            return _Rows(axes[0])
        if node.op == "reshape":
            return self._reshaped(node, carriers[0][1], axes[0], size)

        for place, rows in carriers:
            is_carried = self._destination(node, place, rows) == axes[0]
            is_whole = self._product([node.inputs[place].shape[rows.axis]]) == size
            require(is_carried and is_whole, "works across the rows")
        require(len({rows.outer for _, rows in carriers}) == 1, "meets rows in different orders")
        if node.op == "gather":  # along any other axis it reads the place that it writes
            is_own = node.inputs[0] in self._rows or axes[0] == node.attrs["axis"]
            require(is_own, "reads by a row's position in the batch")
        first = carriers[0][1]
        return _Rows(axes[0], first.outer, first.is_numbering and node.kind == "view")

    def _reshaped(self, node: Node, rows: _Rows, axis: int, size: _Product) -> _Rows:
        """The rows stay where they are if as many elements as before lie outside them."""
        around = self._product(node.inputs[0].shape[: rows.axis]) * rows.outer
        outer = around.over(self._product(node.shape[:axis]))
        if outer is None or size.over(outer) is None:
            raise Decline("spreads a row's elements over other rows")
        return _Rows(axis, outer, rows.is_numbering)

    def _destination(self, node: Node, place: int, rows: _Rows) -> int | None:
        """The axis of the result that the rows of an input become."""
        if node.op == "index":
            return self._indexed(node, place, rows)
        require(not rows.is_numbering or node.kind == "view", "uses a row's position in the batch")
        return _carried(node, place, rows.axis)

    def _indexed(self, node: Node, place: int, rows: _Rows) -> int | None:
        (source, *indices), axes = node.inputs, node.attrs["axes"]
        first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        rank = max(len(index.shape) for index in indices)
        if place:
            own = self._rows.get(source)
            picks_rows = own is not None and own.axis == axes[place - 1]
            require(picks_rows or not rows.is_numbering, "uses a row's position in the batch")
            return int(first + rank - len(node.inputs[place].shape) + rows.axis)
        require(not rows.is_numbering, "uses a row's position in the batch")
        if rows.axis not in axes:
            axis = rows.axis - sum(indexed < rows.axis for indexed in axes)
            return axis if axis < first else axis + rank
        # x[arange(batch), ...] takes each row from itself.
        index = self._rows.get(indices[axes.index(rows.axis)])
        if not (index and index.is_numbering and self._product([source.shape[rows.axis]]) == _ROWS):
            return None
        return self._indexed(node, 1 + axes.index(rows.axis), index)

    def _mentions_batch(self, value: object) -> bool:
        return any(not self._batch.isdisjoint(dim.names) for dim in dims_in(value))

    def _batch_axes(self, node: Node) -> list[int]:
        return [axis for axis, size in enumerate(node.shape) if self._mentions_batch(size)]

    def _product(self, sizes: Iterable[Size]) -> _Product:
        trees = (ast.parse(str(size), mode="eval").body for size in sizes)
        return functools.reduce(_Product.__mul__, (_factors(x, self._batch) for x in trees), _ONE)


def _factors(tree: ast.expr, batch: Collection[str]) -> _Product:
    """The batch is a factor only of a size that is in proportion to it."""
    match tree:
        case ast.Constant(int(number)):
            return _Product(number)
        case ast.Name(name) if name in batch:
            return _ROWS
        case ast.BinOp(left, ast.Mult(), right):
            product = _factors(left, batch) * _factors(right, batch)
            require(product.factors.count(_BATCH) < 2, "pairs each row with the others")
            return product
        case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
            a, b = (_factors(side, batch).over(_ROWS) for side in (left, right))
            if a and b:
                return _ROWS * _Product(1, (f"{a} {type(op).__name__} {b}",))
    names = {part.id for part in ast.walk(tree) if isinstance(part, ast.Name)}
    require(names.isdisjoint(batch), "gives a size that is no multiple of the batch")
    return _Product(1, (ast.unparse(tree),))


def _carried(node: Node, place: int, axis: int) -> int | None:
    """What an axis of the input at `place` becomes, if the op treats its slices apart."""
    op, attrs, rank = node.op, node.attrs, len(node.inputs[place].shape)
    from_right, last = axis + len(node.shape) - rank, rank - 1
    if node.kind == "elementwise" or op in ("expand", "amp_cast"):
        return from_right
    if node.kind == "reduction":
        removed = 0 if attrs["keepdim"] else sum(other < axis for other in attrs["axes"])
        return None if axis in attrs["axes"] else axis - removed
    match op:
        case "permute":
            return int(attrs["axes"].index(axis))
        case "select" if axis != attrs["axis"]:
            return axis - int(axis > attrs["axis"])
        case "stack":
            return axis + int(axis >= attrs["axis"])
        case "slice" | "concat" | "softmax" | "log_softmax" | "cumsum" if axis != attrs["axis"]:
            return axis
        case "gather" if place or axis != attrs["axis"]:
            return axis
        case "pad" if attrs["before"][axis] == attrs["after"][axis] == 0:
            return axis
        case "embedding" if place:
            return axis
        case "embedding_bag" if place and axis != last:
            return from_right
        case "linear" | "round_rows" if not place and axis != last:
            return axis
        case "matmul" if axis != last - place:
            return from_right
        case "attention":
            # Queries are apart too, unless the causal mask counts them.
            is_query = axis == last - 1 and place not in (1, 2) and not attrs["causal"]
            return from_right if axis < last - 1 or is_query else None
        case "layer_norm" | "rms_norm" if not place and axis < rank - attrs["rank"]:
            return axis
        case "batch_norm" if not place and axis != 1:
            return axis
        case "conv" | "conv_transpose" | "group_norm" if not place and axis == 0:
            return axis
        case "max_pool" | "avg_pool" | "adaptive_max_pool" | "adaptive_avg_pool" if axis < 2:
            return axis
    return None
