"""Pooling. Every kind is one kernel, which is told each window."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from fusion_backend import native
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


@lowers("max_pool avg_pool adaptive_max_pool adaptive_avg_pool")
def _pool(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    source = builder.view(node.input("input"))
    if not source.size:
        raise ShapeError("it pools an empty tensor")
    result = out = builder.destination(node, None if source.is_broadcast else source.order)
    windows = [
        list(
            _adaptive_windows(size, count)
            if node.op.startswith("adaptive")
            else _sliding_windows(size, count, axis, node.attrs)
        )
        for axis, (size, count) in enumerate(zip(source.shape[2:], out.shape[2:], strict=True))
    ]
    while len(windows) < 3:
        source, out, windows = source.unsqueeze(2), out.unsqueeze(2), [[(0, 1, 1, 1)], *windows]
    threads = builder.threads(source.size + out.size)
    step = native.pool("max" if "max" in node.op else "mean", source, windows, out, threads)
    builder.emit(step, node.op)
    builder.bind(node, result)
