"""Small tools that tests of every part share."""

import pytest
import torch
from torch import nn

from fusion_backend import config, onednn

# The one that models will use, or None. A process can load only one.
LIBRARY = onednn.load(config.resolve({}).onednn_library)
needs_onednn = pytest.mark.skipif(LIBRARY is None, reason="oneDNN is not installed")


class Lambda(nn.Module):
    """A model in eval mode that computes `function(*inputs, *parts)`.

    The parts are its modules and its constant tensors, in the order given.
    """

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.part_names = [f"part_{index}" for index in range(len(parts))]
        for name, part in zip(self.part_names, parts, strict=True):
            (self.add_module if isinstance(part, nn.Module) else self.register_buffer)(name, part)
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs, *(getattr(self, name) for name in self.part_names))


@torch.no_grad()
def randomise(model, seed=0):
    """Give `model` weights under which a fault shows, and return it in eval mode.

    As models start, tables are near zero, biases are zero and norms do nothing. Here no two
    weights agree, and each layer keeps its values near 1, where no activation is flat.
    """
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                weight.normal_(std=0.5, generator=generator)
            elif weight.dim() > 1 and weight.numel():
                weight.normal_(std=weight[0].numel() ** -0.5, generator=generator)
            elif name == "weight":
                weight.uniform_(0.5, 1.5, generator=generator)
            else:
                weight.normal_(std=0.3, generator=generator)
        if getattr(module, "running_var", None) is not None:
            module.running_mean.normal_(std=0.3, generator=generator)
            module.running_var.uniform_(0.5, 1.5, generator=generator)
    return model.eval()


def reason_for(fast, op, pattern=None):
    """Why nodes of `op` were declined, by `pattern` or by any: a line for each reason."""
    report = fast.report()
    reasons = [
        entry.reason
        for entry in report.declined
        if op in (entry.node, entry.node.rpartition("_")[0]) and pattern in (None, entry.pattern)
    ]
    assert reasons, f"no {op} was declined\n\n{report}"
    return "\n".join(reasons)
