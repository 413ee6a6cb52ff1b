"""FUSION_VERIFY: checking each fused node against its subgraph, on the values of a real call.

A second program keeps the values around every fused node. Keeping them changes how buffers are
shared and layers merged, so the outputs of the real program are checked too.

A tolerance as wide as the roundings of 16 bits or int8 would hide an error of several per cent.
So there each node is checked, fused or not, and torch makes the same roundings as it does. The
outputs get a wider tolerance, since one rounding that goes the other way changes later ones too.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from fusion_backend.calling.shapes import TensorSpec
from fusion_backend.calling.sharing import repeated
from fusion_backend.calling.tensors import is_torch, to_array
from fusion_backend.checking.special_values import Unrounded
from fusion_backend.checking.tolerance import Reference
from fusion_backend.config import SKIPS
from fusion_backend.errors import FusionError
from fusion_backend.fallback.arrays import to_tensor, torch_dtype
from fusion_backend.graph import Graph, Node, dtypes
from fusion_backend.graph.graph import every_node
from fusion_backend.graph.inline import unfused, with_bodies
from fusion_backend.ops import OPS, QUANTIZERS
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.program import Program, as_numbers
from fusion_backend.runtime.rewrites import open_fused_nodes
from fusion_backend.runtime.rewrites.precision import write_out_roundings
from fusion_backend.runtime.shared_program import SharedProgram


class Verifier:
    """Runs as `program` does, and raises where that differs from the unfused graph in torch."""

    def __init__(
        self,
        graph: Graph,
        program: Program | SharedProgram,
        theirs: Context,
        specs: Sequence[TensorSpec],
    ) -> None:
        # It has a context of its own, so that the report shows none of this.
        self._context = context = Context(theirs.options, theirs.check_shapes)
        self._graph, self._program, self._specs = graph, program, specs
        plain = unfused(graph)
        self._precision = _precision(plain)
        is_low = self._precision != torch.float64
        checked = (x for x in graph.nodes if x.subgraph or (is_low and _computes(x)))
        parts = {node: _alone(node, graph) for node in checked}
        self._checks = {
            node: _Check(part, context)
            for node, part in parts.items()
            if _is_repeatable(part) and all(map(_is_plain, node.inputs))
        }
        around = (x for node in self._checks for x in (*parts[node].inputs, *parts[node].outputs))
        self._kept = list(dict.fromkeys(around))
        watched = Graph(graph.inputs, [*self._kept, *graph.outputs])
        self._watched = Program(watched, context, native=True)
        self._whole = Program(plain, context, native=False) if _is_repeatable(graph) else None

    def run(self, tensors: Sequence[Any], sizes: dict[str, int], as_torch: bool) -> list[Any]:
        inputs, found_sizes = repeated(self._specs, [*map(_tensor, tensors)], sizes), dict(sizes)
        found = self._watched.run(inputs, found_sizes, True)
        values = dict(zip(self._kept, found, strict=False))
        for node, check in self._checks.items():
            given = [values[x] for x in check.graph.inputs]
            answers = [values[x] for x in check.graph.outputs]
            difference = check.difference(given, found_sizes, answers)
            if difference and any(x.dtype in dtypes.BYTES for x in node.inputs):
                # A NaN passes between int8 nodes, though the bytes that were kept cannot show it.
                alone = Program(check.graph, self._context, native=True)
                answers = alone.run(given, dict(found_sizes), True)
                difference = check.difference(given, found_sizes, answers)
            if difference := difference or check.difference_of_bodies(given, found_sizes):
                raise FusionError(_error_message(node, difference[1]))

        if (whole := self._whole) is None:  # a random draw, or an op's effect, must happen once
            outputs = found[len(self._kept) :]
            outputs = [to_array(x) if is_torch(x) and not as_torch else x for x in outputs]
            return as_numbers(outputs, self._graph.outputs)
        outputs = self._program.run(tensors, dict(sizes), as_torch)
        places = [index for index, node in enumerate(self._graph.outputs) if _is_plain(node)]

        def compute() -> list[Any]:
            expected = whole.run(inputs, dict(sizes), True)
            return [expected[index] for index in places]

        answers = [_tensor(outputs[index]) for index in places]
        reference = Reference(compute, self._precision)
        if self._program.skips_padding:
            may_zero = [index in self._program.may_zero for index in places]
            answers = list(map(_with_padding, answers, reference.values, may_zero))
        if difference := reference.difference(answers):
            raise FusionError(
                "FUSION_VERIFY: each fused node agrees with its subgraph, but the model's output "
                f"{self._graph.outputs[places[difference[0]]].name} {difference[1]}. "
                f"FUSION_DISABLE_PATTERNS={','.join(SKIPS)} turns off the skipping of work, and "
                "FUSION_SUBGRAPH_BACKEND=NONE runs the model in torch"
            )
        return outputs


class _Check:
    """The graph of one node in torch, as the reference for what it gives natively."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph = graph
        plain = unfused(graph)
        self._unfused = self._reference = Program(plain, context, native=False)
        self._rounds = _precision(plain) != torch.float64
        self._bodies: Program | None = None
        if _low_floats(_values(plain)):
            # Where a fused node rounds to 16 bits is said by its body, and not by its subgraph.
            opened = open_fused_nodes(graph, safe=context.options.safe_accumulation)
            rounded = write_out_roundings(opened, with_kernels=())
            self._reference = Program(unfused(rounded), context, native=False)
            bodies = with_bodies(graph)
            self._bodies = Program(bodies, context, native=False)
            self._precision = _precision_of_folding(bodies, plain)

    def difference(
        self, inputs: Sequence[Any], sizes: dict[str, int], answers: Sequence[Any]
    ) -> tuple[int, str] | None:
        def compute() -> list[Any]:
            return self._reference.run(inputs, dict(sizes), True)

        return Reference(compute, same_roundings=self._rounds).difference(answers)

    def difference_of_bodies(
        self, inputs: Sequence[Any], sizes: dict[str, int]
    ) -> tuple[int, str] | None:
        """Compare 16-bit bodies with their subgraphs, with the roundings left out of both."""
        if self._bodies is None:
            return None

        def unrounded(program: Program) -> list[Any]:
            with Unrounded():
                return program.run(inputs, dict(sizes), True)

        reference = Reference(lambda: unrounded(self._unfused), self._precision)
        return reference.difference(unrounded(self._bodies))


