"""OpenVINO, with NNCF for int8."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from bench.engines.task import NO_TELEMETRY, Runner, Task, as_tensors


class Flattened(nn.Module):
    """A model that takes the leaves of its nested arguments."""

    def __init__(self, model: nn.Module, structure: pytree.TreeSpec) -> None:
        super().__init__()
        self.model, self.structure = model, structure

    def forward(self, *leaves: torch.Tensor) -> Any:
        return self.model(*pytree.tree_unflatten(leaves, self.structure))


def quantized(source: Any, task: Task) -> Any:
    import nncf

    attends = any(op.get_type_name() == "ScaledDotProductAttention" for op in source.get_ops())
    return nncf.quantize(
        source,
        nncf.Dataset(task.calibration, pytree.tree_leaves),
        subset_size=len(task.calibration),
        model_type=nncf.ModelType.TRANSFORMER if attends else None,
    )


def openvino(task: Task, precision: str = "f32", int8: bool = False) -> Runner:
    """With `int8`, `precision` is that of the ops that are not quantized."""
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
    compiled = ov.Core().compile_model(quantized(source, task) if int8 else source, "CPU", settings)

    def caller() -> Callable[..., Any]:
        infer = compiled.create_infer_request().infer
        return lambda feed: infer(feed, share_inputs=True, share_outputs=True)[0]

    return Runner(
        [caller() for _ in range(task.callers)],
        lambda arguments: (dict(enumerate(pytree.tree_leaves(arguments))),),
    )
