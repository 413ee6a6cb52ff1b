import itertools

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import native
from tests.native.harness import (
    LAYOUTS,
    SPECIALS,
    Slots,
    assert_close,
    assert_equal,
    lay_out,
    name_of,
)

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.bool, *INTEGERS]


def evaluate(instructions, inputs, dtype, threads=1, layout="contiguous"):
    slots = Slots()
    program = native.Formula([name_of(x.dtype) for x in inputs], instructions)
    out = slots.out(inputs[0].shape, dtype, layout)
    return slots.run(native.elementwise(program, [slots(x) for x in inputs], out, threads))


def apply(op, inputs, dtype, immediates=()):
    return evaluate([(op, name_of(dtype), tuple(range(len(inputs))), immediates)], inputs, dtype)


def floats():
    magnitudes = torch.cat([torch.logspace(-44, 38, 1001), torch.linspace(0, 110, 4401)])
    magnitudes = torch.cat([magnitudes, torch.arange(0, 70_000, 13) * (torch.pi / 2)])
    return torch.cat([magnitudes, -magnitudes, torch.randn(5000) * 2, torch.tensor(SPECIALS)])


def edge_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        values = [*SPECIALS, 0.1, 0.5, -2.5, 7, -7, 255.9, 300, -129, 65519, 65520, 6e-8, 3e9, 1e19]
        return torch.tensor(values).to(dtype)
    limits = torch.iinfo(dtype)
    return torch.tensor([limits.min, limits.max, 0, 1, -1, 2, -3, 7, -7, 100]).to(dtype)


# op: the exact function, its immediates, and the absolute error that eager's own formula has.
UNARY = {
    **{
        name: (getattr(torch, name), (), 0)
        for name in ("neg", "abs", "square", "relu", "reciprocal", "sqrt", "rsqrt", "exp", "log")
    },
    **{
        name: (getattr(torch, name), (), 0)
        for name in ("log1p", "log2", "sin", "cos", "erf", "tanh", "floor", "ceil", "round")
    },
    "sigmoid": (torch.sigmoid, (), 1e-38),
    "silu": (F.silu, (), 1e-36),
    "mish": (F.mish, (), 1e-42),
    "gelu": (F.gelu, (), 5e-7),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), (), 1e-7),
    "hardswish": (lambda x: F.hardswish(x.float()), (), 0),
    "hardsigmoid": (F.hardsigmoid, (), 0),
    "leaky_relu": (lambda x: F.leaky_relu(x, 0.2), (0.2,), 0),
    "elu": (lambda x: torch.ops.aten.elu(x, 1.5, 0.75, 2), (1.5, 0.75, 2), 0),
    "softplus": (lambda x: F.softplus(x, 2, 15), (2, 15), 0),
}


@pytest.mark.parametrize("op", UNARY)
def test_function_is_accurate_over_all_floats(isa, op):
    function, immediates, atol = UNARY[op]
    x = floats()
    actual, expected = apply(op, [x], torch.float32, immediates), function(x.double()).float()
    assert_close(actual, expected, rtol=6e-7, atol=max(atol, 5e-45))


def test_log2_of_a_power_of_two_is_exact(isa):
    exponents = torch.arange(-149.0, 128.0)
    assert_equal(apply("log2", [exponents.double().exp2().float()], torch.float32), exponents)


@pytest.mark.parametrize("op", ["neg", "sqrt", "log1p", "erf", "tanh", "sin", "gelu", "round"])
def test_zero_keeps_its_sign(isa, op):
    x = torch.tensor([0.0, -0.0])
    assert_equal(apply(op, [x], torch.float32).signbit(), UNARY[op][0](x.double()).signbit())


BINARY = {
    **{
        name: getattr(torch, name)
        for name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "mul", "maximum", "minimum")
    },
    "sub": torch.sub,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, *INTEGERS], ids=name_of)
def test_binary_ops_on_every_pair_of_edge_values(isa, dtype):
    a, b = torch.cartesian_prod(edge_values(dtype), edge_values(dtype)).unbind(1)
    undefined = {torch.float32: {"and", "or", "xor"}, torch.bool: {"sub"}}.get(dtype, set())
    for op in BINARY.keys() - undefined:
        expected = BINARY[op](a, b)
        assert_equal(apply(op, [a, b], expected.dtype), expected)
    assert_equal(apply("where", [a < b, a, b], dtype), torch.where(a < b, a, b))


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
def test_integers_wrap_around(isa, dtype):
    x = edge_values(dtype)
    for op, expected in {"neg": -x, "abs": x.abs(), "square": x * x, "relu": x.relu()}.items():
        assert_equal(apply(op, [x], dtype), expected)
    assert_equal(apply("not", [x], dtype), ~x)
    assert_equal(apply("not", [x > 0], torch.bool), x <= 0)


DIVISIONS = {
    "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "remainder": torch.remainder,
}


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
@pytest.mark.parametrize("op", DIVISIONS)
def test_integer_division_never_traps(isa, op, dtype):
    a, b = torch.cartesian_prod(edge_values(dtype), edge_values(dtype)).unbind(1)
    by_minus_one = b.long() == -1
    expected = DIVISIONS[op](a, torch.where((b == 0) | by_minus_one, 1, b))
    expected = torch.where(b == 0, 0, torch.where(by_minus_one, -expected, expected))
    assert_equal(apply(op, [a, b], dtype), expected)


