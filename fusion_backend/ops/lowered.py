"""The ops that only the runtime's rewrites make. No Symbol and no file holds one.

An `int8_` op is an op of the table that has taken in the quantize and dequantize around it, as its
kernel does. `quant_params` are a scale and a zero point. The others are forms of attention, and
retrieval.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fusion_backend.ops import indexing, layers, reductions  # noqa: F401 (they have the bases)
from fusion_backend.ops.entry import (
    FLAG,
    OPS,
    REAL,
    WHOLE,
    AnyShape,
    Attribute,
    Op,
    alike,
    check_fit,
    no_axis,
    optional,
    parse_inputs,
)

LOWERED_OPS: dict[str, Op] = {}

_QUANT_PARAMS = optional(Attribute(lambda x: type(x) is tuple and len(x) == 2))


def _int8_form(base: str, inputs: str, attrs: Mapping[str, Attribute], results: str) -> None:
    """Define `int8_` and the name of `base`. It has the inputs that `base` has, by name."""
    op, own = OPS[base], parse_inputs(inputs)
    shared = [position for position, x in enumerate(own) if x.name in op.input_names]

    def shape(claimed: AnyShape, *shapes: AnyShape, **given: Any) -> Any:
        kept = (x for position, x in enumerate(shapes) if position in shared)
        return op.shape(claimed, *kept, **{name: given[name] for name in op.attrs})

    axis: Callable[..., Any] = lambda node, position, axis: (  # noqa: E731
        op.axis(node, position, axis) if position in shared else None
    )
    LOWERED_OPS[f"int8_{base}"] = replace(
        op,
        inputs=own,
        attrs={**op.attrs, **attrs},
        results=(results,),
        shape=shape,
        axis=axis,
        traits=op.traits - {"mover"},
    )


# With no `quant_params`, the layer rounds each row of its float32 input, as `round_rows` does.
_WEIGHTS = "weight:int8 weight_scales:float32 bias:float32"
_READS_BYTES = {"quant_params": _QUANT_PARAMS}
_int8_form("linear", f"input:rows {_WEIGHTS} factors:float32?", _READS_BYTES, "float32")
_int8_form("conv", f"input:bytes {_WEIGHTS}", _READS_BYTES, "float32")

_TABLE = "weight:int8 weight_scales:float32 indices:ids"
_int8_form("embedding", _TABLE, {}, "float32")
_int8_form("embedding_bag", f"{_TABLE} scales:float32?", {}, "float32")
for _bags in ("ragged_embedding_bag", "sliced_ragged_embedding_bag"):
    _int8_form(_bags, f"{_TABLE} offsets:ids scales:float32?", {}, "float32")

# A side with no parameters is float32.
for _pool in ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"):
    _int8_form(_pool, "input:rows", _READS_BYTES | {"result_quant_params": _QUANT_PARAMS}, "rows")


def _packed_attention(claimed: AnyShape, *inputs: AnyShape, **_: Any) -> AnyShape:
    q, k, v, spans, *masks = inputs
    check_fit(len(q) == len(k) == len(v) == 3 and alike(spans[1:], (3,)), q, k, v, spans)
    check_fit(alike((q[0], q[0], q[2]), (k[0], v[0], k[2])), q, k, v)
    check_fit(all(alike((q[1] % x[1],), (0,)) for x in (k, v)), q, k, v)
    check_fit(all(len(mask) <= 4 for mask in masks), *masks)
    return (*q[:2], v[2])


LOWERED_OPS["packed_attention"] = replace(
    OPS["attention"],
    inputs=parse_inputs("query key value spans:int64 mask:mask? second_mask:mask?"),
    attrs={**OPS["attention"].attrs, "cap": optional(REAL)},
    shape=_packed_attention,
    axis=no_axis,
    meaning="Attention within each text, on tokens [tokens, heads, width] with no padding between "
    "them. A row of `spans` has a text's first token, that token's position, and its number of "
    "tokens. The texts lie in order, and a token that is in none gives 0. The masks are those of "
    "the padded batch, and are read at the text's positions. The key and the value may have fewer "
    "heads, each of which serves neighbouring heads of the query.",
)


def _banded_form(base: str) -> None:
    """Define `banded_` and the name of `base`, which has a `band` ahead of its masks.

    The band has a value for each diagonal of the scores. Between query i and key j, the first mask
    counts as the smaller of itself and band[i - j + keys - 1].
    """
    op = (OPS | LOWERED_OPS)[base]
    at = op.input_names.index("mask")

    def shape(claimed: AnyShape, *shapes: AnyShape, **attrs: Any) -> Any:
        check_fit(len(shapes[at]) == 1, shapes[at])
        return op.shape(claimed, *shapes[:at], *shapes[at + 1 :], **attrs)

    inputs = (*op.inputs[:at], *parse_inputs("band:mask mask:mask second_mask:mask?"))
    LOWERED_OPS[f"banded_{base}"] = replace(op, inputs=inputs, shape=shape, axis=no_axis)


for _attention in ("attention", "capped_attention", "packed_attention"):
    _banded_form(_attention)

# A `topk` with the `linear` before it. `roles` names the operands, as `native.ItemScores` does.
LOWERED_OPS["linear_topk"] = replace(
    OPS["topk"],
    inputs=parse_inputs("input operands:any+"),
    attrs={"roles": Attribute(lambda x: type(x) is tuple), "k": WHOLE}
    | {"scale": REAL, "fill": REAL, "masks_if": FLAG, "wrap": FLAG},
    shape=lambda claimed, x, *operands, k, **attrs: [(*x[:-1], k)] * 2,
    axis=lambda node, position, axis: (
        None if position or axis == len(node.inputs[0].shape) - 1 else axis
    ),
)
