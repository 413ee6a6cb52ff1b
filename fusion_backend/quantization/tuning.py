"""Returning the fewest layers to float32 that bring a score within its limit."""

import bisect
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from fusion_backend.errors import OptionError
from fusion_backend.graph import Array, Graph, Node, dims, dtypes
from fusion_backend.model import FusedModel
from fusion_backend.quantization.calibration import values_of, with_progress
from fusion_backend.quantization.quantizer import Quantizer, fold_quantize_nodes
from fusion_backend.quantization.sites import layers_of
from fusion_backend.report import Trial
from fusion_backend.runtime.context import Context
from fusion_backend.symbol import Symbol

_MAX_RETRIED = 8  # each costs a call of `evaluate`


class Search:
    def __init__(
        self, quantizer: Quantizer, evaluate: Callable[[FusedModel], float], max_loss: float
    ) -> None:
        self._quantizer, self._evaluate, self._max_loss = quantizer, evaluate, max_loss
        self._trials: dict[frozenset[str], Trial] = {}
        self._names = list(dict.fromkeys([*quantizer.sites, *(x.name for x in quantizer.tables)]))
        self._work = _multiplications(quantizer)
        self._best = self._score(quantizer.float_symbol)
        if not math.isfinite(self._best):
            raise OptionError(f"evaluate gave {self._best} for the float32 model")
        self._record(self._names, self._best)

    def run(self) -> Symbol:
        returned = [] if self._passes([]) else self._fewest(self._ranking())
        chosen = frozenset(returned)
        trials = sorted(self._trials.items(), key=lambda item: len(item[0]))
        trade_off = tuple(dataclasses.replace(x, chosen=names == chosen) for names, x in trials)
        return dataclasses.replace(self._symbol(returned), _trade_off=trade_off)

    def _fewest(self, ranking: list[str]) -> list[str]:
        """Layers go back to float32, worst first, until the score meets the limit.

        That count is found by bisection. The last few are then tried in int8 again, one at a time.
        """
        enough = 1
        while not self._passes(ranking[:enough]):
            enough *= 2
        counts = range(enough // 2 + 1, min(enough, len(ranking)) + 1)
        count = counts[bisect.bisect_left(counts, True, key=lambda n: self._passes(ranking[:n]))]
        returned = ranking[:count]
        for name in returned[-2::-1][:_MAX_RETRIED]:
            if self._passes(fewer := [x for x in returned if x != name]):
                returned = fewer
        return returned

    def _passes(self, returned: Collection[str]) -> bool:
        if frozenset(returned) not in self._trials:
            self._record(returned, self._score(self._symbol(returned)))
        return self._trials[frozenset(returned)].loss <= self._max_loss

    def _symbol(self, returned: Iterable[str]) -> Symbol:
        reasons = dict.fromkeys(returned, "tune_accuracy returned it to float32")
        return fold_quantize_nodes(self._quantizer.symbol(reasons), {})

    def _score(self, sym: Symbol) -> float:
        score: Any = self._evaluate(sym.bind())
        try:
            return float(score)
        except (TypeError, ValueError):
            raise OptionError(f"evaluate must return a number, not {score!r}") from None

    def _record(self, returned: Collection[str], score: float) -> None:
        loss = (self._best - score) / (abs(self._best) or 1)
        in_int8 = sum(self._work[name] for name in self._quantizer.sites if name not in returned)
        share = in_int8 / (self._work.total() or 1)
        self._trials[frozenset(returned)] = Trial(tuple(returned), share, score, loss, False)

    def _ranking(self) -> list[str]:
        """Layers and lookups, by the error that each adds to the outputs when it alone is int8."""
        quantizer = self._quantizer
        expected = self._outputs(quantizer.float_symbol._graph, quantizer.context)

        def error(name: str) -> float:
            others = dict.fromkeys(set(self._names) - {name}, "")
            actual = self._outputs(quantizer.symbol(others)._graph, quantizer.context.on_trial())
            return sum(map(_relative_error, actual, expected))

        errors = {name: error(name) for name in with_progress(self._names, "Ranking layers")}
        return sorted(errors, key=lambda name: -errors[name])

    def _outputs(self, graph: Graph, context: Context) -> list[Array]:
        # Where no result is a float, as after an argmax, the floats before it stand in.
        floats, pending = list[Node](), list(graph.outputs)
        while pending and not floats:
            floats = [x for x in pending if x.dtype in dtypes.FLOATS]
            pending = list(dict.fromkeys(source for x in pending for source in x.inputs))
        interface, batches = self._quantizer.float_symbol._interface, self._quantizer.batches
        results = values_of(graph, interface, floats, batches, context)
        return [x for _, arrays in results for x in arrays]


def _multiplications(quantizer: Quantizer) -> Counter[str]:
    """How many multiplications each node's layers make on the batches that were kept."""
    graph, interface = quantizer.float_symbol._graph, quantizer.float_symbol._interface
    # What a Python kernel does is not known.
    nodes = [x for x in graph.nodes if not (x._fusion and x._fusion.kernel)]
    layers, work = [(node, x) for node in nodes for x in layers_of(node)], Counter[str]()
    context = quantizer.context.on_trial()
    # Only a run gives the sizes that depend on data.
    for batch, _ in values_of(graph, interface, graph.outputs, quantizer.batches, context):
        for node, layer in layers:
            spanned = layer.inputs[0] if layer.op == "conv_transpose" else layer
            places = list(dims.evaluate(spanned.shape, batch.sizes))
            weights = dims.evaluate(layer.inputs[1].shape, batch.sizes)
            del places[-1 if layer.op == "linear" else 1]
            work[node.name] += math.prod((*places, *weights))
    return work


def _relative_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:  # as after a threshold
        return math.inf
    is_finite = np.isfinite(expected)
    ours, theirs = (x[is_finite].astype(np.float64) for x in (actual, expected))
    error = np.square(ours - theirs).sum() / (np.square(theirs).sum() or 1)
    return float(error) if np.isfinite(error) else math.inf
