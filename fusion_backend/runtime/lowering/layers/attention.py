"""Attention, with every operand read and written where it lies."""

import math

from fusion_backend import native
from fusion_backend._util.decline import require
from fusion_backend.graph import Node
from fusion_backend.ops import ALL_OPS, ATTENTIONS
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.layer import WORTH_THREADS
from fusion_backend.runtime.lowering.table import lowers
from fusion_backend.runtime.sizes import if_at_least
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import Reshaped, View

_PACKED = frozenset(op for op in ATTENTIONS if "spans" in ALL_OPS[op].input_names)
_SOFTMAX_WORK = 32  # what the softmax of one score costs, in multiply-adds
_MEMORY_BOUND_QUERIES = 4  # with fewer, reading the keys takes longer than multiplying by them


def _masks(node: Node) -> list[Node]:
    return [x for name in ("mask", "second_mask") if (x := node.optional_input(name))]


def _check(node: Node) -> None:
    for value in (node, *node.inputs[:3]):
        require(value.dtype == "float32", f"we have no {value.dtype} kernel for it")
    for mask in _masks(node):
        require(mask.dtype in ("float32", "bool"), f"we have no kernel for a {mask.dtype} mask")


@lowers(ATTENTIONS - _PACKED, _check)
def _padded(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    *leading, queries, features = shape = builder.shape(node)
    heads = math.prod(leading[:-1]), math.prod(leading[-1:])

    def by_head(view: View) -> View:
        matrix = (1, 1, *view.shape)[-2:]
        return builder.reshape(view.expand((*leading, *matrix)), (*heads, *matrix))

    query = by_head(builder.view(node.input("query")))
    key, value = (
        _unrepeated(builder.lazy_view(x), heads) or by_head(builder.view(x))
        for x in node.inputs[1:3]
    )
    masks = [by_head(builder.view(x)) for x in _masks(node)]

    # The heads of a position lie side by side, as the projection that follows reads them.
    order = (0, 2, 1, 3) if len(shape) == 4 else None
    out = builder.destination(node, order)
    if out.reshape((*heads, queries, features)) is None:
        out = builder.allocate(node.dtype, shape, order)
    _emit(builder, node, (query, key, value), masks, by_head(out))
    builder.bind(node, out)


def _unrepeated(operand: View | Reshaped, heads: tuple[int, int]) -> View | None:
    """The keys or values of grouped-query attention, before each of their heads was repeated."""
    if not isinstance(operand, Reshaped) or len((source := operand.source).shape) != 5:
        return None
    is_repeated = source.strides[2] == 0 and operand.shape == (*heads, *source.shape[3:])
    return source.select(2, 0) if is_repeated and source.shape[0] == heads[0] else None


@lowers(_PACKED, _check)
def _packed(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    out = builder.destination(node)
    query, key, value, by_head = (
        view.permute((1, 0, 2)).unsqueeze(0) for view in (*map(builder.view, node.inputs[:3]), out)
    )
    masks = [x.expand((1, 1, 1, 1, *x.shape)[-4:]) for x in map(builder.view, _masks(node))]
    _emit(builder, node, (query, key, value), masks, by_head, builder.view(node.input("spans")))
    builder.bind(node, out)


def _emit(
    builder: PlanBuilder,
    node: Node,
    operands: tuple[View, View, View],
    masks: list[View],
    out: View,
    spans: View | None = None,
) -> None:
    attrs, key = builder.attrs(node), operands[1]
    is_sdpa = attrs["masked_rows_zero"] and attrs["fill"] == -math.inf
    scoring = (
        float(attrs["scale"]),
        None if attrs.get("cap") is None else float(attrs["cap"]),
        attrs["causal"],
        None if is_sdpa else float(attrs["fill"]),
        attrs["masked_rows_zero"],
        builder.context.options.skips("masked_blocks"),
    )
    band = builder.view(node.input("band")) if "band" in ALL_OPS[node.op].input_names else None

    batch, heads, queries, features = out.shape
    scores = batch * heads * (queries + _MEMORY_BOUND_QUERIES) * key.shape[2]
    work = scores * (key.shape[3] + features + _SOFTMAX_WORK)
    texts = spans.shape[0] if spans else 1
    threads = if_at_least(work, WORTH_THREADS * texts, builder.max_threads, 1)
    step = native.attention(*operands, masks, scoring, out, threads, band, spans)
    details = {"packed tokens": spans, "band mask": band, "grouped heads": key.shape[1] != heads}
    builder.emit(step, "; ".join(text for text, applies in details.items() if applies))
