"""From a Symbol's graph to the lowered graph. The Symbol stays as it is.

A lowered graph has no fused nodes, but for those with a Python kernel. Each node is in a group, and
may be of one of the lowered ops.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial

from fusion_backend.graph import Graph, Node, dims
from fusion_backend.graph.consistency import Inconsistent, ShapeCheck, check_structure
from fusion_backend.graph.graph import every_node
from fusion_backend.graph.node import noting_reads
from fusion_backend.graph.simplify import fold_amp_casts
from fusion_backend.ops import ALL_OPS, QUANTIZERS
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.groups import opened
from fusion_backend.runtime.low_precision import choose_precisions, has_int8_kernels
from fusion_backend.runtime.rewrites.accumulation import expose_reductions, hides_a_reduction
from fusion_backend.runtime.rewrites.bands import drop_true_terms, use_bands
from fusion_backend.runtime.rewrites.batch_norm import decompose_batch_norms
from fusion_backend.runtime.rewrites.int8 import keep_int8_tables, use_int8_kernels
from fusion_backend.runtime.rewrites.int8_emulation import emulate_int8
from fusion_backend.runtime.rewrites.padding import skip_padding
from fusion_backend.runtime.rewrites.precision import write_out_roundings
from fusion_backend.runtime.rewrites.retrieval import fuse_retrieval
from fusion_backend.runtime.rewrites.sharing import share_values
from fusion_backend.runtime.rewrites.siblings import merge_sibling_layers
from fusion_backend.runtime.rewrites.tables import fold_tables
from fusion_backend.runtime.rewrites.unread_rows import skip_unread_rows

VERIFY = False  # whether `verify` runs after each rewrite. The tests turn it on


def prepare(
    graph: Graph,
    context: Context | None,
    *,
    native: bool,
    safe: bool,
    emulate: bool = False,
    may_zero: Collection[int] = (),
) -> Graph:
    """The graph to run. With no context, what only serves speed is left out.

    Unless all is to run in torch, each fused node's body takes its place. With `emulate`, int8 is
    computed in float32 even where it has kernels. The outputs that `may_zero` numbers may have
    zeros at their padded positions.
    """
    graph = open_fused_nodes(graph, safe=safe) if native else opened(graph, lambda node: None)
    verified = None
    for rewrite in _rewrites(graph, context, native, safe, emulate, may_zero):
        with noting_reads() as reads:
            graph = rewrite(graph)
        if context:
            context.inspected += reads
        if VERIFY and (outline := _outline(graph)) != verified:
            verify(graph)
            verified = outline
    if context:
        context.graphs.append(graph)
    return graph


def open_fused_nodes(graph: Graph, *, safe: bool) -> Graph:
    def body(node: Node) -> Graph | None:
        if safe and hides_a_reduction(node):
            return node.subgraph
        return node._fusion.body if node._fusion and not node._fusion.kernel else None

    return fold_amp_casts(opened(graph, body))


def _rewrites(
    graph: Graph,
    context: Context | None,
    native: bool,
    safe: bool,
    emulate: bool,
    may_zero: Collection[int],
) -> Iterator[Callable[[Graph], Graph]]:
    if any(node.op in QUANTIZERS for node in graph.nodes):
        if native:
            yield keep_int8_tables
        has_kernels = native and not emulate and has_int8_kernels(context)
        yield use_int8_kernels if has_kernels else emulate_int8
    if safe:
        yield partial(expose_reductions, native=native)
    if not native:
        return
    if context and context.options.skips("shared_values"):
        yield partial(share_values, context=context)
    # An emulation goes by the precisions that were chosen, and reported, for its program.
    if context and not emulate:
        choose_precisions(graph, context)
        yield drop_true_terms
        if context.options.skips("unread_rows"):
            yield partial(skip_unread_rows, context=context)
        yield fuse_retrieval
        yield partial(fold_tables, context=context)
        yield merge_sibling_layers
    yield partial(write_out_roundings, with_kernels=context.features if context else ())
    yield decompose_batch_norms
    if context and context.options.skips("padding"):
        yield partial(skip_padding, context=context, may_zero=may_zero)
    if context and context.options.skips("masked_blocks"):
        yield partial(use_bands, context=context)


def _outline(graph: Graph) -> list[object]:
    """All that `verify` reads. Most rewrites find nothing to do in most graphs."""
    return [
        (x.op, x.attrs, x._fusion, x._group is None, [(y.dtype, y.shape) for y in (x, *x.inputs)])
        for x in graph.nodes
    ]


def verify(graph: Graph) -> None:
    """Raise Inconsistent unless each node fits its entry in the op table, and has a group."""
    names = dims.names_in([(x.shape, x.attrs) for x in (*graph.inputs, *every_node(graph))])
    check_structure(graph, names, ALL_OPS)
    ShapeCheck(graph)({name: dims.Dim(name) for name in names})
    if strays := [node for node in graph.nodes if node._group is None]:
        raise Inconsistent(f"{strays[0]} is in no group")
