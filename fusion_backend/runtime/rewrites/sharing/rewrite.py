"""The walk over the graph, and what it tells the report."""

from collections.abc import Sequence
from dataclasses import replace

from fusion_backend._util.decline import Decline
from fusion_backend.graph import Dim, Graph, Node, dtypes
from fusion_backend.graph.build import apply, expand, reshape, results_of, transpose
from fusion_backend.graph.positions import progressions
from fusion_backend.ops import ALL_OPS, ATTENTIONS, LAYERS, LOOKUPS
from fusion_backend.ops.dims import names_in
from fusion_backend.ops.entry import broadcast
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.groups import adopted
from fusion_backend.runtime.rewrites.sharing.repeats import Shared, carried
from fusion_backend.runtime.rewrites.sharing.splits import Piece, Split, split_layer, split_sum


def share_values(graph: Graph, context: Context) -> Graph:
    if not any(node.op == "expand" for node in graph.nodes):
        return graph
    sharing = _Sharing(graph, context)
    result = graph.rewrite(sharing.rewrite)
    once = [node for node in sharing.shared if node.op in LAYERS | LOOKUPS]
    if once:
        layers = sum(node.op in LAYERS for node in once)
        context.note(
            f"shared_values: {layers} of the layers and {len(once) - layers} of the lookups "
            "run once for all the rows that share them"
        )
    return result


