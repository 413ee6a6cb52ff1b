"""Embedding lookups, with the slices, casts, sums and concats around them, in one pass.

The unit is read backwards from each output. A concat hands each of its inputs a window of its own
destination, and so on up, until a window meets a lookup or a sum of lookups. That is one field of
the pass. A `quantize` at the end makes the windows bytes. Any node that fits none of this is
lowered by its own rule, ahead of the pass.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fusion_backend import native
from fusion_backend._util.decline import require
from fusion_backend.graph import Node
from fusion_backend.graph.int8 import quant_params
from fusion_backend.graph.table_rows import DENSE_LOOKUPS
from fusion_backend.ops import LOOKUPS
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import convert
from fusion_backend.runtime.lowering.table import lower_alone, lowers
from fusion_backend.runtime.lowering.table_rows import RowReader, Rows
from fusion_backend.runtime.notes import IdWords
from fusion_backend.runtime.sizes import is_open, traced
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import View

_ID_COST = 16  # checking an id and finding its row, in elements copied
_TYPICAL_BAG = 4  # ids, where only the call knows how many there are


class _Members:
    """The nodes of the unit, and which of them are yet to be computed."""

    def __init__(self, builder: PlanBuilder, nodes: Sequence[Node]) -> None:
        self._builder, self._nodes = builder, frozenset(nodes)
        this = weakref.proxy(self)  # a cycle would keep a dropped model's tables for the collector
        self.reader = RowReader(builder, nodes, lambda node: this.value(node))

    def is_open(self, node: Node) -> bool:
        """Whether the node is this unit's, and not computed yet."""
        return node in self._nodes and not self._builder.is_bound(node)

    def is_written(self, node: Node) -> bool:
        """Whether a pass can compute the node."""
        if self.is_open(node) and node.op == "quantize":
            factors = node.optional_input("factors")
            return not factors or (factors.is_constant and factors.shape == node.shape[-1:])
        if not self.is_open(node) or node.dtype != "float32" or node.kind == "view":
            return False
        return node.op in ("concat", "stack") or self.reader.is_rows(node)

    def value(self, node: Node) -> View:
        """`node`, computed ahead of the pass that asks for it."""
        pending = [node]
        while pending:
            last = pending.pop()
            if self.is_written(last):
                _Pass(self._builder, self).compute([last])
            elif self.is_open(last):
                if missing := [x for x in last.inputs if self.is_open(x)]:
                    pending += (last, *reversed(missing))
                else:
                    lower_alone(self._builder, last)
        return self._builder.view(node)


class _Pass:
    def __init__(self, builder: PlanBuilder, members: _Members) -> None:
        self._builder, self._members = builder, members
        self._fields: list[tuple[list[native.Term], Any, View]] = []
        self._dense: list[tuple[View, View]] = []
        self._id_errors: list[IdWords] = []
        self._windows: dict[Node, View] = {}  # where each value was first written
        self._work = 0
        self._quant_params: native.Quantization | None = None
        self._field_factors: list[View | None] = []
        self._dense_factors: list[View | None] = []

    def compute(self, nodes: Sequence[Node]) -> None:
        builder, members = self._builder, self._members
        written = {}
        # From the last: a concat that is also part of a later one is then a window on that.
        for node in reversed(nodes):
            while members.is_open(node) and node.kind == "view":
                node = node.inputs[0]
            if node.op == "quantize" and self._quant_params not in (None, quant_params(node)):
                continue  # it gets a pass of its own
            if members.is_written(node) and node not in written:
                if node not in self._windows or builder.schedule.is_output(node):
                    self._windows[node] = builder.destination(node)
                    self._write(node, self._windows[node])
                written[node] = self._windows[node]
        if self._fields or self._dense:
            threads = builder.threads(self._work)
            quantization = self._quant_params and (
                self._quant_params,
                self._field_factors + self._dense_factors,
            )
            step = native.lookups(
                self._fields,
                self._dense,
                threads,
                builder.context.options.safe_accumulation,
                quantization,
            )
            detail = f"{len(self._id_errors)} lookups, {len(self._dense)} dense parts"
            builder.emit(
                step, detail + (", written as int8" if quantization else ""), self._id_errors
            )
        for node, out in written.items():
            builder.bind(node, out)
        for node in nodes:
            members.value(node)

    def _write(self, node: Node, out: View) -> None:
        """From an output back to the fields."""
        builder, members, targets = self._builder, self._members, [out]
        if node.op == "quantize":
            self._quant_params = quant_params(node)
            targets += [builder.view(factors).expand(out.shape) for factors in node.inputs[1:]]
            node = node.inputs[0]
        pending: list[tuple[Node, Sequence[View]]] = [(node, targets)]
        while pending:
            node, views = pending.pop()
            if views[0].dtype == node.dtype:
                self._windows.setdefault(node, views[0])
            op = node.op if members.is_open(node) else None
            if not views[0].size:
                continue
            if op in ("concat", "stack"):
                parts = zip(*(builder.parts(node, view) for view in views), strict=True)
                pending += reversed(list(zip(node.inputs, parts, strict=True)))
            elif op == "reshape" and (inner := _reshaped(views, builder.shape(node.inputs[0]))):
                pending.append((node.inputs[0], inner))
            elif op and members.reader.is_rows(node) and _takes_rows(views):
                rows = members.reader.read(node)
                self._add_field(
                    rows, [x.unsqueeze(-1) for x in views] if rows.width == 1 else views
                )
            else:
                self._add_dense(members.value(node.inputs[0] if op == "cast" else node), views)

    # The kernel's operands are [rows, columns, width or bag]. `targets` has a destination, and then
    # any factors of a `quantize`.

    def _add_field(self, rows: Rows, targets: Sequence[View]) -> None:
        views = [view for term in rows.terms for view in term.views]
        by_column = [term.offsets for term in rows.terms if term.offsets]
        for select, flatten in _three_axes([*targets, *views], by_column):
            terms: list[native.Term] = []
            for term in rows.map(select).map(flatten).terms:
                table = self._builder.view(term.table)
                scales = _table_scales(self._builder, term.lookup)
                offsets = term.offsets and term.offsets.select(0, 0)
                terms.append((table, term.ids, offsets, term.scales, term.skip, scales))
                self._id_errors.append(_id_error(term.table, table))
                self._work += term.ids.size * (rows.width + _ID_COST)
            out, *factors = map(flatten, map(select, targets))
            self._fields.append((terms, rows.reduction, out))
            self._field_factors += factors or [None]

    def _add_dense(self, source: View, targets: Sequence[View]) -> None:
        views = [source, *targets]
        if len(source.shape) < 2:
            views = [view.unsqueeze(-1) for view in views]
        for select, flatten in _three_axes(views, []):
            part, out, *factors = map(flatten, map(select, views))
            self._dense.append((part, out))
            self._dense_factors += factors or [None]
        self._work += source.size


