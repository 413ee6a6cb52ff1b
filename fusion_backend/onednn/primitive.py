"""Primitive descriptors and primitives."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import byref, c_char_p
from typing import Any

import numpy as np

from fusion_backend.native import _core
from fusion_backend.onednn.api import (
    IN_ORDER_STREAM,
    Api,
    Arg,
    ExecutionArgument,
    Handle,
    Query,
    Status,
)
from fusion_backend.onednn.memory import Layout


@contextmanager
def openmp_threads(count: int) -> Iterator[None]:
    """oneDNN has no argument for its thread count: it asks OpenMP, and relies on the answer."""
    before, was_dynamic = _core.max_threads(), _core.dynamic_teams()
    _core.set_max_threads(count)
    _core.set_dynamic_teams(False)
    try:
        yield
    finally:
        _core.set_max_threads(before)
        _core.set_dynamic_teams(was_dynamic)


class Implementation:
    """One way in which oneDNN can compute an operation. Cheap: it holds no generated code."""

    def __init__(self, api: Api, engine: Handle, handle: Handle, threads: int) -> None:
        self._api = api
        self._engine = engine
        self._handle = handle
        self.threads = threads
        name = c_char_p()
        api.check("primitive_desc_query", handle, Query.IMPLEMENTATION_NAME, 0, byref(name))
        self.name = (name.value or b"").decode()

    @property
    def is_reference(self) -> bool:
        """Whether this is one of oneDNN's plain loops, which are hundreds of times slower."""
        return "ref" in self.name

    @property
    def generates_post_ops(self) -> bool:
        """Those built on a plain GEMM may apply post-ops in a scalar loop, which loses NaN."""
        return not self.is_reference and "gemm" not in self.name.split(":")

    def layout(self, arg: int) -> Layout:
        """The layout that an argument must have; of no bytes if it is not taken."""
        borrowed = self._api.call(
            "primitive_desc_query_md", self._handle, Query.ARGUMENT_LAYOUT, arg
        )
        return Layout(self._api, self._api.create("memory_desc", "memory_desc_clone", borrowed))

    def create(self) -> "Primitive":
        _core.require_headroom()
        with openmp_threads(self.threads):
            handle = self._api.create("primitive", "primitive_create", self._handle)
        return Primitive(self._api, self._engine, handle, self)


def walk(api: Api, engine: Handle, cursor: Handle, threads: int) -> Iterator[Implementation]:
    """The implementations from the one that `cursor` describes onwards."""
    status: int = Status.SUCCESS
    while status == Status.SUCCESS:
        yield Implementation(
            api, engine, api.create("primitive_desc", "primitive_desc_clone", cursor), threads
        )
        with openmp_threads(threads):
            status = api.call("primitive_desc_next_impl", cursor)


class Primitive:
    """An implementation with its code generated."""

    def __init__(
        self, api: Api, engine: Handle, handle: Handle, implementation: Implementation
    ) -> None:
        self._api = api
        self._engine = engine
        self.handle = handle
        self.implementation = implementation
        self.layout = functools.cache(implementation.layout)  # kept alive for the steps that run it

    def execute(self, arrays: Mapping[int, np.ndarray[Any, Any]]) -> None:
        """Run once, from Python. Each array is a contiguous buffer in its argument's layout."""
        api, implementation = self._api, self.implementation
        scratchpad = _core.allocate(implementation.layout(Arg.SCRATCHPAD).nbytes)
        buffers = {**arrays, Arg.SCRATCHPAD: scratchpad} if scratchpad.size else arrays
        memories = {arg: self._memory(arg, array) for arg, array in buffers.items()}
        arguments = (ExecutionArgument * len(memories))(
            *(ExecutionArgument(arg, memory.address) for arg, memory in memories.items())
        )
        with openmp_threads(implementation.threads):
            stream = api.create("stream", "stream_create", self._engine, IN_ORDER_STREAM)
            api.check("primitive_execute", self.handle, stream, len(arguments), arguments)
            api.check("stream_wait", stream)

    def _memory(self, arg: int, array: np.ndarray[Any, Any]) -> Handle:
        layout = self.implementation.layout(arg)
        if not array.flags.c_contiguous or array.nbytes < layout.nbytes:
            raise ValueError(f"argument {arg} needs {layout.nbytes} contiguous bytes")
        return self._api.create(
            "memory", "memory_create", layout.handle, self._engine, array.ctypes.data
        )
