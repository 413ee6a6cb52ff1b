"""`fusion-backend run`: one call, from files to a file."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from fusion_backend._util.progress import progress_bar
from fusion_backend.artifact.container import replacing
from fusion_backend.calling.results import Squeezed
from fusion_backend.cli.flags import INPUT_HELP, Model, with_options
from fusion_backend.cli.models import open_model
from fusion_backend.cli.mxnet import InputShapes, MXNetModel, Params, weight_files
from fusion_backend.cli.reading import read_inputs
from fusion_backend.cli.texts import read_texts
from fusion_backend.cli.writing import FORMATS, as_json, check_target
from fusion_backend.graph import Array
from fusion_backend.model import FusedModel
from fusion_backend.text.model import TextModel

_TEXTS_AT_ONCE = 512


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
    prompt_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="A text model's prompt, such as query.")
    ] = None,
    input_shapes: InputShapes = None,
    params: Params = None,
    *,
    options: dict[str, Any],
) -> None:
    """Call a model on the tensors, or the texts, in some files."""
    if output:
        check_target(output, "--output", [model, *weight_files(model, params), *inputs])
        if output.suffix.lower() not in FORMATS:
            raise typer.BadParameter("expected a .npz, .npy or .json file", param_hint="--output")
    fast, _ = open_model(MXNetModel.of(model, input_shapes, params) or model, options)
    if isinstance(fast, TextModel):
        outputs = _run_on_texts(fast, inputs, prompt_name)
    elif prompt_name is not None:
        raise typer.BadParameter("only a model of texts has prompts", param_hint="--prompt-name")
    else:
        outputs = _run_on_tensors(fast, inputs)
    if output:
        content = FORMATS[output.suffix.lower()](outputs)
        with replacing(output) as file:
            file.write(content)
    else:
        sys.stdout.write(as_json(outputs).decode())


def _run_on_tensors(fast: FusedModel, files: Sequence[str]) -> dict[str, Array]:
    results = fast._call_flat(read_inputs(fast._interface, files))
    return {
        name: np.asarray(results[x.index].squeeze() if type(x) is Squeezed else results[x.index])
        for name, x in fast._interface.output_names.items()
    }


def _run_on_texts(fast: TextModel, files: Sequence[str], prompt: str | None) -> dict[str, Array]:
    items = [item for file in files for item in read_texts(fast._tokenizer, file)]
    with progress_bar() as bar:
        starts = bar.track(range(0, len(items) or 1, _TEXTS_AT_ONCE), description="Running")
        parts = [fast(items[i : i + _TEXTS_AT_ONCE], prompt_name=prompt) for i in starts]
    return {fast.outputs[0].name: np.concatenate(parts)}
