"""A float Symbol with its calibration, from which int8 Symbols are made."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Mapping
from typing import Any

from fusion_backend import config
from fusion_backend.amp.exemptions import all_nodes, excluded_names, id_carriers
from fusion_backend.decline import Decline, require
from fusion_backend.errors import FusionError, OptionError, suggest
from fusion_backend.graph import Array, Node
from fusion_backend.graph.ops import INT8_OPS, OPS, POOLS, TABLE_READERS
from fusion_backend.quantization import codes, weights
from fusion_backend.quantization.batches import Batch, Batches
from fusion_backend.quantization.calibration import observe, with_progress
from fusion_backend.quantization.extent import Extent, Site, has_layer, parts_of, site_of
from fusion_backend.quantization.rewriting import Int8Layer, Rewriter
from fusion_backend.quantization.settings import Settings
from fusion_backend.quantization.smoothing import choose_factors
from fusion_backend.quantization.statistics import Statistics
from fusion_backend.report import Declined
from fusion_backend.runtime.machine import Machine
from fusion_backend.subgraph.registry import fused_ops
from fusion_backend.symbol import Symbol

_PATTERN = "int8"  # under which the report lists what stays float32
_KEPT_BATCHES = 4


def is_quantized(sym: Symbol) -> bool:
    return any(node.op in INT8_OPS for node in all_nodes(sym._graph))


def with_folded_steps(sym: Symbol, options: Mapping[str, Any]) -> Symbol:
    """After ONEDNN_QUANTIZE, unless all is to run in torch."""
    if not sym._is_native:
        return sym
    return sym.get_backend_symbol(**{**options, "backend": "ONEDNN_QUANTIZE"})


class Quantizer:
    def __init__(
        self,
        sym: Symbol,
        calib_data: Any,
        settings: Settings,
        options: Mapping[str, Any],
        reasons: Mapping[str, str] | None = None,
        keeps_batches: bool = False,
    ) -> None:
        """`reasons` says of further nodes why they stay float32."""
        if is_quantized(sym):
            raise FusionError("the symbol is int8 already. Pass the float32 one that it came from")
        if calib_data is None and not settings.is_dynamic:
            raise OptionError(
                f"calib_mode={settings.calib_mode!r} needs calib_data. "
                "calib_mode='none' needs none, and leaves convolutions in float32"
            )
        self.float_symbol, self._graph, self._settings = sym, sym._graph, settings
        self._kept = {**self._exclusions(), **(reasons or {})}
        self._declined: list[Declined] = []
        self.sites = {x.name: site for x in self._graph.nodes if (site := self._try_site(x))}
        self._table = functools.cache(weights.quantize_table)

        options = {**options, "tune": False, "strict": False, "fold_budget_mb": 0}
        self.machine = Machine(config.resolve(options))
        self.batches: list[Batch] = []
        self._whole = self._extent(self.sites.values(), self._kept)
        self._readers: dict[Node, list[Site]] = {}
        for site in self.sites.values():
            self._readers.setdefault(site.source, []).append(site)
        groups = [[x] for x in self._readers] if settings.is_dynamic else [*self._whole.groups()]
        watched = {} if calib_data is None else self._observe(calib_data, groups, keeps_batches)
        self._codes = {x: code for g in groups for code in [self._code(g, watched)] for x in g}
        self._layers = {x.node: self._layer(x, watched.get(x.source)) for x in self.sites.values()}

    def symbol(self, reasons: Mapping[str, str] | None = None) -> Symbol:
        """With all in int8 but the nodes that `reasons` names."""
        reasons = reasons or {}
        sites = [site for name, site in self.sites.items() if name not in reasons]
        layers = {site.node: self._layers[site.node] for site in sites}
        extent = self._extent(sites, self._kept.keys() | reasons)
        graph = Rewriter(extent, self._codes, layers, self._tables).rewrite(self._graph)
        returned = (Declined(name, _PATTERN, reason) for name, reason in reasons.items())
        declined = (*self.float_symbol._declined, *self._declined, *returned)
        return dataclasses.replace(self.float_symbol, _graph=graph, _declined=declined)

    def _exclusions(self) -> dict[str, str]:
        graph, ops = self._graph, set(self._settings.excluded_op_names or ())
        known = {*OPS, *fused_ops(), *(node.op for node in all_nodes(graph))}
        for op in sorted(ops - known):
            raise OptionError(f"excluded_op_names: {op!r} is no op. {suggest(op, known)}")
        names = excluded_names(graph, self._settings.excluded_sym_names or ())
        ids, found = id_carriers(graph), {}
        for node in graph.nodes:
            inside = [node, *(all_nodes(node.subgraph) if node.subgraph else ())]
            if any(x.name in names or x.op in ops for x in inside):
                found[node.name] = "it is excluded"
            elif any(x.name in ids for x in inside) and not _reads_tables(node):
                found[node.name] = "its results become ids"
        return found

    def _try_site(self, node: Node) -> Site | None:
        try:
            if has_layer(node):
                require(node.name not in self._kept, self._kept.get(node.name, ""))
                return site_of(node, is_dynamic=self._settings.is_dynamic)
        except Decline as reason:
            self._declined.append(Declined(node.name, _PATTERN, str(reason)))
        return None

    def _extent(self, sites: Collection[Site], kept: Collection[str]) -> Extent:
        static = () if self._settings.is_dynamic else sites
        return Extent(self._graph, static, kept, is_full=self._settings.quantize_mode == "full")

    def _observe(
        self, data: Any, groups: Collection[list[Node]], keeps_batches: bool
    ) -> dict[Node, Statistics]:
        axes: dict[Node, int | None] = {}
        for value in itertools.chain(*groups):
            if value in self._readers or not self._whole.is_only_moved(value):
                wanted = {site.axis for site in self._readers.get(value, ())}
                axes[value] = wanted.pop() if len(wanted) == 1 else None

        def remembered(batch: Batch) -> Batch:
            if keeps_batches and len(self.batches) < _KEPT_BATCHES:
                self.batches.append(batch)
            return batch

        mode = self._settings.calib_mode
        batches = Batches(data, self.float_symbol._interface, self._settings)
        shown = with_progress(map(remembered, batches), "Calibrating", batches.count)
        collector = None if isinstance(mode, str) else mode
        return observe(self._graph, axes, shown, self.machine, collector)

    def _code(self, group: list[Node], watched: Mapping[Node, Statistics]) -> codes.Code:
        values = {value: watched[value] for value in group if value in watched}
        factors = self._factors(group, values) if len(values) == 1 else None
        return codes.calibrated(values, self._settings, factors)

    def _factors(self, group: list[Node], values: dict[Node, Statistics]) -> Array | None:
        ((value, statistics),) = values.items()
        movers = [x for x in group if x in self._whole.movers]
        keeps_channels = not movers or (statistics.axis == 1 and all(x.op in POOLS for x in movers))
        is_ours = isinstance(self._settings.calib_mode, str)
        if statistics.axis is None or not keeps_channels or not is_ours:
            return None

        def noise(factors: Array) -> Array:
            code = codes.calibrated(values, self._settings, factors)
            return code.noise(statistics.sample * factors.astype("float32"))

        sites, extent = self._readers[value], self._whole
        others = set(self._graph.readers(value)) - {x.node for x in sites if value not in x.addends}
        is_read_whole = any(extent.reads_bytes(x, value) or value in movers for x in others)
        matrices = [site.layer.input("weight").value for site in sites]
        factors = choose_factors(statistics, matrices, is_read_whole, noise)
        later_axes = len(value.shape) - 1 - statistics.axis
        return None if factors is None else factors.reshape(-1, *[1] * later_axes)

    def _layer(self, site: Site, statistics: Statistics | None) -> Int8Layer:
        known = statistics if statistics and statistics.axis is not None else None
        by_channel = self._settings.quantize_granularity == "channel-wise"
        factors = self._codes[site.source].factors
        return Int8Layer(
            site, *weights.quantize_weight(site.layer, factors, known, by_channel=by_channel)
        )

    @functools.cached_property
    def _worth_storing(self) -> frozenset[Node]:
        parts = (part for node in self._graph.nodes for part in parts_of(node))
        tables = {x.inputs[0] for x in parts if x.op in TABLE_READERS}
        return frozenset(filter(weights.is_worth_storing, tables))

    def _tables(self, node: Node) -> dict[Node, tuple[Node, Node]]:
        has_kernel = node._fusion and node._fusion.kernel
        if not self._settings.quantize_embeddings or node.name in self._kept or has_kernel:
            return {}
        tables = (x.inputs[0] for x in parts_of(node) if x.op in TABLE_READERS)
        return {table: self._table(table) for table in tables if table in self._worth_storing}


def _reads_tables(node: Node) -> bool:
    return any(part.op in TABLE_READERS for part in parts_of(node))
