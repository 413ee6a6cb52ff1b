"""Eager as the oracle, for results of any structure."""

import copy
import dataclasses
from collections.abc import Mapping

import torch

import fusion_backend as fb


def assert_same(ours, theirs):
    """The same types, keys and values all the way down."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        close = {"rtol": 1e-4, "atol": 1e-5} if theirs.dtype == torch.float32 else {}
        torch.testing.assert_close(ours, theirs, equal_nan=True, **close)
    elif isinstance(theirs, Mapping):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, tuple | list):
        for our, their in zip(ours, theirs, strict=True):
            assert_same(our, their)
    elif dataclasses.is_dataclass(theirs):
        for field in dataclasses.fields(theirs):
            assert_same(getattr(ours, field.name), getattr(theirs, field.name))
    elif _has_attributes(theirs):
        assert_same(vars(ours), vars(theirs))
    else:
        assert ours == theirs


def _has_attributes(value):
    return not callable(value) and bool(getattr(value, "__dict__", None))


def assert_like_eager(fast, model, *args, **kwargs):
    """Both give the same result, and leave their inputs the same."""
    ours, theirs = copy.deepcopy((args, kwargs)), copy.deepcopy((args, kwargs))
    with torch.no_grad():
        torch.manual_seed(1)
        expected = model(*theirs[0], **theirs[1])
        torch.manual_seed(1)
        assert_same(fast(*ours[0], **ours[1]), expected)
    assert_same(ours, theirs)


def optimized(model, *calls, **options):
    """Optimize on the first of `calls`, and compare with eager on all."""
    fast = fb.optimize(model, calls[0], **options)
    for call in calls:
        assert_like_eager(fast, model, *(call if type(call) is tuple else (call,)))
    return fast


def rows(*batches, width=4):
    return [torch.randn(batch, width) for batch in batches]
