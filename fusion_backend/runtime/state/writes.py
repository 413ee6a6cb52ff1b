"""Reading a buffer's new value as writes into its old one.

Capture spells `buffer[ids] = x` as a `scatter`, and `buffer[a:b] = x` as a `concat` of x with the
slices that stay. Either may act on a view of the buffer, whose result is then put back in turn.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fusion_backend._util.decline import Decline, require
from fusion_backend.errors import IdOutOfRangeError
from fusion_backend.graph import Array, Node, Size, dims
from fusion_backend.runtime.state.buffers import Buffers
from fusion_backend.runtime.views import View

_COMBINE = {"sum": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}


@dataclass(frozen=True, eq=False)
class Write:
    node: Node  # the scatter or the concat
    window: View  # of the buffer, whose place among the state is the slot
    operands: tuple[Node, ...]  # the index and the source of a scatter, or a piece of a concat
    start: Size = 0  # of that piece

    def run(self, buffers: Buffers, operands: Sequence[Array], sizes: Mapping[str, int]) -> None:
        axis, source = self.node.attrs["axis"], operands[-1]
        if self.node.op == "concat":
            start = dims.evaluate(self.start, sizes)
            index: Any = (*[slice(None)] * axis, slice(start, start + source.shape[axis]))
            buffers.prepare(self.window, index)[index] = source
            return
        index = self._scattered_to(operands[0], dims.evaluate(self.node.inputs[1].shape, sizes))
        try:
            array = buffers.prepare(self.window, index)
        except IndexError:
            raise self._bad_index(operands[0]) from None
        if combine := _COMBINE.get(self.node.attrs["reduce"]):
            with np.errstate(all="ignore"):
                combine.at(array, index, source)
        else:
            array[index] = source

    def _scattered_to(self, ids: Array, shape: tuple[int, ...]) -> tuple[Any, ...]:
        """NumPy's index for a scatter's, which is `ids` broadcast to `shape`."""
        axis, rank = self.node.attrs["axis"], len(shape)
        if not self.node.attrs["wrap"] and ids.min(initial=0) < 0:
            raise self._bad_index(ids)
        if ids.ndim == rank and ids.size == ids.shape[axis] == shape[axis]:  # whole slices
            index: list[Any] = [slice(size) for size in shape]
            index[axis] = ids.reshape(-1)
        else:
            index = list(np.indices(shape, sparse=True))
            index[axis] = np.broadcast_to(ids, shape)
        return tuple(index)

    def _bad_index(self, ids: Array) -> IdOutOfRangeError:
        node, size = self.node, self.window.shape[self.node.attrs["axis"]]
        bad = ids[(ids >= size) | (ids < (-size if node.attrs["wrap"] else 0))].flat[0]
        where = f"axis {node.attrs['axis']} of size {size}"
        return IdOutOfRangeError(
            f"in {node.module_path or node.name}: index {bad} is outside {where}"
        )


class Version(NamedTuple):
    """A value that is a window of a buffer, once these writes are done and no others."""

    window: View
    writes: tuple[Write, ...] = ()


@dataclass
class History:
    """The values on the way from a buffer's old value to its new one."""

    versions: dict[Node, Version] = field(default_factory=dict)

    def follow(self, node: Node, root: Node) -> Version:
        """Add the versions from `root`, which is one, to `node`. Declines any other way there."""
        path = []
        while node is not root:
            require(node.dtype == root.dtype and not dims.names_in(node.shape), "it is no window")
            path.append(node)
            node = _written_value(node)
        start = version = self.versions[root]
        for node in reversed(path):
            is_cut = node.op in ("slice", "select")
            require(not is_cut or version.writes == start.writes, "it drops a part that it wrote")
            self.versions[node] = version = self._next(node, version)
        return version

    def _next(self, node: Node, version: Version) -> Version:
        window, writes = version
        if node.op == "scatter":
            operands = (x.inputs[0] if x.op == "expand" else x for x in node.inputs[1:])
            return Version(window, (*writes, Write(node, window, tuple(operands))))
        if node.op != "concat":
            return Version(_viewed(node, window), writes)
        base, axis, start = _written_value(node), node.attrs["axis"], 0
        for place, piece in enumerate(node.inputs):
            if _kept_from(node, place) is not base:
                inner = self._writes_inside(piece, base, axis, start)
                writes += (Write(node, window, (piece,), start),) if inner is None else inner
            start += piece.shape[axis]
        return Version(window, writes)

    def _writes_inside(
        self, piece: Node, base: Node, axis: int, start: Size
    ) -> tuple[Write, ...] | None:
        """The writes that make `piece` of the part of `base` that it replaces, if any do."""
        trial, outer, size = History(dict(self.versions)), self.versions[base], piece.shape[axis]
        try:
            window, writes = trial.follow(piece, base)
        except Decline:
            return None
        if not (isinstance(start, int) and isinstance(size, int)):
            return None
        if not window.is_same(outer.window.slice(axis, start, start + size)):
            return None
        self.versions = trial.versions
        return writes[len(outer.writes) :]


def _written_value(node: Node) -> Node:
    """The value that `node` views, or writes into."""
    if node.op in ("scatter", "reshape", "permute", "slice", "select"):
        return node.inputs[0]
    if node.op == "concat" and (
        base := _kept_from(node, 0) or _kept_from(node, len(node.inputs) - 1)
    ):
        return base
    raise Decline("it computes all of the buffer")


def _kept_from(concat: Node, place: int) -> Node | None:
    """The value of the concat's shape whose start or end this piece is, in the same position."""
    piece, axis = concat.inputs[place], concat.attrs["axis"]
    if piece.op != "slice" or piece.inputs[0].shape != concat.shape:
        return None
    if (piece.attrs["axis"], piece.attrs["step"]) != (axis, 1):
        return None
    is_start = place == 0 and piece.attrs["start"] == 0
    is_end = place == len(concat.inputs) - 1 and piece.attrs["stop"] in (None, concat.shape[axis])
    return piece.inputs[0] if is_start or is_end else None


def _viewed(node: Node, window: View) -> View:
    require(not dims.names_in(node.attrs), "it depends on a free size")
    if node.op == "reshape":
        if (reshaped := window.reshape(dims.evaluate(node.shape, {}))) is None:
            raise Decline("no strides express it")
        return reshaped
    if node.op == "permute":
        return window.permute(node.attrs["axes"])
    return window.slice(**node.attrs) if node.op == "slice" else window.select(**node.attrs)
