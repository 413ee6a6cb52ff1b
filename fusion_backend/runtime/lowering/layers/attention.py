"""Attention, with every operand read and written where it lies."""

import math

from fusion_backend import native
from fusion_backend._util.decline import require
from fusion_backend.graph import Node
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.views import View


def check(node: Node) -> None:
    for value in (node, *node.inputs[:3]):
        require(value.dtype == "float32", f"we have no {value.dtype} kernel for it")
    for mask in node.inputs[3:]:
        require(mask.dtype in ("float32", "bool"), f"we have no kernel for a {mask.dtype} mask")


def emit(builder: PlanBuilder, layer: Layer, threads: int) -> None:
    node, attrs = layer.node, builder.attrs(layer.node)
    *leading, queries, features = shape = layer.shape
    heads = math.prod(leading[:-1]), math.prod(leading[-1:])

    def by_head(view: View, *matrix: int) -> View:
        return builder.reshape(view.expand((*leading, *matrix)), (*heads, *matrix))

    views = [builder.view(x) for x in node.inputs]
    query, key, value = (by_head(view, *view.shape[-2:]) for view in views[:3])
    keys = key.shape[2]
    masks = [by_head(view, queries, keys) for view in views[3:]]

    # The heads of a position lie side by side, as the projection that follows reads them.
    order = (0, 2, 1, 3) if len(shape) == 4 else None
    out = builder.destination(node, order)
    if out.reshape((*heads, queries, features)) is None:
        out = builder.allocate(node.dtype, shape, order)

    is_sdpa = attrs["masked_rows_zero"] and attrs["fill"] == -math.inf
    step = native.attention(
        query,
        key,
        value,
        masks,
        float(attrs["scale"]),
        attrs["causal"],
        None if is_sdpa else float(attrs["fill"]),
        attrs["masked_rows_zero"],
        by_head(out, queries, features),
        threads,
    )
    builder.emit(step)
    builder.bind(node, out)
