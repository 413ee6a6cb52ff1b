"""Whether the rows of a batch are independent, so that requests can be stacked into one call.

Every input is taken to have the same number of rows, on axis 0. A value is then either the same
for any batch, or has one axis along which each place belongs to one row. An op keeps that up if it
carries the axis through untouched. A graph is refused unless every op is shown to do so.

The rows that a mask of rows selects are a batch too. Their numbers pick each from its own row, and
put it back there.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from fusion_backend._util.decline import Decline, require
from fusion_backend.graph.build import results_of
from fusion_backend.graph.graph import Graph
from fusion_backend.graph.inline import unfused
from fusion_backend.graph.node import Node
from fusion_backend.ops import OPS, dtypes
from fusion_backend.ops.dims import Dim, Shape, Size, evaluate, names_in, product, quotient

_BATCH = Dim("batch")


def why_rows_interact(graph: Graph, whole: Collection[Node] = ()) -> str | None:
    """None if row i of each output depends on row i of the inputs alone. Else why it may not.

    The inputs in `whole` have no rows, and any row may read all of them.
    """
    try:
        _Analysis(unfused(graph), whole).run()
    except Decline as reason:
        return str(reason)
    return None


@dataclass(frozen=True)
class _Rows:
    """Where a value has its rows. The axis is [outer, batch, any inner size], flattened."""

    axis: int
    outer: Size = 1
    is_numbering: bool = False  # it holds each row's own number, as arange(batch) does
    among: frozenset[str] = frozenset()  # the selection that it numbers, if not the whole batch


class _Analysis:
    def __init__(self, graph: Graph, whole: Collection[Node]) -> None:
        self._graph, self._inputs = graph, [x for x in graph.inputs if x not in whole]
        self._batch: set[str] = set()
        for node in self._inputs:
            size = node.shape[0] if node.shape else None
            if not (isinstance(size, Dim) and size.is_name):
                raise Decline(f"input {node.name!r} has no free number of rows")
            self._batch.add(size.text)
        self._selections: set[str] = set()  # the names in `_batch` that count selected rows
        self._rows = dict.fromkeys(self._inputs, _Rows(0))

    def run(self) -> None:
        require(self._inputs, "the model has no input")
        for node in self._graph.inputs:
            axes = [0] if node in self._rows else []
            require(self._batch_axes(node) == axes, f"input {node.name!r} has rows on two axes")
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
            is_by_row = rows == _Rows(0) and self._size(node, 0) == _BATCH
            is_by_row = is_by_row and not self._selection(node, 0)
            require(is_by_row, f"{what} does not have one row for each row of the inputs")

    def _follow(self, node: Node) -> _Rows | None:
        """Where the node's rows are. None if it is the same for any batch."""
        require(not node.attrs.get("impure"), "has an effect, or draws random numbers")
        require(not self._batch & names_in(node.attrs), "depends on the size of the batch")
        carriers = [(i, self._rows[x]) for i, x in enumerate(node.inputs) if x in self._rows]
        if node.dtype == dtypes.TUPLE and node.op in OPS:  # one result stands for all
            node = node.replace(shape=results_of(node)[0].shape)
        if node.op == "nonzero" and carriers:
            return self._selected(node, carriers[0][1])
        axes = self._batch_axes(node)
        if not (carriers or axes):
            return None
        require(node.op in OPS, "runs in torch, and may mix rows")
        require(axes, "combines the rows, or picks among them")
        require(len(axes) == 1, "pairs each row with the others")
        size = self._size(node, axes[0])
        per_row = quotient(size, _BATCH)
        require(quotient(size, _BATCH * _BATCH) is None, "pairs each row with the others")
        is_multiple = per_row is not None and _BATCH.text not in names_in(per_row)
        require(is_multiple, "gives a size that is not a multiple of the batch")

        if not carriers:
            if node.op == "arange" and (node.attrs["start"], node.attrs["step"]) == (0, 1):
                require(size == _BATCH, "counts positions in the batch")
                return _Rows(0, is_numbering=True, among=self._selection(node, 0))
            require(node.op in ("full", "expand"), "counts positions in the batch")
            return _Rows(axes[0])
        if node.op == "reshape":
            return self._reshaped(node, carriers[0][1], axes[0], size)

        if node.op == "scatter" and node.attrs["axis"] == axes[0]:
            return self._put_back(node, axes[0])

        for place, rows in carriers:
            is_carried = self._destination(node, place, rows) == axes[0]
            is_whole = node.op == "getitem" or self._size(node.inputs[place], rows.axis) == size
            require(is_carried and is_whole, "works across the rows")
        require(len({rows.outer for _, rows in carriers}) == 1, "meets rows in different orders")
        if node.op == "gather":  # along any other axis it reads the place that it writes
            is_own = node.inputs[0] in self._rows or axes[0] == node.attrs["axis"]
            require(is_own, "reads by a row's position in the batch")
        if node.op == "scatter":  # an index with fewer rows writes to the first alone
            require(node.inputs[1] in self._rows, "writes by a row's position in the batch")
        first = carriers[0][1]
        return replace(first, axis=axes[0]) if node.kind == "view" else _Rows(axes[0], first.outer)

    def _selected(self, node: Node, rows: _Rows) -> _Rows:
        mask, count = node.inputs[0], str(node.shape[0])
        is_of_rows = rows == _Rows(0) and len(mask.shape) == 1 and self._size(mask, 0) == _BATCH
        require(is_of_rows and count not in self._batch, "selects across the rows")
        self._batch.add(count)
        self._selections.add(count)
        return _Rows(0, is_numbering=True, among=self._selection(mask, 0))

    def _put_back(self, node: Node, axis: int) -> _Rows:
        numbers = _Rows(axis, is_numbering=True, among=self._selection(node, axis))
        is_own = [self._rows.get(x) for x in node.inputs] == [_Rows(axis), numbers, _Rows(axis)]
        are_rows = all(self._size(x, axis) == _BATCH for x in node.inputs)
        require(is_own and are_rows, "works across the rows")
        return _Rows(axis)

    def _selection(self, node: Node, axis: int) -> frozenset[str]:
        return frozenset(self._selections & names_in(node.shape[axis]))

    def _reshaped(self, node: Node, rows: _Rows, axis: int, size: Size) -> _Rows:
        """The rows stay where they are if as many elements as before lie outside them."""
        around = self._product(node.inputs[0].shape[: rows.axis]) * rows.outer
        outer = quotient(around, self._product(node.shape[:axis]))
        if outer is None or quotient(size, outer) is None:
            raise Decline("spreads a row's elements over other rows")
        return replace(rows, axis=axis, outer=outer)

    def _destination(self, node: Node, place: int, rows: _Rows) -> int | None:
        """The axis of the result that the rows of an input become."""
        axes = node.attrs["axes"] if node.op == "index" else ()
        source = self._rows.get(node.inputs[0])
        picks_rows = axes and place and source is not None and source.axis == axes[place - 1]
        is_plain = not rows.is_numbering or node.kind == "view" or picks_rows
        require(is_plain, "uses a row's position in the batch")
        if place == 0 and rows.axis in axes:  # x[arange(batch), ...] takes each row from itself
            place = 1 + axes.index(rows.axis)
            index = self._rows.get(node.inputs[place])
            if not (index and index.is_numbering):
                return None
            is_whole = self._size(node.inputs[0], rows.axis) == _BATCH
            if not is_whole or index.among != self._selection(node.inputs[0], rows.axis):
                return None
            rows = index
        return OPS[node.op].axis(node, place, rows.axis)

    def _batch_axes(self, node: Node) -> list[int]:
        return [axis for axis, size in enumerate(node.shape) if self._batch & names_in(size)]

    def _size(self, node: Node, axis: int) -> Size:
        return self._product(node.shape[axis : axis + 1])

    def _product(self, sizes: Shape) -> Size:
        """With one name for the batch, which each input may call by its own."""
        renamed = {name: _BATCH if name in self._batch else Dim(name) for name in names_in(sizes)}
        return product(evaluate(sizes, renamed))
