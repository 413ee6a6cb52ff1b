"""`fusion-backend explain`: the decisions and the time of each step, as text, JSON or a page."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from fusion_backend import drawing, native
from fusion_backend.cli import signature
from fusion_backend.cli.flags import Inputs, Json, Model, Sizes, with_options
from fusion_backend.cli.models import open_model
from fusion_backend.cli.mxnet import InputShapes, MXNetModel, Params, weight_files
from fusion_backend.cli.output import progress, warn
from fusion_backend.cli.samples import choose_sizes, find_inputs, warm_sample
from fusion_backend.cli.writing import check_target
from fusion_backend.errors import InputError


@with_options
def explain(
    model: Model,
    html: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Draw the graph before and after, in this one file."),
    ] = None,
    inputs: Inputs = None,
    batch: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Rows in the timed call.")
    ] = None,
    sizes: Sizes = None,
    as_json: Json = False,
    input_shapes: InputShapes = None,
    params: Params = None,
    *,
    options: dict[str, Any],
) -> None:
    """Show what fused, what did not and why, and the kernel and time of each step."""
    if html:
        check_target(html, "--html", [model, *weight_files(model, params), *(inputs or ())])
    fast, source = open_model(MXNetModel.of(model, input_shapes, params) or model, options)
    chosen = choose_sizes(fast._interface.limits, batch, sizes or ())
    tensors, origin = find_inputs(fast, source, inputs or ())
    sample = profile = None
    try:
        with progress("Timing"):
            sample = warm_sample(fast, tensors, origin, chosen)
            profile = fast.profile(*sample.args, **sample.kwargs)
    except InputError as error:
        if tensors is not None or chosen:
            raise
        warn(f"there are no times, as the model refuses made-up inputs; give --input. {error}")
    report = fast.report()

    facts = {"Inputs": str(sample), "Values": sample.origin} if sample else {}
    facts |= {"Threads": str(fast._context.threads), "Instruction set": native.isa()}
    if html:
        graph, outputs = fast.symbol._graph, fast._interface.output_names
        with progress(f"Drawing {html}"):
            timed = fast._interface.limits.check([*sample.tensors.values()]) if sample else None
            page = drawing.page(Path(model).name, graph, outputs, report, profile, timed, facts)
            html.write_text(page, encoding="utf-8")
    if as_json:
        times = {"shapes": sample.shapes, **profile.to_dict()} if sample and profile else None
        document = {**signature.to_dict(fast), "report": report.to_dict(), "profile": times}
        print(json.dumps(document, indent=2))
    elif not html:
        print(signature.as_text(fast), report, sep="\n\n")
        if profile:
            print("", *(f"{name}: {value}" for name, value in facts.items()), profile, sep="\n")
