"""The kinds of model that capture takes, and what it leaves of them."""

import copy
import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import fusion_backend as fb
from tests.eager import assert_like_eager, assert_same, optimized, rows
from tests.helpers import Lambda, randomise


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        return self.fc(x).relu()

    def embed(self, x, scale=2.0):
        return self.fc(x) * scale


class Scorer:
    def __init__(self, tower):
        self.tower = tower

    def __call__(self, x):
        return self.tower(x) + 1


def weight_names(symbol):
    return {x.name for node in symbol.nodes for x in node.inputs if x.is_constant} - {""}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tower: tower,
        lambda tower: tower.embed,
        lambda tower: lambda x: tower(x) - 1,
        lambda tower: functools.partial(tower.embed, scale=3.0),
        lambda tower: torch.compile(tower, backend="eager"),
        Scorer,
    ],
    ids=["module", "method", "closure", "partial", "compiled", "object"],
)
def test_weights_keep_their_names_in_any_callable(wrap):
    model = wrap(randomise(Tower()))
    symbol = fb.capture(model, torch.randn(2, 4))
    assert weight_names(symbol) == {"fc.weight", "fc.bias"}
    assert symbol.nodes[0].module_path == "fc"
    assert_like_eager(symbol.bind(), model, torch.randn(5, 4))


def test_function_of_two_modules_and_a_tensor():
    user, item, shift = randomise(Tower()), randomise(Tower(), 1), torch.randn(3)
    optimized(lambda x: user(x) * item(x) + shift, *rows(2, 5))


def test_builtin_and_function_without_inputs():
    optimized(torch.sigmoid, *rows(2, 3))
    optimized(lambda: torch.arange(3) * 2, ())


@pytest.mark.parametrize("model", [3, Tower, None])
def test_what_is_no_model_is_refused(model):
    with pytest.raises(fb.CaptureError, match="expected a module, a function"):
        fb.capture(model, torch.randn(2, 4))


def test_example_that_does_not_fit():
    with pytest.raises(fb.InputError, match=r"does not fit.*'x'"):
        fb.capture(Tower())
    with pytest.raises(fb.CaptureError, match="the model itself fails on the example"):
        fb.capture(Tower(), torch.randn(2, 5))


def test_branch_on_values_names_the_ways_out():
    with pytest.raises(fb.CaptureError, match=r"torch\.cond.*torch\.compile"):
        fb.capture(lambda x: x + 1 if x.sum() > 0 else x, torch.ones(2))


def test_randomness_outside_torch_is_noticed():
    generator = np.random.default_rng(0)
    with pytest.raises(fb.CaptureError, match="randomness outside torch"):
        fb.capture(lambda x: x * generator.random(), torch.ones(2))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout(),
        nn.BatchNorm1d(4),
        nn.GRU(4, 4, 2, dropout=0.5),
        Lambda(lambda x: nn.functional.dropout(x, 0.5)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_training_mode_says_to_call_eval(layer):
    before = copy.deepcopy(layer.state_dict())
    for model in (layer.train(), lambda x: layer(x)):
        with pytest.raises(fb.CaptureError, match=r"eval\(\)"):
            fb.capture(model, torch.randn(3, 4))
    assert_same(layer.state_dict(), before)


def test_training_mode_is_fine_where_it_changes_nothing():
    model = Tower().train()
    optimized(model, *rows(2))
    assert model.training


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LazyLinear(3), "'weight' is not initialised"),
        (lambda: nn.Linear(4, 3, device="meta"), "'weight' is on meta"),
    ],
)
def test_weights_that_cannot_be_read(make, message):
    with pytest.raises(fb.CaptureError, match=message):
        fb.capture(make(), torch.randn(2, 4))


def test_weights_are_a_snapshot():
    model, x = randomise(Tower()), torch.randn(2, 4)
    symbol, expected = fb.capture(model, x), model(x).detach()
    randomise(model, seed=1)
    assert_same(symbol.bind()(x), expected)


class Recorder(Tower):
    def __init__(self):
        super().__init__()
        self.seen, self.calls = [], 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.seen.append(x)
        self.calls += 1
        self.last = super().forward(x)
        self.total.add_(1)
        return self.last


def test_model_example_and_generator_are_left_untouched():
    model, x = Recorder(), torch.randn(1, 4, requires_grad=True)
    weight, state = model.fc.weight, torch.get_rng_state()
    fb.capture(model, x)
    assert (model.seen, model.calls, model.total.item()) == ([], 0, 0)
    assert not hasattr(model, "last")
    assert model.fc.weight is weight
    assert weight.requires_grad
    assert x.requires_grad
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.is_grad_enabled()
    assert torch.backends.mha.get_fastpath_enabled()


def test_state_in_a_python_attribute_is_refused():
    class Counter(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    with pytest.raises(fb.CaptureError, match="sets 'calls' as it runs"):
        fb.capture(Counter(), torch.ones(2))


def test_table_that_is_cached_at_the_first_call_is_no_state():
    class Cached(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(4.0)
            return x + self.table

    optimized(Cached(), *rows(2, 3))


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_callers_modes_do_not_reach_the_graph(mode):
    with mode():
        model, x = randomise(Tower()), torch.randn(2, 4)
        fast = fb.optimize(model, x)
        result = fast(x)
    with torch.inference_mode():
        assert_same(result, model(x))


def test_hooks_and_parametrisations_are_part_of_the_model():
    model = Tower()
    nn.utils.parametrizations.weight_norm(model.fc)
    model.register_forward_hook(lambda module, args, result: result + 1)
    assert "norm" not in optimized(model.eval(), *rows(2, 3)).symbol.op_counts()


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, fc: fc(x).relu(),
        lambda x, fc: fc(x).cummax(-1).values,
        lambda x, fc: fc(x.mul_(2)),
    ],
    ids=["native", "torch op", "functionalised"],
)
def test_dropped_model_is_freed(function):
    model, x = Lambda(function, nn.Linear(4, 3)), torch.randn(1, 4)
    model.helper = Scorer(model.part_0)
    fast = fb.optimize(model, x)
    watched = [weakref.ref(part) for part in (model, model.part_0, model.part_0.weight, x)]
    del model, x
    gc.collect()
    assert [reference() for reference in watched] == [None] * 4
    assert fast(torch.randn(2, 4)).shape == (2, 3)


def test_a_long_dot_product_is_not_taken_for_another_model():
    """In torch, the matrix product that it becomes adds in another order, and is 0.15% off."""
    x, y = 1 + torch.randn(200_000) / 1e3, 0.1 + torch.randn(200_000) / 1e5
    fast = fb.optimize(torch.dot, (x, y))
    torch.testing.assert_close(fast(x, y).double(), x.double() @ y.double(), rtol=1e-4, atol=0)


def test_a_model_that_magnifies_rounding_is_not_taken_for_another():
    def model(x):
        return x.expm1() - (x.exp() - 1)

    x = torch.linspace(4, 6, 50)
    fast = fb.optimize(model, x, dynamic_shapes={})
    torch.testing.assert_close(fast(x), model(x), atol=1e-3, rtol=0)
