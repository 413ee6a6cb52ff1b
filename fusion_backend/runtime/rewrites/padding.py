"""Skipping the padded positions of a batch of texts.

This is dead-code elimination by rows. A value can be packed if each of its readers is packed too,
or needs only positions that can be told from the masks before any layer runs (`liveness.py`). The
packed nodes are the same ops on one text of all the needed tokens, and attention is told where each
text lies. A reader that stays padded gets zeros at the positions that were left out.
"""

import functools
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from fusion_backend.graph import Dim, Graph, Node, Shape, Size, dims, dtypes
from fusion_backend.graph.build import apply, constant, expand, permute, reshape
from fusion_backend.graph.token_axes import (
    TokenAxes,
    apart,
    axes_of_inputs,
    axes_of_result,
    behind_layers,
    broadcast_along,
    found_late,
    gathered,
    resized,
    whole_axes,
)
from fusion_backend.ops import ATTENTIONS, LAYERS
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.lowering import why_not_native
from fusion_backend.runtime.rewrites.liveness import (
    Need,
    Packing,
    mask_of,
    need_of,
    need_of_keys,
    packing,
)
from fusion_backend.runtime.rewrites.rebuilding import Rebuilder

# Multiply-adds for each position. Fewer take less time than finding and moving the tokens does.
MIN_WORK = 50_000
_FIRST_COUNT = 1000  # the number of its name, far from those that a capture gives


@dataclass(eq=False)
class _Region:
    """Connected nodes that run on the same tokens."""

    nodes: list[Node] = field(default_factory=list)
    needs: dict[object, Need] = field(default_factory=dict)
    batch: Size = 1
    length: Size = 1
    tokens: Size = 1


def skip_padding(graph: Graph, context: Context, may_zero: Collection[int]) -> Graph:
    """`may_zero` has the numbers of the outputs whose padded positions may be zeros."""
    analysis = _Analysis(graph, context, may_zero)
    regions = list(analysis.regions())
    packed = {node for region in regions for node in region.nodes}
    for number, region in enumerate(regions, _FIRST_COUNT):
        region.tokens, layers = Dim(f"u{number}"), [x for x in region.nodes if x.op in LAYERS]
        context.note(
            f"padding: {len(layers)} layers, from {_place(layers[0])}, skip padded positions"
        )
    for reason, layers in analysis.padded_layers(packed).items():
        context.note(
            f"padding: {len(layers)} layers, from {_place(layers[0])}, stay padded: {reason}"
        )
    return _Packer(graph, analysis.axes, regions).run() if regions else graph


def skips_padding(graph: Graph) -> bool:
    return any(x.op == "nonzero" and x.shape[0] == Dim(f"u{_FIRST_COUNT}") for x in graph.nodes)


def _place(node: Node) -> str:
    return node.module_path or node.name


def _axes_of_inputs(node: Node, axes: TokenAxes) -> list[TokenAxes] | None:
    if node.op not in ATTENTIONS:
        return axes_of_inputs(node, axes)
    operands = node.inputs[:3]
    is_self = all(len(x.shape) == 4 and x.shape[:3] == node.shape[:3] for x in operands)
    if not is_self or axes != whole_axes(node.shape, 0, 2):
        return None
    return [axes, axes, axes, *[()] * len(node.inputs[3:])]


