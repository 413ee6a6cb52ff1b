"""Weights and tables in int8."""

import functools
from collections.abc import Callable

import numpy as np

from fusion_backend.graph import Array, Node, int8
from fusion_backend.graph.build import constant
from fusion_backend.graph.recipes import recipe, rowwise
from fusion_backend.graph.weights import computed, without_sources
from fusion_backend.quantization.rounding import round_together
from fusion_backend.quantization.statistics import Statistics

# Rounding adds up to a half to each of a group's four weights, and seldom more when errors are
# handed on. A row to which that happens is rounded plainly.
_GROUP_STEPS = int8.GROUP_LIMIT - 3
_MIN_SCALE = np.finfo(np.float32).tiny
_BLOCK = 1 << 22  # numbers that are converted at once


def quantize_weight(
    layer: Node, factors: Array | None, statistics: Statistics | None, *, by_channel: bool
) -> tuple[Node, Node, Node | None]:
    """The int8 weight, its scales and the bias, of a layer whose input is scaled by `factors`.

    With the `statistics` of that input, the errors of rounding are made to cancel, and the bias
    is corrected for what they add on average.
    """
    source, bias = layer.input("weight"), layer.optional_input("bias")
    joins, scaling = int8.joins_last_taps(layer), 1 if factors is None else factors.ravel()
    is_depthwise = int8.is_depthwise(layer)
    is_grouped = int8.is_grouped(layer)
    smooth: Callable[..., Array] = _smoothed
    error = _mean_error
    if is_depthwise:
        smooth, error = _smoothed_by_output, _mean_error_by_output
    elif is_grouped:
        smooth, error = _smoothed_by_group, _mean_error_by_group
    smooth = _smoothed if factors is None else smooth
    weight = computed(smooth, source, *([] if factors is None else [constant(factors)]))
    of_groups = functools.partial(_row_scales, joins_last_taps=joins)
    scales = computed(_table_scales if is_depthwise else of_groups, weight, name="")
    scales = scales if by_channel else computed(_largest, scales)
    integers = computed(_rounded, weight, scales, dtype="int8")
    released: dict[Node, Node] = {}
    if statistics and not (is_depthwise or is_grouped):  # whose outputs differ in their inputs
        # The recipe rounds plainly, since it would have to hold the statistics to do this again.
        better = round_together(_in_steps(weight.value, scales.value), statistics, scaling)
        fits = int8.group_peaks(int8.as_rows(better, joins)) < int8.GROUP_LIMIT
        chosen = np.where(fits.reshape(-1, *[1] * (better.ndim - 1)), better, integers.value)
        integers = computed(_rounded, weight, scales, dtype="int8", value=chosen)
    if statistics:
        mean, name = constant(statistics.mean * scaling), bias.name if bias else ""
        terms = filter(None, [computed(error, weight, integers, scales, mean), bias])
        bias = without_sources(
            computed(_corrected_bias, *terms, dtype="float32", name=name), released
        )
    return without_sources(integers, released), without_sources(scales, released), bias


@recipe("smooth")
@rowwise(1)
def _smoothed(weight: Array, factors: Array | None = None) -> Array:
    if factors is None:
        return weight
    return np.asarray(weight / factors.astype(np.float32).reshape(-1, *[1] * (weight.ndim - 2)))


@recipe("smooth_depthwise")
@rowwise(2)
def _smoothed_by_output(weight: Array, factors: Array) -> Array:
    return _in_steps(weight, factors.astype(np.float32))


@recipe("weight_scales")
@rowwise(1)
def _row_scales(weight: Array, joins_last_taps: bool) -> Array:
    peaks = int8.group_peaks(int8.as_rows(weight / 8, joins_last_taps))  # so that no sum overflows
    return np.asarray(np.maximum(peaks * np.float32(8.001 / _GROUP_STEPS), _MIN_SCALE))


@recipe("largest")
def _largest(scales: Array) -> Array:
    return np.full_like(scales, scales.max())


def _in_steps(weight: Array, scales: Array) -> Array:
    return np.asarray(weight / scales.reshape(-1, *[1] * (weight.ndim - 1)))


@recipe("round_to_int8")
@rowwise(2)
def _rounded(weight: Array, scales: Array) -> Array:
    """In blocks, so that a large table is never held twice as floats."""
    integers = np.empty(weight.shape, np.int8)
    count = max(_BLOCK // weight[:1].size, 1) if weight.size else 1
    for block in (slice(start, start + count) for start in range(0, len(weight), count)):
        integers[block] = np.rint(_in_steps(weight[block], scales[block]))
    return integers


def _lost(weight: Array, integers: Array, scales: Array) -> Array:
    return np.asarray(weight - integers * scales.reshape(-1, *[1] * (weight.ndim - 1)))


@recipe("mean_rounding_error")
@rowwise(3)
def _mean_error(weight: Array, integers: Array, scales: Array, mean: Array) -> Array:
    lost = _lost(weight, integers, scales)
    return np.asarray(np.einsum("oi,i->o", lost.reshape(*weight.shape[:2], -1).sum(2), mean))


@recipe("mean_rounding_error_depthwise")
@rowwise(4)
def _mean_error_by_output(weight: Array, integers: Array, scales: Array, mean: Array) -> Array:
    return np.asarray(_mean_error(weight, integers, scales, np.ones(1)) * mean)


def _by_group(weight: Array, by_input: Array) -> Array:
    """For each weight of a grouped convolution, the number of the input that it meets."""
    groups = by_input.reshape(-1, weight.shape[1], *[1] * (weight.ndim - 2))
    return groups.repeat(len(weight) // len(groups), axis=0)


@recipe("smooth_grouped")
def _smoothed_by_group(weight: Array, factors: Array) -> Array:
    return np.asarray(weight / _by_group(weight, factors.astype(np.float32)))


@recipe("mean_rounding_error_grouped")
def _mean_error_by_group(weight: Array, integers: Array, scales: Array, mean: Array) -> Array:
    lost = _lost(weight, integers, scales)
    return np.asarray((lost * _by_group(weight, mean)).reshape(len(weight), -1).sum(axis=1))


@recipe("corrected_bias")
@rowwise(2)
def _corrected_bias(error: Array, bias: Array | int = 0) -> Array:
    return np.asarray(error + bias)


def is_worth_quantizing(table: Node) -> bool:
    """Whether a table's rows can be quantized, and would take at most half their bytes."""
    if not table.is_constant or table.dtype != "float32" or table.value.shape[1] < 4:
        return False
    return bool(np.isfinite([table.value.min(initial=0), table.value.max(initial=0)]).all())


def quantize_table(table: Node) -> tuple[Node, Node]:
    """The table in int8, and a scale for each row."""
    scales = computed(_table_scales, table, name="")
    return without_sources(computed(_rounded, table, scales)), without_sources(scales)


@recipe("table_scales")
@rowwise(1)
def _table_scales(table: Array) -> Array:
    rest = tuple(range(1, table.ndim))
    peaks = np.maximum(table.max(axis=rest), -table.min(axis=rest))
    return np.asarray(np.maximum(peaks / 127, _MIN_SCALE))
