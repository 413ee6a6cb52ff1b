"""Batched products of two values that are computed at run time."""

import math
from collections.abc import Iterator

from fusion_backend import native
from fusion_backend.onednn import Arg, Implementation
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import convert
from fusion_backend.runtime.lowering.layers.epilogue import Epilogue, PostOp
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.layers.primitives import (
    Operation,
    Request,
    emit_operation,
    first_fast,
    library_of,
)
from fusion_backend.runtime.sizes import is_open
from fusion_backend.runtime.views import View, dense_strides

# oneDNN copies both factors into blocks, which pays once every side of a product is this long.
_LARGE = 256


def _factors(builder: PlanBuilder, layer: Layer) -> list[View]:
    views = map(builder.view, layer.node.inputs)
    return [x.expand((1,) * (len(layer.shape) - len(x.shape)) + x.shape) for x in views]


def emit_own(builder: PlanBuilder, layer: Layer, threads: int) -> None:
    factors = (convert(builder, x, "float32") for x in _factors(builder, layer))
    a, b = (x.expand((*layer.shape[:-2], *x.shape[-2:])) for x in factors)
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
    sides = (layer.channels, layer.depth, layer.shape[-2])
    return all(not is_open(side) and side >= _LARGE for side in sides)


def low_pays(builder: PlanBuilder, layer: Layer) -> bool:
    return "amx" in builder.context.features or is_large(builder, layer)


def has_onednn(builder: PlanBuilder, layer: Layer, dtype: str = "float32") -> bool:
    """It would need a plan for each value of an open size, unless that is the first batch axis."""
    sides = (layer.depth, *layer.shape[-2:])
    if any(map(is_open, (*sides, *layer.shape[1:]))) or min(sides) <= 1:
        return False
    is_stored_so = dtype == "float32" or all(x.dtype == dtype for x in layer.node.inputs)
    return is_stored_so and first_fast(_operation(builder, layer, dtype).sample(1)) is not None


def emit_onednn(builder: PlanBuilder, layer: Layer, threads: int, dtype: str = "float32") -> None:
    def operands(chosen: Implementation) -> dict[int, View | None]:
        a, b = (
            builder.dense(convert(builder, x, dtype), _order_for_onednn(x))
            for x in _factors(builder, layer)
        )
        return {Arg.SRC: a, Arg.WEIGHTS: b}

    emit_operation(builder, layer, _operation(builder, layer, dtype), threads, operands)


def _operation(builder: PlanBuilder, layer: Layer, dtype: str) -> Operation:
    library, (rows, *rest) = library_of(builder), layer.shape
    factors = [
        (
            None if is_open(rows) and x.shape[0] != 1 else int(x.shape[0]),
            [*map(int, x.shape[1:])],
            _order_for_onednn(x),
        )
        for x in _factors(builder, layer)
    ]

    def implementations(request: Request) -> Iterator[Implementation]:
        a, b = (
            library.strided(
                shape := (first or request.rows, *sizes), dense_strides(shape, order), dtype
            )
            for first, sizes, order in factors
        )
        out = library.strided((request.rows, *rest), dtype=request.writes)
        return library.matmul(a, b, None, out, request.post_ops, threads=request.threads)

    return Operation("matmul", dtype, rows, (32, 4, 1), implementations)


def _order_for_onednn(view: View) -> list[int]:
    *batch, rows, columns = range(len(view.shape))
    return [*batch, columns, rows] if view.strides[rows] == 1 else [*batch, rows, columns]
