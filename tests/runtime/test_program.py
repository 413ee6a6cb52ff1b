"""Plans, threads, forks, and torch between native segments."""

import logging
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend import model as model_module
from fusion_backend import onednn
from fusion_backend.runtime import segment
from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, needs_onednn, randomise

FC = "sg_onednn_fully_connected"


def mlp():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8), nn.Softmax(-1)).eval()


def test_a_plans_key_is_complete():
    def model(x, y):
        return x.sum(1, keepdim=True) / y.shape[0] + torch.arange(x.shape[1])

    shapes = [(50, 4, 2), (40, 4, 2), (50, 4, 2), (4, 50, 2), (50, 4, 3), (50, 4, 2)]
    calls = [(torch.randn(a, b), torch.randn(c)) for a, b, c in shapes]
    check_fusion(model, calls[0], expect={}, other_inputs=calls)


def test_a_later_segments_key_has_the_sizes_that_its_inputs_do_not_show():
    def model(x):
        return x.sum(0).cummax(-1).values / x.shape[0]

    others = [torch.randn(batch, 4) for batch in (5, 9, 5)]
    check_fusion(
        model, torch.randn(3, 4), expect={}, torch_ops=["aten.cummax.default"], other_inputs=others
    )


def test_an_op_that_we_lack_runs_in_torch_between_native_segments():
    def forward(x, a, b):
        y = a(x).relu()
        return b(torch.special.bessel_j0(y) + y).sigmoid(), y

    model, op = Lambda(forward, nn.Linear(8, 8), nn.Linear(8, 2)), "aten.special_bessel_j0.default"
    fast = check_fusion(model, torch.randn(3, 8), expect={FC: 2}, torch_ops=[op])
    assert {entry.reason for entry in fast.report().torch_ops if entry.op == op} == {
        "we have no such op"
    }
    with pytest.raises(fb.FusionError, match="strict is on"):
        fast.symbol.bind(strict=True)


def test_what_depends_on_shapes_alone_is_computed_once():
    def model(x):
        steps = torch.arange(x.shape[1]).float()
        return x + (steps[:, None] * steps).sin().softmax(-1).sum(0), steps.exp()

    fast = check_fusion(model, torch.randn(2, 5), expect={}, other_inputs=[torch.randn(3, 9)] * 2)
    assert [kernel.detail for kernel in fast.report().kernels] == ["add", "output"]


@needs_onednn
def test_the_cache_is_bounded_and_plans_share_their_weights(monkeypatch):
    monkeypatch.setattr(segment, "MAX_PLANS", 8)
    model = mlp()
    fast = fb.optimize(model, torch.randn(2, 64))
    held = []
    for _ in range(2):
        for batch in range(len(held) * 100 + 1, len(held) * 100 + 101, 3):
            x = torch.randn(batch, 64)
            torch.testing.assert_close(fast(x), model(x))
        held.append(len(fast._context._cache))
    assert len(fast._program.whole.segments[0].plans) == 8
    assert held[0] == held[1]


@pytest.mark.parametrize("backend", ["ONEDNN", "NONE"])
def test_four_threads_from_the_first_call_on_and_outputs_that_are_kept(monkeypatch, backend):
    monkeypatch.setattr(segment, "MAX_PLANS", 3)
    model = mlp()
    fast = fb.optimize(model, torch.randn(2, 64), backend=backend)
    inputs = [torch.randn(batch, 64) for batch in (1, 1, 7, 7, 64, 300) * 10]
    barrier = threading.Barrier(4)

    def caller(_):
        barrier.wait()
        return [fast(x) for x in inputs]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(caller, range(4)))
    for outputs in results:
        torch.testing.assert_close(outputs, [model(x) for x in inputs])
    assert len({y.data_ptr() for outputs in results for y in outputs}) == 4 * len(inputs)


@pytest.mark.slow
def test_the_child_of_a_fork_runs_old_shapes_and_new():
    script = """
        import os, sys, torch, fusion_backend as fb
        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU())
        inputs = [torch.randn(batch, 256) for batch in (512, 300)]
        expected = [model(x).detach().numpy() for x in inputs]
        fast = fb.optimize(model, inputs[0])
        fast(inputs[0])
        if os.fork() == 0:
            errors = [abs(fast(x).numpy() - y).max() for x, y in zip(inputs, expected)]
            os._exit(0 if max(errors) < 1e-4 else 1)
        fast(inputs[1])
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=200)


def test_without_onednn_fully_connected_layers_and_products_run_natively(monkeypatch):
    monkeypatch.setattr(onednn, "load", lambda path: None)
    model = Lambda(lambda x, layers: (y := layers(x)) @ y.T, mlp())
    others = [torch.randn(1, 64), torch.randn(300, 64)]
    check_fusion(model, torch.randn(3, 64), expect={FC: 2}, other_inputs=others, strict=True)


def test_without_onednn_convolutions_run_in_torch_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(onednn, "load", lambda path: None)
    model_module._warn_of_missing_onednn.cache_clear()
    layers = randomise(nn.Sequential(nn.Conv1d(4, 4, 3), nn.Linear(6, 6), nn.Conv1d(4, 2, 3)))
    with caplog.at_level(logging.WARNING):
        fast = check_fusion(layers, torch.randn(3, 4, 8), expect={FC: 1})
        fast.symbol.bind()
    assert [entry.reason for entry in fast.report().torch_ops] == ["oneDNN is not installed"] * 2
    assert caplog.text.count("oneDNN is not installed") == 1
    with pytest.raises(fb.FusionError, match="oneDNN is not installed"):
        fast.symbol.bind(strict=True)


def test_sizes_that_an_op_cannot_take_name_the_inputs():
    fast = fb.optimize(lambda x: x.amax(0), torch.randn(3, 4))
    with pytest.raises(fb.InputError, match=r"x \[0, 4\]|input 'x', dimension 0"):
        fast(torch.randn(0, 4))


@needs_onednn
def test_multi_head_attention_needs_no_copy():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    fast = check_fusion(layer, torch.randn(3, 5, 32), expect={"sg_onednn_attention": 1})
    assert not [kernel for kernel in fast.report().kernels if kernel.kernel.startswith("copy")]
