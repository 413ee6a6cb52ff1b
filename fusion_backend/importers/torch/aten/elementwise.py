"""Elementwise operators. Torch's type promotion becomes explicit casts."""

import math
from collections.abc import Callable
from typing import Any

import torch

from fusion_backend._util.decline import require
from fusion_backend.fallback.arrays import torch_dtype
from fusion_backend.graph import Dim, Node, dtypes
from fusion_backend.graph.build import apply, expand, reshape
from fusion_backend.importers.torch.aten.table import (
    Type,
    axis_of,
    combine,
    converts,
    count_to,
    in_float32,
    nearest,
    operand,
    rounded,
)
from fusion_backend.ops import OPS


def _simple(op: str, *attrs: str) -> Callable[..., Node]:
    """For an operator whose operands come first, and are followed by `attrs`."""

    def convert(out: Type, *args: Any, **keywords: Any) -> Node:
        count = len(args) - len(attrs)
        operands = [rounded(value, out.dtype) for value in args[:count]]
        return out.emit(op, *operands, **dict(zip(attrs, args[count:], strict=True)), **keywords)

    return convert


def _scaling(op: str) -> Callable[..., Node]:
    """For a product or a quotient, whose second operand torch does not round if it is a scalar."""

    def convert(out: Type, x: Any, y: Any) -> Node:
        is_other_scalar = isinstance(y, Node) and not y.shape and y.dtype != out.dtype
        dtype = "float32" if is_other_scalar and out.dtype in dtypes.LOW_FLOATS else out.dtype
        return out.emit(op, rounded(x, out.dtype), operand(y, dtype))

    return convert


# A function of one tensor is converted from the operator of its own name.
for _name, _op in OPS.items():
    is_function = _op.kind == "elementwise" and _op.input_names == ["input"] and not _op.results[0]
    if is_function and not _op.attrs and hasattr(torch.ops.aten, _name):
        converts(_name)(_simple(_name))
for _name in ("gelu", "maximum", "minimum"):
    converts(_name)(_simple(_name))
