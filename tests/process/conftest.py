import pytest
import torch
from torch import nn

import fusion_backend as fb
from tests.helpers import randomise
from tests.process.isolation import Case


@pytest.fixture(scope="session")
def case():
    """Steps of oneDNN's and of our own, on one thread and on all."""
    model = nn.Sequential(
        nn.Conv2d(8, 32, 5, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(512, 640),
        nn.GELU(),
        nn.Linear(640, 10),
        nn.LayerNorm(10),
    )
    model = randomise(model).requires_grad_(False)
    inputs = [torch.randn(batch, 8, 19, 19) for batch in (64, 1, 7, 130)]
    symbol = fb.capture(model, inputs[0], dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    answers = [model(x).numpy() for x in inputs]
    return Case(symbol.get_backend_symbol(), [x.numpy() for x in inputs], answers)


class Counter(nn.Module):
    """Its two buffers are always equal."""

    def __init__(self):
        super().__init__()
        self.register_buffer("first", torch.zeros(50_000))
        self.register_buffer("second", torch.zeros(50_000))

    def forward(self, x):
        return self.first.add_(1) - self.second.add_(1) + x, self.first[0].clone()


@pytest.fixture(scope="session")
def counter():
    return fb.capture(Counter().eval(), torch.zeros(1)).get_backend_symbol()
