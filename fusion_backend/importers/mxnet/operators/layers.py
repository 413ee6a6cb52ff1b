"""Matrix products, convolutions and pooling."""

import math
from typing import Any, Literal, TypeAlias

from fusion_backend._util.decline import Decline, require
from fusion_backend.graph import Node, dims
from fusion_backend.graph.build import apply, reshape, transpose
from fusion_backend.importers.mxnet.attributes import Ints
from fusion_backend.importers.mxnet.guards import Guards
from fusion_backend.importers.mxnet.operators import movement
from fusion_backend.importers.mxnet.operators.table import (
    Csr,
    Value,
    axis_of,
    converts,
    with_number,
)

_Layout: TypeAlias = Literal["NCW", "NCHW", "NCDHW"] | None


def _bias(guards: Guards, bias: Node | None, no_bias: bool, width: int) -> Node | None:
    require(no_bias == (bias is None), f"its inputs do not agree with no_bias={no_bias}")
    if bias is not None:
        guards.match(bias.name or "its bias", bias.shape, (width,))
    return bias


@converts("FullyConnected")
def _fully_connected(
    guards: Guards,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    num_hidden: int,
    no_bias: bool = False,
    flatten: bool = True,
) -> Node:
    rows = movement.flatten(guards, x) if flatten else x
    guards.match(
        weight.name or "its weight", weight.shape, (num_hidden, rows.shape[axis_of(rows, -1)])
    )
    rows = reshape(rows, (*rows.shape[:-1], weight.shape[1]))
    return apply("linear", rows, weight, _bias(guards, bias, no_bias, num_hidden))


@converts("batch_dot")
def _batch_dot(
    guards: Guards,
    x: Node,
    y: Node,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: Literal["default"] | None = None,
) -> Node:
    require(len(x.shape) == len(y.shape) >= 2, "we multiply only matrices, or batches of them")
    x, y = transpose(x) if transpose_a else x, transpose(y) if transpose_b else y
    guards.match(y.name or "its second input", y.shape, (*x.shape[:-2], x.shape[-1], y.shape[-1]))
    return apply("matmul", x, y)


@converts("dot", takes="float32 CSR")
def _dot(
    guards: Guards,
    x: Value,
    y: Value,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: Literal["default"] | None = None,
) -> Node:
    """A CSR matrix times a table is a weighted sum of the table's rows, for each of its own."""
    require(len(x.shape) == len(y.shape) == 2, "we multiply only matrices")
    if isinstance(y, Csr) or (isinstance(x, Csr) and transpose_a):
        raise Decline("a CSR input must come first, and cannot be transposed")
    if isinstance(x, Node):
        return _batch_dot(guards, x, y, transpose_a=transpose_a, transpose_b=transpose_b)
    table = transpose(y) if transpose_b else y
    guards.match(y.name or "its second input", table.shape, (x.shape[1], table.shape[1]))
    bags = table, x.ids, x.offsets, x.values
    return apply("ragged_embedding_bag", *bags, mode="sum", skip=None, closed=True)


def _each_side(x: Node, name: str, values: Ints, least: int) -> Ints:
    """An empty tuple stands for the least value on each side."""
    rank = len(x.shape) - 2
    require(1 <= rank <= 3, f"{list(x.shape)} is not a batch of images")
    values = values or (least,) * rank
    require(len(values) == rank and min(values) >= least, f"its {name} cannot be {values}")
    return values


def _per_group(guards: Guards, x: Node, num_filter: int, num_group: int) -> tuple[int, int]:
    """The input's channels and the filters, in each group."""
    channels = guards.fixed(x.shape[1])
    divides = num_group > 0 and channels % num_group == num_filter % num_group == 0
    require(divides, f"{channels} channels and {num_filter} filters make no {num_group} groups")
    return channels // num_group, num_filter // num_group


