"""`check_fusion` must fail where a pattern is wrong."""

import dataclasses
import math
from unittest import mock

import numpy as np
import pytest
import torch

import fusion_backend as fb
from fusion_backend.plugin import FusedOp
from fusion_backend.report import Kernel
from fusion_backend.testing import check_fusion

X = torch.tensor([[-1.0, 2.0], [3.0, -4.0]])


class _Relus(fb.SubgraphSelector):
    def select(self, node):
        return node.op == "relu"


class _ReluBy(fb.SubgraphProperty):
    name = "relu_by_kernel"

    def __init__(self, kernel):
        self.kernel = kernel

    def create_selector(self):
        return _Relus()

    def create_node(self, subgraph):
        return FusedOp("sg_relu", kernel=self.kernel)


def check_kernel(kernel, model=lambda x: x.relu(), **arguments):
    fb.register_backend("UNDER_TEST", [_ReluBy(kernel)])
    return check_fusion(model, X, expect={"sg_relu": 1}, backend="UNDER_TEST", **arguments)


def relu(x):
    return np.maximum(x, 0)


def test_right_kernel_passes():
    check_kernel(relu, other_inputs=[torch.tensor([[math.nan, math.inf, -math.inf]])])


def test_wrong_answer_fails():
    with pytest.raises(AssertionError, match="differs from eager's"):
        check_kernel(lambda x: relu(x) * np.float32(1.001))


def test_tolerance_is_of_the_largest_value():
    check_kernel(lambda x: relu(x) + np.float32(0.02), tolerance=1e-2)
    with pytest.raises(AssertionError, match="differs from eager's"):
        check_kernel(lambda x: relu(x) + np.float32(0.04), tolerance=1e-2)


def test_nan_that_becomes_a_number_fails():
    with pytest.raises(AssertionError, match="differs from eager's"):
        check_kernel(lambda x: np.fmax(x, 0), other_inputs=[X * math.nan])


def test_infinity_does_not_widen_the_tolerance():
    with pytest.raises(AssertionError, match="differs from eager's"):
        check_kernel(lambda x: relu(x) + np.isinf(x).any(), other_inputs=[X / torch.eye(2)])


def test_fault_deep_in_the_result_is_named():
    with pytest.raises(AssertionError, match=r"result\.deep\.1 differs"):
        check_kernel(np.abs, lambda x: {"same": x + 1, "deep": (x * 2, x.relu())})


def test_wrong_change_to_an_input_fails():
    with pytest.raises(AssertionError, match=r"inputs\.0\.0 differs"):
        check_kernel(np.abs, lambda x: x.copy_(x.relu()).sum() * 0)


def test_wrong_number_fails():
    in_torch = ["aten.item.default", "torch.as_tensor"]
    with pytest.raises(AssertionError, match="where eager's is 2"):
        check_kernel(np.abs, lambda x: x.relu().count_nonzero().item(), torch_ops=in_torch)


@pytest.mark.parametrize("expect", [{"relu": 2}, {"relu": 0}, {"sg_relu": 1}], ids=str)
def test_wrong_count_fails(expect):
    with pytest.raises(AssertionError, match=r"expected .* found"):
        check_fusion(lambda x: x.relu(), X, expect=expect)


def test_silent_fallback_to_torch_fails():
    with pytest.raises(AssertionError, match=r"aten\.lgamma"):
        check_fusion(lambda x: x.lgamma(), X.abs(), expect={})
    with pytest.raises(AssertionError, match=r"aten\.lgamma"):
        check_fusion(lambda x: x.relu(), X, expect={}, torch_ops=["aten.lgamma.default"])


@pytest.mark.parametrize("name", ["ref:any", "gemm:ref", "ref_int8:any"])
def test_reference_kernel_fails(name):
    report = fb.optimize(lambda x: x.relu(), X).report()
    slow = dataclasses.replace(report, kernels=[Kernel("relu_0", "", name, "")])
    with (
        mock.patch.object(fb.FusedModel, "report", return_value=slow),
        pytest.raises(AssertionError, match="reference kernels"),
    ):
        check_fusion(lambda x: x.relu(), X, expect={})


@pytest.mark.parametrize("no_args", [None, ()])
def test_other_inputs_are_keywords_where_the_example_has_only_those(no_args):
    example, other = {"x": torch.randn(3)}, {"x": torch.randn(5)}
    fb.testing.check_fusion(lambda x: -x, no_args, example, expect={}, other_inputs=[other])
