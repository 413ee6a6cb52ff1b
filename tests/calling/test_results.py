"""The result has the model's own structure, and belongs to the caller."""

from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fusion_backend as fb
from tests.eager import assert_same, optimized, rows
from tests.helpers import Lambda, randomise

Scores = namedtuple("Scores", "low high")


@dataclass(frozen=True)
class Prediction:
    value: torch.Tensor
    label: str = "score"


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: x + 1, ["output_0"]),
        (lambda x: (x + 1,), ["output_0"]),
        (lambda x: [x + 1, None, (x - 1, 3, "text")], ["output_0", "output_1"]),
        (lambda x: {"b": x + 1, "a": {"c": [x - 1]}}, ["b", "a.c.0"]),
        (lambda x: OrderedDict(b=x + 1, a=x - 1), ["b", "a"]),
        (lambda x: Scores(x - 1, x + 1), ["low", "high"]),
        (lambda x: x.max(1), ["values", "indices"]),
        (lambda x: Prediction(x + 1), ["value"]),
        (lambda x: SimpleNamespace(value=x + 1, count=x.shape[0]), ["value", "count"]),
        (lambda x: None, []),
    ],
)
def test_structure_and_names(function, names):
    assert [spec.name for spec in optimized(function, *rows(2, 3)).outputs] == names


def test_mapping_that_cannot_be_made_again_becomes_a_dict():
    x = torch.ones(2)
    assert_same(fb.optimize(lambda x: defaultdict(list, y=x + 1), x)(x), {"y": x + 1})


class Slotted:
    __slots__ = ("items",)

    def __init__(self, items):
        self.items = items


@pytest.mark.parametrize("holder", [deque, set, Slotted, lambda items: (x for x in items)])
def test_holder_that_cannot_be_made_again_is_refused(holder):
    with pytest.raises(fb.CaptureError, match=f"tensors in a {type(holder([])).__name__}"):
        fb.capture(lambda x: (x + 1, holder([x * 2])), torch.ones(2))


@pytest.mark.parametrize("backend", ["ONEDNN", "NONE"])
def test_no_output_shares_memory_with_anything(backend):
    def function(x, table):
        y = x + x
        return y, y, y, y[0], x, x[:, 1:], table, table[0], [1, 2]

    model, x = Lambda(function, torch.randn(2, 4)), torch.randn(3, 4)
    fast, expected = optimized(model, x, backend=backend), model(x.clone())
    first, second = fast(x), fast(x)
    for ours, theirs in zip(first[:-1], expected, strict=False):
        assert_same(ours, theirs)
        ours.fill_(99)
    first[-1].clear()
    assert_same(second, expected)
    assert_same(fast(x), expected)


def heads(x, a, b):
    return {"click": a(x), "buy": b(x), "both": (a(x) + b(x), x.shape[0])}


def test_output_names_prunes_the_work_too():
    model, x = randomise(Lambda(heads, nn.Linear(4, 2), nn.Linear(4, 2))), torch.randn(3, 4)
    fast = fb.optimize(model, x, output_names=["buy"])
    assert fast.symbol.op_counts() == {"sg_onednn_fully_connected": 1}
    assert_same(fast(x), {"buy": model(x)["buy"]})
    with pytest.raises(fb.CaptureError, match=r"no output 'clik'\. Did you mean click"):
        fb.capture(model, x, output_names=["clik"])
    with pytest.raises(fb.CaptureError, match="keeps no output"):
        fb.capture(model, x, output_names=[])


def test_pruned_outputs_keep_their_names_and_inputs_still_change():
    fast = fb.optimize(
        lambda x: (x + 1, Scores(x - 1, x.mul_(3) + 2), x + 3),
        torch.ones(2),
        output_names=["output_3", "1.high"],
    )
    assert [spec.name for spec in fast.outputs] == ["1.high", "output_3"]
    x = torch.ones(2)
    assert_same(fast(x), (Scores(None, torch.full([2], 5.0)), torch.full([2], 6.0)))
    assert x.tolist() == [3, 3]
