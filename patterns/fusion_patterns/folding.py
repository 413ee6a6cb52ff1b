"""Folding what follows a layer into its weights.

batch_norm(W x + b) = (s W) x + (s (b - mean) + shift),  s = weight / sqrt(variance + eps)
(W x + b) + c       = W x + (b + c),                     for a constant c of each channel
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from fusion_backend.plugin import (
    Graph,
    Node,
    constant,
    derived,
    recipe,
)


def channel_axis(layer: Node) -> int:
    return len(layer.shape) - 1 if layer.op == "linear" else 1


def added_bias(node: Node, layer: Node) -> Node | None:
    """The constant of each channel that `node` adds to `layer`, if that is what it does."""
    if node.op != "add" or layer not in node.inputs or node.shape != layer.shape:
        return None
    other = node.inputs[node.inputs[0] is layer]
    padded = (1,) * (len(layer.shape) - len(other.shape)) + other.shape
    axis = channel_axis(layer)
    wanted = tuple(size if index == axis else 1 for index, size in enumerate(layer.shape))
    return other if other.is_constant and other.shape and padded == wanted else None


def fold_into_layer(subgraph: Graph, ops: Collection[str]) -> Graph:
    def fold(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        for old, layer in zip(node.inputs, inputs, strict=True):
            if layer.op not in ops or len(subgraph.readers(old)) > 1:
                continue
            if node.op == "batch_norm":
                return _with_batch_norm(layer, node)
            if bias := added_bias(node, old):
                return _with(layer, layer.input("weight"), _summed, bias)
        return None

    return subgraph.rewrite(fold)


def _with(layer: Node, weight: Node, new_bias: Callable[..., Any], *sources: Node) -> Node:
    """`layer` with another weight, and with the bias `new_bias(its bias, *sources)`."""
    bias, shape = layer.optional_input("bias"), (layer.shape[channel_axis(layer)],)
    bias = derived(new_bias, bias or constant(0.0), *sources, shape=shape, dtype=layer.dtype)
    return layer.replace(inputs=(layer.input("input"), weight, bias))


@recipe("summed_bias")
def _summed(bias: Any, other: Any) -> Any:
    return bias.astype(np.float64) + other.ravel()


def _with_batch_norm(layer: Node, norm: Node) -> Node:
    eps, weight, (_, mean, *others) = norm.attrs["eps"], layer.input("weight"), norm.inputs
    scale = derived(functools.partial(_scale, eps), *others[:2], shape=mean.shape, dtype="float64")
    groups = layer.attrs["groups"] if layer.op == "conv_transpose" else None
    rescale = functools.partial(_scale_outputs, transposed_groups=groups)
    weight = derived(rescale, weight, scale, shape=weight.shape)
    return _with(layer, weight, _shifted, mean, scale, *others[2:])


@recipe("batch_norm_scale")
def _scale(eps: float, variance: Any, weight: Any = 1) -> Any:
    return np.asarray(weight, np.float64) / np.sqrt(variance.astype(np.float64) + eps)


@recipe("batch_norm_bias")
def _shifted(bias: Any, mean: Any, scale: Any, shift: Any = 0) -> Any:
    return (bias.astype(np.float64) - mean.astype(np.float64)) * scale + np.asarray(
        shift, "float64"
    )


@recipe("scale_outputs")
def _scale_outputs(weight: Any, scale: Any, transposed_groups: int | None) -> Any:
    scale = scale.astype(np.float32)
    if transposed_groups is None:
        return weight * scale.reshape(-1, *[1] * (weight.ndim - 1))
    # A transposed convolution's weight is [inputs, outputs of one group, ...].
    grouped = weight.reshape(transposed_groups, -1, *weight.shape[1:])
    factors = scale.reshape(transposed_groups, 1, -1, *[1] * (weight.ndim - 2))
    return (grouped * factors).reshape(weight.shape)
