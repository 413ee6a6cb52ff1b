"""The ops that only the runtime's rewrites make. No Symbol and no file holds one.

Each is an op of the table that has taken in the quantize and dequantize around it, as its
kernel does. `quant_params` are a scale and a zero point.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fusion_backend.ops import indexing, layers  # noqa: F401 (their entries are the bases)
from fusion_backend.ops.entry import OPS, AnyShape, Attribute, Op, optional, parse_inputs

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
_int8_form("ragged_embedding_bag", f"{_TABLE} offsets:ids scales:float32?", {}, "float32")

# A side with no parameters is float32.
for _pool in ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"):
    _int8_form(_pool, "input:rows", _READS_BYTES | {"result_quant_params": _QUANT_PARAMS}, "rows")
