"""Embedding lookups, with the slices, casts, sums and concats around them, in one pass.

The unit is read backwards from each output. A concat hands each of its inputs a window of its own
destination, and so on up, until a window meets a lookup or a sum of lookups. That is one field of
the pass. A field's ids are a view of whatever they were cut from, so the slices and casts before
it cost nothing. Any node that fits none of this is lowered by its own rule, ahead of the pass.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusion_backend import native
from fusion_backend.decline import require
from fusion_backend.graph import Node
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import convert
from fusion_backend.runtime.lowering.movement import apply_view
from fusion_backend.runtime.lowering.table import lower_alone, lowers
from fusion_backend.runtime.units import LOOKUPS, Unit
from fusion_backend.runtime.views import View

_ID_COST = 16  # checking an id and finding its row, in elements copied


@dataclass(frozen=True)
class _Term:
    """Rows of one table. The views have the shape [*positions, bag]."""

    table: Node
    ids: View
    offsets: View | None = None
    scales: View | None = None
    skip: int | None = None

    @property
    def views(self) -> list[View]:
        return [view for view in (self.ids, self.offsets, self.scales) if view]

    def map(self, change: Callable[[View], View]) -> "_Term":
        offsets, scales = (view and change(view) for view in (self.offsets, self.scales))
        return replace(self, ids=change(self.ids), offsets=offsets, scales=scales)


@dataclass(frozen=True)
class _Rows:
    """A value that is, at each position, a reduction of rows of tables.

    Its last axis runs along the rows, and the others are the positions. With rows of width 1,
    which models squeeze and concatenate freely, all its axes are positions.
    """

    terms: Sequence[_Term]
    width: int
    reduction: str = "sum"

    def positions(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        if self.width == 1:
            return shape
        return shape[:-1] if shape[-1:] == (self.width,) else None

    def map(self, change: Callable[[View], View]) -> "_Rows":
        return replace(self, terms=[term.map(change) for term in self.terms])


class _Pass:
    def __init__(self, builder: PlanBuilder, members: frozenset[Node]) -> None:
        self._builder, self._members = builder, members
        self._fields: list[tuple[list[native.Term], Any, View]] = []
        self._dense: list[tuple[View, View]] = []
        self._complaints: list[tuple[str, str]] = []
        self._work = 0

    def compute(self, nodes: Sequence[Node]) -> None:
        builder = self._builder
        written = {}
        for node in nodes:
            while self._is_open(node) and node.kind == "view":
                node = node.inputs[0]
            if self._is_written(node) and node not in written:
                written[node] = builder.destination(node)
        for node, out in written.items():
            self._write(node, out)
        if self._fields or self._dense:
            step = native.lookups(self._fields, self._dense, builder.threads(self._work))
            detail = f"{len(self._complaints)} lookups, {len(self._dense)} dense parts"
            builder.emit(step, detail, self._complaints)
        for node, out in written.items():
            builder.bind(node, out)
        for node in nodes:
            self._value(node)

    def _is_open(self, node: Node) -> bool:
        """Whether the node is this unit's, and not computed yet."""
        return node in self._members and not self._builder.is_bound(node)

    def _is_written(self, node: Node) -> bool:
        """Whether a pass can compute the node."""
        if not self._is_open(node) or node.dtype != "float32" or node.kind == "view":
            return False
        return node.op in ("concat", "stack") or self._is_rows(node)

    def _value(self, node: Node) -> View:
        """`node`, computed ahead of this pass."""
        if self._is_written(node):
            _Pass(self._builder, self._members).compute([node])
        elif self._is_open(node):
            for source in node.inputs:
                self._value(source)
            lower_alone(self._builder, node)
        return self._builder.view(node)

    # From an output back to the fields.

    def _write(self, node: Node, out: View) -> None:
        builder = self._builder
        if not out.size:
            return None
        if self._is_open(node):
            if node.op in ("concat", "stack"):
                for source, part in zip(node.inputs, builder.parts(node, out), strict=True):
                    self._write(source, part)
                return None
            if node.op == "reshape" and (inner := out.reshape(builder.shape(node.inputs[0]))):
                return self._write(node.inputs[0], inner)
            if self._is_rows(node):
                rows = self._rows(node)
                return self._add_field(rows, out.unsqueeze(-1) if rows.width == 1 else out)
            if node.op == "cast":
                node = node.inputs[0]
        self._add_dense(self._value(node), out)
        return None

    def _is_rows(self, node: Node) -> bool:
        return self._form(node) is not None

    def _form(self, node: Node) -> tuple[int, str] | None:
        """The width and the reduction of `_rows(node)`, or None if `node` is no such value."""
        if node not in self._members or node.dtype != "float32":
            return None
        if node.op in LOOKUPS:
            return self._builder.shape(node)[-1], node.attrs.get("mode", "sum")
        source = node.inputs[0]
        if node.op == "reshape" and (form := self._form(source)):
            return form if form[0] == 1 or self._builder.shape(node)[-1:] == (form[0],) else None
        if node.op == "add" and node.inputs[0] is not node.inputs[1]:
            forms = {self._form(x) for x in self._addends(node)}
            form = forms.pop() if forms else None
            return form if not forms and form and form[1] == "sum" else None
        if node.op not in ("sum", "mean"):
            return None
        axes, parts = node.attrs["axes"], self._summed_parts(node)
        forms = {self._form(part) for part in parts}
        if len(forms) > 1 or not (form := forms.pop()) or form[1] != "sum":
            return None
        if form[0] != 1 and len(source.shape) - 1 in axes:
            return None
        # A mean divides by the count of rows, and a mean of nothing is NaN.
        is_plain = all(part.op == "embedding" for part in parts) and all(
            self._builder.shape(source)
        )
        return (form[0], node.op) if node.op == "sum" or is_plain else None

    def _addends(self, node: Node) -> list[Node]:
        """The terms of a tree of additions, without the 0 that Python's `sum` starts from."""
        found, pending = [], [node]
        while pending:
            node = pending.pop()
            if node.op == "add" and node in self._members and len(set(node.inputs)) == 2:
                pending += node.inputs[::-1]
            elif not (node.is_constant and node.shape == () and node.value == 0):
                found.append(node)
        return found

    def _summed_parts(self, node: Node) -> Sequence[Node]:
        """A sum over the axis of a concat is the sum of its parts' sums."""
        source = node.inputs[0]
        is_join = source in self._members and source.op in ("concat", "stack")
        return source.inputs if is_join and source.attrs["axis"] in node.attrs["axes"] else [source]

    def _rows(self, node: Node) -> _Rows:
        builder, form = self._builder, self._form(node)
        assert form is not None
        result = _Rows((), *form)
        positions = result.positions(builder.shape(node))
        assert positions is not None

        def reshaped(view: View) -> View:
            return builder.reshape(view, (*positions, view.shape[-1]))

        if node.op in LOOKUPS:
            return replace(result, terms=[self._term(node).map(reshaped)])
        if node.op == "reshape":
            return self._rows(node.inputs[0]).map(reshaped)
        if node.op == "add":
            parts = [
                self._rows(x).map(lambda v: v.expand((*positions, v.shape[-1])))
                for x in self._addends(node)
            ]
            return replace(result, terms=[term for part in parts for term in part.terms])

        source, axes = node.inputs[0], node.attrs["axes"]

        def summed(view: View) -> View:
            """The axes of the sum join the bag."""
            moved = [*axes, len(view.shape) - 1]
            view = view.permute([*(a for a in range(len(view.shape)) if a not in moved), *moved])
            return builder.reshape(view, (*positions, math.prod(view.shape[-len(moved) :])))

        parts = [self._rows(part) for part in self._summed_parts(node)]
        if source.op == "stack":
            parts = [part.map(lambda view: view.unsqueeze(source.attrs["axis"])) for part in parts]
        return replace(result, terms=[term for part in parts for term in part.map(summed).terms])

    def _term(self, node: Node) -> _Term:
        table = node.input("weight")
        self._value(table)
        term = _Term(table, *self._ids(node.input("indices")), skip=node.attrs.get("skip"))
        if node.op == "embedding":
            return term.map(lambda view: view.unsqueeze(-1))
        if scales := node.optional_input("scales"):
            return replace(term, scales=self._value(scales).expand(term.ids.shape))
        return term

    def _ids(self, node: Node) -> tuple[View, View | None]:
        """What the ids were cut and cast from, and the constants that were added to them."""
        builder = self._builder
        if self._is_open(node):
            source = node.inputs[0]
            if node.kind == "view":
                ids, offsets = self._ids(source)
                return apply_view(builder, node, ids), offsets and apply_view(
                    builder, node, offsets
                )
            if node.op == "cast" and _keeps_ids(source.dtype, node.dtype):
                return self._ids(source) if source.dtype == "int32" else (self._value(source), None)
            constants = [x for x in node.inputs if x.is_constant]
            if node.op == "add" and node.dtype == "int64" and len(constants) == 1:
                ids, offsets = self._ids(node.inputs[source is constants[0]])
                if offsets is None:
                    shape = builder.shape(node)
                    return ids.expand(shape), builder.view(constants[0]).expand(shape)
        return self._value(node), None

    # The kernel's operands are [rows, columns, width or bag].

    def _add_field(self, rows: _Rows, out: View) -> None:
        views = [view for term in rows.terms for view in term.views]
        by_column = [term.offsets for term in rows.terms if term.offsets]
        for select, flatten in _three_axes([out, *views], by_column):
            terms: list[native.Term] = []
            for term in rows.map(select).map(flatten).terms:
                table = self._builder.view(term.table)
                offsets = term.offsets and term.offsets.select(0, 0)
                terms.append((table, term.ids, offsets, term.scales, term.skip))
                self._complaints.append(_complaint(term.table, table))
                self._work += term.ids.size * (rows.width + _ID_COST)
            self._fields.append((terms, rows.reduction, flatten(select(out))))

    def _add_dense(self, source: View, out: View) -> None:
        if len(out.shape) < 2:
            source, out = source.unsqueeze(-1), out.unsqueeze(-1)
        for select, flatten in _three_axes([out, source], []):
            self._dense.append((flatten(select(source)), flatten(select(out))))
        self._work += out.size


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
    axis = int(np.argmin(positions))
    for index in range(positions[axis]):
        pieces = ([view.select(axis, index) for view in group] for group in (views, by_column))
        for select, inner in _three_axes(*pieces):
            yield lambda view: select(view.select(axis, index)), inner  # noqa: B023


