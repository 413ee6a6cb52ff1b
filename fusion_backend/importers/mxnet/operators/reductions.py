"""Operators that work along axes: reductions, softmax and the norms."""

import functools
from typing import Any, Literal

import numpy as np

from fusion_backend._util.decline import require
from fusion_backend.graph import Node, dims
from fusion_backend.graph.build import apply, derived, reshape, transpose
from fusion_backend.importers.mxnet.attributes import Ints
from fusion_backend.importers.mxnet.guards import Guards
from fusion_backend.importers.mxnet.operators.movement import flatten
from fusion_backend.importers.mxnet.operators.table import axis_of, converts, with_number


def _reduce(
    op: str,
    guards: Guards,
    x: Node,
    *,
    axis: Ints | None = None,
    keepdims: bool = False,
    exclude: bool = False,
) -> Node:
    named = {axis_of(x, a) for a in axis or ()}
    axes = tuple(a for a in range(len(x.shape)) if not named or (a in named) != exclude)
    result = apply(op, x, axes=axes, keepdim=keepdims) if axes else x
    return reshape(result, result.shape or (1,))  # MXNet has no shape of rank 0


for _names, _op in {"sum sum_axis": "sum", "mean": "mean", "max": "amax", "min": "amin"}.items():
    converts(_names)(functools.partial(_reduce, _op))


def _softmax(
    op: str,
    guards: Guards,
    x: Node,
    *,
    axis: int = -1,
    temperature: float | None = None,
    use_length: bool | None = None,
    dtype: Literal["float32"] | None = None,
) -> Node:
    require(not use_length, "we do not mask it by lengths")
    scaled = x if temperature is None else with_number("div", x, temperature)
    return apply(op, scaled, axis=axis_of(x, axis))


for _op in ("softmax", "log_softmax"):
    converts(_op)(functools.partial(_softmax, _op))


@converts("SoftmaxActivation")
def _softmax_activation(
    guards: Guards, x: Node, *, mode: Literal["instance", "channel"] = "instance"
) -> Node:
    return apply("softmax", x, axis=axis_of(x, 1 if mode == "channel" else -1))


@converts(
    "SoftmaxOutput Softmax",
    ignoring="grad_scale ignore_label use_ignore normalization out_grad smooth_alpha",
    has_label=True,
)
def _softmax_output(
    guards: Guards, x: Node, *, multi_output: bool = False, preserve_shape: bool = False
) -> Node:
    """Over the channels, over the last axis, or by default over all of a sample."""
    if multi_output or preserve_shape:
        return apply("softmax", x, axis=axis_of(x, 1 if multi_output else -1))
    return reshape(apply("softmax", flatten(guards, x), axis=1), x.shape)


def _match_channels(guards: Guards, x: Node, axis: int, *vectors: Node) -> None:
    for vector in vectors:
        guards.match(vector.name or "a parameter", vector.shape, (x.shape[axis],))


@converts(
    "BatchNorm BatchNorm_v1 CuDNNBatchNorm _contrib_SyncBatchNorm",
    ignoring="momentum use_global_stats output_mean_var ndev key",
)
def _batch_norm(
    guards: Guards,
    x: Node,
    gamma: Node,
    beta: Node,
    mean: Node,
    variance: Node,
    *,
    eps: float = 1e-3,
    fix_gamma: bool = True,
    axis: int = 1,
) -> Node:
    """With `fix_gamma`, the scale is 1 whatever the file holds."""
    axis, channels = axis_of(x, axis), axis_of(x, 1)
    _match_channels(guards, x, axis, gamma, beta, mean, variance)
    if fix_gamma:
        require(gamma.is_constant, "its fixed gamma is not a weight")
        gamma = derived(np.ones_like, gamma, shape=gamma.shape)
    normalized = apply(
        "batch_norm", transpose(x, channels, axis), mean, variance, gamma, beta, eps=eps
    )
    return transpose(normalized, channels, axis)


@converts("InstanceNorm")
def _instance_norm(guards: Guards, x: Node, gamma: Node, beta: Node, *, eps: float = 1e-3) -> Node:
    _match_channels(guards, x, axis_of(x, 1), gamma, beta)
    return apply("group_norm", x, gamma, beta, groups=gamma.shape[0], eps=eps)


@converts("LayerNorm", ignoring="output_mean_var")
def _layer_norm(
    guards: Guards, x: Node, gamma: Node, beta: Node, *, axis: int = -1, eps: float = 1e-5
) -> Node:
    _match_channels(guards, x, axis_of(x, axis), gamma, beta)
    return transpose(apply("layer_norm", transpose(x, axis), gamma, beta, rank=1, eps=eps), axis)


@converts("L2Normalization")
def _l2_normalization(
    guards: Guards,
    x: Node,
    *,
    eps: float = 1e-10,
    mode: Literal["instance", "channel", "spatial"] = "instance",
) -> Node:
    first = axis_of(x, 2 if mode == "spatial" else 1)
    axes = (1,) if mode == "channel" else tuple(range(first, len(x.shape)))
    squares = apply("sum", apply("square", x), axes=axes, keepdim=True)
    return apply("div", x, apply("sqrt", with_number("add", squares, eps)))


@converts("LRN")
def _local_response_norm(
    guards: Guards,
    x: Node,
    *,
    nsize: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    knorm: float = 2.0,
) -> Node:
    """The mean square of neighbouring channels is a pooling, with the channels as a side."""
    require(nsize > 0 and nsize % 2, "its nsize is not a positive, odd number")
    channels, pixels = x.shape[axis_of(x, 1)], dims.product(x.shape[2:])
    squares = reshape(apply("square", x), (x.shape[0], 1, channels, pixels))
    window: dict[str, Any] = {"kernel": (nsize, 1), "stride": (1, 1), "padding": (nsize // 2, 0)}
    mean = apply("avg_pool", squares, ceil_mode=False, count_padding=True, **window)
    base = with_number("add", with_number("mul", reshape(mean, x.shape), alpha), knorm)
    return apply("mul", x, with_number("pow", base, -beta))
