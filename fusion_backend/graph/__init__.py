"""The graph: nodes, the op table, symbolic sizes, and the passes that simplify it.

Nothing here knows torch or oneDNN, so a graph outlives the versions that made it.
"""

from fusion_backend.graph.dims import Dim, Shape, Size
from fusion_backend.graph.graph import Graph
from fusion_backend.graph.node import Array, Fusion, Node

__all__ = ["Array", "Dim", "Fusion", "Graph", "Node", "Shape", "Size"]
