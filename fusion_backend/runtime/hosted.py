"""Stages that run a node from Python: in torch, or through a pattern's own kernel."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from fusion_backend import fallback
from fusion_backend.calling.tensors import to_array
from fusion_backend.errors import FusionError, IdOutOfRangeError
from fusion_backend.graph import Array, Node, dims, dtypes
from fusion_backend.report import Kernel, TimedStep

# A caller may set a function that raises where sizes which depend on data would take too much
# memory. It gets the sizes that are known so far, and the bytes that an op is about to allocate.
size_check = ContextVar[Callable[[Mapping[str, int], int], None] | None]("size_check", default=None)


class Hosted(ABC):
    kernel: str

    def __init__(self, node: Node) -> None:
        self.node = node
        self.inputs = tuple(source for source in node.inputs if not source.is_constant)
        self.outputs = (node,)
        self._seconds = 0.0

    def run(
        self,
        values: Sequence[Any],
        sizes: dict[str, int],
        as_torch: bool,
        timings: list[TimedStep] | None = None,
    ) -> list[Any]:
        start = time.perf_counter()
        result = self._compute(values, sizes, as_torch)
        self._seconds = seconds = time.perf_counter() - start
        if timings is not None:
            timings.append(TimedStep(self.node.name, self.node.module_path, self.kernel, seconds))
        return [result]

    def kernels(self) -> Sequence[Kernel]:
        node, library = self.node, self.kernel.partition(":")[0]
        return [Kernel(node.name, node.module_path, self.kernel, "", library, self._seconds)]

    @abstractmethod
    def _compute(self, values: Sequence[Any], sizes: dict[str, int], as_torch: bool) -> Any: ...


class InTorch(Hosted):
    def __init__(self, node: Node, safe_accumulation: bool) -> None:
        super().__init__(node)
        self.kernel, self._is_safe = f"torch:{node.op}", safe_accumulation
        self._size_names = dims.names_in(node.shape)
        self._constants = [
            fallback.to_tensor(x.value, x.dtype) if x.is_constant else None for x in node.inputs
        ]

    def _compute(self, values: Sequence[Any], sizes: dict[str, int], as_torch: bool) -> Any:
        given = iter(values)
        inputs = [next(given) if constant is None else constant for constant in self._constants]
        check = None if self._size_names <= sizes.keys() else size_check.get()
        try:
            if check:
                check(sizes, fallback.foresee_bytes(self.node, inputs, sizes))
            result = fallback.evaluate(self.node, inputs, sizes, self._is_safe)
            if check:
                check(sizes, 0)
            return result
        except (IndexError, RuntimeError) as error:
            is_lookup = "embedding" in self.node.op or self.node.op in ("index", "gather")
            if not (is_lookup and re.search("index|indices|idx", f"{type(error)} {error}".lower())):
                raise
            raise IdOutOfRangeError(
                f"in {self.node.module_path or self.node.name}: {error}"
            ) from error


class Part(Hosted):
    """One result of a Python kernel that has several."""

    kernel = "python"

    def _compute(self, values: Sequence[Any], sizes: dict[str, int], as_torch: bool) -> Any:
        return values[0][self.node.attrs["index"]]

    def kernels(self) -> Sequence[Kernel]:
        return ()


class PythonKernel(Hosted):
    kernel = "python"

    def _compute(self, values: Sequence[Any], sizes: dict[str, int], as_torch: bool) -> Any:
        fusion = self.node._fusion
        assert fusion is not None and fusion.kernel is not None  # noqa: PT018
        expected = fusion.subgraph.outputs
        returned = fusion.kernel(*map(_read_only, values, (x.dtype for x in self.inputs)))
        parts = returned if isinstance(returned, tuple) else (returned,)
        if len(parts) != len(expected):
            raise FusionError(
                f"the kernel of {self.node.name} gave {len(parts)} results, not {len(expected)}"
            )
        results: list[Any] = [
            self._checked(x, node, sizes) for x, node in zip(parts, expected, strict=True)
        ]
        if as_torch:
            results = [
                fallback.to_tensor(x, node.dtype) for x, node in zip(results, expected, strict=True)
            ]
        return results if self.node.dtype == dtypes.TUPLE else results[0]

    def _checked(self, result: Any, node: Node, sizes: dict[str, int]) -> Array:
        array, shape = _read_only(result, node.dtype), dims.evaluate(node.shape, sizes)
        if array.dtype != dtypes.numbers(node.dtype) or array.shape != shape:
            raise FusionError(
                f"the kernel of {self.node.name} gave {array.dtype}{list(array.shape)} for "
                f"{node.name}, which is {node.dtype}{list(shape)}"
            )
        return array


def _read_only(value: Any, dtype: str) -> Array:
    """Native code and torch hand bfloat16 over as raw words, and a kernel needs numbers."""
    array = np.asarray(to_array(value))
    is_raw = dtype == "bfloat16" and array.dtype == dtypes.storage(dtype)
    array = array.view(dtypes.numbers(dtype) if is_raw else array.dtype)
    array.flags.writeable = False
    return array
