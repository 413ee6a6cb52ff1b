"""The post-ops that the int8 kernel applies to its sums, each of which may be absent:

add an addend, which may be bytes -> an activation -> bounds -> quantize
"""

import math

from fusion_backend import native
from fusion_backend.graph import Node
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import spelling
from fusion_backend.runtime.lowering.layers.epilogue import bounds_of
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.views import View

_ACTIVATIONS = "gelu silu sigmoid tanh mish hardswish hardsigmoid leaky_relu elu softplus".split()


class Int8Epilogue:
    def __init__(self, builder: PlanBuilder, layer: Layer) -> None:
        self._builder, self._layer = builder, layer
        self.last, self.rest = layer.node, list(layer.unit.nodes[1:])
        self.taken: tuple[Node, ...] = ()
        self.addend: Node | None = None
        self.dequantize: Node | None = None  # of the addend
        self.activation: native.Instruction | None = None
        self.bounds = (-math.inf, math.inf)
        self.quantize: Node | None = None

        if (node := self._reader(self.last)) and node.op == "add":
            self._take_addend(node)
        if (node := self._reader(self.last)) and node.op in _ACTIVATIONS:
            op, immediates = spelling(self._take(node))
            self.activation = (op, "float32", (0,), immediates)
        if (node := self._reader(self.last)) and (bounds := bounds_of(node)):
            self._take(node)
            self.bounds = bounds
        node = self._reader(self.last)
        if node and node.op == "quantize" and self._goes_by_channel(node):
            self.quantize = self._take(node)

    def as_matrix(self, addend: Node) -> View | None:
        return self._layer.as_matrix(self._builder.view(addend).expand(self._layer.shape))

    def dead_addend(self) -> View | None:
        """The addend, if the result may take its place."""
        builder, addend = self._builder, self.addend
        if addend is None or addend.is_constant or addend.dtype != self.last.dtype or self.rest:
            return None
        view, is_hosted = builder.view(addend), self.last in builder.schedule.hosts
        is_free = not is_hosted and self._layer.is_dense(view) and builder.can_overwrite(addend)
        return view if is_free else None

    def _reader(self, value: Node) -> Node | None:
        readers = [node for node in self.rest for source in node.inputs if source is value]
        return readers[0] if len(readers) == 1 else None

    def _take(self, node: Node) -> Node:
        self.rest.remove(node)
        self.last, self.taken = node, (*self.taken, node)
        return node

    def _take_addend(self, add: Node) -> None:
        addend, dequantize = add.inputs[add.inputs[0] is self.last], None
        if addend in self.rest and addend.op == "dequantize" and self._reader(addend):
            if not self._goes_by_channel(addend):
                return
            addend, dequantize = addend.inputs[0], addend
        if addend in self._layer.unit.nodes:
            return
        if self.as_matrix(addend):
            self.addend, self.dequantize = addend, dequantize and self._take(dequantize)
            self._take(add)

    def _goes_by_channel(self, node: Node) -> bool:
        """Whether its factors, if it has any, are one constant for each channel."""
        later_axes = len(self._layer.shape) - 1 - self._layer.order[-1]
        shape = (self._layer.channels, *[1] * later_axes)
        return all(x.is_constant and x.shape == shape for x in node.inputs[1:])
