"""This backend, through `optimize` and through `torch.compile`."""

import time
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from bench.engines.task import Runner, Task, as_tensors
from bench.inputs import Arguments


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
            calib_data=[*map(as_tensors, task.calibration)] if precision == "int8" else None,
            cache_dir=task.cache / "tuning",
            **({"shared_inputs": task.shared} if task.shared else {}),
        )

    def with_one_row(arguments: Arguments) -> Arguments:
        leaves, structure = pytree.tree_flatten(as_tensors(arguments))
        given = [x[:1] if spec.shared else x for spec, x in zip(fast.inputs, leaves, strict=True)]
        return tuple(pytree.tree_unflatten(given, structure))

    return Runner(
        [fast] * task.callers,
        with_one_row if task.shared else as_tensors,
        export_end=min(export_ends, default=None),
        torch_ops=len(fast.report().torch_ops),
        warm=fast.warmup,
        reusable=precision != "int8",
    )


def fusion_compile(task: Task) -> Runner:
    torch.compiler.reset()
    compiled = torch.compile(task.model, backend="fusion", dynamic=task.dynamic)
    return Runner([compiled] * task.callers)
