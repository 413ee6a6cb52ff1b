"""The entry points."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fusion_backend import artifact, config
from fusion_backend.calling import sharing
from fusion_backend.calling.interface import keep_outputs
from fusion_backend.checking.comparison import Comparison, Side, compare_sides
from fusion_backend.errors import OptionError
from fusion_backend.model import FusedModel
from fusion_backend.precision import Precision
from fusion_backend.quantization.batches import Batch
from fusion_backend.subgraph.backends import choose_backends
from fusion_backend.symbol import Symbol
from fusion_backend.text.names import is_text_model
from fusion_backend.text.padding import calibration_batches


def capture(
    model: Any,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    output_names: Sequence[str] | None = None,
    shared_inputs: Sequence[str] = (),
    **options: Any,
) -> Symbol:
    """Turn a model into a graph, with a snapshot of its weights. The model is left untouched.

    `model` is a module, a function, an ExportedProgram or the path of a .pt2 file. With no example,
    it may be a model of texts: a hub name, a folder, a SentenceTransformer or a CrossEncoder.
    `example_inputs` is a tuple of arguments; anything else is one argument. Every dimension that
    the model leaves free stays free, unless `dynamic_shapes`, in torch.export's form, names those
    that do. `output_names` keeps those outputs and prunes the rest. `shared_inputs` has names or
    globs of inputs that a call may give one row beside the others' N. The example repeats the row.
    """
    shared = sharing.read_names(shared_inputs)
    if example_inputs is None and not example_kwargs and is_text_model(model):
        if shared:
            raise OptionError("shared_inputs: a model of texts has no input to share")
        return _capture_text(model, dynamic_shapes, output_names, options)[0]
    from fusion_backend.importers.torch import capture as importer  # the first use of torch

    settings = config.resolve(options)
    graph, interface = importer.capture(
        model, example_inputs, example_kwargs, dynamic_shapes, settings
    )
    if output_names is not None:
        graph, interface = keep_outputs(graph, interface, output_names)
    return Symbol(graph, sharing.with_shared_inputs(interface, shared))._keeping(options)


def _capture_text(
    model: Any, dynamic_shapes: Any, output_names: Any, options: Mapping[str, Any]
) -> tuple[Symbol, Mapping[str, Any]]:
    """With the keyword arguments of its example."""
    if dynamic_shapes is not None or output_names is not None:
        raise OptionError("a model of texts takes neither dynamic_shapes nor output_names")
    from fusion_backend.text import hub

    source = hub.read(model)
    return source.adopt(capture(source.module, None, source.example, **options)), source.example


def from_mxnet(
    symbol_file: str | os.PathLike[str],
    params_file: str | os.PathLike[str] | None = None,
    *,
    input_shapes: Mapping[str, Sequence[int]],
    output_names: Sequence[str] | None = None,
    **options: Any,
) -> Symbol:
    """Read a model that MXNet saved, with nothing fused. MXNet is not needed.

    `params_file` defaults to the checkpoint beside the symbol. `input_shapes` maps each data input
    to an example's shape, and every size that the graph allows stays free. `output_names` may name
    any node's output, such as "fc1_output", and what those do not need is left out.
    """
    from fusion_backend.importers.mxnet import load as importer

    graph, interface = importer.load(
        Path(symbol_file),
        None if params_file is None else Path(params_file),
        input_shapes,
        [output_names] if isinstance(output_names, str) else output_names,
        config.resolve(options),
    )
    return Symbol(graph, interface)._keeping(options)


def get_backend_symbol(sym: Symbol, backend: str | None = None, **options: Any) -> Symbol:
    """`Symbol.get_backend_symbol`, as a function."""
    return sym.get_backend_symbol(backend, **options)


def optimize(
    model: Any,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str | None = None,
    precision: Any = "float32",
    calib_data: Iterable[Any] | None = None,
    exclude: Sequence[str] = (),
    dynamic_shapes: Any = None,
    output_names: Sequence[str] | None = None,
    shared_inputs: Sequence[str] = (),
    **options: Any,
) -> FusedModel:
    """Capture, fuse and bind in one call.

    `precision` is float32, bfloat16, float16 or int8, which is calibrated on the batches of
    `calib_data`. `exclude` has the names of nodes, or the paths or globs of modules, that keep
    float32. The other arguments are those of `capture`. A low precision is measured against
    float32, on the example and on `calib_data`, and the report has its error.
    """
    from fusion_backend.importers.torch.capture import with_example

    chosen = Precision(precision, exclude, calib_data)
    options["backend"] = backend
    choose_backends(config.resolve(options))  # a wrong name should not wait for the export
    if example_inputs is None and not example_kwargs and is_text_model(model):
        symbol, tokens = _capture_text(model, dynamic_shapes, output_names, options)
        if calib_data is not None:
            chosen = Precision(
                precision, exclude, calibration_batches(symbol._interface, calib_data)
            )
        return chosen.bind(symbol, options, ((), tokens))
    model, example = with_example(model, example_inputs, example_kwargs)
    symbol = capture(
        model,
        example_inputs,
        example_kwargs,
        dynamic_shapes=dynamic_shapes,
        output_names=output_names,
        shared_inputs=shared_inputs,
        **options,
    )
    return chosen.bind(symbol, options, example)


def load(path: str | os.PathLike[str], *, backend: str | None = None, **options: Any) -> FusedModel:
    """Read a model that `FusedModel.save` wrote, and bind it to this machine.

    It runs as it was saved, unless `backend`, `disable_patterns` or their variables say otherwise:
    NONE rolls it back to torch. A file that cannot be read raises ArtifactError.
    """
    return load_file(path, {"backend": backend, **options})


def load_file(
    path: str | os.PathLike[str], options: Mapping[str, Any], descriptor: int | None = None
) -> FusedModel:
    """`descriptor` is that of a sealed copy of the file, and may be closed afterwards."""
    settings = config.resolve(options)
    chosen = [name for name, _ in choose_backends(settings)]
    with artifact.reading(path, descriptor) as definition:
        # To run a backend again could fuse more, and a variable left at ONEDNN must change nothing.
        in_force = artifact.backends_in_force(definition._backends)
        is_new = "backend" in settings.sources and not set(chosen) <= set(in_force)
        return Symbol(**vars(definition)).bind(**{**options, "backend": chosen if is_new else None})


def compare(
    reference: Any,
    candidate: Any,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
) -> Comparison:
    """List, for each node of `candidate`, the error that it adds and the error so far.

    Either side is a module, which runs in torch, a Symbol or a FusedModel. Both must come from
    one model, as values are paired by the names that capture gave them.
    """
    args = () if example_inputs is None else example_inputs
    args, kwargs = args if type(args) is tuple else (args,), dict(example_kwargs or {})
    # Nodes are numbered after the common ones are merged, so both sides must merge alike.
    bound = [x._options for x in (reference, candidate) if isinstance(x, FusedModel)]
    merges = bound[0].get("node_elimination") if bound else None

    def side(model: Any) -> Side:
        sym, options = (
            (model.symbol, model._options) if isinstance(model, FusedModel) else (model, {})
        )
        if not isinstance(sym, Symbol):
            sym = capture(model, args, kwargs, node_elimination=merges).get_backend_symbol("NONE")
        return Side(sym, Batch.of("the example", sym._interface, args, kwargs).tensors, options)

    return compare_sides(side(reference), side(candidate))
