"""Weights and tables in int8."""

import numpy as np

from fusion_backend.graph import Array, Node, int8
from fusion_backend.graph.build import constant
from fusion_backend.quantization.rounding import round_together
from fusion_backend.quantization.statistics import Statistics

# Rounding adds up to a half to each of a group's four weights, and seldom more when errors are
# handed on. A row to which that happens is rounded plainly.
_GROUP_STEPS = int8.GROUP_LIMIT - 3
_LEAST_SCALE = np.finfo(np.float32).tiny
_TABLE_BLOCK = 1 << 22  # numbers that are converted at once


def quantize_weight(
    layer: Node, factors: Array | None, statistics: Statistics | None, *, by_channel: bool
) -> tuple[Node, Node, Node | None]:
    """The steps, their scales and the bias, of a layer whose input is multiplied by `factors`.

    With the `statistics` of that input, the errors of rounding are made to cancel, and the bias
    takes back what they add on average.
    """
    source, bias = layer.input("weight"), layer.optional_input("bias")
    weight = source.value
    if factors is not None:
        weight = weight / factors.astype(np.float32).reshape(-1, *[1] * (weight.ndim - 2))
    peaks = int8.group_peaks(int8.as_rows(weight / 8, layer))  # so that no sum overflows
    peaks = peaks if by_channel else np.full_like(peaks, peaks.max())
    scales = np.maximum(peaks * np.float32(8.001 / _GROUP_STEPS), _LEAST_SCALE)
    each = scales.reshape(-1, *[1] * (weight.ndim - 1))
    steps = np.rint(weight / each)
    if statistics:
        scaling = 1 if factors is None else factors.ravel()
        better = round_together(weight / each, statistics, scaling)
        fits = int8.group_peaks(int8.as_rows(better, layer)) < int8.GROUP_LIMIT
        steps[fits] = better[fits]
        lost = (weight - steps * each).reshape(*weight.shape[:2], -1).sum(axis=2)
        shift = np.einsum("oi,i->o", lost, statistics.mean * scaling)
        bias = constant(shift + (bias.value if bias else 0), "float32", bias.name if bias else "")
    return constant(steps, "int8", source.name), constant(scales, "float32"), bias


def is_worth_storing(table: Node) -> bool:
    """Whether a table's rows can be quantized, and would take at most half their bytes."""
    if not table.is_constant or table.dtype != "float32" or table.value.shape[1] < 4:
        return False
    return bool(np.isfinite([table.value.min(initial=0), table.value.max(initial=0)]).all())


def quantize_table(table: Node) -> tuple[Node, Node]:
    """Its steps, and a scale for each row."""
    values = table.value
    steps, scales = np.empty(values.shape, np.int8), np.empty(len(values), np.float32)
    count = max(_TABLE_BLOCK // values.shape[1], 1)
    for block in (slice(start, start + count) for start in range(0, len(values), count)):
        scales[block] = np.maximum(np.abs(values[block]).max(axis=1) / 127, _LEAST_SCALE)
        steps[block] = np.rint(values[block] / scales[block, None])
    return constant(steps, name=table.name), constant(scales)
