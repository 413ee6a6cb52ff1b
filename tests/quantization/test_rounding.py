import numpy as np
import pytest
import torch
from torch.nn import functional

from fusion_backend.quantization.rounding import round_together
from fusion_backend.quantization.statistics import Statistics

CASES = {
    "channels that move together": (lambda: torch.randn(999, 4) @ torch.randn(4, 70), (), 0.4),
    "a smooth image": (
        lambda: torch.randn(50, 70, 1, 1) + torch.randn(50, 70, 6, 6) / 5,
        (3, 3),
        0.7,
    ),
    "noise": (lambda: torch.randn(999, 70), (), 1.03),
}


@pytest.mark.parametrize(("draw", "taps", "most"), CASES.values(), ids=CASES)
def test_errors_cancel_where_they_can_and_do_no_harm_elsewhere(draw, taps, most):
    (calibration, x), exact = draw().chunk(2), 20 * torch.randn(30, 70, *taps)
    statistics = Statistics(1, 70)
    statistics.add(calibration.numpy())
    rounded = round_together(exact.numpy(), statistics, 1)
    assert (rounded == np.rint(rounded)).all()
    layer = functional.conv2d if taps else functional.linear
    ours, plain = (layer(x, exact - w).norm() for w in (torch.from_numpy(rounded), exact.round()))
    assert ours < most * plain
