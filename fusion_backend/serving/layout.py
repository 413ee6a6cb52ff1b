"""Where a request's tensors have their rows, so that requests can be joined, and one can be cut."""

from collections.abc import Hashable, Sequence

import numpy as np

from fusion_backend.graph import Array
from fusion_backend.graph.bags import Bags


class Layout:
    """Rows lie along the first axis, but for ragged bags, whose offsets say where each starts.

    An input at one of the places `shared` may have one row, which stands for all.
    """

    def __init__(self, bags: Sequence[Bags] = (), shared: Sequence[int] = ()) -> None:
        self.bags, self._shared = tuple(bags), tuple(shared)
        self._flat = {index for each in bags for index in each.values}
        self._closed = {each.offsets for each in bags if each.closed}

    def rows_of(self, shapes: Sequence[tuple[int, ...]]) -> int | None:
        """None if the tensors do not agree on it."""
        counts = {
            shape[0] - (index in self._closed) if shape else None
            for index, shape in enumerate(shapes)
            if index not in self._flat and index not in self._shared
        }
        return counts.pop() if len(counts) == 1 else None

    def kind_of(self, shapes: Sequence[tuple[int, ...]]) -> Hashable:
        """Equal for requests that can be joined."""
        return tuple([shape[1:] for shape in shapes])

    def is_joinable(self, tensors: Sequence[Array], rows: int) -> bool:
        """A request that shares a row runs alone, since it would have to repeat that row."""
        return all(len(tensors[index]) == rows for index in self._shared)

    def are_bags_whole(self, tensors: Sequence[Array]) -> bool:
        """Whether the offsets deal out just the ids, so that no bag would reach a neighbour's."""
        for each in self.bags:
            offsets, count = tensors[each.offsets], len(tensors[each.values[0]])
            ends_well = offsets[-1] == count if each.closed else offsets[-1] <= count
            if offsets[0] or not ends_well or (offsets[1:] < offsets[:-1]).any():
                return False
        return True

    def join(self, requests: Sequence[Sequence[Array]]) -> list[Array]:
        columns = list(zip(*requests, strict=True))
        for each in self.bags:
            moved: list[Array] = []
            start = 0
            for tensors in requests:
                offsets = tensors[each.offsets]
                moved.append((offsets[1:] if each.closed and moved else offsets) + start)
                start += len(tensors[each.values[0]])
            columns[each.offsets] = tuple(moved)
        return [np.concatenate(parts) for parts in columns]

    def cut(self, tensors: Sequence[Array], start: int, stop: int) -> list[Array]:
        """A request of those rows alone."""
        part = [tensor[start:stop] for tensor in tensors]
        for index in self._shared:
            part[index] = tensors[index] if len(tensors[index]) == 1 else part[index]
        for each in self.bags:
            offsets = tensors[each.offsets]
            first, end = offsets[start], offsets[stop] if stop < len(offsets) else None
            part[each.offsets] = offsets[start : stop + each.closed] - first
            for index in each.values:
                part[index] = tensors[index][first:end]
        return part
