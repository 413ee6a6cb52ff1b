"""Whether oneDNN's products beat ours on a processor for which no rule was measured."""

import functools
import math

import numpy as np

from fusion_backend import native
from fusion_backend.graph import Array
from fusion_backend.onednn import Arg, Library
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.layers.primitives import first_fast, primitive_step
from fusion_backend.runtime.tuner import measure
from fusion_backend.runtime.views import View, dense_strides

_ROWS, _SIDE = 192, 384  # of the layer that is timed
# Ours fuses more post-ops, and its threads do not stall. Noise must not decide, either.
_MARGIN = 0.85
# Below these, calling a primitive costs more than it can win, and AMX's tiles are not full.
_LEAST_DEPTH, _LEAST_SIDE = 256, 32


def prefers_onednn(builder: PlanBuilder, layer: Layer, *, has_amx_kernel: bool = False) -> bool:
    """For a layer that our own product could run too."""
    features, library = builder.context.features, builder.context.library
    uses_amx = has_amx_kernel and "amx" in features
    if library is None or ("measured" in features and not uses_amx):
        return False
    if layer.depth < _LEAST_DEPTH or layer.channels < _LEAST_SIDE:
        return False
    return (uses_amx or onednn_leads(library)) and layer.rows >= _LEAST_SIDE


@functools.cache
def onednn_leads(library: Library) -> bool:
    """One float32 layer on one thread speaks for all: they are built alike at each precision."""
    rows, weights = library.strided((_ROWS, _SIDE)), library.any_layout((_SIDE, _SIDE))
    if not (theirs := first_fast(library.inner_product(rows, weights, None, rows, threads=1))):
        return False
    width = native.panel_width()
    shapes = (_ROWS, _SIDE), (_ROWS, _SIDE), (_SIDE // width, _SIDE, width)
    arrays = dict(enumerate(map(_zeros, (*shapes, (theirs.layout(Arg.WEIGHTS).nbytes // 4,)))))
    source, out, panels, packed = (
        View(slot, 0, "float32", x.shape, dense_strides(x.shape)) for slot, x in arrays.items()
    )
    operands: dict[int, View] = {Arg.SRC: source, Arg.WEIGHTS: packed, Arg.DST: out}
    steps = {
        "ours": native.fully_connected(source, panels, None, None, -math.inf, math.inf, out, 1),
        "oneDNN": primitive_step(theirs.create(), operands),
    }
    seconds = measure(
        {name: native.Plan([x], [], [], arrays, {}, native.Arenas()) for name, x in steps.items()}
    )
    return seconds["oneDNN"] < _MARGIN * seconds["ours"]


def _zeros(shape: tuple[int, ...]) -> Array:
    array = native.allocate(4 * math.prod(shape)).view(np.float32).reshape(shape)
    array.fill(0)
    return array
