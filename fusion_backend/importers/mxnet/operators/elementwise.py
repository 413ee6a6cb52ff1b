"""Activations, arithmetic, and the operators that inference passes through."""

import functools
from typing import Literal

from fusion_backend._util.decline import require
from fusion_backend.graph import Node, Shape, Size, dims
from fusion_backend.graph.build import apply, cast, constant
from fusion_backend.importers.mxnet.attributes import Ints
from fusion_backend.importers.mxnet.guards import Guards
from fusion_backend.importers.mxnet.operators.table import (
    ANY_DTYPE,
    along,
    axis_of,
    converts,
    with_number,
)
from fusion_backend.importers.mxnet.params_file import DTYPES, working_dtype

_SELU = {"alpha": 1.6732632423543772, "scale": 1.0507009873554805}


def _broadcast(guards: Guards, *shapes: Shape) -> Shape:
    rank, result = max(map(len, shapes)), list[Size]()
    for sizes in zip(*((1,) * (rank - len(x)) + x for x in shapes), strict=True):
        full = max(sizes, key=lambda size: (guards.value(size), size != 1))
        for size in sizes:
            expected = full if size != 1 and guards.value(size) == guards.value(full) else 1
            why = f"the shapes {' and '.join(str(list(x)) for x in shapes)} do not broadcast"
            guards.require(dims.equal(size, expected), why)
        result.append(full)
    return tuple(result)


def _binary(op: str, guards: Guards, x: Node, y: Node) -> Node:
    """A comparison gives 0 or 1 in the dtype of its inputs."""
    return cast(apply(op, x, y, shape=_broadcast(guards, x.shape, y.shape)), x.dtype)


def _scalar(op: str, is_reversed: bool, guards: Guards, x: Node, *, scalar: float) -> Node:
    operands = [x, constant(scalar, x.dtype)]
    return _binary(op, guards, *(operands[::-1] if is_reversed else operands))


# Our op, and its names in MXNet: on two tensors, with a scalar, and with the scalar first.
for _op, _on_tensors, _with_scalar, _reversed in [
    ("add", "elemwise_add _add _plus _Plus broadcast_add broadcast_plus", "_plus _Plus", ""),
    (
        "sub",
        "elemwise_sub _sub _minus _Minus broadcast_sub broadcast_minus",
        "_minus _Minus",
        "_rminus _RMinus",
    ),
    ("mul", "elemwise_mul _mul _Mul broadcast_mul", "_mul _Mul", ""),
    ("div", "elemwise_div _div _Div broadcast_div", "_div _Div", "_rdiv _RDiv"),
    ("pow", "_power _Power broadcast_power", "_power _Power", "_rpower _RPower"),
    ("maximum", "_maximum _Maximum broadcast_maximum", "_maximum _Maximum", ""),
    ("minimum", "_minimum _Minimum broadcast_minimum", "_minimum _Minimum", ""),
    ("eq", "_equal broadcast_equal", "_equal", ""),
    ("ne", "_not_equal broadcast_not_equal", "_not_equal", ""),
    ("gt", "_greater broadcast_greater", "_greater", ""),
    ("ge", "_greater_equal broadcast_greater_equal", "_greater_equal", ""),
    ("lt", "_lesser broadcast_lesser", "_lesser", ""),
    ("le", "_lesser_equal broadcast_lesser_equal", "_lesser_equal", ""),
]:
    converts(_on_tensors)(functools.partial(_binary, _op))
    for _is_reversed, _stems in ((False, _with_scalar), (True, _reversed)):
        _names = (x + ("_scalar" if x.islower() else "Scalar") for x in _stems.split())
        converts(" ".join(_names), ignoring="is_int")(functools.partial(_scalar, _op, _is_reversed))


def _unary(op: str, guards: Guards, x: Node) -> Node:
    return apply(op, x)


for _op in "relu sigmoid tanh abs sqrt rsqrt square reciprocal exp log erf floor ceil".split():
    converts(_op)(functools.partial(_unary, _op))
converts("negative")(functools.partial(_unary, "neg"))


@converts("add_n ElementWiseSum")
def _add_n(guards: Guards, first: Node, *others: Node) -> Node:
    return functools.reduce(functools.partial(_binary, "add", guards), others, first)


