"""SmoothQuant: moving a value's outlier channels into the weights (Xiao et al., 2023).

    x @ W.T = (x * m) @ (W / m).T,    m = weights ** (1 - strength) / peaks ** strength

The strength is the one that promises the least noise in the results, and may be none at all.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fusion_backend.graph import Array
from fusion_backend.quantization.statistics import Statistics

_STRENGTHS = (0.5, 0.75)
_MAX_NOISE_RATIO = 0.8  # of the noise; less is not worth the risk that other data has other peaks
# A channel that was small in calibration may not stay so. It counts as this share of the median.
_MIN_PEAK_SHARE = 0.25
_WEIGHT_STEPS = 80  # that a row's largest weight gets, typically
_MAX_FACTOR = 1e9  # factor, either way


def choose_factors(
    statistics: Statistics,
    weights: Sequence[Array],
    is_read_whole: bool,
    rounding_noise: Callable[[Array], Array],
) -> Array | None:
    """`is_read_whole` says that the bytes have a reader other than a layer, such as a sum.

    `rounding_noise(factors)` is the mean squared error of each channel, times the factors.
    """
    variance = statistics.sample.var(axis=0, dtype=np.float64)
    readers = [_reader(weight, variance) for weight in weights]
    power = sum(x.power for x in readers) + is_read_whole / (variance.sum() or 1)
    peaks, norms = np.maximum(statistics.high, -statistics.low), np.sqrt(power)
    effects = peaks * norms
    if len(peaks) < 2 or not effects.any():
        return None
    norms = np.maximum(norms, norms.max() / _MAX_FACTOR)
    peaks = np.maximum(peaks, _MIN_PEAK_SHARE * np.median(effects[effects > 0]) / norms)

    def noise(factors: Array) -> float:
        of_values = rounding_noise(factors) / factors**2 @ power
        return float(of_values + sum(x.noise(factors) for x in readers))

    def of_strength(strength: float) -> Array:
        factors = norms ** (1 - strength) / peaks**strength
        factors = np.clip(factors / np.median(factors), 1 / _MAX_FACTOR, _MAX_FACTOR)
        return np.asarray(factors.astype(np.float32), np.float64)

    least, _, best = min((noise(m := of_strength(x)), x, m) for x in _STRENGTHS)
    return best if least < _MAX_NOISE_RATIO * noise(np.ones_like(best)) else None


def layer_noise(
    statistics: Statistics, weights: Sequence[Array], factors: Array, rounding_noise: Array
) -> float:
    """The variance that rounding adds to the layers' results, as a share of their own."""
    variance = statistics.sample.var(axis=0, dtype=np.float64)
    readers = (_reader(weight, variance) for weight in weights)
    return float(sum(rounding_noise / factors**2 @ x.power + x.noise(factors) for x in readers))


class _LayerWeight:
    """A layer's weight. Noise is counted against the variance of the layer's results."""

    def __init__(self, weight: Array, variance: Array) -> None:
        groups, inputs = len(variance) // weight.shape[1], weight.shape[1]
        taps = weight.reshape(groups, len(weight) // groups, inputs, -1)
        self._peaks = np.abs(taps).max(axis=3)
        self._variance = variance.reshape(groups, inputs) * taps.shape[3]
        power = np.einsum("goit,goit->gi", taps, taps, dtype=np.float64).ravel()
        self._signal = float(power @ variance) or 1.0
        self.power = power / self._signal  # of each input channel

    def noise(self, factors: Array) -> float:
        factors = factors.reshape(self._variance.shape)
        steps = (self._peaks / factors[:, None].astype(np.float32)).max(axis=2) / _WEIGHT_STEPS
        squares = np.square(steps, dtype=np.float64).sum(axis=1)
        return float(squares / 12 @ (self._variance * factors**2).sum(axis=1) / self._signal)


class _DepthwiseWeight:
    """Each channel has a scale of its own, which takes up its factor at no cost."""

    def __init__(self, weight: Array, variance: Array) -> None:
        taps = weight.reshape(len(weight), -1).astype(np.float64)
        power = np.square(taps).sum(axis=1)
        signal = float(power @ variance) or 1.0
        self.power = power / signal
        squares = np.square(np.abs(taps).max(axis=1) / 127)
        self._noise = float(squares @ variance * taps.shape[1] / 12 / signal)

    def noise(self, factors: Array) -> float:
        return self._noise


def _reader(weight: Array, variance: Array) -> _LayerWeight | _DepthwiseWeight:
    is_depthwise = len(variance) > 1 and weight.shape[:2] == (len(variance), 1)
    return _DepthwiseWeight(weight, variance) if is_depthwise else _LayerWeight(weight, variance)