class _Analysis:
    def __init__(self, graph: Graph, context: Context, may_zero: Collection[int]) -> None:
        self._graph, self._late = graph, behind_layers(graph)
        self._unready, self._given = found_late(graph, self._late), set(graph.inputs)
        for node in graph.nodes:
            self._given.update([node] if not self._given.isdisjoint(node.inputs) else ())
        self.axes: dict[Node, TokenAxes] = {}
        for node, axes in self._seeds():
            self._spread(node, axes)
        self._kept = {x for index, x in enumerate(graph.outputs) if index not in may_zero}
        self._has_onednn = context.library is not None
        self._needs: dict[Node, list[Need]] = {}  # of the nodes that can be packed
        self._reasons: dict[Node, str] = {}  # why the others cannot
        for node in reversed(graph.nodes):
            if node in self.axes and (reason := self._admit(node)):
                self._reasons[node] = reason

    def _seeds(self) -> Iterator[tuple[Node, TokenAxes]]:
        """Attention tells which axis is which. Else a mask of two axes is [batch, length]."""
        for node in self._graph.nodes:
            is_masked = node.op in ATTENTIONS and not self._given.isdisjoint(node.inputs[3:])
            if is_masked and len(node.shape) == 4:
                yield from (
                    (x, whole_axes(x.shape, 0, 2)) for x in node.inputs[1:3] if len(x.shape) == 4
                )
        for node in self._graph.nodes:
            for position, x in enumerate(node.inputs):
                found = mask_of(node, position) if x in self._late and len(x.shape) == 3 else None
                if found and found[0].shape == (*x.shape[:2], 1):
                    yield x, whole_axes(x.shape, 0, 1)

    def _spread(self, first: Node, first_axes: TokenAxes) -> None:
        pending = [(first, first_axes)] if first_axes[-1].size not in (0, 1) else []
        while pending:
            node, axes = pending.pop()
            if node in self.axes or node not in self._late:
                continue
            self.axes[node] = axes
            own = zip(node.inputs, _axes_of_inputs(node, axes) or (), strict=False)
            pending += ((x, found) for x, found in own if len(found) == len(axes))
            for reader in self._graph.readers(node):
                is_attention = reader.op in ATTENTIONS and _axes_of_inputs(reader, axes)
                position = reader.inputs.index(node)
                if found := axes if is_attention else axes_of_result(reader, position, axes):
                    pending.append((reader, found))

    def _admit(self, node: Node) -> str | None:
        """Note what is needed of the node, or give the reason why it cannot be packed."""
        graph, axes, needs = self._graph, self.axes[node], list[Need | None]()
        if node in self._kept:
            return 'an output has every position, and `padded_outputs` is not "zero"'
        for reader in graph.readers(node):
            if not self._is_packed_edge(node, reader):
                needs.append(need_of(reader, node, axes, graph))
                if not self._is_early(needs[-1]):
                    mixes = f"{_place(reader)} ({reader.op}) may read a padded position"
                    return self._reasons.get(reader, mixes)
        if _axes_of_inputs(node, axes) is None:
            return f"{_place(node)} ({node.op}) may read a padded position"
        if node.dtype not in dtypes.PLAIN or why_not_native(node, self._has_onednn):
            return f"{_place(node)} runs in torch"
        if node.op in ATTENTIONS:
            needs.append(need_of_keys(node, graph, is_packed=True))
            if not self._is_early(needs[-1]):
                return f"{_place(node)} has no mask that hides keys fully, before any layer has run"
        self._needs[node] = [need for need in needs if need]
        return None

    def _is_packed_edge(self, value: Node, reader: Node) -> bool:
        # One text that is broadcast over a batch has other tokens than the batch has.
        if reader not in self._needs or len(self.axes[value]) != len(self.axes[reader]):
            return False
        own = zip(reader.inputs, _axes_of_inputs(reader, self.axes[reader]) or (), strict=True)
        return all(axes == self.axes[value] for x, axes in own if x is value)

    def _is_early(self, need: Need | None) -> bool:
        if need is None or not self._unready.isdisjoint(need.sources):
            return False
        return not (need.is_mask and self._given.isdisjoint(need.sources))

    def regions(self) -> Iterator[_Region]:
        """Those that are worth it. Each begins at its first layers."""
        found: dict[Node, _Region] = {}
        for node in reversed(self._needs):
            edges = (x for x in node.inputs if x in found and self._is_packed_edge(x, node))
            joined = list(dict.fromkeys(found[x] for x in edges))
            if not joined and node.op not in LAYERS:
                continue
            region, *others = joined or [_Region()]
            for member in (*(x for other in others for x in other.nodes), node):
                found[member] = region
                region.nodes.append(member)
        for region in dict.fromkeys(found.values()):
            region.needs = {need.key: need for x in region.nodes for need in self._needs[x]}
            *_, region.batch, region.length = 1, *(x.size for x in self.axes[region.nodes[0]])
            weights = (x.inputs[1].shape for x in region.nodes if "linear" in x.op)
            work = sum(size for size in map(dims.product, weights) if isinstance(size, int))
            if work >= MIN_WORK and any(need.is_mask for need in region.needs.values()):
                yield region

    def padded_layers(self, packed: Collection[Node]) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self._graph.nodes:
            if node.op in LAYERS and node in self._reasons and node not in packed:
                found.setdefault(self._reasons[node], []).append(node)
        return found


