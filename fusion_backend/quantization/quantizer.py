"""A float Symbol with its calibration, from which int8 Symbols are made."""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from fusion_backend import config
from fusion_backend._util.decline import Decline, require
from fusion_backend.amp.exemptions import excluded_names, sensitive_nodes
from fusion_backend.errors import FusionError, OptionError, suggest
from fusion_backend.graph import Array, Node, int8
from fusion_backend.graph.graph import every_node, parts_of, with_replaced
from fusion_backend.ops import LOOKUPS, POOLS, QUANTIZERS
from fusion_backend.quantization import codes, weights
from fusion_backend.quantization.batches import Batch, Batches
from fusion_backend.quantization.calibration import observe, values_of, with_progress
from fusion_backend.quantization.extent import Extent
from fusion_backend.quantization.rewriting import Int8Layer, Rewriter
from fusion_backend.quantization.settings import Settings
from fusion_backend.quantization.sites import Site, layers_of, site_of
from fusion_backend.quantization.smoothing import choose_factors, layer_noise
from fusion_backend.quantization.statistics import Statistics
from fusion_backend.quantization.unlike_ranges import uneven_values
from fusion_backend.report import Declined
from fusion_backend.runtime.context import Context
from fusion_backend.subgraph.registry import known_ops
from fusion_backend.symbol import Symbol

_PATTERN = "int8"  # under which the report lists what stays float32
_KEPT_BATCHES = 4
# Each use of a shared weight gets steps that suit its input, until those would outweigh the floats.
_MOST_COPIES = 4


