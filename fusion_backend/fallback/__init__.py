"""Running nodes in torch. This module is the runtime's only way to torch.

Torch is imported when one of these functions is first called, so a native model never needs it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from fusion_backend.graph import Array, Node


def to_tensor(array: Array, dtype: str | None = None) -> Any:
    from fusion_backend.fallback import arrays

    return arrays.to_tensor(array, dtype)


def evaluate(node: Node, inputs: Sequence[Any], sizes: dict[str, int], safe: bool = False) -> Any:
    from fusion_backend.fallback import interpreter

    return interpreter.evaluate(node, inputs, sizes, safe)


def foresee_bytes(node: Node, inputs: Sequence[Any], sizes: dict[str, int]) -> int:
    from fusion_backend.fallback import interpreter

    return interpreter.foresee_bytes(node, inputs, sizes)


def evaluate_constant(node: Node, safe: bool = False) -> Array | list[Array] | None:
    from fusion_backend.fallback import interpreter

    with inference():
        return interpreter.evaluate_constant(node, safe)


@contextlib.contextmanager
def inference() -> Iterator[None]:
    """No gradients and no autocast, whatever the caller has turned on."""
    import torch

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield
