"""Choices of the lowering, which change the graph that is lowered and never the Symbol.

A constant that a rewrite makes carries a `note`, which the report shows beside the step that
reads it.
"""

from fusion_backend.graph import Graph, Node
from fusion_backend.graph.inline import inline
from fusion_backend.graph.ops import INT8_OPS
from fusion_backend.graph.simplify import fold_amp_casts
from fusion_backend.runtime.low_precision import choose_precisions, has_int8_kernels
from fusion_backend.runtime.machine import Machine
from fusion_backend.runtime.rewrites.accumulation import hides_a_reduction, widen_accumulators
from fusion_backend.runtime.rewrites.batch_norm import decompose_batch_norms
from fusion_backend.runtime.rewrites.int8 import keep_int8_tables, use_int8_kernels
from fusion_backend.runtime.rewrites.int8_emulation import emulate_int8
from fusion_backend.runtime.rewrites.precision import write_out_roundings
from fusion_backend.runtime.rewrites.siblings import merge_sibling_layers
from fusion_backend.runtime.rewrites.tables import fold_tables


def prepare(
    graph: Graph, machine: Machine | None, *, native: bool, safe: bool, emulate: bool = False
) -> Graph:
    """The graph to run. With no machine, what only serves speed is left out.

    Unless all is to run in torch, each fused node's body takes its place. A node with a Python
    kernel stays. With `emulate`, int8 is computed in float32 even where it has kernels.
    """
    if native:
        graph = open_fused_nodes(graph, safe=safe)
    if any(node.op in INT8_OPS for node in graph.nodes):
        graph = keep_int8_tables(graph) if native else graph
        has_kernels = native and not emulate and has_int8_kernels(machine)
        graph = use_int8_kernels(graph) if has_kernels else emulate_int8(graph)
    if safe:
        graph = widen_accumulators(graph)
    if not native:
        return graph
    # An emulation goes by the precisions that were chosen, and reported, for its program.
    if machine and not emulate:
        choose_precisions(graph, machine)
        graph = merge_sibling_layers(fold_tables(graph, machine)) if machine.library else graph
    with_kernels = machine.low_kernels if machine else set()
    return decompose_batch_norms(write_out_roundings(graph, with_kernels))


def open_fused_nodes(graph: Graph, *, safe: bool) -> Graph:
    def body(node: Node) -> Graph | None:
        if safe and hides_a_reduction(node):
            return node.subgraph
        return node._fusion.body if node._fusion and not node._fusion.kernel else None

    return fold_amp_casts(inline(graph, body, rename=True))
