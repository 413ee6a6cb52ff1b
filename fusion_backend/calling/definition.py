"""All that defines a model, apart from any machine: what a Symbol holds, and what a file keeps."""

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusion_backend.calling.interface import Interface
from fusion_backend.graph import Graph
from fusion_backend.graph.consistency import ShapeCheck
from fusion_backend.report import Declined, Deviation, Trial

NONE = "NONE"  # the backend under which the whole graph runs in torch

_live: "weakref.WeakValueDictionary[int, Definition]" = weakref.WeakValueDictionary()


class Lineage(NamedTuple):
    """Which deltas a saved model takes."""

    model: str = ""  # its id: the checksum of the file before any delta was written into it
    sequence: int = 0  # the number of the last one that was


@dataclass(frozen=True, eq=False, repr=False)
class Definition:
    _graph: Graph
    _interface: Interface
    _backends: tuple[str, ...] = ()
    _declined: tuple[Declined, ...] = ()
    _safe_accumulation: bool | None = None  # None until an argument or a variable gives it
    _trade_off: tuple[Trial, ...] = ()
    _deviation: Deviation | None = None  # from float32, where that was measured
    _checksum: str = ""  # of the file that it came from, whose shapes are then not taken on trust
    _lineage: Lineage = field(default_factory=Lineage)  # of that file

    def __post_init__(self) -> None:
        _live[id(self)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def _shape_check(self) -> ShapeCheck | None:
        return ShapeCheck(self._graph) if self._checksum else None

    @property
    def _is_native(self) -> bool:
        return self._backends[-1:] != (NONE,)


def live_definitions() -> list[Definition]:
    """All those of this process. An array that any of them holds must not change under it."""
    return [found for reference in _live.valuerefs() if (found := reference()) is not None]
