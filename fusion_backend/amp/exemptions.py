"""The nodes that keep their types whatever the lists say."""

import difflib
import fnmatch
import logging
from collections.abc import Iterable

from fusion_backend.graph import Graph, Node, dtypes
from fusion_backend.graph.graph import every_node
from fusion_backend.graph.inline import inline
from fusion_backend.graph.ops import LAYERS


def excluded_names(graph: Graph, patterns: Iterable[str]) -> set[str]:
    """Each is a node's name or the path of a module, with its submodules, or a glob of either."""
    nodes, names = list(every_node(graph, bodies=False)), set()
    for pattern in patterns:
        found = {node.name for node in nodes if _matches(node, pattern)}
        if not found:
            known = {text for node in nodes for text in (node.name, node.module_path) if text}
            nearest = ", ".join(difflib.get_close_matches(pattern, known, cutoff=0))
            logging.getLogger("fusion_backend").warning(
                "the excluded name %r is no node or module. The nearest: %s", pattern, nearest
            )
        names |= found
    return names


def _matches(node: Node, pattern: str) -> bool:
    parts = node.module_path.split(".") if node.module_path else []
    texts = [node.name, *(".".join(parts[: end + 1]) for end in range(len(parts)))]
    return any(text == pattern or fnmatch.fnmatchcase(text, pattern) for text in texts)


def id_carriers(graph: Graph) -> set[str]:
    """The nodes whose floats become integers, as far back as the nearest layer."""
    flat = inline(graph, lambda node: node.subgraph, rename=False)
    carriers: set[Node] = set()
    for node in reversed(flat.nodes):
        to_integers = node.op == "cast" and node.dtype in dtypes.INTEGERS
        if to_integers or (node in carriers and node.op not in LAYERS):
            carriers.update(x for x in node.inputs if x.dtype in dtypes.FLOATS)
    return {node.name for node in carriers if node.op not in ("input", "constant")}