class _Sharing:
    """Its tables go by the nodes of the old graph, and hold those of the new one."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self._context, self._positions = context, progressions(graph)
        self.shared: dict[Node, Shared] = {}
        self._splits: dict[Node, Split] = {}
        self._unflattened: dict[Node, Node] = {}  # a split layer's result, before its reshape

    def rewrite(self, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        operands = [
            self.shared.get(old) or Shared(new)
            for old, new in zip(node.inputs, inputs, strict=True)
        ]
        if node.op in ("concat", "stack", "reshape", "amp_cast", "quantize"):
            self._follow_split(node, operands)
        if (found := self._compute(node, inputs, operands)) is None:
            return None
        found = replace(found, value=adopted(found.value, node))
        if found.repeats:
            self.shared[node] = found
        return found.value if node.dtype == dtypes.TUPLE else adopted(found.repeated(), node)

    def _compute(
        self, node: Node, inputs: tuple[Node, ...], operands: Sequence[Shared]
    ) -> Shared | None:
        if node.op == "expand":
            return Shared.broadcast(_narrowest(operands[0]), node.shape)
        if node.op == "full":
            once = tuple(1 if isinstance(size, Dim) else size for size in node.shape)
            return Shared.broadcast(node.replace(shape=once, _group=None), node.shape)
        split = self._splits.get(node.inputs[0]) if node.inputs else None
        if split and (value := self._read_split(node, split)):
            return Shared.broadcast(value, node.shape)
        if value := self._post_op(node):
            return Shared(value)
        if not any(x.repeats for x in operands):
            return None
        if node.op not in ALL_OPS:
            if all(x.repeats or x.value.is_constant for x in operands):
                self._note(node, "reads shared values alone, but we do not know its axes")
            return None
        if node.op == "getitem":
            return Shared.broadcast(results_of(operands[0].value)[node.attrs["index"]], node.shape)
        if node.kind == "elementwise" and all(x.whole_axes == [*x.repeats] for x in operands):
            values = tuple(x.value for x in operands)
            shape = broadcast(*(x.shape for x in values))
            shape = node.shape if _units(shape) == _units(node.shape) else shape
            value = node.replace(inputs=values, shape=shape, _group=None)
            return Shared.broadcast(value, node.shape)
        if node.op == "index" and (value := self._own_rows(node, inputs, operands[0])):
            return Shared.broadcast(value, node.shape)
        if found := carried(node, operands):
            is_partial = not all(repeat.is_whole for repeat in found.repeats.values())
            return None if is_partial and node.dtype == dtypes.TUPLE else found
        value = _as_one_product(node, operands)
        return Shared(value) if value else None

    def _follow_split(self, node: Node, operands: Sequence[Shared]) -> None:
        if node.op not in ("concat", "stack"):
            split = self._splits.get(node.inputs[0])
            if split and (node.op == "reshape" or not split.is_cast):
                self._splits[node] = replace(split, is_cast=split.is_cast or node.op != "reshape")
            return
        rank = node.attrs["axis"]
        if names_in([x.shape[rank:] for x in node.inputs]) or 0 in node.shape:
            return
        split, pieces, start = Split(node, rank, ()), [], 0
        for source, operand in zip(node.inputs, operands, strict=True):
            inner = self._splits.get(source)
            rows = {node.shape[:rank], source.shape[:rank]}
            if inner and not inner.is_cast and rows == {inner.concat.shape[: inner.rank]}:
                pieces += [x._replace(start=start + x.start) for x in inner.pieces]
            elif split.width(source):
                value = operand.repeated([axis for axis in operand.whole_axes if axis < rank])
                if node.op == "stack":
                    value = reshape(value, (*value.shape[:rank], 1, *value.shape[rank:]))
                pieces.append(Piece(adopted(value, node), start))
            start += split.width(source)
        split = replace(split, pieces=tuple(pieces))
        if len(groups := split.groups()) > 1:
            self._splits[node] = split
            for group in groups:  # now, so that the lookups around the concat stay one pass
                split.joined(group)

    def _read_split(self, node: Node, split: Split) -> Node | None:
        if node.op in ("sum", "norm") and not self._context.options.safe_accumulation:
            return split_sum(node, split)
        width = split.width(split.concat)
        if node.op not in ("linear", "int8_linear") or node.inputs[0].shape[-1] != width:
            return None
        try:
            total = adopted(split_layer(node, split), node)
        except Decline as reason:
            self._note(node, f"is not split, as {reason}")
            return None
        self._note(node, "is split, and its shared inputs are multiplied once")
        shape = (*split.concat.shape[: split.rank], node.shape[-1])
        if shape == node.shape:
            return total
        self._unflattened[node] = total = adopted(expand(total, shape), node)
        return reshape(total, node.shape)

    def _post_op(self, node: Node) -> Node | None:
        """What follows a split layer goes ahead of its reshape, and so into the pass that adds."""
        others = [x for x in node.inputs if x not in self._unflattened]
        if node.kind != "elementwise" or not all(x.is_constant and not x.shape[1:] for x in others):
            return None
        layers = {x for x in node.inputs if x in self._unflattened}
        if len(layers) != 1 or any(x._group != node._group for x in layers):
            return None
        inputs = (self._unflattened.get(x, x) for x in node.inputs)
        value = apply(node.op, *inputs, dtype=node.dtype, **node.attrs)
        self._unflattened[node] = adopted(value, node)
        return reshape(self._unflattened[node], node.shape)

    def _own_rows(self, node: Node, inputs: tuple[Node, ...], source: Shared) -> Node | None:
        """In x[arange(rows), ...] each row reads itself, and all rows of x are one."""
        for position, axis in enumerate(node.attrs["axes"], 1):
            index, counts = inputs[position], self._positions.get(node.inputs[position])
            if not counts or counts[:2] != (0, 1) or axis not in source.whole_axes:
                continue
            if index.shape[counts.axis or 0] == node.inputs[0].shape[axis]:
                first = apply("full", dtype=index.dtype, shape=[1] * len(index.shape), value=0)
                indices = (*inputs[1:position], first, *inputs[position + 1 :])
                return apply("index", source.repeated([axis]), *indices, **node.attrs)
        return None

    def _note(self, node: Node, text: str) -> None:
        self._context.note(f"shared_values: {node.module_path or node.name} {text}")


def _narrowest(operand: Shared) -> Node:
    return operand.repeated(operand.whole_axes)


def _units(shape: Sequence[object]) -> list[bool]:
    """Equal free sizes may be spelt differently, but only a fixed 1 broadcasts."""
    return [size == 1 for size in shape]


def _as_one_product(node: Node, operands: Sequence[Shared]) -> Node | None:
    """Vectors that each meet one shared matrix are the rows, or the columns, of one product."""
    rank = len(node.shape)
    if rank < 3 or any(len(x.shape) != rank for x in node.inputs):
        return None
    if node.op == "matmul" and 0 in operands[0].whole_axes and node.shape[-1] == 1:
        own, axis = [1], -1
    elif node.op == "matmul" or (node.op in ATTENTIONS and not node.attrs["causal"]):
        own, axis = [0, *range(3, len(operands))], -2
    else:
        return None
    matrices = [x for position, x in enumerate(operands) if position not in own]
    if node.shape[axis] != 1 or not all(0 in x.whole_axes for x in matrices):
        return None
    inputs = [
        transpose(x.repeated(), 0, axis) if position in own else x.repeated([0])
        for position, x in enumerate(operands)
    ]
    return transpose(apply(node.op, *inputs, dtype=node.dtype, **node.attrs), 0, axis)
