"""A layer's epilogue: the elementwise nodes behind it, of which a kernel applies the first few."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from fusion_backend import native
from fusion_backend.graph import Node
from fusion_backend.ops import ALL_OPS
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import run_elementwise, spelling
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.views import View

_T = TypeVar("_T")
_NO_BOUNDS = (-math.inf, math.inf)


class PostOp(NamedTuple):
    """A node that is the only reader of the value before it."""

    node: Node
    operand: Node | None  # what else it reads, from outside the unit
    is_operand_first: bool
    widening: Node | None  # the `dequantize` or `cast` through which it reads a narrower operand

    @property
    def scalar(self) -> float | None:
        operand = self.operand
        is_scalar = operand and operand.is_constant and all(size == 1 for size in operand.shape)
        return float(operand.value.item()) if operand and is_scalar else None

    @property
    def is_float32(self) -> bool:
        return all(x.dtype == "float32" for x in (self.node, self.operand) if x)


class Epilogue:
    """A kernel asks in turn for each stage that it has. It then calls `write`."""

    def __init__(self, builder: PlanBuilder, layer: Layer) -> None:
        self._builder, self._layer = builder, layer
        self.last, self.rest = layer.node, list(layer.unit.nodes[1:])
        self.taken: list[PostOp] = []

    def take(self, translate: Callable[[PostOp], _T | None]) -> _T | None:
        """What the kernel makes of the next post-op. With None, that stays the next."""
        if (post_op := self._next()) is None or (found := translate(post_op)) is None:
            return None
        self.rest = [x for x in self.rest if x not in (post_op.node, post_op.widening)]
        self.last = post_op.node
        self.taken.append(post_op)
        return found

    def _next(self) -> PostOp | None:
        if (node := self._only_reader(self.last)) is None:
            return None
        others = [x for x in node.inputs if x is not self.last]
        operand, widening = next(iter(others), None), None
        if operand and operand in self.rest and _widens(operand) and self._only_reader(operand):
            operand, widening = operand.inputs[0], operand
        if others[1:] or operand in self._layer.unit.nodes:
            return None
        return PostOp(node, operand, node.inputs[0] is not self.last, widening)

    def _only_reader(self, value: Node) -> Node | None:
        readers = [node for node in self.rest for source in node.inputs if source is value]
        return readers[0] if len(readers) == 1 else None

    def operand(self, post_op: PostOp) -> View:
        assert post_op.operand is not None
        return self._builder.view(post_op.operand).expand(self._layer.shape)

    def take_addend(
        self, can_read: Callable[[View], object], accepts: Callable[[PostOp], bool] | None = None
    ) -> View | None:
        """It has the result's shape. By default it must be float32."""

        def addend(post_op: PostOp) -> View | None:
            is_accepted = accepts(post_op) if accepts else post_op.is_float32
            if post_op.node.op != "add" or not post_op.operand or not is_accepted:
                return None
            return view if can_read(view := self.operand(post_op)) else None

        return self.take(addend)

    def take_bounds(self) -> tuple[float, float]:
        return self.take(_bounds) or _NO_BOUNDS

    def take_activation(self) -> native.Instruction | None:
        """ReLU is left to a kernel's bounds."""
        return self.take(_activation)

    def take_rounding(self, dtype: str) -> None:
        """If there is one, `write` gives the kernel a destination of that dtype."""
        self.take(lambda x: x.node if (x.node.op, x.node.dtype) == ("cast", dtype) else None)

    def is_dead(self, post_op: PostOp) -> bool:
        """Whether the result may be written over the operand."""
        builder, layer, operand = self._builder, self._layer, post_op.operand
        if not operand or operand.is_constant or layer.unit.result in builder.schedule.joins:
            return False
        return layer.is_dense(builder.view(operand)) and builder.can_overwrite(operand)

    def write(
        self,
        can_write: Callable[[View], object],
        emit: Callable[[View], None],
        may_overwrite: bool = True,
    ) -> None:
        """Have `emit` compute the layer and what was taken, then compute the rest and bind it.

        `emit` gets an addend that is dead, or else the best destination that passes `can_write`.
        """
        builder, layer, dtype = self._builder, self._layer, self.last.dtype
        out = builder.destination(layer.unit.result, layer.order)
        addend = next((x for x in self.taken[:1] if x.node.op == "add" and may_overwrite), None)
        if addend and addend.operand and addend.operand.dtype == dtype and self.is_dead(addend):
            first = builder.view(addend.operand)
        elif out.dtype == dtype and can_write(out):
            first = out
        else:
            first = builder.allocate(dtype, layer.shape, layer.order)
        emit(first)
        if self.rest:
            run_elementwise(builder, self.rest, out, {self.last: first})
        builder.bind(layer.unit.result, out if self.rest else first)

    def describe(self, kernel: str) -> str:
        nodes = (x for post_op in self.taken for x in (post_op.widening, post_op.node) if x)
        return " + ".join([kernel, *(node.op for node in nodes)])


def _widens(node: Node) -> bool:
    is_cast = node.op == "cast" and (node.inputs[0].dtype, node.dtype) == ("bfloat16", "float32")
    return is_cast or node.op == "dequantize"


def _bounds(post_op: PostOp) -> tuple[float, float] | None:
    node = post_op.node
    if node.op not in ("relu", "clamp") or not post_op.is_float32:
        return None
    given = (0, None) if node.op == "relu" else (node.attrs["min"], node.attrs["max"])
    low, high = (a if b is None else float(b) for a, b in zip(_NO_BOUNDS, given, strict=True))
    return (low, high) if low <= high else None  # which a bound of NaN fails too


def _activation(post_op: PostOp) -> native.Instruction | None:
    node = post_op.node
    if node.op == "relu" or "activation" not in ALL_OPS[node.op].traits or not post_op.is_float32:
        return None
    op, immediates = spelling(node)
    return op, "float32", (0,), immediates
