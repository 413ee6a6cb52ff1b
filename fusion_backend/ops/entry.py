"""What an entry of the op table holds, and the checks that its rules share."""

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from fusion_backend.ops import dtypes
from fusion_backend.ops.dims import Dim, Shape, equal

if TYPE_CHECKING:
    from fusion_backend.graph import Node

Kind: TypeAlias = Literal["elementwise", "view", "reduction", "source", "other"]
# A shape whose sizes may be free, or be known. The rules work alike on both.
AnyShape: TypeAlias = tuple[Any, ...]
# From the shape that the node claims, its inputs' shapes and its attributes, to its result's shape,
# or a list with one for each result. It raises ValueError where those cannot fit together.
ShapeRule: TypeAlias = Callable[..., Any]
# For a node, the position of an input and an axis of that input: the axis of the result that it
# becomes, if each slice of the result along it is computed from that slice of the input alone.
AxisRule: TypeAlias = Callable[["Node", int, int], int | None]


class Precision(enum.Enum):
    """What mixed precision does with an op by default."""

    LOW = "16 bits"
    FLOAT32 = "float32"  # it sums many terms, or turns a small error into a large one
    FLOAT32_SUMS = "float32 where it sums"
    NOT_FLOAT16 = "its input's, but not float16"  # whose range it leaves
    WIDEST = "its widest input's"
    FOLLOW = "its input's"


class Attribute(NamedTuple):
    accepts: Callable[[Any], bool]
    may_be_free: bool = False  # whether a free size may stand for a number in it


def _is_whole(x: Any) -> bool:
    is_integer = type(x) is not bool and isinstance(x, Integral)
    # Both bounds fit in 64 bits: to compare a plan's open size with more would fix that size.
    most = (1 << 63) - 1
    return isinstance(x, Dim) or (is_integer and (0 <= x <= most or -most <= x + 1 <= 0))


def _is_real(x: Any) -> bool:
    return isinstance(x, bool | float | np.floating) or _is_whole(x)


def wholes(lowest: int = -(1 << 31)) -> Attribute:
    def fits(n: Any) -> bool:
        return isinstance(n, Dim) or (_is_whole(n) and lowest <= n < 1 << 31)

    return Attribute(lambda x: type(x) in (tuple, list) and all(map(fits, x)))


def one_of(*choices: Any) -> Attribute:
    return Attribute(lambda x: any(type(x) is type(choice) and x == choice for choice in choices))


def optional(attribute: Attribute) -> Attribute:
    return attribute._replace(accepts=lambda x: x is None or attribute.accepts(x))


def free(attribute: Attribute) -> Attribute:
    return attribute._replace(may_be_free=True)


WHOLE, REAL, FLAG = Attribute(_is_whole), Attribute(_is_real), one_of(False, True)
NUMBER = Attribute(lambda x: _is_real(x) or isinstance(x, complex))

# What may follow the name of an input, or stand for a result, that is not of the op's own dtype.
DTYPES: dict[str, Collection[str]] = {
    "ids": {"int32", "int64"},
    "integers": dtypes.INTEGERS,
    "bytes": dtypes.BYTES,
    "mask": dtypes.FLOATS | {"bool"},
    "rows": dtypes.BYTES | {"float32"},
    **{name: {name} for name in ("bool", "int8", "int64", "float32")},
}


class Input(NamedTuple):
    name: str
    dtype: str  # a key of DTYPES, "any", or "" for the op's own
    arity: str  # "" for one, "?" if it may be absent, or "+" for one or more


@dataclass(frozen=True)
class Op:
    kind: Kind
    inputs: tuple[Input, ...]
    attrs: Mapping[str, Attribute]
    results: tuple[str, ...]  # a dtype for each, as `Input` has it. Several make the node a tuple
    shape: ShapeRule
    axis: AxisRule
    precision: Precision
    traits: frozenset[str]  # `ops/__init__.py` says what each means
    meaning: str
    since: int  # the first version of the file format that can hold it

    @property
    def input_names(self) -> list[str]:
        return [x.name for x in self.inputs if x.arity != "+"]

    def takes(self, count: int) -> bool:
        is_open = any(x.arity == "+" for x in self.inputs)
        required = sum(x.arity != "?" for x in self.inputs)
        return required <= count and (is_open or count <= len(self.inputs))

    def input_at(self, position: int) -> Input:
        return self.inputs[min(position, len(self.inputs) - 1)]


OPS: dict[str, Op] = {}


def define(
    names: str,
    inputs: str = "input",
    attrs: Mapping[str, Attribute] | None = None,
    *,
    shape: ShapeRule,
    axis: AxisRule,
    kind: Kind = "other",
    results: str = "",
    precision: Precision = Precision.FOLLOW,
    traits: str = "",
    meaning: str = "",
    since: int = 1,
) -> None:
    """Add an entry for each of `names`. `inputs` reads as "weight indices:ids scales?" does."""
    parts = kind, parse_inputs(inputs), attrs or {}, tuple(results.split(",")), shape, axis
    entry = Op(*parts, precision, frozenset(traits.split()), meaning, since)
    OPS.update(dict.fromkeys(names.split(), entry))


def parse_inputs(words: str) -> tuple[Input, ...]:
    bare = [(word.rstrip("?+"), word) for word in words.split()]
    return tuple(Input(*x.partition(":")[::2], word.removeprefix(x)) for x, word in bare)


def check(condition: object, message: str, *values: Any) -> None:
    """The message gets `values` in its braces, as lists where they are shapes."""
    if not condition:
        raise ValueError(message.format(*(list(x) if type(x) is tuple else x for x in values)))


def check_fit(condition: object, *shapes: AnyShape) -> None:
    check(condition, "it cannot take the shapes " + ", ".join(["{}"] * len(shapes)), *shapes)


def check_axes(x: AnyShape, *axes: int) -> None:
    are_sorted = list(axes) == sorted(set(axes))
    check(are_sorted and all(0 <= axis < len(x) for axis in axes), "{} has no axes {}", x, axes)


def alike(first: AnyShape, *others: AnyShape) -> bool:
    """Whether the shapes may be equal."""
    return all(len(x) == len(first) and all(map(equal, x, first)) for x in others)


def with_axis(x: AnyShape, axis: int, *sizes: Any) -> AnyShape:
    """`x` with any number of sizes in place of that of `axis`."""
    check_axes(x, axis)
    return (*x[:axis], *sizes, *x[axis + 1 :])


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(x)) + tuple(x) for x in shapes), strict=True):
        first, *others = [size for size in sizes if size != 1] or [1]
        check_fit(all(equal(first, size) for size in others), *shapes)
        result.append(first)
    return tuple(result)


def same_shape(claimed: AnyShape, x: AnyShape, *others: AnyShape, **attrs: Any) -> AnyShape:
    return x


def from_the_right(node: "Node", position: int, axis: int) -> int:
    """The axis rule of what broadcasts its inputs."""
    return axis + len(node.shape) - len(node.inputs[position].shape)


def no_axis(node: "Node", position: int, axis: int) -> None:
    return None


def all_but(mixed: Callable[["Node"], Sequence[int]]) -> AxisRule:
    """The axis rule that keeps each axis of the first input, except those that `mixed` gives."""
    return lambda node, position, axis: None if position or axis in mixed(node) else axis
