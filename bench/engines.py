"""The contestants, each set up for latency as its documentation advises.

Peers are specialised to a row's one shape, take the kind of array that they prefer, and may reuse
their output buffers. This backend keeps its shapes free and returns fresh torch tensors.
"""

import copy
import hashlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils import _pytree as pytree

from bench.inputs import Arguments
from bench.models import FirstOutput

NO_TELEMETRY = {
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "CI": "true",  # The only switch in the environment that older OpenVINO releases read.
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def as_tensors(arguments: Arguments) -> Arguments:
    return tuple(pytree.tree_map(torch.from_numpy, arguments))


@dataclass(frozen=True)
class Task:
    """What an engine is asked to get ready for."""

    model: nn.Module
    example: Arguments
    dynamic: bool
    threads: int
    callers: int
    cache: Path

    def file(self, suffix: str) -> Path:
        """A place in the cache that another model, shape or torch would not share."""
        shapes = [leaf.shape for leaf in pytree.tree_leaves(self.example)]
        weights = [weight.flatten()[:4].tolist() for weight in self.model.parameters()]
        identity = repr((self.model, weights, shapes, self.dynamic, torch.__version__))
        return self.cache / (hashlib.sha256(identity.encode()).hexdigest()[:16] + suffix)


@dataclass
class Runner:
    """A ready engine: a callable for each caller, and the untimed step that adapts arguments."""

    calls: list[Callable[..., Any]]
    adapt: Callable[[Arguments], Arguments] = as_tensors
    export_end: float | None = None
    torch_ops: int | None = None
    reusable: bool = False
    """Serves the same model at any other shape, so that later rows need no new one."""


def eager(task: Task) -> Runner:
    return Runner([task.model] * task.callers)


def fusion(task: Task, tune: bool = False, precision: str = "float32") -> Runner:
    import fusion_backend as fb

    export = torch.export.export
    export_ends: list[float] = []

    def timed_export(*args: Any, **kwargs: Any) -> Any:
        try:
            return export(*args, **kwargs)
        finally:
            export_ends.append(time.perf_counter())

    with mock.patch("torch.export.export", timed_export):
        fast = fb.optimize(
            task.model,
            as_tensors(task.example),
            threads=task.threads,
            tune=tune,
            precision=precision,
            cache_dir=task.cache / "tuning",
        )
    return Runner(
        [fast] * task.callers,
        export_end=min(export_ends, default=None),
        torch_ops=len(fast.report().torch_ops),
        reusable=True,
    )


def fusion_compile(task: Task) -> Runner:
    torch.compiler.reset()
    compiled = torch.compile(task.model, backend="fusion", dynamic=task.dynamic)
    return Runner([compiled] * task.callers)


def inductor(task: Task) -> Runner:
    from torch._inductor import config

    torch.compiler.reset()
    config.freezing = True
    config.cpp_wrapper = True
    config.max_autotune = True
    return Runner([torch.compile(task.model, dynamic=task.dynamic)] * task.callers)


def inductor_bf16(task: Task) -> Runner:
    compiled = inductor(task).calls[0]

    def call(*arguments: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            return compiled(*arguments).float()

    return Runner([call] * task.callers)


def torchscript(task: Task) -> Runner:
    def channels_last(arguments: Arguments) -> Arguments:
        return tuple(
            x.contiguous(memory_format=torch.channels_last) if getattr(x, "ndim", 0) == 4 else x
            for x in as_tensors(arguments)
        )

    jit: Any = torch.jit
    jit.enable_onednn_fusion(True)
    traced = jit.trace(task.model, channels_last(task.example), check_trace=False)
    return Runner([jit.freeze(traced)] * task.callers, channels_last)


def export_onnx(task: Task, path: Path) -> None:
    example = as_tensors(task.example)
    free = pytree.tree_map(lambda x: [torch.export.Dim.AUTO] * x.ndim, example)
    program = torch.export.export(
        task.model, example, dynamic_shapes=free if task.dynamic else None
    )
    torch.onnx.export(program, f=path, external_data=False)


def export_fused_bert(task: Task, path: Path) -> None:
    """ONNX Runtime's transformer optimizer finds attention only in this one kind of export."""
    from onnxruntime.transformers.optimizer import optimize_model

    model: Any = copy.deepcopy(task.model)
    model.model.set_attn_implementation("eager")
    names = ["input_ids", "attention_mask"]
    torch.onnx.export(
        model,
        as_tensors(task.example),
        str(path),
        dynamo=False,
        opset_version=17,
        input_names=names,
        dynamic_axes={name: {0: "batch", 1: "length"} for name in names},
    )
    config = model.model.config
    fused = optimize_model(
        str(path), "bert", config.num_attention_heads, config.hidden_size, opt_level=0
    )
    fused.save_model_to_file(str(path))


def onnxruntime(task: Task) -> Runner:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = task.threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "1")
    is_bert = isinstance(task.model, FirstOutput) and task.model.model_type == "bert"
    if is_bert and not task.dynamic:
        for axis, size in zip(("batch", "length"), task.example[0].shape, strict=True):
            options.add_free_dimension_override_by_name(axis, size)
    export = export_fused_bert if is_bert else export_onnx
    path = task.file(f".{export.__name__}.onnx")
    if not path.exists():
        unfinished = path.with_suffix(".part.onnx")
        export(task, unfinished)
        unfinished.replace(path)
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    outputs = [session.get_outputs()[0].name]
    return Runner(
        [lambda feed: session.run(outputs, feed)[0]] * task.callers,
        lambda arguments: (dict(zip(names, pytree.tree_leaves(arguments), strict=True)),),
    )


class Flattened(nn.Module):
    """A model that takes the leaves of its nested arguments."""

    def __init__(self, model: nn.Module, structure: pytree.TreeSpec) -> None:
        super().__init__()
        self.model, self.structure = model, structure

    def forward(self, *leaves: torch.Tensor) -> Any:
        return self.model(*pytree.tree_unflatten(leaves, self.structure))


def openvino(task: Task, precision: str = "f32") -> Runner:
    os.environ.update(NO_TELEMETRY)
    import openvino as ov

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": task.threads * task.callers,
        "NUM_STREAMS": task.callers,
    }
    # Its own converter keeps attention whole, which the way through ONNX does not.
    leaves, structure = pytree.tree_flatten(as_tensors(task.example))
    source = ov.convert_model(
        Flattened(task.model, structure).eval(),
        example_input=tuple(leaves),
        input=[ov.PartialShape([-1] * x.ndim if task.dynamic else list(x.shape)) for x in leaves],
    )
    compiled = ov.Core().compile_model(source, "CPU", settings)

    def caller() -> Callable[..., Any]:
        infer = compiled.create_infer_request().infer
        return lambda feed: infer(feed, share_inputs=True, share_outputs=True)[0]

    return Runner(
        [caller() for _ in range(task.callers)],
        lambda arguments: (dict(enumerate(pytree.tree_leaves(arguments))),),
    )


ENGINES: dict[str, Callable[[Task], Runner]] = {
    "fusion": fusion,
    "fusion-tuned": partial(fusion, tune=True),
    "fusion-compile": fusion_compile,
    "eager": eager,
    "inductor": inductor,
    "torchscript": torchscript,
    "onnxruntime": onnxruntime,
    "openvino": openvino,
    "fusion-bf16": partial(fusion, precision="bfloat16"),
    "fusion-f16": partial(fusion, precision="float16"),
    "inductor-bf16": inductor_bf16,
    "openvino-bf16": partial(openvino, precision="bf16"),
}

USE_THE_CACHE = {"fusion-tuned", "inductor", "inductor-bf16", "onnxruntime"}
