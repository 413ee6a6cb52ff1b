"""Which positions of a padded batch an answer depends on, as a graph that is run in each call.

A position is needed if attention can see its key, if a mask lets it through a product or a choice,
or if it is picked. Each text keeps the run from its first needed position to its last.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from fusion_backend.graph import Graph, Node, Size, dtypes
from fusion_backend.graph.build import apply, cast, constant, expand, permute, reshape, transpose
from fusion_backend.graph.positions import progressions
from fusion_backend.graph.token_axes import (
    TokenAxes,
    apart,
    axes_of_result,
    broadcast_along,
    unexpanded,
    whole_axes,
)
from fusion_backend.ops import ATTENTIONS
from fusion_backend.runtime.rewrites.bands import HIDDEN, band_and_rest
from fusion_backend.runtime.rewrites.picks import any_along, numbers, pick_of


class Need(NamedTuple):
    """What one reader needs of a value. Each function gives booleans [batch or 1, length or 1]."""

    key: tuple[object, ...]  # equal for needs that are the same
    sources: Sequence[Node]  # what the functions read
    marks: Callable[[], Node]
    # A query that sees no key may average over them all. Its text is then needed whole.
    blind: Callable[[], Node | None] = lambda: None
    is_mask: bool = True


def need_of(reader: Node, value: Node, axes: TokenAxes, graph: Graph) -> Need | None:
    """None if the reader may need any position."""
    positions = [index for index, x in enumerate(reader.inputs) if x is value]
    if reader.op in ATTENTIONS:
        is_key = {*positions} <= {1, 2} and len(value.shape) == len(reader.shape) == 4
        fits = (
            is_key and value.shape[0] == reader.shape[0] and axes == whole_axes(value.shape, 0, 2)
        )
        return need_of_keys(reader, graph, is_packed=False) if fits else None
    if positions == [0] and (found := pick_of(reader)):
        pick, own = found
        if own in (axes, axes[-1:]):
            sources = [pick.index] if pick.index else []
            return Need((pick, len(own)), sources, lambda: pick.marks(own), is_mask=False)
    if positions[1:] or not (found_mask := mask_of(reader, positions[0])):
        return None
    mask, passes_if = found_mask
    shape, own_axes = value.shape, axes
    if reader.op != "matmul":
        shape, own_axes = reader.shape, axes_of_result(reader, positions[0], axes) or ()
    if not own_axes or len(shape) != len(reader.shape) or shape[:-2] != reader.shape[:-2]:
        return None

    def marks() -> Node:
        passes = cast(mask, "bool") if passes_if else apply("not", mask)
        whole = broadcast_along(passes, shape, own_axes)
        fine, places = apart(whole, whole.shape, own_axes, [x.size for x in own_axes])
        others = [axis for axis in range(len(fine.shape)) if axis not in places]
        found = any_along(permute(fine, [*others, *places]), *range(len(others)))
        return reshape(found, (1, *found.shape)[-2:])

    source = reader.inputs[0 if reader.op == "where" else 1 - positions[0]]
    return Need((reader, value), [source], marks)


def mask_of(reader: Node, position: int) -> tuple[Node, bool] | None:
    """What lets that input's elements through, and the truth at which it does."""
    if reader.op == "where" and position:
        return unexpanded(reader.inputs[0]), position == 1
    if reader.op not in ("mul", "matmul") or not _is_mask(mask := reader.inputs[1 - position]):
        return None
    if reader.op == "mul":
        return unexpanded(mask), True
    # A weighted sum over the positions is a product with one row, or with one column.
    return (transpose(mask), True) if mask.shape[-1 - position] == 1 else None


def _is_mask(node: Node) -> bool:
    """Whether it is an input or whole numbers, and not a factor such as a rotary cosine."""
    if node.op == "input" or node.dtype not in dtypes.FLOATS:
        return True
    operands = [x for x in node.inputs if not x.is_constant]
    is_plain = node.kind == "view" or node.op in ("cast", "sub", "div", "mul")
    return is_plain and bool(operands) and _is_mask(operands[0])


