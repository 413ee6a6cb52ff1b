"""A layer's links as oneDNN's post-ops, as far as those are right and fast."""

import functools
import math
from typing import NamedTuple

import numpy as np

from fusion_backend import native
from fusion_backend.graph import Node
from fusion_backend.graph.ops import OPS
from fusion_backend.onednn import Arg, Binary, Eltwise, Library, PostOp, Sum
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.layer import Layer, Link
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
_MAX_LINKS = 32  # oneDNN takes no more post-ops

_MAGNITUDES = [0, 1e-30, 1e-3, 1, 5, 20, 100, 1e20, 1e37, math.inf]
_PROBE = np.array([math.nan, *_MAGNITUDES, *(-x for x in _MAGNITUDES)], np.float32)


class Bound(NamedTuple):
    """A post-op, and the argument that it takes."""

    post_op: PostOp
    argument: tuple[Arg, View] | None = None


def translate(
    builder: PlanBuilder, library: Library, layer: Layer, *, as_matrix: bool, in_place: bool
) -> list[Bound]:
    """A post-op for each of the first links. With `as_matrix`, the primitive sees two axes."""
    found = [Bound(Sum())] if in_place else []
    for link in layer.links[len(found) : _MAX_LINKS]:
        if link.operand is None:
            bound = _unary(library, link.node)
        else:
            bound = _binary(builder, library, layer, link, as_matrix)
        if bound is None:
            break
        found.append(bound)
    return found


def _unary(library: Library, node: Node) -> Bound | None:
    op, attrs, immediates = node.op, node.attrs, tuple[float, ...]()
    if op == "gelu" and attrs["approximate"] == "tanh":
        op = "gelu_tanh"
    if op in ("leaky_relu", "elu"):
        immediates = tuple(float(attrs[name]) for name in OPS[op].attrs)
        if any(scale != 1 for scale in immediates[1:]):
            return None
        eltwise = Eltwise("relu" if op == "leaky_relu" else "elu", immediates[0])
    elif op in _ELTWISE and not (op in _SLOW_ON_AVX2 and native.isa() == "avx2"):
        eltwise = _ELTWISE[op]
    else:
        return None
    return Bound(eltwise) if agrees_with_ours(library, eltwise, op, immediates) else None


def _binary(
    builder: PlanBuilder, library: Library, layer: Layer, link: Link, as_matrix: bool
) -> Bound | None:
    op = link.node.op
    if op == "sub" and link.operand_first and link.scalar is not None:
        return Bound(Eltwise("linear", -1, link.scalar))
    if op not in ("add", "mul") and (link.operand_first or op not in ("sub", "div")):
        return None
    assert link.operand is not None
    view = builder.view(link.operand).expand(layer.shape)
    varying = [axis for axis, step in enumerate(view.strides) if step and view.shape[axis] > 1]
    shape = [size if axis in varying else 1 for axis, size in enumerate(view.shape)]
    # Any other kind of broadcast falls to a reference kernel.
    if varying not in ([], [layer.order[-1]]) and tuple(shape) != layer.shape:
        return None
    view = view.window(shape, view.strides)
    if not view.is_dense(layer.order):
        return None
    view = builder.dense(view, layer.order)
    if as_matrix:
        view = builder.reshape(view.permute(layer.order), _as_matrix(view, layer))
    return Bound(Binary(op, library.strided(view.shape, view.strides)), (Arg.SRC_1, view))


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
    program = native.Program(["float32"], [(op, "float32", (0,), immediates)])
    step = native.elementwise(program, [source], out, 1)
    native.Plan([step], [], [], {0: _PROBE, 1: ours}, {}, native.Arenas()).run([], False)
    return np.allclose(theirs[:, 0], ours, rtol=1e-5, atol=1e-6, equal_nan=True)
