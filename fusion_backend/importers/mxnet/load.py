"""From a model's files to a graph, and the interface through which it is called."""

import contextlib
import functools
import inspect
import keyword
import operator
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fusion_backend import fallback
from fusion_backend._util.decline import Decline, require
from fusion_backend.calling.arguments import Argument, Arguments, Items, Tensor
from fusion_backend.calling.interface import Interface
from fusion_backend.calling.results import Container, Output
from fusion_backend.calling.shapes import Limits, Range, TensorSpec
from fusion_backend.config import Options
from fusion_backend.errors import CaptureError, suggest
from fusion_backend.graph import Dim, Graph, Node, Shape, dims
from fusion_backend.graph.build import constant, placeholder
from fusion_backend.graph.consistency import Inconsistent, ShapeCheck, check_structure
from fusion_backend.graph.simplify import simplify
from fusion_backend.importers.mxnet.attributes import parse
from fusion_backend.importers.mxnet.convert import Subgraph, some_of, tensors_of
from fusion_backend.importers.mxnet.files import blaming, open_file, params_beside
from fusion_backend.importers.mxnet.free_sizes import FreeSizes, Shapes, find_free_sizes
from fusion_backend.importers.mxnet.guards import Guards
from fusion_backend.importers.mxnet.operators import Csr, Value
from fusion_backend.importers.mxnet.operators.lookups import clip_columns_together
from fusion_backend.importers.mxnet.params_file import (
    CSR,
    DTYPES,
    StoredArray,
    index_params,
    working_dtype,
)
from fusion_backend.importers.mxnet.symbol_file import SymbolFile, SymbolNode, parse_symbol

_COUNT = "entries"  # how the free number of a CSR input's entries is named, before its position


def load(
    symbol_path: Path,
    params_path: Path | None,
    input_shapes: Mapping[str, Sequence[int]],
    output_names: Sequence[str] | None,
    options: Options,
) -> tuple[Graph, Interface]:
    with blaming(symbol_path), contextlib.ExitStack() as files:
        symbol = parse_symbol(files.enter_context(open_file(symbol_path)).read())
        subgraph = Subgraph(symbol, output_names)
        examples = _examples(input_shapes, symbol, subgraph)
        stored: dict[str, StoredArray] = {}
        if names := [name for name in subgraph.variables if name not in examples]:
            params_path = params_path or params_beside(symbol_path)
            with blaming(params_path):
                stored = index_params(params := files.enter_context(open_file(params_path)))
            _require_weights(names, stored, params_path)

        # The graph is checked, and its free sizes found, on the weights' shapes alone.
        weights = {x: Node("constant", (), {}, stored[x].dtype, stored[x].shape, x) for x in names}

        def convert(shapes: Shapes, guards: Guards) -> Graph:
            return subgraph.convert(_inputs(subgraph, shapes) | weights, guards)

        _check(convert(examples, Guards({})))
        free = _with_named_offsets(subgraph, find_free_sizes(examples, convert))
        for name in names:
            with blaming(params_path or symbol_path):
                try:
                    weights[name] = constant(stored[name].read(params), name=name)
                except Decline as reason:
                    raise Decline(f"weight {name!r}: {reason}") from None
        graph = convert(free.shapes, guards := Guards(free.example))

    evaluator = functools.partial(fallback.evaluate_constant, safe=options.safe_accumulation)
    graph = simplify(clip_columns_together(graph), evaluator, merge_common=options.node_elimination)
    return graph, _interface(subgraph, graph, free, guards)


def _examples(
    input_shapes: Any, symbol: SymbolFile, subgraph: Subgraph
) -> dict[str, tuple[int, ...]]:
    """The shapes of the inputs that are read. That of a label may be given, and is dropped."""
    try:
        examples = {name: tuple(map(operator.index, x)) for name, x in dict(input_shapes).items()}
    except (TypeError, ValueError):
        raise CaptureError(
            "input_shapes must map each input's name to a shape, as {'data': (1, 3, 224, 224)} "
            f"does. It is {input_shapes!r}"
        ) from None
    known = [node.name for node in symbol.nodes if node.is_variable]
    for name, shape in examples.items():
        if name not in known:
            likely = [x for x in known if not re.search("weight|bias|gamma|beta|_mean|_var", x)]
            raise Decline(f"it has no input {name!r}. {suggest(str(name), likely)}")
        require(min(shape, default=0) > 0, f"input {name!r} cannot have the shape {list(shape)}")
    return {name: shape for name, shape in examples.items() if name in subgraph.variables}


