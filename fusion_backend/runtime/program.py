"""A graph bound to this machine: native segments, and between them whatever runs from Python."""

import functools
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fusion_backend import fallback
from fusion_backend._util.locks import cached_property
from fusion_backend.calling.tensors import dtype_name, is_torch, to_array
from fusion_backend.graph import Graph, Node, dtypes
from fusion_backend.native import NotFiniteError
from fusion_backend.report import Kernel, TimedStep, TorchOp
from fusion_backend.runtime.batches import Batches, TooLarge
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.hosted import Hosted, InTorch, Part, PythonKernel
from fusion_backend.runtime.lowering import why_not_native
from fusion_backend.runtime.rewrites import prepare
from fusion_backend.runtime.rewrites.padding import skips_padding
from fusion_backend.runtime.segment import Segment
from fusion_backend.runtime.stages import NativeProgram, mixed_stages, with_counts
from fusion_backend.runtime.units import find_units


def list_torch_ops(graph: Graph, *, native: bool, has_onednn: bool, safe: bool) -> list[TorchOp]:
    """What would run in torch if `graph` were bound."""
    graph = prepare(graph, None, native=native, safe=safe)
    return _listed(_torch_nodes(graph, native, has_onednn))


def _torch_nodes(graph: Graph, native: bool, has_onednn: bool) -> dict[Node, str]:
    reasons = {
        node: why_not_native(node, has_onednn) if native else "the backend is NONE"
        for node in graph.nodes
        if not _has_python_kernel(node)
    }
    return {node: reason for node, reason in reasons.items() if reason}


def _listed(reasons: Mapping[Node, str]) -> list[TorchOp]:
    return [
        TorchOp(node.name, node.op, why) for node, why in reasons.items() if node.op != "getitem"
    ]


def _has_python_kernel(node: Node) -> bool:
    return (node.inputs[0] if node.op == "getitem" else node)._fusion is not None


