"""A layer with the elementwise nodes behind it, and where their results are written."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fusion_backend.graph import Node
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import run_elementwise
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import View


class Link(NamedTuple):
    """A node that is the only reader of the value before it, and so could be a post-op."""

    node: Node
    operand: Node | None  # what else it reads, from outside the unit
    operand_first: bool

    @property
    def scalar(self) -> float | None:
        operand = self.operand
        is_scalar = operand and operand.is_constant and all(size == 1 for size in operand.shape)
        return float(operand.value.item()) if operand and is_scalar else None


class Layer:
    """`order` is how the result's axes lie in memory. Its last is the axis of the channels."""

    def __init__(self, builder: PlanBuilder, unit: Unit, order: Sequence[int]) -> None:
        self.unit, self.node, self.order = unit, unit.lead, tuple(order)
        self.shape = builder.shape(unit.lead)
        self.channels = self.shape[order[-1]]
        self.rows = math.prod(self.shape) // self.channels
        self.links = tuple(_links(unit))

    def as_matrix(self, view: View) -> View | None:
        """A view of the result's shape as dense rows of channels, if its strides allow."""
        matrix = view.permute(self.order).reshape((self.rows, self.channels))
        return matrix if matrix and (matrix.strides[1] == 1 or self.channels == 1) else None

    def is_dense(self, view: View) -> bool:
        return view.shape == self.shape and view.is_dense(self.order)

    def dead_addend(self, builder: PlanBuilder) -> View | None:
        """What the first post-op adds, if the result may take its place."""
        if not self.links or self.unit.result in builder.schedule.hosts:
            return None
        node, operand, _ = self.links[0]
        if node.op != "add" or operand is None or operand.is_constant:
            return None
        view = builder.view(operand)
        return view if self.is_dense(view) and builder.can_overwrite(operand) else None

    def write(
        self,
        builder: PlanBuilder,
        taken: int,
        can_write: Callable[[View], object],
        emit: Callable[[View], None],
        over: View | None = None,
    ) -> None:
        """Have `emit` compute the layer and `taken` links, then compute the rest and bind it.

        `emit` is given `over`, or else the best destination that passes `can_write`.
        """
        last, *rest = self.unit.nodes[taken:]
        out = builder.destination(self.unit.result, self.order)
        if over:
            first = over
        elif out.dtype == "float32" and can_write(out):
            first = out
        else:
            first = builder.allocate("float32", self.shape, self.order)
        emit(first)
        if rest:
            run_elementwise(builder, rest, out, {last: first})
        builder.bind(self.unit.result, out if rest else first)

    def describe(self, kernel: str, taken: int) -> str:
        return " + ".join([kernel, *(link.node.op for link in self.links[:taken])])


def bias_of(builder: PlanBuilder, layer: Layer) -> View | None:
    bias = layer.node.optional_input("bias")
    return None if bias is None else builder.dense(builder.view(bias))


def _links(unit: Unit) -> Iterator[Link]:
    previous, *tail = unit.nodes
    for node in tail:
        others = [x for x in node.inputs if x is not previous]
        reads = sum(reader.inputs.count(previous) for reader in tail)
        if reads != 1 or previous not in node.inputs or len(others) > 1:
            return
        if any(x in tail for x in others) or any(x.dtype != "float32" for x in (node, *others)):
            return
        yield Link(node, others[0] if others else None, node.inputs[0] is not previous)
        previous = node
