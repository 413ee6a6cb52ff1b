"""Giving each node the types that its rule asks for, with a cast wherever a value has another.

A node's types follow from its rule and its inputs' types alone, so the order of visiting cannot
matter. Only what was float32 is ever converted.
"""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from fusion_backend.amp.policy import Policy, Rule
from fusion_backend.graph import Graph, Node, dtypes
from fusion_backend.graph.build import apply, placeholder
from fusion_backend.graph.graph import every_node, with_replaced
from fusion_backend.graph.weights import computed, without_sources
from fusion_backend.ops import ATTENTIONS, LAYERS, MOVERS

_FULL = "float32"
_FIRST_MASK = 3  # among attention's inputs
_NUMBERS_IN_RESULT = {"full": ["value"], "pad": ["value"], "clamp": ["min", "max"]}


class Conversion:
    def __init__(
        self, dtype: str, policy: Policy, exempt: Collection[str], stored: Collection[Node] = ()
    ) -> None:
        """`exempt` names nodes that keep their types. Constants in `stored` become `dtype`."""
        self._low, self._policy, self._exempt = dtype, policy, exempt
        self._stored = {x: without_sources(computed(np.asarray, x, dtype=dtype)) for x in stored}
        self._casts: dict[tuple[Node, str], Node] = {}
        self._is_huge: dict[Node, bool] = {}
        self._forced: Collection[Node] = ()  # low, because the fused node around them must be
        self.wanted: dict[Node, set[str]] = {}  # the types in which each value is read

    def run(
        self, graph: Graph, inputs: Sequence[Node], result_types: Sequence[str] | None
    ) -> Graph:
        """`graph` on top of `inputs`. Its outputs get `result_types`, or stay as they come out."""

        def convert(node: Node, sources: tuple[Node, ...]) -> Node:
            if node.op == "getitem" and (inner := sources[0].subgraph):
                part = inner.outputs[node.attrs["index"]]
                new = node.replace(inputs=sources, dtype=part.dtype)
                self._is_huge[new] = self._huge(part)
                return new
            return self._fused(node, sources) if node.subgraph else self._plain(node, sources)

        outputs = graph.replay(inputs, convert)
        if result_types is not None:
            outputs = [self._as(x, dtype) for x, dtype in zip(outputs, result_types, strict=True)]
        return Graph(inputs, outputs)

    def _as(self, value: Node, dtype: str) -> Node:
        self.wanted.setdefault(value, set()).add(dtype)
        if value.dtype == dtype:
            return value
        if value in self._stored:
            return self._stored[value]
        if value.op == "permute" and not value.name:  # a body's own: the cast can then leave it
            return value.replace(inputs=(self._as(value.inputs[0], dtype),), dtype=dtype)
        if (value, dtype) not in self._casts:
            self._casts[value, dtype] = apply("amp_cast", value, dtype=dtype)
        return self._casts[value, dtype]

    def _original(self, node: Node, sources: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(self._as(x, old.dtype) for x, old in zip(sources, node.inputs, strict=True))

    def _huge(self, value: Node) -> bool:
        """Whether it may hold a finite number that the low type would turn into an infinity."""
        if value.is_constant and value.dtype == _FULL and value not in self._is_huge:
            self._is_huge[value] = self._overflows(value.value)
        return self._is_huge.get(value, False)

    def _overflows(self, numbers: object) -> bool:
        magnitudes = np.abs(np.asarray(numbers, np.float32))
        return bool(
            magnitudes.max(initial=0, where=magnitudes < np.inf) > dtypes.largest(self._low)
        )

    def _plain(self, node: Node, sources: tuple[Node, ...]) -> Node:
        # In arithmetic a number keeps its full precision, and so does an attention mask.
        count = _FIRST_MASK if node.op in ATTENTIONS else len(sources)
        places = [i for i, x in enumerate(node.inputs[:count]) if x.dtype == _FULL]
        numbers = [node.attrs[name] for name in _NUMBERS_IN_RESULT.get(node.op, ())]
        is_huge = any(self._huge(sources[i]) for i in places) or any(
            isinstance(number, int | float) and self._overflows(number) for number in numbers
        )
        if node.kind == "elementwise":
            places = [i for i in places if not _is_number(sources[i])]
        dtype = _FULL if is_huge else self._choose(node, [sources[i] for i in places])
        inputs = tuple(
            self._as(x, dtype if i in places else old.dtype)
            for i, (x, old) in enumerate(zip(sources, node.inputs, strict=True))
        )
        is_retyped = node.dtype == _FULL and node.op not in ("cast", "amp_cast")
        new = node.replace(inputs=inputs, dtype=dtype if is_retyped else node.dtype)
        passes_on = node.kind in ("elementwise", "source") or node.op in MOVERS
        self._is_huge[new] = is_huge and passes_on
        return new

    def _choose(self, node: Node, operands: Sequence[Node]) -> str:
        rule = Rule.LOW if node in self._forced else self._policy.rule(node)
        if not operands or "." in node.op or node.name in self._exempt or rule is Rule.ORIGINAL:
            return _FULL
        if rule is Rule.WIDEST:
            return _FULL if any(x.dtype == _FULL for x in operands) else self._low
        data = (x.dtype for x in operands if not x.is_constant)
        return self._low if rule is Rule.LOW else next(data, _FULL)

    def _fused(self, node: Node, sources: tuple[Node, ...]) -> Node:
        fusion = node._fusion
        assert fusion is not None
        if self._keeps_its_types(node):
            new = node.replace(inputs=self._original(node, sources))
            self._mark_huge_results(new)
            return new

        forced = self._forced
        if self._policy.rule(node) is Rule.LOW:
            inner = [*fusion.body.nodes, *fusion.subgraph.nodes]
            self._forced = {x for x in inner if x.op in LAYERS} or set(inner)
        # A first try shows which inputs are read through a cast alone. Those casts go outside.
        trial = self.run(fusion.body, self._stand_ins(fusion.body, sources), None)
        types = [
            {(reader if reader.op == "amp_cast" else x).dtype for reader in trial.readers(x)}
            for x in trial.inputs
        ]
        inputs = tuple(
            self._as(x, next(iter(read)) if len(read) == 1 else x.dtype)
            for x, read in zip(sources, types, strict=True)
        )
        body = self.run(fusion.body, self._stand_ins(fusion.body, inputs), None)
        results = [x.dtype for x in body.outputs]
        subgraph = self.run(fusion.subgraph, self._stand_ins(fusion.subgraph, inputs), results)
        self._forced = forced

        fusion = dataclasses.replace(fusion, body=body, subgraph=subgraph)
        dtype = node.dtype if node.dtype == dtypes.TUPLE else results[0]
        new = node.replace(inputs=inputs, dtype=dtype, _fusion=fusion)
        self._is_huge[new] = self._huge(body.outputs[0])
        return new

    def _stand_ins(self, graph: Graph, sources: Sequence[Node]) -> list[Node]:
        found = []
        for old, source in zip(graph.inputs, sources, strict=True):
            found.append(placeholder(old.name, source.dtype, old.shape))
            self._is_huge[found[-1]] = self._huge(source)
        return found

    def _keeps_its_types(self, node: Node) -> bool:
        """Whether a fused node stays unconverted, as it does if any op in it must.

        By default that is judged on its body: the softmax of an attention that was written out is
        no more an op of its own than that of `scaled_dot_product_attention`.
        """
        fusion, policy = node._fusion, self._policy
        assert fusion is not None
        replaced = with_replaced(node)
        if fusion.kernel or any(x.name in self._exempt for x in replaced):
            return True
        judged = [*every_node(fusion.body, bodies=False), *filter(policy.was_asked, replaced)]
        return any(policy.rule(x) is Rule.ORIGINAL for x in judged)

    def _mark_huge_results(self, node: Node) -> None:
        """Track huge values through an unconverted node. A layer in it ends them."""
        assert node.subgraph is not None
        inner = list(every_node(node.subgraph, bodies=False))
        reads = [*node.inputs, *(x for part in inner for x in part.inputs if x.is_constant)]
        is_huge = any(map(self._huge, reads))
        self._is_huge[node] = is_huge and node.subgraph.outputs[0].kind != "other"
        self._is_huge.update({x: is_huge and x.kind != "other" for x in node.subgraph.outputs})
        for source in reads:
            self.wanted.setdefault(source, set()).add(source.dtype)


def _is_number(value: Node) -> bool:
    return value.shape == () and (value.is_constant or value.op == "full")
