"""Two linear layers with nothing between them, as one.

    (x @ A.T + a) @ B.T + b = x @ (B @ A).T + (a @ B.T + b)

It rounds in another order than the model does, so it has a backend of its own, to be asked for.
"""

import math

import numpy as np

from fusion_backend.plugin import (
    Graph,
    Match,
    Node,
    Rooted,
    apply,
    derived,
    recipe,
    register_backend,
    require,
)


def register() -> None:
    """The entry point. It is called once, when a backend is first looked up."""
    register_backend("MERGE_LAYERS", [MergedLayers()])


class MergedLayers(Rooted):
    name = "merged_layers"

    def match(self, root: Node, graph: Graph) -> Match | None:
        if root.op != "linear" or (first := root.input("input")).op != "linear":
            return None
        (x, inner, *inner_bias), (_, outer, *outer_bias) = first.inputs, root.inputs
        weights = (inner, outer, *inner_bias, *outer_bias)
        require(all(w.is_constant for w in weights), "a weight is computed at run time")
        shape = (outer.shape[0], inner.shape[1])
        is_less = math.prod(shape) < math.prod(inner.shape) + math.prod(outer.shape)
        require(is_less, "one layer would be more work than the two")
        weight = derived(_product, outer, inner, shape=shape)
        if inner_bias:
            outer_bias = [derived(_product, outer, *inner_bias, *outer_bias, shape=shape[:1])]
        return Match([x], apply("linear", x, weight, *outer_bias))


@recipe("merged_layers.product")
def _product(left: np.ndarray, right: np.ndarray, addend: np.ndarray | float = 0) -> np.ndarray:
    return left.astype(np.float64) @ right + addend
