"""The graph: its nodes, where its constants come from, and the passes that need no machine.

Nothing here knows torch or oneDNN, so a graph outlives the versions that made it.
"""

from fusion_backend.graph.graph import Graph
from fusion_backend.graph.node import Array, Fusion, Node
from fusion_backend.ops import dims, dtypes
from fusion_backend.ops.dims import Dim, Shape, Size

__all__ = ["Array", "Dim", "Fusion", "Graph", "Node", "Shape", "Size", "dims", "dtypes"]