class _Packer(Rebuilder):
    def __init__(self, graph: Graph, axes: dict[Node, TokenAxes], regions: list[_Region]) -> None:
        super().__init__(graph, "padding")
        self._axes, self._regions = axes, {x: region for region in regions for x in region.nodes}
        self._packing = functools.cache(self._compute_packing)
        self._packed = functools.cache(self._compute_packed)
        self._padded = functools.cache(self._compute_padded)

    def value(self, node: Node) -> Node:
        return self._padded(node) if node in self._regions else self.new(node)

    def inputs_of(self, node: Node) -> list[Node]:
        if (region := self._regions.get(node)) is None:
            return super().inputs_of(node)
        axes, inputs = self._axes[node], []
        for x, own in zip(node.inputs, _axes_of_inputs(node, axes) or (), strict=True):
            if not own:
                inputs.append(self.value(x))
            elif self._regions.get(x) is region and self._axes[x] == own:
                inputs.append(self.new(x))
            elif len(own) == len(axes):
                inputs.append(self._packed(x, region, own, None))
            else:
                inputs.append(self._packed(x, region, axes, node.shape))
        return inputs

    def rebuilt(self, node: Node, inputs: list[Node]) -> Node:
        if (region := self._regions.get(node)) is None:
            return super().rebuilt(node, inputs)
        axes = self._axes[node]
        shape = resized(node.shape, axes, _sizes(axes, region.tokens))
        if node.op not in ATTENTIONS:
            return node.replace(inputs=tuple(inputs), shape=shape)
        operands = (permute(reshape(x, x.shape[1:]), (1, 0, 2)) for x in inputs[:3])
        spans, attrs = self._packing(region).spans, {"cap": None, **node.attrs}
        result = apply("packed_attention", *operands, spans, *inputs[3:], **attrs)
        result = result.replace(name=node.name, module_path=node.module_path, _group=node._group)
        return reshape(permute(result, (1, 0, 2)), shape)

    def _compute_packing(self, region: _Region) -> Packing:
        """It is made of the old graph's nodes, none of which is packed, and then moved."""
        found = packing(region.needs.values(), region.batch, region.length, region.tokens)
        return Packing(*map(self.new, found))

    def _compute_packed(
        self, x: Node, region: _Region, axes: TokenAxes, shape: Shape | None
    ) -> Node:
        value = self.value(x) if shape is None else broadcast_along(self.value(x), shape, axes)
        sizes, found = _sizes(axes, region.tokens), self._packing(region)
        indices = [reshape(index, sizes) for index in (found.texts, found.positions)[-len(axes) :]]
        fine, places = apart(value, value.shape, axes, [factor.size for factor in axes])
        result = gathered(fine, places, indices, wrap=False)
        return reshape(result, resized(value.shape, axes, sizes))

    def _compute_padded(self, node: Node) -> Node:
        region, axes = self._regions[node], self._axes[node]
        fine, places = apart(self.new(node), node.shape, axes, _sizes(axes, region.tokens))
        row = [1 if axis == places[-1] else size for axis, size in enumerate(fine.shape)]
        zero = constant(np.zeros((), dtypes.numbers(node.dtype)), node.dtype)
        longer = apply("concat", fine, expand(zero, row), axis=places[-1])
        index = reshape(self._packing(region).places, [factor.size for factor in axes])
        indices = [*itertools.repeat(constant([[0]], "int64"), len(axes) - 1), index]
        return reshape(gathered(longer, places, indices, wrap=False), node.shape)


def _sizes(axes: TokenAxes, tokens: Size) -> tuple[Size, ...]:
    return (1, tokens)[-len(axes) :]
