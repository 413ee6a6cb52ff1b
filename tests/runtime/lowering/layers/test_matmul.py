import pytest
import torch
import torch.nn.functional as F

from tests.helpers import Lambda
from tests.runtime.lowering.layers.support import check, kernels, steps


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kernel", ["own", "onednn"])
@pytest.mark.parametrize(
    ("left", "right"),
    [((5, 6), (7, 6)), ((2, 1, 5, 6), (3, 7, 6)), ((3, 1, 6), (1, 6)), ((5, 0), (7, 0))],
)
def test_broadcasts_transposes_and_tails(prefer, kernel, left, right):
    prefer(kernel)
    model = Lambda(lambda a, b: ((a @ b.mT / 3).relu(), (b * 2) @ a.mT.contiguous() + 1))
    check(model, torch.randn(left), torch.randn(right))


def test_small_products_take_their_scale_and_copy_nothing():
    fast = check(Lambda(lambda x: x @ x.mT * 0.25), torch.randn(4, 27, 16))
    assert steps(fast) == ["matmul + mul"]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("leading", [(), (3,), (2, 3), (2, 2, 3)])
def test_attention_of_any_rank(leading):
    inputs = [torch.randn(*leading, *sizes) for sizes in [(5, 8), (7, 8), (7, 4)]]
    fast = check(Lambda(F.scaled_dot_product_attention), *inputs, torch.rand(5, 7) < 0.7)
    assert "attention" in kernels(fast)


def test_attention_reads_and_writes_heads_by_strides():
    def model(packed):
        query, key, value = packed.unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return heads.transpose(1, 2).flatten(2)

    fast = check(Lambda(model), torch.randn(2, 9, 96), others=[torch.randn(1, 30, 96)])
    assert kernels(fast) == ["attention"]
