import pytest
import torch

from fusion_backend import native
from fusion_backend.fallback import recurrent
from fusion_backend.ops.recurrent import GATES
from fusion_backend.runtime.lowering.layers.panels import _pack
from tests.native.harness import Slots, assert_close, lay_out


@pytest.mark.parametrize(("rows", "units"), [(3, 5), (41, 21), (2, 210)])
@pytest.mark.parametrize("cell", ["tanh", "relu", "gru", "lstm", "projected"])
def test_each_row_stops_at_its_length(threads, cell, rows, units):
    op = {"gru": "gru", "lstm": "lstm", "projected": "lstm"}.get(cell, "rnn")
    columns, width = GATES[op] * units, units - 2 * (cell == "projected")
    gates, bias = lay_out(torch.randn(rows, 4, columns), "padded"), torch.randn(columns)
    weight = torch.randn(columns, width) / width**0.5
    projection = [torch.randn(width, units) / units**0.5] if cell == "projected" else []
    states = [torch.randn(rows, n) for n in (width, units)[: 1 + (op == "lstm")]]
    lengths, attrs = torch.randint(1, 5, (rows,)), {"activation": cell} if op == "rnn" else {}
    for reverse in (False, True):
        slots = Slots()
        panels, projected, *_ = (
            *(
                slots(torch.from_numpy(_pack(x.numpy(), native.panel_width())))
                for x in (weight, *projection)
            ),
            None,
        )
        out = slots.out((rows, 4, width), layout="padded")
        pairs = [
            (slots(lay_out(x, "reversed")), slots.out(x.shape, layout="padded")) for x in states
        ]
        operands = slots(gates), panels, slots(bias), projected, slots(lengths)
        step = native.recurrent(
            attrs.get("activation", op), *operands, reverse, pairs, out, threads
        )
        expected = getattr(recurrent, op)(
            gates, weight, bias, *states, lengths, *projection, reverse=reverse, **attrs
        )
        assert_close(slots.run(step), list(expected), atol=1e-5)
