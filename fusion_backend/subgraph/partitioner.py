"""Growing a property's matches, and putting a fused node in place of each."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusion_backend._util.decline import Decline, require
from fusion_backend.errors import FusionError
from fusion_backend.graph import Fusion, Graph, Node, Shape, dtypes
from fusion_backend.graph.build import apply, placeholder
from fusion_backend.graph.graph import every_node
from fusion_backend.graph.node import noting_reads
from fusion_backend.graph.weights import constants_of
from fusion_backend.ops import OPS
from fusion_backend.ops.entry import alike
from fusion_backend.report import Declined
from fusion_backend.subgraph.api import FusedOp, SubgraphProperty, SubgraphSelector
from fusion_backend.subgraph.order import Contraction


@dataclass(frozen=True)
class _Match:
    seed: Node
    inputs: tuple[Node, ...]  # each once, in the order of their first use
    outputs: tuple[Node, ...]  # every value that is read outside
    subgraph: Graph
    fused: FusedOp
    assumed: tuple[Node, ...]


def partition(graph: Graph, pattern: SubgraphProperty) -> tuple[Graph, list[Declined]]:
    """Fuse each match of `pattern`. Seeds are tried in graph order, and a node fuses once."""
    partitioner = _Partitioner(graph, pattern)
    with noting_reads() as reads:
        for seed in graph.nodes:
            reads.clear()
            partitioner.try_seed(seed, reads)
    return partitioner.rewrite(), partitioner.declined()


class _Partitioner:
    def __init__(self, graph: Graph, pattern: SubgraphProperty) -> None:
        self._graph, self._pattern = graph, pattern
        self._free = set(graph.nodes)
        self._matches: dict[Node, _Match] = {}
        self._reasons: dict[Node, str] = {}
        self._contraction: Contraction | None = None  # most patterns never need it

    def try_seed(self, seed: Node, read_constants: Sequence[Node]) -> None:
        """`read_constants` gets those whose values the pattern looks at."""
        if seed not in self._free:
            return
        selector = self._pattern.create_selector()
        reasons: dict[Node, str] = {}
        selector.graph, selector._reasons = self._graph, reasons
        barred: set[Node] = set()
        try:
            while selector.select(seed):
                self._contraction = contraction = self._contraction or Contraction(self._graph)
                grown = contraction.sort(self._grow(selector, seed, barred))
                kept = set(selector.filter(grown))
                require(kept, "the selector's filter kept no node")
                if not kept.issubset(grown):
                    raise FusionError(f"the filter of {self._pattern.name!r} added a node")
                if contraction.fits(kept):
                    self._accept(seed, contraction.sort(kept), read_constants)
                    contraction.merge()
                    reasons = {node: why for node, why in reasons.items() if node not in kept}
                    break
                exits, entries = contraction.detours(kept)
                # The seed keeps its side of the detour: its start if it leads there, else its end.
                is_ahead = seed not in entries and self._leads_to(seed, exits, kept)
                for node in (entries if is_ahead else exits) - {seed} or entries - {seed}:
                    barred.add(node)
                    reasons[node] = f"fusing it with {seed.name} would make a cycle"
                selector.reset()
        except Decline as reason:
            reasons[seed] = str(reason)
        self._reasons |= reasons

    def _leads_to(self, seed: Node, targets: set[Node], members: set[Node]) -> bool:
        outside = {source for node in members for source in node.inputs} - members
        return seed in Graph(outside, targets).nodes

    def _grow(self, selector: SubgraphSelector, seed: Node, barred: set[Node]) -> set[Node]:
        members, pending = {seed}, deque([seed])

        def offer(select: Callable[[Node, Node], bool], node: Node, other: Node) -> None:
            if other in members or other not in self._free or other in barred:
                return
            try:
                if select(node, other):
                    members.add(other)
                    pending.append(other)
            except Decline as reason:
                selector.decline(other, str(reason))

        while pending:
            node = pending.popleft()
            for producer in dict.fromkeys(node.inputs):
                offer(selector.select_input, node, producer)
            for consumer in self._graph.readers(node):
                offer(selector.select_output, node, consumer)
        return members

    def _accept(self, seed: Node, nodes: Sequence[Node], read_constants: Sequence[Node]) -> None:
        inside = set(nodes)
        reads = dict.fromkeys(source for node in nodes for source in node.inputs)
        inputs = tuple(node for node in reads if node not in inside and not node.is_constant)
        outputs = tuple(node for node in nodes if not self._graph.stays_inside(node, inside))
        for node in (*inputs, *outputs):
            require(node.dtype != dtypes.TUPLE, f"it would part {node.name} from its results")

        stand_ins = [placeholder(node.name, node.dtype, node.shape) for node in inputs]
        subgraph = Graph(stand_ins, Graph(inputs, outputs).replay(stand_ins, lambda *_: None))
        fused = self._pattern.create_node(subgraph)
        self._check(fused, subgraph)
        assumed = constants_of(subgraph) if fused.kernel else read_constants
        first = seed if seed in inside else nodes[0]
        match = _Match(first, inputs, outputs, subgraph, fused, tuple(assumed))
        self._free -= inside
        self._matches.update(dict.fromkeys(nodes, match))

    def _check(self, fused: FusedOp, subgraph: Graph) -> None:
        def types(graph: Graph) -> list[tuple[str, Shape]]:
            return [(node.dtype, node.shape) for node in (*graph.inputs, *graph.outputs)]

        where = f"create_node of {self._pattern.name!r}"
        if not isinstance(fused, FusedOp):
            raise FusionError(f"{where} returned {fused!r}, not a FusedOp")
        if fused.op in OPS or fused.op in ("input", "constant"):
            raise FusionError(
                f"{where} named its op {fused.op!r}, as a plain op is. Try 'sg_{fused.op}'"
            )
        if fused.body is None or (given := types(fused.body)) == (wanted := types(subgraph)):
            return
        # Export may know more of a size than a shape rule does, as that a guard has made it 1.
        pairs = zip(given, wanted, strict=False)
        may_agree = all(a == b and alike(x, y) for (a, x), (b, y) in pairs)
        require(len(given) != len(wanted) or not may_agree, "its body spells a free size otherwise")
        raise FusionError(
            f"{where} gave a body whose inputs and outputs are {given}, "
            f"for a subgraph whose are {wanted}"
        )

    def declined(self) -> list[Declined]:
        return [
            Declined(node.name, self._pattern.name, self._reasons[node])
            for node in self._graph.nodes
            if node in self._reasons
        ]

    def rewrite(self) -> Graph:
        if not self._matches or self._contraction is None:
            return self._graph
        names, new = _Names(self._graph), dict[Node, Node]()
        for first, *_ in self._contraction.schedule():
            match = self._matches.get(first)
            inputs = tuple([new.get(node, node) for node in (match or first).inputs])
            if match is None:
                new[first] = first.replace(inputs=inputs)
            else:
                new.update(zip(match.outputs, self._fuse(match, inputs, names), strict=True))
        return Graph(self._graph.inputs, [new.get(node, node) for node in self._graph.outputs])

    def _fuse(self, match: _Match, inputs: tuple[Node, ...], names: "_Names") -> list[Node]:
        """The fused node, or where it has several results a `getitem` for each."""
        spec, (result, *others) = match.fused, match.outputs
        body = spec.body or match.subgraph
        fusion = Fusion(self._pattern.name, match.subgraph, body, spec.kernel, match.assumed)
        dtype, shape = (dtypes.TUPLE, ()) if others else (result.dtype, result.shape)
        # A fused node that only takes in more, such as a cast, stays the node that users know.
        grown = [x for x in match.subgraph.nodes if x.subgraph and x.op == spec.op]
        origin = grown[0] if len(grown) == 1 else match.seed.replace(name=names.take(spec.op))
        name, path = origin.name, origin.module_path
        node = Node(spec.op, inputs, spec.attrs, dtype, shape, name, path, fusion)
        if not others:
            return [node]
        return [
            apply("getitem", node, dtype=part.dtype, shape=part.shape, index=index).replace(
                name=f"{name}[{index}]"
            )
            for index, part in enumerate(match.outputs)
        ]


class _Names:
    """Hands out `op_0`, `op_1` and so on, but none that the graph has, inside fused nodes too."""

    def __init__(self, graph: Graph) -> None:
        nodes = (*graph.inputs, *every_node(graph, bodies=False))
        inputs = (x for node in nodes if node.subgraph for x in node.subgraph.inputs)
        self._taken = {node.name for node in (*nodes, *inputs)}
        self._next: dict[str, int] = {}

    def take(self, op: str) -> str:
        index = self._next.get(op, 0)
        while f"{op}_{index}" in self._taken:
            index += 1
        self._next[op] = index + 1
        return f"{op}_{index}"
