"""oneDNN's primitives as steps."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fusion_backend import native
from fusion_backend.errors import FusionError
from fusion_backend.graph import Array, Node, dtypes
from fusion_backend.graph.recipes import patched_by
from fusion_backend.onednn import (
    Arg,
    Implementation,
    Layout,
    Library,
    PostOp,
    Primitive,
    Sum,
    post_op_arg,
)
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers import epilogue as epilogues
from fusion_backend.runtime.lowering.layers.epilogue import Epilogue
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.layers.panels import panel_geometry, rows_in_panels
from fusion_backend.runtime.lowering.layers.post_ops import Bound, translate
from fusion_backend.runtime.sizes import is_open, traced
from fusion_backend.runtime.views import View

_MAX_POST_OPS = 32  # oneDNN takes no more
_SUM = Bound(Sum())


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


def _packed_rows(
    packed: Array, ids: Array, rows: Array, layout: Layout, **others: Any
) -> tuple[Array, Any, Array] | None:
    is_plain = layout.dtype == "float32" and len(layout.shape) == 2
    if not (geometry := is_plain and panel_geometry(layout)):
        return None
    (count, depth, width), (step, *_) = geometry
    panels = packed.reshape(-1)[: count * step].reshape(count, step)[:, : depth * width]
    return rows_in_panels(panels, ids, rows, width)


@patched_by(_packed_rows)
def _pack(weight: Array, layout: Layout, library: Library, threads: int) -> Array:
    packed = library.pack(weight.reshape(layout.shape), layout, threads)
    return packed.view(dtypes.numbers(layout.dtype))


def primitive_step(primitive: Primitive, operands: Mapping[int, View]) -> native.Step:
    layouts = {arg: primitive.layout(arg) for arg in (*operands, Arg.SCRATCHPAD)}
    scratchpad = layouts[Arg.SCRATCHPAD]
    return native.primitive(
        primitive.handle.address,
        [(arg, layouts[arg].handle.address, x, arg == Arg.DST) for arg, x in operands.items()],
        (scratchpad.handle.address, scratchpad.nbytes) if scratchpad.nbytes else None,
        primitive.implementation.name,
        primitive,
        primitive.implementation.threads,
    )


class Request(NamedTuple):
    """What may differ among the primitives of one layer."""

    rows: int
    threads: int
    writes: str = "float32"
    post_ops: Sequence[PostOp] = ()
    weights: Layout | None = None  # None leaves the layout to the operation


@dataclass(frozen=True)
class Operation:
    """A layer as oneDNN sees it, with a destination that is dense in the layer's order."""

    name: str
    dtype: str  # of its source and its weights
    rows: int  # the size of the first axis, which is the only one that may be open
    units: tuple[int, ...]  # see `_pieces`
    # It outlives the lowering, so it may hold no builder and no open size.
    implementations: Callable[[Request], Iterator[Implementation]]
    as_matrix: bool = False

    def sample(self, threads: int) -> Iterator[Implementation]:
        """The implementations of the present call's first piece."""
        return self.implementations(Request(_pieces(self, traced(self.rows))[0], threads))


