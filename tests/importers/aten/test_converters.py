"""Each converter against eager: in our kernels, and in torch under the backend NONE."""

import functools
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

import fusion_backend as fb
from fusion_backend.importers.torch.aten import CONVERTERS
from fusion_backend.runtime.lowering.table import NO_ONEDNN
from fusion_backend.testing import check_fusion
from tests.helpers import Lambda
from tests.importers.aten.cases import GROUPS

EXAMPLE, OTHER_SIZES = (3, 5), [(5, 7), (1, 2), (2, 1)]


class Captured(NamedTuple):
    symbol: fb.Symbol
    converters: set


def run_cases(group, *inputs):
    return {name: case(*inputs) for name, case in GROUPS[group].cases.items()}


@functools.cache
def captured(group):
    torch.manual_seed(0)
    return recording(lambda *x: run_cases(group, *x), GROUPS[group].inputs(*EXAMPLE))


def recording(*arguments):
    """What `capture` gives, and which converters it took."""
    used = set()

    def recorded(converter, *args, **keywords):
        result = converter(*args, **keywords)
        used.add(converter)
        return result

    spies = {name: functools.partial(recorded, converter) for name, converter in CONVERTERS.items()}
    with mock.patch.dict(CONVERTERS, spies):
        symbol = fb.capture(*arguments)
    return Captured(symbol, used)


@pytest.mark.parametrize("backend", ["ONEDNN", "NONE"])
@pytest.mark.parametrize("group", GROUPS)
def test_answers_are_eagers(group, backend):
    fast = captured(group).symbol.bind(backend=backend)
    torch.manual_seed(1)
    faults = []
    for sizes in OTHER_SIZES:
        inputs = GROUPS[group].inputs(*sizes)
        actual = fast(*inputs)
        for name, expected in run_cases(group, *inputs).items():
            try:
                torch.testing.assert_close(
                    actual[name], expected, rtol=2e-5, atol=1e-5, equal_nan=True
                )
            except AssertionError as fault:
                faults.append(f"{name} at {sizes}: {fault}")
    assert not faults, "\n\n".join(faults)


@pytest.mark.parametrize("backend", ["ONEDNN", "NONE"])
def test_operators_of_several_steps_round_once_in_16_bits(backend):
    def model(x):
        return (
            *(x.expm1(), F.logsigmoid(x), x.sigmoid().logit(), x.lerp(x.cos(), 0.25), x.sign()),
            *(x.logsumexp(1), x.std(1), F.cosine_similarity(x, x.cos()), x.argmax(1)),
            *(x.nan_to_num(), F.threshold(x, 0.5, 3), F.softshrink(x), torch.where(x > 0, 2, x)),
        )

    x = torch.randn(4, 9).bfloat16()
    torch.testing.assert_close(
        fb.optimize(model, x, backend=backend)(x), model(x), atol=0.03, rtol=0.01
    )


@pytest.mark.parametrize("backend", ["ONEDNN", "NONE"])
@pytest.mark.parametrize("example", [0, 4])
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_reductions_of_an_empty_axis(example, backend):
    def model(x):
        names = "sum mean logsumexp var std softmax log_softmax cumsum any all count_nonzero"
        return [getattr(x, name)(0) for name in names.split()], x.norm(2, 0), x.logsumexp((0, 1))

    fast, x = fb.optimize(model, torch.randn(example, 3), backend=backend), torch.randn(0, 3)
    torch.testing.assert_close(fast(x), model(x), equal_nan=True)


@pytest.mark.parametrize("group", GROUPS)
def test_nothing_stays_in_torch(group):
    in_torch = captured(group).symbol.bind().report().torch_ops
    assert not [str(entry) for entry in in_torch if entry.reason != NO_ONEDNN]


def test_every_converter_has_a_case():
    # These operators reach us only in a program that the caller has exported.
    model, x = Lambda(lambda x: F.max_pool1d(x, 3, 2, 1).narrow(-1, -3, 2)), torch.randn(2, 3, 9)
    symbol, used = recording(torch.export.export(model, (x,)))
    torch.testing.assert_close(symbol.bind()(x), model(x))

    used = used.union(*(captured(group).converters for group in GROUPS))
    assert not [name for name, converter in CONVERTERS.items() if converter not in used]


