"""Keeping a graph free of cycles while groups of its nodes are merged.

Each vertex, a node or a merged group, has a level that never falls along an edge. A path that
leaves a group and comes back stays between the group's lowest and highest levels, so only that
window is searched. It is searched from both ends at once, and the search that ends first moves
what it saw to its edge of the window. A match thus costs the smaller of its two neighbourhoods.
"""

import heapq
from collections.abc import Collection, Iterator, Sequence

from fusion_backend.graph import Graph, Node


class Contraction:
    """A graph in which groups of nodes count as one vertex. Vertices are numbers."""

    def __init__(self, graph: Graph) -> None:
        self._index = {node: index for index, node in enumerate(graph.nodes)}
        self._level = list(range(len(graph.nodes)))
        self._members = {index: [node] for node, index in self._index.items()}
        self._after = [{self._index[r] for r in graph.readers(node)} for node in graph.nodes]
        self._before = [
            {self._index[source] for source in node.inputs if source in self._index}
            for node in graph.nodes
        ]
        self._pending: tuple[set[int], set[int], int] | None = None

    def sort(self, nodes: Collection[Node]) -> list[Node]:
        return sorted(nodes, key=self._index.__getitem__)

    def fits(self, nodes: Collection[Node]) -> bool:
        """Whether `nodes`, none of them merged yet, can be merged without a cycle."""
        group = {self._index[node] for node in nodes}
        low, high = self._window(group)
        searches = [(self._after, high, set[int]()), (self._before, low, set[int]())]
        walks = [self._walk(group, edges, seen) for edges, _, seen in searches]
        while True:
            for walk, (edges, level, seen) in zip(walks, searches, strict=True):
                if (vertex := next(walk, None)) is None:
                    self._pending = group, seen, level
                    return True
                if not group.isdisjoint(edges[vertex]):
                    return False

    def merge(self) -> None:
        """Merge the nodes that `fits` accepted last."""
        assert self._pending is not None
        (group, moved, level), self._pending = self._pending, None
        merged = max(group)
        for vertex in (*moved, merged):
            self._level[vertex] = level
        for edges, opposite in ((self._after, self._before), (self._before, self._after)):
            edges[merged] = {other for vertex in group for other in edges[vertex]} - group
            for other in edges[merged]:
                opposite[other] -= opposite[other] & group
                opposite[other].add(merged)
        self._members[merged] = [self._members.pop(vertex)[0] for vertex in sorted(group)]

    def detours(self, nodes: Collection[Node]) -> tuple[set[Node], set[Node]]:
        """The nodes at which paths leave `nodes` to come back, and those at which they do."""
        group = {self._index[node] for node in nodes}
        below = set(self._walk(group, self._after, set()))
        above = set(self._walk(group, self._before, set()))
        return (
            {node for node in nodes if self._after[self._index[node]] & above},
            {node for node in nodes if self._before[self._index[node]] & below},
        )

    def schedule(self) -> Iterator[Sequence[Node]]:
        """The nodes of each vertex, in an order as near to the graph's own as the groups allow."""
        waiting = {vertex: len(self._before[vertex]) for vertex in self._members}
        ready = sorted(vertex for vertex, count in waiting.items() if not count)
        while ready:
            vertex = heapq.heappop(ready)
            yield self._members[vertex]
            for other in self._after[vertex]:
                waiting[other] -= 1
                if not waiting[other]:
                    heapq.heappush(ready, other)

    def _window(self, group: set[int]) -> tuple[int, int]:
        levels = [self._level[vertex] for vertex in group]
        return min(levels), max(levels)

    def _walk(self, group: set[int], edges: list[set[int]], seen: set[int]) -> Iterator[int]:
        """The outside vertices of the window that `edges` lead to from the group."""
        low, high = self._window(group)
        pending = list(group) if len(group) > 1 else []
        while pending:
            for vertex in edges[pending.pop()]:
                if (
                    vertex not in seen
                    and vertex not in group
                    and low <= self._level[vertex] <= high
                ):
                    seen.add(vertex)
                    pending.append(vertex)
                    yield vertex