def _keeps_ids(source: str, target: str) -> bool:
    """Whether the kernel, reading `source` itself, sees the ids that the cast would give."""
    return source in ("float32", "float64", "int32") and target in ("int32", "int64")


def _complaint(table: Node, view: View) -> tuple[str, str]:
    name = table.name.removesuffix(".weight")
    return "id", f"is outside {f'table {name!r}' if name else 'its table'} ({view.shape[0]} rows)"


def _check(node: Node) -> None:
    require(node.dtype == "float32", f"we have no {node.dtype} kernel for it")


@lowers(LOOKUPS, _check)
def _lookups(builder: PlanBuilder, unit: Unit) -> None:
    _Pass(builder, frozenset(unit.nodes)).compute(unit.outputs)


@lowers("ragged_embedding_bag", _check)
def _ragged_bags(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    table, ids, starts, scales, *_ = *map(builder.view, node.inputs), None
    assert table and ids and starts  # noqa: PT018
    out = builder.destination(node)
    threads = builder.threads(ids.size * (out.shape[1] + _ID_COST))
    starts = convert(builder, starts, ids.dtype)
    step = native.embedding_bag(
        table, ids, starts, scales, node.attrs["skip"], node.attrs["mode"], out, threads
    )
    order = f"is out of order, or not within the {ids.size} ids; the first offset must be 0"
    builder.emit(
        step, node.attrs["mode"], [_complaint(node.input("weight"), table), ("offset", order)]
    )
    builder.bind(node, out)
