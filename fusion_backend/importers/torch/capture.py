"""From a model to a graph, and the interface through which it is called."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from fusion_backend import fallback
from fusion_backend._util.torch_internals import OptimizedModule, compile_lock, original_module_of
from fusion_backend.calling.interface import Interface
from fusion_backend.config import Options
from fusion_backend.errors import CaptureError
from fusion_backend.graph import Graph
from fusion_backend.graph.simplify import simplify
from fusion_backend.importers.torch import inspection, trials
from fusion_backend.importers.torch.example import Example
from fusion_backend.importers.torch.exported import load_program, trace_of_program
from fusion_backend.importers.torch.free_sizes import free_axes, trace_with_free_sizes
from fusion_backend.importers.torch.key_order import order_sensitive
from fusion_backend.importers.torch.lost_reads import check_lost_reads
from fusion_backend.importers.torch.size_trials import try_other_sizes, warn_of_narrow_ranges
from fusion_backend.importers.torch.tracing import Trace, Tracer

_is_export_orphaned = False


def capture(
    model: Any,
    example_inputs: Any,
    example_kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    options: Options,
) -> tuple[Graph, Interface]:
    if not isinstance(model, str | os.PathLike | ExportedProgram):
        trace = trace_model(model, _as_tuple(example_inputs), example_kwargs, dynamic_shapes)
    elif dynamic_shapes is not None:
        raise CaptureError("an exported program has its own dynamic_shapes, given at export")
    else:
        with _exporting():
            program = model if isinstance(model, ExportedProgram) else load_program(model)
            trace = trace_of_program(program)
    _return_free_memory()
    return simplified(trace.graph, options), trace.interface


def with_example(model: Any, example_inputs: Any, example_kwargs: Any) -> tuple[Any, Any]:
    """The model, read if it is a file, and its example call. A program may bring its own."""
    if isinstance(model, str | os.PathLike):
        with _exporting():
            model = load_program(model)
    if isinstance(model, ExportedProgram) and example_inputs is None and not example_kwargs:
        return model, model.example_inputs
    return model, (_as_tuple(example_inputs), example_kwargs or {})


def simplified(graph: Graph, options: Options) -> Graph:
    evaluator = functools.partial(fallback.evaluate_constant, safe=options.safe_accumulation)
    return simplify(graph, evaluator, merge_common=options.node_elimination)


def trace_model(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> Trace:
    """Trace a module or a function, and check the trace against what it gives in eager."""
    if isinstance(model, OptimizedModule):  # which torch.compile returns
        model = original_module_of(model)
    if not callable(model) or isinstance(model, type):
        raise CaptureError(
            "expected a module, a function, an ExportedProgram or the path of a .pt2 file, "
            f"not {type(model).__name__}"
        )
    if not isinstance(kwargs, Mapping | None):
        raise CaptureError(f"example_kwargs must be a mapping, not {type(kwargs).__name__}")
    module = inspection.find_module(model)
    inspection.require_capturable(module)

    with _exporting():
        example = Example(inspection.parameters(model), args, dict(kwargs or {}))
        tracer = Tracer(model, module, example)
        expected = trials.first_answer(tracer)
        example.keep_what_was_read(order_sensitive(tracer))
        trace = trace_with_free_sizes(tracer, free_axes(example, dynamic_shapes), expected)
        check_lost_reads(trace, tracer)
        trace = try_other_sizes(trace, tracer, keep_bounds=dynamic_shapes is not None)
        if dynamic_shapes is None:
            warn_of_narrow_ranges(trace, tracer)
    return trace.with_interface(attributes=inspection.plain_attributes(module))


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    if _is_export_orphaned:
        raise CaptureError(
            "this process was forked while another thread was capturing, which leaves torch.export "
            "unusable in it. Fork at another time, or use the start method 'spawn'"
        )
    # Export keeps its state in globals, and shares some of them with torch.compile.
    with compile_lock, torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        yield


def _return_free_memory() -> None:
    """Export's caches pin the heap between freed tensors, so each capture would leave it larger."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # which only glibc has
        trim(ctypes.c_size_t(0))


def _after_fork() -> None:
    global _is_export_orphaned
    if compile_lock.acquire(blocking=False):
        compile_lock.release()
    else:
        _is_export_orphaned = True


os.register_at_fork(after_in_child=_after_fork)


def _as_tuple(example_inputs: Any) -> tuple[Any, ...]:
    if example_inputs is None:
        return ()
    return example_inputs if type(example_inputs) is tuple else (example_inputs,)
