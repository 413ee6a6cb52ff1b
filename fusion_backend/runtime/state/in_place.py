"""A graph that changes few parts of a large buffer, at the cost of those parts.

The graph is cut at each write. A stage is a program of its own, which reads the buffer as the
writes before it have left it, and the write itself is done in NumPy.
"""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusion_backend._util.decline import Decline, require
from fusion_backend.calling.tensors import to_array
from fusion_backend.graph import Graph, Node, dims, dtypes
from fusion_backend.graph.build import placeholder
from fusion_backend.graph.inline import inline
from fusion_backend.report import Kernel, TimedStep
from fusion_backend.runtime.program import Program
from fusion_backend.runtime.state.buffers import Buffers
from fusion_backend.runtime.state.writes import History, Version, Write
from fusion_backend.runtime.views import View, dense_strides

LARGE_BYTES = 256 << 10  # a smaller buffer is copied in less time than a stage takes
_KERNEL = "numpy"


@dataclass(frozen=True)
class _Stage:
    program: Program | None  # None where it has nothing to compute
    inputs: tuple[Node, ...]  # those after the graph's own
    outputs: tuple[Node, ...]
    write: Write | None  # which follows it
    gives_arrays: bool  # whatever the call gives: it is native, and the caller gets nothing of it


class InPlaceProgram:
    """It runs as a `Program` does, and gives None for the new values that it wrote in place."""

    whole = None

    def __init__(
        self, graph: Graph, updates: Mapping[int, int], first: int, bind: Callable[[Graph], Program]
    ) -> None:
        """The state begins at input `first`. Declines a graph that has nothing to gain."""
        self._graph = graph = inline(graph, _if_it_writes, rename=False)
        self._versions, writes = dict[Node, Version](), list[Write]()
        self._results: list[Node | None] = list(graph.outputs)
        for index, output in updates.items():
            if index >= first and _nbytes(old := graph.inputs[index]) >= LARGE_BYTES:
                with contextlib.suppress(Decline):
                    history = _history(old, graph.outputs[output], index - first)
                    writes += history.versions[graph.outputs[output]].writes
                    self._versions |= history.versions
                    self._results[output] = None
        require(writes, "no large buffer is changed in part")
        # To read a view that has gaps, a stage needs the value that it is a view of.
        self._versions = {
            node: x
            for node, x in self._versions.items()
            if x.window.is_dense() or node.kind != "view"
        }
        parts = self._cut(sorted(writes, key=lambda write: write.node._serial))
        self._stages = [self._bound(*part, bind) for part in parts]
        self._programs = [stage.program for stage in self._stages if stage.program]
        self.torch_ops = [entry for program in self._programs for entry in program.torch_ops]
        self.skips_padding = any(program.skips_padding for program in self._programs)

    def _cut(self, writes: Sequence[Write]) -> list[tuple[list[Node], list[Node], Write | None]]:
        """The inputs, the outputs and the write of each stage."""
        results = [x for x in self._results if x]
        needed = [*results, *(x for write in writes for x in write.operands)]
        nodes = Graph([*self._graph.inputs, *self._versions], needed).nodes
        stage_of = _schedule(nodes, needed, self._versions, writes)
        stages = []
        later: list[Node] = []  # the values that the stages after this one read
        for index in reversed(range(len(writes) + 1)):
            write = writes[index] if index < len(writes) else None
            operands = [x for x in write.operands if not x.is_constant] if write else []
            require(all(stage_of.get(x, 0) <= index for x in operands), "a write comes too early")
            later += (x for x in operands if x in stage_of)
            outputs = [x for x in dict.fromkeys(later) if stage_of[x] == index]
            require(all(map(_can_cross, outputs)), "a stage would end in a value that is no tensor")
            outputs += [x for x in results if stage_of.get(x, 0) == index]

            own = [node for node in nodes if stage_of[node] == index]
            reads = dict.fromkeys([*(x for node in own for x in node.inputs), *outputs])
            earlier = [
                x for x in reads if x not in self._versions and stage_of.get(x, index) < index
            ]
            inputs = [*earlier, *(x for x in reads if x in self._versions and x.op != "input")]
            later += earlier
            stages.append((inputs, outputs, write))
        return stages[::-1]

    def _bound(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        write: Write | None,
        bind: Callable[[Graph], Program],
    ) -> _Stage:
        program = bind(_part([*self._graph.inputs, *inputs], outputs)) if outputs else None
        is_inner = bool(program and program.whole) and set(outputs).isdisjoint(self._results)
        return _Stage(program, tuple(inputs), tuple(outputs), write, is_inner)

    def run(
        self,
        tensors: Sequence[Any],
        sizes: dict[str, int],
        as_torch: bool,
        timings: list[TimedStep] | None,
        buffers: Buffers,
    ) -> list[Any]:
        values = dict(zip(self._graph.inputs, tensors, strict=True))
        made: dict[Node, list[Any]] = {}  # a result that is returned twice is made twice
        for stage in self._stages:
            if stage.program:
                given = [self._value(x, values, buffers) for x in stage.inputs]
                gives_tensors = as_torch and not stage.gives_arrays
                outputs = stage.program.run([*tensors, *given], sizes, gives_tensors, timings)
                for node, value in zip(stage.outputs, outputs, strict=True):
                    made.setdefault(node, []).append(value)
                    values[node] = made[node][0]
            if write := stage.write:
                start = time.perf_counter()
                write.run(buffers, [_operand(x, values) for x in write.operands], sizes)
                if timings is not None:
                    seconds, node = time.perf_counter() - start, write.node
                    timings.append(TimedStep(node.name, node.module_path, _KERNEL, seconds))
        return [node and made[node].pop() for node in self._results]

    def _value(self, node: Node, values: Mapping[Node, Any], buffers: Buffers) -> Any:
        version = self._versions.get(node)
        return values[node] if version is None else buffers.view(version.window)

    def warm(self, sizes: Mapping[str, int], *wants: Callable[[Mapping[str, int]], bool]) -> None:
        for program in self._programs:
            program.warm(sizes, *wants)

    def kernels(self) -> list[Kernel]:
        found = []
        for stage in self._stages:
            found += stage.program.kernels() if stage.program else []
            if stage.write and (node := stage.write.node):
                found.append(Kernel(node.name, node.module_path, _KERNEL, "written in place"))
        return found