def _reshaped(views: Sequence[View], shape: Sequence[int]) -> list[View]:
    """All of them, or none."""
    found = [new for view in views if (new := view.reshape(shape))]
    return found if len(found) == len(views) else []


def _takes_rows(targets: Sequence[View]) -> bool:
    """Floats are written at any strides, and bytes only side by side."""
    are_dense = all(x.shape[-1:] in ((), (1,)) or x.strides[-1] == 1 for x in targets)
    return are_dense or targets[0].dtype == "float32"


def _table_scales(builder: PlanBuilder, lookup: Node) -> View | None:
    return builder.view(lookup.input("weight_scales")) if lookup.op.startswith("int8_") else None


_Change = Callable[[View], View]


def _three_axes(
    views: Sequence[View], by_column: Sequence[View]
) -> Iterator[tuple[_Change, _Change]]:
    """Ways to cut a piece from each view and to give it three axes, that together cover them.

    Nearly always there is one piece: the whole. The views in `by_column` must not vary by row.
    """
    positions = views[0].shape[:-1]
    for split in (*range(1, len(positions) + 1), 0):
        front = (math.prod(positions[:split]), math.prod(positions[split:]))

        def flatten(view: View, front: tuple[int, int] = front) -> Any:
            return view.reshape((*front, view.shape[-1]))

        if all(map(flatten, views)) and all(
            front[0] == 1 or not flatten(v).strides[0] for v in by_column
        ):
            yield lambda view: view, flatten
            return
    axis = min(range(len(positions)), key=lambda a: (is_open(positions[a]), traced(positions[a])))
    for index in range(positions[axis]):
        pieces = ([view.select(axis, index) for view in group] for group in (views, by_column))
        for select, inner in _three_axes(*pieces):
            yield lambda view: select(view.select(axis, index)), inner  # noqa: B023


def _id_error(table: Node, view: View) -> IdWords:
    name = table.name.removesuffix(".weight")
    return (
        "id",
        f"is outside {f'table {name!r}' if name else 'its table'} (",
        view.shape[0],
        " rows)",
    )


def _check(node: Node) -> None:
    require(node.dtype == "float32", f"we have no {node.dtype} kernel for it")
    require(node.shape[-1] != 0, "its table has no columns, so no step would check its ids")


@lowers(DENSE_LOOKUPS, _check)
def _lookups(builder: PlanBuilder, unit: Unit) -> None:
    _Pass(builder, _Members(builder, unit.nodes)).compute(unit.outputs)


@lowers(LOOKUPS - DENSE_LOOKUPS, _check)
def _ragged_bags(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    table, ids, starts = (builder.view(node.input(x)) for x in ("weight", "indices", "offsets"))
    scales = builder.view(given) if (given := node.optional_input("scales")) else None
    out = builder.destination(node)
    is_slice = "sliced" in node.op
    count = _TYPICAL_BAG * out.shape[0] if is_slice else ids.size
    threads = builder.threads(count * (out.shape[1] + _ID_COST))
    step = (native.sliced_embedding_bag if is_slice else native.embedding_bag)(
        table,
        ids,
        starts if is_slice else convert(builder, starts, ids.dtype),
        scales,
        node.attrs["skip"],
        node.attrs["mode"],
        out,
        threads,
        builder.context.options.safe_accumulation,
        _table_scales(builder, node),
    )
    rule = (
        "lengths must not be negative, and must add up to that"
        if is_slice
        else "the first offset must be 0"
    )
    order = "is out of order, or not within the ", ids.size, f" ids; {rule}"
    builder.emit(
        step, node.attrs["mode"], [_id_error(node.input("weight"), table), ("offset", *order)]
    )
    builder.bind(node, out)