def is_quantized(sym: Symbol) -> bool:
    return any(node.op in QUANTIZERS for node in every_node(sym._graph, bodies=False))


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
        self.tables = self._stored_tables() if settings.quantize_embeddings else {}
        self._uses = Counter(site.weight for site in self.sites.values())
        self._shared: dict[tuple[Node, bool], tuple[Node, Node, Node | None]] = {}

        options = {**options, "tune": False, "strict": False, "fold_budget_mb": 0}
        self.context = Context(config.resolve(options), sym._shape_check())
        self.batches: list[Batch] = []
        self._uneven: set[Node] = set()
        self._whole = self._extent(self.sites.values(), self._kept)
        self._readers: dict[Node, list[Site]] = {}
        for site in self.sites.values():
            self._readers.setdefault(site.source, []).append(site)
        watched = {} if calib_data is None else self._observe(calib_data, keeps_batches)
        self._codes = self._choose_codes(watched)
        if settings.finds_ranges:
            self._part_unlike_ranges(watched)
        self._layers = {x.node: self._layer(x, watched.get(x.source)) for x in self.sites.values()}
        if settings.finds_ranges:
            self._drop_sites_with_no_range(watched)

    def symbol(self, reasons: Mapping[str, str] | None = None) -> Symbol:
        """With all in int8 but the nodes that `reasons` names."""
        reasons = reasons or {}
        sites = [site for name, site in self.sites.items() if name not in reasons]
        layers = {site.node: self._layers[site.node] for site in sites}
        extent = self._extent(sites, self._kept.keys() | reasons)
        tables = {node: found for node, found in self.tables.items() if node.name not in reasons}
        graph = Rewriter(extent, self._codes, layers, tables).rewrite(self._graph)
        returned = (Declined(name, _PATTERN, reason) for name, reason in reasons.items())
        declined = (*self.float_symbol._declined, *self._declined, *returned)
        return dataclasses.replace(
            self.float_symbol, _graph=graph, _declined=declined, _deviation=None
        )

    def _exclusions(self) -> dict[str, str]:
        graph, ops = self._graph, set(self._settings.excluded_op_names or ())
        known = known_ops(graph)
        for op in sorted(ops - known):
            raise OptionError(f"excluded_op_names: {op!r} is no op. {suggest(op, known)}")
        names = excluded_names(graph, self._settings.excluded_sym_names or ())
        sensitive, found = sensitive_nodes(graph), {}
        for node in graph.nodes:
            inside = with_replaced(node)
            if any(x.name in names or x.op in ops for x in inside):
                found[node.name] = "it is excluded"
            elif kept := [x for x in _readers_of_tables(inside) or inside if x.name in sensitive]:
                found[node.name] = sensitive[kept[0].name]
        return found

    def _try_site(self, node: Node) -> Site | None:
        try:
            if layers_of(node):
                require(node.name not in self._kept, self._kept.get(node.name, ""))
                return site_of(node, is_dynamic=self._settings.is_dynamic)
        except Decline as reason:
            self._declined.append(Declined(node.name, _PATTERN, str(reason)))
        return None

    def _drop_sites_with_no_range(self, watched: Mapping[Node, Statistics]) -> None:
        for name, site in list(self.sites.items()):
            if not np.any([watched[site.source].low, watched[site.source].high]):
                self._kept[name] = reason = (
                    "its input is 0 in all of calib_data, so it has no scale"
                )
                self._declined.append(Declined(name, _PATTERN, reason))
                del self.sites[name]

    def _part_unlike_ranges(self, watched: Mapping[Node, Statistics]) -> None:
        before, excess_noise = self._whole, functools.partial(self._excess_noise, watched)
        self._uneven = uneven_values(before, watched, self._codes, self._readers, excess_noise)
        if not self._uneven:
            return
        self._whole = self._extent(self.sites.values(), self._kept)
        self._codes = self._choose_codes(watched)
        reason = "the ranges of its branches or channels are too unlike for one scale"
        parted = (x for x in before.cheap if x not in self._whole.cheap and x.kind != "view")
        self._declined += (Declined(x.name, _PATTERN, reason) for x in parted)

    def _excess_noise(
        self, watched: Mapping[Node, Statistics], source: Node, code: codes.Code | None
    ) -> float:
        statistics, matrices = watched[source], [x.weight.value for x in self._readers[source]]
        if statistics.axis is None:
            return 1.0

        def noise(code: codes.Code) -> float:
            factors = np.ones(len(statistics.low)) if code.factors is None else code.factors.ravel()
            rounding = code.noise(statistics.sample * factors.astype("float32"))
            return layer_noise(statistics, matrices, factors, rounding)

        best = self._code([source], watched)
        code = code or codes.calibrated({source: statistics}, self._settings)
        return noise(code) / (noise(best) or math.inf)

    def _extent(self, sites: Collection[Site], kept: Collection[str]) -> Extent:
        static = () if self._settings.is_dynamic else sites
        is_full = self._settings.quantize_mode == "full"
        return Extent(self._graph, static, kept, self._uneven, is_full=is_full)

    def _groups(self) -> Iterable[list[Node]]:
        return ([x] for x in self._readers) if self._settings.is_dynamic else self._whole.groups()

    def _needs_range(self, value: Node) -> bool:
        return value in self._readers or not self._whole.is_only_moved(value)

    def _observe(self, data: Any, keeps_batches: bool) -> dict[Node, Statistics]:
        watched: dict[Node, Statistics] = {}
        # The data is read once, so what unlike ranges may call for is watched too.
        branches = (x for join in self._whole.loose_joins for x in join.inputs)
        in_case = {*self._whole.movers, *branches} if self._settings.finds_ranges else ()
        for value in itertools.chain(*self._groups()):
            if self._needs_range(value) or value in in_case:
                # The weight has the count, where the value's own may be a formula of free sizes.
                wanted = {(x.axis, x.weight.shape[1]) for x in self._readers.get(value, ())}
                axis, channels = wanted.pop() if len(wanted) == 1 else (None, 1)
                assert isinstance(channels, int)
                watched[value] = Statistics(axis, channels)

        def remembered(batch: Batch) -> Batch:
            if keeps_batches and len(self.batches) < _KEPT_BATCHES:
                self.batches.append(batch.copy())
            return batch

        mode, interface = self._settings.calib_mode, self.float_symbol._interface
        batches = Batches(data, interface, self._settings)
        shown = with_progress(map(remembered, batches), "Calibrating", batches.count)
        results = values_of(self._graph, interface, list(watched), shown, self.context)
        observe(watched, results, None if isinstance(mode, str) else mode)
        return watched

    def _choose_codes(self, watched: Mapping[Node, Statistics]) -> dict[Node, codes.Code]:
        return {x: code for g in self._groups() for code in [self._code(g, watched)] for x in g}

    def _code(self, group: list[Node], watched: Mapping[Node, Statistics]) -> codes.Code:
        values = {x: watched[x] for x in group if x in watched and self._needs_range(x)}
        factors = self._factors(group, values) if len(values) == 1 else None
        return codes.calibrated(values, self._settings, factors)

    def _factors(self, group: list[Node], values: dict[Node, Statistics]) -> Array | None:
        ((value, statistics),) = values.items()
        movers = [x for x in group if x in self._whole.movers and x.inputs[0] in group]
        keeps_channels = not movers or (statistics.axis == 1 and all(x.op in POOLS for x in movers))
        is_ours = isinstance(self._settings.calib_mode, str)
        if statistics.axis is None or not keeps_channels or not is_ours:
            return None
        sites = self._readers[value]
        if any(self._uses[site.weight] > _MOST_COPIES for site in sites):
            return None

        def noise(factors: Array) -> Array:
            code = codes.calibrated(values, self._settings, factors)
            return code.noise(statistics.sample * factors.astype("float32"))

        readers, extent = self._graph.readers(value), self._whole
        is_read_whole = any(extent.passes_on_bytes(x, value) for x in readers) or (
            value in movers and extent.is_read_as_floats(value)
        )
        matrices = [site.weight.value for site in sites]
        factors = choose_factors(statistics, matrices, is_read_whole, noise)
        later_axes = len(value.shape) - 1 - statistics.axis
        return None if factors is None else factors.reshape(-1, *[1] * later_axes)

    def _layer(self, site: Site, statistics: Statistics | None) -> Int8Layer:
        known = statistics if statistics and statistics.axis is not None else None
        by_channel = self._settings.quantize_granularity == "channel-wise"
        quantize = functools.partial(weights.quantize_weight, site.layer, by_channel=by_channel)
        if self._uses[site.weight] <= _MOST_COPIES:
            return Int8Layer(site, *quantize(self._codes[site.source].factors, known))
        key = site.weight, int8.joins_last_taps(site.layer)
        if key not in self._shared:
            self._shared[key] = quantize(None, None)
        return Int8Layer(site, *self._shared[key][:2], site.layer.optional_input("bias"))

    def _stored_tables(self) -> dict[Node, dict[Node, tuple[Node, Node]]]:
        """For each node that reads tables in int8, their steps and scales."""
        quantize = functools.cache(weights.quantize_table)
        is_worth = functools.cache(weights.is_worth_storing)
        found: dict[Node, dict[Node, tuple[Node, Node]]] = {}
        for node in self._graph.nodes:
            if node.name not in self._kept and not (node._fusion and node._fusion.kernel):
                for table in (x.inputs[0] for x in _readers_of_tables(parts_of(node))):
                    if is_worth(table):
                        found.setdefault(node, {})[table] = quantize(table)
        return found


def _readers_of_tables(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.op in LOOKUPS]
