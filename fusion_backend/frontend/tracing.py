"""Running and exporting a model as a function from flat tensors to flat tensors."""

import contextlib
import dataclasses
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fusion_backend.calling import results
from fusion_backend.calling.arguments import Arguments
from fusion_backend.calling.interface import Interface
from fusion_backend.errors import CaptureError, FusionError
from fusion_backend.frontend import patches
from fusion_backend.frontend.convert import Converted, convert
from fusion_backend.frontend.example import Example
from fusion_backend.frontend.inspection import holds_tensors
from fusion_backend.frontend.sizes import SYMBOLIC
from fusion_backend.frontend.snapshot import Snapshot
from fusion_backend.graph import Dim, Graph


@dataclass(frozen=True)
class Trace:
    graph: Graph
    interface: Interface
    squeezed: tuple[Dim, ...]  # free sizes whose axis a `squeeze` would remove if they were 1

    @classmethod
    def of(cls, converted: Converted, arguments: Arguments, result: results.Result) -> "Trace":
        interface = Interface(
            arguments, converted.limits, result, converted.updates, converted.state
        )
        return cls(converted.graph, interface, converted.squeezed)

    def requiring(self, conditions: Iterable[Dim]) -> "Trace":
        """This trace, for those calls alone whose inputs' sizes meet `conditions`."""
        limits = self.interface.limits
        added = [x for x in conditions if x.names and set(x.names) <= limits.ranges.keys()]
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
    """Export knows few containers. Through this it sees none, so a model may use any."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self._forward = module, forward

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self._forward(tensors)


class Tracer:
    def __init__(self, function: Any, module: nn.Module, example: Example) -> None:
        self._function, self._module, self.example = function, module, example
        self._snapshot = Snapshot(module)
        self.assigned: list[str] = []  # the attributes that the last run set on the model

    def run(self, tensors: Sequence[torch.Tensor], calls: int = 1) -> Any:
        """What eager returns from the last of some calls. All is then left as it was."""
        with self._snapshot.untouched() as self.assigned:
            for _ in range(calls):
                with inference():
                    result, outputs = self._call([x.clone() for x in tensors])
            return result.build([output.detach().clone() for output in outputs])

    def _call(self, tensors: Sequence[torch.Tensor]) -> tuple[results.Result, list[Any]]:
        args, kwargs = self.example.call_with(tensors)
        with patches.assignments_in_place(self._module) as outputs:
            result, computed = describe_result(self._function(*args, **kwargs))
            outputs += computed
        return result, outputs

    def trace(self, tensors: Sequence[torch.Tensor], free: Sequence[Mapping[int, Any]]) -> Trace:
        structures = []

        def forward(inputs: Sequence[torch.Tensor]) -> tuple[Any, ...]:
            with patches.while_tracing(self._function, self._module):
                structure, outputs = self._call(inputs)
            structures.append(structure)
            return tuple(outputs)

        shapes = (tuple(dict(axes) for axes in free),) if any(free) else None
        try:
            frozen = patches.inference_weights_frozen(self._module)
            with self._snapshot.untouched(), inference(), frozen:
                flat = _Flat(self._module, forward)
                fresh = tuple(x.detach() for x in tensors)  # a failed export leaves marks on them
                program = torch.export.export(flat, fresh, dynamic_shapes=shapes)
                converted = convert(program, self.example.names, self._snapshot, prefix="model.")
        except FusionError:
            raise
        except Exception as error:
            raise CaptureError(_why_not_exported(error)) from error

        return Trace.of(converted, self.example.arguments, structures[-1])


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
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def _why_not_exported(error: Exception) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    if any(frame.f_globals.get("__name__") == "fusion_backend.model" for frame, _ in frames):
        return "the model calls one that is fused already: capture the original module"
    cause = str(error).strip().split("\n\n")[0]
    message = f"torch.export cannot trace the model: {type(error).__name__}: {cause}"
    if "DataDependent" in type(error).__name__:
        message += (
            "\nThe model branches on the values in a tensor. Write that branch with torch.where "
            'or torch.cond, or use torch.compile(model, backend="fusion"), which splits it there.'
        )
    return message
