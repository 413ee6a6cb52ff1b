"""Wide nodes: those that keep their sums of float32 in float64, and round once at the end.

The mark is an attribute that no Symbol shows. It is set on the way to running a node.
"""

from fusion_backend.graph.node import Node

WIDE = "wide"

_ACCUMULATING = frozenset(
    {
        *("sum", "mean", "norm", "softmax", "log_softmax", "attention"),
        *("layer_norm", "rms_norm", "group_norm"),
        *("embedding_bag", "ragged_embedding_bag"),
    }
)


def can_widen(node: Node) -> bool:
    return node.op in _ACCUMULATING and node.dtype == "float32"


def widened(node: Node) -> Node:
    return node.replace(attrs={**node.attrs, WIDE: True}) if can_widen(node) else node


def is_wide(node: Node) -> bool:
    return WIDE in node.attrs