@converts("Activation")
def _activation(
    guards: Guards, x: Node, *, act_type: Literal["relu", "sigmoid", "tanh", "softrelu", "softsign"]
) -> Node:
    if act_type == "softrelu":
        return apply("softplus", x, beta=1.0, threshold=20.0)
    if act_type == "softsign":
        return apply("div", x, with_number("add", apply("abs", x), 1))
    return apply(act_type, x)


@converts("LeakyReLU")
def _leaky_relu(
    guards: Guards,
    x: Node,
    gamma: Node | None = None,
    *,
    act_type: Literal["leaky", "prelu", "rrelu", "elu", "selu", "gelu"] = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
) -> Node:
    require((gamma is not None) == (act_type == "prelu"), "prelu, and it alone, takes a gamma")
    if gamma is not None:
        if len(gamma.shape) == 1 < len(x.shape):
            gamma = along(gamma, 1, x)
        scaled = _binary("mul", guards, x, gamma)
        guards.match("its input times gamma", scaled.shape, x.shape)
        return apply("where", with_number("gt", x, 0), x, scaled)
    if act_type == "gelu":
        return apply("gelu", x, approximate="none")
    if act_type in ("elu", "selu"):
        factors = _SELU if act_type == "selu" else {"alpha": slope, "scale": 1.0}
        return apply("elu", x, alpha=factors["alpha"], scale=factors["scale"], input_scale=1.0)
    mean_slope = (lower_bound + upper_bound) / 2
    return apply("leaky_relu", x, slope=mean_slope if act_type == "rrelu" else slope)


@converts("clip")
def _clip(guards: Guards, x: Node, *, a_min: float, a_max: float) -> Node:
    require(a_min <= a_max, "its a_min is above its a_max")
    return apply("clamp", x, min=a_min, max=a_max)


@converts("hard_sigmoid")
def _hard_sigmoid(guards: Guards, x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return apply("clamp", with_number("add", with_number("mul", x, alpha), beta), min=0.0, max=1.0)


@converts("where")
def _where(guards: Guards, condition: Node, x: Node, y: Node) -> Node:
    """A condition of one axis chooses whole rows."""
    guards.match("its third input", y.shape, x.shape)
    is_by_row = len(condition.shape) == 1
    guards.match("its condition", condition.shape, x.shape[:1] if is_by_row else x.shape)
    chosen = along(condition, axis_of(x, 0), x) if is_by_row else condition
    return apply("where", with_number("ne", chosen, 0), x, y, shape=x.shape)


@converts("Cast cast amp_cast", takes=ANY_DTYPE)
def _cast(guards: Guards, x: Node, *, dtype: str) -> Node:
    require(dtype in DTYPES.values(), f"we have no dtype {dtype!r}")
    return cast(x, working_dtype(dtype))


@converts("_copy identity BlockGrad stop_gradient make_loss", takes=ANY_DTYPE)
@converts("MakeLoss", ignoring="grad_scale valid_thresh normalization")
@converts("LinearRegressionOutput MAERegressionOutput", ignoring="grad_scale", has_label=True)
@converts("SVMOutput", ignoring="margin regularization_coefficient use_linear", has_label=True)
def _identity(guards: Guards, x: Node) -> Node:
    return x


converts("LogisticRegressionOutput", ignoring="grad_scale", has_label=True)(
    functools.partial(_unary, "sigmoid")
)


@converts("Dropout", ignoring="p axes")
def _dropout(guards: Guards, x: Node, *, mode: Literal["training"] = "training") -> Node:
    return x


def _filled(
    value: float, guards: Guards, *, shape: Ints, dtype: Literal["float32"] = "float32"
) -> Node:
    """MXNet infers a size of 0, such as a first state's batch, from the readers. We broadcast."""
    return apply("full", dtype=dtype, shape=[size or 1 for size in shape], value=value)


def _filled_like(value: float, guards: Guards, x: Node) -> Node:
    return apply("full", dtype=x.dtype, shape=x.shape, value=value)


for _name, _value in (("zeros", 0.0), ("ones", 1.0)):
    converts(f"_{_name}", ignoring="ctx")(functools.partial(_filled, _value))
    converts(f"{_name}_like")(functools.partial(_filled_like, _value))
