"""Every check of an answer refuses the same faults, since they share one rule."""

import math

import pytest
import torch

from fusion_backend.checking.closeness import difference, is_close, relative_error
from fusion_backend.checking.tolerance import Reference

T = torch.tensor
CHECKS = {
    "check_fusion": lambda answer, expected: difference(answer, expected, 1e-5) is None,
    "capture": is_close,
    "verify": lambda answer, expected: not Reference(lambda: [expected]).difference([answer]),
}
WRONG = {
    "small error": (T([1.0, 2.001]), T([1.0, 2.0])),
    "scalar": (T(1.001), T(1.0)),
    "beside an infinity": (T([1.001, math.inf]), T([1.0, math.inf])),
    "lost NaN": (T([0.0]), T([math.nan])),
    "new NaN": (T([math.nan]), T([0.0])),
    "sign of an infinity": (T([math.inf]), T([-math.inf])),
    "large integer": (T([10**6 + 1]), T([10**6])),
    "integer beyond float64": (T([2**60 + 1]), T([2**60])),
    "bool": (T([True]), T([False])),
    "complex": (T([1 + 1.001j]), T([1 + 1j])),
    "bfloat16": (T([1.125]).bfloat16(), T([1.0]).bfloat16()),
    "dtype": (T([1.0]).double(), T([1.0])),
    "shape": (T([[1.0]]), T([1.0])),
}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("fault", WRONG)
def test_fault_is_refused(check, fault):
    answer, expected = WRONG[fault]
    assert not CHECKS[check](answer, expected)
    assert CHECKS[check](expected.clone(), expected)


@pytest.mark.parametrize("check", CHECKS)
def test_last_bits_may_differ(check):
    expected = T([1.0, -3.0, math.nan, math.inf])
    assert CHECKS[check](expected * (1 + 2**-22), expected)
    assert CHECKS[check](torch.empty(0, 3), torch.empty(0, 3))


def test_difference_names_the_first_wrong_element():
    expected = T([[1.0, 2.0], [3.0, 4.0]])
    assert difference(expected.clamp(max=2.5), expected, 0.01) == (
        "has 2.5 for 3 at [1, 0], where the tolerance is 0.04; 2 of 4 values differ"
    )


def test_relative_error_is_over_the_finite_values():
    assert relative_error(T([3.0, 5.0, math.inf]), T([3.0, 4.0, math.inf])) == pytest.approx(0.2)
    assert relative_error(T([3.0, 4.0]).numpy(), T([3.0, math.nan]).numpy()) == math.inf
