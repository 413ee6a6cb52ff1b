"""Batched products of two values that are computed at run time."""

import math
from collections.abc import Iterator, Sequence

from fusion_backend import native
from fusion_backend.onednn import Arg, Implementation, PostOp
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.choice import Candidate, emit_best
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.layers.primitives import (
    Operation,
    emit_operation,
    first_fast,
    library_of,
)
from fusion_backend.runtime.lowering.table import lowers
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import View, dense_strides

# oneDNN copies both factors into blocks, which pays once every side of a product is this long.
_LARGE = 256


@lowers("matmul", needs_onednn=True)
def _matmul(builder: PlanBuilder, unit: Unit) -> None:
    rank = len(unit.lead.shape)
    layer = Layer(builder, unit, range(rank))
    a, b = (builder.view(node) for node in unit.lead.inputs)
    a, b = (x.expand((1,) * (rank - len(x.shape)) + x.shape) for x in (a, b))
    sides = *a.shape[-2:], layer.channels
    product = _Product(layer, a, b)

    candidates: dict[str, Candidate] = {"own": product.emit_own}
    if min(sides) > 1 and first_fast(product.implementations(builder, 1, ())):
        candidates["onednn"] = product.emit_onednn
    prefer = "onednn" if min(sides) >= _LARGE else "own"
    work = layer.rows * sides[1] * max(layer.channels, native.vector_lanes())
    geometry = [sides[0].bit_length(), sides[1].bit_length(), b.strides[-1] == 1]
    emit_best(builder, layer, candidates, prefer=prefer, work=work, geometry=geometry)


class _Product:
    def __init__(self, layer: Layer, a: View, b: View) -> None:
        self.layer, self.factors = layer, (a, b)

    def emit_own(self, builder: PlanBuilder, threads: int) -> None:
        layer, scale = self.layer, _scale_of(self.layer)
        a, b = (x.expand((*layer.shape[:-2], *x.shape[-2:])) for x in self.factors)
        taken = int(scale is not None)

        def emit(out: View) -> None:
            step = native.matmul(a, b, 1 if scale is None else scale, out, threads)
            builder.emit(step, layer.describe("matmul", taken))

        layer.write(builder, taken, lambda view: True, emit)

    def emit_onednn(self, builder: PlanBuilder, threads: int) -> None:
        def operands(chosen: Implementation) -> dict[int, View]:
            a, b = (builder.dense(x, _order_for_onednn(x)) for x in self.factors)
            return {Arg.SRC: a, Arg.WEIGHTS: b}

        def implementations(post_ops: Sequence[PostOp]) -> Iterator[Implementation]:
            return self.implementations(builder, threads, post_ops)

        emit_operation(builder, self.layer, Operation("matmul", implementations, operands))

    def implementations(
        self, builder: PlanBuilder, threads: int, post_ops: Sequence[PostOp]
    ) -> Iterator[Implementation]:
        library = library_of(builder)
        a, b = (
            library.strided(x.shape, dense_strides(x.shape, _order_for_onednn(x)))
            for x in self.factors
        )
        out = library.strided(self.layer.shape)
        return library.matmul(a, b, None, out, post_ops, threads=threads)


def _order_for_onednn(view: View) -> list[int]:
    *batch, rows, columns = range(len(view.shape))
    return [*batch, columns, rows] if view.strides[rows] == 1 else [*batch, rows, columns]


def _scale_of(layer: Layer) -> float | None:
    """The factor, if the first link only scales."""
    link = layer.links[0] if layer.links else None
    if link is None or (number := link.scalar) is None:
        return None
    if link.node.op == "div" and not link.operand_first and abs(math.frexp(number)[1]) < 100:
        return 1 / number if number else None
    return number if link.node.op == "mul" else None
