"""Running and exporting a model as a function from flat tensors to flat tensors."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fusion_backend._util.torch_internals import optimized_execution
from fusion_backend.calling import results
from fusion_backend.calling.arguments import Arguments
from fusion_backend.calling.interface import Interface
from fusion_backend.errors import CaptureError
from fusion_backend.graph import Dim, Graph, Node
from fusion_backend.graph.weights import constants_of, freezing
from fusion_backend.importers.torch import (
    failures,
    frames,
    guards,
    packed,
    patches,
    plain_sizes,
    scripted,
)
from fusion_backend.importers.torch.convert import Converted, convert
from fusion_backend.importers.torch.example import Example
from fusion_backend.importers.torch.inspection import holds_tensors
from fusion_backend.importers.torch.reads import Read, Recording, Replay
from fusion_backend.importers.torch.sizes import SYMBOLIC
from fusion_backend.importers.torch.snapshot import Snapshot
from fusion_backend.ops.dims import dims_in


@dataclass(frozen=True)
class Trace:
    graph: Graph
    interface: Interface
    squeezed: tuple[Dim, ...]  # free sizes whose axis a `squeeze` would remove if they were 1
    lost_reads: tuple[Read, ...] = ()  # where eager reads a value that the graph does without
    skips_empty_work: bool = False  # whether one of those is an `if mask.any()`
    not_empty: tuple[str, ...] = ()  # the lines at which a selection was taken to be so

    @classmethod
    def of(cls, converted: Converted, arguments: Arguments, result: results.Result) -> "Trace":
        parts = arguments, converted.limits, result, converted.updates, converted.state
        interface = Interface(*parts, weights=converted.weights)
        return cls(converted.graph, interface, converted.squeezed)

    def requiring(self, conditions: Iterable[Dim]) -> "Trace":
        """This trace, limited to the calls whose sizes meet `conditions`."""
        limits = self.interface.limits
        added = [
            x for x in conditions if isinstance(x, Dim) and set(x.names) <= limits.ranges.keys()
        ]
        limits = dataclasses.replace(limits, conditions=(*limits.conditions, *added))
        return self.with_interface(limits=limits)

    def with_interface(self, **changes: Any) -> "Trace":
        return dataclasses.replace(self, interface=dataclasses.replace(self.interface, **changes))


def describe_result(value: Any) -> tuple[results.Result, list[Any]]:
    """The structure of what a model returned while it was traced, and the outputs in it."""
    outputs: list[Any] = []

    def leaf(part: Any) -> results.Output | None:
        if not isinstance(part, (torch.Tensor, *SYMBOLIC)):
            if results.open_container(part) is None and holds_tensors(part):
                raise CaptureError(
                    f"the model returns tensors in a {type(part).__name__}, which a call cannot "
                    "build again. Return them in a tuple, a list, a dict or a dataclass"
                )
            return None
        outputs.append(part)
        return (results.Output if isinstance(part, torch.Tensor) else results.Number)(
            len(outputs) - 1
        )

    return results.describe(value, leaf), outputs


class _Flat(nn.Module):
    """Hides the model's containers from export, which supports only a few kinds."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self._forward = module, forward

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self._forward(tensors)


