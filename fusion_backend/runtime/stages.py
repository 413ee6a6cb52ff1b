"""Cutting a lowered graph into stages: native segments, and what runs from Python between them.

A segment also ends where it has counted a mask, since what follows needs a plan for that count.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from fusion_backend import native
from fusion_backend.graph import Graph, Node, dims
from fusion_backend.graph.build import apply, cast
from fusion_backend.ops import COUNTERS
from fusion_backend.report import TimedStep
from fusion_backend.runtime.batches import Batches
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.groups import adopted, new_group
from fusion_backend.runtime.hosted import Hosted
from fusion_backend.runtime.schedule import Schedule
from fusion_backend.runtime.segment import Segment
from fusion_backend.runtime.units import Unit


def with_counts(graph: Graph) -> tuple[Graph, dict[Node, str]]:
    """A node ahead of each op such as `nonzero` that counts its results, and that size's name."""
    counts: dict[str, Node] = {}

    def count(node: Node, inputs: tuple[Node, ...]) -> None:
        size = node.shape[0] if node.op in COUNTERS else 0
        if dims.is_from_data(size) and str(size) not in counts:
            # A negative number of repeats is for the op itself to report.
            each = cast(inputs[0], "int64") if node.op == "nonzero" else apply("relu", inputs[0])
            total = apply("sum", each, axes=tuple(range(len(each.shape))), keepdim=False)
            counts[str(size)] = adopted(total, new_group(node))

    if any(node.op in COUNTERS for node in graph.nodes):
        graph = graph.rewrite(count)
    return graph, {node: name for name, node in counts.items()}


class NativeProgram:
    """The segments of a graph that needs no Python."""

    def __init__(
        self,
        graph: Graph,
        units: Sequence[Unit],
        counts: Mapping[Node, str],
        context: Context,
        batches: Batches,
    ) -> None:
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self.segments: list[Segment] = []
        names = sorted(dims.names_in([node.shape for node in graph.inputs]))
        rest, values, chain = list(units), list(graph.inputs), []
        for count in (*counts, None):
            # A count is found as early as it can be, so that little crosses to the next segment.
            members = _leading_to(count, rest) if count else rest
            rest = [unit for unit in rest if unit not in members] if count else []
            outputs = graph.outputs
            if count:
                later = {*graph.outputs, *(node for unit in rest for node in unit.inputs)}
                outputs = (*(x for unit in members for x in unit.outputs if x in later), count)
            is_first = not self.segments
            inputs = graph.inputs if is_first else _read_by(members, outputs)
            segment = Segment(
                Schedule(members, inputs, outputs),
                context,
                names,
                counted=counts[count] if count else None,
                batches=batches,
                takes_the_call=is_first,
            )
            self.segments.append(segment)
            chain.append((segment.plans, segment.plan_for_key, [*map(values.index, inputs)]))
            values += outputs
            names = [*names, counts[count]] if count else names
        # A call whose dtypes and shapes have been seen, and so checked. Any other gives None.
        self.run_known = native.Chain(chain).run if counts else self.segments[0].plans.run

    def run(
        self,
        tensors: Sequence[Any],
        sizes: dict[str, int],
        as_torch: bool,
        timings: list[TimedStep] | None = None,
    ) -> list[Any]:
        values = dict(zip(self.inputs, tensors, strict=True))
        for segment in self.segments:
            given = [values[node] for node in segment.inputs]
            results = segment.run(given, sizes, as_torch and segment is self.segments[-1], timings)
            values.update(zip(segment.outputs, results, strict=True))
        return results


def mixed_stages(
    graph: Graph,
    units: Sequence[Unit],
    counts: Mapping[Node, str],
    hosted: Mapping[Node, Hosted],
    context: Context,
    beside_torch: bool,
) -> Iterator[Hosted | Segment]:
    """The outputs of `graph` include the counts."""
    counts_before = itertools.accumulate((unit.result in counts for unit in units), initial=0)
    keys = {unit: (unit.lead in hosted, n) for unit, n in zip(units, counts_before, strict=False)}
    for (is_hosted, _), run in itertools.groupby(units, keys.__getitem__):
        members = list(run)
        if is_hosted:
            yield from (hosted[unit.lead] for unit in members)
            continue
        inside = {node for unit in members for node in unit.nodes}
        outputs = [x for unit in members for x in unit.outputs if not graph.stays_inside(x, inside)]
        inputs = _read_by(members, ())
        names = sorted(dims.names_in([(x.shape, x.attrs) for x in (*inputs, *inside)]))
        schedule, counted = Schedule(members, inputs, outputs), counts.get(members[-1].result)
        yield Segment(schedule, context, names, counted=counted, beside_torch=beside_torch)


def _leading_to(node: Node, units: Sequence[Unit]) -> list[Unit]:
    needed, found = {node}, []
    for unit in reversed(units):
        if not needed.isdisjoint(unit.outputs):
            needed.update(unit.inputs)
            found.append(unit)
    return found[::-1]


def _read_by(units: Sequence[Unit], outputs: Collection[Node]) -> list[Node]:
    inside = {node for unit in units for node in unit.nodes}
    reads = dict.fromkeys([*(node for unit in units for node in unit.inputs), *outputs])
    return [node for node in reads if node not in inside and not node.is_constant]
