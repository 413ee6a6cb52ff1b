"""What the tests of the patterns share."""

import math

import torch

from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, randomise

FC, CONV = "sg_onednn_fully_connected", "sg_onednn_conv"


def check(function, *parts, inputs, sizes=((3,), (1,), (17,)), **arguments):
    """`check_fusion` of `function(*inputs(*size), *parts)`. The first size is the example's.

    The last size runs again with a NaN and with each infinity in a sample of its own, unless
    `special` says which values to plant.
    """
    torch.manual_seed(0)
    model = randomise(Lambda(function, *parts))
    example, *others = (as_tuple(inputs(*size)) for size in sizes)
    if special := arguments.pop("special", (math.nan, math.inf, -math.inf)):
        others.append(planted(as_tuple(inputs(*sizes[-1])), special))
    return check_fusion(model, example, other_inputs=others, **arguments)


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def planted(inputs, values):
    first, *others = inputs
    first = first.clone()
    for sample, value in zip(first, values, strict=False):
        if first.is_floating_point():
            sample[(-1,) * sample.dim()] = value
    return (first, *others)


def rows(*shapes):
    """Inputs of these shapes, behind a batch axis."""
    return lambda batch: tuple(torch.randn(batch, *shape) for shape in shapes)


def only(fast, op):
    """The one node of `op`."""
    (node,) = (node for node in fast.symbol.nodes if node.op == op)
    return node


def assert_one_node(fast):
    """Nothing but views is left beside the fused node."""
    assert sum(node.kind != "view" for node in fast.symbol.nodes) == 1, str(fast.symbol)


def each(cases):
    """Arguments for `parametrize`, from cases by their names."""
    return {"argvalues": list(cases.values()), "ids": list(cases)}
