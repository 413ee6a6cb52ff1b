"""Convolution, pooling, normalisation and attention."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fusion_backend._util.decline import require
from fusion_backend.errors import CaptureError
from fusion_backend.fallback.arrays import torch_dtype
from fusion_backend.graph import Node, Size
from fusion_backend.graph.build import apply, reshape
from fusion_backend.importers.torch.aten.table import Type, converts
from fusion_backend.importers.torch.aten.views import repeat_each
from fusion_backend.ops.dims import maximum


def training_error(what: str) -> CaptureError:
    return CaptureError(f"{what} is in training mode: call model.eval() before capturing it")


@converts("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(out: Type, x: Node, probability: float, training: bool) -> Node:
    if training and probability:
        raise training_error("a dropout of the model")
    return x


def _each_axis(values: Sequence[Size], rank: int) -> tuple[int, ...]:
    fixed = tuple(value for value in values if isinstance(value, int))
    require(len(fixed) == len(values), "its window depends on a free size")
    return fixed * rank if len(fixed) == 1 else fixed


def _batched(out: Type, op: str, spatial: int, x: Node, *others: Node | None, **attrs: Any) -> Node:
    """Torch lets the batch axis be absent. Our ops always have it."""
    if len(x.shape) == spatial + 2:
        return out.emit(op, x, *others, **attrs)
    result = apply(op, reshape(x, (1, *x.shape)), *others, shape=(1, *out.shape), **attrs)
    return reshape(result, out.shape)


@converts("convolution")
def _convolution(
    out: Type,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Node:
    require(0 not in weight.shape, "its weight is empty")  # for which torch has shapes of its own
    rank = len(weight.shape) - 2
    stride, dilation = _each_axis(stride, rank), _each_axis(dilation, rank)
    emit = functools.partial(_batched, stride=stride, dilation=dilation, groups=groups)
    if transposed:
        padding, extra = _each_axis(padding, rank), _each_axis(output_padding, rank)
        return emit(
            out, "conv_transpose", rank, x, weight, bias, padding=padding, output_padding=extra
        )
    if padding == "same":
        total = np.multiply(dilation, np.subtract(_each_axis(weight.shape[2:], rank), 1))
        before, after = tuple((total // 2).tolist()), tuple((total - total // 2).tolist())
    else:
        before = after = _each_axis([0] if padding == "valid" else padding, rank)
    return emit(out, "conv", rank, x, weight, bias, before=before, after=after)


@converts("_convolution")  # as `torch.jit.trace` spells it, with switches for cuDNN at the end
def _traced_convolution(out: Type, *args: Any) -> Node:
    return _convolution(out, *args[:9])


@converts("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def _conv(out: Type, x: Node, weight: Node, bias: Node | None, *window: Any) -> Node:
    stride, padding, dilation, groups = window
    return _convolution(out, x, weight, bias, stride, padding, dilation, False, [0], groups)


@converts("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def _conv_transpose(out: Type, x: Node, weight: Node, bias: Node | None, *window: Any) -> Node:
    stride, padding, extra, groups, dilation = window
    return _convolution(out, x, weight, bias, stride, padding, dilation, True, extra, groups)


def _window(rank: int, kernel: Any, stride: Any, padding: Any) -> dict[str, Any]:
    given = {"kernel": kernel, "stride": stride or kernel, "padding": padding}
    return {name: _each_axis(values, rank) for name, values in given.items()}


def _max_pool(rank: int, out: Type, x: Node, *window: Any) -> Node:
    *where, dilation, ceil_mode = window
    attrs = _window(rank, *where) | {"dilation": _each_axis(dilation, rank), "ceil_mode": ceil_mode}
    return _batched(out, "max_pool", rank, x, **attrs)


def _avg_pool(rank: int, out: Type, x: Node, *window: Any) -> Node:
    kernel, stride, padding, ceil_mode, count_padding, *divisor = window
    require(not any(divisor), "it has a divisor of its own")
    attrs = _window(rank, kernel, stride, padding)
    return _batched(
        out, "avg_pool", rank, x, ceil_mode=ceil_mode, count_padding=count_padding, **attrs
    )


def _adaptive_pool(op: str, rank: int, out: Type, x: Node, size: Any) -> Node:
    return _batched(out, op, rank, x, rank=rank)


def _first_of(converter: Any) -> Any:
    """For an operator that also gives indices or statistics, which we do not compute."""
    return lambda outs, *args: [converter(outs[0], *args), *[None] * (len(outs) - 1)]


for _rank in (1, 2, 3):
    _pool = functools.partial(_max_pool, _rank)
    converts(f"max_pool{_rank}d")(_pool)
    converts(f"max_pool{_rank}d_with_indices")(_first_of(_pool))
    converts(f"avg_pool{_rank}d")(functools.partial(_avg_pool, _rank))
    _pool = functools.partial(_adaptive_pool, "adaptive_avg_pool", _rank)
    converts(f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d")(_pool)
    _pool = functools.partial(_adaptive_pool, "adaptive_max_pool", _rank)
    converts(f"adaptive_max_pool{_rank}d")(_first_of(_pool))


def _affine(weight: Node | None, bias: Node | None) -> tuple[Node | None, Node | None]:
    if weight is None and bias is not None:
        weight = apply("full", dtype=bias.dtype, shape=bias.shape, value=1)
    return weight, bias


@converts("batch_norm")
def _batch_norm(out: Type, x: Node, weight: Any, bias: Any, *statistics: Any) -> Node:
    mean, variance, training, _, eps, *_ = statistics
    require(mean is not None, "it takes its statistics from the batch")
    require(len(x.shape) > 1, "its input has no axis of channels")  # torch takes an empty one
    if training:
        raise training_error("a batch norm of the model")
    return out.emit("batch_norm", x, mean, variance, *_affine(weight, bias), eps=eps)


@converts("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(outs: Sequence[Type], *args: Any) -> Any:
    return _first_of(_batch_norm)(outs, *args[:5], False, *args[5:])


@converts("layer_norm")
def _layer_norm(
    out: Type, x: Node, shape: Any, weight: Any, bias: Any, eps: float, *_: Any
) -> Node:
    return out.emit("layer_norm", x, *_affine(weight, bias), rank=len(shape), eps=eps)


converts("native_layer_norm")(_first_of(_layer_norm))


@converts("rms_norm")
def _rms_norm(out: Type, x: Node, shape: Any, weight: Node | None, eps: float | None) -> Node:
    require(eps is not None or x.dtype in ("float32", "float64"), "its epsilon is torch's choice")
    eps = torch.finfo(torch_dtype(x.dtype)).eps if eps is None else eps
    return out.emit("rms_norm", x, weight, rank=len(shape), eps=eps)


@converts("group_norm")
def _group_norm(
    out: Type, x: Node, groups: Size, weight: Any, bias: Any, eps: float, _: Any
) -> Node:
    return out.emit("group_norm", x, *_affine(weight, bias), groups=groups, eps=eps)


@converts("native_group_norm")
def _native_group_norm(outs: Sequence[Type], x: Node, weight: Any, bias: Any, *sizes: Any) -> Any:
    *_, groups, eps = sizes
    return _first_of(_group_norm)(outs, x, groups, weight, bias, eps, None)


@converts("instance_norm")
def _instance_norm(out: Type, x: Node, weight: Any, bias: Any, *statistics: Any) -> Node:
    mean, _, from_input, _, eps, _ = statistics
    if mean is not None or not from_input:
        return _batch_norm(out, x, weight, bias, *statistics)
    return _group_norm(out, x, x.shape[1], weight, bias, eps, None)


@converts("scaled_dot_product_attention")
def _attention(
    out: Type,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    dropout: float,
    causal: bool,
    scale: Any,
    enable_gqa: bool,
) -> Node:
    if dropout:
        raise training_error("an attention's dropout")
    if enable_gqa:
        key, value = (_share_heads(x, query.shape[-3]) for x in (key, value))
    if scale is None:
        scale = maximum(query.shape[-1], 1) ** -0.5
    attrs = {"scale": scale, "causal": causal, "fill": -math.inf, "masked_rows_zero": True}
    return out.emit("attention", query, key, value, mask, **attrs)


def _share_heads(x: Node, heads: Size) -> Node:
    if (own := x.shape[-3]) == heads:
        return x
    repeats = heads // own if isinstance(heads, int) and isinstance(own, int) else None
    require(repeats, "its number of heads is not fixed")
    return repeat_each(Type(x.dtype, (*x.shape[:-3], heads, *x.shape[-2:])), x, repeats or 1, -3)
