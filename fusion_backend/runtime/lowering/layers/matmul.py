"""Batched products of two values that are computed at run time."""

import functools
import math
from collections.abc import Iterator, Sequence

from fusion_backend import native, onednn
from fusion_backend.onednn import Arg, Implementation
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.epilogue import Epilogue, PostOp
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.layers.primitives import (
    Operation,
    emit_operation,
    first_fast,
    library_of,
)
from fusion_backend.runtime.views import View, dense_strides

# oneDNN copies both factors into blocks, which pays once every side of a product is this long.
_LARGE = 256


def _factors(builder: PlanBuilder, layer: Layer) -> list[View]:
    views = map(builder.view, layer.node.inputs)
    return [x.expand((1,) * (len(layer.shape) - len(x.shape)) + x.shape) for x in views]


def emit_own(builder: PlanBuilder, layer: Layer, threads: int) -> None:
    a, b = (x.expand((*layer.shape[:-2], *x.shape[-2:])) for x in _factors(builder, layer))
    epilogue = Epilogue(builder, layer)
    scale = epilogue.take(_scale)

    def emit(out: View) -> None:
        step = native.matmul(a, b, 1 if scale is None else scale, out, threads)
        builder.emit(step, epilogue.describe("matmul"))

    epilogue.write(lambda view: True, emit)


def _scale(post_op: PostOp) -> float | None:
    """The factor, if the post-op only scales."""
    if not post_op.is_float32 or (number := post_op.scalar) is None:
        return None
    is_quotient = post_op.node.op == "div" and not post_op.is_operand_first
    if is_quotient and abs(math.frexp(number)[1]) < 100:
        return 1 / number if number else None
    return number if post_op.node.op == "mul" else None


def is_large(builder: PlanBuilder, layer: Layer) -> bool:
    return all(side >= _LARGE for side in (layer.channels, layer.depth, layer.shape[-2]))


def has_onednn(builder: PlanBuilder, layer: Layer) -> bool:
    if min(layer.depth, *layer.shape[-2:]) <= 1:
        return False
    return first_fast(_implementations(builder, layer, 1, "float32", ())) is not None


def emit_onednn(builder: PlanBuilder, layer: Layer, threads: int) -> None:
    def operands(chosen: Implementation) -> dict[int, View | None]:
        a, b = (builder.dense(x, _order_for_onednn(x)) for x in _factors(builder, layer))
        return {Arg.SRC: a, Arg.WEIGHTS: b}

    found = functools.partial(_implementations, builder, layer, threads)
    emit_operation(builder, layer, Operation("matmul", "float32", found, operands))


def _implementations(
    builder: PlanBuilder, layer: Layer, threads: int, writes: str, post_ops: Sequence[onednn.PostOp]
) -> Iterator[Implementation]:
    library = library_of(builder)
    a, b = (
        library.strided(x.shape, dense_strides(x.shape, _order_for_onednn(x)))
        for x in _factors(builder, layer)
    )
    out = library.strided(layer.shape, dtype=writes)
    return library.matmul(a, b, None, out, post_ops, threads=threads)


def _order_for_onednn(view: View) -> list[int]:
    *batch, rows, columns = range(len(view.shape))
    return [*batch, columns, rows] if view.strides[rows] == 1 else [*batch, rows, columns]
