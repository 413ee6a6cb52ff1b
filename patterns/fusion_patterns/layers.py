"""Layers that take post-ops."""

from fusion_backend.plugin import Graph, Node, PostOpChain, require, require_private
from fusion_patterns.activations import name_activations
from fusion_patterns.folding import added_bias, channel_axis, fold_into_layer


class _Layer(PostOpChain):
    def rewrite(self, subgraph: Graph) -> Graph:
        return name_activations(subgraph)


class _WeightedLayer(_Layer):
    def check(self, anchor: Node) -> None:
        for name in ("weight", "bias"):
            value = anchor.optional_input(name)
            require(value is None or value.is_constant, f"the {name} is computed at run time")

    def takes_consumer(self, anchor: Node, consumer: Node, graph: Graph) -> bool:
        if consumer.op != "batch_norm":
            return False
        source = consumer.input("input")
        require(
            source is anchor or added_bias(source, anchor),
            f"it follows {source.name}, not the layer",
        )
        require(
            channel_axis(anchor) == 1, "it scales axis 1, and the layer's features are the last"
        )
        require(all(x.is_constant for x in consumer.inputs[1:]), "its statistics are not constant")
        for value in (anchor, source):
            require_private(graph, value)
        return True

    def rewrite(self, subgraph: Graph) -> Graph:
        return super().rewrite(fold_into_layer(subgraph, self.anchors))


class FullyConnected(_WeightedLayer):
    """linear -> [batch norm] -> post-ops, as one oneDNN primitive."""

    name = "fully_connected"
    op = "sg_onednn_fully_connected"
    anchors = ("linear",)


class Convolution(_WeightedLayer):
    """[zero padding] -> convolution -> [batch norm] -> post-ops, as one oneDNN primitive."""

    name = "conv"
    op = "sg_onednn_conv"
    anchors = ("conv", "conv_transpose")

    def takes_producer(self, anchor: Node, producer: Node, graph: Graph) -> bool:
        if (anchor.op, producer.op) != ("conv", "pad"):
            return False
        before, after = producer.attrs["before"], producer.attrs["after"]
        require(producer.attrs["value"] == 0, "it pads with something other than 0")
        require(before[:2] == after[:2] == (0, 0), "it pads the batch or the channels")
        is_fixed = all(isinstance(amount, int) and amount >= 0 for amount in before + after)
        require(is_fixed, "it crops, or its amount depends on a free size")
        require_private(graph, producer)
        return True

    def rewrite(self, subgraph: Graph) -> Graph:
        def merge_padding(node: Node, inputs: tuple[Node, ...]) -> Node | None:
            if node.op != "conv" or (pad := inputs[0]).op != "pad":
                return None
            attrs = dict(node.attrs)
            for side in ("before", "after"):
                attrs[side] = tuple(map(sum, zip(attrs[side], pad.attrs[side][2:], strict=True)))
            return node.replace(inputs=(pad.input("input"), *inputs[1:]), attrs=attrs)

        return super().rewrite(subgraph.rewrite(merge_padding))


class BatchedMatmul(_Layer):
    """A product of two computed tensors, with its scale and other post-ops."""

    name = "batched_matmul"
    anchors = ("matmul",)


class BatchNorm(_Layer):
    """A batch norm that follows no layer, and its activation, in one pass."""

    name = "batch_norm"
    anchors = ("batch_norm",)
