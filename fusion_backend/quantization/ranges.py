"""The range that a value's bytes will span, by each calibration mode."""

import numpy as np

from fusion_backend.graph import Array
from fusion_backend.quantization.statistics import Statistics

# Smoothing fits the range to each channel's own peak. New data exceeds that far more often than it
# exceeds the largest peak of all.
_HEADROOM = 2
_PERCENTILE = 99.99
_BINS = 2048
_MAX_CLIPPED = 0.001  # by `entropy`, whose measure is fooled by a histogram of few numbers


def range_of(statistics: Statistics, factors: Array | None, mode: str) -> tuple[float, float]:
    """The range of the value after it is multiplied by `factors`."""
    low, high = float(statistics.low.min()), float(statistics.high.max())
    if factors is not None:
        low = float((np.maximum(_HEADROOM * statistics.low, low) * factors).min())
        high = float((np.minimum(_HEADROOM * statistics.high, high) * factors).max())
    if mode == "naive" or low == high:
        return low, high
    sample = (statistics.sample if factors is None else statistics.sample * factors).ravel()
    if mode == "percentile":
        least, most = np.percentile(sample, [100 - _PERCENTILE, _PERCENTILE]).tolist()
        least, most = min(least, 0), max(most, 0)
        return (least, most) if least < most else (low, high)
    levels = round(255 * max(high, -low) / (high - low))
    limit = _least_divergent_limit(np.abs(sample[sample != 0]), max(high, -low), levels)
    return max(low, -limit), min(high, limit)


def _least_divergent_limit(magnitudes: Array, peak: float, levels: int) -> float:
    """Where to clip, so that `levels` steps lose the least information (Migacz, 2017)."""
    if len(magnitudes) < _BINS:
        return peak
    counts = np.bincount(np.minimum(magnitudes / peak * _BINS, _BINS - 1).astype(int), None, _BINS)
    enough = int(np.searchsorted(counts.cumsum(), (1 - _MAX_CLIPPED) * len(magnitudes))) + 1

    def divergence(end: int) -> float:
        exact = counts[:end].astype(float)
        exact[-1] += counts[end:].sum()
        # Each step's count is spread evenly over those of its bins that hold anything.
        is_used, step = exact > 0, np.arange(end) * levels // end
        spread = np.bincount(step, counts[:end]) / np.maximum(np.bincount(step, is_used), 1)
        p, q = exact[is_used], np.maximum(spread[step][is_used], 1e-4)
        p, q = p / p.sum(), q / q.sum()
        return float((p * np.log(p / q)).sum())

    return peak * min(range(_BINS, max(enough, levels) - 1, -8), key=divergence) / _BINS
