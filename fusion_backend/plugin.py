"""All that the author of a pattern needs. The built-in patterns use nothing else."""

from fusion_backend._util.decline import require
from fusion_backend.graph import Graph, Node
from fusion_backend.graph.build import apply, constant, derived, permute, reshape
from fusion_backend.graph.recipes import recipe
from fusion_backend.graph.table_rows import table_rows
from fusion_backend.subgraph.api import FusedOp, SubgraphProperty, SubgraphSelector
from fusion_backend.subgraph.chain import PostOpChain
from fusion_backend.subgraph.matching import either_order, require_private, scalar
from fusion_backend.subgraph.registry import register_backend, register_property
from fusion_backend.subgraph.rooted import Match, Rooted

__all__ = [
    "FusedOp",
    "Graph",
    "Match",
    "Node",
    "PostOpChain",
    "Rooted",
    "SubgraphProperty",
    "SubgraphSelector",
    "apply",
    "constant",
    "derived",
    "either_order",
    "permute",
    "recipe",
    "register_backend",
    "register_property",
    "require",
    "require_private",
    "reshape",
    "scalar",
    "table_rows",
]
