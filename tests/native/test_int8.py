"""The int8 steps, against integer arithmetic."""

import math

import pytest
import torch
from torch.nn import functional

from fusion_backend import native
from tests.native.harness import Slots, assert_close, assert_equal, lay_out


def weights_of(columns, depth):
    """Random, and with groups that reach their limit of 128 in each sign."""
    weights = torch.randint(-32, 33, (columns, depth), dtype=torch.int8)
    weights[0], weights[-1] = 32, -32
    return weights


def run_layer(source, weights, threads, row_rank=1, dtype=torch.float32, **parts):
    slots, (width, strip) = Slots(), native.int8_panel_widths()
    columns, run = len(weights), source.shape[-1]
    padded = functional.pad(weights, (0, 0, 0, -columns % width))
    if is_depthwise := source.shape[row_rank:].numel() != weights.shape[1]:
        taps = (padded.int() & 0xFFFF).unflatten(0, (-1, width)).mT
        panels = taps.flatten(1).contiguous().view(torch.int8)
    else:
        rows = functional.pad(padded.unflatten(1, (-1, run)), (0, -run % 8)).flatten(1)
        panels = rows.reshape(-1, strip, rows.shape[1] // 4, 4).transpose(1, 2)

    def each(name, default=None, dtype=torch.float32):
        if (value := parts.get(name, default)) is None:
            return None
        value = torch.as_tensor(value, dtype=dtype).expand(columns)
        return slots(functional.pad(value, (0, -columns % width)).contiguous())

    layer = (
        slots(parts.get("source_factors")),
        slots(panels.reshape(len(padded) // width, -1).contiguous()),
        each("offsets", 0, torch.int32),
        each("scales", 1),
        each("bias", 0),
        slots(parts.get("addend")),
        each("addend_scales"),
        parts.get("addend_zero_point", 0),
        parts.get("activation"),
        *parts.get("bounds", (-math.inf, math.inf)),
        each("factors"),
        parts.get("zero_point", 0),
        is_depthwise,
        parts.get("groups", (0, 0)),
    )
    out = slots.out((math.prod(source.shape[:row_rank]), columns), dtype, "padded")
    return slots.run(native.int8_layer(slots(source), row_rank, layer, out, threads))


def random_bytes(*shape, dtype=torch.uint8):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, dtype=dtype)


def product(source, weights):
    return (source.double() @ weights.double().T).float()


@pytest.mark.parametrize("size", [(1, 8, 1), (5, 13, 17), (29, 64, 64), (211, 100, 130)], ids=str)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_sums_are_exact(threads, size, dtype):
    rows, depth, columns = size
    source, weights = random_bytes(rows, depth, dtype=dtype), weights_of(columns, depth)
    source[0] = torch.iinfo(dtype).max
    expected = product(source.int() + 128 * (dtype == torch.int8), weights)
    assert_equal(run_layer(lay_out(source, "padded"), weights, threads), expected)


@pytest.mark.parametrize("channels", [3, 8])
def test_rows_may_be_windows_on_an_image(threads, channels):
    image, weights = random_bytes(2, 9, 11, channels), weights_of(20, 9 * channels)
    n, h, w, _ = image.stride()
    windows = image.as_strided((2, 4, 5, 3, 3 * channels), (n, 2 * h, 2 * w, h, 1))
    expected = product(windows.reshape(40, -1), weights)
    assert_equal(run_layer(windows, weights, threads, row_rank=3), expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
@pytest.mark.parametrize("channels", [5, 30, 64, 150])
def test_depthwise_sums_are_exact_for_any_weights(threads, dtype, channels):
    image = random_bytes(2, 9, 11, channels + -channels % 64, dtype=dtype)
    weights = random_bytes(channels, 6, dtype=torch.int8)
    image[0, :3], weights[0], weights[-1] = torch.iinfo(dtype).max, 127, -128
    n, h, w, _ = image.stride()
    windows = image.as_strided((2, 4, 5, 3, 2, w), (n, 2 * h, 2 * w, h, w, 1))
    unsigned = windows.reshape(40, 6, w)[..., :channels].int() + 128 * (dtype == torch.int8)
    expected = (unsigned * weights.T).sum(1).float()
    assert_equal(run_layer(windows, weights, threads, row_rank=3), expected)
    with pytest.raises(ValueError, match="a byte for each column"):
        run_layer(windows[..., :-1], weights, threads, row_rank=3)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
@pytest.mark.parametrize("activation", [None, ("leaky_relu", "float32", (0,), (0.25,))])
def test_epilogue_from_bytes_to_bytes(threads, dtype, activation):
    source, weights = random_bytes(31, 16), weights_of(75, 16)
    addend, bias = random_bytes(31, 75, dtype=dtype), torch.randint(-9, 9, (75,))
    parts = {"offsets": -100, "scales": 1 / 64, "bias": bias, "bounds": (-50, 900), "factors": 0.5}
    parts |= {"addend": addend, "addend_scales": 0.25, "addend_zero_point": 7, "zero_point": 30}
    values = (product(source, weights) - 100) / 64 + bias + (addend.int() - 7) / 4
    values = functional.leaky_relu(values, 0.25) if activation else values
    limits = torch.iinfo(dtype)
    expected = ((values.clamp(-50, 900) / 2).round() + 30).clamp(limits.min, limits.max)
    actual = run_layer(source, weights, threads, dtype=dtype, activation=activation, **parts)
    assert_equal(actual, expected.to(dtype))


def test_rows_of_floats_get_their_own_scales(threads):
    steps, weights = torch.randint(-127, 128, (9, 45)).float(), weights_of(10, 45)
    steps[:, 0], steps[4] = 127, 0
    scales, factors = 2.0 ** torch.arange(-40, 50, 10)[:, None], 2.0 ** torch.randint(-3, 3, (45,))
    offsets = -128 * weights.sum(1)
    actual = run_layer(
        steps * scales / factors, weights, threads, offsets=offsets, source_factors=factors
    )
    assert_equal(actual, product(steps, weights) * scales)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_is_never_quantized(threads, value):
    floats, weights, slots = torch.ones(50, 37), weights_of(37, 37), Slots()
    floats[43, 36] = value
    program = native.Formula(["float32"], [("quantize", "uint8", (0,), (0.5, 3))])
    step = native.elementwise(program, [slots(floats)], slots.out((50, 37), torch.uint8), threads)
    with pytest.raises(native.NotFiniteError):
        slots.run(step)
    with pytest.raises(native.NotFiniteError):
        run_layer(floats, weights, threads)
    with pytest.raises(native.NotFiniteError):
        run_layer(random_bytes(50, 37), weights, threads, 1, torch.uint8, addend=floats, factors=1)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_quantize_rounds_halves_to_even_and_saturates(threads, dtype):
    values = torch.cat([torch.arange(-300, 300) / 4, torch.tensor([3e38, -3e38, 1e10])])
    steps = [("quantize", dtype, (0,), (0.5, 9)), ("dequantize", "float32", (1,), (0.5, 9))]
    slots, limits = Slots(), torch.iinfo(getattr(torch, dtype))
    program = native.Formula(["float32"], steps)
    actual = slots.run(native.elementwise(program, [slots(values)], slots.out((603,)), threads))
    assert_equal(actual, (((values * 2).round() + 9).clamp(limits.min, limits.max) - 9) / 2)


@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
@pytest.mark.parametrize("width", [5, 77])
def test_int8_table(threads, reduction, width):
    table, scales, slots = random_bytes(9, width, dtype=torch.int8), torch.rand(9), Slots()
    ids = torch.randint(9, (30, 4))
    term = slots(table), slots(ids[:, None]), None, None, 3, slots(scales)
    field = [term], reduction, slots.out((30, 1, width), layout="spaced" if width < 8 else "padded")
    expected = functional.embedding_bag(ids, table * scales[:, None], mode=reduction, padding_idx=3)
    assert_close(slots.run(native.lookups([field], [], threads))[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"addend": torch.zeros(3, 5, dtype=torch.uint8)}, "the addend"),
        ({"addend": torch.zeros(4, 5)}, "the addend"),
        ({"dtype": torch.uint8}, "the destination"),
        ({"dtype": torch.uint8, "factors": 1, "zero_point": -1}, "zero point"),
        ({"source_factors": torch.ones(8)}, "only a source of floats"),
        ({"activation": ("isnan", "bool", (0,), ())}, "function of one float"),
    ],
)
def test_operands_that_do_not_fit_are_rejected(change, message):
    with pytest.raises(ValueError, match=message):
        run_layer(random_bytes(3, 8), weights_of(5, 8), 1, **change)
