"""A graph: the nodes that lie between some inputs and some outputs."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, Self

from fusion_backend._util.locks import cached_property
from fusion_backend.graph.listing import listing
from fusion_backend.graph.node import Node, reads_if_used


class Graph:
    """Immutable. A node that no output needs is not part of it."""

    def __init__(self, inputs: Iterable[Node], outputs: Iterable[Node]) -> None:
        self._inputs, self._outputs = tuple(inputs), tuple(outputs)
        seen, pending, nodes = set(self._inputs), list(self._outputs), []
        while pending:
            node = pending.pop()
            if node in seen or node.is_constant:
                continue
            if node.op == "input":
                raise ValueError(f"the graph reads {node.name!r}, which is not one of its inputs")
            seen.add(node)
            nodes.append(node)
            pending += node.inputs
        self._nodes = tuple(sorted(nodes, key=attrgetter("_serial")))

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[Node, ...]:
        return self._outputs

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The compute nodes, each after its inputs."""
        return self._nodes

    def op_counts(self) -> Counter[str]:
        return Counter(node.op for node in self._nodes)

    def readers(self, node: Node) -> Sequence[Node]:
        """The nodes that read `node`, in order, each once."""
        return self._readers.get(node, ())

    def is_output(self, node: Node) -> bool:
        return node in self._output_set

    def is_private(self, node: Node) -> bool:
        """Whether the value has one reader and is not an output, and so may be fused away."""
        return len(self.readers(node)) == 1 and not self.is_output(node)

    def stays_inside(self, node: Node, members: set[Node]) -> bool:
        """Whether nothing but `members` needs the value."""
        return not self.is_output(node) and members.issuperset(self.readers(node))

    def trim(self, nodes: Sequence[Node], results: Container[Node]) -> list[Node]:
        """Of `nodes`, which are in order: the `results`, and those needed for nothing else."""
        kept: set[Node] = set()
        for node in reversed(nodes):
            if node in results or self.stays_inside(node, kept):
                kept.add(node)
        return [node for node in nodes if node in kept]

    def rewrite(self, rule: Callable[[Node, tuple[Node, ...]], Node | None]) -> "Graph":
        """A graph with `rule(node, its new inputs)` for each node. None keeps the node."""
        return Graph(self._inputs, self.replay(self._inputs, reads_if_used(rule)))

    def replay(
        self, inputs: Sequence[Node], rule: Callable[[Node, tuple[Node, ...]], Node | None]
    ) -> list[Node]:
        """Like `rewrite`, on top of other inputs. Returns the new outputs."""
        new = dict(zip(self._inputs, inputs, strict=True))
        for node in self._nodes:
            sources = tuple([new.get(source, source) for source in node.inputs])
            new[node] = rule(node, sources) or node.replace(inputs=sources)
        return [new.get(node, node) for node in self._outputs]

    def __str__(self) -> str:
        return listing(self._inputs, self._nodes, self._outputs)

    def __getstate__(self) -> tuple[Any, ...]:
        # With the nodes first and in order, pickle never recurses along a long chain.
        return self._nodes, self._inputs, self._outputs

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._nodes, self._inputs, self._outputs = state

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @cached_property
    def _readers(self) -> dict[Node, tuple[Node, ...]]:
        readers: dict[Node, list[Node]] = {}
        for node in self._nodes:
            for source in dict.fromkeys(node.inputs):
                readers.setdefault(source, []).append(node)
        return {node: tuple(found) for node, found in readers.items()}

    @cached_property
    def _output_set(self) -> frozenset[Node]:
        return frozenset(self._outputs)


def every_node(graph: Graph, *, bodies: bool = True) -> Iterator[Node]:
    """The graph's nodes, and those in fused nodes' subgraphs and, by default, their bodies."""
    for node in graph.nodes:
        yield node
        for inner in inner_graphs(node):
            if bodies or inner is node.subgraph:
                yield from every_node(inner, bodies=bodies)


def with_replaced(node: Node) -> list[Node]:
    """The node, and all the nodes that were fused into it."""
    return [node, *(every_node(node.subgraph, bodies=False) if node.subgraph else ())]


def parts_of(node: Node) -> tuple[Node, ...]:
    """What a node computes: the nodes of its body, or itself."""
    if node._fusion is None:
        return (node,)
    return tuple(part for inner in node._fusion.body.nodes for part in parts_of(inner))


def inner_graphs(node: Node) -> Collection[Graph]:
    return dict.fromkeys((node._fusion.subgraph, node._fusion.body)) if node._fusion else ()
