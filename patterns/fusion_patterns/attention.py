"""Attention, as one node: softmax(masked(scale * Q Kt)) V.

The scale may be a product or a quotient, of the scores or of either operand. A mask may be added,
or fill the scores through `where`. Between any two steps the model may split or merge the batch
and the heads. K is taken as the transpose of whatever the product's second operand is, so no
assumption is made about how the model permuted it. Ahead of the masks, the scores may be capped by
a tanh.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusion_backend.plugin import (
    FusedOp,
    Graph,
    Match,
    Node,
    Rooted,
    apply,
    constant,
    either_order,
    permute,
    require,
    reshape,
    scalar,
)
from fusion_patterns.algebra import with_scalar

_MAX_STEPS = 10  # between the product and the softmax
_OPS = ("attention", "capped_attention")


@dataclass(frozen=True)
class _Mask:
    source: Node  # as the model has it
    value: Node  # as the attention op takes it: to add, or True for the scores that stay
    fill: float | None
    result: Node  # the scores once it is applied

    def scaled(self, factor: float) -> "_Mask":
        if self.fill is not None:
            return replace(self, fill=self.fill * factor)
        return replace(self, value=apply("mul", self.value, constant(factor, self.value.dtype)))

    def regrouped(self, batch: Sequence[Any]) -> Node:
        """The value for scores with other batch axes."""
        own, matrix = self.result.shape[:-2], (1, 1, *self.value.shape)[-2:]
        if own == batch:
            return self.value
        return reshape(apply("expand", self.value, shape=(*own, *matrix)), (*batch, *matrix))


@dataclass(frozen=True)
class _Scores:
    product: Node
    scale: float = 1.0
    cap: float | None = None  # the factor after a tanh, if the scaled product goes through one
    factors: tuple[tuple[str, Node], ...] = ()  # tensors that multiply or divide whole rows
    masks: tuple[_Mask, ...] = ()  # in the order in which they apply
    is_reshaped: bool = False
    grows: bool = False  # whether a mask is broadcast against the scores


class Attention(Rooted):
    name = "attention"
    op = "sg_onednn_attention"

    def match(self, root: Node, graph: Graph) -> Match | None:
        if root.op in _OPS:
            return Match(root.inputs, root)
        if root.op != "matmul":
            return None
        weights, value = root.inputs
        softmax = weights.input("input") if _regroups(weights) else weights
        if softmax.op != "softmax" or not (scores := _scores(_logits(softmax), _MAX_STEPS)):
            return None
        require(softmax.attrs["axis"] == len(softmax.shape) - 1, "the softmax is not over the keys")
        require(not scores.grows, "a mask is larger than the scores")
        sources = [*(x for _, x in scores.factors), *(mask.source for mask in scores.masks)]
        scores = replace(scores, masks=_at_most_two(scores.masks))
        fills = {mask.fill for mask in scores.masks if mask.fill is not None} or {-math.inf}
        require(len(fills) == 1, "its masks fill with different values")

        (query, query_scale), (keys, key_scale) = (
            _unscaled(graph, x) for x in scores.product.inputs
        )
        operands = (query, keys, value, *sources)
        for op, factor in scores.factors:
            query = apply(op, query, factor)
        rank = len(keys.shape)
        inputs = [query, permute(keys, [*range(rank - 2), rank - 1, rank - 2]), value]
        masks, shape = [mask.value for mask in scores.masks], root.shape
        if scores.is_reshaped or softmax is not weights:
            _require_no_broadcast(scores.product)
            _require_no_broadcast(root)
            # Axes can be split by strides alone, so the finest view needs no copy.
            views = (*(mask.result for mask in scores.masks), scores.product)
            batch = max((view.shape[:-2] for view in views), key=len)
            masks = [mask.regrouped(batch) for mask in scores.masks]
            inputs = [reshape(x, (*batch, *x.shape[-2:])) for x in inputs]
            shape = (*batch, *root.shape[-2:])

        scale = scores.scale * query_scale * key_scale
        attrs = {"scale": scale, "causal": False, "fill": fills.pop(), "masked_rows_zero": False}
        op, attrs = (
            ("attention", attrs)
            if scores.cap is None
            else ("capped_attention", attrs | {"cap": scores.cap})
        )
        result = apply(op, *inputs, *masks, dtype=root.dtype, shape=shape, **attrs)
        return Match(operands, reshape(result, root.shape))

    def create_node(self, subgraph: Graph) -> FusedOp:
        """`masks` says which of the fused node's inputs are masks."""
        body = super().create_node(subgraph).body or subgraph
        core = next(node for node in body.nodes if node.op in _OPS)
        masks = Graph(body.inputs, core.inputs[3:])
        attrs = {name: core.attrs[name] for name in ("scale", "causal")}
        attrs["masks"] = tuple(
            index for index, x in enumerate(body.inputs) if masks.readers(x) or masks.is_output(x)
        )
        return FusedOp(self.op, attrs, body=body)


