"""The int8 ops around a layer, a lookup or a pooling, taken into it, as its kernel has them.

    linear(dequantize(q), dequantize_rows(w, s), b)  ->  int8_linear(q, w, s, b)
    linear(round_rows(x), dequantize_rows(w, s), b)  ->  int8_linear(x, w, s, b)
    embedding(dequantize_rows(t, s), ids)            ->  int8_embedding(t, s, ids)
    quantize(avg_pool(dequantize(q)))                ->  int8_avg_pool(q)

A convolution goes as a `linear` does. What fits none of these is left to the emulation's forms.
"""

import numpy as np

from fusion_backend.graph import Graph, Node, int8
from fusion_backend.graph.build import constant
from fusion_backend.graph.int8 import quant_params
from fusion_backend.ops import LOOKUPS, POOLS
from fusion_backend.runtime.groups import rewrite
from fusion_backend.runtime.rewrites.int8_emulation import emulated


def keep_int8_tables(graph: Graph) -> Graph:
    """Even where layers are emulated: a table may be too large to widen."""

    def absorb(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.op not in LOOKUPS or not _is_stored(inputs[0]):
            return None
        return node.replace(op=f"int8_{node.op}", inputs=(*inputs[0].inputs, *inputs[1:]))

    return graph.rewrite(absorb)


def use_int8_kernels(graph: Graph) -> Graph:
    def absorb(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        new = node.replace(inputs=inputs)
        if node.op in ("linear", "conv"):
            return _layer(new)
        if node.op in POOLS and _is_plain(inputs[0], "dequantize"):
            return _pool(new.replace(inputs=inputs[0].inputs), quant_params=quant_params(inputs[0]))
        is_only_reader = _is_plain(node, "quantize") and graph.is_private(node.inputs[0])
        if is_only_reader and (pool := inputs[0]).op in POOLS:
            return _pool(pool.replace(dtype=node.dtype), result_quant_params=quant_params(node))
        return None

    def emulate(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        return emulated(node, inputs) if node.op in ("dequantize_rows", "round_rows") else None

    return rewrite(graph.rewrite(absorb), emulate)


def _pool(node: Node, **given: tuple[float, int]) -> Node:
    attrs = {"quant_params": None, "result_quant_params": None, **node.attrs, **given}
    return node.replace(op=f"int8_{node.op.removeprefix('int8_')}", attrs=attrs)


def _is_plain(node: Node, op: str) -> bool:
    return node.op == op and len(node.inputs) == 1


def _is_stored(weight: Node) -> bool:
    return weight.op == "dequantize_rows" and all(x.is_constant for x in weight.inputs)


def _layer(node: Node) -> Node | None:
    source, weight, *bias = node.inputs
    if not _is_stored(weight) or not all(x.is_constant for x in bias) or int8.why_no_kernel(node):
        return None
    if _is_plain(source, "dequantize"):
        params = quant_params(source)
    elif source.op == "round_rows" and node.op == "linear":
        params = None
        if not all(x.is_constant and x.shape == weight.shape[1:] for x in source.inputs[1:]):
            return None
    else:
        return None
    steps, scales = weight.inputs
    rows = int8.as_rows(steps.value, int8.joins_last_taps(node))
    if not int8.is_depthwise(node) and int8.group_peaks(rows).max() > int8.GROUP_LIMIT:
        return None
    bias = bias or [constant(np.zeros(len(rows), np.float32))]
    inputs = (source.inputs[0], steps, scales, *bias, *source.inputs[1:])
    attrs = {**node.attrs, "quant_params": params}
    return node.replace(op=f"int8_{node.op}", inputs=inputs, attrs=attrs)
