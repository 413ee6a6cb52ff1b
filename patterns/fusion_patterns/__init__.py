"""The built-in patterns, a file for each family. They are a plugin like any other."""

from fusion_backend.plugin import register_backend
from fusion_patterns import (
    attention,
    casts,
    concat,
    elementwise,
    interactions,
    layers,
    lookups,
    masks,
    norms,
    pooling,
    quantized,
)


def register() -> None:
    register_backend("WIDE_AND_DEEP_INPUT_FUSE", [lookups.SliceSplitEmbeddingConcat()])
    register_backend("ONEDNN_AMP", [casts.FoldedCast()])
    register_backend(
        "ONEDNN_QUANTIZE",
        [quantized.QuantizedPooling(), quantized.QuantizedSum(), quantized.FoldedQuantize()],
    )
    # A node fuses once, so a pattern stands before those that would take a part of it.
    register_backend(
        "ONEDNN",
        [
            attention.Attention(),
            masks.AttentionMask(),
            norms.EmbeddingLayerNorm(),
            norms.WrittenOutLayerNorm(),
            norms.RmsNorm(),
            norms.ResidualLayerNorm(),
            norms.L2Normalize(),
            pooling.PaddedEmbeddingBag(),
            pooling.MaskedPooling(),
            pooling.WeightedStack(),
            interactions.DotInteraction(),
            interactions.FactorizationMachine(),
            interactions.CrossLayers(),
            lookups.SliceSplitEmbeddingConcat(),
            layers.Convolution(),
            layers.FullyConnected(),
            layers.BatchedMatmul(),
            layers.BatchNorm(),
            concat.Concat(),
            elementwise.Elementwise(),
        ],
    )
