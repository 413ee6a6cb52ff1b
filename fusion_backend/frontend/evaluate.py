"""Running nodes in torch: what each op of the table means, and the ops that only torch has."""

import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusion_backend.frontend.arrays import to_array, to_tensor, torch_dtype
from fusion_backend.graph import Array, Dim, Graph, Node, dims, dtypes
from fusion_backend.graph.accumulation import WIDE
from fusion_backend.graph.ops import LEAST_PEAK

AS_STRIDED = {f"aten.as_strided{form}.default" for form in ("", "_copy", "_scatter")}
# These read their input's memory as it lies. So may a custom operator, and a branch.
_READ_MEMORY = AS_STRIDED | {
    *("aten.view.default", "aten._unsafe_view.default", "aten.view_as.default"),
    *("aten.view.dtype", "aten.view_as_complex.default"),
}


@dataclass(frozen=True)
class Input:
    """Where one of its inputs stands in the `args` and `kwargs` of a torch op's node."""

    index: int


@dataclass(frozen=True)
class Operator:
    """An operator that is the argument of another."""

    name: str


@dataclass(frozen=True, repr=False)
class Routine:
    """A branch or a loop's body. Its values are its inputs, and then the result of each call."""

    calls: tuple[tuple[str, Any, Any], ...]  # an operator, its args and its kwargs
    result: Any

    def __call__(self, *inputs: Any) -> Any:
        values = list(inputs)
        for name, args, kwargs in self.calls:
            values.append(find_torch_op(name)(*_fill(args, values), **_fill(kwargs, values)))
        return _fill(self.result, values)

    def __repr__(self) -> str:
        return f"<{', '.join(name for name, _, _ in self.calls)}>"


def evaluate(node: Node, inputs: Sequence[Any], sizes: dict[str, int]) -> Any:
    """The value of `node`. Sizes that depend on data are added to `sizes` as they turn up."""
    attrs = dims.evaluate(node.attrs, sizes)
    if node.subgraph:
        results = run_graph(node.subgraph, inputs, sizes)
        return results if node.dtype == dtypes.TUPLE else results[0]
    if "." in node.op:
        if node.op in _READ_MEMORY or not node.op.startswith("aten."):
            inputs = list(map(_laid_out, inputs))
        function = find_torch_op(node.op)
        value = function(*_fill(attrs["args"], inputs), **_fill(attrs["kwargs"], inputs))
    elif node.op in _BY_TYPE:
        shape = dims.evaluate(node.shape, sizes)
        value = _BY_TYPE[node.op](shape, torch_dtype(node.dtype), *inputs, **attrs)
    elif attrs.pop(WIDE, False):
        inputs = [x.double() if x.dtype == torch.float32 else x for x in inputs]
        value = _OPS[node.op](*inputs, **attrs).float()
    elif _mixes_precisions(node):
        # Low precision beside a number or a mask in float32, which must not be rounded.
        wide = [x.float() if x.is_floating_point() else x for x in inputs]
        value = _OPS[node.op](*wide, **attrs).to(torch_dtype(node.dtype))
    else:
        value = _OPS[node.op](*inputs, **attrs)
    for axis, size in enumerate(node.shape):
        if isinstance(size, Dim) and size.is_name and size.text not in sizes:
            sizes[size.text] = value.shape[axis]
    return value


