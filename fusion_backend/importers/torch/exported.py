"""A program that was exported before it reached us, in memory or in a .pt2 file."""

import inspect
import logging
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from fusion_backend._util.formats import foreign_format
from fusion_backend._util.torch_internals import (
    get_shape_env,
    guard_texts_of,
    guards_of,
    tree_unflatten,
)
from fusion_backend.calling import results
from fusion_backend.calling.shapes import TensorSpec
from fusion_backend.errors import CaptureError
from fusion_backend.graph import Dim, dims
from fusion_backend.importers.torch.convert import convert
from fusion_backend.importers.torch.example import Example
from fusion_backend.importers.torch.snapshot import Snapshot
from fusion_backend.importers.torch.tracing import Trace

_SIZE = re.compile(r"L(?P<path>(\[[^]]*\]|\.\w+)+?)\.size\(\)\[(?P<axis>\d+)\]")
_ABOUT_LAYOUT = re.compile(r"!= [01]$|\.stride\(\)|\.storage_offset\(\)")


def load_program(path: str | os.PathLike[str]) -> ExportedProgram:
    if advice := foreign_format(path):
        raise CaptureError(f"cannot read {os.fspath(path)!r} as a .pt2 file: {advice}")
    causes: list[object] = []

    # Torch logs the real cause with its traceback, and then fails to read an older format.
    def keep_cause(record: logging.LogRecord) -> bool:
        causes.extend(record.exc_info[1:2] if record.exc_info else ())
        return not record.exc_info

    (log := logging.getLogger("torch.export")).addFilter(keep_cause)
    try:
        with open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        cause = causes[0] if causes and not isinstance(error, zipfile.BadZipFile) else error
        raise CaptureError(f"cannot read {os.fspath(path)!r} as a .pt2 file: {cause}") from error
    finally:
        log.removeFilter(keep_cause)


def trace_of_program(program: ExportedProgram) -> Trace:
    example = _example(program)
    converted = convert(program, example.names, Snapshot())
    trace = Trace.of(converted, example.arguments, _result(program))
    # There is no model on which to try what a `squeeze` does at a size of 1.
    not_ones = [dims.call("!=", size, 1) for size in trace.squeezed]
    return trace.requiring([*not_ones, *_saved_guards(program, converted.limits.inputs)])


def _saved_guards(program: ExportedProgram, inputs: Sequence[TensorSpec]) -> Iterator[Dim]:
    """A program that was read from a file has its guards as text alone."""
    environment = get_shape_env(program.graph_module)
    if environment is None or guards_of(environment):
        return
    shapes = {_normalised_path(spec.name): spec.shape for spec in inputs}

    def our_size(mention: re.Match[str]) -> str:
        path = _normalised_path(mention["path"])
        shape = shapes[path if path in shapes else path.removeprefix("kwargs_")]
        return f"({shape[int(mention['axis'])]})"

    for text in guard_texts_of(program):
        if not _ABOUT_LAYOUT.search(text):
            try:
                yield dims.parse(_SIZE.sub(our_size, text).replace("math.", ""))
            except (KeyError, ValueError):
                raise CaptureError(f"cannot read the program's guard {text}") from None


def _normalised_path(path: str) -> str:
    """One spelling for `['x'][0]`, `x.0` and `x_0`."""
    return "_".join(re.findall(r"\w+", path))


def _example(program: ExportedProgram) -> Example:
    """Arguments of the program's structure."""
    specs = [s.arg for s in program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT]
    leaves = [getattr(argument, "value", torch.empty(0)) for argument in specs]
    args, kwargs = tree_unflatten(leaves, program.call_spec.in_spec)

    recorded = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or []
    names = [name for name in recorded if name not in kwargs][: len(args)]
    names += [f"input_{index}" for index in range(len(names), len(args))]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = inspect.Signature([inspect.Parameter(name, kind) for name in (*names, *kwargs)])
    return Example(parameters, args, kwargs)


def _result(program: ExportedProgram) -> results.Result:
    specs = program.graph_signature.output_specs
    returned: Any = program.graph.output_node().args[0]
    leaves: list[Any] = []
    stand_ins: dict[int, results.Output] = {}
    for node, spec in zip(returned, specs, strict=True):
        if spec.kind is not OutputKind.USER_OUTPUT:
            continue
        if node is None or isinstance(node, str):
            leaves.append(node)
            continue
        is_tensor = isinstance(getattr(node, "meta", {}).get("val"), torch.Tensor)
        leaves.append(torch.empty(0))
        stand_ins[id(leaves[-1])] = (results.Output if is_tensor else results.Number)(
            len(stand_ins)
        )
    structure = tree_unflatten(leaves, program.call_spec.out_spec)
    return results.describe(structure, lambda leaf: stand_ins.get(id(leaf)))
