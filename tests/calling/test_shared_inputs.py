import copy
import json

import numpy as np
import pytest
import safetensors
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.runtime import memory
from tests.helpers import needs_onednn, randomise

pytestmark = needs_onednn


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8)
        self.top = nn.Sequential(nn.Linear(27, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, user_ids, user_age, item):
        return self.top(torch.cat([self.table(user_ids).flatten(1), self.table(item), user_age], 1))


def request(rows):
    return torch.randint(20, (1, 2)), torch.randn(1, 3), torch.randint(20, (rows,))


def repeated(ids, age, item):
    return ids.repeat(len(item), 1), age.repeat(len(item), 1), item


@pytest.fixture(scope="module")
def model():
    return randomise(Ranker()).requires_grad_(False)


@pytest.fixture(scope="module")
def symbol(model):
    return fb.capture(model, repeated(*request(4)), shared_inputs=["user_*"])


def assert_answers(fast, model, **tolerance):
    for rows in (0, 1, 7, 7, 100):
        ids, age, item = request(rows)
        whole = repeated(ids, age, item)
        for call in [(ids, age, item), whole, (ids, *whole[1:])]:
            torch.testing.assert_close(fast(*call), model(*whole), **tolerance)


@pytest.mark.parametrize("backend", ["ONEDNN", "NONE"])
def test_one_row_stands_for_all(symbol, model, backend):
    fast = symbol.bind(backend=backend)
    assert [x.shared for x in fast.inputs] == [True, True, False]
    assert_answers(fast, model)


def test_rows_that_differ_work_as_ever_and_are_bound_on_demand(symbol, model):
    fast = symbol.bind()
    answer = fast(*(x.numpy() for x in request(5)))
    assert isinstance(answer, np.ndarray)
    assert len(fast._context.graphs) == 1
    assert "top.0 is split" in str(fast.report())
    call = torch.randint(20, (5, 2)), torch.randn(5, 3), torch.randint(20, (5,))
    torch.testing.assert_close(fast(*call), model(*call))


def test_columns_of_other_widths_than_the_examples(symbol, model):
    ids, age, item = torch.randint(20, (1, 1)), torch.randn(1, 11), torch.randint(20, (5,))
    torch.testing.assert_close(symbol.bind()(ids, age, item), model(*repeated(ids, age, item)))


def test_a_large_call_runs_in_pieces(symbol, model, monkeypatch):
    monkeypatch.setattr(memory, "MAX_ARENA_BYTES", 20_000)
    fast, call = symbol.bind(), request(1000)
    torch.testing.assert_close(fast(*call), model(*repeated(*call)))
    assert len(fast.profile(*call).steps) > 2 * len(fast.report().kernels)


def test_verified(symbol, model, monkeypatch):
    monkeypatch.setenv("FUSION_VERIFY", "1")
    assert_answers(symbol.bind(), model)


@pytest.mark.parametrize(("precision", "note"), [("bfloat16", "is split"), ("int8", "in int8")])
def test_low_precision(model, precision, note):
    data = [request(50) for _ in range(20)] if precision == "int8" else None
    example = repeated(*request(4))
    fast = fb.optimize(model, example, shared_inputs="user_*", precision=precision, calib_data=data)
    assert_answers(fast, model, atol=0.1, rtol=0)
    assert note in str(fast.report().notes)


def test_saved_in_version_2(symbol, model, tmp_path):
    symbol.bind().save(path := tmp_path / "ranker.fused")
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["version"] == "2"
        assert json.loads(file.metadata()["model"])["interface"]["inputs"][0]["shared"]
    assert_answers(fb.load(path), model)


def test_both_programs_take_updates(symbol, model):
    fast, model = symbol.bind(), copy.deepcopy(model)
    assert_answers(fast, model)
    for ids in ([3], range(20)):
        model.table.weight[list(ids)] = rows = torch.randn(len(ids), 8)
        fast.update_rows("table.weight", list(ids), rows)
        assert_answers(fast, model)
    fast.update_weights(randomise(model, seed=1).state_dict())
    assert_answers(fast, model)


def test_neither_one_row_nor_all(symbol):
    ids, age, item = request(5)
    with pytest.raises(fb.InputError, match=r"'user_age' has 3 rows; expected 1, or .* 5"):
        symbol.bind()(ids, age.repeat(3, 1), item)


def test_bad_id_in_the_shared_row(symbol):
    ids, age, item = request(5)
    ids[0, 1] = 20
    with pytest.raises(IndexError, match="input 'user_ids', row 0, column 1: id 20"):
        symbol.bind()(ids, age, item)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["user_id"], "'user_id' names no input. Did you mean user_ids"),
        (["*"], "no input that is not shared must have as many rows"),
        ([0], "expected names of inputs"),
    ],
)
def test_names_that_cannot_be_shared(model, names, message):
    with pytest.raises(ValueError, match=message):
        fb.capture(model, repeated(*request(4)), shared_inputs=names)


def test_an_input_that_the_model_writes_to_cannot_be_shared():
    with pytest.raises(ValueError, match="writes to input 'x'"):
        fb.capture(lambda x, y: x.add_(y), tuple(torch.randn(2, 3, 4)), shared_inputs=["x"])
