"""A loaded oneDNN, and the operations that it can be asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion_backend.native import _core
from fusion_backend.onednn import api as c
from fusion_backend.onednn.api import Api, Arg, Handle, RefusedError, dims
from fusion_backend.onednn.memory import Layout
from fusion_backend.onednn.post_ops import PostOp, attributes
from fusion_backend.onednn.primitive import Implementation, openmp_threads, walk


@dataclass(frozen=True)
class Window:
    """How a convolution's filter moves, on each spatial axis. A dilation of 1 leaves no gap."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding_before: tuple[int, ...]
    padding_after: tuple[int, ...]


class Library:
    """Each operation yields its implementations in oneDNN's order of preference, or none."""

    def __init__(self, path: str, api: Api) -> None:
        version = api.call("version").contents
        isa = api.call("cpu_isa2str", api.call("get_effective_cpu_isa")).decode()
        self.path = path
        self.version = f"{version.major}.{version.minor}.{version.patch}"
        self.isa: str = isa.removeprefix("cpu_isa_")
        self.engine = api.create("engine", "engine_create", c.CPU_ENGINE, 0)
        self._api = api

    def strided(
        self, shape: Sequence[int], strides: Sequence[int] | None = None, dtype: str = "float32"
    ) -> Layout:
        """Row-major by default. Raises RefusedError for strides under which elements overlap."""
        steps = None if strides is None else dims(strides)
        return self._layout("memory_desc_create_with_strides", shape, dtype, steps)

    def any_layout(self, shape: Sequence[int], dtype: str = "float32") -> Layout:
        """Leaves the choice to the implementation."""
        return self._layout("memory_desc_create_with_tag", shape, dtype, c.FORMAT_ANY)

    def inner_product(
        self,
        source: Layout,
        weights: Layout,
        bias: Layout | None,
        destination: Layout,
        post_ops: Sequence[PostOp] = (),
        *,
        threads: int,
    ) -> Iterator[Implementation]:
        """[M, K] by weights [N, K], with a bias [N]."""
        arguments = (c.FORWARD_INFERENCE, *_handles(source, weights, bias, destination))
        return self._implementations("inner_product_forward", arguments, post_ops, threads)

    def matmul(
        self,
        source: Layout,
        weights: Layout,
        bias: Layout | None,
        destination: Layout,
        post_ops: Sequence[PostOp] = (),
        *,
        threads: int,
    ) -> Iterator[Implementation]:
        """[..., M, K] by weights [..., K, N], with a bias of the destination's rank."""
        arguments = _handles(source, weights, bias, destination)
        return self._implementations("matmul", arguments, post_ops, threads)

    def convolution(
        self,
        source: Layout,
        weights: Layout,
        bias: Layout | None,
        destination: Layout,
        post_ops: Sequence[PostOp] = (),
        *,
        window: Window,
        threads: int,
    ) -> Iterator[Implementation]:
        """The weights are [O, I, ...] or, with groups, [G, O/G, I/G, ...]."""
        arguments = (
            c.FORWARD_INFERENCE,
            c.DIRECT_CONVOLUTION,
            *_handles(source, weights, bias, destination),
            dims(window.strides),
            dims([dilation - 1 for dilation in window.dilations]),
            dims(window.padding_before),
            dims(window.padding_after),
        )
        return self._implementations("convolution_forward", arguments, post_ops, threads)

    def reorder(self, source: Layout, destination: Layout, threads: int) -> Implementation:
        arguments = (source.handle, self.engine, destination.handle, self.engine)
        with openmp_threads(threads):
            handle = self._describe("reorder", arguments, ())
        return Implementation(self._api, self.engine, handle, threads)

    def pack(
        self, array: np.ndarray[Any, Any], layout: Layout, threads: int
    ) -> np.ndarray[Any, np.dtype[np.uint8]]:
        """The bytes of `array` in `layout`, with zeros where that pads."""
        if array.shape != layout.shape:
            raise ValueError(f"an array of shape {array.shape} does not fit {layout}")
        # A transposed array is read where it lies.
        order = np.argsort([-stride for stride in array.strides], kind="stable")
        buffer = np.ascontiguousarray(array.transpose(order))
        strides = np.empty_like(order)
        strides[order] = np.cumprod([1, *buffer.shape[:0:-1]])[::-1]
        source = self.strided(array.shape, strides.tolist(), array.dtype.name)
        packed = _core.allocate(layout.nbytes)
        reorder = self.reorder(source, layout, threads).create()
        reorder.execute({Arg.SRC: buffer, Arg.DST: packed})
        return packed

    def _layout(self, function: str, shape: Sequence[int], dtype: str, order: object) -> Layout:
        arguments = (len(shape), dims(shape), c.DATA_TYPES[dtype], order)
        return Layout(self._api, self._api.create("memory_desc", function, *arguments))

    def _describe(
        self, operation: str, arguments: Sequence[object], post_ops: Sequence[PostOp]
    ) -> Handle:
        _core.require_headroom()
        function = f"{operation}_primitive_desc_create"
        return self._api.create(
            "primitive_desc", function, *arguments, attributes(self._api, post_ops)
        )

    def _implementations(
        self, operation: str, arguments: Sequence[object], post_ops: Sequence[PostOp], threads: int
    ) -> Iterator[Implementation]:
        try:
            with openmp_threads(threads):
                cursor = self._describe(operation, (self.engine, *arguments), post_ops)
        except RefusedError:
            return iter(())
        return walk(self._api, self.engine, cursor, threads)


def _handles(*layouts: Layout | None) -> list[Handle | None]:
    return [None if layout is None else layout.handle for layout in layouts]
