"""What the paired product must know of a layer's weights. See native/kernels/paired.h."""

import numpy as np

from fusion_backend import native
from fusion_backend.graph import Array
from fusion_backend.graph.recipes import rowwise
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.layer import Layer

_LEAST_SIDE = 384  # with fewer outputs or inputs, preparing the rows costs what pairing saves
_ROWS_AT_ONCE = 256  # which bounds the temporaries


def pairing_of(builder: PlanBuilder, layer: Layer) -> native.Pairing | None:
    """For a `linear` whose weight is a constant."""
    context = builder.context
    if "idle_adders" not in context.features or context.options.safe_accumulation:
        return None
    # Other sides would leave a narrow panel, or a plain rest, which take the gain away.
    sides, (_, unit) = (layer.channels, layer.depth), native.paired_spans()
    if any(side < _LEAST_SIDE or side % unit for side in sides):
        return None
    summaries = context.packed(summarize, layer.weight)
    # The kernel compares each column with it, so it may outlast an update of some rows.
    typical = context.cached((_typical, summaries), lambda: _typical(summaries.value))
    return native.Pairing(builder.view(summaries), typical)


def _typical(summaries: Array) -> float:
    return float(np.median(summaries[..., 1]))


@rowwise(1)
def summarize(weight: Array) -> Array:
    """[N, spans, 3], as `native.Pairing` has it."""
    length, _ = native.paired_spans()
    starts = range(0, weight.shape[1], length)
    summaries = np.empty((len(weight), len(starts), 3), np.float32)
    with np.errstate(all="ignore"):  # a column that overflows is not safe
        for first in range(0, len(weight), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            for span, start in enumerate(starts):
                summaries[rows, span] = _summary(weight[rows, start : start + length])
    return summaries


def _summary(weights: Array) -> Array:
    count = weights.shape[1]
    first, second = weights[:, 0::3], weights[:, 1::3]
    signs = np.resize([1.0, -1.0], count // 3)
    correction = (first * signs * second).sum(axis=1)
    size = np.sqrt(np.einsum("nk,nk->n", weights, weights) / count)
    magnitudes = np.abs(weights)
    magnitudes.partition(count // 4, axis=1)
    # The plain product is exact for whole numbers, or steps of 9 bits. A model may rely on that.
    steps = np.ldexp(first, np.maximum(9 - np.frexp(size)[1][:, None], 0))
    is_whole = (steps == np.rint(steps)).all(axis=1)
    return np.stack([correction, size, np.where(is_whole, 0, magnitudes[:, count // 4])], axis=1)
