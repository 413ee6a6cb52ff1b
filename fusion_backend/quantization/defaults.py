"""The default settings for a graph, for `optimize` and `tune_accuracy`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fusion_backend.errors import OptionError
from fusion_backend.graph import Node
from fusion_backend.graph.graph import parts_of
from fusion_backend.quantization.quantizer import Quantizer
from fusion_backend.quantization.settings import Settings
from fusion_backend.symbol import Symbol

# Rows that these produce differ so much in size that each is better off with a scale of its own.
_ENCODER_OPS = ("attention", "capped_attention", "layer_norm", "rms_norm")
# A layer with so few outputs is no faster in int8, and is often the one that gives the answer.
_THIN_WIDTH = 16
_SMALL_SHARE = 0.01  # of all the layers' weights


def default_quantizer(
    sym: Symbol,
    calib_data: Any,
    options: Mapping[str, Any],
    given: Mapping[str, Any],
) -> Quantizer:
    """`given` has the caller's own settings."""
    ops = {part.op for node in sym.nodes for part in parts_of(node)}
    layers = {node: found for node in sym.nodes if (found := _layers(node))}
    convolves = any(layer.op == "conv" for found in layers.values() for layer in found)
    if convolves and calib_data is None and "calib_mode" not in given:
        raise OptionError("int8 needs calib_data here, since a convolution's scales are calibrated")
    sizes = {node: sum(map(_weight_count, found)) for node, found in layers.items()}
    of_convs = sum(sizes[node] for node, found in layers.items() if found[0].op == "conv")
    is_encoder = bool(ops.intersection(_ENCODER_OPS)) and 2 * of_convs < sum(sizes.values())
    mode = "none" if is_encoder or calib_data is None else "naive"
    reasons = {
        node.name: "it is too small to gain from int8"
        for node, (layer, *_) in layers.items()
        if layer.op == "linear"
        and _weight_count(layer) < _SMALL_SHARE * sum(sizes.values())
        and min(map(_fixed, layer.inputs[1].shape)) <= _THIN_WIDTH
    }
    settings = Settings(**{"calib_mode": mode, **given})
    return Quantizer(sym, calib_data, settings, options, reasons, keeps_batches=True)


def _layers(node: Node) -> Sequence[Node]:
    return [part for part in parts_of(node) if part.op in ("linear", "conv")]


def _fixed(size: Any) -> int:
    return size if isinstance(size, int) else 0


def _weight_count(layer: Node) -> int:
    return math.prod(map(_fixed, layer.inputs[1].shape))
