"""GPTQ: rounding weights so that their errors cancel in the results (Frantar et al., 2023).

Weights are rounded in turn, and each passes its error on to the later ones whose inputs correlate
with its own. That is done in small blocks of inputs: a convolution's taps on one channel, which are
neighbours in the image, or else some channels side by side.
"""

import numpy as np

from fusion_backend.graph import Array
from fusion_backend.quantization.statistics import Statistics

_CHANNELS = 64
_MAX_TAPS = 64
_DAMPING = 0.05  # of each input's variance, as other data will not move quite as this did


def round_together(exact: Array, statistics: Statistics, factors: Array | float) -> Array:
    """`exact` is a weight in units of its steps, whose input is multiplied by `factors`."""
    outputs, channels, *taps = exact.shape
    count = exact.size // (outputs * channels)
    if count > _MAX_TAPS:
        return np.asarray(np.rint(exact))
    if count > 1:
        places = np.indices(taps).reshape(len(taps), -1)
        distances = np.abs(places[:, :, None] - places[:, None]).sum(axis=0)
        covariances = statistics.neighbour_correlation[:, None, None] ** distances
        rounded = _round_blocks(exact.reshape(outputs, channels, count), covariances)
        return rounded.reshape(exact.shape)

    def in_blocks(matrix: Array) -> Array:
        padded = np.pad(matrix, ((0, 0), (0, -channels % _CHANNELS)))
        return padded.reshape(len(matrix), -1, _CHANNELS)

    rows = in_blocks((statistics.sample - statistics.mean) * factors).transpose(1, 0, 2)
    covariances = rows.transpose(0, 2, 1) @ rows
    # From few rows, much of what looks like correlation is chance.
    covariances *= np.where(np.eye(_CHANNELS), 1 + _CHANNELS / len(statistics.sample), 1)
    rounded = _round_blocks(in_blocks(exact.reshape(outputs, channels)), covariances)
    return rounded.reshape(outputs, -1)[:, :channels].reshape(exact.shape)


def _round_blocks(exact: Array, covariances: Array) -> Array:
    """[outputs, blocks, n], for the covariances [blocks, n, n] of the inputs."""
    variances = np.diagonal(covariances, axis1=1, axis2=2)
    typical = variances.mean(axis=1, keepdims=True)
    ridge = _DAMPING * (variances + typical) + (typical == 0)
    damped = covariances + ridge[:, None] * np.eye(exact.shape[2])
    # With damped = U U.T for an upper triangle U, column i of U says what input i stands in for.
    upper = np.linalg.cholesky(damped[:, ::-1, ::-1])[:, ::-1, ::-1]
    shares = (upper / np.diagonal(upper, axis1=1, axis2=2)[:, None]).astype(np.float32)
    shares = np.ascontiguousarray(shares.transpose(0, 2, 1))

    wanted = np.ascontiguousarray(exact.transpose(1, 2, 0))
    errors = np.zeros_like(wanted)
    for i in range(exact.shape[2]):
        owed = (shares[:, i : i + 1, :i] @ errors[:, :i])[:, 0]
        errors[:, i] = wanted[:, i] - np.rint(wanted[:, i] + owed)
    return np.asarray(np.rint(wanted - errors).transpose(2, 0, 1))
