"""How often FUSION_VERIFY catches an error in one layer: `python -m tests.differential.planted`."""

import argparse
import itertools
import logging
import os
import random
import sys
import warnings
from collections import Counter
from unittest import mock

os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import numpy as np
import torch

import fusion_backend as fb
from fusion_backend.graph.build import apply, constant
from fusion_backend.ops import LAYERS
from fusion_backend.runtime import groups, rewrites
from tests.differential.blocks import write_program
from tests.differential.calls import Call
from tests.differential.check import verifying
from tests.differential.real_sizes import write_real_program
from tests.differential.recorder import in_place_of_export

ERRORS = {"float32": 1e-4, "float16": 0.005, "bfloat16": 0.03, "int8": 0.03, "int8 rows": 0.03}


def converted(model, inputs, precision):
    with in_place_of_export():
        fused = fb.capture(model, inputs, dynamic_shapes={}).get_backend_symbol("ONEDNN")
    if precision.startswith("int8"):
        mode = "none" if precision == "int8 rows" else "naive"
        symbol = fb.quantization.quantize_symbol(fused, [inputs], calib_mode=mode)
        return symbol.get_backend_symbol("ONEDNN_QUANTIZE")
    if precision == "float32":
        return fused
    return fb.amp.convert_symbol(fused, precision).get_backend_symbol("ONEDNN_AMP")


def layers(graph, precision):
    """The first layer of each name that computes in `precision`, and has a result."""
    source = {"int8": "dequantize", "int8 rows": "round_rows"}.get(precision)
    found = (x for x in reversed(graph.nodes) if x.op in LAYERS and 0 not in x.shape)
    return {
        x.name: x for x in found if (x.inputs[0].op == source if source else x.dtype == precision)
    }


def with_error(name, precision, is_scattered):
    """While this lasts, a model that is bound gets that layer wrong, as a faulty kernel would.

    Its results are all too large, or else each is too large or too small at random.
    """
    open_fused_nodes = rewrites.open_fused_nodes

    def open_wrongly(graph, **options):
        graph = open_fused_nodes(graph, **options)
        if (layer := layers(graph, precision).get(name)) is None:
            return graph
        signs = np.random.default_rng(0).choice([-1, 1], layer.shape) if is_scattered else 1
        factors = constant(1 + ERRORS[precision] * signs, "float32")

        def scale(node, inputs):
            if node is not layer:
                return None
            return apply("mul", node.replace(inputs=inputs), factors)

        return groups.rewrite(graph, scale)

    return mock.patch.object(rewrites, "open_fused_nodes", open_wrongly)


def outcome(program, precision):
    """Of an error in one of its layers, or None if it has no such layer. A false alarm raises.

    An error that changes no bit of any output, as under `* 0` or `sign`, gives no wrong answer.
    """
    call, choices = Call(program, 0, is_example=True), random.Random(program.seed)
    try:
        symbol = converted(program.model(), call.inputs(), precision)
    except fb.InputError:  # the example cannot calibrate it
        return None
    if not (names := list(layers(rewrites.open_fused_nodes(symbol._graph, safe=False), precision))):
        return None
    right = call.through(verifying(symbol))
    with with_error(choices.choice(names), precision, is_scattered=choices.random() < 0.5):
        try:
            wrong = call.through(verifying(symbol))
        except fb.FusionError as error:
            if "FUSION_VERIFY" not in str(error):
                raise
            return "caught"
    pairs = zip(right, wrong, strict=True)
    is_same = all(torch.allclose(a, b, rtol=0, atol=0, equal_nan=True) for a, b in pairs)
    return "without effect" if is_same else "missed"


def outcomes(write, precision, count, first=0):
    """Of the first `count` models from that seed on that have such a layer."""
    programs = (write(random.Random(seed)) for seed in itertools.count(first))
    found = (outcome(x, precision) for x in programs if not x.mutates)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        return Counter(itertools.islice(filter(None, found), count))


def main():
    parser = argparse.ArgumentParser(description="Count the planted errors that are caught.")
    parser.add_argument("--first", type=int, default=0, help="the first graph's seed")
    parser.add_argument("--graphs", type=int, default=200, help="for each precision")
    parser.add_argument("--real-sizes", action="store_true", help="draw layers of real sizes")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)

    write, rates = write_real_program if arguments.real_sizes else write_program, []
    for precision, error in ERRORS.items():
        found = outcomes(write, precision, arguments.graphs, arguments.first)
        rates.append(found["caught"] / (found["caught"] + found["missed"]))
        print(f"{error:.2%} in {precision}: {rates[-1]:.1%} caught, {dict(found)}", flush=True)
    return min(rates) < 0.9


if __name__ == "__main__":
    sys.exit(main())
