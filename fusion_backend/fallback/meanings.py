"""What each op of the table means, as a function of torch tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusion_backend.fallback import recurrent
from fusion_backend.ops import OPS
from fusion_backend.ops.elementwise import LEAST_PEAK


def _largest(pool: str, rank: int, x: torch.Tensor, *args: Any, **attrs: Any) -> torch.Tensor:
    """Only some of torch's pools take bytes."""
    is_bytes = x.dtype in (torch.uint8, torch.int8)
    result: torch.Tensor = _spatial(pool, rank)(x.float() if is_bytes else x, *args, **attrs)
    return result.to(x.dtype)


def _spatial(stem: str, rank: int) -> Any:
    return getattr(functional, f"{stem}{rank}d")


def _pad(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
    return functional.pad(x, amounts, value=value)


def _conv(x: Tensor, *weights: Tensor, before: Any, after: Any, **attrs: Any) -> Any:
    if before != after or not x.numel():
        x, before = _pad(x, before, after), 0
    return _spatial("conv", x.dim() - 2)(x, *weights, padding=before, **attrs)


def _conv_transpose(x: Tensor, weight: Tensor, *bias: Tensor, **attrs: Any) -> Any:
    window = (attrs[name] for name in ("stride", "dilation", "padding", "output_padding"))
    sizes = [
        (size - 1) * stride + (taps - 1) * dilation + 1 - 2 * padding + extra
        for size, taps, stride, dilation, padding, extra in zip(
            x.shape[2:], weight.shape[2:], *window, strict=True
        )
    ]
    if min(sizes) == 0:  # which some of torch's kernels give, and others refuse
        return x.new_empty((len(x), weight.shape[1] * attrs["groups"], *sizes))
    return _spatial("conv_transpose", x.dim() - 2)(x, weight, *bias, **attrs)


def _index(x: Tensor, *indices: Tensor, axes: Sequence[int], wrap: bool) -> Tensor:
    if not wrap and any((index < 0).any() for index in indices):
        raise IndexError("an index is negative")
    by_axis = dict(zip(axes, indices, strict=True))
    return x[tuple(by_axis.get(axis, slice(None)) for axis in range(x.dim()))]


def _scatter(x: Tensor, index: Tensor, source: Tensor, axis: int, reduce: Any, wrap: bool) -> Any:
    if wrap:
        index = index.where(index >= 0, index + x.shape[axis])
    if ((index < 0) | (index >= x.shape[axis])).any():
        raise IndexError(f"an index is outside axis {axis} of size {x.shape[axis]}")
    if reduce is None:
        return x.scatter(axis, index, source)
    return x.scatter_reduce(axis, index, source, reduce)


def _prod(x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis, keepdim, dtype=x.dtype)
    return x


def _ragged_bag(
    weight: Tensor, ids: Tensor, offsets: Tensor, scales: Any = None, **attrs: Any
) -> Tensor:
    if not weight.shape[1]:  # on which torch's weighted bags fail
        return _ragged_bag(weight.new_zeros(len(weight), 1), ids, offsets, scales, **attrs)[:, :0]
    return functional.embedding_bag(
        ids,
        weight,
        offsets,
        mode=attrs["mode"],
        per_sample_weights=scales,
        include_last_offset=attrs["closed"],
        padding_idx=attrs["skip"],
    )


def _sliced_bag(weight: Tensor, ids: Tensor, offsets: Tensor, *scales: Tensor, **attrs: Any) -> Any:
    if offsets[0] < 0 or offsets[-1] > len(ids) or (offsets.diff() < 0).any():
        raise IndexError("an offset is out of order, or not within the ids")
    ids, *own = (x[offsets[0] : offsets[-1]] for x in (ids, *scales))
    return _ragged_bag(
        weight, ids, (offsets - offsets[0]).to(ids.dtype), *own, closed=True, **attrs
    )


def _bag(weight: Tensor, ids: Tensor, scales: Any = None, *, mode: str, skip: Any) -> Tensor:
    offsets = torch.arange(math.prod(ids.shape[:-1]), dtype=ids.dtype) * ids.shape[-1]
    scales = None if scales is None else scales.expand_as(ids).flatten()
    bags = _ragged_bag(weight, ids.flatten(), offsets, scales, mode=mode, skip=skip, closed=False)
    return bags.reshape(*ids.shape[:-1], weight.shape[1])


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *masks: Tensor,
    scale: float,
    causal: bool,
    fill: float,
    masked_rows_zero: bool,
    cap: float | None = None,
) -> Tensor:
    if masked_rows_zero and cap is None and len(masks) + causal <= 1:
        return functional.scaled_dot_product_attention(
            query, key, value, masks[0] if masks else None, is_causal=causal, scale=scale
        )
    scores = query @ key.mT * scale
    if cap is not None:
        scores = scores.tanh() * cap
    for mask in masks:
        scores = scores.where(mask, fill) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    weights = scores.softmax(-1)
    if masked_rows_zero:
        weights = weights.masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)
    return weights @ value


