"""PyTorch's own ways to run a model."""

from typing import Any

import torch

from bench.engines.task import Runner, Task, as_tensors
from bench.inputs import Arguments


def eager(task: Task) -> Runner:
    return Runner([task.model] * task.callers)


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
