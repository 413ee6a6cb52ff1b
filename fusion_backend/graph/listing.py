"""A graph as text, with a line for each node."""

from collections.abc import Sequence

from fusion_backend.graph.node import Node
from fusion_backend.ops import dtypes


def listing(inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]) -> str:
    lines = [f"input {node.name}: {_type(node)}" for node in inputs]
    for node in nodes:
        arguments = [*map(_mention, node.inputs), *(f"{k}={v}" for k, v in node.attrs.items())]
        line = f"{node.name}: {_type(node)} = {node.op}({', '.join(arguments)})"
        lines.append(f"{line}  # {node.module_path}" if node.module_path else line)
    return "\n".join([*lines, f"return {', '.join(map(_mention, outputs))}"])


def _type(node: Node) -> str:
    is_tensor = node.dtype not in (dtypes.TUPLE, dtypes.SCALAR)
    return f"{node.dtype}{list(node.shape)}" if is_tensor else node.dtype


def _mention(node: Node) -> str:
    if node.name or not node.is_constant:
        return node.name
    return str(node.value) if node.shape == () else _type(node)
