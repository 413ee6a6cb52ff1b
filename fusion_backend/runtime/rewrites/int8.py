"""The int8 ops around a layer, a lookup or a pooling, taken into it, as its kernel has them.

    linear(dequantize(q), dequantize_rows(w, s), b)  ->  int8_linear(q, w, s, b)
    linear(round_rows(x), dequantize_rows(w, s), b)  ->  int8_linear(x, w, s, b)
    embedding(dequantize_rows(t, s), ids)            ->  embedding(t with its scales, ids)
    quantize(avg_pool(dequantize(q)))                ->  avg_pool(q)

A convolution goes as a `linear` does. What fits none of these is left to the emulation's forms.
"""

import numpy as np

from fusion_backend.graph import Graph, Node, int8
from fusion_backend.graph.build import constant
from fusion_backend.graph.int8 import code_of
from fusion_backend.graph.ops import POOLS, TABLE_READERS
from fusion_backend.runtime.rewrites.int8_emulation import emulated


def keep_int8_tables(graph: Graph) -> Graph:
    """Even where layers are emulated: a table may be too large to widen."""

    def absorb(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.op not in TABLE_READERS or not _is_stored(inputs[0]):
            return None
        table, scales = inputs[0].inputs
        return node.replace(inputs=(table.replace(attrs={"scales": scales}), *inputs[1:]))

    return graph.rewrite(absorb)


def use_int8_kernels(graph: Graph) -> Graph:
    def absorb(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        new = node.replace(inputs=inputs)
        if node.op in ("linear", "conv"):
            return _layer(new)
        if node.op in POOLS and _is_plain(inputs[0], "dequantize"):
            attrs = {**node.attrs, "source_code": code_of(inputs[0])}
            return new.replace(inputs=inputs[0].inputs, attrs=attrs)
        is_only_reader = _is_plain(node, "quantize") and graph.is_private(node.inputs[0])
        if is_only_reader and (pool := inputs[0]).op in POOLS:
            return pool.replace(dtype=node.dtype, attrs={**pool.attrs, "out_code": code_of(node)})
        return None

    def emulate(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        return emulated(node, inputs) if node.op in ("dequantize_rows", "round_rows") else None

    return graph.rewrite(absorb).rewrite(emulate)


def _is_plain(node: Node, op: str) -> bool:
    return node.op == op and len(node.inputs) == 1


def _is_stored(weight: Node) -> bool:
    return weight.op == "dequantize_rows" and all(x.is_constant for x in weight.inputs)


def _layer(node: Node) -> Node | None:
    source, weight, *bias = node.inputs
    if not _is_stored(weight) or not all(x.is_constant for x in bias) or int8.why_no_kernel(node):
        return None
    attrs: dict[str, object]
    if _is_plain(source, "dequantize"):
        attrs = {"code": code_of(source), "factors": None}
    elif source.op == "round_rows" and node.op == "linear":
        attrs = {"code": None, "factors": source.optional_input("factors")}
        if not all(x.is_constant and x.shape == weight.shape[1:] for x in source.inputs[1:]):
            return None
    else:
        return None
    steps, scales = weight.inputs
    if int8.group_peaks(int8.as_rows(steps.value, node)).max() > int8.GROUP_LIMIT:
        return None
    bias = bias or [constant(np.zeros(len(scales.value), np.float32))]
    inputs = (source.inputs[0], steps, scales, *bias)
    return node.replace(op=f"int8_{node.op}", inputs=inputs, attrs={**node.attrs, **attrs})
