"""From a model to a graph, and the interface through which it is called."""

import dataclasses
import inspect
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fusion_backend.calling.interface import Interface
from fusion_backend.errors import CaptureError, FusionError
from fusion_backend.frontend import trials
from fusion_backend.frontend.aten.layers import training_error
from fusion_backend.frontend.evaluate import evaluate_constant
from fusion_backend.frontend.example import Example
from fusion_backend.frontend.exported import load_program, trace_of_program
from fusion_backend.frontend.tracing import Trace, Tracer
from fusion_backend.graph import Graph
from fusion_backend.graph.simplify import simplify

_lock = threading.RLock()  # export keeps its state in globals


def capture(
    model: Any,
    example_inputs: Any,
    example_kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    *,
    merge_common: bool,
) -> tuple[Graph, Interface]:
    if isinstance(model, str | os.PathLike):
        model = load_program(model)
    with _lock, torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        if isinstance(model, ExportedProgram):
            if dynamic_shapes is not None:
                raise CaptureError(
                    "an exported program has its own dynamic_shapes, given at export"
                )
            trace = trace_of_program(model)
        else:
            trace = _trace_model(model, _as_tuple(example_inputs), example_kwargs, dynamic_shapes)
        with torch.no_grad():
            graph = simplify(trace.graph, evaluate_constant, merge_common=merge_common)
    return graph, trace.interface


def _as_tuple(example_inputs: Any) -> tuple[Any, ...]:
    if example_inputs is None:
        return ()
    return example_inputs if type(example_inputs) is tuple else (example_inputs,)


def _trace_model(model: Any, args: Sequence[Any], kwargs: Any, dynamic_shapes: Any) -> Trace:
    model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    if not callable(model) or isinstance(model, type | torch.jit.ScriptModule):
        raise CaptureError(
            "expected a module, a function, an ExportedProgram or the path of a .pt2 file, "
            f"not {type(model).__name__}"
        )
    owner = getattr(model, "__self__", model)
    module = owner if isinstance(owner, nn.Module) else None
    if module is not None:
        _require_eval_mode(module)

    example = Example(_parameters(model), args, dict(kwargs or {}))
    tracer = Tracer(model, module, example)
    try:
        expected = tracer.run([tensor.clone() for tensor in example.tensors])
    except FusionError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise CaptureError(f"the model itself fails on the example: {cause}") from error
    example.keep_what_was_read()

    trace = _trace_with_free_sizes(tracer, expected, dynamic_shapes)
    trace = trials.find_lowest_sizes(trace, tracer)
    return trace.with_interface(attributes=_plain_attributes(module))


def _trace_with_free_sizes(tracer: Tracer, expected: Any, dynamic_shapes: Any) -> Trace:
    """Export fixes a size of 1, so such a size is doubled for the trace, if the model allows."""
    tensors, free = tracer.example.tensors, tracer.example.free_axes(dynamic_shapes)
    ones = [
        {
            axis
            for axis, dim in axes.items()
            if x.shape[axis] == 1 and _should_grow(axis, dim, dynamic_shapes)
        }
        for x, axes in zip(tensors, free, strict=True)
    ]
    why_fixed = ""
    if any(ones):
        doubled = [
            x.repeat([2 if axis in axes else 1 for axis in range(x.dim())]) if axes else x
            for x, axes in zip(tensors, ones, strict=True)
        ]
        try:
            return trials.check(tracer.trace(doubled, free), tensors, expected)
        except (CaptureError, trials.Mismatch):
            why_fixed = "the model does not compute the same for 1 row as for more, so it is fixed"
        free = [
            {a: d for a, d in axes.items() if a not in o}
            for axes, o in zip(free, ones, strict=True)
        ]

    try:
        trace = trials.check(tracer.trace(tensors, free), tensors, expected)
    except trials.Mismatch as mismatch:
        raise CaptureError(
            f"the traced graph does not give the model's answer on the example ({mismatch}). "
            "Does the model depend on state or randomness outside torch?"
        ) from mismatch
    why_fixed = why_fixed or ("the model fixes it" if dynamic_shapes is None else "")
    return trace.with_interface(
        limits=dataclasses.replace(trace.interface.limits, why_fixed=why_fixed)
    )


def _should_grow(axis: int, dim: Any, dynamic_shapes: Any) -> bool:
    if dynamic_shapes is None:
        return axis == 0  # elsewhere a 1 is mostly a column or a channel
    return not isinstance(dim, int) and dim is not torch.export.Dim.STATIC


def _require_eval_mode(model: nn.Module) -> None:
    """Running such a model once would change it, so this cannot wait for the trace."""
    for path, module in model.named_modules():
        drops = isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0
        tracks = isinstance(module, nn.modules.batchnorm._NormBase) and module.track_running_stats
        if module.training and (drops or tracks):
            raise training_error(f"{path or 'the model'} ({type(module).__name__})")


def _parameters(model: Any) -> inspect.Signature:
    """The signature, without the annotations, which may not pickle."""
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except (TypeError, ValueError):
        signature = inspect.signature(lambda *args, **kwargs: None)
    empty = inspect.Parameter.empty
    return inspect.Signature([p.replace(annotation=empty) for p in signature.parameters.values()])


def _plain_attributes(module: nn.Module | None) -> dict[str, Any]:
    """What a stand-in for the module should show too, short of anything that holds weights."""

    def is_plain(value: Any) -> bool:
        parts = torch.utils._pytree.tree_leaves(value)
        return not any(isinstance(part, torch.Tensor) or callable(part) for part in parts)

    public = {} if module is None else vars(module)
    return {k: v for k, v in public.items() if k[0] != "_" and k != "training" and is_plain(v)}