def _packed_attention(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, *masks: Tensor, **attrs: Any
) -> Tensor:
    heads = query.shape[1]
    out = query.new_zeros((*query.shape[:2], value.shape[2]))
    operands = [x.repeat_interleave(heads // x.shape[1], 1) for x in (query, key, value)]
    for text, (row, position, count) in enumerate(spans.tolist()):
        own = []
        for mask in masks:
            length = max(position + count, *mask.shape[-2:], 0)
            square = mask.expand(len(spans), heads, length, length)[text]
            own.append(square.narrow(1, position, count).narrow(2, position, count))
        tokens = (x.narrow(0, row, count).transpose(0, 1) for x in operands)
        out[row : row + count] = _attention(*tokens, *own, **attrs).transpose(0, 1)
    return out


def _quantize(
    shape: Any, dtype: torch.dtype, x: Tensor, factors: Any = 1, *, scale: float, zero_point: int
) -> Any:
    limits = torch.iinfo(dtype)
    return (
        ((x * factors * (1 / scale)).round() + zero_point).clamp(limits.min, limits.max).to(dtype)
    )


def _dequantize(q: Tensor, factors: Any = 1, *, scale: float, zero_point: int) -> Any:
    return (q.float() - zero_point) * scale * factors


def _round_rows(x: Tensor, factors: Any = 1) -> Any:
    x = x * factors
    peak = x.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK)
    return (x * torch.div(127, peak)).round() * (peak / 127)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes, keepdim: function(x, axes, keepdim)


# These take the result's shape and dtype first. All take the inputs, and then the attributes.
BY_TYPE: Mapping[str, Callable[..., Any]] = {
    "cast": lambda shape, dtype, x: x.to(dtype),
    "amp_cast": lambda shape, dtype, x: x.to(dtype),
    "quantize": _quantize,
    "reshape": lambda shape, dtype, x: x.reshape(shape),
    "expand": lambda shape, dtype, x: x.expand(shape),
    "full": lambda shape, dtype, value: torch.full(shape, value, dtype=dtype),
    "arange": lambda shape, dtype, start, step: (torch.arange(shape[0]) * step + start).to(dtype),
    "adaptive_avg_pool": lambda shape, dtype, x, rank: _spatial("adaptive_avg_pool", rank)(
        x, shape[-rank:]
    ),
    "adaptive_max_pool": lambda shape, dtype, x, rank: _largest(
        "adaptive_max_pool", rank, x, shape[-rank:]
    ),
}

# An op that is not listed means what the function of its name does, in `functional` or in torch.
BY_ATTRS: Mapping[str, Callable[..., Any]] = {
    **{name: getattr(functional, name, None) or getattr(torch, name, None) for name in OPS},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("left_shift", "right_shift")},
    **{name: _reduction(getattr(torch, name)) for name in ("sum", "mean", "amax", "amin")},
    "leaky_relu": lambda x, slope: functional.leaky_relu(x, slope),
    "elu": torch.ops.aten.elu.default,
    "trunc_divide": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "permute": lambda x, axes: x.permute(axes),
    "slice": lambda x, axis, start, stop, step: torch.ops.aten.slice(x, axis, start, stop, step),
    "select": lambda x, axis, index: x.select(axis, index),
    "norm": lambda x, axes, keepdim, order: torch.linalg.vector_norm(x, order, axes, keepdim),
    "getitem": lambda parts, index: parts[index],
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "stack": lambda *parts, axis: torch.stack(parts, axis),
    "softmax": lambda x, axis: x.softmax(axis),
    "log_softmax": lambda x, axis: x.log_softmax(axis),
    "cumsum": lambda x, axis: x.cumsum(axis, dtype=x.dtype),
    "sort": lambda x, axis, descending: x.sort(stable=True, dim=axis, descending=descending),
    "topk": lambda x, axis, k, largest, sorted: x.topk(k, axis, largest, sorted),
    "searchsorted": lambda x, lines, right: torch.searchsorted(
        lines.contiguous(), x.contiguous(), right=right
    ),
    "prod": _prod,
    "cdist": lambda x, y, order: torch.cdist(x, y, order),
    "scatter": _scatter,
    "repeat_indices": torch.repeat_interleave,
    "pad": _pad,
    "gather": lambda x, index, axis: x.gather(axis, index),
    "index": _index,
    "embedding": lambda weight, ids: functional.embedding(ids, weight),
    "embedding_bag": _bag,
    "ragged_embedding_bag": _ragged_bag,
    "sliced_ragged_embedding_bag": _sliced_bag,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": lambda x, kernel, **attrs: _largest("max_pool", len(kernel), x, kernel, **attrs),
    "avg_pool": lambda x, kernel, count_padding, **attrs: _spatial("avg_pool", len(kernel))(
        x, kernel, count_include_pad=count_padding, **attrs
    ),
    "layer_norm": lambda x, weight=None, bias=None, *, rank, eps: functional.layer_norm(
        x, x.shape[-rank:], weight, bias, eps
    ),
    "rms_norm": lambda x, weight=None, *, rank, eps: functional.rms_norm(
        x, x.shape[-rank:], weight, eps
    ),
    "group_norm": lambda x, weight=None, bias=None, *, groups, eps: torch.group_norm(
        x, groups, weight, bias, eps
    ),
    "attention": _attention,
    "capped_attention": _attention,
    "packed_attention": _packed_attention,
    "rnn": recurrent.rnn,
    "gru": recurrent.gru,
    "lstm": recurrent.lstm,
    "dequantize": _dequantize,
    "dequantize_rows": lambda q, scales: q * scales.reshape(-1, *[1] * (q.dim() - 1)),
    "round_rows": _round_rows,
}
