"""Weighted sums along a padded axis: masked mean pooling, and multi-value columns.

    sum(rows * weights[..., None], axis=-2) = weights[..., None, :] @ rows

so the product of the rows' size is never stored. Where the rows are looked up, nor are they.
"""

import functools

from fusion_backend.plugin import Graph, Match, Node, Rooted, apply, either_order, require, reshape
from fusion_patterns.algebra import without_expand

_MAX_PARTS = 16  # so that the sum is one pass


def _weighted_sum(node: Node) -> tuple[Node, Node] | None:
    """The rows [..., L, W], and their weights [..., L, 1] or [..., 1, L]."""
    if node.op == "matmul":
        weights, rows = node.inputs
        if weights.shape == (*rows.shape[:-2], 1, rows.shape[-2]):
            return rows, weights
    elif node.op == "sum" and node.attrs["axes"] == (len(node.inputs[0].shape) - 2,):
        for rows, other in either_order(node.input("input"), "mul"):
            weights = without_expand(other)
            is_whole = rows.shape == node.input("input").shape and rows.shape[-1] != 1
            if is_whole and weights.shape == (*rows.shape[:-1], 1):
                return rows, weights
    return None


class PaddedEmbeddingBag(Rooted):
    name = "padded_embedding_bag"

    def match(self, root: Node, graph: Graph) -> Match | None:
        if not (found := _weighted_sum(root)) or found[0].op != "embedding":
            return None
        rows, weights = found
        shape = (*rows.shape[:-2], rows.shape[-1])
        bags = apply(
            "embedding_bag",
            *rows.inputs,
            reshape(weights, rows.shape[:-1]),
            shape=shape,
            mode="sum",
            skip=None,
        )
        return Match((*rows.inputs, weights), reshape(bags, root.shape))


class MaskedPooling(Rooted):
    """The sum alone: its count is taken from the same mask, and the division is a small pass."""

    name = "masked_pooling"

    def match(self, root: Node, graph: Graph) -> Match | None:
        if root.op != "sum" or not (found := _weighted_sum(root)):
            return None
        rows, weights = found
        *batch, length, width = rows.shape
        product = apply(
            "matmul", reshape(weights, (*batch, 1, length)), rows, shape=(*batch, 1, width)
        )
        return Match(found, reshape(product, root.shape))


class WeightedStack(Rooted):
    """stack(parts, -1) @ weights[..., None], as a mixture of experts has it, with no stack."""

    name = "weighted_stack"

    def match(self, root: Node, graph: Graph) -> Match | None:
        if root.op != "matmul" or root.shape[-1] != 1 or root.inputs[0].op != "stack":
            return None
        stack, weights = root.inputs
        *batch, rows, count = stack.shape
        if stack.attrs["axis"] != len(batch) + 1 or weights.shape != (*batch, count, 1):
            return None
        require(len(stack.inputs) <= _MAX_PARTS, f"it has more than {_MAX_PARTS} parts")
        terms = [
            apply("mul", part, apply("select", weights, axis=len(batch), index=index))
            for index, part in enumerate(stack.inputs)
        ]
        total = functools.reduce(functools.partial(apply, "add"), terms)
        return Match((*stack.inputs, weights), reshape(total, (*batch, rows, 1)))
