"""FUSION_VERIFY: checking each fused node against its subgraph, on the values of a real call.

A second program keeps the values around every fused node. Keeping them changes how buffers are
shared and layers merged, so the outputs of the real program are checked too.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fusion_backend.calling.tensors import is_torch
from fusion_backend.errors import FusionError
from fusion_backend.frontend.arrays import to_array, to_tensor
from fusion_backend.frontend.tolerance import Reference
from fusion_backend.graph import Graph, Node, dtypes
from fusion_backend.graph.graph import every_node
from fusion_backend.graph.inline import inline
from fusion_backend.graph.ops import INT8_OPS
from fusion_backend.runtime.machine import Machine
from fusion_backend.runtime.program import Program, as_numbers

# Of the largest value: what rounding a layer's input to int8, row by row, may move its result by.
_ROUNDED_ROWS = 0.03


class Verifier:
    """Runs as `program` does, and raises where that differs from the unfused graph in torch."""

    def __init__(self, graph: Graph, program: Program, theirs: Machine) -> None:
        # One of its own, so that the report shows none of this.
        self._machine = machine = Machine(theirs.options, theirs.check_shapes)
        self._graph, self._program = graph, program
        self._checks = {
            node: _Check(node.subgraph, Graph(node.inputs, [node]), machine)
            for node in graph.nodes
            if node.subgraph and _is_repeatable(node.subgraph) and all(map(_is_plain, node.inputs))
        }
        around = (x for node in self._checks for x in (*node.inputs, *self._results(node).values()))
        self._kept = [x for x in dict.fromkeys(around) if not x.is_constant]
        watched = Graph(graph.inputs, [*self._kept, *graph.outputs])
        self._watched = Program(watched, machine, native=True)
        self._whole = _Check(graph, graph, machine) if _is_repeatable(graph) else None

    def run(self, tensors: Sequence[Any], sizes: dict[str, int], as_torch: bool) -> list[Any]:
        inputs, found_sizes = list(map(_tensor, tensors)), dict(sizes)
        found = self._watched.run(inputs, found_sizes, True)
        values = dict(zip(self._kept, found, strict=False))
        for node, check in self._checks.items():
            given = [to_tensor(x.value) if x.is_constant else values[x] for x in node.inputs]
            answers = {index: values[x] for index, x in self._results(node).items()}
            difference = check.difference(given, found_sizes, answers)
            if difference and any(x.dtype in ("uint8", "int8") for x in node.inputs):
                # A NaN passes between int8 nodes, though the bytes that were kept cannot show it.
                answers = self._run_alone(node, given, found_sizes)
                difference = check.difference(given, found_sizes, answers)
            if difference:
                raise FusionError(_blame(node, difference[1]))

        if self._whole is None:  # a random draw, or an op's effect, must happen once
            outputs = found[len(self._kept) :]
            outputs = [to_array(x) if is_torch(x) and not as_torch else x for x in outputs]
            return as_numbers(outputs, self._graph.outputs)
        outputs = self._program.run(tensors, dict(sizes), as_torch)
        pairs = enumerate(zip(outputs, self._graph.outputs, strict=True))
        answers = {index: _tensor(x) for index, (x, node) in pairs if _is_plain(node)}
        if difference := self._whole.difference(inputs, sizes, answers):
            raise FusionError(
                "FUSION_VERIFY: each fused node agrees with its subgraph, but the model's output "
                f"{self._graph.outputs[difference[0]].name} {difference[1]}. "
                "FUSION_SUBGRAPH_BACKEND=NONE runs the model in torch"
            )
        return outputs

    def _run_alone(self, node: Node, given: list[Any], sizes: dict[str, int]) -> dict[int, Any]:
        values = {
            x: value for x, value in zip(node.inputs, given, strict=True) if not x.is_constant
        }
        results = self._results(node)
        program = Program(Graph(values, results.values()), self._machine, native=True)
        return dict(zip(results, program.run([*values.values()], dict(sizes), True), strict=True))

    def _results(self, node: Node) -> dict[int, Node]:
        """The nodes that hold its values, by their places among the subgraph's outputs."""
        if node.dtype != dtypes.TUPLE:
            return {0: node} if _is_plain(node) else {}
        return {x.attrs["index"]: x for x in self._graph.readers(node) if _is_plain(x)}


class _Check:
    """`graph` in torch, as the reference for `fused`, which computes the same."""

    def __init__(self, graph: Graph, fused: Graph, machine: Machine) -> None:
        unfused = inline(graph, lambda node: node.subgraph, rename=False)
        self._program = Program(unfused, machine, native=False)
        inside = list(every_node(fused))
        ops, types = {x.op for x in inside}, {x.dtype for y in inside for x in (y, *y.inputs)}
        self._is_int8, self._rounds_rows = not ops.isdisjoint(INT8_OPS), "round_rows" in ops
        self._precision = torch.float16 if "float16" in types else torch.float64
        if "bfloat16" in types or (self._is_int8 and len(fused.nodes) > 1):
            self._precision = torch.bfloat16  # whose step is about that of int8

    def difference(
        self, inputs: Sequence[Any], sizes: dict[str, int], answers: dict[int, Any]
    ) -> tuple[int, str] | None:
        if self._is_int8 and not all(x.isfinite().all() for x in inputs):
            return None  # no int8 step stands for a NaN or an infinity

        def compute() -> list[Any]:
            outputs = self._program.run(inputs, dict(sizes), True)
            return [outputs[index] for index in answers]

        found = Reference(compute, self._precision, self._slack).difference([*answers.values()])
        return found and (list(answers)[found[0]], found[1])

    def _slack(self, value: torch.Tensor) -> float:
        if not (self._is_int8 and value.numel()):
            return 0
        step = 1 if value.dtype in (torch.uint8, torch.int8) else 0
        largest = float(value.double().nan_to_num(0, 0, 0).abs().max())
        return step + self._rounds_rows * _ROUNDED_ROWS * largest


def _is_repeatable(graph: Graph) -> bool:
    return not any(node.attrs.get("impure") for node in every_node(graph))


def _is_plain(node: Node) -> bool:
    return node.dtype in dtypes.PLAIN


def _tensor(value: Any) -> Any:
    return value if is_torch(value) else to_tensor(value)


def _blame(node: Node, difference: str) -> str:
    assert node._fusion is not None
    where = f" ({node.module_path})" if node.module_path else ""
    return (
        f"FUSION_VERIFY: {node.name}{where} differs from its subgraph: it {difference}. "
        f"FUSION_DISABLE_PATTERNS={node._fusion.pattern} turns its pattern off"
    )
