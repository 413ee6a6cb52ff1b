"""Elementwise operators. Torch's type promotion becomes explicit casts."""

from collections.abc import Callable
from typing import Any

import torch

from fusion_backend.decline import require
from fusion_backend.frontend.arrays import torch_dtype
from fusion_backend.frontend.aten.table import Type, axis_of, converts, operand
from fusion_backend.graph import Dim, Node
from fusion_backend.graph.build import apply, expand, reshape


def _simple(op: str, *attrs: str) -> Callable[..., Node]:
    """For an operator whose operands come first, and are followed by `attrs`."""

    def convert(out: Type, *args: Any, **keywords: Any) -> Node:
        count = len(args) - len(attrs)
        operands = [operand(value, out.dtype) for value in args[:count]]
        return out.emit(op, *operands, **dict(zip(attrs, args[count:], strict=True)), **keywords)

    return convert


for _name in [
    "relu",
    "sigmoid",
    "tanh",
    "silu",
    "mish",
    "hardswish",
    "hardsigmoid",
    "gelu",
    "abs",
    "neg",
    "square",
    "sqrt",
]:
    converts(_name)(_simple(_name))
for _name in [
    "rsqrt",
    "reciprocal",
    "exp",
    "log",
    "log1p",
    "sin",
    "cos",
    "erf",
    "floor",
    "ceil",
    "round",
    "maximum",
    "minimum",
]:
    converts(_name)(_simple(_name))
for _name in ("and", "or", "xor"):
    converts(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar")(_simple(_name))
    converts(f"__{_name}__.Tensor __{_name}__.Scalar")(_simple(_name))
converts("bitwise_not")(_simple("not"))
converts("special_expit")(_simple("sigmoid"))
converts("max.other")(_simple("maximum"))
converts("min.other")(_simple("minimum"))
converts("mul.Tensor mul.Scalar multiply.Tensor multiply.Scalar")(_simple("mul"))
converts("div.Tensor div.Scalar divide.Tensor true_divide.Tensor true_divide.Scalar")(
    _simple("div")
)
converts("floor_divide floor_divide.Scalar")(_simple("floor_divide"))
converts("remainder.Tensor remainder.Scalar")(_simple("remainder"))
converts("pow.Tensor_Tensor pow.Scalar")(_simple("pow"))
converts("leaky_relu")(_simple("leaky_relu", "slope"))
converts("elu")(_simple("elu", "alpha", "scale", "input_scale"))
converts("softplus")(_simple("softplus", "beta", "threshold"))


def scaled(value: Any, factor: Any, dtype: str) -> Node:
    term = operand(value, dtype)
    return term if factor == 1 else apply("mul", term, operand(factor, dtype))


@converts("add.Tensor add.Scalar")
def _add(out: Type, x: Any, y: Any, alpha: Any = 1) -> Node:
    return out.emit("add", operand(x, out.dtype), scaled(y, alpha, out.dtype))


@converts("sub.Tensor sub.Scalar subtract.Tensor")
def _sub(out: Type, x: Any, y: Any, alpha: Any = 1) -> Node:
    return out.emit("sub", operand(x, out.dtype), scaled(y, alpha, out.dtype))


@converts("rsub.Tensor rsub.Scalar")
def _rsub(out: Type, x: Any, y: Any, alpha: Any = 1) -> Node:
    return _sub(out, y, x, alpha)


@converts("addcmul")
def _addcmul(out: Type, x: Node, a: Node, b: Node, value: Any) -> Node:
    return _add(out, x, apply("mul", scaled(a, value, out.dtype), operand(b, out.dtype)))


@converts("div.Tensor_mode div.Scalar_mode")
def _divide(out: Type, x: Any, y: Any, rounding_mode: str | None) -> Node:
    return _simple(f"{rounding_mode}_divide" if rounding_mode else "div")(out, x, y)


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


@converts("clamp clamp.Tensor clip hardtanh clamp_min clamp_min.Tensor")
def _clamp(out: Type, x: Node, low: Any, high: Any = None) -> Node:
    x = operand(x, out.dtype)
    if not any(isinstance(bound, Node | Dim) for bound in (low, high)):
        return out.emit("clamp", x, min=low, max=high)
    for op, bound in (("maximum", low), ("minimum", high)):
        x = x if bound is None else apply(op, x, operand(bound, out.dtype))
    return x


@converts("clamp_max clamp_max.Tensor")
def _clamp_max(out: Type, x: Node, high: Any) -> Node:
    return _clamp(out, x, None, high)


@converts("relu6")
def _relu6(out: Type, x: Node) -> Node:
    return _clamp(out, x, 0, 6)


@converts("where.self where.ScalarOther where.ScalarSelf where.Scalar")
def _where(out: Type, condition: Node, x: Any, y: Any) -> Node:
    operands = operand(condition, "bool"), operand(x, out.dtype), operand(y, out.dtype)
    return out.emit("where", *operands)


@converts("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(out: Type, x: Node, mask: Node, value: Any) -> Node:
    return _where(out, mask, value, x)


@converts("isnan")
def _isnan(out: Type, x: Node) -> Node:
    return out.emit("isnan", operand(x, x.dtype))


@converts("sign")
def _sign(out: Type, x: Node) -> Node:
    require(out.dtype != "bool", "it takes the sign of a bool")
    above, below = (apply(op, x, operand(0, x.dtype)) for op in ("gt", "lt"))
    return _sub(out, above, below)


@converts("tril")
def _tril(out: Type, x: Node, diagonal: Any, keep: str = "le") -> Node:
    rows, columns = (
        apply("arange", dtype="int64", shape=[size], start=start, step=1)
        for size, start in zip(x.shape[-2:], (diagonal, 0), strict=True)
    )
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
        dtype = str(torch.result_type(_like(x), _like(y))).removeprefix("torch.")
        return operand(apply(op, operand(x, dtype), operand(y, dtype)), out.dtype)

    return convert


def _like(value: Any) -> Any:
    """Something that torch promotes as it would `value`."""
    if isinstance(value, Node):
        return torch.empty((1,) if value.shape else (), dtype=torch_dtype(value.dtype))
    return value.evaluate(dict.fromkeys(value.names, 2**20)) if isinstance(value, Dim) else value


for _name in ("and", "or", "xor", "not"):
    converts(f"logical_{_name}")(_logical(_name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    converts(f"{_name}.Tensor {_name}.Scalar")(_comparison(_name))
