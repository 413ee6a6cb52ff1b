"""A program that was exported before it reached us, in memory or in a .pt2 file."""

import inspect
import os
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from fusion_backend.calling import results
from fusion_backend.errors import CaptureError
from fusion_backend.frontend.convert import convert
from fusion_backend.frontend.example import Example
from fusion_backend.frontend.snapshot import Snapshot
from fusion_backend.frontend.tracing import Trace


def load_program(path: str | os.PathLike[str]) -> ExportedProgram:
    try:
        with open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise CaptureError(f"cannot read {os.fspath(path)!r} as a .pt2 file: {error}") from error


def trace_of_program(program: ExportedProgram) -> Trace:
    example, paths = _example(program)
    converted = convert(program, example.names, Snapshot(), guard_paths=paths)
    trace = Trace.of(converted, example.arguments, _result(program))
    return trace.refusing_ones(trace.squeezed)  # there is no model to try a size of 1 on


def _example(program: ExportedProgram) -> tuple[Example, list[str]]:
    """Arguments of the program's structure, and how its guards spell each tensor in them."""
    specs = [s.arg for s in program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT]
    leaves = [getattr(argument, "value", torch.empty(0)) for argument in specs]
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)

    recorded = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or []
    names = [name for name in recorded if name not in kwargs][: len(args)]
    names += [f"input_{index}" for index in range(len(names), len(args))]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = inspect.Signature([inspect.Parameter(name, kind) for name in (*names, *kwargs)])

    found, _ = pytree.tree_flatten_with_path(dict(zip(names, args, strict=True)) | kwargs)
    paths = [f"L{pytree.keystr(path)}" for path, leaf in found if isinstance(leaf, torch.Tensor)]
    return Example(parameters, args, kwargs), paths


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
    structure = pytree.tree_unflatten(leaves, program.call_spec.out_spec)
    return results.describe(structure, lambda leaf: stand_ins.get(id(leaf)))
