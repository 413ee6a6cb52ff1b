"""Causal and windowed masks, as one value for each diagonal of the scores.

A model builds such a mask from positions, as `key <= query` or `abs(query - key) <= 64`, and joins
it with the padding. Whatever stays the same when both positions move by one depends on their
difference alone. So it is computed for key 0 and every offset of the query from it. Attention
takes that vector beside the rest of the mask, and nothing of the size of the scores is built.
"""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from fusion_backend.graph import Graph, Node, dtypes
from fusion_backend.graph.build import apply, constant, expand, reshape
from fusion_backend.graph.positions import POSITION_DTYPES, Progression, progressions
from fusion_backend.ops import ALL_OPS, ATTENTIONS
from fusion_backend.ops.dims import Size
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.groups import adopted, rewrite

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
HIDDEN = -5e8  # the kernel skips a key whose score is filled with this or less
_MAX_DEPTH = 32  # of the expression that is searched


def drop_true_terms(graph: Graph) -> Graph:
    """A mask of keys is often joined with `query >= 0`, which makes it as large as the scores."""
    positions = progressions(graph)

    def is_true(node: Node) -> bool:
        if node.op != "ge" or node.inputs[0] not in positions or _number(node.inputs[1]) != 0:
            return False
        return all(isinstance(n, int) and n >= 0 for n in positions[node.inputs[0]][:2])

    def drop(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        for side in (0, 1) if node.op == "and" else ():
            if is_true(node.inputs[side]):
                return expand(inputs[1 - side], node.shape)
        return None

    return rewrite(graph, drop) if any(map(_is_masked, graph.nodes)) else graph


def use_bands(graph: Graph, context: Context) -> Graph:
    if any(map(_is_masked, graph.nodes)):
        graph = _with_bands(graph)
    for what, count in Counter(filter(None, map(_what_is_skipped, graph.nodes))).items():
        context.note(f"masked_blocks: {count} of the attention layers: {what}")
    return graph


def _with_bands(graph: Graph) -> Graph:
    """The parts of a mask are made from the old graph's nodes, and then moved to the new one."""
    split = functools.cache(functools.partial(band_and_rest, progressions(graph)))
    renewed: dict[Node, Node] = {x: x for x in graph.inputs}

    def moved(part: Node) -> Node:
        for node in Graph(renewed, [part]).nodes:
            renewed[node] = node.replace(inputs=tuple(renewed.get(x, x) for x in node.inputs))
        return renewed.get(part, part)

    def with_band(node: Node, inputs: tuple[Node, ...]) -> Node:
        op = node.op
        if _is_masked(node):
            mask, queries, keys = node.input("mask"), inputs[0].shape[-2], inputs[1].shape[-2]
            if op == "packed_attention":
                queries = keys = (1, *mask.shape)[-1]
            if parts := split(mask, queries, keys):
                at = ALL_OPS[op].input_names.index("mask")
                op, inputs = f"banded_{op}", (*inputs[:at], *map(moved, parts), *inputs[at + 1 :])
        renewed[node] = node.replace(op=op, inputs=inputs)
        return renewed[node]

    return graph.rewrite(with_band)


def _is_masked(node: Node) -> bool:
    return node.op in ATTENTIONS and node.dtype == "float32" and bool(node.optional_input("mask"))


def _what_is_skipped(node: Node) -> str | None:
    if not _is_masked(node):
        return None
    if node.attrs["fill"] > HIDDEN and any(x.dtype == "bool" for x in node.inputs):
        return f"no key is skipped, since a score of {node.attrs['fill']:g} may still have weight"
    if node.op.startswith("banded_"):
        return "the mask is a band, which is not built, and the keys outside it are skipped"
    return "the keys that the mask hides from neighbouring queries are skipped"


def band_and_rest(
    positions: Mapping[Node, Progression], mask: Node, queries: Size, keys: Size
) -> tuple[Node, Node] | None:
    """A vector of diagonals and a mask, the smaller of which is `mask` at each place."""
    if mask.shape[-2:] != (queries, keys) or {0, 1} & {queries, keys}:
        return None
    if mask.dtype not in ("bool", "float32"):
        return None
    parts = _Diagonals(positions, queries, keys).split(mask)
    return parts and (adopted(parts[0], mask), adopted(parts[1], mask))


class _Along(NamedTuple):
    """A value for key 0 and each offset of the query."""

    value: Node  # a vector, or a scalar
    drift: int  # what it gains when the query and the key both move by one
    axes: frozenset[str]  # those of the scores that it varies along


class _Diagonals:
    def __init__(self, positions: Mapping[Node, Progression], queries: Size, keys: Size) -> None:
        self._positions, self._queries, self._keys = positions, queries, keys
        self._known: dict[tuple[Node, tuple[str, ...]], _Along | None] = {}

    def split(self, mask: Node, depth: int = _MAX_DEPTH) -> tuple[Node, Node] | None:
        """An op that keeps the order of values can be applied to each part."""
        if mask.dtype == "bool":
            return self._split_condition(mask, True)
        if mask.op == "where":
            return self._split_choice(mask)
        is_rounding = mask.op == "cast" and mask.inputs[0].dtype in dtypes.FLOATS
        if not (depth and (is_rounding or _keeps_matrices(mask))):
            return None
        if (found := self.split(mask.inputs[0], depth - 1)) is None:
            return None
        band, rest = found
        if is_rounding:
            return apply("cast", band, dtype=mask.dtype), apply("cast", rest, dtype=mask.dtype)
        return band, _aligned(rest, mask)

    def _split_choice(self, mask: Node) -> tuple[Node, Node] | None:
        """A mask that is 0 where a key is seen, and one negative number elsewhere."""
        condition, if_true, if_false = mask.inputs
        shows = _number(if_true) == 0
        shown, hidden = map(_number, (if_true, if_false) if shows else (if_false, if_true))
        if shown != 0 or hidden is None or not hidden < 0:
            return None
        if (found := self._split_condition(condition, shows)) is None:
            return None
        choices = constant(shown, mask.dtype), constant(hidden, mask.dtype)
        return apply("where", found[0], *choices), apply("where", found[1], *choices)

    def _split_condition(self, condition: Node, shows: bool) -> tuple[Node, Node] | None:
        """`shows` is the value that the condition has where a key is seen."""
        bands: list[Node] = []
        others: list[Node] = []
        is_square = False
        for term, is_plain in dict.fromkeys(_terms(condition, shows, _MAX_DEPTH)):
            roles = (*[""] * len(term.shape), "query", "key")[2:]
            along = self._along(term, roles, _MAX_DEPTH)
            value = along.value if along else term
            (bands if along else others).append(value if is_plain else apply("not", value))
            is_square |= along is not None and len(along.axes) == 2
        if not is_square:
            return None
        both = functools.partial(apply, "and")
        rest = functools.reduce(both, others) if others else constant(True, "bool")
        return functools.reduce(both, bands), rest

    def _along(self, node: Node, roles: tuple[str, ...], depth: int) -> _Along | None:
        """`roles` says, for each axis of the node, which axis of the scores it becomes."""
        if (node, roles) not in self._known:
            self._known[node, roles] = self._compute_along(node, roles, depth)
        return self._known[node, roles]

    def _compute_along(self, node: Node, roles: tuple[str, ...], depth: int) -> _Along | None:
        if all(size == 1 for size in node.shape):
            return _Along(reshape(node, ()), 0, frozenset())
        if node.op == "full":
            return _Along(node.replace(shape=(), _group=None), 0, frozenset())
        if progression := self._positions.get(node):
            return self._counted(progression, node.dtype, roles)
        if not depth or not (
            node.kind == "elementwise" or node.op in ("reshape", "expand", "permute")
        ):
            return None
        operands = []
        for position, source in enumerate(node.inputs):
            places = [
                -1 if size == 1 else ALL_OPS[node.op].axis(node, position, axis)
                for axis, size in enumerate(source.shape)
            ]
            own = tuple((*roles, "")[place] for place in places if place is not None)
            if None in places or not (found := self._along(source, own, depth - 1)):
                return None
            operands.append(found)
        if node.kind == "view":
            return operands[0]
        if (drift := _drift(node, [x.drift for x in operands])) is None:
            return None
        value = apply(node.op, *(x.value for x in operands), dtype=node.dtype, **node.attrs)
        return _Along(value, drift, frozenset().union(*(x.axes for x in operands)))

    def _counted(self, positions: Progression, dtype: str, roles: tuple[str, ...]) -> _Along | None:
        start, step, axis = positions
        value = apply("full", dtype=dtype, shape=(), value=start)
        if axis is None:
            return _Along(value, 0, frozenset())
        if roles[axis] == "query":
            first, count = start - (self._keys - 1) * step, self._queries + self._keys - 1
            value = apply("arange", dtype=dtype, shape=(count,), start=first, step=step)
        return _Along(value, step, frozenset([roles[axis]])) if roles[axis] else None


def _drift(node: Node, drifts: list[int]) -> int | None:
    """That of an elementwise node, or None if it does not change at a steady rate."""
    if not any(drifts):
        return 0
    if node.op in _COMPARISONS:
        return 0 if drifts[0] == drifts[1] else None
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "cast": (1,)}.get(node.op)
    if signs is None or node.dtype not in POSITION_DTYPES:
        return None
    return sum(sign * drift for sign, drift in zip(signs, drifts, strict=True))


