"""The user's objects as JSON. No class is kept: an object becomes a record, or a description."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from fusion_backend.artifact import values
from fusion_backend.artifact.values import Json
from fusion_backend.calling.arguments import Described
from fusion_backend.calling.records import Record
from fusion_backend.calling.results import open_container

_MAX_DEPTH = 8  # of objects within objects, which may well refer to one another


def encode_frozen(value: Any) -> Json:
    """Encode a frozen argument, with which each call's value is compared."""
    return values.encode(value, lambda x: {"described": dataclasses.astuple(Described.of(x))})


def encode_shown(value: Any, on_loss: Callable[[Described], None] = lambda _: None) -> Json:
    """A value that is only shown to the caller. `on_loss` gets each part that keeps no name."""

    def other(x: Any) -> Json:
        if isinstance(x, Record):
            return {"record": {key: values.encode(part, other) for key, part in dict.items(x)}}
        if not (described := Described.of(x)).text:
            on_loss(described)
        return encode_frozen(described)

    return values.encode(_opened(value), other)


def plain_key(key: Hashable) -> Hashable:
    """A member of a StrEnum or an IntEnum finds the entry that is kept under its value."""
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    if isinstance(key, str):
        return str.__str__(key)
    return int(key) if isinstance(key, int) and not isinstance(key, bool) else key


def _opened(value: Any, parents: tuple[int, ...] = (), depth: int = 0) -> Any:
    """With a record of its public attributes for each object, but for keys, which must hash."""
    is_named = isinstance(value, Described) or Described.of(value).text
    if is_named or (opened := open_container(value)) is None:
        return value
    is_object = type(value) not in (tuple, list, dict)
    if id(value) in parents or (is_object and depth == _MAX_DEPTH):
        return Described.of(value)

    def inner(part: Any) -> Any:
        return _opened(part, (*parents, id(value)), depth + is_object)

    _, style, parts = opened
    if style in ("items", "positional"):
        return (list if isinstance(value, list) else tuple)(map(inner, parts.values()))
    if not is_object or not all(type(key) is str for key in parts):
        return {plain_key(key): inner(part) for key, part in parts.items()}
    public = (key for key in parts if style != "attributes" or not key.startswith("_"))
    return Record({key: inner(parts[key]) for key in public})


def decode_object(value: Json) -> Any:
    def other(kind: str, content: Json) -> Any:
        match kind, content:
            case "described", [str(type_name), str(text)]:
                return Described(type_name, text)
            case "record", dict():
                return Record({key: decode_object(x) for key, x in content.items()})
        return values.unknown(kind, content)

    return values.decode(value, other)
