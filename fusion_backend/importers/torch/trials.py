"""Checking a trace against eager."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fusion_backend.calling import results
from fusion_backend.calling.arguments import same_value
from fusion_backend.checking.closeness import is_close
from fusion_backend.checking.tolerance import Reference
from fusion_backend.errors import CaptureError, FusionError, InputError
from fusion_backend.fallback.arrays import to_tensor
from fusion_backend.fallback.interpreter import run_graph
from fusion_backend.graph import Dim, dims
from fusion_backend.importers.torch.frames import where_raised
from fusion_backend.importers.torch.tracing import Trace, Tracer, describe_result, inference


class Mismatch(Exception):
    """The graph does not do what the model does."""

    model_raised = False


def first_answer(tracer: Tracer) -> Any:
    """What the model gives on the example. A second call must not depend on Python's state."""
    try:
        answer = tracer.first_run()
        hidden = [name.replace("_buffers.", "") for name in tracer.assigned]
        second = tracer.run(tracer.example.tensors, calls=2) if hidden else None
    except FusionError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise CaptureError(
            f"the model itself fails on the example{where_raised(error)}: {cause}"
        ) from error
    if hidden and not agree(answer, second):
        raise CaptureError(
            f"the model sets {hidden[0]!r} as it runs, and its second answer differs from its "
            "first. A graph can keep such state only in a buffer whose shape stays the same"
        )
    return answer


def agree(first: Any, second: Any) -> bool:
    structure, outputs = describe_result(first)
    try:
        return all(is_close(x.build(outputs), value) for x, value in _pair(structure, second))
    except Mismatch:
        return False


def runs(tracer: Tracer, tensors: Sequence[torch.Tensor]) -> bool:
    try:
        tracer.run(tensors)
    except Exception:
        return False
    return True


def check(trace: Trace, tensors: Sequence[torch.Tensor], expected: Any) -> Trace:
    """`trace`, if it gives `expected`, with what was learnt about its result."""
    try:
        sizes = trace.interface.limits.check(tensors)
        outputs = _run(trace, tensors, sizes)
    except Exception as error:
        raise Mismatch(str(error)) from error
    _check_slices(trace, sizes)
    squeezed = set()
    for output, value in _pair(trace.interface.result, expected):
        ours = output.build(outputs)
        may_squeeze = trace.squeezed and 1 not in trace.graph.outputs[output.index].shape
        if may_squeeze and isinstance(value, torch.Tensor) and ours.shape != value.shape:
            squeezed.add(output)
            ours = ours.squeeze()
        ours, value = torch.as_tensor(ours), torch.as_tensor(value)
        if not (is_close(ours, value) or _is_rounding(trace, tensors, sizes, output.index, value)):
            raise Mismatch("the model takes another path, or gives another answer")
    if not squeezed:
        return trace
    result = results.transform(
        trace.interface.result, lambda x: results.Squeezed(x.index) if x in squeezed else x
    )
    return trace.with_interface(result=result)


def _check_slices(trace: Trace, sizes: Mapping[str, int]) -> None:
    """Export takes `x[:2]` to have two rows. Torch can run on with fewer, and a plan cannot."""
    for node in trace.graph.nodes:
        if node.op != "slice":
            continue
        axis, *bounds = (node.attrs[name] for name in ("axis", "start", "stop", "step"))
        parts = [node.inputs[0].shape[axis], node.shape[axis], *bounds]
        if dims.names_in(parts) <= sizes.keys():
            length, declared, start, stop, step = dims.evaluate(parts, sizes)
            if len(range(length)[start:stop:step]) != declared:
                raise Mismatch("a slice is cut short")


def _is_rounding(
    trace: Trace,
    tensors: Sequence[torch.Tensor],
    sizes: Mapping[str, int],
    index: int,
    expected: torch.Tensor,
) -> bool:
    """Whether rounding explains it. An operator that we decompose rounds differently."""
    reference = Reference(lambda: [torch.as_tensor(_run(trace, tensors, sizes)[index])])
    return reference.difference([expected]) is None


def check_on_other_values(trace: Trace, tracer: Tracer) -> Trace:
    """On an example of zeros or ones, two paths through a model may well agree."""
    example = tracer.example.tensors
    return check_on(trace, tracer, varied(example)) if any(map(_is_uniform, example)) else trace


def _is_uniform(x: torch.Tensor) -> bool:
    return x.is_floating_point() and x.numel() > 0 and bool((x == x.flatten()[0]).all())


def varied(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Add noise to uniform tensors. It is under 1, so a float that holds an id keeps it."""
    generator = torch.Generator().manual_seed(0)
    return [
        x + torch.rand(x.shape, generator=generator).to(x.dtype) / 2 if _is_uniform(x) else x
        for x in tensors
    ]


def check_on(trace: Trace, tracer: Tracer, tensors: Sequence[torch.Tensor]) -> Trace:
    """Like `check`, against what the model gives on `tensors`, if a call may have their sizes."""
    try:
        sizes = trace.interface.limits.check(tensors)
    except InputError:
        return trace  # these sizes are refused already
    if _leaves_no_bag(trace, sizes):
        return trace
    try:
        expected = tracer.run(tensors)
    except Exception as error:
        try:
            _run(trace, tensors, sizes)
        except Exception:
            return trace  # both fail, perhaps on the values: a call will say so
        mismatch = Mismatch(f"the model raises {type(error).__name__}")
        mismatch.model_raised = True
        raise mismatch from error
    return check(trace, tensors, expected)


def _leaves_no_bag(trace: Trace, sizes: Mapping[str, int]) -> bool:
    """Given ids and no bag to put them in, torch's `embedding_bag` writes out of bounds."""
    counts = (node.shape[0] for node in trace.graph.nodes if node.op == "ragged_embedding_bag")
    free = (count for count in counts if isinstance(count, Dim))
    return any(set(count.names) <= sizes.keys() and count.evaluate(sizes) <= 0 for count in free)


def _run(trace: Trace, tensors: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> list[Any]:
    held = zip(trace.interface.state, trace.graph.inputs[len(tensors) :], strict=True)
    state = [to_tensor(array, node.dtype) for array, node in held]
    with inference():
        return run_graph(trace.graph, [*tensors, *state], dict(sizes))


def _pair(result: results.Result, value: Any) -> Iterator[tuple[results.Output, Any]]:
    """Each output with the part of `value` that stands in its place."""
    if isinstance(result, results.Output):
        kind = (bool, int, float) if isinstance(result, results.Number) else torch.Tensor
        if not isinstance(value, kind):
            raise Mismatch("the model returns another structure")
        yield result, value
    elif isinstance(result, results.Container):
        opened = results.open_container(value)
        if opened is None or list(opened[2]) != list(result.parts):
            raise Mismatch("the model returns another structure")
        for key, part in result.parts.items():
            yield from _pair(part, opened[2][key])
    elif isinstance(result.value, int | float | str | None) and not same_value(value, result.value):
        raise Mismatch(f"the model returns {value!r} for {result.value!r}")
