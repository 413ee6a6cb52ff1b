"""Choices of the lowering that change the opened graph, and never the Symbol.

A constant that a rewrite makes carries a `note`, which the report shows beside the step that
reads it.
"""

from fusion_backend.graph import Graph
from fusion_backend.runtime.machine import Machine
from fusion_backend.runtime.rewrites.siblings import merge_sibling_layers
from fusion_backend.runtime.rewrites.tables import fold_tables


def rewrite_for_speed(graph: Graph, machine: Machine) -> Graph:
    return merge_sibling_layers(fold_tables(graph, machine))
