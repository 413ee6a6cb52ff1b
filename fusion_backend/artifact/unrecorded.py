"""Which weights can be updated in a file from before recipes were recorded.

There a constant has the name of the first weight that it was made from, or none. It is taken for
that weight only where the graph shows that nothing was made of it.
"""

from collections.abc import Iterator

import numpy as np

from fusion_backend.graph import Array, Graph, Node, dtypes
from fusion_backend.graph.graph import every_node
from fusion_backend.graph.weights import Weight, Weights, constants_of
from fusion_backend.ops import LAYERS, LOOKUPS, QUANTIZERS

_OWNERS = LAYERS | LOOKUPS | {"batch_norm", "layer_norm", "group_norm", "rms_norm", "amp_cast"}
_PARAMETERS = ("weight", "bias", "running_mean", "running_var")
_SAMPLE_ROWS = 1024


def infer_weights(graph: Graph) -> Weights:
    causes = dict(_doubts(graph))
    weights = {}
    for node in constants_of(graph):
        if cause := causes.get(node.name) or causes.get(""):
            cause = (
                f"the file is of format version 1 and records no recipes, and {cause}. "
                "Optimize and save the model again"
            )
        if node.name:
            weights[node.name] = Weight(node.dtype, node.shape, why_frozen=cause or "")
    return weights


def _doubts(graph: Graph) -> Iterator[tuple[str, str]]:
    """Names, each with a reason to doubt it. The empty one stands for all."""
    for node in every_node(graph, bodies=False):
        for source in filter(lambda x: x.is_constant, node.inputs):
            if source.name and (cause := _doubt(node, source)):
                yield source.name, cause
            is_computed = not source.name and source.shape and source.dtype in dtypes.FLOATS
            if is_computed and node.op not in QUANTIZERS:
                yield "", f"{node.name} reads a constant that may have been computed from it"
        if node.op in LAYERS and any(x.op == "dequantize_rows" for x in node.inputs):
            yield from ((x.name, "int8 corrected it") for x in node.inputs[2:] if x.name)
        if fusion := node._fusion:
            inside = [set(map(_content, constants_of(x))) for x in (fusion.subgraph, fusion.body)]
            changed = inside[0] if fusion.kernel else inside[0] ^ inside[1]
            cause = f"the pattern {fusion.pattern!r} made something else of it"
            yield from ((name, cause) for name, _ in changed if name)
    tensors: dict[str, int] = {}
    for name, address in map(_content, constants_of(graph)):
        if name and tensors.setdefault(name, address) != address:
            yield name, "it holds that weight in several forms"


def _doubt(reader: Node, constant: Node) -> str | None:
    if reader.op in QUANTIZERS:
        return "it holds that weight in int8 alone"
    if reader.op not in _OWNERS or constant.name.rpartition(".")[2] not in _PARAMETERS:
        return f"{reader.name} may read a view of it"
    # A transposed weight kept its name, and only its shape can give it away.
    if reader.op in ("linear", "amp_cast") and constant.shape[:1] == constant.shape[1:]:
        return f"{reader.name} may read it transposed"
    if reader.op in LOOKUPS and constant is reader.inputs[0] and _looks_clipped(constant.value):
        return "its rows seem to have been clipped to a max_norm"
    return None


def _looks_clipped(table: Array) -> bool:
    """Whether several of the first rows are the longest, by one of the usual norms."""
    rows = table[:_SAMPLE_ROWS].astype(np.float64)
    norms = (np.linalg.norm(rows, order, axis=1) for order in (1, 2, np.inf) if rows.size)
    return any(np.count_nonzero(x > x.max() * (1 - 1e-6)) > 1 for x in norms)


def _content(constant: Node) -> tuple[str, int]:
    """Equal constants of one name share a tensor in a file."""
    return constant.name, constant.value.ctypes.data
