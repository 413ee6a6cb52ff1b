"""Measure the costs that the race does not show, and print them as JSON."""

import argparse
import importlib
import json
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import fusion_backend as fb
from bench import inputs, machine, models
from bench.engines import as_tensors
from bench.rows import WORKLOADS

Figures = dict[str, Any]


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def tokens(batch: int, length: int) -> inputs.Arguments:
    return as_tensors(inputs.tokens(np.random.default_rng(0), batch, length))


def partition(nodes: int = 10_000) -> Figures:
    """The time to partition a long chain of linear layers and ReLUs."""
    model = nn.Sequential(models.mlp(*[4] * (nodes // 2 + 1)), nn.ReLU()).eval()
    symbol = fb.capture(model, torch.randn(2, 4))
    start = time.perf_counter()
    fused = symbol.get_backend_symbol("ONEDNN")
    elapsed = time.perf_counter() - start
    return {"nodes": len(symbol.nodes), "nodes_after": len(fused.nodes), "seconds": elapsed}


def new_shape(lengths: int = 40) -> Figures:
    """What MiniLM's first call at a sequence length takes beyond a later call."""
    fast = fb.optimize(WORKLOADS["minilm"].build().eval(), tokens(1, 7))
    fast(*tokens(1, 7))
    extra_ms = []
    for length in range(8, 8 + 3 * lengths, 3):
        call = partial(fast, *tokens(1, length))
        first, *later = (seconds(call) for _ in range(4))
        extra_ms.append(1e3 * (first - statistics.median(later)))
    return {"lengths": lengths, "median_ms": statistics.median(extra_ms), "most_ms": max(extra_ms)}


def shapes(count: int = 2000) -> Figures:
    """Resident memory over many different shapes. The encoder is narrow, to keep the run short."""
    transformers: Any = importlib.import_module("transformers")
    config = transformers.BertConfig()
    config.update({"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2})
    model = models.FirstOutput(transformers.BertModel(config)).eval()
    fast = fb.optimize(model, tokens(2, 8))
    resident = {0: round(machine.resident_mb())}
    for seen, index in enumerate(np.random.default_rng(0).permutation(count).tolist(), 1):
        fast(*tokens(1 + index // 100, 4 + index % 100))
        if seen % max(1, count // 10) == 0:
            resident[seen] = round(machine.resident_mb())
    return {"resident_mb_after_shapes": resident}


def large_call(batch: int = 341) -> Figures:
    """Resident memory before a huge call of MiniLM, at its peak, and after some small ones."""
    fast = fb.optimize(WORKLOADS["embed"].build().eval(), tokens(2, 8))
    fast(*tokens(1, 32))
    before = machine.resident_mb()
    machine.reset_peak()
    fast(*tokens(batch, 512))
    peak = machine.peak_mb()
    for _ in range(8):
        fast(*tokens(1, 32))
    return {"before_mb": before, "peak_mb": peak, "after_mb": machine.resident_mb()}


def held(copies: int = 2) -> Figures:
    """The memory that a fused MiniLM holds, arena included, once the torch model is dropped."""

    def fused() -> tuple[fb.FusedModel, float]:
        model = WORKLOADS["minilm"].build().eval()
        fast = fb.optimize(model, tokens(1, 32))
        for batch, length in ((1, 8), (1, 32), (4, 32)):
            fast(*tokens(batch, length))
        return fast, sum(weight.nbytes for weight in model.parameters()) / 2**20

    # The first copy also pays for imports, so only those after it are counted.
    kept = [fused()]
    before = machine.resident_mb()
    kept += [fused() for _ in range(copies)]
    held_mb, weights_mb = (machine.resident_mb() - before) / copies, kept[0][1]
    return {"weights_mb": weights_mb, "held_mb": held_mb, "ratio": held_mb / weights_mb}


def overhead(calls: int = 20_000) -> Figures:
    """Microseconds for a call of one tiny layer."""
    model, x = nn.Linear(8, 8).eval(), torch.randn(1, 8)
    fast = fb.optimize(model, x)
    callers = {
        "eager_us": partial(model, x),
        "fusion_us": partial(fast, x),
        "fusion_numpy_us": partial(fast, x.numpy()),
    }
    with torch.no_grad():
        return {
            name: 1e6 * statistics.median(timeit.repeat(call, number=calls)) / calls
            for name, call in callers.items()
        }


PROBES: dict[str, Callable[..., Figures]] = {
    probe.__name__.replace("_", "-"): probe
    for probe in (partition, new_shape, shapes, large_call, held, overhead)
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.probes", description=__doc__)
    commands = parser.add_subparsers(dest="probe", required=True)
    for name, probe in PROBES.items():
        command = commands.add_parser(name, help=probe.__doc__)
        command.add_argument("--count", type=int, help="of what the probe repeats or grows")
    options = parser.parse_args(arguments)
    if options.count is not None and options.count < 1:
        parser.error("--count must be at least 1")
    torch.manual_seed(0)
    probe = PROBES[options.probe]
    print(json.dumps(probe(options.count) if options.count else probe()))


if __name__ == "__main__":
    main()
