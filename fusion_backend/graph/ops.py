"""The op table: one spelling for each computation.

An op that is not here is a fused node's, or else torch's, and then has a dot in its name. Axes are
never negative, and the operands of an elementwise op have one dtype. A result's shape is the node's
own, so `reshape` and `expand` need no attribute. An input with a `?` may be absent.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["elementwise", "view", "reduction", "source", "other"]


@dataclass(frozen=True)
class Op:
    kind: Kind
    inputs: tuple[str, ...]  # empty where any number may come
    attrs: tuple[str, ...]
    required: int  # how many of the inputs

    def takes(self, count: int) -> bool:
        return self.required <= count <= (len(self.inputs) or count)


def _ops(kind: Kind, names: str, inputs: str = "input", attrs: str = "") -> dict[str, Op]:
    named = tuple(inputs.replace("?", "").split())
    row = Op(kind, named, tuple(attrs.split()), len(named) - inputs.count("?"))
    return dict.fromkeys(names.split(), row)


OPS: dict[str, Op] = {
    **_ops("elementwise", "relu sigmoid tanh silu mish hardswish hardsigmoid"),
    **_ops("elementwise", "abs neg square sqrt rsqrt reciprocal exp log log1p sin cos erf"),
    **_ops("elementwise", "floor ceil round isnan not cast"),
    **_ops("elementwise", "gelu", attrs="approximate"),
    **_ops("elementwise", "leaky_relu", attrs="slope"),
    **_ops("elementwise", "elu", attrs="alpha scale input_scale"),
    **_ops("elementwise", "softplus", attrs="beta threshold"),
    **_ops("elementwise", "clamp", attrs="min max"),  # None is no bound
    **_ops("elementwise", "add sub mul div pow maximum minimum", "input other"),
    **_ops("elementwise", "floor_divide trunc_divide remainder", "input other"),
    **_ops("elementwise", "eq ne lt le gt ge and or xor", "input other"),
    **_ops("elementwise", "where", "condition input other"),
    # To uint8 or int8, as clamp(round(x * factors * (1 / scale)) + zero_point), with halves going
    # to the even side. And back, as (q - zero_point) * scale * factors. Factors are float32.
    **_ops("elementwise", "quantize dequantize", "input factors?", "scale zero_point"),
    **_ops("view", "reshape expand"),
    **_ops("view", "permute", attrs="axes"),
    **_ops("view", "slice", attrs="axis start stop step"),  # as Python's
    **_ops("view", "select", attrs="axis index"),
    **_ops("reduction", "sum mean amax amin", attrs="axes keepdim"),
    **_ops("reduction", "norm", attrs="axes keepdim order"),
    **_ops("source", "full", "", "value"),
    **_ops("source", "arange", "", "start step"),
    **_ops("other", "amp_cast"),  # a cast that mixed precision put in
    # A weight or a table: int8 constants in -127..127, times a float32 scale for each on axis 0.
    **_ops("other", "dequantize_rows", "input scales"),
    # round(y * (127 / peak)) * (peak / 127), for y = x * factors and the largest magnitude of y
    # along the last axis.
    **_ops("other", "round_rows", "input factors?"),
    **_ops("other", "getitem", attrs="index"),
    **_ops("other", "concat stack", "", "axis"),
    **_ops("other", "softmax log_softmax cumsum", attrs="axis"),
    **_ops("other", "pad", attrs="before after value"),  # an amount for every axis
    **_ops("other", "gather", "input index", "axis"),
    # The first input, indexed on each of `axes` by one of the others, as NumPy does it.
    **_ops("other", "index", "", "axes wrap"),
    **_ops("other", "embedding", "weight indices"),
    # Bags lie along the last axis of `indices`. `skip` is an id to leave out, or None.
    **_ops("other", "embedding_bag", "weight indices scales?", "mode skip"),
    # Bags start at `offsets`. With `closed`, the last offset is the end of the last bag.
    **_ops("other", "ragged_embedding_bag", "weight indices offsets scales?", "mode skip closed"),
    **_ops("other", "linear", "input weight bias?"),
    **_ops("other", "matmul", "input other"),
    **_ops("other", "conv", "input weight bias?", "stride before after dilation groups"),
    **_ops(
        "other",
        "conv_transpose",
        "input weight bias?",
        "stride padding output_padding dilation groups",
    ),
    **_ops("other", "max_pool", attrs="kernel stride padding dilation ceil_mode"),
    **_ops("other", "avg_pool", attrs="kernel stride padding ceil_mode count_padding"),
    **_ops("other", "adaptive_max_pool adaptive_avg_pool", attrs="rank"),
    **_ops("other", "batch_norm", "input mean variance weight? bias?", "eps"),
    **_ops("other", "layer_norm", "input weight? bias?", "rank eps"),  # over the last `rank` axes
    **_ops("other", "rms_norm", "input weight?", "rank eps"),
    **_ops("other", "group_norm", "input weight? bias?", "groups eps"),
    # softmax(masked(scale * query @ key.T)) @ value. The masks apply in order: a float one is
    # added, and where a boolean one is False the score becomes `fill`. A row of nothing but -inf
    # gives 0 with `masked_rows_zero`, and else NaN.
    **_ops(
        "other",
        "attention",
        "query key value mask? second_mask?",
        "scale causal fill masked_rows_zero",
    ),
}

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "isnan"})
LAYERS = frozenset({"linear", "conv", "conv_transpose", "matmul", "attention"})
POOLS = frozenset({"max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"})
TABLE_READERS = frozenset({"embedding", "embedding_bag", "ragged_embedding_bag"})
INT8_OPS = frozenset({"quantize", "dequantize", "dequantize_rows", "round_rows"})
LEAST_PEAK = 1e-30  # of `round_rows`, so that a row of zeros has a scale
# Each number in their results is one of an input's, or a padding.
MOVERS = frozenset(
    "reshape expand permute slice select concat stack index gather embedding pad "
    "max_pool adaptive_max_pool amax amin".split()
)
