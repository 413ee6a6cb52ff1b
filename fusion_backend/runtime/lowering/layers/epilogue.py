"""The post-ops that our own kernels apply in registers: an addend, and then bounds."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fusion_backend.graph import Node
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.views import View

_OPEN = (-math.inf, math.inf)


class Epilogue(NamedTuple):
    taken: int  # of the layer's links
    addend: View | None  # of the result's shape
    bounds: tuple[float, float]


def find_epilogue(
    builder: PlanBuilder, layer: Layer, can_read: Callable[[View], object]
) -> Epilogue:
    links, addend = layer.links, None
    if links and links[0].node.op == "add" and links[0].operand:
        view = builder.view(links[0].operand).expand(layer.shape)
        addend = view if can_read(view) else None
    taken = int(addend is not None)
    bounds = bounds_of(links[taken].node) if links[taken:] else None
    return Epilogue(taken + (bounds is not None), addend, bounds or _OPEN)


def bounds_of(node: Node) -> tuple[float, float] | None:
    if node.op == "relu":
        return 0.0, math.inf
    if node.op != "clamp":
        return None
    low, high = (
        default if bound is None else float(bound)
        for bound, default in zip((node.attrs["min"], node.attrs["max"]), _OPEN, strict=True)
    )
    return (low, high) if low <= high else None  # which a bound of NaN fails too
