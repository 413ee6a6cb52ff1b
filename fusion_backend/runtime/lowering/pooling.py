"""Pooling. Every kind is one kernel, which is told each window."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

from fusion_backend import native
from fusion_backend._util.decline import require
from fusion_backend.graph import Node
from fusion_backend.ops import POOLS, dtypes
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.table import lowers
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import ShapeError

_Window: TypeAlias = tuple[int, int, int, int]  # first, count, step, divisor


def _adaptive_windows(size: int, count: int) -> Iterator[_Window]:
    for index in range(count):
        start, stop = index * size // count, -(-(index + 1) * size // count)
        yield start, stop - start, 1, stop - start


def _sliding_windows(
    size: int, count: int, axis: int, attrs: Mapping[str, Any]
) -> Iterator[_Window]:
    kernel, stride, padding = (attrs[name][axis] for name in ("kernel", "stride", "padding"))
    step = attrs["dilation"][axis] if "dilation" in attrs else 1
    for index in range(count):
        start = index * stride - padding
        stop = min(start + (kernel - 1) * step + 1, size + padding)
        inside = range(start % step if start < 0 else start, min(stop, size), step)
        divisor = stop - start if attrs.get("count_padding") else len(inside)
        yield inside.start if inside else 0, len(inside), step, max(divisor, 1)


def _quant_params(node: Node) -> list[native.Quantization | None]:
    """Of the source and of the result. The largest of some bytes needs none of its own."""
    found = [node.attrs.get("quant_params"), node.attrs.get("result_quant_params")]
    takes_bytes = "max" in node.op and node.dtype in dtypes.BYTES and not any(found)
    return [(1.0, 0), (1.0, 0)] if takes_bytes else found


def _check(node: Node) -> None:
    for value, params in zip((node.inputs[0], node), _quant_params(node), strict=True):
        require(params or value.dtype == "float32", f"we have no {value.dtype} kernel for it")


@lowers(POOLS, _check)
def _pool(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    source = builder.view(node.input("input"))
    if not source.size:
        raise ShapeError("it pools an empty tensor")
    result = out = builder.destination(node, None if source.is_broadcast else source.order)
    windows = [
        list(
            _adaptive_windows(size, count)
            if "adaptive" in node.op
            else _sliding_windows(size, count, axis, node.attrs)
        )
        for axis, (size, count) in enumerate(
            zip(map(int, source.shape[2:]), map(int, out.shape[2:]), strict=True)
        )
    ]
    while len(windows) < 3:
        source, out, windows = source.unsqueeze(2), out.unsqueeze(2), [[(0, 1, 1, 1)], *windows]
    threads = builder.threads(source.size + out.size)
    kind: Literal["max", "mean"] = "max" if "max" in node.op else "mean"
    source_params, out_params = _quant_params(node)
    step = native.pool(kind, source, windows, out, threads, source_params, out_params)
    builder.emit(step, "int8 " * bool(source_params) + node.op.removeprefix("int8_"))
    builder.bind(node, result)
