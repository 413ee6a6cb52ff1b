"""Computing only the rows that are read.

A classifier reads one token of its last layer. Taking that token commutes with each op that treats
positions alone, and with attention on the side of its queries. So the pick moves up the graph until
it meets a value that is also read in full, as the keys and the values are.
"""

import functools

from fusion_backend.graph import Graph, Node, Shape, dims
from fusion_backend.graph.build import apply, constant, reshape
from fusion_backend.graph.token_axes import (
    TokenAxes,
    axes_of_inputs,
    behind_layers,
    broadcast_along,
    found_late,
    resized,
    whole_axes,
)
from fusion_backend.ops import ATTENTIONS, LAYERS
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.rewrites.picks import Pick, numbers, pick_of
from fusion_backend.runtime.rewrites.rebuilding import Rebuilder

_Want = tuple[Pick, TokenAxes]
_MAX_DEPTH = 16  # of a mask's expression, which is computed again for the picked queries


def skip_unread_rows(graph: Graph, context: Context) -> Graph:
    wants, late = dict[Node, _Want](), behind_layers(graph)
    unready = found_late(graph, late)
    for node in reversed(graph.nodes):
        if node in late and not graph.is_output(node):
            first, *others = {_wanted_of(node, x, wants) for x in graph.readers(node)} or {None}
            is_ready = first and first[0].index not in unready
            if first and is_ready and not others and _axes_of_inputs(node, first[1]):
                wants[node] = first

    # Ahead of the first layer there is nothing to save.
    kept: dict[Node, _Want] = {}
    for node, want in reversed(wants.items()):
        if node.op in LAYERS or not kept.keys().isdisjoint(node.inputs):
            kept[node] = want
    if not (layers := [node for node in kept if node.op in LAYERS]):
        return graph
    where = layers[0].module_path or layers[0].name
    context.note(f"unread_rows: {len(layers)} layers, from {where}, compute only the rows read")
    return _Picking(graph, kept).run()


def _wanted_of(value: Node, reader: Node, wants: dict[Node, _Want]) -> _Want | None:
    """The part of `value` that `reader` needs. None is all of it."""
    if reader in wants:
        pick, axes = wants[reader]
        own = zip(reader.inputs, _axes_of_inputs(reader, axes) or (), strict=True)
        first, *others = {found for x, found in own if x is value}
        return (pick, first) if len(first) == len(axes) and not others else None
    if value in reader.inputs[1:] or not (found := pick_of(reader)):
        return None
    if reader.op == "index" and reader.attrs["axes"][-1] > 1 and reader.attrs["axes"][1:]:
        return None  # it moves the positions to the front, which a reshape would not
    count, length = found[0].count, found[1][-1].size
    is_few = isinstance(count, int) and count > 0 and dims.at_most(2 * count, length)
    return found if is_few else None


def _axes_of_inputs(node: Node, axes: TokenAxes) -> list[TokenAxes] | None:
    if node.op not in ATTENTIONS:
        found = axes_of_inputs(node, axes)
        return found if found and any(len(x) == len(axes) for x in found) else None
    queries = len(node.shape) - 2
    fits = axes in (whole_axes(node.shape, queries), whole_axes(node.shape, 0, queries))
    if not fits or not queries or node.inputs[0].shape[:-1] != node.shape[:-1]:
        return None
    # A causal mask becomes one more input, for which there must be room and the right fill.
    is_sdpa = node.attrs["masked_rows_zero"] and node.attrs["fill"] == -float("inf")
    if node.attrs["causal"] and (node.inputs[4:] or not is_sdpa):
        return None
    return [axes, *[()] * len(node.inputs[1:])]


class _Picking(Rebuilder):
    def __init__(self, graph: Graph, wants: dict[Node, _Want]) -> None:
        super().__init__(graph, "unread_rows")
        self._wants = wants
        self._picked = functools.cache(self._compute_picked)

    def inputs_of(self, node: Node) -> list[Node]:
        if node not in self._wants:
            return super().inputs_of(node)
        (pick, axes), inputs = self._wants[node], []
        for position, (x, own) in enumerate(
            zip(node.inputs, _axes_of_inputs(node, axes) or (), strict=True)
        ):
            if node.op in ATTENTIONS and position > 2:
                inputs.append(self._picked_mask(x, pick, axes, node.shape[:-1], _MAX_DEPTH))
            elif x in self._wants or not own:
                inputs.append(self.new(x))
            elif len(own) == len(axes):
                inputs.append(self._picked(x, pick, own, None))
            else:
                inputs.append(self._picked(x, pick, axes, node.shape))
        return inputs

    def rebuilt(self, node: Node, inputs: list[Node]) -> Node:
        if node not in self._wants:
            is_pick = node.inputs and node.inputs[0] in self._wants
            return reshape(inputs[0], node.shape) if is_pick else super().rebuilt(node, inputs)
        (pick, axes), attrs = self._wants[node], dict(node.attrs)
        if node.op in ATTENTIONS and attrs["causal"]:
            length, keys = node.shape[-2], numbers(node.inputs[1].shape[-2])
            queries = broadcast_along(reshape(numbers(length), (length, 1)), node.shape, axes)
            is_seen = apply("ge", self._of(pick, queries, axes), keys)
            hiding = constant(0, node.dtype), constant(-float("inf"), node.dtype)
            inputs, attrs["causal"] = [*inputs, apply("where", is_seen, *hiding)], False
        shape = resized(node.shape, axes, pick.sizes(axes))
        return node.replace(inputs=tuple(inputs), attrs=attrs, shape=shape)

    def _of(self, pick: Pick, x: Node, axes: TokenAxes) -> Node:
        return pick.of(x, axes, pick.index and self.new(pick.index))

    def _compute_picked(self, x: Node, pick: Pick, axes: TokenAxes, shape: Shape | None) -> Node:
        value = self.new(x) if shape is None else broadcast_along(self.new(x), shape, axes)
        return self._of(pick, value, axes)

    def _picked_mask(
        self, mask: Node, pick: Pick, axes: TokenAxes, leading: Shape, depth: int
    ) -> Node:
        """Computed for those queries alone, so that no other reader has to build it whole."""
        if (1, 1, *mask.shape)[-2] == 1:
            return self.new(mask)
        if mask.op == "expand":
            return self._picked_mask(mask.inputs[0], pick, axes, leading, depth)
        if depth > 1 and mask.kind == "elementwise" and mask.shape[-1] != 1:
            parts = (self._picked_mask(x, pick, axes, leading, depth // 2) for x in mask.inputs)
            return apply(mask.op, *parts, dtype=mask.dtype, **mask.attrs)
        return self._picked(mask, pick, axes, (*leading, mask.shape[-1]))
