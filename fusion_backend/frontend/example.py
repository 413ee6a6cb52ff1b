"""The caller's example: which tensors it holds, and which of them the model reads."""

import copy
import dataclasses
import inspect
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from fusion_backend.calling import arguments
from fusion_backend.calling.arguments import Argument, Arguments, Entries, Fields, Frozen, Items
from fusion_backend.calling.tensors import is_tensor, plain
from fusion_backend.errors import InputError
from fusion_backend.frontend.arrays import to_tensor


@dataclass
class _Reads:
    """What the model did with one mapping."""

    keys: set[Hashable] = field(default_factory=set)
    everything: bool = False


class _Watched(OrderedDict[Any, Any]):
    """Stands in for a mapping of the example, and notes which keys are asked for."""

    __slots__ = ("reads",)

    def __getitem__(self, key: Any) -> Any:
        self.reads.keys.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self.reads.keys.add(key)
        return super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __getattr__(self, name: str) -> Any:
        """A tokenizer's result reads by attribute too."""
        if name == "reads" or name.startswith("__") or name not in self:
            raise AttributeError(name)
        return self[name]

    def __bool__(self) -> bool:
        return super().__len__() > 0

    def __reduce__(self) -> Any:
        return OrderedDict, (list(self.items()),)

    def copy(self) -> Any:
        return OrderedDict(self.items())


def _noting_everything(name: str) -> Any:
    def method(self: _Watched, *args: Any, **kwargs: Any) -> Any:
        self.reads.everything = True
        return getattr(OrderedDict, name)(self, *args, **kwargs)

    return method


for _name in ("__iter__", "__len__", "__reversed__", "keys", "values", "items", "pop", "popitem"):
    setattr(_Watched, _name, _noting_everything(_name))


class Example:
    def __init__(
        self, parameters: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        try:
            parameters.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(
                f"the example does not fit the model's {parameters}: {error}"
            ) from None
        self._parameters, self._count, self._keywords = parameters, len(args), list(kwargs)
        self._values = arguments.bind(parameters, args, kwargs)
        self._places = arguments.bind(parameters, range(len(args)), {k: k for k in kwargs})
        self._reads: dict[str, _Reads] = {}
        self._describe(prune=False)

    def keep_what_was_read(self) -> None:
        """Forget the keys that no run of the model has asked for."""
        self._describe(prune=True)

    def _describe(self, prune: bool) -> None:
        self.names: list[str] = []
        self.tensors: list[torch.Tensor] = []
        self._paths: list[tuple[Any, ...]] = []
        self._prune = prune
        given = {name: self._argument(value, (name,)) for name, value in self._values.items()}
        self.arguments = Arguments(self._parameters, given)

    def _argument(self, value: Any, path: tuple[Any, ...]) -> Argument:
        name = ".".join(map(str, path))
        if is_tensor(value):
            while name in self.names:  # a key may have a dot in it
                name += "_"
            self.names.append(name)
            self.tensors.append(_own_copy(name, value))
            self._paths.append(path)
            return arguments.Tensor(name)
        if isinstance(value, tuple | list):
            return Items(name, tuple(self._argument(x, (*path, i)) for i, x in enumerate(value)))
        if isinstance(value, Mapping):
            reads = self._reads.setdefault(name, _Reads())
            keys = [k for k in value if not self._prune or reads.everything or k in reads.keys]
            entries = {key: self._argument(value[key], (*path, key)) for key in keys}
            return Entries(name, entries, frozenset(reads.keys - set(value)), reads.everything)
        if attributes := _attributes(value):
            return Fields(name, {k: self._argument(x, (*path, k)) for k, x in attributes.items()})
        return Frozen(name, value)

    def call_with(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The example's arguments, with other tensors in them."""
        supply = iter(tensors)
        placed = {
            self._places[name]: self._rebuild(argument, self._values[name], supply)
            for name, argument in self.arguments.given.items()
        }
        return [placed[i] for i in range(self._count)], {k: placed[k] for k in self._keywords}

    def _rebuild(self, argument: Argument, value: Any, supply: Iterator[Any]) -> Any:
        if isinstance(argument, arguments.Tensor):
            return next(supply)
        if isinstance(argument, Items):
            items = [
                self._rebuild(a, x, supply) for a, x in zip(argument.items, value, strict=True)
            ]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(argument, Entries):
            watched = _Watched()
            watched.reads = _Reads() if self._prune else self._reads[argument.name]  # type: ignore[attr-defined]
            for key, entry in argument.entries.items():
                watched[key] = self._rebuild(entry, value[key], supply)
            return watched
        if isinstance(argument, Fields):
            twin = copy.copy(value)
            for name, part in argument.fields.items():
                object.__setattr__(twin, name, self._rebuild(part, getattr(value, name), supply))
            return twin
        return value

    def free_axes(self, dynamic_shapes: Any) -> list[dict[int, Any]]:
        """For each tensor, the axes to leave free, from a specification of torch.export's."""
        if dynamic_shapes is None:
            auto = torch.export.Dim.AUTO
            return [dict.fromkeys(range(tensor.dim()), auto) for tensor in self.tensors]
        if isinstance(dynamic_shapes, tuple | list):
            dynamic_shapes = dict(zip(self._values, dynamic_shapes, strict=False))
        if not isinstance(dynamic_shapes, Mapping):
            raise InputError("dynamic_shapes must be a dict by argument name, or a tuple")
        for name in dynamic_shapes.keys() - self._values.keys():
            raise InputError(f"dynamic_shapes names {name!r}; the example has {list(self._values)}")

        found = []
        for name, path, tensor in zip(self.names, self._paths, self.tensors, strict=True):
            spec: Any = dynamic_shapes
            try:
                for key in path:
                    spec = spec.get(key) if isinstance(spec, Mapping) else spec and spec[key]
                pairs = spec.items() if isinstance(spec, Mapping) else enumerate(spec or ())
                found.append({range(tensor.dim())[axis]: dim for axis, dim in pairs if dim})
            except (TypeError, IndexError):
                raise InputError(f"dynamic_shapes does not fit the input {name!r}") from None
        return found


def _own_copy(name: str, value: Any) -> torch.Tensor:
    """Export would take two arguments that are one tensor to be so in every call."""
    value = plain(name, value)
    tensor = to_tensor(value) if isinstance(value, np.ndarray) else value
    return tensor.clone(memory_format=torch.contiguous_format)


def _attributes(value: Any) -> dict[str, Any]:
    """The attributes of an object that carries tensors."""
    if isinstance(value, nn.Module | type | ModuleType | FunctionType):
        return {}
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    attributes: dict[str, Any] = getattr(value, "__dict__", {})
    return attributes if any(map(is_tensor, torch.utils._pytree.tree_leaves(attributes))) else {}
