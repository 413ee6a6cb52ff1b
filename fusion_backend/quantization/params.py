"""Quantization parameters: the dtype, scale and zero point of each quantized value."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fusion_backend.errors import OptionError
from fusion_backend.graph import Array, Node
from fusion_backend.graph.build import apply, constant
from fusion_backend.quantization.ranges import range_of
from fusion_backend.quantization.settings import Collector, Settings
from fusion_backend.quantization.statistics import Statistics

_MIN_SCALE = 1e-30


@dataclass(frozen=True, eq=False)
class QuantParams:
    """With no scale, quantization is dynamic: each row gets its own scale at run time.

    `factors` are those of smoothing. They broadcast to the value, which is first scaled by them.
    """

    dtype: str = "float32"
    scale: float | None = None
    zero_point: int = 0
    factors: Array | None = None

    @classmethod
    def spanning(cls, low: float, high: float, dtype: str) -> "QuantParams":
        """The parameters that cover a range: asymmetric for uint8, and symmetric for int8."""
        low, high = min(low, 0), max(high, 0)
        span = max(high, -low) / 127 if dtype == "int8" else (high - low) / 255
        scale = float(np.float32(max(span, _MIN_SCALE) if span else 1))
        if dtype == "int8":
            return cls("int8", scale, 0)
        return cls("uint8", scale, min(round(-low / scale), 255))

    def quantize(self, value: Node) -> Node:
        if self.scale is None:
            return apply("round_rows", value, self._constants[0])
        return apply("quantize", value, self._constants[0], dtype=self.dtype, **self._attrs)

    def dequantize(self, value: Node, *, undo_factors: bool) -> Node:
        inverse = self._constants[1] if undo_factors else None
        return apply("dequantize", value, inverse, dtype="float32", **self._attrs)

    def noise(self, rows: Array) -> Array:
        """The mean squared error of each column."""
        if self.scale is None:
            steps = np.abs(rows).max(axis=1) / 127
            return np.full(rows.shape[1], np.square(steps, dtype=np.float64).mean() / 12)
        limits = np.iinfo(self.dtype)
        low, high = ((limit - self.zero_point) * self.scale for limit in (limits.min, limits.max))
        clipped = np.square(rows - rows.clip(low, high), dtype=np.float64).mean(axis=0)
        return np.asarray(clipped + (rows != 0).mean(axis=0) * self.scale**2 / 12)

    @property
    def _attrs(self) -> dict[str, Any]:
        return {"scale": self.scale, "zero_point": self.zero_point}

    @cached_property
    def _constants(self) -> tuple[Node | None, Node | None]:
        if self.factors is None:
            return None, None
        return constant(self.factors, "float32"), constant(1 / self.factors, "float32")


def calibrated(
    values: Mapping[Node, Statistics], settings: Settings, factors: Array | None = None
) -> QuantParams:
    """One set of parameters that covers all the values."""
    mode, ranges = settings.calib_mode, list[Sequence[float]]()
    if settings.is_dynamic:
        return QuantParams(factors=factors)
    for node, statistics in values.items():
        if isinstance(mode, str):
            ranges.append(range_of(statistics, None if factors is None else factors.ravel(), mode))
        else:
            ranges.append(_collected_range(mode, node.name))
    lows, highs = zip(*ranges, strict=True)
    params = QuantParams.spanning(min(lows), max(highs), settings.quantized_dtype)
    return replace(params, factors=factors)


def _collected_range(collector: Collector, name: str) -> tuple[float, float]:
    given = collector.range(name)
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -3e38 < low <= high < 3e38:
        raise OptionError(f"calib_mode.range({name!r}) gave {given!r}, not finite (low, high)")
    return low, high
