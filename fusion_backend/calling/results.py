"""Putting a graph's outputs back into the structure that the model returns."""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, Literal, TypeAlias


@dataclass(frozen=True)
class Output:
    index: int

    def build(self, outputs: Sequence[Any]) -> Any:
        return outputs[self.index]


@dataclass(frozen=True)
class Squeezed(Output):
    """The result of a `squeeze()` with no axis, whose rank thus depends on the call."""

    def build(self, outputs: Sequence[Any]) -> Any:
        return outputs[self.index].squeeze()


@dataclass(frozen=True)
class Number(Output):
    """A Python number, such as a size, which the graph gives as a tensor."""

    def build(self, outputs: Sequence[Any]) -> Any:
        return outputs[self.index].item()


@dataclass(frozen=True)
class Fixed:
    value: Any

    def build(self, outputs: Sequence[Any]) -> Any:
        return self.value if self.value is None else copy.deepcopy(self.value)


# How a class is given its parts: cls(list), cls(*list), cls(dict), cls(**dict), or by attribute.
_Style: TypeAlias = Literal["items", "positional", "entries", "keywords", "attributes"]


@dataclass(frozen=True)
class Container:
    cls: type
    style: _Style
    parts: Mapping[Any, "Result"]

    def build(self, outputs: Sequence[Any]) -> Any:
        if self.style in ("items", "positional"):
            items = [part.build(outputs) for part in self.parts.values()]
            return self.cls(items) if self.style == "items" else self.cls(*items)
        entries = {key: part.build(outputs) for key, part in self.parts.items()}
        if self.style == "attributes":
            built: Any = _blank(self.cls)
            for name, value in entries.items():
                object.__setattr__(built, name, value)
            return built
        return self.cls(entries) if self.style == "entries" else self.cls(**entries)


def _blank(cls: Any) -> Any:
    """An instance whose constructor has not run."""
    return cls.__new__(cls) if issubclass(cls, SimpleNamespace) else object.__new__(cls)


Result: TypeAlias = Output | Fixed | Container


def describe(value: Any, leaf: Callable[[Any], Output | None], parents: Any = ()) -> Result:
    """The structure of `value`. `leaf` takes the things that the graph computes."""
    if (output := leaf(value)) is not None:
        return output
    if (opened := open_container(value)) is None or id(value) in parents:
        return Fixed(value)
    cls, style, parts = opened
    described = {key: describe(part, leaf, (*parents, id(value))) for key, part in parts.items()}
    container = Container(cls, style, described)
    return container if any(outputs_of(container)) else Fixed(value)


def open_container(value: Any) -> tuple[type, _Style, Mapping[Any, Any]] | None:
    """How to build `value` again, and from which parts. None if it has no parts."""
    cls = type(value)
    if isinstance(value, tuple | list):
        return cls, "positional" if hasattr(value, "_fields") else "items", dict(enumerate(value))
    if isinstance(value, Mapping):
        if dataclasses.is_dataclass(value):
            return cls, "keywords", dict(value)
        return cls if cls is OrderedDict or _takes_entries(value) else dict, "entries", dict(value)
    if isinstance(value, type | ModuleType | FunctionType):
        return None
    if hasattr(value, "__dict__"):
        return cls, "attributes", vars(value)
    if dataclasses.is_dataclass(value):
        return (
            cls,
            "attributes",
            {f.name: getattr(value, f.name) for f in dataclasses.fields(value)},
        )
    return None


def _takes_entries(value: Any) -> bool:
    try:
        return list(type(value)(dict(value))) == list(value)
    except Exception:
        return False


def outputs_of(
    result: Result, path: tuple[Hashable, ...] = ()
) -> Iterator[tuple[tuple[Hashable, ...], Output]]:
    """Each output with the keys that lead to it."""
    if isinstance(result, Output):
        yield path, result
    elif isinstance(result, Container):
        fields = getattr(result.cls, "__match_args__", ()) if issubclass(result.cls, tuple) else ()
        for key, part in result.parts.items():
            yield from outputs_of(part, (*path, fields[key] if fields else key))


def output_names(result: Result) -> dict[str, Output]:
    """An output is named by its key path, or where no key leads to it, `output_0` and so on."""
    names: dict[str, Output] = {}
    for number, (path, output) in enumerate(outputs_of(result)):
        has_key = any(isinstance(key, str) for key in path)
        name = ".".join(map(str, path)) if has_key else f"output_{number}"
        names[f"{name}_{number}" if name in names else name] = output
    return names


def transform(result: Result, change: Callable[[Output], Output | None]) -> Result | None:
    """`result` with other outputs. One that becomes None is left out, or is None in a record."""
    if isinstance(result, Output):
        return change(result)
    if isinstance(result, Fixed):
        return result
    parts = {key: transform(part, change) for key, part in result.parts.items()}
    if all(part is None for part in parts.values()):
        return None
    if result.style == "entries" or result.cls in (tuple, list):
        parts = {key: part for key, part in parts.items() if part is not None}
    return dataclasses.replace(result, parts={key: p or Fixed(None) for key, p in parts.items()})
