"""All that defines a model, apart from any machine: what a Symbol holds, and what a file keeps."""

from dataclasses import dataclass

from fusion_backend.calling.interface import Interface
from fusion_backend.graph import Graph
from fusion_backend.graph.consistency import ShapeCheck
from fusion_backend.report import Declined, Deviation, Trial

NONE = "NONE"  # the backend under which the whole graph runs in torch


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

    def _shape_check(self) -> ShapeCheck | None:
        return ShapeCheck(self._graph) if self._checksum else None

    @property
    def _is_native(self) -> bool:
        return self._backends[-1:] != (NONE,)
