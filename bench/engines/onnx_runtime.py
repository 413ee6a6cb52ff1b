"""ONNX Runtime, in float32 and with each of its two kinds of quantization."""

import copy
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from bench.engines.task import Runner, Task, as_tensors
from bench.models import FirstOutput


def export_onnx(task: Task, path: Path) -> None:
    example = as_tensors(task.example)
    free = pytree.tree_map(lambda x: [torch.export.Dim.AUTO] * x.ndim, example)
    program = torch.export.export(
        task.model, example, dynamic_shapes=free if task.dynamic else None
    )
    torch.onnx.export(program, f=path, external_data=False)


def export_recurrent(task: Task, path: Path) -> None:
    """The TorchScript exporter keeps a recurrent layer whole, for ONNX Runtime's own kernel."""
    no_keywords: dict[str, Any] = {}  # or it would take a last argument that is a dict for those
    torch.onnx.export(task.model, (*as_tensors(task.example), no_keywords), str(path), dynamo=False)


def export_fused_bert(task: Task, path: Path) -> None:
    """ONNX Runtime's transformer optimizer finds attention only in this one kind of export."""
    from onnxruntime.transformers.optimizer import optimize_model

    model: Any = copy.deepcopy(task.model)
    model.model.set_attn_implementation("eager")
    names = ["input_ids", "attention_mask", "token_type_ids"][: len(task.example)]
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


def quantize_static(task: Task, source: Path, path: Path) -> None:
    """Scales from calibration, which its documentation advises for convolutional networks."""
    import onnx
    from onnxruntime import quantization

    names = [argument.name for argument in onnx.load(source).graph.input]
    feeds = (dict(zip(names, pytree.tree_leaves(batch), strict=True)) for batch in task.calibration)
    convolves = any(isinstance(module, nn.Conv2d) for module in task.model.modules())
    quantization.quantize_static(
        source,
        path,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        # Left to itself it would round ids that arrive as floats, and attention masks.
        op_types_to_quantize=None if convolves else ["Gemm", "MatMul", "Relu"],
        extra_options={"MatMulConstBOnly": True, "DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def quantize_dynamic(task: Task, source: Path, path: Path) -> None:
    """Scales found at run time, which its documentation advises for transformers."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source)
    del model.graph.value_info[:]  # It transposes weights, and then trips over their old shapes.
    quantization.quantize_dynamic(
        model,
        path,
        per_channel=True,
        op_types_to_quantize=["Attention", "Conv", "MatMul"],
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def written_once(path: Path, write: Callable[[Path], None]) -> Path:
    """Several engines may want one file at the same time, so each writes under its own name."""
    if not path.exists():
        unfinished = path.with_suffix(f".{os.getpid()}.onnx")
        write(unfinished)
        unfinished.replace(path)
    return path


def is_bert(task: Task) -> bool:
    return isinstance(task.model, FirstOutput) and task.model.model_type == "bert"


def exported(task: Task) -> Path:
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in task.model.modules())
    export = (
        export_fused_bert if is_bert(task) else export_recurrent if is_recurrent else export_onnx
    )
    return written_once(task.file(f".{export.__name__}.onnx"), partial(export, task))


def onnxruntime(task: Task, quantize: Callable[[Task, Path, Path], None] | None = None) -> Runner:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = task.threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "1")
    if is_bert(task) and not task.dynamic:
        for axis, size in zip(("batch", "length"), task.example[0].shape, strict=True):
            options.add_free_dimension_override_by_name(axis, size)
    path = exported(task)
    if quantize:
        path = written_once(task.file(f".{quantize.__name__}.onnx"), partial(quantize, task, path))
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    outputs = [session.get_outputs()[0].name]
    return Runner(
        [lambda feed: session.run(outputs, feed)[0]] * task.callers,
        lambda arguments: (dict(zip(names, pytree.tree_leaves(arguments), strict=True)),),
    )
