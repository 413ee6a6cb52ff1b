"""The nodes that keep their types whatever the lists say."""

import difflib
import fnmatch
import logging
from collections.abc import Iterable

from fusion_backend.graph import Graph, Node, dtypes
from fusion_backend.graph.graph import every_node
from fusion_backend.graph.inline import unfused
from fusion_backend.ops import LAYERS, MOVERS

_PERIODIC = ("sin", "cos", "tan", "sinc", "polar")
_LINEAR = MOVERS | set("linear matmul conv add sub mul div neg sum mean cumsum cast".split())


def excluded_names(graph: Graph, patterns: Iterable[str]) -> set[str]:
    """Each is a node's name or the path of a module, with its submodules, or a glob of either."""
    nodes, names = list(every_node(graph, bodies=False)), set()
    for pattern in patterns:
        found = {node.name for node in nodes if _matches(node, pattern)}
        if not found:
            known = {text for node in nodes for text in (node.name, node.module_path) if text}
            nearest = ", ".join(difflib.get_close_matches(pattern, known, cutoff=0))
            logging.getLogger("fusion_backend").warning(
                "the excluded name %r matches no node or module. The nearest: %s", pattern, nearest
            )
        names |= found
    return names


def _matches(node: Node, pattern: str) -> bool:
    parts = node.module_path.split(".") if node.module_path else []
    texts = [node.name, *(".".join(parts[: end + 1]) for end in range(len(parts)))]
    return any(text == pattern or fnmatch.fnmatchcase(text, pattern) for text in texts)


def sensitive_nodes(graph: Graph) -> dict[str, str]:
    """The names of the nodes that must not be rounded, also inside fused ones, each with why."""
    flat = unfused(graph)
    found = {
        "the model turns autocast off for it": [x for x in flat.nodes if x._autocast_off],
        "its results become angles": _nodes_feeding_angles(flat),
        "its results become ids": _nodes_feeding_ids(flat),
    }
    return {
        node.name: reason
        for reason, nodes in found.items()
        for node in nodes
        if node.op not in ("input", "constant")
    }


def _nodes_feeding_ids(graph: Graph) -> set[Node]:
    """The nodes whose floats become integers, as far back as the nearest layer."""
    feeders: set[Node] = set()
    for node in reversed(graph.nodes):
        to_integers = node.op == "cast" and node.dtype in dtypes.INTEGERS
        if to_integers or (node in feeders and node.op not in LAYERS):
            feeders.update(x for x in node.inputs if x.dtype in dtypes.FLOATS)
    return feeders


def _nodes_feeding_angles(graph: Graph) -> set[Node]:
    """The nodes that compute the argument of a periodic function, where any rounding is too much.

    They reach back to the inputs, but end where a layer reads a hidden activation, and at a
    residual stream. So the network before them may still be rounded.
    """
    hidden, feeders = _hidden_activations(graph), set[Node]()
    for node in reversed(graph.nodes):
        if node in feeders or _is_periodic(node):
            feeders.update(
                x
                for x in node.inputs
                if x.dtype not in (*dtypes.INTEGERS, "bool")
                and not (x in hidden and (node.op in LAYERS or _is_residual(graph, x)))
            )
    return feeders


def _is_periodic(node: Node) -> bool:
    name = node.op.split(".")[1] if "." in node.op else node.op
    return name in _PERIODIC or (name == "exp" and node.dtype.startswith("complex"))


def _hidden_activations(graph: Graph) -> set[Node]:
    """The values that have been through a layer, and then through something nonlinear."""
    after_layer, hidden = set[Node](), set[Node]()
    for node in graph.nodes:
        if node.op in LAYERS or not after_layer.isdisjoint(node.inputs):
            after_layer.add(node)
            if node.op not in _LINEAR or not hidden.isdisjoint(node.inputs):
                hidden.add(node)
    return hidden


def _is_residual(graph: Graph, value: Node) -> bool:
    """Whether it is the x of an `x + f(x)`. That includes Snake, the activation x + sin(x)**2."""
    readers = graph.readers(value)
    sums = (x for x in readers if x.op == "add" and all(y.shape == x.shape for y in x.inputs))
    return len(readers) > 1 and any(sums)
