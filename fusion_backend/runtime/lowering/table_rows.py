"""Reading a value as rows of tables: which tables, by which ids, reduced how.

The ids are a view of whatever they were cut from, so the slices and casts before a lookup cost
nothing, and a sum after it only moves an axis of that view into the bag.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fusion_backend.graph import Node
from fusion_backend.graph.table_rows import DENSE_LOOKUPS, addends, summed_parts, table_rows
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.movement import apply_view
from fusion_backend.runtime.views import View


@dataclass(frozen=True)
class Term:
    """Rows of one table. The views have the shape [*positions, bag]."""

    lookup: Node
    ids: View
    offsets: View | None = None
    scales: View | None = None
    skip: int | None = None

    @property
    def table(self) -> Node:
        return self.lookup.input("weight")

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
        found = table_rows(members, builder.shape).items()
        self._forms = {node: form for node, form in found if node.dtype == "float32"}

    def is_rows(self, node: Node) -> bool:
        return node in self._forms

    def read(self, node: Node) -> Rows:
        builder, form = self._builder, self._forms[node]
        result = Rows((), form.width, form.reduction)
        positions = result.positions(builder.shape(node))
        assert positions is not None

        def reshaped(view: View) -> View:
            return builder.reshape(view, (*positions, view.shape[-1]))

        if node.op in DENSE_LOOKUPS:
            return replace(result, terms=[self._term(node).map(reshaped)])
        if node.op == "reshape":
            return self.read(node.inputs[0]).map(reshaped)
        if node.op == "add":
            parts = [
                self.read(x).map(lambda v: v.expand((*positions, v.shape[-1])))
                for x in addends(node)
            ]
            return replace(result, terms=[term for part in parts for term in part.terms])

        source, axes = node.inputs[0], node.attrs["axes"]

        def summed(view: View) -> View:
            """The axes of the sum join the bag."""
            moved = [*axes, len(view.shape) - 1]
            view = view.permute([*(a for a in range(len(view.shape)) if a not in moved), *moved])
            return builder.reshape(view, (*positions, math.prod(view.shape[-len(moved) :])))

        parts = [self.read(part) for part in summed_parts(node, self._members)]
        if source.op == "stack":
            parts = [part.map(lambda view: view.unsqueeze(source.attrs["axis"])) for part in parts]
        return replace(result, terms=[term for part in parts for term in part.map(summed).terms])

    def _term(self, node: Node) -> Term:
        self._value(node.input("weight"))
        term = Term(node, *self._ids(node.input("indices")), skip=node.attrs.get("skip"))
        if node.op.endswith("embedding"):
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
