"""oneDNN's primitives as steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fusion_backend import native
from fusion_backend.errors import FusionError
from fusion_backend.graph import Array, Node, dtypes
from fusion_backend.onednn import Arg, Implementation, Layout, Library, PostOp, post_op_arg
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.layers.post_ops import translate
from fusion_backend.runtime.views import View


def library_of(builder: PlanBuilder) -> Library:
    assert builder.machine.library is not None, "the rule is registered as one that needs oneDNN"
    return builder.machine.library


def first_fast(implementations: Iterator[Implementation]) -> Implementation | None:
    return next((found for found in implementations if not found.is_reference), None)


def packed(builder: PlanBuilder, weight: Node, layout: Layout) -> View:
    """A constant in `layout`, which all plans share."""

    def pack() -> Array:
        value = weight.value.reshape(layout.shape)
        return library_of(builder).pack(value, layout, builder.machine.threads)

    array = builder.machine.shared(("packed", weight, layout), pack)
    return builder.constant(array.view(dtypes.storage(layout.dtype)), layout.dtype)


def emit_primitive(
    builder: PlanBuilder, implementation: Implementation, operands: Mapping[int, View], detail: str
) -> None:
    primitive = implementation.create()
    layouts = {arg: implementation.layout(arg) for arg in (*operands, Arg.SCRATCHPAD)}
    scratchpad = layouts[Arg.SCRATCHPAD]
    step = native.primitive(
        primitive.handle.address,
        [(arg, layouts[arg].handle.address, x, arg == Arg.DST) for arg, x in operands.items()],
        (scratchpad.handle.address, scratchpad.nbytes) if scratchpad.nbytes else None,
        implementation.name,
        (primitive, layouts),
        implementation.threads,
    )
    builder.emit(step, detail)


@dataclass(frozen=True)
class Operation:
    """A layer as oneDNN sees it, with a destination that is dense in the layer's order."""

    name: str
    implementations: Callable[[Sequence[PostOp]], Iterator[Implementation]]
    # The source, the weights and the bias, in the layouts that an implementation wants.
    operands: Callable[[Implementation], dict[int, View]]
    as_matrix: bool = False
    # The same, but writing the unit's result, which is the last link's rounded to 16 bits.
    rounding: Callable[[Sequence[PostOp]], Iterator[Implementation]] | None = None


def emit_operation(builder: PlanBuilder, layer: Layer, operation: Operation) -> None:
    """With all the post-ops that leave oneDNN's best implementation in place."""
    plain = first_fast(operation.implementations(())) or next(operation.implementations(()), None)
    if plain is None:
        where = layer.node.module_path or layer.node.name
        raise FusionError(f"{where}: oneDNN has no {operation.name} of shape {list(layer.shape)}")
    chosen, over, bound = plain, layer.dead_addend(builder), []
    if plain.generates_post_ops:
        bound = translate(
            builder, library_of(builder), layer, as_matrix=operation.as_matrix, in_place=bool(over)
        )
    while bound:
        fused = first_fast(operation.implementations([x.post_op for x in bound]))
        if fused and fused.name == plain.name:
            chosen = fused
            break
        bound.pop()

    rounds = None
    if operation.rounding and len(bound) == len(layer.links) and not over:
        rounds = first_fast(operation.rounding([x.post_op for x in bound]))
        chosen = rounds or chosen

    operands = operation.operands(chosen)
    for index, (_, argument) in enumerate(bound):
        if argument:
            operands[post_op_arg(index, argument[0])] = argument[1]

    def emit(out: View) -> None:
        detail = layer.describe(operation.name, len(bound))
        emit_primitive(builder, chosen, {**operands, Arg.DST: out}, detail)

    if rounds:
        emit(out := builder.allocate(layer.unit.result.dtype, layer.shape, layer.order))
        builder.bind(layer.unit.result, out)
    else:
        layer.write(builder, len(bound), layer.is_dense, emit, over if bound else None)
