"""Matrix products, convolutions, attention and pooling."""

import functools
from typing import TYPE_CHECKING, Any

from fusion_backend.ops.dims import equal
from fusion_backend.ops.entry import (
    FLAG,
    REAL,
    WHOLE,
    AnyShape,
    Precision,
    alike,
    all_but,
    broadcast,
    check,
    check_fit,
    define,
    free,
    from_the_right,
    wholes,
)

if TYPE_CHECKING:
    from fusion_backend.graph import Node

_layer = functools.partial(define, precision=Precision.LOW, traits="layer")


def _linear(claimed: AnyShape, x: AnyShape, weight: AnyShape, *bias: AnyShape) -> AnyShape:
    fits = len(weight) == 2 and alike(x[-1:], weight[1:]) and alike(weight[:1], *bias)
    check_fit(fits, x, weight, *bias)
    return (*x[:-1], weight[0])


_layer("linear", "input weight bias?", shape=_linear, axis=all_but(lambda x: [len(x.shape) - 1]))


def _matmul(claimed: AnyShape, x: AnyShape, y: AnyShape) -> AnyShape:
    check_fit(min(len(x), len(y)) >= 2 and equal(x[-1], y[-2]), x, y)
    return (*broadcast(x[:-2], y[:-2]), x[-2], y[-1])


def _matmul_axis(node: "Node", position: int, axis: int) -> int | None:
    is_summed = axis == len(node.inputs[position].shape) - 1 - position
    return None if is_summed else from_the_right(node, position, axis)


_layer("matmul", "input other", shape=_matmul, axis=_matmul_axis)


def _attention(claimed: AnyShape, *inputs: AnyShape, **_: Any) -> AnyShape:
    q, k, v, *masks = inputs
    check_fit(min(map(len, (q, k, v))) >= 2 and alike((q[-1], v[-2]), (k[-1], k[-2])), q, k, v)
    scores = (*broadcast(q[:-2], k[:-2], v[:-2]), q[-2], k[-2])
    check_fit(alike(scores, broadcast(scores, *masks)), scores, *masks)
    return (*scores[:-1], v[-1])


def _attention_axis(node: "Node", position: int, axis: int) -> int | None:
    """Queries are independent too, unless a causal mask depends on their positions."""
    rows = len(node.inputs[position].shape) - 2
    is_query = axis == rows and position not in (1, 2) and not node.attrs["causal"]
    return from_the_right(node, position, axis) if axis < rows or is_query else None


_attention_layer = functools.partial(
    _layer,
    inputs="query key value mask:mask? second_mask:mask?",
    shape=_attention,
    axis=_attention_axis,
    traits="layer accumulator attention",
)
_SCORING = {"scale": free(REAL), "causal": FLAG, "fill": REAL, "masked_rows_zero": FLAG}
_attention_layer(
    "attention",
    attrs=_SCORING,
    meaning="softmax(masked(scale * query @ key.T)) @ value. The masks apply in order: a float one "
    "is added, and where a boolean one is False the score becomes `fill`. A row of nothing but "
    "-inf gives 0 with `masked_rows_zero`, and else NaN.",
)
_attention_layer(
    "capped_attention",
    attrs=_SCORING | {"cap": REAL},
    meaning="As `attention`, with the scores cap * tanh(scale * query @ key.T).",
    since=2,
)


def _per_axis(x: AnyShape, *amounts: AnyShape) -> list[tuple[Any, ...]]:
    """For each spatial axis: its size, and its entry in each of `amounts`."""
    check(3 <= len(x) <= 5, "{} is not a batch of images", x)
    check({*map(len, amounts)} == {len(x) - 2}, "its window does not fit the axes of {}", x)
    return list(zip(x[2:], *amounts, strict=True))


def _conv(
    claimed: AnyShape, x: AnyShape, weight: AnyShape, *bias: AnyShape, groups: int, **attrs: Any
) -> AnyShape:
    axes = _per_axis(x, weight[2:], *(attrs[k] for k in ("stride", "dilation", "before", "after")))
    fits = groups > 0 and alike((x[1], weight[0] % groups), (weight[1] * groups, 0))
    check_fit(fits and alike(weight[:1], *bias) and all(weight[2:]), x, weight, *bias)
    return (x[0], weight[0], *((n + a + b - d * (k - 1) - 1) // s + 1 for n, k, s, d, a, b in axes))


def _conv_transpose(
    claimed: AnyShape, x: AnyShape, weight: AnyShape, *bias: AnyShape, groups: int, **attrs: Any
) -> AnyShape:
    names = ("stride", "dilation", "padding", "output_padding")
    axes = _per_axis(x, weight[2:], *(attrs[name] for name in names))
    fits = groups > 0 and alike((x[1], weight[0] % groups), (weight[0], 0))
    check_fit(fits and alike((weight[1] * groups,), *bias) and all(weight[2:]), x, weight, *bias)
    sizes = ((n - 1) * s + d * (k - 1) - 2 * p + extra + 1 for n, k, s, d, p, extra in axes)
    return (x[0], weight[1] * groups, *sizes)


_STEPS, _AMOUNTS = wholes(1), wholes(0)
_convolution = functools.partial(
    _layer, inputs="input weight bias?", axis=all_but(lambda node: range(1, len(node.shape)))
)
_SPACING = {"dilation": _STEPS, "groups": WHOLE}
_convolution(
    "conv",
    attrs={"stride": _STEPS, "before": _AMOUNTS, "after": _AMOUNTS} | _SPACING,
    shape=_conv,
)
_convolution(
    "conv_transpose",
    attrs={"stride": _STEPS, "padding": _AMOUNTS, "output_padding": _AMOUNTS} | _SPACING,
    shape=_conv_transpose,
)


def pooled_size(size: Any, span: int, stride: int, padding: int, ceil_mode: bool) -> Any:
    """Under `ceil_mode` a last window may hang over the padding, if it starts inside the image."""
    spare = min(padding - span + stride - 1, -1) if ceil_mode else padding - span
    return (size + padding + spare) // stride + 1


def _pool(claimed: AnyShape, x: AnyShape, kernel: Any, ceil_mode: bool, **attrs: Any) -> AnyShape:
    dilation = attrs.get("dilation", (1,) * len(kernel))
    axes = _per_axis(x, kernel, dilation, attrs["stride"], attrs["padding"])
    return (*x[:2], *(pooled_size(n, d * (k - 1) + 1, s, p, ceil_mode) for n, k, d, s, p in axes))


def _adaptive_pool(claimed: AnyShape, x: AnyShape, rank: int) -> AnyShape:
    check_fit(len(_per_axis(x, claimed[2:])) == rank, x)
    return (*x[:2], *claimed[2:])


_pooling = functools.partial(define, axis=all_but(lambda node: range(2, len(node.shape))))
_WINDOW = {"kernel": _STEPS, "stride": _STEPS, "padding": _AMOUNTS}
_pooling(
    "max_pool",
    attrs=_WINDOW | {"dilation": _STEPS, "ceil_mode": FLAG},
    shape=_pool,
    traits="pool mover",
)
_pooling(
    "avg_pool",
    attrs=_WINDOW | {"ceil_mode": FLAG, "count_padding": FLAG},
    shape=_pool,
    traits="pool",
)
_pooling("adaptive_max_pool", attrs={"rank": WHOLE}, shape=_adaptive_pool, traits="pool mover")
_pooling("adaptive_avg_pool", attrs={"rank": WHOLE}, shape=_adaptive_pool, traits="pool")
