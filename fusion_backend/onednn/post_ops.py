"""What a primitive does to its result before storing it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fusion_backend.onednn.api import STRICT_MATH, USER_SCRATCHPAD, Api, Arg, Handle
from fusion_backend.onednn.memory import Layout

_ELTWISE_ALGORITHMS = {
    "relu": 32,
    "tanh": 33,
    "elu": 34,
    "square": 35,
    "abs": 36,
    "sqrt": 37,
    "linear": 38,
    "soft_relu": 39,
    "hardsigmoid": 40,
    "logistic": 41,
    "exp": 42,
    "gelu_tanh": 43,
    "swish": 44,
    "log": 45,
    "clip": 46,
    "gelu_erf": 49,
    "mish": 51,
    "hardswish": 52,
}
_BINARY_ALGORITHMS = {"add": 0x1FFF0, "mul": 0x1FFF1, "div": 0x1FFF4, "sub": 0x1FFF5}
_POST_OP_ARG_BASE = 32768


@dataclass(frozen=True)
class Eltwise:
    algorithm: str
    alpha: float = 0.0
    beta: float = 0.0


@dataclass(frozen=True)
class Binary:
    """result = result (algorithm) operand; the operand is the post-op's `Arg.SRC_1`."""

    algorithm: str
    operand: Layout


@dataclass(frozen=True)
class Sum:
    """Adds what the destination held before."""


PostOp: TypeAlias = Eltwise | Binary | Sum


def post_op_arg(index: int, arg: Arg) -> int:
    """The number under which the post-op at `index` takes `arg`."""
    return _POST_OP_ARG_BASE * (index + 1) | arg


def attributes(api: Api, post_ops: Sequence[PostOp]) -> Handle:
    """A primitive's attributes: these post-ops, and scratch memory that the caller provides."""
    chain = api.create("post_ops", "post_ops_create")
    for post_op in post_ops:
        match post_op:
            case Eltwise(name, alpha, beta):
                api.check("post_ops_append_eltwise", chain, _ELTWISE_ALGORITHMS[name], alpha, beta)
            case Binary(name, operand):
                api.check("post_ops_append_binary", chain, _BINARY_ALGORITHMS[name], operand.handle)
            case Sum():
                api.check("post_ops_append_sum", chain, 1.0, 0, 0)
    result = api.create("primitive_attr", "primitive_attr_create")
    api.check("primitive_attr_set_post_ops", result, chain)
    api.check("primitive_attr_set_scratchpad_mode", result, USER_SCRATCHPAD)
    # ONEDNN_DEFAULT_FPMATH_MODE would otherwise lower the precision unseen.
    api.check("primitive_attr_set_fpmath_mode", result, STRICT_MATH)
    return result