def need_of_keys(attention: Node, graph: Graph, *, is_packed: bool) -> Need | None:
    """Only the queries of a packed attention are among the positions."""
    masks, fill, causal = attention.inputs[3:], attention.attrs["fill"], attention.attrs["causal"]
    has_bool, has_float = (any((x.dtype == "bool") is b for x in masks) for b in (True, False))
    if not masks or (has_bool and fill > HIDDEN):
        return None
    queries, keys = (x.shape[-2] for x in attention.inputs[:2])

    @functools.cache
    def visible() -> tuple[Node, Node | None]:
        """Without any band, which would be as large as the scores, and that band's middle."""
        parts, middle = [unexpanded(x) for x in masks], None
        if len(masks) == 1 and (
            split := band_and_rest(progressions(graph), masks[0], queries, keys)
        ):
            middle = _shows([apply("select", split[0], axis=0, index=keys - 1)])
            parts = [unexpanded(split[1])]
        shown = _shows(parts)
        return reshape(shown, (1, 1, 1, 1, *shown.shape)[-4:]), middle

    def blind() -> Node | None:
        if not has_float and fill == -math.inf:  # the result is 0 or NaN, whatever the values are
            return None
        shown, middle = visible()
        if not (causal or middle or (is_packed and shown.shape[2] != 1)):
            sees = any_along(shown, 3)
        elif queries == keys:  # it is enough that a query sees itself
            square = expand(shown, (*shown.shape[:2], keys, keys))
            own = apply("index", square, numbers(keys), numbers(keys), axes=(2, 3), wrap=False)
            sees = apply("and", own, middle) if middle else own
        else:
            return constant([[True]], "bool")
        found = any_along(apply("not", sees), 1)
        return found if is_packed else reshape(any_along(found, 1), (shown.shape[0], 1))

    key = (*masks, fill, causal, is_packed)
    return Need(key, masks, lambda: any_along(visible()[0], 1, 2), blind)


def _shows(masks: Sequence[Node]) -> Node:
    parts = [x for x in masks if x.dtype == "bool"]
    if added := [cast(x, "float32") for x in masks if x.dtype != "bool"]:
        total = functools.reduce(functools.partial(apply, "add"), added)
        parts.append(apply("not", apply("le", total, constant(HIDDEN, "float32"))))
    return functools.reduce(functools.partial(apply, "and"), parts)


class Packing(NamedTuple):
    """The needed tokens, laid end to end."""

    texts: Node  # [tokens]: the text of each
    positions: Node  # [tokens]: its position there
    places: Node  # [batch, length]: where each token lies, or one past the last if it is left out
    spans: Node  # [batch, 3]: each text's first token, that token's position, and its count


def packing(needs: Collection[Need], batch: Size, length: Size, tokens: Size) -> Packing:
    either = functools.partial(apply, "or")
    marks = functools.reduce(either, (need.marks() for need in needs))
    needed = cast(expand(marks, (batch, length)), "int64")
    so_far, zero = apply("cumsum", needed, axis=1), constant(0, "int64")
    has_more = apply("lt", apply("sub", so_far, needed), _by_text(needed))
    live = apply("and", apply("gt", so_far, zero), has_more)
    if blind := [found for need in needs if (found := need.blind())]:
        is_whole = any_along(apply("and", functools.reduce(either, blind), live), 1)
        # The queries of an attention that stays padded count wherever they are.
        for found in (x for x in blind if x.shape[1] == 1):
            is_whole = either(is_whole, reshape(found, found.shape[:1]))
        live = either(live, reshape(is_whole, (batch, 1)))

    ones = cast(live, "int64")
    counts, in_text = _by_text(ones), apply("cumsum", ones, axis=1)
    starts = apply("sub", apply("cumsum", counts, axis=0), counts)
    firsts = _by_text(cast(apply("eq", in_text, zero), "int64"))
    place = apply("add", apply("sub", starts, constant(1, "int64")), in_text)
    found = apply("nonzero", live, shape=(tokens, 2))
    return Packing(
        apply("select", found, axis=1, index=0),
        apply("select", found, axis=1, index=1),
        apply("where", live, place, apply("full", dtype="int64", shape=(), value=tokens)),
        apply("concat", starts, firsts, counts, axis=1),
    )


def _by_text(x: Node) -> Node:
    return apply("sum", x, axes=(1,), keepdim=True)
