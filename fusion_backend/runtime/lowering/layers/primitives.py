"""oneDNN's primitives as steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fusion_backend import native
from fusion_backend.errors import FusionError
from fusion_backend.graph import Array, Node, dtypes
from fusion_backend.onednn import Arg, Implementation, Layout, Library, PostOp, Sum, post_op_arg
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers import epilogue as epilogues
from fusion_backend.runtime.lowering.layers.epilogue import Epilogue
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.layers.post_ops import Bound, translate
from fusion_backend.runtime.views import View

_MAX_POST_OPS = 32  # oneDNN takes no more


def library_of(builder: PlanBuilder) -> Library:
    assert builder.context.library is not None, "the rule is registered as one that needs oneDNN"
    return builder.context.library


def first_fast(implementations: Iterator[Implementation]) -> Implementation | None:
    return next((found for found in implementations if not found.is_reference), None)


def packed(builder: PlanBuilder, weight: Node, layout: Layout) -> View:
    """A constant in `layout`, which all plans share."""
    settings = {
        "layout": layout,
        "library": library_of(builder),
        "threads": builder.context.threads,
    }
    return builder.view(builder.context.packed(_pack, weight, **settings))


def _pack(weight: Array, layout: Layout, library: Library, threads: int) -> Array:
    packed = library.pack(weight.reshape(layout.shape), layout, threads)
    return packed.view(dtypes.numbers(layout.dtype))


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
    dtype: str  # of its source and its weights
    # For the dtype that it writes, and for its post-ops.
    implementations: Callable[[str, Sequence[PostOp]], Iterator[Implementation]]
    # The source, the weights and any bias, in the layouts that an implementation wants.
    operands: Callable[[Implementation], Mapping[int, View | None]]
    as_matrix: bool = False


def emit_operation(builder: PlanBuilder, layer: Layer, operation: Operation) -> None:
    """With all the post-ops that leave oneDNN's best implementation in place."""
    find = operation.implementations
    if not (chosen := first_fast(find("float32", ())) or next(find("float32", ()), None)):
        where = layer.node.module_path or layer.node.name
        raise FusionError(f"{where}: oneDNN has no {operation.name} of shape {list(layer.shape)}")
    epilogue, bound = Epilogue(builder, layer), list[Bound]()

    def fused(post_op: epilogues.PostOp) -> Implementation | None:
        is_first = not bound
        new = translate(builder, epilogue, layer, post_op, operation.as_matrix, is_first)
        found = new and first_fast(find("float32", [x.post_op for x in (*bound, new)]))
        if not (new and found and chosen and found.name == chosen.name):
            return None
        bound.append(new)
        return found

    def rounding(post_op: epilogues.PostOp) -> Implementation | None:
        """A 16-bit primitive can write its own dtype."""
        node, post_ops = post_op.node, [x.post_op for x in bound]
        is_last = node is layer.unit.result and node.op == "cast" and Sum() not in post_ops
        is_own = node.dtype == operation.dtype != "float32"
        return first_fast(find(node.dtype, post_ops)) if is_last and is_own else None

    while (
        chosen.generates_post_ops and len(bound) < _MAX_POST_OPS and (new := epilogue.take(fused))
    ):
        chosen = new
    name = operation.name if operation.dtype == "float32" else f"{operation.dtype} {operation.name}"
    detail, chosen = epilogue.describe(name), epilogue.take(rounding) or chosen

    operands = {arg: view for arg, view in operation.operands(chosen).items() if view}
    for index, (_, argument) in enumerate(bound):
        if argument:
            operands[post_op_arg(index, argument[0])] = argument[1]

    def emit(out: View) -> None:
        emit_primitive(builder, chosen, {**operands, Arg.DST: out}, detail)

    epilogue.write(layer.is_dense, emit, may_overwrite=bound[:1] == [Bound(Sum())])
