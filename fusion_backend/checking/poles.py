"""Divisors that rounding might take to 0, though no trial has hit that point.

Beside a pole a result does not follow its noise in proportion, so no margin on the result will do.
The margin is put on the divisor instead, and the last two trials divide by 0 where it reaches 0.
"""

from typing import Any

import torch
from torch import Tensor


class Poles:
    def __init__(self, margin: float, trials: int) -> None:
        self._margin, self._trials = margin, trials
        self._ranges: dict[tuple[int, torch.Size], tuple[Tensor, Tensor]] = {}
        self._trial = self._divisions = 0

    def start(self, trial: int) -> None:
        self._trial, self._divisions = trial, 0

    def arguments(self, name: str, args: Any) -> Any:
        """Those that the ATen operator `name` gets in this trial."""
        is_root = name == "rsqrt" or (name == "pow" and isinstance(args[1], float) and args[1] < 0)
        if not (is_root or name in ("div", "reciprocal")):
            return args
        x = args[place := int(name == "div")]
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return args
        self._divisions += 1
        low, high = self._ranges.get(key := (self._divisions, x.shape), (x, x))
        if self._trial < self._trials - 1:
            self._ranges[key] = low.fmin(x), high.fmax(x)
            return args
        reach = (self._margin - 1) / 2 * (high - low)
        is_near = (low - reach <= 0) & (high + reach >= 0) & reach.isfinite()
        # A divisor whose range ends at just 0, as behind a ReLU, stays on its side.
        zero, end = (0.0, high) if is_root or self._trial < self._trials else (-0.0, low)
        return (*args[:place], x.masked_fill(is_near & (end != 0), zero), *args[place + 1 :])
