"""A layer at the sizes of one plan, as every kernel sees it."""

import math
from collections.abc import Sequence

from fusion_backend import native
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.sizes import maximum
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import View

# With fewer rows, reading the weights takes longer than multiplying by them.
_MEMORY_BOUND_ROWS = 4
# Multiply-adds. Fewer take less time than waking the other threads does.
WORTH_THREADS = 300_000


class Layer:
    """`order` is how the result's axes lie in memory. Its last is the axis of the channels."""

    def __init__(self, builder: PlanBuilder, unit: Unit) -> None:
        self.unit, self.node = unit, unit.lead
        self.source, self.shape = builder.view(unit.lead.inputs[0]), builder.shape(unit.lead)
        self.weight = unit.lead.inputs[1]
        self.weight_shape = builder.shape(self.weight)
        self.order = tuple(self._order())
        self.channels = self.shape[self.order[-1]]
        self.rows = math.prod(self.shape[axis] for axis in self.order[:-1])

    def _order(self) -> Sequence[int]:
        last = len(self.shape) - 1
        if "conv" in self.node.op:
            return [0, *range(2, last + 1), 1]
        if "linear" in self.node.op:
            # Rows are taken in the order in which they lie, which need not be that of the axes.
            return [*(axis for axis in self.source.order if axis != last), last]
        return range(last + 1)

    @property
    def depth(self) -> int:
        """How many products one number of the result adds up."""
        if self.node.op == "matmul":
            return self.source.shape[-1]
        return math.prod(self.weight_shape[1:])

    @property
    def work(self) -> int:
        """What the layer costs, in multiply-adds of float32."""
        width = (
            self.channels
            if self.node.op == "conv"
            else maximum(self.channels, native.vector_lanes())
        )
        if self.weight.dtype == "int8":
            return maximum(self.rows, _MEMORY_BOUND_ROWS // 2) * self.depth * width // 2
        rows = self.rows if self.node.op == "matmul" else maximum(self.rows, _MEMORY_BOUND_ROWS)
        return rows * self.depth * width

    def as_matrix(self, view: View) -> View | None:
        """A view of the result's shape as dense rows of channels, if its strides allow."""
        matrix = view.permute(self.order).reshape((self.rows, self.channels))
        return matrix if matrix and (matrix.strides[1] == 1 or self.channels == 1) else None

    def is_dense(self, view: View) -> bool:
        return view.shape == self.shape and view.is_dense(self.order)

    def bias(self, builder: PlanBuilder) -> View | None:
        bias = self.node.optional_input("bias")
        return None if bias is None else builder.dense(builder.view(bias))
