"""`fusion-backend bench`: a call's time, beside eager's where the model's code is at hand."""

import contextlib
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer

from fusion_backend._util.text import duration
from fusion_backend.cli.flags import Inputs, Json, Model, Sizes, with_options
from fusion_backend.cli.models import Source, open_model
from fusion_backend.cli.mxnet import InputShapes, MXNetModel, Params
from fusion_backend.cli.output import column, make_console, make_table, progress
from fusion_backend.cli.samples import Sample, choose_sizes, find_inputs, warm_sample
from fusion_backend.model import FusedModel

_ROUNDS = 5
_FEWEST_FOR_P99 = 100


@with_options
def bench(
    model: Model,
    inputs: Inputs = None,
    batches: Annotated[
        list[int] | None,
        typer.Option("--batch", min=1, metavar="N", help="Rows in a call. Give it once for each."),
    ] = None,
    sizes: Sizes = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each batch.")] = 2.0,
    as_json: Json = False,
    input_shapes: InputShapes = None,
    params: Params = None,
    *,
    options: dict[str, Any],
) -> None:
    """Time a model's calls. For module:function, time eager PyTorch too."""
    if not math.isfinite(seconds):
        raise typer.BadParameter("expected a finite number", param_hint="--seconds")
    fast, source = open_model(MXNetModel.of(model, input_shapes, params) or model, options)
    limits = fast._interface.limits
    chosen = [choose_sizes(limits, n, sizes or ()) for n in batches or (None,)]
    tensors, origin = find_inputs(fast, source, inputs or ())
    rows = []
    for each in chosen:
        sample = warm_sample(fast, tensors, origin, each)
        with progress(f"Timing {sample}"), _eager(fast, source, sample) as eager:
            times = _race({"fused": partial(fast, *sample.args, **sample.kwargs), **eager}, seconds)
        rows.append((sample, {name: _figures(taken) for name, taken in times.items()}))

    threads = fast._context.threads
    if as_json:
        runs = [{"shapes": x.shapes, "inputs": x.origin, **figures} for x, figures in rows]
        print(json.dumps({"threads": threads, "runs": runs}, indent=2))
    else:
        _show(rows, threads)


@contextlib.contextmanager
def _eager(
    fast: FusedModel, source: Source | None, sample: Sample
) -> Iterator[dict[str, Callable[[], Any]]]:
    if source is None or source.is_exported:
        yield {}
        return
    import torch

    from fusion_backend.fallback.arrays import to_tensor

    torch.set_num_threads(fast._context.threads)
    tensors = [to_tensor(array.copy()) for array in sample.tensors.values()]
    with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
        yield {"eager": source.call_on(fast.symbol, tensors)}


def _race(calls: Mapping[str, Callable[[], Any]], seconds: float) -> dict[str, list[float]]:
    """The time of each call. They take turns, so that a busy moment costs all of them alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    for name, call in [*calls.items()] * _ROUNDS:
        deadline, end = time.perf_counter() + seconds / _ROUNDS / len(calls), -math.inf
        while end < deadline:
            start = time.perf_counter()
            call()
            times[name].append((end := time.perf_counter()) - start)
    return times


def _figures(times: list[float]) -> dict[str, Any]:
    p99 = float(np.percentile(times, 99)) if len(times) >= _FEWEST_FOR_P99 else None
    return {"calls": len(times), "median_seconds": float(np.median(times)), "p99_seconds": p99}


def _show(rows: list[tuple[Sample, dict[str, dict[str, Any]]]], threads: int) -> None:
    has_eager = "eager" in rows[0][1]
    headers = ["calls", "median", "p99", *(["eager", "speed-up"] if has_eager else [])]
    table = make_table(column("inputs"), *(column(header, "right") for header in headers))
    for sample, figures in rows:
        median, p99 = (figures["fused"][f"{name}_seconds"] for name in ("median", "p99"))
        cells = [f"{figures['fused']['calls']:,}", duration(median), duration(p99) if p99 else "-"]
        if has_eager:
            eager = figures["eager"]["median_seconds"]
            cells += [duration(eager), f"{eager / median:.2f}x"]
        table.add_row(str(sample), *cells)
    console = make_console()
    console.print(table)
    console.print(f"\nThreads: {threads}. Every call had the same values: {rows[0][0].origin}.")
