"""The caller's example: which tensors it holds, and which of them the model reads."""

import contextlib
import copy
import dataclasses
import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn

from fusion_backend.calling import arguments
from fusion_backend.calling.arguments import (
    Argument,
    Arguments,
    Entries,
    Fields,
    Frozen,
    Items,
    Jagged,
)
from fusion_backend.calling.results import open_container
from fusion_backend.calling.tensors import is_torch, plain
from fusion_backend.errors import InputError
from fusion_backend.fallback.arrays import to_tensor
from fusion_backend.importers.torch import jagged

_Path: TypeAlias = tuple[tuple[Any, int], ...]  # each key on the way to a value, and its position
Shuffle: TypeAlias = Callable[[list[Any]], list[Any]]
_KEYWORDS = "**"  # the name of the mapping that `**kwargs` gets


@dataclass
class _Reads:
    """What the model did with one mapping."""

    keys: set[Hashable] = field(default_factory=set)
    everything: bool = False
    by_position: bool = False


class _Watched(OrderedDict[Any, Any]):
    """Stands in for a mapping of the example, and notes which keys are asked for.

    What only the mapping's own class can answer, such as `output[0]`, is asked of a copy of it.
    """

    __slots__ = ("_original", "_reads")

    def __init__(self, original: Any, reads: _Reads) -> None:
        self._original, self._reads = original, reads

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def _twin(self) -> Any:
        twin = copy.copy(self._original)
        for key, value in super().items():
            twin[key] = value
        return twin

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, slice) and key in self:
            return super().__getitem__(key)
        value = self._twin()[key]
        if isinstance(key, int | slice) and not hasattr(self._original, "__missing__"):
            self._reads.keys.discard(None if isinstance(key, slice) else key)
            self._reads.everything = self._reads.by_position = True
        return value

    def __contains__(self, key: Any) -> bool:
        self._reads.keys.add(key)
        return super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __getattr__(self, name: str) -> Any:
        """A tokenizer's result reads by attribute too."""
        if name.startswith("__") or name in _Watched.__slots__:
            raise AttributeError(name)
        if name in self:
            return self[name]
        if getattr(self._original, name) is None:  # an optional field
            return None
        self._reads.everything = True
        self._reads.by_position |= name == "to_tuple"
        return getattr(self._twin(), name)

    def __bool__(self) -> bool:
        return super().__len__() > 0

    def __reduce__(self) -> Any:
        return OrderedDict, (list(self.items()),)

    def copy(self) -> Any:
        return OrderedDict(self.items())


def _noting_everything(name: str) -> Any:
    def method(self: _Watched, *args: Any, **kwargs: Any) -> Any:
        self._reads.everything = True
        return getattr(OrderedDict, name)(self, *args, **kwargs)

    return method


for _name in ("__iter__", "__len__", "__reversed__", "keys", "values", "items", "pop", "popitem"):
    setattr(_Watched, _name, _noting_everything(_name))


