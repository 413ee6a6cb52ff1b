"""A model's inputs and outputs, as the commands print them."""

from typing import Any

from fusion_backend._util.text import columns
from fusion_backend.calling.shapes import TensorSpec
from fusion_backend.model import FusedModel


def to_dict(fast: FusedModel) -> dict[str, Any]:
    return {"inputs": [*map(_plain, fast.inputs)], "outputs": [*map(_plain, fast.outputs)]}


def as_text(fast: FusedModel) -> str:
    sides = (("input", fast.inputs), ("output", fast.outputs))
    rows = [
        (side, x.name, f"{x.dtype}{list(x.shape)}", _bounds(x))
        for side, specs in sides
        for x in specs
    ]
    if not (text := fast._interface.text):
        return columns(rows, "<<<<")
    lines = [columns(rows, "<<<<"), f"\nTask: {text.task}, up to {text.max_tokens} tokens"]
    if prompts := [name for name, prompt in text.prompts.items() if prompt]:
        lines.append(f"Prompts: {', '.join(prompts)}")
    if len(text.labels) > 1:
        lines.append(f"Labels: {', '.join(text.labels)}")
    return "\n".join(lines)


def _bounds(spec: TensorSpec) -> str:
    """Of the dimensions that cannot have every size from 1 up."""
    bounded = {n: x for n, x in spec.ranges.items() if x.lowest > 1 or x.highest or x.conditions}
    facts = [f"{name} is {allowed}" for name, allowed in bounded.items()]
    return "; ".join(["shared: one row may stand for all"] * spec.shared + facts)


def _plain(spec: TensorSpec) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else str(size) for size in spec.shape]
    shared = {"shared": True} if spec.shared else {}
    return {"name": spec.name, "dtype": spec.dtype, "shape": shape, **shared}
