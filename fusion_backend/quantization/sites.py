"""The layers that can compute in int8, and why the others cannot."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fusion_backend._util.decline import Decline, require
from fusion_backend.graph import Node, Size, int8
from fusion_backend.graph.graph import parts_of

_WEIGHTED = ("linear", "conv", "conv_transpose")
_FEWEST_DEPTHWISE_CHANNELS = 64  # the int8 kernel takes as long for fewer
# Each output is multiplied by the inputs of all the groups that share its panel of 64.
_MOST_SMALL_GROUPS, _FEWEST_GROUP_OUTPUTS = 16, 4


@dataclass(frozen=True, eq=False)
class Site:
    """A node of the graph that is a layer, or a fused node around one."""

    node: Node
    layer: Node  # in its body
    source: Node  # the value of the graph that the layer reads
    addends: frozenset[Node] = frozenset()  # those that the rest of the body only adds
    rereads_source: bool = False  # whether the rest of the body reads the source too

    @property
    def axis(self) -> int:
        """The channel axis of the source."""
        return 1 if self.layer.op == "conv" else len(self.source.shape) - 1

    @property
    def channels(self) -> Size:
        """The source's, as the weight has them: its own may be a formula of free sizes."""
        return self.weight.shape[1] * int(self.layer.attrs.get("groups", 1))

    @property
    def weight(self) -> Node:
        return self.layer.input("weight")


def layers_of(node: Node) -> list[Node]:
    return [part for part in parts_of(node) if part.op in _WEIGHTED]


def site_of(node: Node, *, is_dynamic: bool) -> Site:
    """Describe a node that has a layer, or decline it if it cannot be quantized."""
    fusion = node._fusion
    require(not (fusion and fusion.kernel), "it runs in a Python kernel")
    layer, *others = layers_of(node)
    require(layer.dtype == "float32", f"it is {layer.dtype}, not float32")
    require(layer.op != "conv_transpose", "a transposed convolution has no int8 kernel")
    source, *weights = layer.inputs
    require(all(x.is_constant for x in weights), "its weights are computed at run time")
    if reason := int8.why_no_kernel(layer):
        raise Decline(reason)
    is_narrow = int8.is_depthwise(layer) and layer.attrs["groups"] < _FEWEST_DEPTHWISE_CHANNELS
    require(not is_narrow, "a depthwise convolution of so few channels is faster in float32")
    if int8.is_grouped(layer) and (groups := layer.attrs["groups"]) > _MOST_SMALL_GROUPS:
        are_small = len(weights[0].value) // groups < _FEWEST_GROUP_OUTPUTS
        require(not are_small, "a convolution of so many small groups is faster in float32")
    require(layer.op == "linear" or not is_dynamic, "a convolution needs calibrated scales")
    require(not source.is_constant, "its input is a constant")
    require(all(np.isfinite(x.value).all() for x in weights), "its weights hold NaN or inf")
    if fusion is None:
        return Site(node, layer, source)

    body = fusion.body
    is_first = not others and parts_of(node) == body.nodes and source in body.inputs
    require(is_first, f"its layers are part of {fusion.pattern}")
    outer = dict(zip(body.inputs, node.inputs, strict=True))
    later = {x: [part for part in body.readers(x) if part is not layer] for x in body.inputs}
    addends = frozenset(outer[x] for x in body.inputs if _is_only_added(x, later[x]))
    return Site(node, layer, outer[source], addends, bool(later[source]))


def _is_only_added(value: Node, readers: Collection[Node]) -> bool:
    is_added = all(x.op == "add" and x.shape == value.shape for x in readers)
    return bool(readers) and is_added and value.dtype == "float32"
