"""Parsing attributes, which MXNet writes as Python printed them. Nothing is evaluated."""

import re
import reprlib
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from fusion_backend._util.decline import Decline

Ints: TypeAlias = tuple[int, ...]
Bounds: TypeAlias = tuple[int | None, ...]

_FLAGS = {"true": True, "1": True, "false": False, "0": False}


def _integer(text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,18}L?", text):  # Python 2 put an L after a long
        raise ValueError("a whole number")
    return int(text.removesuffix("L"))


def _real(text: str) -> float:
    try:
        return float(text.removesuffix("L"))
    except ValueError:
        raise ValueError("a number") from None


def _flag(text: str) -> bool:
    if text.lower() not in _FLAGS:
        raise ValueError("True or False")
    return _FLAGS[text.lower()]


_SCALARS: dict[Any, Callable[[str], Any]] = {int: _integer, float: _real, bool: _flag, str: str}


def _parse(kind: Any, text: str) -> Any:
    origin, parts, text = typing.get_origin(kind), typing.get_args(kind), text.strip()
    if origin in (types.UnionType, typing.Union):  # always with None
        return None if text == "None" else _parse(parts[0], text)
    if origin is tuple:  # a lone number is a tuple of one
        inside = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
        inside = inside.strip().removesuffix(",")
        return tuple(_parse(parts[0], item) for item in inside.split(",")) if inside else ()
    if origin is Literal:
        if text not in parts:
            raise ValueError(" or ".join(parts))
        return text
    return _SCALARS[kind](text)


def parse(name: str, kind: Any, text: str) -> Any:
    """The value of attribute `name`, of the type that the annotation `kind` gives."""
    try:
        return _parse(kind, text)
    except ValueError as expected:
        raise Decline(f"its {name} is {reprlib.repr(text)}, where we take {expected}") from None
