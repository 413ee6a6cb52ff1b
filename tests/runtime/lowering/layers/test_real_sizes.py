"""Layers of real sizes on oneDNN, whose blocking changes with size, ISA and threads."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.runtime import context
from tests.helpers import Lambda, randomise

pytestmark = pytest.mark.slow

Up1, Up2, Up3 = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
LAYERS = {
    "stem": (lambda: nn.Conv2d(3, 51, 7, 2, 3), (1, 3, 320, 320)),
    "patches": (lambda: nn.Conv2d(3, 192, 16, 16), (2, 3, 224, 224)),
    "strided 3x3": (lambda: nn.Conv2d(512, 512, 3, 2, 1), (2, 512, 14, 14)),
    "strided 1x1": (lambda: nn.Conv2d(265, 256, 1, (3, 2)), (1, 265, 48, 32)),
    "atrous": (lambda: nn.Conv2d(320, 64, 3, 1, 36, 36), (1, 320, 33, 33)),
    "grouped": (lambda: nn.Conv2d(256, 256, 3, 1, 1, groups=32), (1, 256, 28, 28)),
    "depthwise 31x31": (lambda: nn.Conv2d(113, 113, 31, 1, 15, groups=113), (1, 113, 14, 14)),
    "depthwise 1-D": (lambda: nn.Conv1d(144, 144, 31, 1, 15, groups=144), (2, 144, 300)),
    "depthwise 3-D": (lambda: nn.Conv3d(3, 3, (1, 1, 17), groups=3), (2, 3, 8, 9, 26)),
    "waveform": (lambda: nn.Conv1d(1, 258, 400, 160), (2, 1, 16000)),
    "padding beyond the window": (
        lambda: nn.Conv2d(48, 134, (2, 1), (2, 13), (1, 14)),
        (2, 48, 23, 12),
    ),
    "video": (lambda: nn.Conv3d(64, 96, 3, (1, 2, 2), 1), (1, 64, 6, 28, 28)),
    "FCN, stride 32": (lambda: Up2(21, 21, 64, 32), (1, 21, 7, 9)),
    "DCGAN": (lambda: Up2(1024, 512, 4, 2, 1), (4, 1024, 4, 4)),
    "U-Net": (lambda: Up2(128, 64, 2, 2), (1, 128, 64, 64)),
    "vocoder": (lambda: Up1(512, 256, 16, 8, 4), (1, 512, 200)),
    "inverse STFT": (lambda: Up1(1026, 1, 1024, 256), (1, 1026, 40)),
    "3-D decoder": (lambda: Up3(256, 64, 3, 2, 1, 1), (1, 256, 6, 8, 8)),
    "wide linear": (lambda: nn.Linear(1024, 2046), (300, 1024)),
    "deep linear": (lambda: nn.Linear(25088, 65), (70, 25088)),
    "one row": (lambda: nn.Linear(3808, 246), (1, 3808)),
    "deep matmul": (lambda: Lambda(lambda x: x @ x.mT / 20480), (2, 64, 20480)),
    "broadcast matmul": (lambda: Lambda(lambda x: x[:, :1] @ x[:1].mT / 300), (2, 3, 257, 300)),
}


def with_post_ops(x, addend, layer):
    return ((layer(x) + addend.flip(0)).sigmoid() * addend - 0.25).relu()


@pytest.mark.parametrize("kind", LAYERS)
def test_layer(monkeypatch, prefer, kind):
    prefer("inner_product" if "linear" in kind or "row" in kind else "onednn")
    monkeypatch.setattr(context, "thread_count", lambda wanted: wanted)  # more than there are cores
    make, shape = LAYERS[kind]
    layer, x = randomise(make()).requires_grad_(False), torch.randn(shape)
    inputs, model = (x, torch.randn_like(layer(x))), Lambda(with_post_ops, layer)
    expected = copy.deepcopy(model).double()(*(value.double() for value in inputs)).float()
    symbol = fb.capture(model, inputs, dynamic_shapes={}).get_backend_symbol()
    for threads in (1, 2, 7):
        fast = symbol.bind(threads=threads)
        torch.testing.assert_close(fast(*inputs), expected, rtol=0, atol=1e-4)
        assert not fast.report().torch_ops
    low = fb.optimize(model, inputs, dynamic_shapes={}, precision="bfloat16", threads=2)
    assert (low(*inputs) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("isa", ["SSE41", "AVX", "AVX2"])
def test_on_a_lesser_instruction_set(library, isa):
    if library.isa == isa.lower() or not library.isa.startswith(("sse", "avx")):
        pytest.skip("that is this CPU's own, or none of its kind")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "slow", f"{__file__}::test_layer"]
    variables = os.environ | {"ONEDNN_MAX_CPU_ISA": isa}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
