"""Models that are no plain chain: values and weights used twice, masks, state and free sizes."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import fusion_backend as fb
from fusion_backend.quantization import quantize_symbol, tune_accuracy
from tests.helpers import needs_onednn, randomise
from tests.patterns.tools import rows
from tests.quantization.tools import Case, error_of, has_kernels, reasons_of, steps_of

pytestmark = has_kernels


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def recaptured(case):
    case.sym = fb.capture(case.model, case.draw(3)).get_backend_symbol("ONEDNN")
    return case


@pytest.fixture(scope="module")
def flattened():
    """One channel is loud, so that the head's input gets factors."""

    def net(x, conv, head):
        return head(functional.max_pool2d(conv(x), 2).flatten(1).abs())

    case = Case(net, nn.Conv2d(3, 8, 3), nn.Linear(32, 6), draw=rows((3, 6, 6)))
    case.model.part_0.weight.data[0] *= 300
    case.model.part_1.weight.data[:, :4] /= 300
    return recaptured(case)


@pytest.mark.parametrize(("mode", "layers"), [("naive", 2), ("none", 1)])
def test_a_layer_whose_width_is_a_formula_of_free_sizes(flattened, mode, layers):
    fast = flattened.check(calib_mode=mode)
    assert [kernel for kernel, _ in steps_of(fast)].count("int8_layer") == layers


@needs_onednn
def test_siblings_of_such_a_width_are_merged():
    def net(x, a, b):
        y = x.flatten(1).abs()
        return a(y) @ b(y).T

    case = Case(net, nn.Linear(12, 4), nn.Linear(12, 4), draw=rows((3, 4)))
    (x,) = case.draw(5)
    torch.testing.assert_close(case.sym.bind()(x), case.model(x))
    assert any("2 sibling layers merged" in detail for _, detail in steps_of(case.check()))


@pytest.mark.parametrize("join", [torch.add, torch.mul])
@pytest.mark.parametrize("mode", ["smart", "full"])
def test_a_channel_that_the_weights_ignore_still_goes_round_them(join, mode):
    def net(x, a, b):
        y = a(x)
        return join(b(y), y)

    case = Case(net, nn.Linear(16, 16), nn.Linear(16, 16), draw=rows((16,)))
    case.model.part_1.weight[:, 1:9] = 0
    case.model.part_1.weight[:, 0] *= 10
    recaptured(case).check(quantize_mode=mode, tolerance=0.03)


@pytest.mark.parametrize("is_operand", [False, True])
def test_a_mask_beside_a_sum_is_not_quantized(is_operand):
    def net(x, mask, a):
        return a((x + mask if is_operand else x + x.flip(1) + mask).sigmoid())

    case = Case(net, nn.Linear(8, 8), draw=lambda n: (torch.randn(n, 8), torch.zeros(n, 8)))
    x, mask = torch.randn(20, 8), -1e4 * (torch.rand(20, 8) < 0.5)
    fast = case.quantized(quantize_mode="full").bind()
    assert error_of(fast(x, mask), case.model(x, mask)) < 0.02


def test_a_table_of_ids_keeps_float32():
    def net(ids, neighbours, table):
        return table(neighbours(ids).long())

    parts = nn.Embedding(10, 4), nn.Embedding(1000, 8)
    case = Case(net, *parts, draw=lambda n: torch.randint(10, (n,)))
    case.model.part_0.weight.copy_(torch.randint(900, (10, 4)))
    sym = quantize_symbol(recaptured(case).sym, calib_mode="none", quantize_embeddings=True)
    ids = torch.arange(10)
    assert error_of(sym.bind()(ids), case.model(ids)) < 0.01


def test_tuning_takes_tables_back_too():
    def net(ids, table, head):
        return head(table(ids))

    parts = nn.Embedding(50, 8), nn.Linear(8, 8)
    case = Case(net, *parts, draw=lambda n: torch.randint(50, (n,)))

    def evaluate(model):
        return 1 - error_of(model(torch.arange(50)), case.model(torch.arange(50)))

    sym = tune_accuracy(case.sym, case.batches, evaluate, 1e-4, quantize_embeddings=True)
    assert evaluate(sym.bind()) > 1 - 1e-4
    assert len(reasons_of(sym)) == 2


def test_a_weight_that_many_layers_share_is_stored_once():
    def net(x, cell):
        for _ in range(6):
            x = cell(x).tanh()
        return x

    fast = Case(net, nn.Linear(256, 256), draw=rows((256,))).check(tolerance=0.06)
    assert len(pickle.dumps(fast.symbol)) < 2 * 256 * 256


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.recall = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("hidden", torch.zeros(1, 8))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        y = (self.read(x) + self.recall(self.hidden)).tanh()
        self.hidden.copy_(y[:1])
        self.calls += 1
        return y


@pytest.mark.parametrize(("count", "unseen"), [(30, 0), (1, 1)])
def test_calibration_carries_the_state_and_leaves_what_it_never_saw(count, unseen):
    torch.manual_seed(0)
    model, batches = randomise(Recurrent()), list(torch.randn(count, 200, 8))
    sym = quantize_symbol(fb.capture(model, (batches[0],)), batches)
    assert sum("is 0 in all of calib_data" in x for x in reasons_of(sym)) == unseen
    fast = sym.bind()
    for x in torch.randn(3, 20, 8):
        assert error_of(fast(x), model(x)) < 0.04
