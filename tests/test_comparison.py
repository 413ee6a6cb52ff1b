import json

import pytest
import torch
from torch import nn

import fusion_backend as fb
from tests.helpers import Lambda, randomise


@pytest.fixture(scope="module")
def case():
    """The third layer takes a small difference of large numbers, which rounding destroys."""
    model = randomise(
        nn.Sequential(
            nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)
        )
    )
    with torch.no_grad():
        model[1].bias += 300
        model[2].weight -= model[2].weight.mean(1, keepdim=True)
    return model, torch.randn(32, 16)


def test_it_names_the_sensitive_layer_and_excluding_that_mends_the_result(case):
    model, x = case
    before = fb.compare(model, fb.optimize(model, x, precision="bfloat16"), x)
    assert before.worst.module_path == "2"
    assert f"added by {before.worst.node} (2)" in str(before)
    last = before.nodes[-1]
    assert last.added < 0.01 < 0.1 < last.so_far

    mended = fb.optimize(model, x, precision="bfloat16", exclude=[before.worst.module_path])
    after = fb.compare(model, mended, x)
    assert after.nodes[-1].so_far < 0.01
    assert after.nodes[-1].so_far == pytest.approx(
        float((mended(x) - model(x).detach()).norm() / model(x).detach().norm()), rel=0.05
    )
    assert json.loads(json.dumps(after.to_dict()))["nodes"][0]["module_path"] == "0"


def test_either_side_may_be_a_module_a_symbol_or_a_fused_model(case):
    model, x = case
    symbol = fb.capture(model, x)
    low = fb.amp.convert_symbol(symbol, "bfloat16")
    for reference in (symbol, symbol.bind()):
        assert fb.compare(reference, low, (x,)).worst.module_path == "2"
    assert fb.compare(low, model, x).worst.added > 0.1
    assert fb.compare(model, symbol.bind(), None, {"input": x}).worst.added < 1e-3


def test_nodes_with_several_results_and_torch_ops_between():
    def forward(ids, a, b, fc):
        rows = a(ids).flatten(1)
        return fc(rows).cummax(-1).values + b(ids).sum(1)

    model = Lambda(forward, nn.Embedding(9, 4), nn.Embedding(9, 3), nn.Linear(8, 3))
    ids = torch.randint(9, (5, 2))
    rows = list(fb.compare(model, fb.optimize(model, ids, precision="float16"), ids))
    assert [row.module_path for row in rows if row.added > 1e-6] == ["part_2"]


def test_unrelated_models_are_refused():
    with pytest.raises(fb.FusionError, match="are they one model"):
        fb.compare(lambda x: x.exp(), lambda x: x.sin(), torch.randn(3))


def test_a_symbol_runs_with_its_own_safe_accumulation():
    x = torch.tensor([1e8, 1, -1e8]).repeat(1000)
    safe = fb.capture(lambda x: x.sum(), x, safe_accumulation=True)
    assert fb.compare(safe.bind(), safe, x).worst.added == 0


def test_nodes_are_paired_where_common_ones_were_not_merged():
    def forward(x):
        return x.exp(), x.exp(), (x + 1).exp()

    x = torch.randn(5)
    rows = fb.compare(forward, fb.optimize(forward, x, node_elimination=False), x)
    assert len(rows.nodes) == 3
    assert rows.worst.added < 1e-6


def test_a_bad_id_gets_the_error_of_a_call():
    symbol = fb.capture(nn.Embedding(3, 2).eval(), torch.tensor([0, 1]))
    with pytest.raises(fb.IdOutOfRangeError, match="id 7 is outside table"):
        fb.compare(symbol, symbol.bind(), torch.tensor([0, 7]))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e4m3fn])
def test_an_input_and_a_state_of_a_dtype_that_only_torch_has(dtype):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.ones(3).to(dtype))

        def forward(self, x):
            before, now = (y.to(torch.complex64).abs() for y in (self.last, x))
            self.last.copy_(x)
            return now - before

    model, x = Model().eval(), torch.randn(3).to(dtype)
    assert fb.compare(model, fb.optimize(model, x), x).worst.added < 1e-6
