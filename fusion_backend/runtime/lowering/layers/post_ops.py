"""A layer's post-ops as oneDNN's, as far as those are right and fast."""

import functools
import math
from typing import NamedTuple

import numpy as np

from fusion_backend import native
from fusion_backend.graph import Node
from fusion_backend.onednn import Arg, Binary, Eltwise, Library, PostOp, Sum
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import spelling
from fusion_backend.runtime.lowering.layers import epilogue as epilogues
from fusion_backend.runtime.lowering.layers.epilogue import Epilogue
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.sizes import traced
from fusion_backend.runtime.views import View

# Missing on purpose: oneDNN's relu, clip, hardsigmoid and exp make a number of a NaN, its
# softplus can be negative, and a negation by its `linear` makes +0 of +0. A PReLU of weight 0 is no
# ReLU either, as it makes a NaN of -inf.
_ELTWISE = {
    "abs": Eltwise("abs"),
    "gelu": Eltwise("gelu_erf"),
    "gelu_tanh": Eltwise("gelu_tanh"),
    "hardswish": Eltwise("hardswish", 1 / 6, 0.5),
    "mish": Eltwise("mish"),
    "sigmoid": Eltwise("logistic"),
    "silu": Eltwise("swish", 1),
    "sqrt": Eltwise("sqrt"),
    "square": Eltwise("square"),
    "tanh": Eltwise("tanh"),
}
_SLOW_ON_AVX2 = {"gelu", "gelu_tanh", "tanh"}

_MAGNITUDES = [0, 1e-30, 1e-3, 1, 5, 20, 100, 1e20, 1e37, math.inf]
_PROBE = np.array([math.nan, *_MAGNITUDES, *(-x for x in _MAGNITUDES)], np.float32)


class Bound(NamedTuple):
    """A post-op. A binary one is known by its algorithm, and has an operand."""

    post_op: Eltwise | Sum | str
    operand: View | None = None

    def for_rows(self, library: Library, rows: int) -> PostOp:
        """In a primitive that takes so many of the operand's rows, unless it has one for all."""
        if not isinstance(self.post_op, str):
            return self.post_op
        assert self.operand is not None
        first, *rest = self.operand.shape
        shape = [1 if traced(first) == 1 else rows, *map(traced, rest)]
        return Binary(self.post_op, library.strided(shape, [*map(traced, self.operand.strides)]))


def translate(
    builder: PlanBuilder,
    epilogue: Epilogue,
    layer: Layer,
    post_op: epilogues.PostOp,
    as_matrix: bool,
    is_first: bool,
) -> Bound | None:
    """With `as_matrix`, the primitive sees two axes."""
    library, op = builder.context.library, post_op.node.op
    assert library is not None
    if not post_op.is_float32:
        return None
    if post_op.operand is None:
        return _unary(library, post_op.node)
    if op == "add" and is_first and epilogue.is_dead(post_op):
        return Bound(Sum())
    if op == "sub" and post_op.is_operand_first and post_op.scalar is not None:
        return Bound(Eltwise("linear", -1, post_op.scalar))
    if op not in ("add", "mul") and (post_op.is_operand_first or op not in ("sub", "div")):
        return None
    view = _binary_operand(builder, layer, epilogue.operand(post_op), as_matrix)
    return view and Bound(op, view)


def _unary(library: Library, node: Node) -> Bound | None:
    if node.op not in ("leaky_relu", "elu", *_ELTWISE):
        return None
    op, immediates = spelling(node)
    if op in ("leaky_relu", "elu") and all(scale == 1 for scale in immediates[1:]):
        eltwise = Eltwise("relu" if op == "leaky_relu" else "elu", immediates[0])
    elif op in _ELTWISE and not (op in _SLOW_ON_AVX2 and native.isa() == "avx2"):
        eltwise = _ELTWISE[op]
    else:
        return None
    return Bound(eltwise) if agrees_with_ours(library, eltwise, op, immediates) else None


def _binary_operand(builder: PlanBuilder, layer: Layer, view: View, as_matrix: bool) -> View | None:
    varying = [axis for axis, step in enumerate(view.strides) if step and view.shape[axis] > 1]
    shape = [size if axis in varying else 1 for axis, size in enumerate(view.shape)]
    # Any other kind of broadcast falls to a reference kernel.
    if varying not in ([], [layer.order[-1]]) and tuple(shape) != layer.shape:
        return None
    view = view.window(shape, view.strides)
    if not view.is_dense(layer.order):
        return None
    view = builder.dense(view, layer.order)
    return (
        builder.reshape(view.permute(layer.order), _as_matrix(view, layer)) if as_matrix else view
    )


def _as_matrix(view: View, layer: Layer) -> tuple[int, int]:
    columns = view.shape[layer.order[-1]]
    return view.size // columns, columns


@functools.lru_cache(maxsize=256)
def agrees_with_ours(
    library: Library, eltwise: Eltwise, op: str, immediates: tuple[float, ...] = ()
) -> bool:
    """Whether `eltwise` gives what our `op` does on NaN, infinities and extremes.

    That differs with the library's version and with the CPU, so it is tried.
    """
    # A narrower layer would get another kind of implementation.
    rows, theirs = np.zeros((2, _PROBE.size, 16), np.float32)
    rows[:, 0], ours = _PROBE, np.empty_like(_PROBE)
    matrix, ones = library.strided(rows.shape), np.ones((16, 16), np.float32)
    weights = library.any_layout(ones.shape)
    product = next(library.inner_product(matrix, weights, None, matrix, [eltwise], threads=1), None)
    if product is None:
        return False
    weight = library.pack(ones, product.layout(Arg.WEIGHTS), threads=1)
    product.create().execute({Arg.SRC: rows, Arg.WEIGHTS: weight, Arg.DST: theirs})

    source, out = (View(slot, 0, "float32", _PROBE.shape, (1,)) for slot in (0, 1))
    formula = native.Formula(["float32"], [(op, "float32", (0,), immediates)])
    step = native.elementwise(formula, [source], out, 1)
    native.Plan([step], [], [], {0: _PROBE, 1: ours}, {}, native.Arenas()).run([], False)
    return np.allclose(theirs[:, 0], ours, rtol=1e-5, atol=1e-6, equal_nan=True)
