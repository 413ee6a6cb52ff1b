"""Strided windows on a plan's buffers. Slicing, permuting and broadcasting one costs no step."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from fusion_backend.runtime.sizes import maximum, minimum


class ShapeError(ValueError):
    """The sizes of a call do not fit an op."""


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides that leave no gap. `order` lists the axes from the outermost in, or is row-major."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


class View(NamedTuple):
    """What the native steps take as an operand. The offset and the strides count elements."""

    slot: int
    offset: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes as they lie in memory, from the outermost in."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))

    @property
    def is_broadcast(self) -> bool:
        return any(n > 1 and not step for n, step in zip(self.shape, self.strides, strict=True))

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        wanted = zip(self.shape, self.strides, dense_strides(self.shape, order), strict=True)
        return not self.size or all(size == 1 or has == needs for size, has, needs in wanted)

    def is_same(self, other: "View") -> bool:
        """Whether both have the same elements in the same places."""
        steps = zip(self.shape, self.strides, other.strides, strict=False)
        return self[:4] == other[:4] and all(size == 1 or x == y for size, x, y in steps)

    def permute(self, axes: Sequence[int]) -> "View":
        return self.window([self.shape[axis] for axis in axes], [self.strides[a] for a in axes])

    def slice(self, axis: int, start: int, stop: int | None, step: int = 1) -> "View":
        """As Python slices, with a positive step."""
        size, shape, strides = self.shape[axis], list(self.shape), list(self.strides)
        first, last = (
            size if n is None else maximum(n + size, 0) if n < 0 else minimum(n, size)
            for n in (start, stop)
        )
        shape[axis] = count = maximum(-((first - last) // step), 0)
        strides[axis] *= step if step > 1 and count > 1 else 1
        return self.window(shape, strides, first * self.strides[axis] if count else 0)

    def select(self, axis: int, index: int) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        size, stride = shape.pop(axis), strides.pop(axis)
        if not -size <= index < size:
            raise ShapeError(f"index {index} is outside an axis of size {size!r}")
        return self.window(shape, strides, index % size * stride)

    def unsqueeze(self, axis: int) -> "View":
        axis %= len(self.shape) + 1
        stride = self.shape[axis] * self.strides[axis] if axis < len(self.shape) else 1
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return self.window(shape, (*self.strides[:axis], stride, *self.strides[axis:]))

    def expand(self, shape: Sequence[int]) -> "View":
        if self.shape == shape:
            return self
        added = len(shape) - len(self.shape)
        pairs = list(zip(self.shape, shape[max(added, 0) :], self.strides, strict=False))
        if added < 0 or any(has not in (1, wanted) for has, wanted, _ in pairs):
            raise ShapeError(f"{list(self.shape)} does not broadcast to {list(shape)}")
        return self.window(shape, [0] * added + [s if has == n else 0 for has, n, s in pairs])

    def reshape(self, shape: Sequence[int]) -> "View | None":
        """None where no strides can express it."""
        if self.shape == shape:
            return self
        if math.prod(shape) != self.size:
            raise ShapeError(f"{list(self.shape)} cannot be reshaped to {list(shape)}")
        if not self.size:
            return self.window(shape, dense_strides(shape))
        runs: list[list[int]] = []  # [size, stride] of each stretch of evenly spaced elements
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size > 1 and runs and runs[-1][1] == size * stride:
                runs[-1] = [runs[-1][0] * size, stride]
            elif size > 1:
                runs.append([size, stride])
        strides, left, stride = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.window(shape, strides[::-1])

    def window(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        return View(self.slot, self.offset + shift, self.dtype, tuple(shape), tuple(strides))


class Reshaped(NamedTuple):
    """A reshape that no strides express, not yet copied.

    Attention often merges its batch and head axes, permutes, and splits them again. Carried along
    in this form, the three steps end as a view.
    """

    source: View
    shape: tuple[int, ...]

    def permute(self, axes: Sequence[int]) -> "Reshaped | None":
        ours, theirs = (
            [1, *itertools.accumulate(shape, operator.mul)]
            for shape in (self.shape, self.source.shape)
        )
        cuts = [cut for cut, _ in itertools.groupby(sorted([*ours, *theirs]))]
        if any(after % before for before, after in itertools.pairwise(cuts)):
            return None
        fine = self.source.reshape([after // before for before, after in itertools.pairwise(cuts)])
        assert fine is not None  # it only splits axes
        parts = [range(cuts.index(a), cuts.index(b)) for a, b in itertools.pairwise(ours)]
        source = fine.permute([part for axis in axes for part in parts[axis]])
        return Reshaped(source, tuple(self.shape[axis] for axis in axes))
