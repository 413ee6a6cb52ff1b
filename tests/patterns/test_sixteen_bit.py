"""A rewrite that reads constants must read those of 16 bits as numbers too."""

import pytest
import torch
from torch import nn

from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, randomise
from tests.patterns.test_interactions import Cross, last
from tests.patterns.tools import FC


def attend(x, scale, fill):
    return (x @ x.mT / scale + x).where(x > -1, fill).mul(0.5).softmax(-1) @ x


def rms_norm(x, eps, weight):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


MODELS = {
    FC: lambda: nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ReLU()),
    "sg_onednn_attention": lambda: Lambda(attend, torch.tensor([3.0]), torch.tensor(-1.0)),
    "sg_rms_norm": lambda: Lambda(rms_norm, torch.tensor(0.5), torch.randn(6)),
    "sg_cross_layers": lambda: Lambda(last, Cross(2)),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("op", MODELS)
def test_pattern(op, dtype):
    model, x = randomise(MODELS[op]()).to(dtype), torch.randn(6, 6).to(dtype)
    check_fusion(model, x, expect={op: 1}, tolerance=4 * torch.finfo(dtype).eps)
