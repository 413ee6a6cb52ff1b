"""In-place ops: on values with live views, on inputs, and on buffers."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import fusion_backend as fb
from tests.eager import assert_like_eager, assert_same, optimized, rows
from tests.helpers import Lambda, randomise


def view_taken_before(x, fc):
    y = fc(x)
    view = y[:, :2]
    y.relu_()
    return view + 1


def change_through_a_view(x, fc):
    y = fc(x)
    y.t()[1].add_(5)
    return y


def read_before_and_after(x, fc):
    y = fc(x)
    before = y * 2
    y.add_(1)
    return before, y * 2


def change_one_of_two_equal_values(x, fc):
    a, b = fc(x), fc(x)
    a.mul_(2)
    return a, b


def change_a_piece(x, fc):
    y = fc(x)
    left, right = y.chunk(2, dim=1)
    left.sigmoid_()
    return y, right


def change_through_a_no_op(x, fc):
    y = fc(x)
    nn.functional.dropout(y.float(), training=False).detach().neg_()
    return y


def fill_a_new_tensor(x, fc):
    y = torch.zeros(x.shape[0], 6)
    y[:, 1:5] = fc(x)
    return y


def change_a_literal(x, fc):
    total = torch.tensor([1.0, 2.0, 3.0, 4.0])
    total += fc(x).sum(0)
    return total


def change_the_shape(x, fc):
    y = fc(x)
    y.unsqueeze_(0)
    return y.transpose_(1, 2) + 1


def write_to_out(x, fc):
    y = torch.empty_like(x)
    torch.add(fc(x), 1, out=y)
    return y


def mix_dtypes(x, fc):
    return fc(x).add_(x.double())


def change_a_list(x, fc):
    a, b = fc(x), x * 2
    torch._foreach_add_([a, b], 1)
    return a, b


def change_the_input(x, fc):
    return fc(x.relu_())


def change_part_of_the_input(x, fc):
    x[:, 0] = fc(x)[:, 1]
    return x


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "function",
    [
        view_taken_before,
        change_through_a_view,
        read_before_and_after,
        change_one_of_two_equal_values,
        change_a_piece,
        change_through_a_no_op,
        fill_a_new_tensor,
        change_a_literal,
        change_the_shape,
        write_to_out,
        mix_dtypes,
        change_a_list,
        change_the_input,
        change_part_of_the_input,
    ],
)
def test_every_reader_sees_what_it_would_in_eager(function):
    optimized(randomise(Lambda(function, nn.Linear(4, 4))), *rows(3, 5, 3))


def test_activation_in_place_still_fuses():
    model = randomise(nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)))
    assert optimized(model, *rows(2)).symbol.op_counts() == {"sg_onednn_fully_connected": 1}


@pytest.fixture(scope="module")
def doubles_its_input():
    example = torch.ones(2, 4), torch.ones(2, 4)
    fast = fb.optimize(lambda x, y: x.mul_(2) + y, example)
    assert example[0].eq(1).all()
    return fast


def test_changed_input_may_be_strided_or_numpy(doubles_its_input):
    table = torch.ones(3, 8)
    doubles_its_input(table[:, ::2], table[:, 1::2])
    assert table.tolist() == [[2, 1] * 4] * 3
    array = np.ones((3, 4), "float32")
    doubles_its_input(array, array.copy())
    assert (array == 2).all()


def test_warmup_and_profile_change_no_input(doubles_its_input):
    x = torch.ones(2, 4)
    doubles_its_input.warmup(x, x.clone())
    doubles_its_input.profile(x, x.clone())
    assert x.eq(1).all()


def test_changed_input_must_be_writable_and_apart(doubles_its_input):
    array = np.ones((3, 4), "float32")
    with pytest.raises(fb.InputError, match="'x', which shares memory with input 'y'"):
        doubles_its_input(array, array)
    with pytest.raises(fb.InputError, match="'x' is read-only"):
        doubles_its_input(np.broadcast_to(array[0], (3, 4)), array.copy())
    assert (array == 1).all()


class Running(nn.Module):
    def __init__(self, in_place=True):
        super().__init__()
        self.in_place = in_place
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        if self.in_place:
            self.total += x.sum(0)
        else:
            self.total = self.total + x.sum(0)
        return x + self.total


@pytest.mark.parametrize("in_place", [True, False])
def test_buffer_carries_state_from_call_to_call(in_place):
    model = Running(in_place)
    fast = fb.optimize(model, torch.ones(1, 4))
    assert not model.total.any()
    for x in rows(2, 3, 2):
        assert_like_eager(fast, model, x)


def test_each_copy_and_each_binding_has_its_own_state():
    x = torch.ones(1, 4)
    symbol = fb.capture(Running(), x)
    fast = symbol.bind()
    fast(x)
    twin = copy.deepcopy(fast)
    assert_same([fast(x), twin(x), symbol.bind()(x)], [x * 3, x * 3, x * 2])


def test_no_update_of_the_state_is_lost_between_threads():
    x = torch.ones(1, 4)
    fast = fb.optimize(Running(), x)
    with ThreadPoolExecutor(4) as pool:
        totals = sorted(result[0, 0].item() for result in pool.map(fast, [x] * 200))
    assert totals == list(range(2, 202))
