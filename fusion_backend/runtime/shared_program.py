"""A model with shared inputs has two programs: for one row of each, and for all their rows.

The first is the graph with an `expand` behind each shared input, which the rewrite of shared values
then carries as far as it can. The second is bound only if some call needs it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusion_backend._util.locks import building, cached_property
from fusion_backend.calling.shapes import Limits, TensorSpec
from fusion_backend.calling.sharing import repeated
from fusion_backend.graph import Graph
from fusion_backend.graph.build import expand
from fusion_backend.graph.fixing import with_sizes
from fusion_backend.graph.graph import every_node
from fusion_backend.ops.dims import names_in
from fusion_backend.report import Kernel, TimedStep
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.program import Program


def _with_one_row(graph: Graph, specs: Sequence[TensorSpec]) -> Graph:
    inputs, sources = list(graph.inputs), list(graph.inputs)
    for index, spec in enumerate(specs):
        if spec.shared and (node := inputs[index]).shape[0] != 1:
            inputs[index] = node.replace(shape=(1, *node.shape[1:]))
            sources[index] = expand(inputs[index], node.shape).replace(name=node.name)
    return Graph(inputs, graph.replay(sources, lambda node, inputs: None))


def _column_widths(graph: Graph, limits: Limits) -> dict[str, int]:
    """The example's size for each free dimension that says where a layer's input is cut.

    Capture leaves the widths of a concat's parts free if only their sum is fixed.
    """
    names = set[str]()
    for node in every_node(graph):
        if node.op == "linear":
            names |= names_in(node.input("input").shape[-1])
        elif node.op == "concat" and not names_in(node.shape[(axis := node.attrs["axis"]) :]):
            names |= names_in([part.shape[axis:] for part in node.inputs])
    names -= names_in([spec.shape[:1] for spec in limits.inputs])
    return {n: x.traced for n, x in limits.ranges.items() if n in names and x.traced is not None}


class SharedProgram:
    """Runs as a `Program` does, by the one that suits each call."""

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        widths: Mapping[str, int],
        for_one_row: Program,
        bind: Callable[[], Program],
    ) -> None:
        self._specs, self._widths, self._bind = specs, widths, bind
        self._for_one_row = self._last = for_one_row
        self._for_all_rows: Program | None = None
        self.torch_ops, self.may_zero = for_one_row.torch_ops, for_one_row.may_zero

    @classmethod
    def of(
        cls, graph: Graph, limits: Limits, context: Context, bind: Callable[[Graph], Program]
    ) -> "SharedProgram":
        widths = _column_widths(graph, limits)
        if widths and (check := context.check_shapes):  # the first program's plans lack those sizes
            context.check_shapes = lambda sizes: check({**widths, **sizes})
        first = bind(_with_one_row(with_sizes(graph, widths), limits.inputs))
        return cls(limits.inputs, widths, first, functools.partial(bind, graph))

    @cached_property
    def emulation(self) -> "SharedProgram":
        bind, first = self._bind, self._for_one_row.emulation
        return SharedProgram(self._specs, self._widths, first, lambda: bind().emulation)

    @property
    def skips_padding(self) -> bool:
        return any(x.skips_padding for x in (self._for_one_row, self._for_all_rows) if x)

    @property
    def whole(self) -> "SharedProgram | None":
        return self if self._for_one_row.whole else None

    def run_known(self, tensors: Sequence[Any]) -> list[Any] | None:
        for program in (self._for_one_row, self._for_all_rows):
            if (
                program
                and program.whole
                and (found := program.whole.run_known(tensors)) is not None
            ):
                self._last = program
                return found
        return None

    def run(
        self,
        tensors: Sequence[Any],
        sizes: dict[str, int],
        as_torch: bool,
        timings: list[TimedStep] | None = None,
    ) -> list[Any]:
        program = self._for_one_row
        counts = {len(x) for spec, x in zip(self._specs, tensors, strict=False) if spec.shared}
        if counts != {1} or not self._widths.items() <= sizes.items():
            program, tensors = self._bound_for_all_rows(), repeated(self._specs, tensors, sizes)
        self._last = program
        return program.run(tensors, sizes, as_torch, timings)

    def warm(
        self, sizes: Mapping[str, int], wants: Callable[[Mapping[str, int]], bool] = lambda _: True
    ) -> None:
        is_fixed = self._last is self._for_one_row
        self._last.warm({**sizes, **self._widths} if is_fixed else sizes, wants)

    def kernels(self) -> list[Kernel]:
        return self._last.kernels()

    def _bound_for_all_rows(self) -> Program:
        if self._for_all_rows is None:
            with building:  # so that no update of rows comes between
                self._for_all_rows = self._for_all_rows or self._bind()
        return self._for_all_rows
