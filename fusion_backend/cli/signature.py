"""A model's inputs and outputs, as the commands print them."""

from typing import Any

from fusion_backend.calling.shapes import TensorSpec
from fusion_backend.model import FusedModel
from fusion_backend.text import columns


def to_dict(fast: FusedModel) -> dict[str, Any]:
    return {"inputs": [*map(_plain, fast.inputs)], "outputs": [*map(_plain, fast.outputs)]}


def as_text(fast: FusedModel) -> str:
    sides = (("input", fast.inputs), ("output", fast.outputs))
    rows = [(side, x.name, f"{x.dtype}{list(x.shape)}") for side, specs in sides for x in specs]
    return columns(rows, "<<<")


def _plain(spec: TensorSpec) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else str(size) for size in spec.shape]
    return {"name": spec.name, "dtype": spec.dtype, "shape": shape}
