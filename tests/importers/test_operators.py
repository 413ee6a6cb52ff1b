"""Any exportable model gives eager's answer, whatever stays in torch."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import fusion_backend as fb
from tests.eager import assert_like_eager, assert_same, optimized, rows
from tests.helpers import Lambda, randomise


@torch.library.custom_op("fusion_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


@torch.library.custom_op("fusion_tests::negate_", mutates_args=("x",))
def negate_(x: torch.Tensor) -> None:
    x.neg_()


@torch.library.custom_op("fusion_tests::flat", mutates_args=())
def flat(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1).clone()


triple.register_fake(torch.empty_like)
flat.register_fake(lambda x: x.new_empty(x.numel()))


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x / 2


def custom_in_place(x):
    y = x + 1
    negate_(y)
    return y


def sliced_by_value(x):
    count = (x[:, 0] > 0).sum().item()
    return x[:count] * 2


def masked_assignment(x):
    y = x.clone()
    y[y < 0] = 0
    y[:, 1] += 1
    return y


def with_gradients_on(x):
    with torch.enable_grad():
        return (x * 2).sin()


def with_autocast(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return x @ torch.ones(4, 2)


def loop(x):
    def step(count, y):
        return count + 1, y * 2

    return torch.while_loop(lambda count, y: count < 3, step, (torch.tensor(0), x))[1]


FUNCTIONS = {
    "cummax": lambda x: (x + 1).cummax(-1),
    "max with indices": lambda x: x.max(1),
    "nonzero": lambda x: (x > 0).nonzero() + 1,
    "masked select": lambda x: x[x > 0].exp().sum(),
    "rows by mask": lambda x: x[x[:, 0] > 0].view(-1, 2, 2).softmax(-1),
    "nothing selected": lambda x: x[x > 100] * 2,
    "two selections": lambda x: torch.cat([x[x > 0], x[x < -1]]).neg(),
    "where": lambda x: torch.where(x > 0),
    "unique": lambda x: x.round().unique(return_counts=True),
    "repeat by counts": lambda x: x.repeat_interleave((x[:, 0] > 0) + 1, dim=0) + 1,
    "item": lambda x: x * x.max().item(),
    "item returned": lambda x: (x.argmax().item(), x + 1),
    "item as a size": lambda x: torch.ones(x.argmax().item() + 1) * 2,
    "count returned": lambda x: x[x > 0].shape[0],
    "slice by value": sliced_by_value,
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + 1,
    "cond on a size": lambda x: torch.cond(x.shape[0] > 4, torch.sin, torch.cos, (x,)),
    "while loop": loop,
    "random": lambda x: x + torch.randn_like(x) - torch.randn_like(x),
    "random unread": lambda x: (torch.rand(3), x + torch.rand(4))[1],
    "random in place": lambda x: torch.empty_like(x).uniform_() + x,
    "custom op": lambda x: triple(x + 1).relu(),
    "custom op in place": custom_in_place,
    "autograd function": lambda x: Halve.apply(x) + 1,
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x).conj() * 2),
    "complex result": lambda x: torch.view_as_complex(x.reshape(-1, 2, 2)) * 1j,
    "half": lambda x: (x.half() * 0.1).t(),
    "bfloat16": lambda x: (x.bfloat16() + 1, x.bfloat16().float()),
    "bits": lambda x: x.view(torch.int32) >> 3,
    "masked assignment": masked_assignment,
    "gradients on": with_gradients_on,
    "autocast": with_autocast,
    "vmap": lambda x: torch.vmap(torch.dot)(x, x),
    "einsum": lambda x: torch.einsum("ij,kj->ik", x, x),
    "interpolate": lambda x: functional.interpolate(x[None, None], scale_factor=1.5),
    "one hot": lambda x: functional.one_hot(x.argmax(1), 4),
    "sizes as numbers": lambda x: (x / x.shape[0] ** 0.5, x.shape, x.shape[0] > 2, x.numel() / 8),
    "sizes as a tensor": lambda x: torch.tensor([x.shape[0], 2]) + 1,
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_odd_function(name):
    torch.manual_seed(0)
    optimized(FUNCTIONS[name], *rows(3, 6, 2))


def change_by_strides(x):
    y = x.t().clone(memory_format=torch.contiguous_format)
    y.as_strided((2,), (2,), 1).add_(100)
    return y


def flat_in_a_branch(x):
    return torch.cond(x.sum() > 0, lambda y: y.view(-1) + 1, lambda y: y.view(-1) * 2, (x,))


READ_MEMORY = {
    "view": lambda x: x[x[:, 0] > 0].t().contiguous().view(-1),
    "custom op": lambda x: (flat(x.t().contiguous()), flat(x.contiguous())),
    "cond": lambda x: flat_in_a_branch(x.t().contiguous()),
    "strides": lambda x: x.contiguous().clone().as_strided((2,), (2,), 1),
    "strides in a part": lambda x: (x.contiguous() * 2)[1:].as_strided((2, 2), (1, 3)),
    "copy by strides": lambda x: torch.as_strided_copy(x.contiguous().clone(), (2,), (2,), 1),
    "change by strides": change_by_strides,
    "complex": lambda x: torch.view_as_complex(x.flatten()[1:5].clone().view(2, 2)),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", READ_MEMORY)
def test_operator_finds_memory_as_the_model_arranged_it(name):
    function, table = READ_MEMORY[name], torch.arange(-4.0, 20).view(6, 4)
    symbol = fb.capture(function, table[:4])
    for backend in ("ONEDNN", "NONE"):
        fast = symbol.bind(backend=backend)
        for x in (table[:4], table[2:], table[2:].t()):
            assert_same(fast(x), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2)[1:].as_strided((2, 2), (2, 1), 0),
        lambda x: (x * 2)[:1].as_strided((2, 4), (4, 1)),
        lambda x: torch.as_strided_copy((x * 2)[1:], (2,), (1,), 1),
    ],
)
def test_strides_that_leave_a_part_of_a_tensor_are_refused(function):
    with pytest.raises(fb.CaptureError, match="as_strided reads a part of a tensor"):
        fb.capture(function, torch.randn(3, 4))


def test_torch_runs_between_native_segments():
    model = Lambda(lambda x, a, b: b(a(x).cummax(-1).values), nn.Linear(4, 4), nn.Linear(4, 2))
    fast = optimized(randomise(model), *rows(2, 7, 0))
    assert fast.symbol.op_counts()["sg_onednn_fully_connected"] == 2
    reasons = {entry.op: entry.reason for entry in fast.report().torch_ops}
    assert reasons["aten.cummax.default"] == "we have no such op"


@pytest.mark.parametrize("name", ["cond", "item", "custom op", "half"])
def test_nodes_in_torch_can_be_pickled(name):
    fast = pickle.loads(pickle.dumps(fb.optimize(FUNCTIONS[name], torch.randn(3, 4))))
    assert_like_eager(fast, FUNCTIONS[name], torch.randn(5, 4))


def test_generator_of_the_models_own_is_refused():
    def noisy(x):
        return x + torch.randn(4, generator=torch.Generator().manual_seed(3))

    with pytest.raises(fb.CaptureError, match="generator of its own"):
        fb.capture(noisy, torch.randn(2, 4))


def test_assertion_on_values_is_kept():
    def checked(x):
        torch._assert_async((x > 0).all(), "not positive")
        return x.log()

    fast = optimized(checked, torch.ones(2, 4))
    with pytest.raises(RuntimeError, match="not positive"):
        fast(-torch.ones(2, 4))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layer_takes_any_batch_and_length(layer):
    model = layer(4, 3, num_layers=2, batch_first=True, bidirectional=True).eval()
    optimized(model, torch.randn(1, 5, 4), torch.randn(3, 5, 4), torch.randn(2, 9, 4))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.complex64])
def test_layer_of_another_dtype(dtype):
    model = nn.Sequential(nn.Linear(4, 3, dtype=dtype), nn.Tanh()).eval()
    fast = optimized(model, *(x.to(dtype) for x in rows(2, 5)))
    assert fast.inputs[0].dtype == str(dtype).removeprefix("torch.")


def test_integer_layer():
    model = Lambda(lambda x, w: functional.linear(x, w).relu(), torch.randint(-9, 9, (3, 4)))
    optimized(model, torch.randint(2**40, (2, 4)), torch.randint(9, (5, 4)))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_layer_without_inputs():
    optimized(randomise(nn.Linear(0, 1)), *rows(2, 5, width=0))


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_max_norm_and_padding_leave_the_table_alone(layer):
    model = randomise(layer(9, 4, max_norm=0.6, padding_idx=2))
    before = model.weight.clone()
    fast = fb.optimize(model, torch.tensor([[0, 1], [2, 3]]))
    assert torch.equal(model.weight, before)
    assert_like_eager(fast, model, torch.arange(9).view(3, 3))
