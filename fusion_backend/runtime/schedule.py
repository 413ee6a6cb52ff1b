"""The units of a native segment, and all that is known of them before any shape is."""

import math
from collections.abc import Sequence

from fusion_backend.graph import Node
from fusion_backend.runtime.units import Unit

_MAX_NESTING = 64  # of concats that share one buffer; each level is a call in the builder


class Schedule:
    def __init__(
        self, units: Sequence[Unit], inputs: Sequence[Node], outputs: Sequence[Node]
    ) -> None:
        self.units, self.inputs, self.outputs = tuple(units), tuple(inputs), tuple(outputs)
        self._last_read: dict[Node, float] = {}
        self._fixed: set[Node] = set()
        for position, unit in enumerate(units):
            self._last_read.update(dict.fromkeys(unit.inputs, position))
            if all(map(self.is_fixed, unit.inputs)):
                self._fixed.update(unit.nodes)
        self._last_read.update(dict.fromkeys(outputs, math.inf))

        # For a value that may be written straight into a concat's buffer: its reader on the way.
        self.joins: dict[Node, Node] = {}
        nesting: dict[Node, int] = {}
        for reader in (unit.lead for unit in reversed(units)):
            level = nesting.get(reader, 0)
            leads_to_join = reader.op in ("concat", "stack") or (reader.op == "reshape" and level)
            if leads_to_join and level < _MAX_NESTING:
                parts = [x for x in reader.inputs if not self.is_fixed(x)]
                self.joins.update(dict.fromkeys(parts, reader))
                nesting.update(dict.fromkeys(parts, level + 1))

    def is_fixed(self, node: Node) -> bool:
        """Whether the value depends on shapes alone, and so is computed once for each plan."""
        return node.is_constant or node in self._fixed

    def is_output(self, node: Node) -> bool:
        return self.last_read(node) == math.inf

    def last_read(self, node: Node) -> float:
        """The position of the last unit that reads the value."""
        return self._last_read.get(node, 0)
