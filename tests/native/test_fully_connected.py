import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import native
from tests.native.harness import LAYOUTS, Slots, assert_close, lay_out

OPEN = (-math.inf, math.inf)


def panels_of(weight, width):
    """The padding is NaN, so that it shows if it reaches a result."""
    padded = torch.cat([weight, torch.full((-len(weight) % width, weight.shape[1]), math.nan)])
    panels = padded.unflatten(0, (len(padded) // width, width)).mT
    return panels.clone(memory_format=torch.contiguous_format)


def check(x, weight, threads, bias=None, addend=None, bounds=OPEN, width=None, layout="contiguous"):
    expected = F.linear(x, weight, bias) + (0 if addend is None else addend)
    slots = Slots()
    panels = panels_of(weight, width or native.panel_width())
    operands = slots(x), slots(panels), slots(bias), slots(addend)
    out = slots.out(expected.shape, layout=layout)
    step = native.fully_connected(*operands, *bounds, out, threads)
    assert_close(slots.run(step), expected.clamp(*bounds), atol=1e-4)
    return step.kernel.partition(":")[0]


@pytest.mark.parametrize("vectors", [1, 2, 3, 4, 8])
def test_every_tile(threads, vectors):
    width = vectors * native.vector_lanes()
    for rows, columns in itertools.product(range(1, 10), [2, width, 2 * width + 5]):
        x, weight = torch.randn(rows, 7), torch.randn(columns, 7)
        check(x, weight, threads, torch.randn(columns), width=width)


@pytest.mark.parametrize("sizes", [(0, 4, 4), (3, 0, 5), (3, 4, 0), (601, 70, 50), (1, 845, 100)])
def test_empty_and_large(threads, sizes):
    rows, depth, columns = sizes
    check(torch.randn(rows, depth), torch.randn(columns, depth), threads, torch.randn(columns))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_addend_and_bounds(threads, layout):
    x, weight = lay_out(torch.randn(37, 19), layout), torch.randn(53, 19)
    for addend in [lay_out(torch.randn(37, 53), "padded"), torch.randn(53).expand(37, 53)]:
        check(x, weight, threads, addend=addend, bounds=(0, 6), layout="padded")


@pytest.mark.parametrize("depth", [64, 77, 2100])
def test_few_outputs_are_dot_products(threads, depth):
    for columns in {1, native.vector_lanes() // 4}:
        x, weight = lay_out(torch.randn(37, depth) / 9, "padded"), torch.randn(columns, depth)
        x[1, 2], x[4, 0], x[8, -1] = math.nan, math.inf, -math.inf
        extras = torch.randn(columns), lay_out(torch.randn(37, columns), "padded"), (-1, 2)
        assert check(x, weight, threads) == "dot_products"
        assert check(x, weight, threads, *extras, layout="padded") == "dot_products"
        assert check(x[:3], weight, threads) == "fully_connected"


def test_a_deep_layer_takes_its_bias_addend_and_bounds_once(threads):
    x, weight = torch.randn(7, 3001) / 30, torch.randn(53, 3001)
    check(x, weight, threads, torch.randn(53), torch.randn(7, 53), (-1, 2))


def test_nan_and_infinities_pass_a_relu_as_in_eager(threads):
    x = torch.randn(9, 5)
    x[1, 2], x[4, 0], x[8, 4] = math.nan, math.inf, -math.inf
    check(x, torch.randn(53, 5), threads, bounds=(0, math.inf))


def test_the_addend_may_be_the_destination(threads):
    x, weight, total, slots = torch.randn(11, 5), torch.randn(53, 5), torch.randn(11, 53), Slots()
    expected, out = total + x @ weight.T, slots(total, writable=True)
    panels = slots(panels_of(weight, native.panel_width()))
    slots.run(native.fully_connected(slots(x), panels, None, out, *OPEN, out, threads))
    assert_close(total, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"panels": torch.zeros(1, 4, 7)}, "whole number of vectors"),
        ({"panels": torch.zeros(1, 5, 16)}, "the panels"),
        ({"bias": torch.zeros(2)}, "the bias"),
        ({"addend": torch.zeros(3, 2).T}, "dense"),
        ({"out": torch.zeros(5, 3)}, "the destination"),
    ],
)
def test_operands_that_do_not_fit(change, message):
    tensors = {"source": torch.zeros(2, 4), "panels": torch.zeros(1, 4, 16), "bias": None}
    tensors |= {"addend": None, "out": torch.zeros(2, 3), **change}
    operands = {name: Slots()(tensor) for name, tensor in tensors.items()}
    with pytest.raises(ValueError, match=message):
        native.fully_connected(**operands, low=0, high=1, threads=1)


@pytest.mark.parametrize("sizes", [(37, 19, 53), (20, 3000, 70), (64, 64, 1), (3, 0, 5)])
def test_an_activation_comes_once_after_the_last_pass_and_the_bounds(threads, sizes):
    rows, depth, columns = sizes
    x, weight, slots = torch.randn(rows, depth), torch.randn(columns, depth) / 30, Slots()
    bias, addend = torch.randn(columns), torch.randn(rows, columns)
    operands = slots(x), slots(panels_of(weight, native.panel_width())), slots(bias), slots(addend)
    out, gelu = slots.out((rows, columns), layout="padded"), ("gelu", "float32", (0,), ())
    step = native.fully_connected(*operands, -1, 2, out, threads, gelu)
    expected = F.gelu((F.linear(x, weight, bias) + addend).clamp(-1, 2))
    assert_close(slots.run(step), expected, atol=1e-4)


def pairs_of(weight):
    return weight.bfloat16().contiguous().view(torch.float32)


@pytest.fixture
def has_bfloat16(isa):
    if "avx512_bf16" not in native.cpu_features():
        pytest.skip("it needs AVX-512 BF16")


@pytest.mark.parametrize("written", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("added", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", [None, ("gelu", "float32", (0,), ())])
def test_bfloat16_rounds_its_result_once(has_bfloat16, threads, written, added, activation):
    for rows, depth, columns in [(1, 2, 48), (23, 38, 133), (9, 3000, 64), (130, 64, 1), (0, 2, 3)]:
        x = lay_out(torch.randn(rows, depth + 1).bfloat16(), "padded")[:, :depth]
        weight, bias = (torch.randn(columns, depth) / depth**0.5).bfloat16(), torch.randn(columns)
        addend = added and lay_out(torch.randn(rows, columns).to(added), "padded")
        x[:1, :1], slots = math.nan, Slots()
        operands = slots(x), slots(panels_of(pairs_of(weight), 48)), slots(bias), slots(addend)
        out = slots.out((rows, columns), written, "padded")
        step = native.fully_connected(*operands, -1, 2, out, threads, activation)
        total = (F.linear(x.float(), weight.float(), bias) + (addend if added else 0)).clamp(-1, 2)
        step_size = max(torch.finfo(written).eps / 2, 1e-5)
        expected = F.gelu(total) if activation else total
        assert_close(slots.run(step).float(), expected, rtol=step_size, atol=1e-5)


@pytest.mark.parametrize(
    "source", [torch.zeros(2, 5), torch.zeros(2, 5)[:, :4], torch.zeros(4, 2).T]
)
def test_bfloat16_rows_must_lie_at_whole_pairs(has_bfloat16, source):
    slots, low = (
        Slots(),
        source.new_empty_strided(source.shape, source.stride(), dtype=torch.bfloat16),
    )
    operands = slots(low), slots(torch.zeros(1, 2, 16)), None, None
    with pytest.raises(ValueError, match="whole pairs"):
        native.fully_connected(*operands, *OPEN, slots.out((2, 3)), 1)