for _name in ("and", "or", "xor"):
    converts(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar")(_simple(_name))
    converts(f"__{_name}__.Tensor __{_name}__.Scalar")(_simple(_name))
for _name in ("left", "right"):
    for _spelling in (f"bitwise_{_name}_shift", f"__{_name[0]}shift__"):
        _scalar = "Scalar" if "__" in _spelling else "Tensor_Scalar"
        converts(f"{_spelling}.Tensor {_spelling}.{_scalar}")(_simple(f"{_name}_shift"))
    converts(f"bitwise_{_name}_shift.Scalar_Tensor")(_simple(f"{_name}_shift"))
converts("bitwise_not")(_simple("not"))
converts("absolute")(_simple("abs"))
converts("negative")(_simple("neg"))
converts("special_erf")(_simple("erf"))
converts("special_expit")(_simple("sigmoid"))
converts("max.other")(_simple("maximum"))
converts("min.other")(_simple("minimum"))
converts("mul.Tensor mul.Scalar multiply.Tensor multiply.Scalar")(_scaling("mul"))
converts("div.Tensor div.Scalar divide.Tensor true_divide.Tensor true_divide.Scalar")(
    _scaling("div")
)
converts("floor_divide floor_divide.Scalar")(_scaling("floor_divide"))
converts("remainder.Tensor remainder.Scalar")(_simple("remainder"))
converts("fmod.Tensor fmod.Scalar")(_simple("fmod"))
converts("pow.Tensor_Tensor pow.Scalar")(_simple("pow"))
converts("leaky_relu")(_simple("leaky_relu", "slope"))
converts("elu")(_simple("elu", "alpha", "scale", "input_scale"))
converts("softplus")(_simple("softplus", "beta", "threshold"))


def scaled(value: Any, factor: Any, dtype: str) -> Node:
    term = rounded(value, dtype)
    return term if factor == 1 else combine("mul", term, factor)


@converts("add.Tensor add.Scalar")
def _add(out: Type, x: Any, y: Any, alpha: Any = 1) -> Node:
    return out.emit("add", rounded(x, out.dtype), scaled(y, alpha, out.dtype))


@converts("sub.Tensor sub.Scalar subtract.Tensor")
def _sub(out: Type, x: Any, y: Any, alpha: Any = 1) -> Node:
    return out.emit("sub", rounded(x, out.dtype), scaled(y, alpha, out.dtype))


@converts("rsub.Tensor rsub.Scalar")
def _rsub(out: Type, x: Any, y: Any, alpha: Any = 1) -> Node:
    return _sub(out, y, x, alpha)


@converts("addcmul")
@in_float32
def _addcmul(out: Type, x: Node, a: Node, b: Node, value: Any) -> Node:
    return _add(out, x, apply("mul", scaled(a, value, out.dtype), operand(b, out.dtype)))


@converts("addcdiv")
@in_float32
def _addcdiv(out: Type, x: Node, a: Node, b: Node, value: Any) -> Node:
    return _add(out, x, combine("div", scaled(a, value, out.dtype), b))


@converts("lerp.Scalar lerp.Tensor")
@in_float32
def _lerp(out: Type, *args: Any) -> Node:
    start, end, weight = (operand(value, out.dtype) for value in args)
    is_near_start = combine("lt", apply("abs", weight), 0.5)  # torch goes from the nearer end
    weight = apply("where", is_near_start, weight, combine("sub", weight, 1))
    step = apply("mul", weight, apply("sub", end, start))
    return out.emit("add", apply("where", is_near_start, start, end), step)


@converts("expm1")
@in_float32
def _expm1(out: Type, x: Node) -> Node:
    x = operand(x, out.dtype)  # exp(x) - 1 would lose all the digits of a small x
    return out.emit(
        "mul", apply("tanh", combine("mul", x, 0.5)), combine("add", apply("exp", x), 1)
    )


@converts("trunc fix")
def _trunc(out: Type, x: Node) -> Node:
    return _simple("trunc_divide")(out, x, 1)


@converts("log_sigmoid")
@in_float32
def _log_sigmoid(out: Type, x: Node) -> Node:
    x = operand(x, out.dtype)
    tail = apply("log1p", apply("exp", apply("neg", apply("abs", x))))
    return out.emit("sub", combine("minimum", x, 0), tail)


@converts("logit")
@in_float32
def _logit(out: Type, x: Node, eps: float | None) -> Node:
    require(eps is None or eps <= 0.5, "its bounds cross")
    x = operand(x, out.dtype) if eps is None or eps < 0 else _clamp(out, x, eps, 1 - eps)
    return out.emit("log", apply("div", x, _rsub(out, x, 1)))


@converts("threshold")
def _threshold(out: Type, x: Node, threshold: Any, value: Any) -> Node:
    return _where(out, combine("le", x, threshold), value, x)


@converts("hardshrink")
def _hardshrink(out: Type, x: Node, width: Any) -> Node:
    return _where(out, combine("le", apply("abs", x), rounded(width, x.dtype)), 0, x)


@converts("softshrink")
def _softshrink(out: Type, x: Node, width: Any) -> Node:
    rounds_width = torch.__version__ >= "2.14"
    return _shrink(out, x, nearest(width, x.dtype) if rounds_width else width)


@in_float32
def _shrink(out: Type, x: Node, width: Any) -> Node:
    return _sub(out, x, _clamp(out, x, -width, width))


@converts("div.Tensor_mode div.Scalar_mode")
def _divide(out: Type, x: Any, y: Any, rounding_mode: str | None) -> Node:
    return _scaling(f"{rounding_mode}_divide" if rounding_mode else "div")(out, x, y)


@converts("pow.Tensor_Scalar")
def _pow(out: Type, x: Node, exponent: Any) -> Node:
    # Torch takes these by other routes than pow, and so differs from it on -0 and -inf.
    if op := {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent):
        return _simple(op)(out, x)
    return _simple("pow")(out, x, exponent)


@converts("selu")
def _selu(out: Type, x: Node) -> Node:
    x = operand(x, out.dtype)
    return out.emit("elu", x, alpha=1.6732632423543772, scale=1.0507009873554805, input_scale=1)


@converts("celu")
def _celu(out: Type, x: Node, alpha: float) -> Node:
    return out.emit("elu", operand(x, out.dtype), alpha=alpha, scale=1, input_scale=1 / alpha)


@converts("prelu")
def _prelu(out: Type, x: Node, weight: Node) -> Node:
    channels = (*weight.shape, *[1] * (len(x.shape) - 2)) if len(x.shape) > 1 else ()
    slope = reshape(operand(weight, out.dtype), channels)
    return out.emit("where", apply("gt", x, operand(0, out.dtype)), x, apply("mul", x, slope))


@converts("glu")
def _glu(out: Type, x: Node, dim: int) -> Node:
    x, axis, half = operand(x, out.dtype), axis_of(x, dim), out.shape[dim]
    value = out.emit("slice", x, axis=axis, start=0, stop=half, step=1)
    gate = out.emit("slice", x, axis=axis, start=half, stop=None, step=1)
    return out.emit("mul", value, apply("sigmoid", gate))


@converts("clamp clamp.Tensor clip clip.Tensor clamp_min clamp_min.Tensor")
def _clamp(out: Type, x: Node, low: Any, high: Any = None) -> Node:
    x = operand(x, out.dtype)
    if not any(isinstance(bound, Node | Dim) for bound in (low, high)):
        return out.emit("clamp", x, min=nearest(low, out.dtype), max=nearest(high, out.dtype))
    for op, bound in (("maximum", low), ("minimum", high)):
        x = x if bound is None else apply(op, x, rounded(bound, out.dtype))
    return x


@converts("clamp_max clamp_max.Tensor")
def _clamp_max(out: Type, x: Node, high: Any) -> Node:
    return _clamp(out, x, None, high)


@converts("hardtanh")
def _hardtanh(out: Type, x: Node, *bounds: Any) -> Node:
    if out.dtype in dtypes.INTEGERS:  # which it keeps, where `clamp` would give floats
        bounds = tuple(int(bound) if isinstance(bound, float) else bound for bound in bounds)
    return _clamp(out, x, *bounds)


@converts("relu6")
def _relu6(out: Type, x: Node) -> Node:
    return _clamp(out, x, 0, 6)


@converts("where.self where.ScalarOther where.ScalarSelf where.Scalar")
def _where(out: Type, condition: Node, x: Any, y: Any) -> Node:
    choices = (rounded(_number_of(choice), out.dtype) for choice in (x, y))
    return expand(apply("where", operand(condition, "bool"), *choices, dtype=out.dtype), out.shape)


def _number_of(value: Any) -> Any:
    """A tensor that is filled with one number, as a scalar, which patterns can read."""
    return value.replace(shape=()) if isinstance(value, Node) and value.op == "full" else value


@converts("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(out: Type, x: Node, mask: Node, value: Any) -> Node:
    return _where(out, mask, value, x)


@converts("isnan")
def _isnan(out: Type, x: Node) -> Node:
    return out.emit("isnan", operand(x, x.dtype))


@converts("isinf")
def _isinf(out: Type, x: Node, op: str = "eq") -> Node:
    x = operand(x, "float64" if x.dtype == "float64" else "float32")
    return combine(op, apply("abs", x), math.inf)


@converts("isfinite")
def _isfinite(out: Type, x: Node) -> Node:
    return _isinf(out, x, "lt")


@converts("nan_to_num")
def _nan_to_num(out: Type, x: Node, nan: Any, highest: Any, lowest: Any) -> Node:
    require(x.dtype in dtypes.FLOATS, "it has no NaN to replace")
    largest, result = torch.finfo(torch_dtype(x.dtype)).max, x
    for sign, given in ((1, highest), (-1, lowest)):
        is_infinite = combine("eq", x, sign * math.inf)
        result = _where(out, is_infinite, sign * largest if given is None else given, result)
    return _where(out, apply("isnan", x), nan or 0, result)


@converts("sign")
def _sign(out: Type, x: Node) -> Node:
    require(out.dtype != "bool", "it takes the sign of a bool")
    above, below = (apply(op, x, operand(0, x.dtype)) for op in ("gt", "lt"))
    return _sub(out, above, below)


@converts("tril")
def _tril(out: Type, x: Node, diagonal: Any, keep: str = "le") -> Node:
    rows, columns = count_to(x.shape[-2], start=diagonal), count_to(x.shape[-1])
    return _where(out, apply(keep, columns, reshape(rows, (*rows.shape, 1))), x, 0)


@converts("triu")
def _triu(out: Type, x: Node, diagonal: Any) -> Node:
    return _tril(out, x, diagonal, "ge")


def _logical(op: str) -> Callable[..., Node]:
    def convert(out: Type, *args: Node) -> Node:
        return expand(operand(apply(op, *(operand(x, "bool") for x in args)), out.dtype), out.shape)

    return convert


def _comparison(op: str) -> Callable[..., Node]:
    def convert(out: Type, x: Node, y: Any) -> Node:
        dtype = common_dtype(x, y)
        return operand(apply(op, operand(x, dtype), rounded(y, dtype)), out.dtype)

    return convert


def common_dtype(x: Any, y: Any) -> str:
    """That in which torch compares two tensors or numbers."""
    return dtypes.name_of(torch.result_type(_like(x), _like(y)))


def _like(value: Any) -> Any:
    """Something that torch promotes as it would `value`."""
    if isinstance(value, Node):
        return torch.empty((1,) if value.shape else (), dtype=torch_dtype(value.dtype))
    return value.evaluate(dict.fromkeys(value.names, 2**20)) if isinstance(value, Dim) else value


_COMPARISONS = {
    "eq": "eq",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}

for _name in ("and", "or", "xor", "not"):
    converts(f"logical_{_name}")(_logical(_name))
for _name, _alias in _COMPARISONS.items():
    converts(f"{_name}.Tensor {_name}.Scalar {_alias}.Tensor {_alias}.Scalar")(_comparison(_name))
