"""Patterns from outside, on the public API alone."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.plugin import FusedOp, Graph, apply
from fusion_backend.testing import check_fusion
from tests.helpers import Lambda


class ExpThenSin(fb.SubgraphSelector):
    def select(self, node):
        return node.op == "exp"

    def select_output(self, node, consumer):
        return node.op == "exp" and consumer.op == "sin"


def sin_exp(x):
    return np.sin(np.exp(x))


class SinExp(fb.SubgraphProperty):
    name = "sin_exp"

    def create_selector(self):
        return ExpThenSin()

    def create_node(self, subgraph):
        return FusedOp("sg_sin_exp", kernel=sin_exp)


def test_a_pattern_with_a_python_kernel_fuses_and_runs():
    fb.register_property("ONEDNN", SinExp())
    model = Lambda(lambda x, fc: fc(x).exp().sin().relu(), nn.Linear(8, 4))
    x = torch.randn(3, 8)
    fast = check_fusion(model, x, expect={"sg_sin_exp": 1}, other_inputs=[torch.randn(5, 8)])
    assert ("sg_sin_exp_0", "python") in [(k.node, k.kernel) for k in fast.report().kernels]
    np.testing.assert_allclose(fast(x.numpy()), model(x).detach(), atol=1e-5)
    torch.testing.assert_close(pickle.loads(pickle.dumps(fast))(x), fast(x))


def with_node(create_node):
    pattern = SinExp()
    pattern.create_node = create_node
    fb.register_backend("MINE", [pattern])
    return "mine"


def test_a_kernel_may_have_several_results_and_what_it_returns_is_copied():
    kept = []

    def kernel(x):
        kept[:] = np.exp(x), sin_exp(x)
        return tuple(kept)

    backend = with_node(lambda subgraph: FusedOp("sg_both", kernel=kernel))
    fast = check_fusion(
        lambda x: ((y := x.exp()).sin(), y), torch.randn(4), expect={"sg_both": 1}, backend=backend
    )
    assert not np.shares_memory(fast(np.ones(4, np.float32))[1], kept[0])


def test_a_kernel_sees_bfloat16_as_numbers():
    backend = with_node(lambda subgraph: FusedOp("sg_twice", kernel=lambda x: x + x))
    x = torch.tensor([1.5, -2], dtype=torch.bfloat16)
    fast = fb.optimize(lambda x: -x.neg().exp().sin(), x, backend=backend)
    assert fast(x).tolist() == [3, -4]
    assert fast(np.array([1.5, -2], ml_dtypes.bfloat16)).tolist() == [3, -4]


@pytest.mark.parametrize(
    ("kernel", "error", "message"),
    [
        (lambda x: x[:1], fb.FusionError, r"gave float32\[1\] for sin_0, which is float32\[4\]"),
        (lambda x: x.astype(np.float64), fb.FusionError, "gave float64"),
        (lambda x: (x, x), fb.FusionError, "gave 2 results, not 1"),
        (lambda x: np.exp(x, out=x), ValueError, "read-only"),
    ],
)
def test_a_kernel_that_breaks_its_contract_is_named(kernel, error, message):
    backend = with_node(lambda subgraph: FusedOp("sg_bad", kernel=kernel))
    with pytest.raises(error, match=message):
        fb.optimize(lambda x: x.exp().sin(), torch.randn(4), backend=backend)(torch.randn(4))


def test_safe_accumulation_sets_aside_a_kernel_that_holds_a_reduction():
    class Sums(fb.SubgraphSelector):
        def select(self, node):
            return node.op == "sum"

    pattern = SinExp()
    pattern.create_selector = Sums
    pattern.create_node = lambda subgraph: FusedOp("sg_sum", kernel=lambda x: x.cumsum()[-1])
    fb.register_backend("MINE", [pattern])
    x = torch.tensor([1e8, 1, -1e8])
    fused = fb.capture(lambda x: x.sum(), x).get_backend_symbol("MINE")
    assert [fused.bind(safe_accumulation=safe)(x).item() for safe in (False, True)] == [0, 1]


def test_by_default_a_node_runs_its_subgraph_natively_and_in_one_pass():
    backend = with_node(lambda subgraph: fb.SubgraphProperty.create_node(SinExp(), subgraph))
    fast = check_fusion(
        lambda x: x.exp().sin(), torch.randn(4), expect={"sg_sin_exp": 1}, backend=backend
    )
    assert [kernel.detail for kernel in fast.report().kernels] == ["exp sin"]


def test_a_body_runs_in_place_of_the_subgraph():
    def create_node(subgraph):
        return FusedOp("sg_neg", body=Graph(subgraph.inputs, [apply("neg", *subgraph.inputs)]))

    fast = fb.optimize(lambda x: x.exp().sin(), torch.randn(4), backend=with_node(create_node))
    assert fast(torch.ones(4)).tolist() == [-1] * 4


@pytest.mark.parametrize("op", ["relu", "input"])
def test_the_name_of_a_plain_op_is_refused(op):
    backend = with_node(lambda subgraph: FusedOp(op))
    with pytest.raises(fb.FusionError, match=f"create_node of 'sin_exp' named its op '{op}'"):
        fb.optimize(lambda x: x.exp().sin(), torch.randn(4), backend=backend)


def test_a_body_of_another_type_is_refused():
    def create_node(subgraph):
        result = apply("cast", *subgraph.inputs, dtype="int64")
        return FusedOp("sg_bad", body=Graph(subgraph.inputs, [result]))

    with pytest.raises(fb.FusionError, match="create_node of 'sin_exp' gave a body"):
        fb.optimize(lambda x: x.exp().sin(), torch.randn(4), backend=with_node(create_node))