def _pieces(operation: Operation, rows: int) -> list[int]:
    """A primitive is made for one size. So open rows run as whole pieces of the first unit, and
    then as one piece for each digit of the rest: 2,100 rows are 1,024 + 1,024 + 32 + 20.
    """
    if not is_open(operation.rows):
        return [rows]
    units = operation.units
    rest = [rows % larger // unit * unit for larger, unit in itertools.pairwise(units)]
    return [units[0]] * (rows // units[0]) + [piece for piece in rest if piece]


@dataclass(frozen=True)
class _Variant:
    """An operation with its post-ops, which gives the steps for any number of rows."""

    library: Library
    operation: Operation
    writes: str = "float32"
    bound: tuple[Bound, ...] = ()
    may_be_slow: bool = False
    _primitives: dict[tuple[int, int, bool], Primitive | None] = field(
        default_factory=dict, init=False
    )

    def find(self, rows: int, threads: int, weights: Layout | None) -> Implementation | None:
        post_ops = [x.for_rows(self.library, rows) for x in self.bound]
        found = self.operation.implementations(
            Request(rows, threads, self.writes, post_ops, weights)
        )
        best = next(found, None) if self.may_be_slow else first_fast(found)
        return best if best and (best.generates_post_ops or not self.bound) else None

    def best(self, threads: int) -> Implementation | None:
        """That of the present call's first piece, if the others can read the same weights."""
        first, *others = dict.fromkeys(_pieces(self.operation, traced(self.operation.rows)))
        best = self.find(first, threads, None)
        fit = best and all(self.find(n, threads, best.layout(Arg.WEIGHTS)) for n in others)
        return best if fit else None

    def steps(
        self, weights: Layout, by_row: Mapping[int, bool], operands: Sequence[Any], threads: int
    ) -> list[native.Step]:
        """None, if oneDNN prefers other weights for so many rows. They then get another plan."""
        views = dict(zip(by_row, itertools.starmap(View, operands), strict=True))
        pieces, steps, start = _pieces(self.operation, views[Arg.DST].shape[0]), [], 0
        for rows in pieces:
            if (key := (rows, threads, rows == pieces[0])) not in self._primitives:
                found = self.find(rows, threads, None if rows == pieces[0] else weights)
                fits = found and (by_row[Arg.WEIGHTS] or found.layout(Arg.WEIGHTS) == weights)
                self._primitives[key] = found.create() if found and fits else None
            if (primitive := self._primitives[key]) is None:
                return []
            cut = {a: x.slice(0, start, start + rows) for a, x in views.items() if by_row[a]}
            steps.append(primitive_step(primitive, views | cut))
            start += rows
        return steps


def emit_operation(
    builder: PlanBuilder,
    layer: Layer,
    operation: Operation,
    threads: int,
    inputs: Callable[[Implementation], Mapping[int, View | None]],
) -> None:
    """With all the post-ops that leave oneDNN's best implementation in place.

    `inputs` gives the source, the weights and any bias, in the layouts of an implementation.
    """
    variant, chosen = _first_variant(builder, layer, operation, traced(threads))
    epilogue = Epilogue(builder, layer)

    def fused(post_op: epilogues.PostOp) -> tuple[_Variant, Implementation] | None:
        new = translate(builder, epilogue, layer, post_op, operation.as_matrix, not variant.bound)
        longer = new and replace(variant, bound=(*variant.bound, new))
        found = longer and longer.best(traced(threads))
        return (longer, found) if longer and found and found.name == chosen.name else None

    def rounding(post_op: epilogues.PostOp) -> tuple[_Variant, Implementation] | None:
        """A 16-bit primitive can write its own dtype."""
        node, rounded = post_op.node, replace(variant, writes=post_op.node.dtype)
        is_last = node is layer.unit.result and node.op == "cast" and _SUM not in variant.bound
        is_own = node.dtype == operation.dtype != "float32"
        found = rounded.best(traced(threads)) if is_last and is_own else None
        return (rounded, found) if found else None

    while chosen.generates_post_ops and len(variant.bound) < _MAX_POST_OPS:
        if (longer := epilogue.take(fused)) is None:
            break
        variant, chosen = longer
    name = operation.name if operation.dtype == "float32" else f"{operation.dtype} {operation.name}"
    detail = epilogue.describe(name)
    variant, chosen = epilogue.take(rounding) or (variant, chosen)

    operands = {arg: view for arg, view in inputs(chosen).items() if view}
    for index, (_, operand) in enumerate(variant.bound):
        if operand:
            operands[post_op_arg(index, Arg.SRC_1)] = operand

    def emit(out: View) -> None:
        matrix = layer.as_matrix(out) if operation.as_matrix else out
        assert matrix is not None
        builder.emit(_step(variant, chosen, {**operands, Arg.DST: matrix}, threads), detail)

    epilogue.write(layer.is_dense, emit, may_overwrite=variant.bound[:1] == (_SUM,))


def emit_bare(
    builder: PlanBuilder, layer: Layer, operation: Operation, source: View, out: View, threads: int
) -> None:
    """The product with the layer's constant weight, with no bias and no post-op."""
    variant, chosen = _first_variant(builder, layer, operation, traced(threads))
    weights = packed(builder, layer.weight, chosen.layout(Arg.WEIGHTS))
    views: dict[int, View] = {Arg.SRC: source, Arg.WEIGHTS: weights, Arg.DST: out}
    builder.emit(_step(variant, chosen, views, threads), f"{operation.dtype} {operation.name}")


def _step(
    variant: _Variant, chosen: Implementation, views: Mapping[int, View], threads: int
) -> Any:
    shared = () if variant.operation.name == "matmul" else (Arg.WEIGHTS, Arg.BIAS)
    # A view's own size does not tell: a guard may hold a plain number equal to the open rows.
    is_cut = is_open(variant.operation.rows)
    by_row = {arg: is_cut and arg not in shared and x.shape[0] != 1 for arg, x in views.items()}
    make = functools.partial(variant.steps, chosen.layout(Arg.WEIGHTS), by_row)
    return native.deferred(make, [*views.values()], threads)


def _first_variant(
    builder: PlanBuilder, layer: Layer, operation: Operation, threads: int
) -> tuple[_Variant, Implementation]:
    """In pieces if those are fast, and else for the present number of rows alone."""
    variant = _Variant(library_of(builder), operation)
    if best := variant.best(threads):
        return variant, best
    for may_be_slow in (False, True):
        whole = replace(operation, rows=int(operation.rows))
        variant = _Variant(library_of(builder), whole, may_be_slow=may_be_slow)
        if best := variant.best(threads):
            return variant, best
    where = layer.node.module_path or layer.node.name
    raise FusionError(f"{where}: oneDNN has no {operation.name} of shape {list(layer.shape)}")
