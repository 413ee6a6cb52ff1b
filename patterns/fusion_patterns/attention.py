"""Attention, as one node: softmax(masked(scale * Q Kt)) V.

The scale may be a product or a quotient, of the scores or of either operand. A mask may be added,
or fill the scores through `where`. K is taken as the transpose of whatever the product's second
operand is, so no assumption is made about how the model permuted it.
"""

import math

from fusion_backend.plugin import FusedOp, Graph, Node, apply, permute, require
from fusion_patterns.matching import Match, Rooted, either_order, is_private, scalar, with_scalar

_MAX_STEPS = 6  # between the product and the softmax

_Step = tuple[str, Node, float]  # "add", "keep" or "hide", the mask, and the fill


class Attention(Rooted):
    name = "attention"
    op = "sg_onednn_attention"

    def match(self, root: Node, graph: Graph) -> Match | None:
        if root.op == "attention":
            return Match(root.inputs, root)
        if root.op != "matmul" or (weights := root.input("input")).op != "softmax":
            return None
        if (found := _scores(weights.input("input"), _MAX_STEPS)) is None:
            return None
        product, scale, steps = found
        require(weights.attrs["axis"] == len(weights.shape) - 1, "the softmax is not over the keys")
        require(weights.shape[-2:] == product.shape[-2:], "a mask is larger than the scores")
        require(len(steps) <= 2, "it has more than two masks")
        fills = {fill for kind, _, fill in steps if kind != "add"} or {-math.inf}
        require(len(fills) == 1, "its masks fill with different values")

        operands = []
        for operand in product.inputs:
            if is_private(graph, operand) and (scaled := with_scalar(operand, "mul")):
                operand, scale = scaled[0], scale * scaled[1]
            operands.append(operand)
        query, keys = operands
        rank = len(keys.shape)
        result = apply(
            "attention",
            query,
            permute(keys, [*range(rank - 2), rank - 1, rank - 2]),
            root.input("other"),
            *(apply("not", mask) if kind == "hide" else mask for kind, mask, _ in steps),
            shape=root.shape,
            scale=scale,
            causal=False,
            fill=fills.pop(),
            masked_rows_zero=False,
        )
        return Match((query, keys, root.input("other"), *(mask for _, mask, _ in steps)), result)

    def create_node(self, subgraph: Graph) -> FusedOp:
        """`masks` says which of the fused node's inputs are masks."""
        body = super().create_node(subgraph).body
        assert body is not None
        core = body.outputs[-1]
        masks = {x.inputs[0] if x.op == "not" else x for x in core.inputs[3:]}
        attrs = {name: core.attrs[name] for name in ("scale", "causal")}
        attrs["masks"] = tuple(index for index, x in enumerate(body.inputs) if x in masks)
        return FusedOp(self.op, attrs, body=body)


def _scores(node: Node, steps_left: int) -> tuple[Node, float, list[_Step]] | None:
    """The product that `node` comes from, its scale, and the masks in the order they apply."""
    if node.op == "matmul":
        return node, 1.0, []
    if not steps_left:
        return None
    if (scaled := with_scalar(node, "mul")) and (found := _scores(scaled[0], steps_left - 1)):
        product, scale, steps = found
        require(not steps, "the scores are scaled after they are masked")
        return product, scale * scaled[1], steps

    ways: list[tuple[Node, _Step]] = [(x, ("add", y, 0.0)) for x, y in either_order(node, "add")]
    if node.op == "where":
        condition, if_true, if_false = node.inputs
        for kind, scores, other in (("keep", if_true, if_false), ("hide", if_false, if_true)):
            if (fill := scalar(other)) is not None:
                ways.append((scores, (kind, condition, fill)))
    for scores, step in ways:
        if found := _scores(scores, steps_left - 1):
            return found[0], found[1], [*found[2], step]
    return None
