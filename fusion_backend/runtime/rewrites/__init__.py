"""Choices of the lowering that change the opened graph, and never the Symbol."""

from fusion_backend.graph import Graph
from fusion_backend.runtime.machine import Machine


def rewrite_for_speed(graph: Graph, machine: Machine) -> Graph:
    return graph