def _unscaled(graph: Graph, operand: Node) -> tuple[Node, float]:
    return (graph.is_private(operand) and with_scalar(operand, "mul")) or (operand, 1.0)


def _regroups(node: Node) -> bool:
    """Whether the node is a view that leaves each matrix as it is."""
    return node.op == "reshape" and node.shape[-2:] == node.input("input").shape[-2:]


def _is_broadcast(shape: Sequence[Any], whole: Sequence[Any]) -> bool:
    """Equal free sizes may be spelt differently, but only a fixed 1 broadcasts."""
    return [size == 1 for size in shape] != [size == 1 for size in whole]


def _require_no_broadcast(product: Node) -> None:
    for operand in product.inputs:
        is_whole = not _is_broadcast(operand.shape[:-2], product.shape[:-2])
        require(is_whole, "it both broadcasts and regroups its heads")


def _at_most_two(masks: Sequence[_Mask]) -> tuple[_Mask, ...]:
    """The attention op takes two masks. Of more, neighbouring addends are summed beforehand."""
    kept: list[_Mask] = []
    excess = len(masks) - 2
    for mask in masks:
        follows_addend = (
            kept and kept[-1].fill is None and kept[-1].result.shape == mask.result.shape
        )
        if excess > 0 and follows_addend and mask.fill is None:
            mask, excess = (
                replace(mask, value=apply("add", kept.pop().value, mask.value)),
                excess - 1,
            )
        kept.append(mask)
    require(len(kept) <= 2, "it has more than two masks")
    return tuple(kept)


def _logits(softmax: Node) -> Node:
    """The softmax's input, less any subtraction of each row's largest, which changes nothing."""
    node = softmax.input("input")
    if node.op != "sub":
        return node
    scores, peak = node.inputs
    of_rows = {"axes": (softmax.attrs["axis"],), "keepdim": True}
    return scores if (peak.op, peak.inputs, peak.attrs) == ("amax", (scores,), of_rows) else node


def _scores(node: Node, steps_left: int) -> _Scores | None:
    """The product that `node` comes from, and what was done to it on the way."""
    if node.op == "matmul":
        return _Scores(node)
    if not steps_left:
        return None
    if _regroups(node) and (found := _scores(node.input("input"), steps_left - 1)):
        return replace(found, is_reshaped=True)
    if (scaled := with_scalar(node, "mul")) and (found := _scores(scaled[0], steps_left - 1)):
        masks = tuple(mask.scaled(scaled[1]) for mask in found.masks)
        if found.cap is not None:
            return replace(found, cap=found.cap * scaled[1], masks=masks)
        return replace(found, scale=found.scale * scaled[1], masks=masks)
    if node.op == "tanh" and (found := _scores(node.input("input"), steps_left - 1)):
        require(not found.masks, "the scores are capped after they are masked")
        require(found.cap is None, "the scores are capped twice")
        return replace(found, cap=1.0)
    for earlier, factor in _row_factors(node):
        if found := _scores(earlier, steps_left - 1):
            require(not found.masks, "the scores are multiplied by a tensor after they are masked")
            require(found.cap is None, "the capped scores are multiplied by a tensor")
            require(not found.is_reshaped, "a view of the scores is multiplied by a tensor")
            return replace(found, factors=(*found.factors, (node.op, factor)))
    for earlier, mask in _maskings(node):
        if found := _scores(earlier, steps_left - 1):
            grows = found.grows or _is_broadcast(earlier.shape, node.shape)
            return replace(found, masks=(*found.masks, mask), grows=grows)
    return None


def _row_factors(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each way to read `node` as scores and a factor that the query could bear instead."""
    quotient = [(node.inputs[0], node.inputs[1])] if node.op == "div" else []
    for earlier, factor in (*quotient, *either_order(node, "mul")):
        if factor.shape[-1:] in ((), (1,)) and earlier.shape == node.shape:
            yield earlier, factor


def _maskings(node: Node) -> Iterator[tuple[Node, _Mask]]:
    """Each way to read `node` as scores and a mask."""
    for earlier, addend in either_order(node, "add"):
        yield earlier, _Mask(addend, addend, None, node)
    if node.op == "sub":
        earlier, penalty = node.inputs
        yield earlier, _Mask(penalty, apply("neg", penalty), None, node)
    if node.op == "where":
        condition, if_true, if_false = node.inputs
        if (fill := scalar(if_false)) is not None:
            yield if_true, _Mask(condition, condition, fill, node)
        if (fill := scalar(if_true)) is not None:
            yield if_false, _Mask(condition, apply("not", condition), fill, node)
