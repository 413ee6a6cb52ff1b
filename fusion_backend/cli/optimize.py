"""`fusion-backend optimize`: from a model's code, its .pt2 file or its name to one saved file."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import filesize

from fusion_backend import artifact
from fusion_backend.calling.sharing import with_shared_inputs
from fusion_backend.cli import signature
from fusion_backend.cli.calibration import read_batches
from fusion_backend.cli.flags import Json, TrustRemoteCode, with_options
from fusion_backend.cli.models import capture
from fusion_backend.cli.mxnet import InputShapes, MXNetModel, Params, weight_files
from fusion_backend.cli.output import progress, warn
from fusion_backend.cli.writing import check_target
from fusion_backend.errors import OptionError
from fusion_backend.precision import Precision


@with_options
def optimize(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A .pt2 file, MXNet's model-symbol.json, or module:function or file.py:function, "
            "where the function returns (model, example_inputs). Or an embedder, a reranker or a "
            "text classifier, by its name on the Hugging Face hub or its folder.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", dir_okay=False, help="The .fused file to write.")
    ],
    precision: Annotated[
        str, typer.Option(metavar="NAME", help="float32, bfloat16, float16 or int8.")
    ] = "float32",
    calib_files: Annotated[
        list[str] | None,
        typer.Option(
            "--calib-data",
            metavar="FILE",
            help="For int8: a .npz, .npy or JSON file with some hundred rows of real inputs, "
            "or a file of texts.",
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A node, or a glob of modules, that keeps float32."),
    ] = None,
    output_names: Annotated[
        list[str] | None,
        typer.Option("--output-name", metavar="NAME", help="Keep this output, and prune the rest."),
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    shared_inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--shared-input",
            metavar="NAME",
            help="An input, or a glob, that a call may give one row beside the others' N.",
        ),
    ] = None,
    as_json: Json = False,
    input_shapes: InputShapes = None,
    params: Params = None,
    *,
    options: dict[str, Any],
) -> None:
    """Capture and fuse a model, and save it as one file."""
    check_target(output, "--output", [model, *weight_files(model, params), *(calib_files or ())])
    try:  # a mistake waits for no export
        Precision(precision, exclude or (), calib_files or None)
    except OptionError as error:
        raise typer.BadParameter(str(error)) from None
    mxnet = MXNetModel.of(model, input_shapes, params)
    symbol, source = capture(mxnet or model, options, output_names or None, trust_remote_code)
    symbol = replace(symbol, _interface=with_shared_inputs(symbol._interface, shared_inputs or ()))
    batches = read_batches(symbol._interface, calib_files) if calib_files else None
    with progress("Fusing and calibrating" if batches else "Fusing"):
        fast = Precision(precision, exclude or (), batches).bind(symbol, options, source.call)
    with progress(f"Writing {output}"):
        fast.save(output)

    report, summary, size = fast.report(), artifact.summary(fast.symbol), output.stat().st_size
    if source.is_exported and not mxnet and not fast._interface.limits.ranges:
        warn("every size is fixed. For other batches, export the model with dynamic_shapes")
    if report.torch_ops:
        warn("this file needs torch to run. `fusion-backend explain` says for which nodes, and why")
    if as_json:
        facts = {"bytes": size, "precision": summary.precision, **signature.to_dict(fast)}
        print(json.dumps({"path": str(output), **facts, "report": report.to_dict()}, indent=2))
        return
    print(signature.as_text(fast))
    print(
        f"\nNodes: {len(symbol.nodes)} -> {len(fast.symbol.nodes)}, "
        f"{len(report.fused)} fused, {len(report.torch_ops)} in torch"
    )
    if report.deviation:
        print(f"Precision: {report.deviation}")
    print(f"Saved {filesize.decimal(size)} in {summary.precision}")