class Tracer:
    def __init__(self, function: Any, module: nn.Module, example: Example) -> None:
        self._function, self._module, self.example = function, module, example
        self._snapshot = Snapshot(module, example.frozen())
        self.assigned: list[str] = []  # the attributes that the last run set on the model
        self._scopes: plain_sizes.Scopes = {}
        self._reads = Recording()  # those of the first run
        self._variable_reads: set[Read] = set()

    def first_run(self) -> Any:
        """Eager's answer on the example. Traces rely on what this run reads, and where."""
        with plain_sizes.noting_scopes(self._scopes):
            return self.run(self.example.tensors, reads=self._reads)

    def run(
        self, tensors: Sequence[torch.Tensor], calls: int = 1, reads: Recording | None = None
    ) -> Any:
        """What eager returns from the last of some calls. All is then left as it was."""
        with self._snapshot.untouched() as self.assigned:
            for _ in range(calls):
                copies = [x.clone() for x in tensors]
                with inference(), patches.StableSorts():
                    result, outputs = self._call(copies, reads or Recording())
            return result.build([output.detach().clone() for output in outputs])

    def _call(
        self, tensors: Sequence[torch.Tensor], reads: contextlib.AbstractContextManager[Any]
    ) -> tuple[results.Result, list[Any]]:
        args, kwargs = self.example.call_with(tensors)
        with patches.assignments_in_place(self._module) as outputs:
            with reads:
                returned = self._function(*args, **kwargs)
            result, computed = describe_result(returned)
            outputs += computed
        return result, outputs

    def trace(self, tensors: Sequence[torch.Tensor], free: Sequence[Mapping[int, Any]]) -> Trace:
        """Each value that the model reads is taken for a constant, until a trace shows it vary."""
        while True:
            replay = Replay(self._reads.values, self._variable_reads)
            try:
                converted, result = self._export(tensors, free, replay)
            except CaptureError as error:
                if not replay.assumed:
                    raise
                with contextlib.suppress(CaptureError):  # an assumed value may be the cause
                    replay = Replay({}, ())
                    return self._trace_of(*self._export(tensors, free, replay), replay)
                raise error from error.__cause__
            pairs = zip(replay.assumed, converted.probes, strict=True)
            if not (variable := {read for (read, _), x in pairs if not _is_constant(x)}):
                return self._trace_of(converted, result, replay)
            self._variable_reads |= variable

    def _trace_of(self, converted: Converted, result: results.Result, replay: Replay) -> Trace:
        is_swallowed = any(map(frames.catcher, replay.errors))
        kept = {read for read, _ in replay.assumed} if is_swallowed else replay.reached
        lost = tuple(read for read in self._reads.values if read not in kept)
        trace = Trace.of(converted, self.example.arguments, result)
        weights = trace.interface.weights
        for (read, _), probe in zip(replay.assumed, converted.probes, strict=True):
            place = f"{Path(read.code.co_filename).name}, line {read.line}"  # a file will hold it
            reason = f"the model reads its value into Python at {place}, so capture froze it"
            weights = freezing(weights, constants_of(Graph((), [probe])), reason)
        return dataclasses.replace(
            trace.with_interface(weights=weights),
            lost_reads=lost,
            skips_empty_work=replay.skips_empty_work,
            not_empty=tuple(dict.fromkeys(replay.not_empty)),
        )

    def _export(
        self, tensors: Sequence[torch.Tensor], free: Sequence[Mapping[int, Any]], replay: Replay
    ) -> tuple[Converted, results.Result]:
        structures = []

        def forward(inputs: Sequence[torch.Tensor]) -> tuple[Any, ...]:
            as_ints = plain_sizes.sizes_as_ints(self._scopes)
            padded = packed.sequences_kept_padded(self._scopes)
            with failures.explained(), patches.ExportableOps(), as_ints, padded:
                structure, outputs = self._call(inputs, replay.active())
            structures.append(structure)
            return *outputs, *(operand for _, operand in replay.assumed)

        shapes = (tuple(dict(axes) for axes in free),) if any(free) else None
        flat = _Flat(self._module, forward)
        with (
            failures.explained(),
            self._snapshot.untouched(),
            inference(),
            patches.inference_weights_frozen(self._module),
            patches.numpy_tiling(),
            scripted.exportable(flat),
            guards.without_short_cuts(replay.errors),
        ):
            fresh = tuple(x.detach() for x in tensors)  # a failed export leaves marks on them
            program = torch.export.export(flat, fresh, dynamic_shapes=shapes)
            names, probes = self.example.names, len(replay.assumed)
            converted = convert(program, names, self._snapshot, prefix="model.", probes=probes)
        return converted, structures[-1]


def _is_constant(node: Node) -> bool:
    """Whether it follows from weights that never change, and from no size or random draw."""
    try:
        nodes = Graph((), [node]).nodes
    except ValueError:  # it reads an input, or state
        return False
    return not any(x.attrs.get("impure") or any(dims_in([x.attrs, x.shape])) for x in nodes)


@contextlib.contextmanager
def inference() -> Iterator[None]:
    """No gradients, the same random numbers each time, and no warning on our trial inputs.

    Attention's fast path is off too: export never takes it, and it zeroes padded rows.
    """
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with optimized_execution(False):  # TorchScript's profiling would fix every size
                yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
