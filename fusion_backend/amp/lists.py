"""The default rule for each op of the table. Each function returns a new list."""

from typing import Any

from fusion_backend.graph import dtypes

_LOW = "linear conv conv_transpose matmul attention"

# They sum many terms, or turn a small error into a large one.
_FP32 = """sum mean norm cumsum softmax log_softmax layer_norm rms_norm group_norm
exp log log1p pow reciprocal rsqrt softplus sin cos floor ceil round
floor_divide trunc_divide remainder quantize dequantize dequantize_rows round_rows"""

_WIDEST = "add sub mul div maximum minimum where eq ne lt le gt ge concat stack"

_FOLLOW = """relu leaky_relu elu gelu silu mish sigmoid tanh hardswish hardsigmoid clamp erf
abs neg sqrt isnan not and or xor cast amp_cast reshape expand permute slice select pad getitem
gather index embedding full arange amax amin batch_norm
max_pool avg_pool adaptive_max_pool adaptive_avg_pool"""

_OUT_OF_FLOAT16_RANGE = "square"  # of anything past 256


def low_dtype(target_dtype: Any) -> str:
    if (name := dtypes.name_of(target_dtype)) not in dtypes.LOW_FLOATS:
        raise ValueError(f"target_dtype must be float16 or bfloat16, not {target_dtype!r}")
    return name


def list_lp16_ops(target_dtype: Any) -> list[str]:
    """The ops that get their inputs in the target dtype."""
    low_dtype(target_dtype)
    return _LOW.split()


def list_fp32_ops(target_dtype: Any) -> list[str]:
    """The ops that keep their original types."""
    is_narrow = low_dtype(target_dtype) == "float16"
    return _FP32.split() + (_OUT_OF_FLOAT16_RANGE.split() if is_narrow else [])


def list_lp16_fp32_ops(target_dtype: Any) -> list[str]:
    """The ops that compute in whatever their input is."""
    is_narrow = low_dtype(target_dtype) == "float16"
    return _FOLLOW.split() + ([] if is_narrow else _OUT_OF_FLOAT16_RANGE.split())


def list_widest_type_cast(target_dtype: Any) -> list[str]:
    """The ops that get all their inputs in the widest type among them."""
    low_dtype(target_dtype)
    return _WIDEST.split()


def list_conditional_fp32_ops(target_dtype: Any) -> list[tuple[str, str, list[Any]]]:
    """(op, attribute, values): the op keeps its types where the attribute has such a value."""
    low_dtype(target_dtype)
    return [(op, "mode", ["sum", "mean"]) for op in ("embedding_bag", "ragged_embedding_bag")]
