"""Layers on oneDNN's bfloat16 and float16 kernels.

Such a layer is a float32 node whose source is stored in 16 bits. Its weights are rounded already,
so packing them into that type loses nothing.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from fusion_backend.decline import require
from fusion_backend.graph import Node, dtypes
from fusion_backend.onednn import Arg, Implementation, PostOp
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.layer import Layer, bias_of
from fusion_backend.runtime.lowering.layers.primitives import (
    Operation,
    emit_operation,
    first_fast,
    library_of,
    packed,
)
from fusion_backend.runtime.views import View


def check_layer(node: Node) -> None:
    source, *parameters = node.inputs
    for value in (node, *parameters, *([] if source.dtype in dtypes.LOW_FLOATS else [source])):
        require(value.dtype == "float32", f"we have no {value.dtype} kernel for it")


def try_emit(builder: PlanBuilder, layer: Layer, operation: Callable[[str], Operation]) -> bool:
    """Emit `operation(the dtype that it writes)`, unless oneDNN has no real kernel for it."""
    wide = operation("float32")
    if not layer.node.input("weight").is_constant or not first_fast(wide.implementations(())):
        return False
    dtype, last = layer.node.input("input").dtype, layer.unit.result
    only_rounds = layer.unit.nodes[len(layer.links) + 1 :] == (last,) and last.op == "cast"
    narrow = operation(dtype).implementations if only_rounds and last.dtype == dtype else None
    emit_operation(builder, layer, dataclasses.replace(wide, rounding=narrow))
    return True


def inner_product(
    builder: PlanBuilder, layer: Layer, source: View, threads: int, writes: str
) -> Operation:
    library, weight, bias = library_of(builder), layer.node.input("weight"), bias_of(builder, layer)

    def implementations(post_ops: Sequence[PostOp]) -> Iterator[Implementation]:
        return library.inner_product(
            library.strided(source.shape, dtype=source.dtype),
            library.any_layout(builder.shape(weight), source.dtype),
            library.strided(bias.shape) if bias else None,
            library.strided((layer.rows, layer.channels), dtype=writes),
            post_ops,
            threads=threads,
        )

    def operands(chosen: Implementation) -> dict[int, View]:
        weights = packed(builder, weight, chosen.layout(Arg.WEIGHTS))
        found: dict[int, View] = {Arg.SRC: builder.dense(source), Arg.WEIGHTS: weights}
        return found | ({Arg.BIAS: bias} if bias else {})

    return Operation(f"{source.dtype} inner_product", implementations, operands, as_matrix=True)