@converts("Convolution Convolution_v1")
def _convolution(
    guards: Guards,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    kernel: Ints,
    num_filter: int,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    num_group: int = 1,
    no_bias: bool = False,
    layout: _Layout = None,
) -> Node:
    pad = _each_side(x, "pad", pad, 0)
    channels, _ = _per_group(guards, x, num_filter, num_group)
    guards.match(weight.name or "its weight", weight.shape, (num_filter, channels, *kernel))
    return apply(
        "conv",
        *(x, weight, _bias(guards, bias, no_bias, num_filter)),
        stride=_each_side(x, "stride", stride, 1),
        dilation=_each_side(x, "dilate", dilate, 1),
        before=pad,
        after=pad,
        groups=num_group,
    )


@converts("Deconvolution")
def _deconvolution(
    guards: Guards,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    kernel: Ints,
    num_filter: int,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    adj: Ints = (),
    target_shape: Ints = (),
    num_group: int = 1,
    no_bias: bool = True,
    layout: _Layout = None,
) -> Node:
    require(not any(target_shape), "we take its pad and adj, and not a target_shape")
    stride, adj = _each_side(x, "stride", stride, 1), _each_side(x, "adj", adj, 0)
    require(all(map(dims.less, adj, stride)), "its adj is not below its stride")
    channels, filters = _per_group(guards, x, num_filter, num_group)
    guards.match(
        weight.name or "its weight", weight.shape, (channels * num_group, filters, *kernel)
    )
    return apply(
        "conv_transpose",
        *(x, weight, _bias(guards, bias, no_bias, num_filter)),
        stride=stride,
        dilation=_each_side(x, "dilate", dilate, 1),
        padding=_each_side(x, "pad", pad, 0),
        output_padding=adj,
        groups=num_group,
    )


@converts("Pooling Pooling_v1", ignoring="p_value")
def _pooling(
    guards: Guards,
    x: Node,
    *,
    kernel: Ints = (),
    pool_type: Literal["max", "avg", "sum"] = "max",
    global_pool: bool = False,
    pooling_convention: Literal["valid", "full"] = "valid",
    stride: Ints = (),
    pad: Ints = (),
    count_include_pad: bool | None = None,
    layout: _Layout = None,
) -> Node:
    ones = _each_side(x, "kernel", (), 1)
    if global_pool and pool_type == "sum":
        return apply("sum", x, axes=tuple(range(2, len(x.shape))), keepdim=True)
    if global_pool:
        return apply(f"adaptive_{pool_type}_pool", x, shape=(*x.shape[:2], *ones), rank=len(ones))

    require(kernel, "it has no kernel")
    kernel, stride = _each_side(x, "kernel", kernel, 1), _each_side(x, "stride", stride, 1)
    pad, is_full = _each_side(x, "pad", pad, 0), pooling_convention == "full"
    require(all(map(dims.less, pad, kernel)), "its pad is not below its kernel")
    require(not (is_full and pool_type == "sum"), "we sum only under the `valid` convention")
    window: dict[str, Any] = {"kernel": kernel, "stride": stride, "padding": pad}
    if pool_type == "max":
        pooled = apply("max_pool", x, dilation=ones, ceil_mode=is_full, **window)
    else:
        counts_pad = pool_type == "sum" or count_include_pad is not False
        pooled = apply("avg_pool", x, ceil_mode=is_full, count_padding=counts_pad, **window)

    for size, count, k, s, p in zip(x.shape[2:], pooled.shape[2:], *window.values(), strict=True):
        guards.require(dims.at_most(k, size + 2 * p), f"its kernel is larger than {list(x.shape)}")
        if is_full:  # which, unlike our ceil_mode, keeps a last window that has no pixel in it
            is_same = dims.equal(count, (size + 2 * p - k + s - 1) // s + 1)
            guards.require(is_same, f"its last window lies outside {list(x.shape)}")
    return with_number("mul", pooled, math.prod(kernel)) if pool_type == "sum" else pooled


@converts("_contrib_AdaptiveAvgPooling2D")
def _adaptive_pooling(guards: Guards, x: Node, *, output_size: Ints = ()) -> Node:
    sides = _each_side(
        x, "output_size", output_size * 2 if len(output_size) == 1 else output_size, 1
    )
    return apply("adaptive_avg_pool", x, shape=(*x.shape[:2], *sides), rank=2)
