"""A node: one op, and the value that it computes."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import numpy as np

from fusion_backend.ops import ALL_OPS, Kind, dtypes
from fusion_backend.ops.dims import Shape

if TYPE_CHECKING:
    from fusion_backend.graph.graph import Graph

Array: TypeAlias = np.ndarray[Any, Any]

_serials = itertools.count()
_reads: ContextVar[list["Node"] | None] = ContextVar("reads", default=None)


class _Attrs(dict[str, Any]):
    """A dict that refuses change, and unlike a mapping proxy can be pickled."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a node's attributes cannot be changed")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return _Attrs, (dict(self),)


@dataclass(frozen=True)
class Fusion:
    """What a fused node replaced, and how it runs."""

    pattern: str
    subgraph: "Graph"
    body: "Graph"
    kernel: Callable[..., Any] | None
    assumed: tuple["Node", ...] = ()  # constants on whose values the body or the kernel may rely


class Formula:
    """A recipe's function that is a graph, with an input for each source and one output."""

    def __init__(self, graph: "Graph") -> None:
        self._graph = graph

    @property
    def graph(self) -> "Graph":
        return self._graph


@dataclass(frozen=True)
class Recipe:
    """How a constant is made from others, and so in the end from the model's named weights."""

    function: Callable[..., Array] | Formula  # of the values of the sources
    sources: tuple["Node", ...]
    note: str = ""  # which the report shows beside the step that reads the constant


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Node:
    """Immutable, and equal to itself alone. Inputs and constants are nodes too."""

    op: str
    inputs: tuple["Node", ...]
    attrs: Mapping[str, Any]
    dtype: str
    shape: Shape
    name: str = ""
    module_path: str = ""
    _fusion: Fusion | None = None
    _autocast_off: bool = False  # the model computed it in a block that turns autocast off
    # A constant has data, a recipe or both. With neither, it is a weight that is not held.
    _data: Array | None = None
    _recipe: Recipe | None = None
    _group: int | None = None  # in a lowered graph: only nodes of one group may share a kernel
    # A node is made after its inputs, so the order of making is an order to compute in.
    _serial: int = field(init=False, default_factory=_serials.__next__)

    def __post_init__(self) -> None:
        if type(self.attrs) is not _Attrs:
            object.__setattr__(self, "attrs", _Attrs(self.attrs))

    def __repr__(self) -> str:
        return f"<Node {self.name or self.op}: {self.dtype}{list(self.shape)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Node, tuple(getattr(self, part.name) for part in fields(self) if part.init)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @property
    def subgraph(self) -> "Graph | None":
        """What a fused node replaced."""
        return self._fusion.subgraph if self._fusion else None

    @property
    def kind(self) -> Kind:
        """The op's family: elementwise, view, reduction, source or other."""
        return ALL_OPS[self.op].kind if self.op in ALL_OPS else "other"

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def value(self) -> Array:
        """A constant's data, read-only. A derived constant is computed each time."""
        if (reads := _reads.get()) is not None:
            reads.append(self)
        array = (self._computed() if self._data is None else self._data).view()
        array.flags.writeable = False
        return array

    def _computed(self) -> Array:
        if self._recipe is None or isinstance(self._recipe.function, Formula):
            why = "is a weight that is not held" if self.is_constant else "is not a constant"
            raise ValueError(f"{self.name or self.op} {why}")
        with np.errstate(all="ignore"):
            result = self._recipe.function(*(source.value for source in self._recipe.sources))
        if result.shape != self.shape:
            raise ValueError(f"a constant derived from {self.name} is not of shape {self.shape}")
        return dtypes.encoded(result, self.dtype)

    def input(self, name: str) -> "Node":
        """The input that the op table calls `name`."""
        if (node := self.optional_input(name)) is None:
            raise KeyError(f"{self.name or self.op} has no {name}")
        return node

    def optional_input(self, name: str) -> "Node | None":
        """Like `input`, with None for one that is absent, such as a bias."""
        names = ALL_OPS[self.op].input_names if self.op in ALL_OPS else []
        if name not in names:
            raise KeyError(f"{self.op} takes no input {name!r}; it takes {names}")
        index = names.index(name)
        return self.inputs[index] if index < len(self.inputs) else None

    def replace(self, **changes: Any) -> "Node":
        """A new node that differs in the given fields."""
        return replace(self, **changes)


@contextlib.contextmanager
def noting_reads() -> Iterator[list[Node]]:
    """The list gets each constant whose `value` this thread reads in the block."""
    reads: list[Node] = []
    token = _reads.set(reads)
    try:
        yield reads
    finally:
        _reads.reset(token)


def reads_if_used(rule: Callable[..., Node | None]) -> Callable[..., Node | None]:
    """`rule`, whose reads are noted only where it makes a node. If not, it relied on no value."""
    if (reads := _reads.get()) is None:
        return rule

    def noted(*arguments: Any) -> Node | None:
        count = len(reads)
        if (made := rule(*arguments)) is None:
            del reads[count:]
        return made

    return noted
