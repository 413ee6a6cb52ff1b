"""The table of operators, and what their converters share.

A converter takes the guards and the node's inputs by position. Its keyword-only parameters are the
operator's attributes, with MXNet's defaults, and their annotations say how each is parsed. An
attribute that it does not list is refused, unless it is known to have no effect on inference.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from fusion_backend._util.decline import Decline, require
from fusion_backend.graph import Node, Shape
from fusion_backend.graph.build import apply, constant, reshape
from fusion_backend.importers.mxnet.attributes import parse
from fusion_backend.importers.mxnet.guards import Guards

# Notes for the optimizer or the executor, which any node may carry.
_NOTE = re.compile(
    r"__.*__|.*(lr_mult|wd_mult|ctx_group|force_mirroring|mirror_stage|profiler_scope)"
    r"|cudnn_off|cudnn_tune|workspace|num_args"
)

_Converter = TypeVar("_Converter", bound=Callable[..., Any])


class Csr(NamedTuple):
    """A sparse input. Row i has the entries from `offsets[i]` to `offsets[i + 1]`."""

    ids: Node
    values: Node
    offsets: Node
    shape: Shape
    dtype: str = "CSR"


Value: TypeAlias = Node | Csr


@dataclass(frozen=True)
class Operator:
    convert: Callable[..., Node | Sequence[Node]]
    signature: inspect.Signature
    ignored: frozenset[str]  # the attributes that only training reads
    takes: frozenset[str]  # the dtypes of its inputs
    has_label: bool  # as its second input, which only training reads

    def __call__(
        self, guards: Guards, inputs: Sequence[Value], attrs: Mapping[str, str]
    ) -> Sequence[Node]:
        for value in inputs:
            require(value.dtype in self.takes, f"we do not run it on {value.dtype} inputs")
        parsed = {}
        for name, text in attrs.items():
            parameter = self.signature.parameters.get(name)
            if parameter and parameter.kind is parameter.KEYWORD_ONLY:
                parsed[name] = parse(name, parameter.annotation, text)
            elif name not in self.ignored and not _NOTE.fullmatch(name):
                raise Decline(f"we do not know its attribute {name!r}")
        try:
            self.signature.bind(guards, *inputs, **parsed)
        except TypeError as error:
            raise Decline(f"its inputs or attributes are wrong: {error}") from None
        results = self.convert(guards, *inputs, **parsed)
        return [results] if isinstance(results, Node) else results


OPERATORS: dict[str, Operator] = {}
ANY_DTYPE = "float32 uint8 int8 int32 int64 bool"


def converts(
    names: str, *, ignoring: str = "", takes: str = "float32", has_label: bool = False
) -> Callable[[_Converter], _Converter]:
    """Give each of `names` a row of the table."""

    def register(converter: _Converter) -> _Converter:
        sets = frozenset(ignoring.split()), frozenset(takes.split())
        row = Operator(converter, inspect.signature(converter), *sets, has_label)
        OPERATORS.update(dict.fromkeys(names.split(), row))
        return converter

    return register


def axis_of(x: Node, axis: int, extra: int = 0) -> int:
    rank = len(x.shape) + extra
    require(-rank <= axis < rank, f"its input of shape {list(x.shape)} has no axis {axis}")
    return axis % rank


def with_number(op: str, x: Node, number: float) -> Node:
    return apply(op, x, constant(number, x.dtype))


def along(vector: Node, axis: int, x: Node) -> Node:
    """`vector`, shaped to broadcast along that axis of `x`."""
    return reshape(vector, (*vector.shape, *[1] * (len(x.shape) - axis - 1)))
