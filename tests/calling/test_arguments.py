"""A call binds its arguments as the model's `forward` does."""

from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch

import fusion_backend as fb
from tests.eager import assert_like_eager, assert_same, optimized, rows

X, Y = rows(3, 3)


def blend(x, y, weight=0.25, *, mask=None, mode="sum"):
    return x * weight - y


@pytest.fixture(scope="module")
def fast():
    return fb.optimize(blend, (X,), {"y": Y, "mode": "max"})


def test_by_position_or_by_name(fast):
    assert_like_eager(fast, blend, X, Y, mode="max")
    assert_like_eager(fast, blend, mode="max", y=X, x=Y)
    assert_like_eager(fast, blend, X, Y, 0.25, mask=None, mode="max")


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X,), {"mode": "max"}, "'y' is missing: the example gave 'x', 'y', 'mode'"),
        ((X, Y), {}, "'mode' is missing"),
        ((X, Y, 1, 2), {"mode": "max"}, "too many positional"),
        ((X, Y), {"x": X, "mode": "max"}, "multiple values for argument 'x'"),
        ((X, Y), {"mode": "max", "other": 1}, "unexpected keyword argument 'other'"),
        ((X, Y), {"mode": "min"}, "'mode' is 'min', but it was 'max'"),
        ((X, Y, 0.5), {"mode": "max"}, "'weight' is 0.5, but it was 0.25"),
        ((X, Y), {"mode": "max", "mask": X}, "'mask' is a tensor, but it was None"),
        ((X, None), {"mode": "max"}, "'y' must be a torch tensor or a NumPy array, not NoneType"),
        ((X.tolist(), Y), {"mode": "max"}, "'x' must be a torch tensor or a NumPy array, not list"),
    ],
)
def test_wrong_arguments_are_named(fast, args, kwargs, message):
    with pytest.raises(fb.InputError, match=message):
        fast(*args, **kwargs)


def test_starred_arguments():
    def function(*parts, **named):
        return torch.cat(parts) * named["self"].sum()

    fast = fb.optimize(function, (X, Y), {"self": X})
    assert [spec.name for spec in fast.inputs] == ["parts.0", "parts.1", "self"]
    assert_same(fast(Y, X[:2], self=Y), function(Y, X[:2], self=Y))
    with pytest.raises(fb.InputError, match=r"'parts\.2' was not captured"):
        fast(X, Y, X, self=Y)


def test_one_tensor_given_twice_is_two_inputs():
    optimized(lambda x, y: x - 2 * y, (X, X), (X, Y))


def test_input_that_is_never_read():
    optimized(lambda x, y: x + 1, (X, Y), (Y, torch.randn(9, 2)))


@pytest.mark.parametrize(
    ("frozen", "same", "other"),
    [
        (1, 1, True),
        (0.0, 0.0, -0.0),
        (np.float32(2), np.float32(2), np.float32(3)),
        (np.float32(0), np.float32(0), np.float32(-0.0)),
    ],
)
def test_frozen_numbers_are_told_apart(frozen, same, other):
    fast = optimized(lambda x, k: x * float(k), (X, frozen), (Y, same))
    with pytest.raises(fb.InputError, match="'k'"):
        fast(X, other)


def test_frozen_object_that_is_changed_later_is_refused():
    settings = SimpleNamespace(scale=2)
    fast = optimized(lambda x, settings: x * settings.scale, (X, settings))
    settings.scale = 3
    with pytest.raises(fb.InputError, match="'settings'"):
        fast(X, settings)


def columns(x):
    return x["a"] - x["b"] if "c" not in x else x["c"]


@pytest.fixture(scope="module")
def by_columns():
    return fb.optimize(columns, {"label": Y, "a": X, "b": Y, "user": np.array(["u", "v", "w"])})


@pytest.mark.parametrize("mapping", [dict, OrderedDict, UserDict, MappingProxyType])
def test_any_mapping_in_any_order_with_keys_to_spare(by_columns, mapping):
    assert [spec.name for spec in by_columns.inputs] == ["x.a", "x.b"]
    assert_same(by_columns(mapping({"b": X, "note": "text", "a": Y})), Y - X)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ({"a": X}, "'x' lacks 'b'"),
        (defaultdict(lambda: X, a=X), "'x' lacks 'b'"),
        ({"a": X, "b": Y, "c": X}, "the key 'c', which the model would read"),
        ({"a": X, "b": Y.long()}, r"'x\.b' has dtype int64"),
        ([X, Y], "'x' must be a mapping, not list"),
    ],
)
def test_wrong_mapping(by_columns, argument, message):
    with pytest.raises(fb.InputError, match=message):
        by_columns(argument)


def test_model_that_walks_a_mapping_takes_no_other_key():
    fast = optimized(lambda x: sum(x.values()), {"a": X, "b": Y}, {"b": X, "a": X})
    with pytest.raises(fb.InputError, match="the key 'c'"):
        fast({"a": X, "b": Y, "c": Y})


@pytest.mark.parametrize("x", [X, torch.zeros(3, 4), torch.zeros(3, 4, dtype=torch.int64)])
@pytest.mark.parametrize(
    "walk",
    [
        lambda d: torch.cat(list(d.values()), 1),
        lambda d: [x + 1 for x in d.values()],
        lambda d: list(d.values())[1] + 1,  # which reversing three keys does not show
    ],
)
def test_keys_keep_their_order_where_the_answer_depends_on_it(walk, x, tmp_path):
    example = {"a": x, "b": 2 * x, "c": 3 * x}
    other = {key: example[key] for key in "bac"}
    as_mapping = optimized(walk, example)
    as_keywords = fb.optimize(lambda **d: walk(d), (), example)
    for fast, call in ((as_mapping, lambda f, d: f(d)), (as_keywords, lambda f, d: f(**d))):
        fast.save(tmp_path / "model.fused")
        for model in (fast, fb.load(tmp_path / "model.fused")):
            assert_same(call(model, example), walk(example))
            with pytest.raises(fb.InputError, match=r"depends on the order of .*'a', 'b', 'c'"):
                call(model, other)


def test_any_order_serves_a_walk_whose_answer_is_the_same():
    def walk(d):
        return {key: x * len(key) for key, x in d.items()}, sum(d.values())

    example, other = {"a": X, "bb": Y}, {"bb": X, "a": Y}
    torch.testing.assert_close(fb.optimize(walk, example)(other), walk(other))
    fast = fb.optimize(lambda **d: walk(d), (), example)
    torch.testing.assert_close(fast(**other), walk(other))


Point = namedtuple("Point", "x y")


@dataclass(frozen=True, slots=True)
class Batch:
    point: Point
    extras: list
    scale: float = 2.0


def test_nested_records():
    def function(batch):
        return (batch.point.x - batch.point.y) * batch.scale + batch.extras[0][7]

    fast = optimized(function, *(Batch(Point(x, -x), [{7: x}]) for x in rows(1, 5)))
    names = [spec.name for spec in fast.inputs]
    assert names == ["batch.point.x", "batch.point.y", "batch.extras.0.7"]
    with pytest.raises(fb.InputError, match=r"'batch\.extras' must be a tuple or list of 1, got 2"):
        fast(Batch(Point(X, Y), [{7: X}, {7: X}]))
    with pytest.raises(fb.InputError, match="'batch' lacks the attribute 'point'"):
        fast(X)


def test_list_or_named_tuple_as_the_example_is_one_argument():
    optimized(torch.cat, [X, Y], [Y, X[:2]])
    optimized(lambda point: point.x - point.y, Point(X, Y), Point(Y, X))
