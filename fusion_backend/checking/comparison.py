"""Comparing two forms of one model, node by node."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any, cast

from fusion_backend import config, native
from fusion_backend._util.text import columns
from fusion_backend.calling.definition import Definition
from fusion_backend.calling.tensors import is_torch
from fusion_backend.checking.closeness import relative_error
from fusion_backend.errors import FusionError
from fusion_backend.graph import Graph, Node, dtypes
from fusion_backend.graph.build import apply, placeholder
from fusion_backend.graph.inline import inline, unfused
from fusion_backend.ops import QUANTIZERS
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.notes import explain
from fusion_backend.runtime.program import Program


@dataclass(frozen=True)
class NodeError:
    """Each error is the norm of the difference from the reference, over the reference's norm."""

    node: str
    module_path: str
    dtype: str
    added: float  # when the node is given the reference's inputs
    so_far: float  # when the candidate runs as it is


@dataclass(frozen=True)
class Comparison:
    nodes: list[NodeError]

    @property
    def worst(self) -> NodeError:
        """The node that adds the largest error: the first to exclude."""
        return max(self.nodes, key=lambda row: row.added)

    def __iter__(self) -> Iterator[NodeError]:
        return iter(self.nodes)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        rows = [(x.node, x.module_path, x.dtype, f"{x.added:.1e}", f"{x.so_far:.1e}") for x in self]
        table = columns([("node", "module", "dtype", "added", "so far"), *rows], "<<<>>")
        where = f" ({self.worst.module_path})" if self.worst.module_path else ""
        return f"{table}\nThe largest error is added by {self.worst.node}{where}."


def compare_sides(theirs: "Side", ours: "Side") -> Comparison:
    """Values are paired by the names that capture gave them."""
    expected = {
        _identity(node): value
        for node, value in theirs.values(unfused(theirs.graph)).items()
        if node.op != "amp_cast"
    }
    actual = ours.values(ours.graph)
    paired = {
        node: expected[_identity(node)]
        for node, value in actual.items()
        if _identity(node) in expected and expected[_identity(node)].shape == value.shape
        if node.dtype not in dtypes.BYTES or expected[_identity(node)].dtype == value.dtype
    }
    listed = [
        x
        for x in ours.graph.nodes
        if x in paired and x.dtype in dtypes.FLOATS and x.op != "amp_cast"
    ]
    if not listed:
        raise FusionError("the two sides have no float value in common: are they one model?")

    # A rounding counts for the node that reads it, so it is computed anew from what is given.
    unrounded = {node: value for node, value in actual.items() if not _is_rounding(node)}
    alone = ours.values_given(listed, unrounded | paired)
    return Comparison(
        [
            NodeError(
                (origin := node.inputs[0] if node.op == "getitem" else node).name,
                origin.module_path,
                node.dtype,
                relative_error(value, paired[node]),
                relative_error(actual[node], paired[node]),
            )
            for node, value in zip(listed, alone, strict=True)
        ]
    )


class Side:
    """One form of a model, and the tensors of the call on which it is compared."""

    def __init__(
        self, symbol: Definition, tensors: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        from fusion_backend.fallback.arrays import to_tensor

        interface, self._is_native = symbol._interface, symbol._is_native
        self.graph = inline(symbol._graph, _with_folded_quantize, rename=False)
        self._sizes, self._check_shapes = interface.limits.check(tensors), symbol._shape_check()
        held = zip(interface.state, self.graph.inputs[len(tensors) :], strict=True)
        state = [to_tensor(array, node.dtype) for array, node in held]
        self._inputs = [*(x if is_torch(x) else to_tensor(x) for x in tensors), *state]
        options = {**options, "safe_accumulation": symbol._safe_accumulation}
        # Folding a table would compute a layer without the value that it is to be given.
        self._options = config.resolve({**options, "fold_budget_mb": 0, "tune": False})

    def values(self, graph: Graph) -> dict[Node, Any]:
        nodes = [x for x in (*graph.inputs, *graph.nodes) if x.dtype in dtypes.PLAIN]
        return dict(zip(nodes, self._run(Graph(graph.inputs, nodes), self._inputs), strict=True))

    def values_given(self, nodes: Sequence[Node], given: Mapping[Node, Any]) -> list[Any]:
        """Each node's value, computed from the `given` values of its inputs."""
        stand_ins: dict[Node, Node] = {}
        given = {**dict(zip(self.graph.inputs, self._inputs, strict=True)), **given}

        def fed(node: Node) -> Node:
            return node.replace(inputs=tuple(map(source, node.inputs)))

        def source(node: Node) -> Node:
            if node.is_constant:
                return node
            if node.op == "amp_cast" or node not in given:
                return fed(node)
            if node not in stand_ins:
                dtype = dtypes.name_of(given[node].dtype)
                stand_ins[node] = placeholder(node.name, dtype, node.shape)
            value = stand_ins[node]
            return (
                value if value.dtype == node.dtype else apply("amp_cast", value, dtype=node.dtype)
            )

        outputs = [fed(node) for node in nodes]
        return self._run(Graph(stand_ins.values(), outputs), [given[x] for x in stand_ins])

    def _run(self, graph: Graph, tensors: Sequence[Any]) -> list[Any]:
        program = Program(graph, Context(self._options, self._check_shapes), native=self._is_native)
        try:
            with same_random_numbers():
                return program.run(tensors, self._sizes, as_torch=True)
        except native.IdError as error:
            raise explain(error) from None


def _identity(node: Node) -> tuple[str, str]:
    """The name and module path of the captured node whose value `node` has."""
    while True:
        if node.op == "getitem" and (inner := node.inputs[0].subgraph):
            node = inner.outputs[node.attrs["index"]]
        elif node.subgraph:
            node = node.subgraph.outputs[0]
        elif node.op == "amp_cast":
            node = node.inputs[0]
        else:
            return node.name, node.module_path


def _is_rounding(node: Node) -> bool:
    return node.op == "amp_cast" or node.op in QUANTIZERS or node.dtype in dtypes.BYTES


def _with_folded_quantize(node: Node) -> Graph | None:
    """The reference has no int8 values, so open a node that gives them to see its floats."""
    is_folded = node.subgraph and any(x.op == "quantize" for x in node.subgraph.outputs)
    return node.subgraph if is_folded else None


def same_random_numbers() -> AbstractContextManager[None]:
    """Every such block draws the same numbers, and the caller's later ones do not change."""
    import torch

    return cast(AbstractContextManager[None], torch.random.fork_rng(devices=[]))