def test_what_a_converter_declines_runs_in_torch_with_its_reason():
    def model(x):
        image = x[None, None]
        return (
            torch.complex(x, x + 1).abs(),
            torch.cdist(x, x, 3),
            torch.einsum("ii->i", x[:2, :2]),
            F.avg_pool2d(image, 2, divisor_override=3),
            F.interpolate(image, scale_factor=1.5),
            F.max_pool2d(image, 2, return_indices=True)[1],
            x.index_put((x[:, 0] < 99, x[0].long() * 0), x[0, 0]),
            torch.arange(0, 1, 1 / x.shape[1])[:2],
        )

    reasons = {
        "aten.complex.default": "no such op",
        "aten.abs.default": "no arithmetic in complex64",
        "aten.cdist.default": "no distance of order 3",
        "aten.einsum.default": "takes a diagonal",
        "aten.avg_pool2d.default": "a divisor of its own",
        "aten.upsample_nearest2d.vec": "not whole",
        "aten.max_pool2d_with_indices.default": "indices or statistics are used",
        "aten.index_put.default": "mixes a mask with other indices",
        "aten.arange.start_step": "may not be whole",
    }
    fast = check_fusion(model, torch.randn(4, 4), expect={}, torch_ops=reasons)
    for entry in fast.report().torch_ops:
        assert reasons[entry.op] in entry.reason


@pytest.mark.parametrize("bad", [-1, 4])
def test_one_hot_checks_its_ids(bad):
    fast = fb.optimize(lambda ids: F.one_hot(ids, 4), torch.tensor([0, 3]))
    with pytest.raises(IndexError):
        fast(torch.tensor([1, bad]))


def test_expm1_keeps_the_digits_of_a_small_number():
    check_fusion(lambda x: x.expm1(), torch.tensor([1e-10, -3e-11]), expect={})


def test_hardtanh_keeps_integers_and_cuts_its_bounds_to_them():
    check_fusion(lambda x: F.hardtanh(x, -1.5, 2.5), torch.arange(-3, 5), expect={"clamp": 1})


def test_a_contraction_of_narrow_integers_wraps_around():
    def model(x, y):
        return torch.tensordot(x, y, 1)

    inputs = torch.full((2, 1), 9, dtype=torch.uint8), torch.full((3, 2), 99, dtype=torch.uint8)
    check_fusion(model, inputs, expect={}, torch_ops=["aten.tensordot.default"], dynamic_shapes={})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_scalar_beside_16_bits_is_rounded_where_eager_rounds_it(dtype):
    operators = {
        name: getattr(torch, name)
        for name in "eq ne lt le gt ge add sub rsub mul div floor_divide remainder".split()
    }
    operators["trunc"] = functools.partial(torch.div, rounding_mode="trunc")

    def model(x, small, large):
        scalars = {"0.1": 0.1, "0.3": 0.3, "1e5": 1e5, "small": small, "large": large}
        results = {f"{n} {k}": f(x, y) for n, f in operators.items() for k, y in scalars.items()}
        for width in (0.1, 0.3):
            results[f"hardshrink {width}"] = F.hardshrink(x, width)
            results[f"softshrink {width}"] = F.softshrink(x, width)
            results[f"threshold {width}"] = F.threshold(x, width, 5)
            results[f"power {width}"] = x.abs() ** width
            results[f"power of {width}"] = width ** x.clamp(-3, 3)
        return results

    x = torch.tensor([0.1, 0.3, 0.7, 3.3, -0.9, 2e4, -6e4, 1e5]).to(dtype).repeat(9)
    scalars = torch.tensor(1e-5), torch.tensor(100_001)
    symbol = fb.capture(model, (torch.zeros_like(x), *scalars), dynamic_shapes={})
    expected = model(x, *scalars)
    for backend in ("ONEDNN", "NONE"):
        actual = symbol.bind(backend=backend)(x, *scalars)
        wrong = {
            name: (actual[name], value)
            for name, value in expected.items()
            if not torch.allclose(actual[name], value, rtol=0, atol=0, equal_nan=True)
        }
        assert not wrong


@pytest.mark.parametrize(("dtype", "c"), [(torch.bfloat16, 0.1), (torch.float16, 0.3)])
def test_a_number_that_becomes_a_16_bit_result_is_rounded(dtype, c):
    def model(x):
        floors = [
            x.clamp(min=c),
            x.clamp(c, x.shape[0]),
            x.masked_fill(x <= 0, c),
            torch.where(x > 0, x, c),
            torch.where(x > 0, x, torch.full_like(x, c)),
            torch.maximum(x, torch.full_like(x, c)),
            F.threshold(x, 0, c),
            F.hardtanh(x, c, 5),
            F.pad(x.abs() + 1, (1, 1), value=c),
            x.log().nan_to_num(c, c, c).abs(),
        ]
        return [(floor - c).sign() for floor in floors]

    x = torch.tensor([-1, 0, 2, 4]).to(dtype)
    torch.testing.assert_close(fb.optimize(model, x)(x), model(x), rtol=0, atol=0)
