"""The ops of each precision class of the op table. Each function returns a new list."""

from typing import Any

from fusion_backend.ops import OPS, Precision, dtypes


def _ops(*classes: Precision) -> list[str]:
    return [name for name, op in OPS.items() if op.precision in classes]


def low_dtype(target_dtype: Any) -> str:
    if (name := dtypes.name_of(target_dtype)) not in dtypes.LOW_FLOATS:
        raise ValueError(f"target_dtype must be float16 or bfloat16, not {target_dtype!r}")
    return name


def list_lp16_ops(target_dtype: Any) -> list[str]:
    """The ops that get their inputs in the target dtype."""
    low_dtype(target_dtype)
    return _ops(Precision.LOW)


def list_fp32_ops(target_dtype: Any) -> list[str]:
    """The ops that keep their original types."""
    is_narrow = low_dtype(target_dtype) == "float16"
    return _ops(Precision.FLOAT32) + (_ops(Precision.NOT_FLOAT16) if is_narrow else [])


def list_lp16_fp32_ops(target_dtype: Any) -> list[str]:
    """The ops that compute in whatever their input is."""
    is_narrow = low_dtype(target_dtype) == "float16"
    return _ops(Precision.FOLLOW) + ([] if is_narrow else _ops(Precision.NOT_FLOAT16))


def list_widest_type_cast(target_dtype: Any) -> list[str]:
    """The ops that get all their inputs in the widest type among them."""
    low_dtype(target_dtype)
    return _ops(Precision.WIDEST)


def list_conditional_fp32_ops(target_dtype: Any) -> list[tuple[str, str, list[Any]]]:
    """(op, attribute, values): the op keeps its types where the attribute has such a value."""
    low_dtype(target_dtype)
    return [(op, "mode", ["sum", "mean"]) for op in _ops(Precision.FLOAT32_SUMS)]