def _laid_out(value: Any) -> Any:
    """A tensor as a new one lies in memory. Capture drops the calls that make it so."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return value
    is_ready = value.is_contiguous() and not value.storage_offset()
    return value if is_ready else value.clone(memory_format=torch.contiguous_format)


def _mixes_precisions(node: Node) -> bool:
    types = {x.dtype for x in (node, *node.inputs)}
    return "float32" in types and not types.isdisjoint(dtypes.LOW_FLOATS) and node.op != "getitem"


def run_graph(graph: Graph, inputs: Sequence[Any], sizes: dict[str, int]) -> list[Any]:
    values = dict(zip(graph.inputs, inputs, strict=True))

    def value(node: Node) -> Any:
        return to_tensor(node.value, node.dtype) if node.is_constant else values[node]

    for node in graph.nodes:
        values[node] = evaluate(node, [value(source) for source in node.inputs], sizes)
        for source in node.inputs:
            if graph.readers(source)[-1] is node and not graph.is_output(source):
                values.pop(source, None)
    return [value(node) for node in graph.outputs]


def evaluate_constant(node: Node) -> Array | list[Array] | None:
    """For folding. What fails, or is no plain tensor, is left for the call."""
    try:
        value = evaluate(node, [to_tensor(c.value, c.dtype) for c in node.inputs], {})
        if isinstance(value, Tensor):
            return to_array(value)
        return [to_array(part) for part in value]
    except Exception:
        return None


@functools.cache
def find_torch_op(name: str) -> Any:
    """An operator such as `aten.sort.default`, or a function on numbers such as `operator.add`."""
    space, *path = name.split(".")
    is_python = space in ("operator", "math", "torch")
    root = importlib.import_module(space) if is_python else getattr(torch.ops, space)
    return functools.reduce(getattr, path, root)


def _fill(template: Any, inputs: Sequence[Any]) -> Any:
    if isinstance(template, Input):
        return inputs[template.index]
    if isinstance(template, Operator):
        return find_torch_op(template.name)
    if isinstance(template, list | tuple):
        return type(template)([_fill(item, inputs) for item in template])
    if isinstance(template, dict):
        return {key: _fill(item, inputs) for key, item in template.items()}
    return template


def _spatial(stem: str, rank: int) -> Any:
    return getattr(functional, f"{stem}{rank}d")


def _pad(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
    return functional.pad(x, amounts, value=value)


def _conv(x: Tensor, *weights: Tensor, before: Any, after: Any, **attrs: Any) -> Any:
    if before != after:
        x, before = _pad(x, before, after), 0
    return _spatial("conv", x.dim() - 2)(x, *weights, padding=before, **attrs)


def _index(x: Tensor, *indices: Tensor, axes: Sequence[int], wrap: bool) -> Tensor:
    if not wrap and any((index < 0).any() for index in indices):
        raise IndexError("an index is negative")
    by_axis = dict(zip(axes, indices, strict=True))
    return x[tuple(by_axis.get(axis, slice(None)) for axis in range(x.dim()))]


def _ragged_bag(
    weight: Tensor, ids: Tensor, offsets: Tensor, scales: Any = None, **attrs: Any
) -> Tensor:
    return functional.embedding_bag(
        ids,
        weight,
        offsets,
        mode=attrs["mode"],
        per_sample_weights=scales,
        include_last_offset=attrs["closed"],
        padding_idx=attrs["skip"],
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
) -> Tensor:
    if masked_rows_zero and len(masks) + causal <= 1:
        return functional.scaled_dot_product_attention(
            query, key, value, masks[0] if masks else None, is_causal=causal, scale=scale
        )
    scores = query @ key.mT * scale
    for mask in masks:
        scores = scores.where(mask, fill) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    weights = scores.softmax(-1)
    if masked_rows_zero:
        weights = weights.masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)
    return weights @ value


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


_BY_TYPE: Mapping[str, Callable[..., Any]] = {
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
    "adaptive_max_pool": lambda shape, dtype, x, rank: _spatial("adaptive_max_pool", rank)(
        x, shape[-rank:]
    ),
}

_AS_IN_TORCH = """relu sigmoid tanh abs neg square sqrt rsqrt reciprocal exp log log1p sin cos erf
floor ceil round isnan clamp add sub mul div pow maximum minimum floor_divide remainder
eq ne lt le gt ge where matmul"""
_AS_IN_FUNCTIONAL = "silu mish hardswish hardsigmoid gelu softplus linear"

_OPS: Mapping[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _AS_IN_TORCH.split()},
    **{name: getattr(functional, name) for name in _AS_IN_FUNCTIONAL.split()},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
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
    "pad": _pad,
    "gather": lambda x, index, axis: x.gather(axis, index),
    "index": _index,
    "embedding": lambda weight, ids: functional.embedding(ids, weight),
    "embedding_bag": _bag,
    "ragged_embedding_bag": _ragged_bag,
    "conv": _conv,
    "conv_transpose": lambda x, *rest, **attrs: _spatial("conv_transpose", x.dim() - 2)(
        x, *rest, **attrs
    ),
    "max_pool": lambda x, kernel, **attrs: _spatial("max_pool", len(kernel))(x, kernel, **attrs),
    "avg_pool": lambda x, kernel, count_padding, **attrs: _spatial("avg_pool", len(kernel))(
        x, kernel, count_include_pad=count_padding, **attrs
    ),
    "batch_norm": functional.batch_norm,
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
    "dequantize": _dequantize,
    "dequantize_rows": lambda q, scales: q * scales.reshape(-1, *[1] * (q.dim() - 1)),
    "round_rows": _round_rows,
}
