"""The algebra of sizes, against Python's own arithmetic."""

import itertools
import operator
import pickle
import random

import pytest

from fusion_backend.ops import dims
from fusion_backend.ops.dims import Dim, parse

A, B = Dim("d0"), Dim("d1")
OPERATORS = [operator.add, operator.sub, operator.mul, dims.minimum, dims.maximum]


def random_formula(rng, depth):
    """A function of two sizes, which takes numbers and Dims alike."""
    if not depth:
        leaf = rng.choice([0, 1, 0, 1, 2]), rng.randint(-3, 9)
        return lambda a, b: (a, b, leaf[1])[leaf[0]]
    left, right = (random_formula(rng, rng.randrange(depth)) for _ in range(2))
    if rng.random() < 0.4:
        divide, divisor = rng.choice([operator.floordiv, operator.mod]), rng.randint(1, 6)
        return lambda a, b: divide(left(a, b), divisor)
    combine = rng.choice(OPERATORS)
    return lambda a, b: combine(left(a, b), right(a, b))


def test_simplifying_keeps_the_value_and_the_text_reads_back():
    rng = random.Random(0)
    for _ in range(1500):
        formula = random_formula(rng, 6)
        size = formula(A, B)
        assert parse(str(size)) == size == pickle.loads(pickle.dumps(size))
        for a, b in itertools.product((0, 1, 7), (2, 13)):
            assert dims.evaluate(size, {"d0": a, "d1": b}) == formula(a, b), size


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("(d1 - 1) // 2 + 1", "(d1 + 1) // 2"),
        ("((d1 + 1) // 2 + 1) // 2", "(d1 + 3) // 4"),
        ("(d0 + 1) * (d0 - 1)", "d0**2 - 1"),
        ("12*d0*d1 // 4", "3*d1*d0"),
        ("(8*d0 + 3) % 4", "3"),
        ("max(d0, d0 + 2)", "d0 + 2"),
    ],
)
def test_equal_sizes_are_spelt_alike(first, second):
    assert parse(first) == parse(second)


def test_sizes_that_may_differ_are_not_equal():
    assert parse("d0 // 2 * 2") != A
    assert dims.equal(A, A + 1) is False
    assert isinstance(dims.equal(A, B), Dim)


def test_a_quotient_is_given_only_where_it_is_exact():
    assert dims.quotient(6 * A * B + 6 * A, 2 * A) == 3 * B + 3
    assert dims.quotient(A * B + 1, A) is None
    assert dims.quotient(3 * A, 2) is None


@pytest.mark.parametrize(
    "text", ["open(d0)", "d0.real", "[d0]", "'a' * d0", "(lambda: 1)()", "9**9**9", "(" * 500]
)
def test_a_size_is_nothing_but_arithmetic(text):
    with pytest.raises(ValueError, match="not arithmetic"):
        parse(text)


def test_a_product_of_many_sums_is_not_multiplied_out():
    size = parse("*".join(f"(d{n} + 1)" for n in range(40)))
    assert len(str(size)) < 2000
    assert size.evaluate({f"d{n}": 1 for n in range(40)}) == 2**40
