"""The contestants, each set up for latency as its documentation advises.

Peers are specialised to a row's one shape, take the kind of array that they prefer, and may reuse
their output buffers. This backend keeps its shapes free and returns fresh torch tensors.
"""

from collections.abc import Callable
from functools import partial

from bench.engines.ctranslate import ctranslate2
from bench.engines.onnx_runtime import onnxruntime, quantize_dynamic, quantize_static
from bench.engines.open_vino import openvino
from bench.engines.ours import fusion, fusion_compile
from bench.engines.pytorch import eager, inductor, inductor_bf16, torchscript
from bench.engines.task import NO_TELEMETRY, Runner, Task, as_tensors
from bench.results import OURS

__all__ = ["ENGINES", "NO_TELEMETRY", "USE_THE_CACHE", "Runner", "Task", "as_tensors"]

ENGINES: dict[str, Callable[[Task], Runner]] = {
    "fusion": fusion,
    "fusion-tuned": partial(fusion, tune=True),
    "fusion-compile": fusion_compile,
    "eager": eager,
    "inductor": inductor,
    "torchscript": torchscript,
    "onnxruntime": onnxruntime,
    "openvino": openvino,
    "ctranslate2": ctranslate2,
    "fusion-bf16": partial(fusion, precision="bfloat16"),
    "fusion-f16": partial(fusion, precision="float16"),
    "inductor-bf16": inductor_bf16,
    "openvino-bf16": partial(openvino, precision="bf16"),
    "fusion-int8": partial(fusion, precision="int8"),
    "onnxruntime-int8": partial(onnxruntime, quantize=quantize_static),
    "onnxruntime-dynamic-int8": partial(onnxruntime, quantize=quantize_dynamic),
    "openvino-int8": partial(openvino, int8=True),
    "openvino-bf16-int8": partial(openvino, precision="bf16", int8=True),
    "ctranslate2-int8": partial(ctranslate2, compute_type="int8"),
}
# The same engines of ours, in a process that imports another checkout.
ENGINES |= {name.replace("fusion", "baseline"): ENGINES[name] for name in OURS}

USE_THE_CACHE = ("fusion-tuned", "inductor", "onnxruntime", "ctranslate2")
"""The beginnings of the names of engines that keep files in the cache."""
