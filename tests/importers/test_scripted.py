"""Models with parts in TorchScript."""

import io

import pytest
import torch
from torch import nn

import fusion_backend as fb
from tests.eager import optimized
from tests.helpers import randomise

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU())
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.layers(x).view(x.size(0), -1))


def reloaded(module):
    torch.jit.save(torch.jit.script(module), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("wrap", [lambda part: nn.Sequential(part, nn.Tanh()), lambda part: part])
def test_scripted_module_keeps_the_batch_free_and_fuses(wrap):
    model = wrap(torch.jit.script(randomise(Block())))
    fast = optimized(model, *(torch.randn(n, 4, 2) for n in (3, 1, 6)))
    assert not fast.report().torch_ops
    assert fast.symbol.op_counts()["sg_onednn_conv"] == 1


@pytest.mark.parametrize(
    "convert",
    [
        reloaded,
        lambda module: torch.jit.trace(module, torch.randn(2, 4, 2)),
        lambda module: torch.jit.freeze(torch.jit.script(module)),
    ],
    ids=["loaded", "traced", "frozen"],
)
def test_module_without_its_python_source(convert):
    model = nn.Sequential(convert(randomise(Block())))
    assert not optimized(model, torch.randn(3, 4, 2), torch.randn(3, 4, 2)).report().torch_ops


def test_scripted_function():
    @torch.jit.script
    def halves(x):
        return x.view(x.size(0), 2, -1).tanh()

    optimized(lambda x: halves(x) + 1, torch.randn(3, 4), torch.randn(5, 8))


def test_scripted_part_in_training_mode_is_refused_and_unchanged():
    norm = torch.jit.script(nn.BatchNorm1d(4))
    with pytest.raises(fb.CaptureError, match=r"model.eval\(\)"):
        fb.capture(nn.Sequential(norm), torch.randn(3, 4))
    assert not norm.running_mean.any()