def _history(old: Node, new: Node, place: int) -> History:
    shape = dims.evaluate(old.shape, {})
    whole = View(place, 0, old.dtype, shape, dense_strides(shape))
    history = History({old: Version(whole)})
    window, writes = history.follow(new, old)
    require(writes and window.is_same(whole), "it moves the buffer's elements")
    return history


def _schedule(
    nodes: Sequence[Node],
    needed: Sequence[Node],
    versions: Mapping[Node, Version],
    writes: Sequence[Write],
) -> dict[Node, int]:
    """The first stage that each version and each node can be in. Write i follows stage i."""
    position = {write: index for index, write in enumerate(writes)}
    stage_of, last = {}, {}
    for node, (window, done) in versions.items():
        stage_of[node] = max((position[write] + 1 for write in done), default=0)
        others = (x for x in writes if x.window.slot == window.slot and x not in done)
        last[node] = min(map(position.__getitem__, others), default=len(writes))
    effects = 0  # the stage of the last node that has one, as their order must hold
    for node in nodes:
        sizes = map(dims.Dim, dims.names_in(node.shape))
        require(not any(map(dims.is_from_data, sizes)), "a size depends on data")
        stage_of[node] = stage = max((stage_of.get(x, 0) for x in node.inputs), default=0)
        if node.attrs.get("impure"):
            stage_of[node] = stage = effects = max(stage, effects)
        is_intact = all(stage <= last[x] for x in node.inputs if x in last)
        require(is_intact, "it reads a value of a buffer after the next has been written")
    require(
        all(stage_of[x] <= last[x] for x in needed if x in last),
        "a value is never whole in the buffer",
    )
    return stage_of


def _part(inputs: Sequence[Node], outputs: Sequence[Node]) -> Graph:
    stand_ins = [placeholder(x.name, x.dtype, x.shape) for x in inputs]
    return Graph(stand_ins, Graph(inputs, outputs).replay(stand_ins, lambda *_: None))


def _operand(node: Node, values: Mapping[Node, Any]) -> Any:
    array = node.value if node.is_constant else to_array(values[node])
    return array if array.dtype == dtypes.numbers(node.dtype) else dtypes.encoded(array, node.dtype)


def _can_cross(node: Node) -> bool:
    """Bytes could not carry a NaN from one stage of an int8 model to the next."""
    return node.dtype in dtypes.PLAIN - dtypes.BYTES


def _if_it_writes(node: Node) -> Graph | None:
    parts = node.subgraph.nodes if node.subgraph else ()
    writes = any(x.op in ("concat", "scatter") and _nbytes(x) >= LARGE_BYTES for x in parts)
    return node.subgraph if writes else None


def _nbytes(node: Node) -> int:
    if node.dtype not in dtypes.PLAIN or dims.names_in(node.shape):
        return 0
    return int(math.prod(dims.evaluate(node.shape, {})) * dtypes.storage(node.dtype).itemsize)
