"""Running the chosen backends over a graph."""

import logging
import sys
import warnings

from fusion_backend.calling.definition import NONE
from fusion_backend.config import SKIPS, Options
from fusion_backend.errors import suggest
from fusion_backend.graph import Graph, Node
from fusion_backend.graph.graph import every_node
from fusion_backend.graph.inline import inline, unfused
from fusion_backend.graph.simplify import fold_amp_casts
from fusion_backend.graph.weights import Weights, freezing
from fusion_backend.report import Declined, fused_nodes
from fusion_backend.subgraph.api import SubgraphProperty
from fusion_backend.subgraph.partitioner import partition
from fusion_backend.subgraph.registry import find_backend, pattern_names, plugin_of

_logger = logging.getLogger("fusion_backend")


def choose_backends(options: Options) -> list[tuple[str, tuple[SubgraphProperty, ...]]]:
    source = options.sources.get("backend", "backend")
    return [find_backend(name, source) for name in options.backend or ("ONEDNN",)]


def run_backends(graph: Graph, options: Options) -> tuple[Graph, list[str], list[Declined]]:
    """The fused graph, the names of the backends that made it, and what they declined."""
    backends = choose_backends(options)
    disabled = {name.lower() for name in options.disable_patterns}
    warn_of_unknown_patterns(graph, options)
    graph = roll_back(graph, options)

    earlier = {node.name for node in graph.nodes}
    declined: list[Declined] = []
    for name, patterns in backends:
        if name == NONE:
            graph, declined = unfused(graph), []
        graph = fold_amp_casts(graph) if patterns else graph
        for pattern in patterns:
            if pattern.name.lower() not in disabled:
                graph, refusals = _partition(graph, pattern, options)
                declined += refusals

    if options.verbose or _logger.isEnabledFor(logging.DEBUG):
        made = [entry for entry in fused_nodes(graph) if entry.node not in earlier]
        for decision in [*(f"fused {e}" for e in made), *(f"declined {e}" for e in declined)]:
            log_decision(decision, options.verbose)
    return graph, [name for name, _ in backends], declined


def _partition(
    graph: Graph, pattern: SubgraphProperty, options: Options
) -> tuple[Graph, list[Declined]]:
    try:
        return partition(graph, pattern)
    except Exception as error:
        if (plugin := plugin_of(pattern)) is None or options.strict:
            raise
        message = f"the pattern {pattern.name!r} of the plugin {plugin!r} is left out: {error!r}"
        warnings.warn(message, stacklevel=1)
        return graph, []


def freeze_assumed(weights: Weights, graph: Graph) -> Weights:
    """`weights`, with those frozen whose values a pattern built into a fused node."""
    for node in every_node(graph, bodies=False):
        if (fusion := node._fusion) and fusion.assumed:
            reason = (
                f"the pattern {fusion.pattern!r} built its value into {node.name}. "
                "Optimize with that pattern in disable_patterns to keep it free"
            )
            weights = freezing(weights, fusion.assumed, reason)
    return weights


def warn_of_unknown_patterns(graph: Graph, options: Options) -> None:
    """A misspelt name would leave its pattern on without a word. A file may have an absent one."""
    if not options.disable_patterns:
        return
    made = (node._fusion.pattern for node in every_node(graph) if node._fusion)
    known = {name.lower() for name in (*pattern_names(), *made, *SKIPS)}
    for name in sorted({name.lower() for name in options.disable_patterns} - known):
        source = options.sources["disable_patterns"]
        _logger.warning("%s: %r names no pattern. %s", source, name, suggest(name, known))


def roll_back(graph: Graph, options: Options) -> Graph:
    """Undo the fusions that the disabled patterns made earlier, and those that took them in."""
    disabled = {name.lower() for name in options.disable_patterns}

    def subgraph(node: Node) -> Graph | None:
        if (fusion := node._fusion) is None:
            return None
        is_undone = fusion.pattern.lower() in disabled or any(map(subgraph, fusion.subgraph.nodes))
        return fusion.subgraph if is_undone else None

    return inline(graph, subgraph, rename=False) if any(map(subgraph, graph.nodes)) else graph


def log_decision(decision: str, verbose: bool) -> None:
    """With the switch on, a decision is seen however logging is set up, and if it is not."""
    if not verbose:
        _logger.debug("%s", decision)
    elif _logger.hasHandlers():
        record = _logger.makeRecord(_logger.name, logging.INFO, __file__, 0, decision, (), None)
        _logger.handle(record)
    else:
        print(f"fusion_backend: {decision}", file=sys.stderr)
