"""`Rooted`, as the author of a plugin meets it."""

import pytest
import torch

import fusion_backend as fb
from fusion_backend.plugin import Match, Rooted, apply, either_order
from fusion_backend.testing import check_fusion
from tests.helpers import reason_for


class Subtraction(Rooted):
    name = "subtraction"

    def match(self, root, graph):
        for x, negated in either_order(root, "add"):
            if negated.op == "neg":
                return Match([x, *negated.inputs], apply("sub", x, *negated.inputs))
        return None


def fused(pattern, model, inputs, **expect):
    fb.register_backend("UNDER_TEST", [pattern])
    return check_fusion(model, inputs, expect=expect, backend="UNDER_TEST")


@pytest.mark.parametrize("model", [lambda x, y: x + -y, lambda x, y: -y + x])
def test_either_order_of_operands_matches(model):
    fast = fused(Subtraction(), model, (torch.randn(3, 4), torch.randn(4)), sg_subtraction=1)
    assert fast.symbol.nodes[0].subgraph.op_counts() == {"neg": 1, "add": 1}


def test_other_dtypes_are_declined_until_the_class_lists_them():
    class OfIntegers(Subtraction):
        op, dtypes = "sg_minus", ("int64",)

    model, inputs = lambda x, y: x + -y, (torch.arange(4), torch.arange(4) * 3)
    fast = fused(Subtraction(), model, inputs, sg_subtraction=0)
    assert "it computes in int64" in reason_for(fast, "add")
    fused(OfIntegers(), model, inputs, sg_minus=1)


def test_match_that_lacks_an_operand_is_an_error_that_names_the_pattern():
    class Forgetful(Subtraction):
        def match(self, root, graph):
            found = super().match(root, graph)
            return found and Match(found.operands[:1], found.result)

    with pytest.raises(fb.FusionError, match=r"'subtraction' at add_0 lacks an operand.*'y'"):
        fused(Forgetful(), lambda x, y: x + -y, (torch.randn(4), torch.randn(4)))
