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
from fusion_backend.quantization import weights
from fusion_backend.quantization.batches import Batch, Batches
from fusion_backend.quantization.calibration import observe, values_of, with_progress
from fusion_backend.quantization.mismatched_ranges import mismatched_values
from fusion_backend.quantization.params import QuantParams, calibrated
from fusion_backend.quantization.region import Int8Region
from fusion_backend.quantization.rewriting import Int8Layer, Rewriter
from fusion_backend.quantization.settings import Settings
from fusion_backend.quantization.sites import Site, layers_of, site_of
from fusion_backend.quantization.smoothing import choose_factors, layer_noise
from fusion_backend.quantization.statistics import Statistics
from fusion_backend.report import Declined
from fusion_backend.runtime.context import Context
from fusion_backend.subgraph.registry import known_ops
from fusion_backend.symbol import Symbol

_PATTERN = "int8"  # under which the report lists what stays float32
_KEPT_BATCHES = 4
# Each use of a shared weight gets an int8 copy for its input, until those outweigh the floats.
_MAX_COPIES = 4


def is_quantized(sym: Symbol) -> bool:
    return any(node.op in QUANTIZERS for node in every_node(sym._graph, bodies=False))


def fold_quantize_nodes(sym: Symbol, options: Mapping[str, Any]) -> Symbol:
    """Run the backend ONEDNN_QUANTIZE, unless the whole graph is to run in torch."""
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
        """`reasons` names further nodes that stay float32, each with its reason."""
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
        self.tables = self._quantized_tables() if settings.quantize_embeddings else {}
        self._uses = Counter(site.weight for site in self.sites.values())
        self._shared: dict[tuple[Node, bool], tuple[Node, Node, Node | None]] = {}

        options = {**options, "tune": False, "strict": False, "fold_budget_mb": 0}
        self.context = Context(config.resolve(options), sym._shape_check())
        self.batches: list[Batch] = []
        self._mismatched: set[Node] = set()
        self._widest = self._region(self.sites.values(), self._kept)
        self._readers: dict[Node, list[Site]] = {}
        for site in self.sites.values():
            self._readers.setdefault(site.source, []).append(site)
        observed = {} if calib_data is None else self._observe(calib_data, keeps_batches)
        self._params = self._choose_params(observed)
        if settings.finds_ranges:
            self._separate_mismatched_ranges(observed)
        self._layers = {x.node: self._layer(x, observed.get(x.source)) for x in self.sites.values()}
        if settings.finds_ranges:
            self._drop_sites_with_no_range(observed)

    def symbol(self, reasons: Mapping[str, str] | None = None) -> Symbol:
        """The int8 Symbol. The nodes that `reasons` names stay float32."""
        reasons = reasons or {}
        sites = [site for name, site in self.sites.items() if name not in reasons]
        layers = {site.node: self._layers[site.node] for site in sites}
        region = self._region(sites, self._kept.keys() | reasons)
        tables = {node: found for node, found in self.tables.items() if node.name not in reasons}
        graph = Rewriter(region, self._params, layers, tables).rewrite(self._graph)
        returned = (Declined(name, _PATTERN, reason) for name, reason in reasons.items())
        declined = (*self.float_symbol._declined, *self._declined, *returned)
        return dataclasses.replace(
            self.float_symbol, _graph=graph, _declined=declined, _deviation=None
        )

    def _exclusions(self) -> dict[str, str]:
        graph, ops = self._graph, set(self._settings.excluded_op_names or ())
        known = known_ops(graph)
        for op in sorted(ops - known):
            raise OptionError(f"excluded_op_names: there is no op {op!r}. {suggest(op, known)}")
        names = excluded_names(graph, self._settings.excluded_sym_names or ())
        sensitive, found = sensitive_nodes(graph), {}
        for node in graph.nodes:
            inside = with_replaced(node)
            if any(x.name in names or x.op in ops for x in inside):
                found[node.name] = "it is excluded"
            elif kept := [x for x in _lookups_in(inside) or inside if x.name in sensitive]:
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

    def _drop_sites_with_no_range(self, observed: Mapping[Node, Statistics]) -> None:
        for name, site in list(self.sites.items()):
            if not np.any([observed[site.source].low, observed[site.source].high]):
                self._kept[name] = reason = (
                    "its input is 0 in all of calib_data, so it has no scale"
                )
                self._declined.append(Declined(name, _PATTERN, reason))
                del self.sites[name]

    def _separate_mismatched_ranges(self, observed: Mapping[Node, Statistics]) -> None:
        before, excess_noise = self._widest, functools.partial(self._excess_noise, observed)
        self._mismatched = mismatched_values(
            before, observed, self._params, self._readers, excess_noise
        )
        if not self._mismatched:
            return
        self._widest = self._region(self.sites.values(), self._kept)
        self._params = self._choose_params(observed)
        reason = "the ranges of its branches or channels are too unlike for one scale"
        parted = (x for x in before.cheap if x not in self._widest.cheap and x.kind != "view")
        self._declined += (Declined(x.name, _PATTERN, reason) for x in parted)

    def _excess_noise(
        self, observed: Mapping[Node, Statistics], source: Node, params: QuantParams | None
    ) -> float:
        statistics, matrices = observed[source], [x.weight.value for x in self._readers[source]]
        if statistics.axis is None:
            return 1.0

        def noise(params: QuantParams) -> float:
            ones = np.ones(len(statistics.low))
            factors = ones if params.factors is None else params.factors.ravel()
            rounding = params.noise(statistics.sample * factors.astype("float32"))
            return layer_noise(statistics, matrices, factors, rounding)

        best = self._shared_params([source], observed)
        params = params or calibrated({source: statistics}, self._settings)
        return noise(params) / (noise(best) or math.inf)

    def _region(self, sites: Collection[Site], kept: Collection[str]) -> Int8Region:
        static = () if self._settings.is_dynamic else sites
        is_full = self._settings.quantize_mode == "full"
        return Int8Region(self._graph, static, kept, self._mismatched, is_full=is_full)

    def _groups(self) -> Iterable[list[Node]]:
        return ([x] for x in self._readers) if self._settings.is_dynamic else self._widest.groups()

    def _needs_range(self, value: Node) -> bool:
        return value in self._readers or not self._widest.is_only_moved(value)

    def _observe(self, data: Any, keeps_batches: bool) -> dict[Node, Statistics]:
        observed: dict[Node, Statistics] = {}
        # The data is read once, so also observe what mismatched ranges may call for.
        branches = (x for join in self._widest.boundary_concats for x in join.inputs)
        in_case = {*self._widest.movers, *branches} if self._settings.finds_ranges else ()
        for value in itertools.chain(*self._groups()):
            if self._needs_range(value) or value in in_case:
                wanted = {(x.axis, x.channels) for x in self._readers.get(value, ())}
                axis, channels = wanted.pop() if len(wanted) == 1 else (None, 1)
                assert isinstance(channels, int)
                observed[value] = Statistics(axis, channels)

        def remembered(batch: Batch) -> Batch:
            if keeps_batches and len(self.batches) < _KEPT_BATCHES:
                self.batches.append(batch.copy())
            return batch

        mode, interface = self._settings.calib_mode, self.float_symbol._interface
        batches = Batches(data, interface, self._settings)
        shown = with_progress(map(remembered, batches), "Calibrating", batches.count)
        results = values_of(self._graph, interface, list(observed), shown, self.context)
        observe(observed, results, None if isinstance(mode, str) else mode)
        return observed

    def _choose_params(self, observed: Mapping[Node, Statistics]) -> dict[Node, QuantParams]:
        chosen = ((group, self._shared_params(group, observed)) for group in self._groups())
        return {value: params for group, params in chosen for value in group}

    def _shared_params(self, group: list[Node], observed: Mapping[Node, Statistics]) -> QuantParams:
        values = {x: observed[x] for x in group if x in observed and self._needs_range(x)}
        factors = self._factors(group, values) if len(values) == 1 else None
        return calibrated(values, self._settings, factors)

    def _factors(self, group: list[Node], values: dict[Node, Statistics]) -> Array | None:
        ((value, statistics),) = values.items()
        movers = [x for x in group if x in self._widest.movers and x.inputs[0] in group]
        keeps_channels = not movers or (statistics.axis == 1 and all(x.op in POOLS for x in movers))
        is_ours = isinstance(self._settings.calib_mode, str)
        if statistics.axis is None or not keeps_channels or not is_ours:
            return None
        sites = self._readers[value]
        if any(self._uses[site.weight] > _MAX_COPIES for site in sites):
            return None

        def noise(factors: Array) -> Array:
            params = calibrated(values, self._settings, factors)
            return params.noise(statistics.sample * factors.astype("float32"))

        readers, region = self._graph.readers(value), self._widest
        is_read_whole = any(region.passes_on_bytes(x, value) for x in readers) or (
            value in movers and region.is_read_as_floats(value)
        )
        matrices = [site.weight.value for site in sites]
        factors = choose_factors(statistics, matrices, is_read_whole, noise)
        later_axes = len(value.shape) - 1 - statistics.axis
        return None if factors is None else factors.reshape(-1, *[1] * later_axes)

    def _layer(self, site: Site, statistics: Statistics | None) -> Int8Layer:
        known = statistics if statistics and statistics.axis is not None else None
        by_channel = self._settings.quantize_granularity == "channel-wise"
        quantize = functools.partial(weights.quantize_weight, site.layer, by_channel=by_channel)
        if self._uses[site.weight] <= _MAX_COPIES:
            return Int8Layer(site, *quantize(self._params[site.source].factors, known))
        key = site.weight, int8.joins_last_taps(site.layer)
        if key not in self._shared:
            self._shared[key] = quantize(None, None)
        return Int8Layer(site, *self._shared[key][:2], site.layer.optional_input("bias"))

    def _quantized_tables(self) -> dict[Node, dict[Node, tuple[Node, Node]]]:
        """For each node that reads tables in int8, their int8 values and scales."""
        quantize = functools.cache(weights.quantize_table)
        is_worth = functools.cache(weights.is_worth_quantizing)
        found: dict[Node, dict[Node, tuple[Node, Node]]] = {}
        for node in self._graph.nodes:
            if node.name not in self._kept and not (node._fusion and node._fusion.kernel):
                for table in (x.inputs[0] for x in _lookups_in(parts_of(node))):
                    if is_worth(table):
                        found.setdefault(node, {})[table] = quantize(table)
        return found


def _lookups_in(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.op in LOOKUPS]
