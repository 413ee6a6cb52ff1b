"""What the tests of whole models share."""

import torch

from fusion_backend.testing import check_fusion
from tests.helpers import randomise

FC, CONV, ATTENTION = "sg_onednn_fully_connected", "sg_onednn_conv", "sg_onednn_attention"
LOOKUPS, RESIDUAL = "sg_slice_split_embedding_concat", "sg_residual_layer_norm"
EMBEDDING = "sg_embedding_layer_norm"

SIZES = [(1, 9), (3, 14), (17, 5), (2, 1)]  # of batch and length; the first is the example's
TOLERANCE = 1e-4


def check_model(model, inputs, expect, sizes=SIZES, **arguments):
    """`check_fusion` with random weights. `inputs(*size)` is a tuple, or a dict of keywords."""
    torch.manual_seed(0)
    example, *others = (inputs(*size) for size in sizes)
    call = (None, example) if isinstance(example, dict) else (example, None)
    return check_fusion(
        randomise(model),
        *call,
        expect=expect,
        other_inputs=others,
        tolerance=TOLERANCE,
        **arguments,
    )


def text(batch, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return {"input_ids": torch.randint(5, 99, (batch, length)), "attention_mask": mask.long()}


def text_in_two_segments(batch, length):
    return text(batch, length) | {"token_type_ids": torch.randint(2, (batch, length))}


def images(side=None):
    """Of one size, or else of sizes that follow the length."""

    def inputs(batch, length):
        size = (side, side) if side else (64 + 3 * length, 70 + length)
        return {"pixel_values": torch.randn(min(batch, 4), 3, *size)}

    return inputs
