"""Layers on oneDNN's bfloat16 and float16 kernels.

Such a layer is a float32 node whose source is stored in 16 bits. Its weights are rounded already,
so packing them into that type loses nothing.
"""

import dataclasses
from collections.abc import Callable

from fusion_backend.decline import require
from fusion_backend.graph import Node, dtypes
from fusion_backend.onednn import Implementation
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.layers.primitives import (
    Operation,
    emit_operation,
    first_fast,
)


def check_layer(node: Node) -> None:
    source, *parameters = node.inputs
    for value in (node, *parameters, *([] if source.dtype in dtypes.LOW_FLOATS else [source])):
        require(value.dtype == "float32", f"we have no {value.dtype} kernel for it")


def takes_odd_channels(convolution: Implementation) -> bool:
    """Whether it is known to be right where a group has an odd number of channels.

    Those built on brgemm read 16-bit channels in pairs, and multiply whatever follows the last by
    0. A NaN there spreads, even to another sample.
    """
    return any(kind in convolution.name for kind in ("jit_bf16:", "_dw:"))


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
