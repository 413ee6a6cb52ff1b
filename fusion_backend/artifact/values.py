"""Python's plain values as JSON, with their types kept, and the checks that every reader needs.

An array is a tuple. What JSON lacks is an object with one key, which names its kind.
"""

import math
import reprlib
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from fusion_backend.errors import ArtifactError
from fusion_backend.graph import Dim, Shape, dims, dtypes

Json: TypeAlias = Any
_T = TypeVar("_T")

_MAX_EXPRESSION = 20_000  # characters
_COLLECTIONS = {"list": list, "set": set, "frozenset": frozenset}
_JSON_NAMES = {dict: "an object", list: "an array", str: "text", int: "a whole number"}


def expect(condition: object, message: str) -> None:
    if not condition:
        raise ArtifactError(message)


def typed(value: Json, kind: type[_T], what: str) -> _T:
    if type(value) is not kind:
        wanted = _JSON_NAMES.get(kind, f"a {kind.__name__}")
        raise ArtifactError(f"{what} is {reprlib.repr(value)}, not {wanted}")
    return value


def part(owner: Json, key: str, kind: type[_T]) -> _T:
    return typed(typed(owner, dict, f"what should have {key!r}").get(key), kind, repr(key))


def tagged(value: Json) -> tuple[str, Json]:
    """The kind and the content of an object with one key."""
    expect(type(value) is dict and len(value) == 1, f"{reprlib.repr(value)} has no kind")
    kind, content = next(iter(value.items()))
    return kind, content


def _unwritable(value: Any) -> NoReturn:
    raise ArtifactError(f"a file cannot hold {reprlib.repr(value)}, a {type(value).__name__}")


def unknown(kind: str, content: Json) -> NoReturn:
    raise ArtifactError(f"{kind!r} is not a kind of value that may stand here")


def encode(value: Any, other: Callable[[Any], Json] = _unwritable) -> Json:
    """`other` encodes what is not plain."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is tuple:
        return [encode(item, other) for item in value]
    if kind in _COLLECTIONS.values():
        items = value if kind is list else sorted(value, key=repr)
        return {kind.__name__: [encode(item, other) for item in items]}
    if kind is dict:
        return {"dict": [encode(pair, other) for pair in value.items()]}
    if kind is Dim:
        return {"size": value.text}
    if kind is complex:
        return {"complex": encode((value.real, value.imag))}
    if kind is bytes:
        return {"bytes": value.hex()}
    if isinstance(value, np.generic) and value.dtype.name in dtypes.PLAIN:
        return {"numpy": encode((value.dtype.name, value.item()))}
    return other(value)


def decode(value: Json, other: Callable[[str, Json], Any] = unknown) -> Any:
    if type(value) is list:
        return tuple([decode(item, other) for item in value])
    if type(value) is not dict:
        return value
    match tagged(value):
        case "float", "nan" | "inf" | "-inf" as text:
            return float(text)
        case kind, list(items) if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](decode(items, other))
        case "dict", list(pairs):
            return dict(decode(pairs, other))
        case "size", text:
            return decode_dim(text)
        case "complex", [_, _] as parts:
            return complex(*decode(parts))
        case "bytes", str(digits):
            return bytes.fromhex(digits)
        case "numpy", [str(dtype), number] if dtype in dtypes.PLAIN:
            with np.errstate(over="ignore"):
                return np.array([decode(number)], dtypes.numbers(dtype)).reshape(())[()]
        case kind, content:
            return other(kind, content)


def decode_dim(text: Json) -> Any:
    """A Dim, or the number that it comes to."""
    expect(len(typed(text, str, "a size")) <= _MAX_EXPRESSION, "a size's expression is too long")
    try:
        return dims.parse(text)
    except ValueError as error:
        raise ArtifactError(str(error)) from None


def encode_shape(shape: Shape) -> Json:
    return [size.text if isinstance(size, Dim) else int(size) for size in shape]


def decode_shape(owner: Json) -> Shape:
    shape = tuple([n if type(n) is int else decode_dim(n) for n in part(owner, "shape", list)])
    expect(
        all(isinstance(n, Dim) or (type(n) is int and n >= 0) for n in shape),
        f"{list(shape)} is not a shape",
    )
    return shape
