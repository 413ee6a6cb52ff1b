import inspect

import numpy as np
import pytest

from fusion_backend import InputError
from fusion_backend.calling.arguments import Arguments, Entries, Fields, Frozen, Items, Tensor
from fusion_backend.calling.shapes import Limits, Range, TensorSpec
from fusion_backend.calling.values import as_call, conform, made_up
from fusion_backend.graph import Dim, dims


def spec(dtype):
    return TensorSpec("x", dtype, (Dim("d0"),))


@pytest.mark.parametrize("given", ["<f8", ">f4", ">i8", "u1", "f2", "?"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_numbers_that_fit_take_the_inputs_dtype(given, dtype):
    array = conform(spec(dtype), np.array([[1, 0], [1, 1]], given, order="F"))
    assert (array.dtype.name, array.dtype.isnative, array.flags.c_contiguous) == (dtype, True, True)
    assert array.tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("dtype", "data", "message"),
    [
        ("int64", [1, 2.5], r"has 2.5 at \[1\], which int64 cannot hold"),
        ("int64", [float("nan")], "has nan"),
        ("int64", [2**63], "int64 cannot hold"),
        ("int64", [2.0**63], "int64 cannot hold"),
        ("uint8", [-1], "has -1"),
        ("bool", [[0, 2]], r"has 2 at \[0, 1\]"),
        ("float32", [1e300], "float32 cannot hold"),
        ("float32", [1, "2"], "holds text"),
    ],
)
def test_a_value_that_would_change_is_refused(dtype, data, message):
    with pytest.raises(InputError, match=f"input 'x' .*{message}"):
        conform(spec(dtype), np.array(data))


def test_floats_are_rounded_and_stay_nan_or_infinite():
    array = conform(spec("float32"), np.array([0.1, np.nan, -np.inf]))
    np.testing.assert_array_equal(array, np.float32([0.1, np.nan, -np.inf]))


def test_made_up_inputs_keep_to_ranges_and_conditions():
    limits = Limits(
        (TensorSpec("x", "int64", (Dim("d0"), Dim("d1"), Dim("d1") + 1, 3)),),
        {"d0": Range(), "d1": Range(5)},
        (dims.parse("d1 % 16 == 0"),),
    )
    assert made_up(limits)[0].shape == (1, 16, 17, 3)
    assert made_up(limits, {"d0": 7})[0].shape == (7, 16, 17, 3)
    with pytest.raises(InputError, match="such as 16 or 32"):
        made_up(limits, {"d1": 20})


def test_made_up_inputs_have_one_row_of_the_traced_size():
    ranges = {"d0": Range(traced=8), "d1": Range(traced=224)}
    limits = Limits((TensorSpec("x", "float32", (Dim("d0"), Dim("d1"))),), ranges)
    assert made_up(limits)[0].shape == (1, 224)


def test_a_call_is_made_from_flat_tensors():
    given = {
        "a": Entries("a", {"k": Tensor("a.k"), 2: Items("a.2", (Tensor("a.2.0"),))}),
        "rest.0": Fields("rest.0", {"f": Tensor("rest.0.f")}),
        "mode": Frozen("mode", "sum"),
        "extra": Tensor("extra"),
    }
    arguments = Arguments(inspect.signature(lambda a, /, *rest, mode, **more: None), given)
    assert arguments.read(*as_call(arguments, [1, 2, 3, 4])) == [1, 2, 3, 4]
    skipping = Arguments(inspect.signature(lambda a=None, b=None: None), {"b": Tensor("b")})
    assert as_call(skipping, [1]) == ((), {"b": 1})
