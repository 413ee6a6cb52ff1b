"""Ops that compute each element from the elements in its place, after broadcasting."""

import functools
from typing import Any

import numpy as np

from fusion_backend.ops.entry import (
    REAL,
    WHOLE,
    AnyShape,
    Attribute,
    Precision,
    alike,
    all_but,
    broadcast,
    check_fit,
    define,
    free,
    from_the_right,
    one_of,
    optional,
    same_shape,
)

LEAST_PEAK = 1e-30  # of `round_rows`, so that a row of zeros has a scale


def _broadcast(claimed: AnyShape, *inputs: AnyShape, **attrs: Any) -> AnyShape:
    return broadcast(*inputs)


_define = functools.partial(define, kind="elementwise", shape=_broadcast, axis=from_the_right)
_in_float32 = functools.partial(_define, precision=Precision.FLOAT32)
_binary = functools.partial(_define, inputs="input other", precision=Precision.WIDEST)
_NUMBER = free(REAL)

_define("relu sigmoid tanh silu mish hardswish hardsigmoid", traits="activation")
_define("gelu", attrs={"approximate": one_of("none", "tanh")}, traits="activation")
_define("leaky_relu", attrs={"slope": _NUMBER}, traits="activation")
_define("elu", attrs=dict.fromkeys(("alpha", "scale", "input_scale"), _NUMBER), traits="activation")
_in_float32("softplus", attrs={"beta": _NUMBER, "threshold": _NUMBER}, traits="activation")
_define(
    "clamp", attrs=dict.fromkeys(("min", "max"), optional(_NUMBER)), meaning="A bound may be None."
)
_define("abs neg sqrt erf")
_define("square", precision=Precision.NOT_FLOAT16)
_in_float32("rsqrt reciprocal exp log log1p sin cos floor ceil round")
_in_float32("log2 log10", since=2)
_define("isnan", results="bool")
_define("not", traits="bitwise")
_define("cast", "input:any", results="any")

_binary("add sub mul div maximum minimum")
_binary("pow floor_divide trunc_divide remainder", precision=Precision.FLOAT32)
_binary("fmod", precision=Precision.FLOAT32, since=2)
_binary("left_shift right_shift", precision=Precision.FOLLOW, traits="bitwise", since=2)
_binary("eq ne lt le gt ge", results="bool")
_binary("and or xor", precision=Precision.FOLLOW, traits="bitwise")
_binary("where", inputs="condition:bool input other")

define(
    "amp_cast",
    "input:any",
    results="any",
    shape=same_shape,
    axis=from_the_right,
    meaning="A cast that mixed precision put in.",
)

# A scale and its inverse must both fit float32.
_SCALE = Attribute(lambda x: REAL.accepts(x) and 2.0**-126 <= x <= float(np.finfo("f").max))
_in_float32(
    "quantize",
    "input:float32 factors:float32?",
    {"scale": _SCALE, "zero_point": WHOLE},
    results="bytes",
    traits="quantizer",
    meaning="clamp(round(x * factors * (1 / scale)) + zero_point), with halves going to even.",
)
_in_float32(
    "dequantize",
    "input:bytes factors:float32?",
    {"scale": _SCALE, "zero_point": WHOLE},
    results="float32",
    traits="quantizer",
    meaning="(q - zero_point) * scale * factors",
)


def _scaled_rows(claimed: AnyShape, x: AnyShape, scales: AnyShape) -> AnyShape:
    check_fit(x and alike(x[:1], scales), x, scales)
    return x


define(
    "dequantize_rows",
    "input:int8 scales:float32",
    results="float32",
    shape=_scaled_rows,
    axis=lambda node, position, axis: axis,
    precision=Precision.FLOAT32,
    traits="quantizer",
    meaning="A weight or a table: constants in -127..127, times a scale for each on axis 0.",
)


def _rounded_rows(claimed: AnyShape, x: AnyShape, *factors: AnyShape) -> AnyShape:
    check_fit(x and alike(x[-1:], *factors), x, *factors)
    return x


define(
    "round_rows",
    "input:float32 factors:float32?",
    results="float32",
    shape=_rounded_rows,
    axis=all_but(lambda node: [len(node.shape) - 1]),
    precision=Precision.FLOAT32,
    traits="quantizer",
    meaning="round(y * (127 / peak)) * (peak / 127), for y = x * factors and the largest "
    "magnitude of y along the last axis.",
)
