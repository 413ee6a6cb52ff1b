"""A large buffer of which a call changes few parts is written in place."""

import copy
import itertools

import numpy as np
import pytest
import torch

import fusion_backend as fb
from fusion_backend.runtime.state import in_place
from tests.helpers import Lambda
from tests.process.test_interrupts import is_interrupted


@pytest.fixture(autouse=True)
def every_buffer_is_large(monkeypatch):
    monkeypatch.setattr(in_place, "LARGE_BYTES", 1)


def read_write_read(ids, x, table, other):
    table[ids] = 0.9 * table[ids] + x[:1]
    return table[ids - 1], table


def by_every_operator(ids, x, table, other):
    table.index_add_(0, ids.abs(), x)
    before = table.sum(0)
    table.index_fill_(1, ids[:1] % 4, 2.0)
    table.scatter_reduce_(0, (ids[:, None] + torch.arange(4)) % 20, x, "amax")
    table.index_put_((ids, ids % 4), x[:, 0], accumulate=True)
    return before, before, x


def by_slices(ids, x, table, other):
    table[2] = x[0]
    table[4] += 1
    table[:3] = table[5:8] * 2
    table[-2:, 1:3] = 7
    table[10 : 10 + len(x)] = x
    return table[ids]


def through_views(ids, x, table, other):
    other[1, :, ids % 5] = x[:1].T
    table[ids, 1:3] = x[:1, :2]
    table.T[3, ids] = other[1, 0, 0]
    return other[1].sum(0), table[3]


def with_a_whole_change(ids, x, table, other):
    table[other[0, 0, 0].abs().long().view(1) % 20] = x[:1]
    other += 1
    x.neg_()
    return table.amax(0)


def reads_the_old_value_last(ids, x, table, other):
    old = table.clone()
    table[ids] = x[:1]
    return old[table[0].argmax().view(1)] + table[ids]


def shifts(ids, x, table, other):
    table.copy_(torch.cat([table[1:], x[:1]]))
    return table[ids]


def make(function, dtype=torch.float32):
    model = Lambda(function, torch.randn(20, 4).to(dtype), torch.randn(2, 4, 5))
    example = torch.tensor([1, 7, 3]), torch.randn(3, 4).to(dtype)
    batch = {0: torch.export.Dim("batch", max=9)}
    return model, fb.optimize(model, example, dynamic_shapes={"inputs": (batch, batch)})


def writes(fast):
    return [x for x in fast.report().kernels if x.detail == "written in place"]


def assert_same_state(fast, model):
    names = [node.name for node in fast.symbol._graph.inputs[2:]]
    for name, array in zip(names, fast._snapshot()[1], strict=True):
        np.testing.assert_allclose(array.astype("f"), getattr(model, name).float(), 1e-5, 1e-6)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("function", "count"),
    [
        (read_write_read, 1),
        (by_every_operator, 4),
        (by_slices, 5),
        (through_views, 3),
        (with_a_whole_change, 1),
        (reads_the_old_value_last, 0),
        (shifts, 0),
    ],
)
def test_calls_and_state_are_eagers(function, count):
    model, fast = make(function)
    for ids in ([4, -2, 4, 9], [0, 19], [5, 6, 7]):
        ids, x = torch.tensor(ids), torch.randn(len(ids), 4)
        ours = fast(ids, own := x.clone())
        expected = copy.deepcopy(model(ids, x))
        fast.warmup(ids, x.clone())
        torch.testing.assert_close((ours, own), (expected, x))
        assert_same_state(fast, model)
    assert (len(writes(fast)), fast.report().torch_ops) == (count, [])


def test_in_bfloat16():
    def write(ids, x, table, other):
        table[ids] = x
        return table[ids + 1]

    model, fast = make(write, torch.bfloat16)
    call = torch.tensor([3, 4]), torch.randn(2, 4).bfloat16()
    assert torch.equal(fast(*call), model(*call))
    assert writes(fast)


@pytest.fixture
def memory():
    return make(read_write_read)


def test_a_bad_id_changes_nothing_and_updates_and_files_have_the_state(memory, tmp_path):
    (model, fast), x = memory, torch.ones(2, 4)
    with pytest.raises(fb.IdOutOfRangeError, match="-21"):  # in the read that follows the write
        fast(torch.tensor([3, -20]), x)
    fast.profile(torch.tensor([3, 4]), x)
    fast.update_rows("part_0", [3], model.part_0[3:4].fill_(5))
    assert_same_state(fast, model)

    ids = torch.tensor([3, 8])
    fast(ids.numpy(), x.numpy()), model(ids, x)
    fast.save(tmp_path / "model.fused")
    twins, expected = [fb.load(tmp_path / "model.fused"), copy.deepcopy(fast), fast], model(ids, x)
    for twin in twins:
        torch.testing.assert_close(twin(ids, x), expected)


def test_a_write_names_its_bad_id():
    model, fast = make(lambda ids, x, table, _: table.index_add_(0, ids, x)[0])
    for bad in (20, -1):
        with pytest.raises(fb.IdOutOfRangeError, match=f"index {bad} is outside axis 0 of size 20"):
            fast(torch.tensor([0, bad]), torch.ones(2, 4))
    assert_same_state(fast, model)


def test_an_interrupted_call_changes_all_or_nothing():
    def count(ids, x, table, other):
        table[ids] += 1
        table[0] += 1
        other += 1
        return x

    model, fast = make(count)
    fast.update_weights({name: 0 * x for name, x in model.state_dict().items()})
    call = np.array([5, 6]), np.ones((2, 4), "float32")
    fast(*call)
    for at in itertools.count(step=7):
        if not is_interrupted(lambda: fast(*call), at):
            break
        fast(*call)
        table, other = fast._snapshot()[1]
        assert table[0, 0] == table[5, 0] == other[0, 0, 0]
    assert at > 0