@pytest.mark.parametrize("op", [*DIVISIONS, "div", "pow"])
def test_float_division_and_power(isa, op):
    values = edge_values(torch.float32)
    a, b = torch.cartesian_prod(values, values).unbind(1)
    # Strided operands take eager's scalar loop; its vector fmod fails where a / b overflows.
    expected = (DIVISIONS.get(op) or getattr(torch, op))(a, b)
    assert_close(apply(op, [a, b], torch.float32), expected, rtol=2e-7, atol=1e-44)


@pytest.mark.parametrize("exponent", [2, 3, 0.5, -0.5, -1, -2, 1.7, 0])
def test_constant_exponent(isa, exponent):
    x = edge_values(torch.float32)
    instructions = [("constant", "float32", (), (exponent,)), ("pow", "float32", (0, 1), ())]
    assert_close(evaluate(instructions, [x], torch.float32), x**exponent, atol=1e-44)


@pytest.mark.parametrize("source", DTYPES, ids=name_of)
def test_casts(isa, source):
    x = edge_values(source)
    for target in DTYPES:
        assert_equal(apply("cast", [x], target), x.to(target))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
def test_every_half_and_every_tie_between_two(isa, dtype):
    halves = torch.arange(-(2**15), 2**15).short().view(dtype)
    exact = halves.float()
    assert_equal(apply("cast", [halves], torch.float32), exact)
    ties = exact[1:] / 2 + exact[:-1] / 2
    x = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1])])
    assert_equal(apply("cast", [x], dtype), x.to(dtype))

    # There and back is one loop, also where the narrow value has a second reader.
    pair = [("cast", name_of(dtype), (0,), ()), ("cast", "float32", (1,), ())]
    again = [("cast", "float64", (1,), ()), ("cast", "float32", (3,), ())]
    for instructions in (pair, [*pair, *again, ("maximum", "float32", (2, 4), ())]):
        slots, program = Slots(), native.Formula(["float32"], instructions)
        step = native.elementwise(program, [slots(x)], slots.out(x.shape), 1)
        assert_equal(slots.run(step), x.to(dtype).float())


SHAPES = [(), (0, 3), (1,), (2051,), (700, 2), (9, 130), (3, 1500), (2, 5, 7, 19), (40, 3, 2)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_long_program_on_any_strides(threads, shape):
    instructions = [
        ("mul", "float32", (0, 1), ()),
        ("constant", "float32", (), (0.25,)),
        ("gt", "bool", (3, 4), ()),
        ("cast", "float32", (2,), ()),
        ("add", "float32", (6, 3), ()),
        ("neg", "float32", (7,), ()),
        ("where", "float32", (5, 8, 3), ()),
        ("sub", "float32", (9, 4), ()),
    ]
    for layout, out_layout in itertools.product(LAYOUTS, repeat=2):
        x = lay_out(torch.randn(shape), layout)
        row = torch.randn(shape[-1:]).expand(shape)
        column = torch.randint(9, (*shape[:-1], 1) if shape else ()).expand(shape)
        expected = torch.where(x * row > 0.25, -(column + x * row), x * row) - 0.25
        actual = evaluate(instructions, [x, row, column], torch.float32, threads, out_layout)
        assert_equal(actual, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_place(threads, layout):
    x = lay_out(torch.randn(37, 101), layout)
    expected = x.abs() + x
    program = native.Formula(
        ["float32"], [("abs", "float32", (0,), ()), ("add", "float32", (1, 0), ())]
    )
    slots = Slots()
    window = slots(x, writable=True)
    slots.run(native.elementwise(program, [window], window, threads))
    assert_equal(x, expected)


def test_result_that_is_an_input_or_a_constant(threads):
    x = torch.randn(3, 1100)
    assert_equal(evaluate([], [x], torch.float32, threads), x)
    filled = evaluate([("constant", "int64", (), (2**62 + 1,))], [x], torch.int64, threads)
    assert_equal(filled, torch.full(x.shape, 2**62 + 1))


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        (("frobnicate", "float32", (0,), ()), "no elementwise op"),
        (("neg", "complex64", (0,), ()), "no native dtype"),
        (("add", "float32", (0,), ()), "number of operands"),
        (("leaky_relu", "float32", (0,), ()), "number of immediates"),
        (("neg", "float32", (2,), ()), "not yet defined"),
        (("neg", "float32", (-1,), ()), "not yet defined"),
        (("add", "float32", (0, 1), ()), "different dtypes"),
        (("exp", "int64", (1,), ()), "does not take int64"),
        (("lt", "float32", (0, 0), ()), "does not give float32"),
        (("where", "float32", (1, 0, 0), ()), "bool condition"),
    ],
)
def test_bad_instruction(instruction, message):
    with pytest.raises(ValueError, match=message):
        native.Formula(["float32", "int64"], [instruction])
