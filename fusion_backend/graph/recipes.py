"""What is known of the functions in recipes: their names in a file, and which work row by row."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fusion_backend._util.decline import require
from fusion_backend.graph.node import Array

_Function = TypeVar("_Function", bound=Callable[..., Any])
Patch: TypeAlias = Callable[..., tuple[Array, Any, Array] | None]

_BY_NAME: dict[str, Callable[..., Array]] = {}
_NAMES: dict[Callable[..., Array], str] = {}
_ROWWISE: dict[Callable[..., Array], int] = {}
_PATCHES: dict[Callable[..., Array], Patch] = {}


def recipe(name: str) -> Callable[[_Function], _Function]:
    """Give a function for `derived` the name by which a saved file refers to it.

    A loaded model can then take new values for the weights behind its results. Any arguments that
    `functools.partial` binds must be plain data.
    """

    def register(function: _Function) -> _Function:
        _BY_NAME[name], _NAMES[function] = function, name
        return function

    return register


def rowwise(sources: int) -> Callable[[_Function], _Function]:
    """Declare that row i of the result needs only row i of each of the first so many sources."""

    def register(function: _Function) -> _Function:
        _ROWWISE[function] = sources
        return function

    return register


def patched_by(patch: Patch) -> Callable[[_Function], _Function]:
    """For a function that packs rows into another layout: how to change some of them there.

    `patch` gets the packed array, the ids, those rows of each source, and the function's keywords.
    It returns a view of the array, an index and the values to put there, or None if it cannot.
    """

    def register(function: _Function) -> _Function:
        _PATCHES[function] = patch
        return function

    return register


def patch_of(function: Callable[..., Array]) -> Patch | None:
    bound = _as_partial(function)
    patch = _PATCHES.get(bound.func)
    return patch and functools.partial(patch, **bound.keywords)


@dataclass(frozen=True, eq=False)
class Named:
    """A function as a file has it. It is looked up when it is called, as a plugin may be absent."""

    name: str | None  # None for one that has no name
    args: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, function: Callable[..., Array]) -> "Named":
        if isinstance(function, Named):
            return function
        bound = _as_partial(function)
        if (name := _NAMES.get(bound.func)) is None:
            return cls(None)
        return cls(name, bound.args, tuple(bound.keywords.items()))

    def __call__(self, *arrays: Array) -> Array:
        require(self.name is not None, "the file could not hold how a constant is made from it")
        require(self.name in _BY_NAME, f"no installed plugin has the recipe {self.name!r}")
        return _BY_NAME[str(self.name)](*self.args, *arrays, **dict(self.keywords))


def rowwise_sources(function: Callable[..., Array]) -> int:
    """How many of its first sources the function reads row by row."""
    if isinstance(function, Named):
        return _ROWWISE.get(_BY_NAME[function.name], 0) if function.name in _BY_NAME else 0
    return _ROWWISE.get(_as_partial(function).func, 0)


def _as_partial(function: Callable[..., Array]) -> "functools.partial[Array]":
    return function if isinstance(function, functools.partial) else functools.partial(function)


recipe("cast")(rowwise(1)(np.asarray))  # to the dtype of the constant
recipe("ones_like")(np.ones_like)


@recipe("clip_rows")
@rowwise(1)
def clipped_rows(table: Array, max_norm: float, order: float) -> Array:
    """The rows of an embedding that has a `max_norm`, as torch scales them."""
    wide = table.astype(np.promote_types(np.float32, table.dtype), copy=False)
    norms = np.linalg.norm(wide, order, axis=1, keepdims=True).astype(table.dtype).astype(float)
    return np.asarray(
        wide * np.where(norms > max_norm, max_norm / (norms + 1e-7), 1).astype(wide.dtype)
    )
