"""A captured model: its graph, how it is called, and what the backends did to it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from fusion_backend import config, onednn
from fusion_backend.calling.definition import NONE, Definition
from fusion_backend.graph import Node
from fusion_backend.model import FusedModel
from fusion_backend.report import Report, fused_nodes
from fusion_backend.runtime.program import list_torch_ops
from fusion_backend.subgraph.backends import (
    freeze_assumed,
    roll_back,
    run_backends,
    warn_of_unknown_patterns,
)
from fusion_backend.text.model import TextModel


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Definition):
    """Immutable, and tied to no machine. `capture` makes one."""

    @property
    def nodes(self) -> Sequence[Node]:
        """The compute nodes, in order."""
        return self._graph.nodes

    def op_counts(self) -> Counter[str]:
        return self._graph.op_counts()

    def get_backend_symbol(self, backend: str | None = None, **options: Any) -> "Symbol":
        """This symbol with the matches of a backend fused: by default, of the environment's."""
        graph, backends, declined = run_backends(
            self._graph, config.resolve({"backend": backend, **options})
        )
        earlier = () if NONE in backends else self._declined
        weights = freeze_assumed(self._interface.weights, graph)
        return replace(
            self._keeping(options),
            _graph=graph,
            _interface=replace(self._interface, weights=weights),
            _backends=(*self._backends, *backends),
            _declined=tuple(dict.fromkeys((*earlier, *declined))),
        )

    def bind(self, **options: Any) -> FusedModel:
        """Make it callable here. A symbol that has had no backend gets the environment's first."""
        kind = TextModel if self._interface.text else FusedModel
        if not self._backends or options.get("backend"):
            return kind(self.get_backend_symbol(**options), options)
        settings = config.resolve(options)
        warn_of_unknown_patterns(self._graph, settings)
        graph = roll_back(self._graph, settings)
        rolled_back = self if graph is self._graph else replace(self, _graph=graph)
        return kind(rolled_back._keeping(options), options)

    def report(self) -> Report:
        has_onednn = onednn.load(config.resolve({}).onednn_library) is not None
        safe = bool(self._keeping({})._safe_accumulation)
        torch_ops = list_torch_ops(
            self._graph, native=self._is_native, has_onednn=has_onednn, safe=safe
        )
        return Report(
            list(self._backends),
            fused_nodes(self._graph),
            list(self._declined),
            torch_ops,
            safe_accumulation=safe,
            trade_off=list(self._trade_off),
            deviation=self._deviation,
        )

    def _keeping(self, options: Mapping[str, Any]) -> Self:
        """Record safe accumulation. An argument beats the present setting, and that a variable."""
        settings = config.resolve({"safe_accumulation": options.get("safe_accumulation")})
        source = settings.sources.get("safe_accumulation")
        is_given = source == "safe_accumulation" or (source and self._safe_accumulation is None)
        return replace(self, _safe_accumulation=settings.safe_accumulation) if is_given else self

    def __str__(self) -> str:
        return str(self._graph)

    def __repr__(self) -> str:
        return (
            f"<Symbol of {len(self.nodes)} nodes, backend {','.join(self._backends) or 'none yet'}>"
        )

    def _repr_html_(self) -> str:
        """A notebook draws the graph."""
        from fusion_backend.drawing import figure

        return figure(self._graph, self._interface.output_names, self.report())

    def __deepcopy__(self, memo: Any) -> Self:
        return self
