"""Reading a value as rows of tables: which tables, by which ids, reduced how.

The ids are a view of whatever they were cut from, so the slices and casts before a lookup cost
nothing, and a sum after it only moves an axis of that view into the bag.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fusion_backend.graph import Node
from fusion_backend.graph.build import is_zero
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.movement import apply_view
from fusion_backend.runtime.units import LOOKUPS
from fusion_backend.runtime.views import View


@dataclass(frozen=True)
class Term:
    """Rows of one table. The views have the shape [*positions, bag]."""

    table: Node
    ids: View
    offsets: View | None = None
    scales: View | None = None
    skip: int | None = None

    @property
    def views(self) -> list[View]:
        return [view for view in (self.ids, self.offsets, self.scales) if view]

    def map(self, change: Callable[[View], View]) -> "Term":
        offsets, scales = (view and change(view) for view in (self.offsets, self.scales))
        return replace(self, ids=change(self.ids), offsets=offsets, scales=scales)


@dataclass(frozen=True)
class Rows:
    """A value that is, at each position, a reduction of rows of tables.

    Its last axis runs along the rows, and the others are the positions. With rows of width 1,
    which models squeeze and concatenate freely, all its axes are positions.
    """

    terms: Sequence[Term]
    width: int
    reduction: str = "sum"

    def positions(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        if self.width == 1:
            return shape
        return shape[:-1] if shape[-1:] == (self.width,) else None

    def map(self, change: Callable[[View], View]) -> "Rows":
        return replace(self, terms=[term.map(change) for term in self.terms])


class RowReader:
    """Looks through `members`, which are in order. `compute` gives the value of any other node."""

    def __init__(
        self, builder: PlanBuilder, members: Sequence[Node], compute: Callable[[Node], View]
    ) -> None:
        self._builder, self._members, self._value = builder, frozenset(members), compute
        self._forms: dict[Node, tuple[int, str, str] | None] = {}
        for node in members:
            self._forms[node] = self._form(node)

    def is_rows(self, node: Node) -> bool:
        return self._forms.get(node) is not None

    def _form(self, node: Node) -> tuple[int, str, str] | None:
        """The width, the reduction and the tables' dtype, or None if `node` is no such value."""
        if node.dtype != "float32":
            return None
        if node.op in LOOKUPS:
            return (
                self._builder.shape(node)[-1],
                node.attrs.get("mode", "sum"),
                node.inputs[0].dtype,
            )
        source = node.inputs[0]
        if node.op == "reshape" and (form := self._forms.get(source)):
            return form if form[0] == 1 or self._builder.shape(node)[-1:] == (form[0],) else None
        if node.op == "add" and node.inputs[0] is not node.inputs[1]:
            forms = {self._forms.get(x) for x in node.inputs if not is_zero(x)}
            form = forms.pop() if forms else None
            return form if not forms and form and form[1] == "sum" else None
        if node.op not in ("sum", "mean"):
            return None
        axes, parts = node.attrs["axes"], self._summed_parts(node)
        forms = {self._forms.get(part) for part in parts}
        if len(forms) > 1 or not (form := forms.pop()) or form[1] != "sum":
            return None
        if form[0] != 1 and len(source.shape) - 1 in axes:
            return None
        # A mean divides by the count of rows, and a mean of nothing is NaN.
        is_plain = all(part.op == "embedding" for part in parts) and all(
            self._builder.shape(source)
        )
        return (form[0], node.op, form[2]) if node.op == "sum" or is_plain else None

    def _addends(self, node: Node) -> list[Node]:
        """The terms of a tree of additions, without the 0 that Python's `sum` starts from."""
        found, pending = [], [node]
        while pending:
            node = pending.pop()
            if node.op == "add":
                pending += node.inputs[::-1]
            elif not is_zero(node):
                found.append(node)
        return found

    def _summed_parts(self, node: Node) -> Sequence[Node]:
        """A sum over the axis of a concat is the sum of its parts' sums."""
        source = node.inputs[0]
        is_join = source in self._members and source.op in ("concat", "stack")
        return source.inputs if is_join and source.attrs["axis"] in node.attrs["axes"] else [source]

    def read(self, node: Node) -> Rows:
        builder, form = self._builder, self._forms[node]
        assert form is not None
        result = Rows((), *form[:2])
        positions = result.positions(builder.shape(node))
        assert positions is not None

        def reshaped(view: View) -> View:
            return builder.reshape(view, (*positions, view.shape[-1]))

        if node.op in LOOKUPS:
            return replace(result, terms=[self._term(node).map(reshaped)])
        if node.op == "reshape":
            return self.read(node.inputs[0]).map(reshaped)
        if node.op == "add":
            parts = [
                self.read(x).map(lambda v: v.expand((*positions, v.shape[-1])))
                for x in self._addends(node)
            ]
            return replace(result, terms=[term for part in parts for term in part.terms])

        source, axes = node.inputs[0], node.attrs["axes"]

        def summed(view: View) -> View:
            """The axes of the sum join the bag."""
            moved = [*axes, len(view.shape) - 1]
            view = view.permute([*(a for a in range(len(view.shape)) if a not in moved), *moved])
            return builder.reshape(view, (*positions, math.prod(view.shape[-len(moved) :])))

        parts = [self.read(part) for part in self._summed_parts(node)]
        if source.op == "stack":
            parts = [part.map(lambda view: view.unsqueeze(source.attrs["axis"])) for part in parts]
        return replace(result, terms=[term for part in parts for term in part.map(summed).terms])

    def _term(self, node: Node) -> Term:
        table = node.input("weight")
        self._value(table)
        term = Term(table, *self._ids(node.input("indices")), skip=node.attrs.get("skip"))
        if node.op == "embedding":
            return term.map(lambda view: view.unsqueeze(-1))
        if scales := node.optional_input("scales"):
            return replace(term, scales=self._value(scales).expand(term.ids.shape))
        return term

    def _ids(self, node: Node) -> tuple[View, View | None]:
        """What the ids were cut and cast from, and the constants that were added to them."""
        builder = self._builder
        if node in self._members and not builder.is_bound(node):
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


def _keeps_ids(source: str, target: str) -> bool:
    """Whether the kernel, reading `source` itself, sees the ids that the cast would give."""
    return source in ("float32", "float64", "int32") and target in ("int32", "int64")
