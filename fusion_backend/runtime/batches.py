"""Running a very large batch in pieces, so that its temporaries stay bounded."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusion_backend import native
from fusion_backend._util.locks import cached_property
from fusion_backend.calling.tensors import is_torch
from fusion_backend.graph import Graph
from fusion_backend.graph.rows import why_rows_interact
from fusion_backend.runtime import memory


class TooLarge(Exception):
    """The call should run in so many pieces."""

    def __init__(self, pieces: int) -> None:
        self.pieces = pieces


class Batches:
    """`allows` says whether the model takes some sizes. A piece may have any number of rows."""

    def __init__(self, graph: Graph, allows: Callable[[Mapping[str, int]], bool]) -> None:
        self._graph, self._allows = graph, allows
        self._shared = [x for x in graph.inputs if x.shape[:1] == (1,)]  # each piece gets these

    @cached_property
    def _names(self) -> set[str]:
        """Of the batch, if the rows are independent."""
        is_apart = why_rows_interact(self._graph, self._shared) is None
        return {str(x.shape[0]) for x in self._graph.inputs if is_apart and x not in self._shared}

    def check(self, plan: native.Plan, sizes: Mapping[str, int]) -> None:
        """Raise TooLarge if the plan needs too much memory, and pieces would need less."""
        if plan.arena_bytes <= memory.MAX_ARENA_BYTES:
            return
        rows, *others = {sizes.get(name, 0) for name in self._names} or {0}
        pieces = min(-(-plan.arena_bytes // memory.MAX_ARENA_BYTES), rows)
        if pieces > 1 and not others:
            counts = (rows // pieces, -(-rows // pieces))
            if all(self._allows(self._with_rows(sizes, count)) for count in counts):
                raise TooLarge(pieces)

    def run(
        self,
        run: Callable[[Sequence[Any], dict[str, int]], list[Any]],
        tensors: Sequence[Any],
        sizes: Mapping[str, int],
        pieces: int,
    ) -> list[Any]:
        rows, outputs = max(map(len, tensors)), list[Any]()
        for start, stop in itertools.pairwise(rows * n // pieces for n in range(pieces + 1)):
            try:
                piece = [x[start:stop] if len(x) == rows else x for x in tensors]
                parts = run(piece, self._with_rows(sizes, stop - start))
            except native.IdError as error:
                vars(error)["first_row"] = start + getattr(error, "first_row", 0)
                raise
            outputs = outputs or [_like(part, rows) for part in parts]
            for whole, part in zip(outputs, parts, strict=True):
                whole[start:stop] = part
        return outputs

    def _with_rows(self, sizes: Mapping[str, int], rows: int) -> dict[str, int]:
        return {**sizes, **dict.fromkeys(self._names, rows)}


def _like(part: Any, rows: int) -> Any:
    shape = (rows, *part.shape[1:])
    return part.new_empty(shape) if is_torch(part) else np.empty(shape, part.dtype)
