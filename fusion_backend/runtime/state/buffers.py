"""A bound model's state. Its owner lets one thread use it at a time."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fusion_backend.graph import Array
from fusion_backend.runtime.views import View


class _Undo(NamedTuple):
    place: int
    old: Array
    window: View | None = None  # None where `old` is the whole buffer
    index: Any = None


class Buffers:
    """Changes count from `commit` on. Each use begins with `roll_back`, which undoes any others.

    That covers a call that raised, Ctrl-C, `warmup`, and the child of a fork in mid-call alike.
    """

    def __init__(self, arrays: Iterable[Array]) -> None:
        self.arrays = [array.copy() for array in arrays]
        self._log: list[_Undo] = []

    def replace(self, place: int, array: Array) -> None:
        self._log.append(_Undo(place, self.arrays[place]))
        self.arrays[place] = array

    def view(self, window: View) -> Array:
        """The `window` of the buffer whose place is its slot."""
        return _through(window, self.arrays[window.slot])

    def prepare(self, window: View, index: Any) -> Array:
        """Like `view`, whose elements at `index` may then be written."""
        array = self.view(window)
        self._log.append(_Undo(window.slot, array[index].copy(), window, index))
        return array

    def commit(self) -> None:
        self._log.clear()

    def roll_back(self) -> None:
        if self._log:
            self._undo(self.arrays)
            self._log.clear()

    def committed(self) -> list[Array]:
        """Copies, as of the last commit."""
        copy = Buffers(self.arrays)
        self._undo(copy.arrays)
        return copy.arrays

    def _undo(self, arrays: list[Array]) -> None:
        """It may be interrupted, and then run again."""
        for place, old, window, index in reversed(self._log):
            if window is None:
                arrays[place] = old.copy()
            else:
                _through(window, arrays[place])[index] = old


_is_dense = functools.lru_cache(View.is_dense)


def _through(window: View, array: Array) -> Array:
    if window.shape == array.shape and _is_dense(window):
        return array
    strides = [stride * array.itemsize for stride in window.strides]
    memory = array.reshape(-1).view(np.uint8)
    return np.ndarray(window.shape, array.dtype, memory, window.offset * array.itemsize, strides)