class Example:
    def __init__(
        self, parameters: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        try:
            self.call = parameters.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(
                f"the example does not fit the model's {parameters}: {error}"
            ) from None
        self._parameters, self._count, self._keywords = parameters, len(args), list(kwargs)
        self._values = arguments.bind(parameters, args, kwargs)
        self._places = arguments.bind(parameters, range(len(args)), {k: k for k in kwargs})
        self._reads: dict[str, _Reads] = {}
        self._ordered: Collection[str] = ()
        self._shuffles: dict[str, Shuffle] = {}
        self._describe(prune=False)

    def frozen(self) -> dict[str, Any]:
        """The arguments that hold no tensor. The model gets the caller's own objects for those."""
        given = self.arguments.given.items()
        return {name: self._values[name] for name, x in given if isinstance(x, Frozen)}

    def walked(self) -> list[str]:
        """The names of the mappings whose order the model has seen."""
        names = [name for name, reads in self._reads.items() if reads.everything]
        return [*names, _KEYWORDS] if len(self._spare_keywords()) > 1 else names

    @contextlib.contextmanager
    def shuffled(self, name: str, shuffle: Shuffle) -> Iterator[None]:
        """In this block, `call_with` gives the keys of that mapping in another order."""
        self._shuffles[name] = shuffle
        try:
            yield
        finally:
            del self._shuffles[name]

    def keep_what_was_read(self, ordered: Collection[str]) -> None:
        """Forget the keys that no run has asked for. `ordered` mappings must keep their order."""
        self._ordered = ordered
        self._describe(prune=True)

    def _describe(self, prune: bool) -> None:
        self.names: list[str] = []
        self.tensors: list[torch.Tensor] = []
        self.paths: list[_Path] = []
        self.jagged: list[slice] = []  # the tensors of each such argument, its lengths first
        self._prune = prune
        given = self._parts(self._values, ())
        order = self._spare_keywords() if _KEYWORDS in self._ordered else ()
        self.arguments = Arguments(self._parameters, given, order)

    def _spare_keywords(self) -> tuple[str, ...]:
        return tuple(key for key in self._keywords if key not in self._parameters.parameters)

    def _parts(self, parts: Mapping[Any, Any], path: _Path) -> dict[Any, Argument]:
        return {
            key: self._argument(part, (*path, (key, position)))
            for position, (key, part) in enumerate(parts.items())
        }

    def _argument(self, value: Any, path: _Path) -> Argument:
        name = ".".join(str(key) for key, _ in path)
        if _is_numeric_tensor(value):
            while name in self.names:  # a key may have a dot in it
                name += "_"
            self.names.append(name)
            self.tensors.append(_own_copy(name, value))
            self.paths.append(path)
            return arguments.Tensor(name)
        if jagged.is_jagged(value):
            argument, parts = jagged.describe(name, value), list[Any]()
            argument.read(value, parts)
            self.jagged.append(slice(len(self.tensors), len(self.tensors) + len(parts)))
            self._parts(dict(zip(argument.fields, parts, strict=True)), path)
            return argument
        if isinstance(value, tuple | list):
            keys = getattr(value, "_fields", range(len(value)))
            items = self._parts(dict(zip(keys, value, strict=True)), path)
            return Items(name, tuple(items.values()))
        if isinstance(value, Mapping):
            reads = self._reads.setdefault(name, _Reads())
            keys = [k for k in value if not self._prune or reads.everything or k in reads.keys]
            entries = self._parts({key: value[key] for key in keys}, path)
            absent = frozenset(reads.keys - set(value))
            is_ordered = reads.by_position or name in self._ordered
            return Entries(name, entries, absent, reads.everything, is_ordered)
        if attributes := _attributes(value):
            return Fields(name, self._parts(attributes, path))
        return Frozen(name, _frozen_copy(value))

    def consistent(self, resized: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The example's tensors in other shapes, with lengths that add up to their ids again."""
        tensors = list(resized)
        for part in self.jagged:
            tensors[part] = jagged.consistent(self.tensors[part], tensors[part])
        return tensors

    def call_with(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The example's arguments, with other tensors in them."""
        supply = iter(tensors)
        placed = {
            self._places[name]: self._rebuild(argument, self._values[name], supply)
            for name, argument in self.arguments.given.items()
        }
        spare = self._shuffles.get(_KEYWORDS, list)(list(self._spare_keywords()))
        keywords = [*(key for key in self._keywords if key not in spare), *spare]
        return [placed[i] for i in range(self._count)], {key: placed[key] for key in keywords}

    def _rebuild(self, argument: Argument, value: Any, supply: Iterator[Any]) -> Any:
        if isinstance(argument, arguments.Tensor):
            return next(supply)
        if isinstance(argument, Jagged):
            return jagged.build(argument, *(next(supply) for _ in argument.fields))
        if isinstance(argument, Items):
            items = [
                self._rebuild(a, x, supply) for a, x in zip(argument.items, value, strict=True)
            ]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(argument, Entries):
            watched = _Watched(value, _Reads() if self._prune else self._reads[argument.name])
            for key, entry in argument.entries.items():
                watched[key] = self._rebuild(entry, value[key], supply)
            for key in self._shuffles.get(argument.name, list)(list(argument.entries)):
                watched.move_to_end(key)
            return watched
        if isinstance(argument, Fields):
            twin = copy.copy(value)
            for name, part in argument.fields.items():
                object.__setattr__(twin, name, self._rebuild(part, getattr(value, name), supply))
            return twin
        return value


def _own_copy(name: str, value: Any) -> torch.Tensor:
    """Export would take two arguments that are one tensor to be so in every call."""
    value = plain(name, value)
    tensor = to_tensor(value) if isinstance(value, np.ndarray) else value
    return tensor.clone(memory_format=torch.contiguous_format)


def _is_numeric_tensor(value: Any) -> bool:
    """A dict of columns may have some of text or dates, which the model leaves alone."""
    return is_torch(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def _attributes(value: Any) -> dict[str, Any]:
    """The attributes of a dataclass, or of another object that carries tensors."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    return dict(vars(value)) if _carries_tensors(value) else {}


def _carries_tensors(value: Any, parents: tuple[int, ...] = ()) -> bool:
    if is_torch(value) or isinstance(value, np.ndarray):
        return _is_numeric_tensor(value)
    if isinstance(value, nn.Module) or id(value) in parents:
        return False
    _, _, parts = open_container(value) or (None, None, {})
    return any(_carries_tensors(part, (*parents, id(value))) for part in parts.values())


def _frozen_copy(value: Any) -> Any:
    """A copy if it can be compared, so that a later change to the caller's object shows."""
    if type(value).__hash__ is not None:
        return value
    try:
        twin = copy.deepcopy(value)
        return twin if arguments.same_value(value, twin) else value
    except Exception:
        return value