class Program:
    """With `allows`, which says what sizes the model takes, a very large batch runs in pieces."""

    def __init__(
        self,
        graph: Graph,
        context: Context,
        *,
        native: bool,
        emulate: bool = False,
        allows: Callable[[Mapping[str, int]], bool] = lambda sizes: False,
        may_zero: Collection[int] = (),
    ) -> None:
        self._source, self._context, self._is_native, self._allows = graph, context, native, allows
        self._batches = Batches(graph, allows)
        safe = context.options.safe_accumulation
        graph = prepare(
            graph, context, native=native, safe=safe, emulate=emulate, may_zero=may_zero
        )
        self.skips_padding, self.may_zero = skips_padding(graph), may_zero
        graph, counts = with_counts(graph) if native else (graph, {})
        self._graph, whole = graph, Graph(graph.inputs, [*graph.outputs, *counts])
        in_torch = _torch_nodes(whole, native, context.library is not None)
        self.torch_ops = _listed(in_torch)

        hosted: dict[Node, Hosted] = {node: InTorch(node, safe) for node in in_torch}
        for node in graph.nodes:
            if node not in hosted and _has_python_kernel(node):
                hosted[node] = Part(node) if node.op == "getitem" else PythonKernel(node)
        units = list(find_units(whole, alone=hosted))

        # The whole program, if a call needs no Python driver.
        self.whole: NativeProgram | None = None
        self._stages: Sequence[Hosted | Segment]
        if not hosted and all(_is_plain(node) for node in (*graph.inputs, *graph.outputs)):
            self.whole = NativeProgram(graph, units, counts, context, self._batches)
            self._stages = self.whole.segments
        else:
            self._stages = [*mixed_stages(whole, units, counts, hosted, context, bool(in_torch))]
        self._last_stage = {x: index for index, s in enumerate(self._stages) for x in s.inputs}
        self._from_segments = {x for s in self._stages if isinstance(s, Segment) for x in s.outputs}

    @cached_property
    def emulation(self) -> "Program":
        """The same with int8 in float32, which can hold a NaN or an infinity, as no byte can.

        Threads that race for it all get one, for the context keeps the weights of each that runs.
        """
        return Program(
            self._source,
            self._context,
            native=self._is_native,
            emulate=True,
            allows=self._allows,
            may_zero=self.may_zero,
        )

    def warm(
        self, sizes: Mapping[str, int], wants: Callable[[Mapping[str, int]], bool] = lambda _: True
    ) -> None:
        """After any call, prepare for the sizes up to these that the caller `wants`."""
        for stage in self._stages:
            if isinstance(stage, Segment):
                stage.warm(sizes, lambda each: self._allows(each) and wants(each))

    def run(
        self,
        tensors: Sequence[Any],
        sizes: dict[str, int],
        as_torch: bool,
        timings: list[TimedStep] | None = None,
    ) -> list[Any]:
        """Run on inputs that were checked. The outputs share memory with nothing.

        Sizes that depend on data are added to `sizes`, which then hold for this run alone.
        """
        given = set(sizes)
        try:
            return as_numbers(self._run(tensors, sizes, as_torch, timings), self._graph.outputs)
        except TooLarge as call:
            pieces = call.pieces
        except NotFiniteError:
            pieces = 0
        for name in sizes.keys() - given:
            del sizes[name]
        if pieces:
            run = functools.partial(self.run, as_torch=as_torch, timings=timings)
            return self._batches.run(run, tensors, sizes, pieces)
        if timings:
            timings.clear()
        return self.emulation.run(tensors, sizes, as_torch, timings)

    def _run(
        self, tensors: Sequence[Any], sizes: dict[str, int], as_torch: bool, timings: Any
    ) -> list[Any]:
        if self.whole:
            return self.whole.run(tensors, sizes, as_torch, timings)
        if not (as_torch or self.torch_ops):
            return self._run_stages([np.asarray(x) for x in tensors], sizes, False, timings)

        tensors = [x if is_torch(x) else fallback.to_tensor(x) for x in tensors]
        with fallback.inference():
            outputs = self._run_stages(tensors, sizes, True, timings)
        return outputs if as_torch else [x if x is None else to_array(x) for x in outputs]

    def _run_stages(
        self, tensors: Sequence[Any], sizes: dict[str, int], as_torch: bool, timings: Any
    ) -> list[Any]:
        graph = self._graph
        values = {node: _converted(x, node) for node, x in zip(graph.inputs, tensors, strict=True)}
        for index, stage in enumerate(self._stages):
            results = stage.run([values[node] for node in stage.inputs], sizes, as_torch, timings)
            values.update(zip(stage.outputs, results, strict=True))
            for node in stage.inputs:
                if self._last_stage[node] == index and not graph.is_output(node):
                    values.pop(node, None)

        outputs, unclaimed = [], set(self._from_segments)
        for node in graph.outputs:
            value = _constant(node, as_torch) if node.is_constant else values[node]
            outputs.append(value if node in unclaimed else _copy(value))
            unclaimed.discard(node)
        return outputs

    def kernels(self) -> list[Kernel]:
        return [kernel for stage in self._stages for kernel in stage.kernels()]


def as_numbers(values: Sequence[Any], nodes: Sequence[Node]) -> list[Any]:
    """Native code and torch hand bfloat16 to NumPy as raw bits."""
    return [
        x.view(dtypes.numbers(node.dtype))
        if node.dtype == "bfloat16" and isinstance(x, np.ndarray)
        else x
        for x, node in zip(values, nodes, strict=True)
    ]


def _is_plain(node: Node) -> bool:
    return node.dtype in dtypes.PLAIN


def _converted(value: Any, node: Node) -> Any:
    """An input in its node's dtype, where another serves for that."""
    if dtype_name(value) == node.dtype:
        return value
    if is_torch(value):
        dtype = getattr(sys.modules["torch"], node.dtype)
        # State is kept in NumPy, which holds a float8 as raw bytes.
        return value.view(dtype) if node.dtype.startswith("float8") else value.to(dtype)
    return value.astype(dtypes.numbers(node.dtype))


def _constant(node: Node, as_torch: bool) -> Any:
    return fallback.to_tensor(node.value, node.dtype) if as_torch else node.value


def _copy(value: Any) -> Any:
    """A value that was computed for its effect alone may be no tensor, and is dropped."""
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if is_torch(value) else None
