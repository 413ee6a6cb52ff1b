"""concat(concat(a, b), c) = concat(a, b, c), on one axis. A stack is a concat on a new axis.

At run time the producers write straight into the result, where their kernels can.
"""

from fusion_backend.plugin import (
    FusedOp,
    Graph,
    Node,
    SubgraphProperty,
    SubgraphSelector,
    require,
    require_private,
)


class Concat(SubgraphProperty):
    name = "concat"
    op = "sg_onednn_concat"

    def create_selector(self) -> SubgraphSelector:
        return _ConcatSelector()

    def create_node(self, subgraph: Graph) -> FusedOp:
        def flatten(node: Node, inputs: tuple[Node, ...]) -> Node:
            parts = (part for x in inputs for part in (x.inputs if x.op == "concat" else (x,)))
            return node.replace(inputs=tuple(parts))

        body = subgraph.rewrite(flatten)
        (root,) = body.outputs
        return FusedOp(self.op, {**root.attrs, "stack": root.op == "stack"}, body=body)


class _ConcatSelector(SubgraphSelector):
    def select(self, node: Node) -> bool:
        return node.op in ("concat", "stack")

    def select_input(self, node: Node, producer: Node) -> bool:
        return self._nests(producer, node)

    def select_output(self, node: Node, consumer: Node) -> bool:
        return self._nests(node, consumer)

    def _nests(self, inner: Node, outer: Node) -> bool:
        if not inner.op == outer.op == "concat":
            return False
        require(inner.attrs == outer.attrs, "the two concats are on different axes")
        require_private(self.graph, inner)
        return True
