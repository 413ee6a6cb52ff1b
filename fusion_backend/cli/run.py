"""`fusion-backend run`: one call, from files to a file."""

import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from fusion_backend.calling.results import Squeezed
from fusion_backend.cli.flags import INPUT_HELP, Model, with_options
from fusion_backend.cli.models import open_model
from fusion_backend.cli.mxnet import InputShapes, MXNetModel, Params, weight_files
from fusion_backend.cli.reading import read_inputs
from fusion_backend.cli.writing import FORMATS, as_json, check_target


@with_options
def run(
    model: Model,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help=INPUT_HELP)],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            dir_okay=False,
            help="A .npz, .npy or .json file. Default: stdout.",
        ),
    ] = None,
    input_shapes: InputShapes = None,
    params: Params = None,
    *,
    options: dict[str, Any],
) -> None:
    """Call a model on the tensors in some files."""
    if output:
        check_target(output, "--output", [model, *weight_files(model, params), *inputs])
        if output.suffix.lower() not in FORMATS:
            raise typer.BadParameter("expected a .npz, .npy or .json file", param_hint="--output")
    fast, _ = open_model(MXNetModel.of(model, input_shapes, params) or model, options)
    tensors = read_inputs(fast._interface, inputs)
    results = fast._call_flat(tensors)
    outputs = {
        name: np.asarray(results[x.index].squeeze() if type(x) is Squeezed else results[x.index])
        for name, x in fast._interface.output_names.items()
    }
    if output:
        output.write_bytes(FORMATS[output.suffix.lower()](outputs))
    else:
        sys.stdout.write(as_json(outputs).decode())
