"""The entry points."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fusion_backend import config
from fusion_backend.calling.interface import keep_outputs
from fusion_backend.model import FusedModel
from fusion_backend.precision import Precision
from fusion_backend.subgraph.backends import choose_backends
from fusion_backend.symbol import Symbol


def capture(
    model: Any,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    output_names: Sequence[str] | None = None,
    **options: Any,
) -> Symbol:
    """Turn a model into a graph, with a snapshot of its weights. The model is left untouched.

    `model` is a module, a function, an ExportedProgram or the path of a .pt2 file.
    `example_inputs` is a tuple of arguments; anything else is one argument. Every dimension that
    the model leaves free stays free, unless `dynamic_shapes`, in torch.export's form, names those
    that do. `output_names` keeps those outputs and prunes the rest.
    """
    from fusion_backend.frontend import capture as frontend  # the first use of torch

    settings = config.resolve(options)
    graph, interface = frontend.capture(
        model, example_inputs, example_kwargs, dynamic_shapes, settings
    )
    if output_names is not None:
        graph, interface = keep_outputs(graph, interface, output_names)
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
    **options: Any,
) -> FusedModel:
    """Capture, fuse and bind in one call.

    `precision` is float32, bfloat16, float16 or int8, which is calibrated on the batches of
    `calib_data`. `exclude` has the names of nodes, or the paths or globs of modules, that keep
    float32. The other arguments are those of `capture`.
    """
    chosen = Precision(precision, exclude, calib_data)
    options["backend"] = backend
    choose_backends(config.resolve(options))  # a wrong name should not wait for the export
    symbol = capture(
        model,
        example_inputs,
        example_kwargs,
        dynamic_shapes=dynamic_shapes,
        output_names=output_names,
        **options,
    )
    return chosen.bind(symbol, options)