def _computes(node: Node) -> bool:
    """Whether it is an op of the table that makes new numbers in each call."""
    reads_data = not all(x.is_constant for x in node.inputs)
    return node.op in OPS and node.op != "getitem" and node.kind != "view" and reads_data


def _alone(node: Node, graph: Graph) -> Graph:
    """A graph of that node, and of those that hold its results."""
    results = graph.readers(node) if node.dtype == dtypes.TUPLE else [node]
    inputs = (x for x in dict.fromkeys(node.inputs) if not x.is_constant)
    return Graph(inputs, filter(_is_plain, results))


def _values(graph: Graph) -> Iterator[Node]:
    return (x for node in graph.nodes for x in (node, *node.inputs))


def _precision(graph: Graph) -> torch.dtype:
    """The coarsest dtype that it rounds to, or float64 if none is below float32."""
    if any(node.op in QUANTIZERS for node in graph.nodes):
        return torch.int8
    return torch_dtype(min(_low_floats(_values(graph)), default="float64"))


def _low_floats(nodes: Iterable[Node]) -> set[str]:
    return {node.dtype for node in nodes} & dtypes.LOW_FLOATS


def _precision_of_folding(bodies: Graph, plain: Graph) -> torch.dtype:
    """A weight that is stored in 16 bits was rounded after an op was folded into it."""
    stored = _low_floats(x for x in _values(bodies) if x.is_constant)
    is_folded = stored and plain.op_counts() - bodies.op_counts()
    return torch_dtype(min(stored)) if is_folded else torch.float64


def _is_repeatable(graph: Graph) -> bool:
    return not any(node.attrs.get("impure") for node in every_node(graph))


def _is_plain(node: Node) -> bool:
    return node.dtype in dtypes.PLAIN


def _tensor(value: Any) -> Any:
    return value if is_torch(value) else to_tensor(value)


def _error_message(node: Node, difference: str) -> str:
    where = f" ({node.module_path})" if node.module_path else ""
    if node._fusion is None:
        return f"FUSION_VERIFY: {node.name}{where} differs from torch: it {difference}"
    return (
        f"FUSION_VERIFY: {node.name}{where} differs from its subgraph: it {difference}. "
        f"FUSION_DISABLE_PATTERNS={node._fusion.pattern} turns its pattern off, and "
        f"{','.join(SKIPS)} the skipping of work"
    )


def _with_padding(answer: Any, expected: Any, may_zero: bool) -> Any:
    """The answer, with what skipped positions would have given it: a NaN, or their own rows."""
    if answer.shape != expected.shape or answer.dtype != expected.dtype:
        return answer
    is_skipped = expected.isnan()
    if may_zero and answer.dim() > 1:
        is_zero = answer == 0
        is_skipped |= is_zero.all(-1, keepdim=True) if answer.dim() > 2 else is_zero
    return expected.where(is_skipped, answer)