def _require_weights(names: Sequence[str], stored: Mapping[str, StoredArray], path: Path) -> None:
    if not (missing := [name for name in names if name not in stored]):
        return
    advice = "Give each input's shape in input_shapes (--input-shape NAME=1,3,224,224)"
    if spare := [name for name in stored if name not in names]:
        advice += f". The file has others, such as {spare[0]!r}, and may be another model's"
    if spare and len(missing) == len(names):
        advice += ", or come from Gluon's save_parameters, whose names only `export` makes fit"
    raise Decline(f"{path.name} has no weight {some_of(missing)}. {advice}")


def _note(variable: SymbolNode, key: str) -> int:
    """A number that MXNet keeps with a variable. 0 is its default, and -1 stands for unknown."""
    return int(max(parse(f"{key} of {variable.name!r}", int, variable.attrs.get(key, "0")), 0))


def _is_csr(variable: SymbolNode) -> bool:
    return _note(variable, "__storage_type__") == CSR


def _inputs(subgraph: Subgraph, shapes: Shapes) -> dict[str, Value]:
    return {
        name: _input(subgraph.variables[name], shape, position)
        for position, (name, shape) in enumerate(shapes.items())
    }


def _input(variable: SymbolNode, shape: Shape, position: int) -> Value:
    name, flag = variable.name, _note(variable, "__dtype__")
    require(flag in DTYPES, f"input {name!r} has the unknown type {flag}")
    if not _is_csr(variable):
        return placeholder(name, working_dtype(DTYPES[flag]), shape)
    require(len(shape) == 2, f"the CSR input {name!r} takes the shape (rows, columns)")
    count = (Dim(f"{_COUNT}{position}"),)
    return Csr(
        placeholder(f"{name}.ids", "int64", count),
        placeholder(f"{name}.values", "float32", count),
        placeholder(f"{name}.offsets", "int64", (shape[0] + 1,)),
        shape,
    )


def _check(graph: Graph) -> None:
    """What the converters leave to the op table: dtypes, and the ranges of attributes and sizes."""
    counts = dims.names_in([node.shape for node in graph.inputs])
    try:
        check_structure(graph, counts)
        ShapeCheck(graph)(dict.fromkeys(counts, 1))
    except Inconsistent as error:
        raise Decline(str(error)) from None


def _with_named_offsets(subgraph: Subgraph, free: FreeSizes) -> FreeSizes:
    """A name must be the size of an axis. Rows that only CSR inputs have go by their offsets."""
    dense = [x for name, x in free.shapes.items() if not _is_csr(subgraph.variables[name])]
    unseen = free.example.keys() - dims.names_in(dense)
    sizes = {name: Dim(name) - int(name in unseen) for name in free.example}
    example = {name: size + (name in unseen) for name, size in free.example.items()}
    return FreeSizes(dims.evaluate(dict(free.shapes), sizes), example, free.why_fixed)


def _interface(subgraph: Subgraph, graph: Graph, free: FreeSizes, guards: Guards) -> Interface:
    """The inputs are parameters, in the order given. Several outputs come as a list."""
    given: dict[str, Argument] = {}
    for name, value in _inputs(subgraph, free.shapes).items():
        tensors = tuple(Tensor(node.name) for node in tensors_of(value))
        parameter = re.sub(r"\W|^(?=\d|$)", "_", name, flags=re.ASCII)
        while parameter in given or keyword.iskeyword(parameter):
            parameter += "_"
        given[parameter] = Items(name, tensors) if isinstance(value, Csr) else tensors[0]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    arguments = Arguments(inspect.Signature([inspect.Parameter(x, kind) for x in given]), given)

    specs = tuple(TensorSpec(node.name, node.dtype, node.shape) for node in graph.inputs)
    ranges = {name: Range(1, traced=size) for name, size in free.example.items()}
    ranges |= {
        name: Range() for name in sorted(dims.names_in([x.shape for x in specs]) - {*ranges})
    }
    limits = Limits(specs, ranges, tuple(guards.conditions), free.why_fixed)

    outputs = {index: Output(index) for index in range(len(graph.outputs))}
    result = Container(list, "items", outputs) if len(outputs) > 1 else outputs[0]
    return Interface(arguments, limits, result, names=tuple(subgraph.outputs))
