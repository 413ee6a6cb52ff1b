"""What calibration keeps of one value, in memory that does not grow with the data."""

import numpy as np

from fusion_backend.graph import Array

_SAMPLE_NUMBERS = 1 << 18
_MIN_SAMPLE_ROWS = 256


class Statistics:
    """Each channel's exact range and mean, and a uniform sample of whole rows of channels.

    With no `axis`, all the numbers count as one channel.
    """

    def __init__(self, axis: int | None, channels: int) -> None:
        self.axis, self.count = axis, 0
        self.low, self.high = np.zeros((2, channels))  # a range always holds 0
        self.sample = np.empty((0, channels), np.float32)
        self._total, self._keys = np.zeros(channels), np.empty(0)
        self._differences, self._pairs = np.zeros(channels), 0
        self._capacity = max(_SAMPLE_NUMBERS // channels, _MIN_SAMPLE_ROWS)
        self._random = np.random.default_rng(0)

    @property
    def mean(self) -> Array:
        return self._total / max(self.count, 1)

    @property
    def neighbour_correlation(self) -> Array:
        """For each channel of an image, that of two pixels side by side."""
        variance = self.sample.var(axis=0, dtype=np.float64)
        apart = self._differences / max(self._pairs, 1) / np.where(variance, 2 * variance, 1)
        return np.asarray(np.clip(1 - apart, 0, 1) * (self._pairs > 0))

    def add(self, values: Array) -> None:
        rows = values.reshape(-1, 1) if self.axis is None else np.moveaxis(values, self.axis, -1)
        rows = rows if rows.ndim > 1 else rows[None]
        axes, count = tuple(range(rows.ndim - 1)), rows.size // rows.shape[-1]
        self.low = np.minimum(self.low, rows.min(axes, initial=0))
        self.high = np.maximum(self.high, rows.max(axes, initial=0))
        self._total += rows.sum(axes, np.float64)
        self.count += count
        if self.axis == 1 and values.ndim > 2:
            differences = np.diff(values[:1].astype(np.float64)).reshape(values.shape[1], -1)
            self._differences += np.einsum("cp,cp->c", differences, differences)
            self._pairs += differences.shape[1]

        # Reservoir sampling: each row draws a key, and those with the smallest keys are kept.
        keys = self._random.random(count)
        is_full = len(self._keys) == self._capacity
        entering = _least(keys, self._capacity)
        entering = entering[keys[entering] < self._keys.max()] if is_full else entering
        keys = np.concatenate([self._keys, keys[entering]])
        sample = np.concatenate([self.sample, rows[np.unravel_index(entering, rows.shape[:-1])]])
        kept = _least(keys, self._capacity)
        self._keys, self.sample = keys[kept], sample[kept]


def _least(keys: Array, count: int) -> Array:
    return np.arange(len(keys)) if len(keys) <= count else np.argpartition(keys, count)[:count]
