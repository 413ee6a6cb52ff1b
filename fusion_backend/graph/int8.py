"""What the quantizer and the int8 kernels agree on.

A CPU without VNNI adds products of bytes in 16 bits. So in each eight weights of a row, as
`as_rows` lays it out, those at places 0, 1, 4, 5 add up to at most 128 in either sign, and so do
those at 2, 3, 6, 7. No activation can then saturate a sum, and every CPU computes the same one.
That costs the weights about 0.8 bits, and an outlier among them nearly nothing.
"""

import math

import numpy as np

from fusion_backend.graph.node import Array, Node

GROUP_LIMIT = 128
DEPTH_UNIT = 8
MAX_DEPTH = 65536  # so that no sum leaves 32 bits


def quant_params(node: Node) -> tuple[float, int]:
    """The scale and the zero point of a `quantize` or a `dequantize`."""
    return float(node.attrs["scale"]), int(node.attrs["zero_point"])


def is_depthwise(layer: Node) -> bool:
    """Its kernel multiplies in 32 bits, so its weights have no limit on their groups."""
    groups = layer.attrs.get("groups", 1)
    return bool(groups > 1 and layer.input("weight").shape[:2] == (groups, 1))


def is_grouped(layer: Node) -> bool:
    """Each output of a panel then reads the inputs of all the panel's groups, most with a 0."""
    return layer.attrs.get("groups", 1) > 1 and not is_depthwise(layer)


def why_no_kernel(layer: Node) -> str | None:
    """For a `linear` or a `conv` whose weight has fixed sizes."""
    outputs, *run = layer.input("weight").shape
    inputs, *taps = map(int, run)  # type: ignore[arg-type]
    if not outputs or not inputs * math.prod(taps):
        return "its weight is empty"
    if is_grouped(layer):
        if inputs % DEPTH_UNIT and DEPTH_UNIT % inputs:  # or a group would start amid an eight
            return f"each group needs 1, 2, 4 or a multiple of 8 inputs for int8, not {inputs}"
        inputs *= layer.attrs["groups"]
    if (inputs + -inputs % DEPTH_UNIT) * math.prod(taps) > MAX_DEPTH:
        return f"a sum of over {MAX_DEPTH:,} products could overflow 32 bits"
    return None


def joins_last_taps(layer: Node) -> bool:
    """Whether the taps along a convolution's last axis meet one run of a channels-last image."""
    return layer.op.endswith("conv") and layer.attrs["dilation"][-1] == 1 and not is_grouped(layer)


def as_rows(weight: Array, joins_last_taps: bool) -> Array:
    """[outputs, depth]: for each output the runs of its inputs, each padded to whole eights."""
    run = weight.shape[1] * (weight.shape[-1] if joins_last_taps else 1)
    runs = np.moveaxis(weight, 1, -1).reshape(len(weight), -1, run)
    if padding := -run % DEPTH_UNIT:
        runs = np.pad(runs, ((0, 0), (0, 0), (0, padding)))
    return runs.reshape(len(weight), -1)


def group_peaks(rows: Array) -> Array:
    """For each row, the largest sum of the magnitudes of one sign in a group."""
    wide = np.int16 if rows.dtype == np.int8 else rows.dtype
    peaks = np.zeros(len(rows), wide)
    for first in (0, 2):
        a, b, c, d = (rows[:, first + i :: DEPTH_UNIT].astype(wide) for i in (0, 1, 4, 5))
        twice = abs(a) + abs(b) + abs(c) + abs(d) + abs(a + b + c + d)
        np.maximum(peaks, twice.max(axis=1), out=peaks)
    return np.asarray(peaks / 2, np.float32)
