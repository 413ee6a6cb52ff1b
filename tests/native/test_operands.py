"""No operand, however wrong, gets as far as a kernel."""

from typing import NamedTuple

import pytest

from fusion_backend import native


class Window(NamedTuple):
    slot: int
    offset: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def f32(*shape, slot=0):
    return Window(slot, 0, "float32", shape, (1,) * len(shape))


def i64(*shape):
    return f32(*shape)._replace(dtype="int64")


def field(table=None, ids=None, offsets=None, weights=None, reduction="sum"):
    term = (table or f32(9, 4), ids or i64(2, 1, 3), offsets, weights, None, None)
    return [([term], reduction, f32(2, 1, 4))]


IDENTITY = native.Formula(["float32"], [])
REJECTED = [
    ("copy", [[(f32(2)._replace(offset=-1), f32(2))]], "offset is negative"),
    ("copy", [[(f32(2)._replace(strides=(-1,)), f32(2))]], "stride is negative"),
    ("copy", [[(f32(2)._replace(strides=()), f32(2))]], "one stride for each axis"),
    ("copy", [[(f32(5)._replace(strides=(2**62,)), f32(5))]], "too large"),
    ("copy", [[(f32(2**40, 2**40), f32(2))]], "no valid shape"),
    ("copy", [[(f32(-1), f32(-1))]], "no valid shape"),
    ("copy", [[(f32(2**70), f32(2))]], "does not fit"),
    ("copy", [[(f32(2)[:4], f32(2))]], "expected 5 items"),
    ("copy", [[(f32(2), f32(2)._replace(strides=(0,)))]], "cannot be broadcast"),
    ("copy", [[(f32(2), f32(3))]], r"must have shape \[2\], not \[3\]"),
    ("copy", [[(f32(2), i64(2))]], "must be float32, not int64"),
    ("elementwise", [IDENTITY, [], f32(2)], "other inputs"),
    ("elementwise", [IDENTITY, [i64(2)], f32(2)], "an input must be float32"),
    ("elementwise", [IDENTITY, [f32(1)], f32(2)], "an input must have shape"),
    ("elementwise", [IDENTITY, [f32(2)], i64(2)], "out must be float32"),
    ("reduce", ["product", f32(2), [0], f32(1)], "no reduction 'product'"),
    ("reduce", ["sum", f32(2), [1], f32(1)], "no axis 1"),
    ("reduce", ["sum", f32(2, 3), [1], f32(2)], "out must have shape"),
    ("reduce", ["mean", i64(2), [0], i64(1)], "must be float32"),
    ("cumsum", [f32(2), -1, f32(2)], "no axis -1"),
    ("cumsum", [f32(2), 0, i64(2)], "out must be float32"),
    ("softmax", [i64(2), 0, False, i64(2)], "source must be float32"),
    ("softmax", [f32(2), 0, False, f32(3)], "out must have shape"),
    ("lookups", [field(table=f32(9, 5)), []], "a table must have shape"),
    ("lookups", [field(table=i64(9, 4)), []], "a table must be float32"),
    ("lookups", [field(ids=i64(2, 3)), []], "ids must have 3 axes"),
    ("lookups", [field(ids=i64(1, 1, 3)), []], "ids must have shape"),
    ("lookups", [field(offsets=i64(1, 2)), []], "offsets must have shape"),
    ("lookups", [field(weights=f32(2, 1, 2)), []], "weights must have shape"),
    ("lookups", [field(reduction="min"), []], "sum, mean or max"),
    ("lookups", [[], [(f32(1, 1, 2), f32(1, 1, 3))]], "dense source must have shape"),
    ("embedding_bag", [f32(9, 4), i64(5), i64(1), None, None, "sum", f32(2, 4)], "needs a start"),
    ("embedding_bag", [f32(9, 4), i64(5), i64(2), f32(4), None, "sum", f32(2, 4)], "weights"),
    ("take", [f32(2), [(i64(3), 4, 1)], False, f32(2)], "an index must have shape"),
    ("take", [f32(2), [(i64(2), 4, -1)], False, f32(2)], "stride is negative"),
    ("normalize", [f32(2, 3), f32(1, 3), None, None, 0.1, True, f32(2, 3)], "residual"),
    ("normalize", [f32(2, 3), None, f32(2), None, 0.1, True, f32(2, 3)], "weight"),
    ("group_norm", [f32(1, 4, 2), 3, None, None, 0.1, f32(1, 4, 2)], "must divide"),
    ("group_norm", [f32(1, 4, 2), 2, None, f32(2), 0.1, f32(1, 4, 2)], "weight or bias"),
    ("pool", ["max", f32(1, 1, 1, 1, 1), [[], []], f32(1, 1, 0, 0, 0)], "three axes"),
    ("pool", ["max", f32(1, 1, 1, 1, 1), [[], [], []], f32(1, 1, 1, 1, 1)], "out must have"),
]


@pytest.mark.parametrize(("factory", "arguments", "message"), REJECTED)
def test_factory_rejects(factory, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(native, factory)(*arguments, 1)


@pytest.mark.parametrize("operand", [None, 3, f32(2.5), f32(2)._replace(dtype=4)])
def test_operand_of_a_wrong_type(operand):
    with pytest.raises(TypeError):
        native.copy([(operand, f32(2))], 1)


def test_step_needs_a_thread():
    with pytest.raises(ValueError, match="number of threads"):
        native.copy([], 0)


def test_step_tells_its_kernel_and_slots(isa):
    pairs = [(f32(2, slot=4), f32(2, slot=1)), (f32(2, slot=4), f32(2, slot=2))]
    step = native.copy(pairs=pairs, threads=1)
    assert (step.kernel, step.reads, step.writes) == (f"copy:{isa}", [4], [1, 2])
