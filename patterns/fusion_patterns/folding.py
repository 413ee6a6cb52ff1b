"""Folding what follows a layer into its weights.

batch_norm(W x + b) = (s W) x + (s (b - mean) + shift),  s = weight / sqrt(variance + eps)
(W x + b) + c       = W x + (b + c),                     for a constant c of each channel
"""

import functools
from typing import Any

import numpy as np

from fusion_backend.plugin import Graph, Node, constant, derived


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


def fold_into_layer(subgraph: Graph, ops: tuple[str, ...]) -> Graph:
    def fold(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        for old, layer in zip(node.inputs, inputs, strict=True):
            if layer.op not in ops or len(subgraph.readers(old)) > 1:
                continue
            if node.op == "batch_norm":
                return _with_batch_norm(layer, node)
            if bias := added_bias(node, old):
                return _with(layer, layer.input("weight"), _bias(layer) + bias.value.ravel())
        return None

    return subgraph.rewrite(fold)


def _bias(layer: Node) -> Any:
    bias = layer.optional_input("bias")
    return bias.value.astype(np.float64) if bias else 0.0


def _with(layer: Node, weight: Node, bias: Any) -> Node:
    return layer.replace(inputs=(layer.input("input"), weight, constant(bias, layer.dtype)))


def _with_batch_norm(layer: Node, norm: Node) -> Node:
    mean, variance, *affine = (x.value.astype(np.float64) for x in norm.inputs[1:])
    with np.errstate(all="ignore"):
        scale = (affine[0] if affine else 1) / np.sqrt(variance + norm.attrs["eps"])
        bias = (_bias(layer) - mean) * scale + (affine[1] if affine[1:] else 0)
    groups = layer.attrs["groups"] if layer.op == "conv_transpose" else None
    weight = layer.input("weight")
    rescale = functools.partial(_scale_outputs, transposed_groups=groups)
    return _with(
        layer, derived(rescale, weight, constant(scale, "float32"), shape=weight.shape), bias
    )


def _scale_outputs(weight: Any, scale: Any, transposed_groups: int | None) -> Any:
    if transposed_groups is None:
        return weight * scale.reshape(-1, *[1] * (weight.ndim - 1))
    # A transposed convolution's weight is [inputs, outputs of one group, ...].
    grouped = weight.reshape(transposed_groups, -1, *weight.shape[1:])
    factors = scale.reshape(transposed_groups, 1, -1, *[1] * (weight.ndim - 2))
    return (grouped * factors).reshape(weight.shape)