def _terms(condition: Node, value: bool, depth: int) -> list[tuple[Node, bool]]:
    """The condition has `value` exactly where each of these terms has its own."""
    if depth and condition.op == "not":
        return _terms(condition.inputs[0], not value, depth - 1)
    if depth and _keeps_matrices(condition):
        terms = _terms(condition.inputs[0], value, depth - 1)
        return [(_aligned(term, condition), own) for term, own in terms]
    if depth and condition.op == ("and" if value else "or"):
        deeper = depth * 2 // 3  # so that the search cannot explode
        return [term for x in condition.inputs for term in _terms(x, value, deeper)]
    return [(condition, value)]


def _keeps_matrices(node: Node) -> bool:
    """Whether it only broadcasts, or adds and drops axes of size 1 ahead of the last two."""
    if node.op != "reshape":
        return node.op == "expand"
    before, after = ([size for size in x.shape if size != 1] for x in (node.inputs[0], node))
    return before == after and node.shape[-2:] == node.inputs[0].shape[-2:]


def _aligned(part: Node, view: Node) -> Node:
    """`part`, which broadcasts to the input of `view`, in a shape that broadcasts to `view`."""
    if view.op == "expand" or len(part.shape) <= 2:
        return part
    source = view.inputs[0].shape
    own = (*[1] * len(source), *part.shape)[-len(source) :]
    sizes = iter([size for size, whole in zip(own, source, strict=True) if whole != 1])
    return reshape(part, [1 if size == 1 else next(sizes) for size in view.shape])


def _number(node: Node) -> float | None:
    """The value of a tensor that holds one number throughout."""
    if node.op == "full" and isinstance(node.attrs["value"], int | float):
        return float(node.attrs["value"])
    return float(node.value.item()) if node.is_constant and node.shape == () else None
