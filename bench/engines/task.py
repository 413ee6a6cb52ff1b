"""What every engine is given, and what it gives back."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from bench.inputs import Arguments

NO_TELEMETRY = {
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "CI": "true",  # The only switch in the environment that older OpenVINO releases read.
    "NNCF_CI": "1",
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
    calibration: Sequence[Arguments] = ()
    shared: Sequence[str] = ()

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
    warm: Callable[..., Any] | None = None
    """Prepares for all sizes up to those of its arguments. By default, they are just run."""
    reusable: bool = False
    """Serves the same model at any other shape, so that later rows need no new one."""
