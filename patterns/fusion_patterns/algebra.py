"""Recognising the arithmetic that several patterns look for, however it is spelt."""

import math

from fusion_backend.plugin import Node, either_order

FLOATS = ("float32", "bfloat16", "float16")


def is_near(value: float | None, wanted: float) -> bool:
    """Models spell constants such as 1/sqrt(2) to varying lengths."""
    return value is not None and math.isclose(value, wanted, rel_tol=1e-6)


def with_scalar(node: Node, op: str) -> tuple[Node, float] | None:
    """(x, c) if `node` is x `op` c for a number c. A product may also be spelt as a quotient."""
    is_quotient = (op, node.op) == ("mul", "div")
    for x, c in [(node.inputs[0], node.inputs[1])] if is_quotient else either_order(node, op):
        if c.is_constant and all(size == 1 for size in c.shape) and x.shape == node.shape:
            number = float(c.value.item())
            if math.isfinite(number) and (number or not is_quotient):
                return x, 1 / number if is_quotient else number
    return None


def squared(node: Node) -> Node | None:
    """x, if `node` is x**2."""
    return node.inputs[0] if node.op in ("square", "mul") and len(set(node.inputs)) == 1 else None


def without_expand(node: Node) -> Node:
    return node.input("input") if node.op == "expand" else node
